"""Builds cpu.cpp for this processor with the machine's C++ compiler, once, and loads it."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch

from drafthead.targets.kernels.cpu import bindings as abi
from drafthead.utils.errors import first_line

SOURCE = Path(__file__).parent / "csrc" / "cpu.cpp"
# Without contraction, a result does not depend on how the compiler unrolls or inlines its loop.
FLAGS = ("-std=gnu++17", "-O3", "-ffp-contract=off", "-fno-math-errno")

_log = logging.getLogger("drafthead")


def cache_folder() -> Path:
    """For what is built on this machine. Anything in it can be deleted."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DRAFTHEAD_CACHE") or Path(home) / "drafthead")


@cache
def processor() -> str:
    """Tells processors apart, since a home folder may be shared by the unlike machines of a
    cluster.
    """
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().partition("\n\n")[0].splitlines() if listing.exists() else []
    keys = ("model", "cpu family", "flags", "Features", "CPU part")
    traits = [line for line in lines if line.startswith(keys)]
    return " ".join([platform.machine(), *traits])


def compiler() -> list[str] | None:
    """The command of the C++ compiler, if there is one."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    return command if os.name == "posix" and shutil.which(command[0]) else None


def _run(command: list[str]) -> str:
    return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _build(command: list[str], folder: Path) -> Path:
    """The library's name holds a digest of all that went into it, and one of its own bytes.

    The second is checked first, because loading a truncated library kills the process.
    """
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    flags = [*FLAGS, native, "-shared", "-fPIC"]
    sources = [path.read_bytes() for path in (SOURCE, *sorted(SOURCE.parent.glob("*.h")))]
    version = _run([*command, "--version"])
    recipe = (sources, command, version, flags, platform.platform(), processor())
    prefix = f"kernel-{_digest(repr(recipe).encode())}"
    for path in folder.glob(f"{prefix}-*.so"):
        if path.name == f"{prefix}-{_digest(path.read_bytes())}.so":
            return path
        path.unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / "kernel.so"
        _run([*command, *flags, str(SOURCE), "-o", str(built)])
        return built.replace(folder / f"{prefix}-{_digest(built.read_bytes())}.so")


def _load(path: Path) -> ctypes.CDLL:
    kernel = ctypes.CDLL(str(path))
    abi.declare(kernel)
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
    """None where it cannot be built or is not wanted. torch's own operators then do the work."""
    command = compiler()
    if os.environ.get("DRAFTHEAD_NATIVE") == "0" or command is None:
        _log.info("the CPU kernel is off: it needs Linux or macOS, and a C++ compiler")
        return None
    try:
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
