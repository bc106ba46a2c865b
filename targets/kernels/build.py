"""Builds cpu.cpp with the machine's C++ compiler, once, and loads it."""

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
from importlib.resources import files
from pathlib import Path

from drafthead._errors import first_line
from drafthead._files import replacing

_FLAGS = ["-std=gnu++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]


def cache_folder() -> Path:
    """For what is built or measured on this machine. Anything in it can be deleted."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DRAFTHEAD_CACHE") or Path(home) / "drafthead")


@cache
def processor() -> str:
    """Tells processors apart, since a home folder may be shared by the unlike machines of a cluster."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().partition("\n\n")[0].splitlines() if listing.exists() else []
    traits = [line for line in lines if line.startswith(("model", "cpu family", "flags", "Features", "CPU part"))]
    return " ".join([platform.machine(), *traits])


def _build(compiler: list[str], folder: Path) -> ctypes.CDLL:
    source = (files("drafthead.targets.kernels") / "cpu.cpp").read_text(encoding="utf-8")
    digest = hashlib.sha256(repr((source, compiler, _FLAGS, processor())).encode()).hexdigest()[:16]
    path = folder / f"kernel-{digest}.so"
    if not path.exists():
        with replacing(path) as scratch:
            command = [*compiler, *_FLAGS, "-x", "c++", "-", "-o", str(scratch)]
            subprocess.run(command, input=source, text=True, capture_output=True, check=True)
    return ctypes.CDLL(str(path))


@cache
def library() -> ctypes.CDLL | None:
    """None where it cannot be built or is not wanted. torch's own operators then do the work."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    # Elsewhere torch brings an OpenMP of its own, which does not share a process with the compiler's.
    if os.environ.get("DRAFTHEAD_NATIVE") == "0" or platform.system() != "Linux" or not shutil.which(compiler[0]):
        logging.getLogger("drafthead").info("the native CPU kernel is off: it needs Linux and a C++ compiler")
        return None
    try:
        try:
            return _build(compiler, cache_folder())
        except OSError:  # the cache is read-only or damaged
            with tempfile.TemporaryDirectory() as folder:
                return _build(compiler, Path(folder))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = first_line(OSError(getattr(error, "stderr", None) or error))
        warnings.warn(f"{compiler[0]} cannot build the CPU kernel, so decoding is slower: {cause}", stacklevel=2)
        return None
