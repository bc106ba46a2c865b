"""`drafthead export` writes a head in the layout of a serving engine."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from drafthead.utils.console import note, printable
from drafthead.utils.errors import DraftheadError

HELP = "write a head in the layout of a serving engine"
_FORMATS = ["vllm", "sglang", "llama.cpp", "speculators", "eagle", "medusa", "transformers"]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "head",
        metavar="HEAD",
        help="any head that --head takes, so published ones can be converted",
    )
    add(
        "--format",
        required=True,
        choices=_FORMATS,
        help="the engine; eagle and medusa are those papers' repositories",
    )
    add("--out", required=True, metavar="DIR", help="a new or empty folder, or an earlier export")
    add("--target", metavar="MODEL", help="the model, if not the head's own")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the weights' precision (default: the narrowest that keeps each exact)",
    )
    add(
        "--adapt",
        action="store_true",
        help="drop a draft vocabulary that the engine lacks, and treat position 0 as it does; this changes some drafts",
    )
    add(
        "--any-family",
        action="store_true",
        help="skip the check that the engine can tap the target's family",
    )
    add(
        "--license",
        metavar="ID",
        help="the model card's licence, such as apache-2.0",
    )
    add("--push-to-hub", metavar="REPO", help="upload the export as user/name")
    add("--private", action="store_true", help="make a new repository private")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")


def run(arguments: Namespace) -> None:
    from drafthead.heads.checkpoint import load_head, native_head
    from drafthead.heads.formats.export.card import (
        LLAMA_CPP_CAUTION,
        TRAFFIC_CAUTION,
        has_seen_traffic,
        license_id,
    )
    from drafthead.heads.formats.export.hub import check_repository, push
    from drafthead.heads.formats.export.write import earlier_files, export
    from drafthead.heads.formats.layouts.llama_cpp import library
    from drafthead.heads.names import NATIVE
    from drafthead.targets.loading.pretrained import load_target
    from drafthead.targets.loading.stored_files import stored_dtype
    from drafthead.utils.device import DTYPES

    # What can fail at once does so before a model is loaded.
    out = Path(arguments.out)
    repository = arguments.push_to_hub
    trust = arguments.trust_remote_code
    earlier_files(out)
    licence = None if arguments.license is None else license_id(arguments.license)
    if repository is not None:
        check_repository(repository)
    elif arguments.private:
        raise DraftheadError("--private is for --push-to-hub.")
    if arguments.format == "llama.cpp":
        library()
    stored = None if arguments.head == NATIVE else load_head(arguments.head)
    if not (name := arguments.target or (stored and stored.target_name)):
        raise DraftheadError(f"{NATIVE} needs a --target.")

    target = load_target(name, stored_dtype(name, trust), "cpu", trust_remote_code=trust)
    stored = stored or native_head(target, target.vocab_size)
    if licence:
        stored = replace(stored, provenance=stored.provenance | {"license": licence})
    commands = export(
        stored,
        target,
        arguments.format,
        out,
        dtype=DTYPES.get(arguments.dtype),
        adapt=arguments.adapt,
        repository=repository,
        any_family=arguments.any_family,
    )
    note(f"wrote {out}; read back, it drafts as it should. It serves {', '.join(commands)}:")
    lines = (line for command in commands.values() for line in command.splitlines())
    print(printable("\n".join(dict.fromkeys(lines))))  # engines may share a first step
    if arguments.format == "llama.cpp":
        note(LLAMA_CPP_CAUTION)
    if has_seen_traffic(stored.provenance):
        note(TRAFFIC_CAUTION)
    if not stored.provenance.get("license"):
        note(
            "the model card states no licence. Before you publish the head, export it with --license."
        )
    if repository:
        if Path(target.name).is_dir():
            note(
                "warning: the export is for a local folder, so others will have to give their own --target."
            )
        note(f"uploaded to {push(out, repository, arguments.private)}")
