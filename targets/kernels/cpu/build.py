"""Builds cpu.cpp for this processor with the machine's C++ compiler, once, and loads it."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch

from drafthead.targets.kernels.cpu import bindings
from drafthead.utils.errors import first_line

SOURCE = Path(__file__).parent / "csrc" / "cpu.cpp"
# Without contraction, a result does not depend on how the compiler unrolls or inlines its loop.
FLAGS = ("-std=gnu++17", "-O3", "-ffp-contract=off", "-fno-math-errno")
# The other flags in /proc/cpuinfo change with the release of Linux.
_X86_EXTENSION = re.compile("s?sse|avx|amx|apx|fma|f16c|bmi|abm|adx|popcnt|movbe|gfni|vaes|vpclmul")

_log = logging.getLogger("drafthead")


def cache_folder() -> Path:
    """Returns the folder for what is built on this machine. Anything in it can be deleted."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DRAFTHEAD_CACHE") or Path(home) / "drafthead")


@cache
def processor() -> str:
    """Returns the processor's model and instruction sets.

    A home folder may be shared by the unlike machines of a cluster.
    """
    listing = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    words = [platform.system(), platform.machine()]
    for line in listing.partition("\n\n")[0].splitlines():
        if line.startswith("flags"):
            words += filter(_X86_EXTENSION.match, line.split())
        elif line.startswith(("model", "cpu family", "Features", "CPU part")):
            words.append(line)
    return " ".join(words)


def _command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compiler() -> list[str] | None:
    """Returns the command of the C++ compiler, if there is one."""
    return _command() if os.name == "posix" and shutil.which(_command()[0]) else None


def _run(command: list[str]) -> str:
    return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _prefix(command: list[str]) -> str:
    """Returns the start of the library's name: a digest of its sources, flags and processor.

    The compiler is no part of it, so an image that was built with one runs without.
    """
    sources = [path.read_bytes() for path in (SOURCE, *sorted(SOURCE.parent.glob("*.h")))]
    options = [word for word in command if word.startswith("-")]
    return f"kernel-{_digest(repr((sources, options, FLAGS, processor())).encode())}"


def _cached(command: list[str], folder: Path) -> Path | None:
    """Returns the library if it is built and whole, since loading a cut one kills the process.

    Its name ends in a digest of its own bytes.
    """
    paths = folder.glob(f"{_prefix(command)}-*.so")
    return next((path for path in paths if path.stem.endswith(_digest(path.read_bytes()))), None)


def _native_flag(command: list[str]) -> str:
    """Returns the flag for this processor's instructions.

    On an ARM core that it does not know, GCC's `-mcpu=native` leaves out the dot products.
    """
    if platform.machine() not in ("aarch64", "arm64"):
        return "-march=native"
    macros = _run([*command, "-mcpu=native", "-dM", "-E", "-x", "c++", os.devnull])
    overlooked = "asimddp" in processor().split() and "__ARM_FEATURE_DOTPROD" not in macros
    return "-march=armv8.2-a+dotprod" if overlooked else "-mcpu=native"


def _build(command: list[str], folder: Path) -> Path:
    """Returns the library in `folder`, and runs the compiler only if there is none."""
    if path := _cached(command, folder):
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / "kernel.so"
        flags = [*FLAGS, _native_flag(command), "-shared", "-fPIC"]
        _run([*command, *flags, str(SOURCE), "-o", str(built)])
        return built.replace(folder / f"{_prefix(command)}-{_digest(built.read_bytes())}.so")


def _load(path: Path) -> ctypes.CDLL:
    kernel = ctypes.CDLL(str(path))
    bindings.declare(kernel)
    # A library's symbols include those of its dependencies. GNU's, LLVM's and Intel's OpenMP all
    # have these three.
    torch_library = ctypes.CDLL(torch._C.__file__)
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if all(hasattr(torch_library, name) for name in names):
        kernel.use_runtime(*(getattr(torch_library, name) for name in names))
    else:
        warnings.warn(
            "this torch has no OpenMP, so the CPU kernel runs on one thread", stacklevel=2
        )
    return kernel


@cache
def library() -> ctypes.CDLL | None:
    """Returns the kernel, or None where it cannot be built or is not wanted."""
    command = _command()
    try:
        wanted = os.environ.get("DRAFTHEAD_NATIVE") != "0"
        if not (wanted and (compiler() or _cached(command, cache_folder()))):
            _log.info("the CPU kernel is off: it needs Linux or macOS, and a C++ compiler")
            return None
        try:
            return _load(_build(command, cache_folder()))
        except OSError:  # the cache is read-only, or its files may not be executed
            with tempfile.TemporaryDirectory() as folder:
                return _load(_build(command, Path(folder)))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = first_line(OSError(getattr(error, "stderr", None) or error))
        message = f"{command[0]} cannot build the CPU kernel, so decoding is slower: {cause}"
        warnings.warn(message, stacklevel=2)
        return None


def built_kernel() -> ctypes.CDLL:
    kernel = library()
    if kernel is None:
        raise RuntimeError("the CPU kernel is not built")
    return kernel
