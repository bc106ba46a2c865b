"""The command line of training, shared by `drafthead train` and `accelerate launch -m drafthead.training`."""

import ctypes
import platform
import time
from argparse import ArgumentParser, Namespace

from drafthead._errors import DraftheadError

HELP = "train a head for a model"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RECIPE | key=value",
        help="a YAML file or the name of a bundled recipe, and keys to change, such as train.minutes=10",
    )
    parser.add_argument("--target", metavar="MODEL", help="hub id or folder of the model to speed up")
    parser.add_argument(
        "--data", metavar="FILE_OR_DATASET", help="prompts, conversations or text (default: self-written)"
    )
    parser.add_argument("--out", metavar="DIR", help="where the head goes; the same command again resumes")
    parser.add_argument("--cpu", action="store_true", help="train on the CPU even if there is an accelerator")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")


def _keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and every step then faults its pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for setting in trim_threshold, mmap_threshold:
            ctypes.CDLL(None).mallopt(setting, 1 << 30)


def run(arguments: Namespace) -> None:
    began = time.monotonic()  # before the slow imports, which count against train.minutes
    names = [word for word in arguments.words if "=" not in word]
    if len(names) > 1:
        raise DraftheadError(f"expected one recipe and key=value pairs, but got {' and '.join(names)}.")

    from drafthead.training.recipe import load_recipe
    from drafthead.training.run import train

    paths = {"target": arguments.target, "out": arguments.out, "data.source": arguments.data}
    recipe = load_recipe(names[0] if names else None, [word for word in arguments.words if "=" in word], **paths)
    _keep_freed_memory()
    train(recipe, arguments.cpu, arguments.trust_remote_code, began)
