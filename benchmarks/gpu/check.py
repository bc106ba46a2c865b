"""Checks and times the GPU path, offline. docs/contributing.md describes it.

Each stage is a process with a time limit, so a crash or a hang costs only that stage.
"""

import datetime
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from drafthead.benchmarks.gpu.report import Report
from drafthead.utils.files import write_json

FORMAT_VERSION = 1
ROOT = Path(__file__).resolve().parents[2]


class Stage(NamedTuple):
    module: str  # which has a function of the stage's name
    limit: int  # seconds


# The limits allow for cold compile caches. With `machine`, those of each half fit in nine minutes.
STAGES = {
    "machine": Stage("machine", 20),
    "tests": Stage("machine", 180),
    "exact": Stage("decoding", 90),
    "steps": Stage("decoding", 170),
    "traffic": Stage("traffic", 60),
    "load": Stage("traffic", 120),
    "products": Stage("products", 30),
    "train": Stage("training", 180),
    "learn": Stage("training", 180),
}


def _stage_function(name: str) -> Callable[[Report], None]:
    return getattr(importlib.import_module(f"drafthead.benchmarks.gpu.{STAGES[name].module}"), name)


def _in_child(name: str, device: str, path: Path) -> None:
    os.setsid()  # so that its own children, such as compile workers, can be ended with it
    report = Report(device, path)
    with report.catching():
        _stage_function(name)(report)


def run_stage(name: str, device: str, limit: float) -> dict[str, Any]:
    # A fork saves the imports, but CUDA does not survive one.
    context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        Report(device, path).save()
        process = context.Process(target=_in_child, args=(name, device, path))
        process.start()
        try:
            process.join(limit)
            exit_code = process.exitcode
        finally:
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        found = json.loads(path.read_bytes())
    if exit_code is None:
        found["errors"].append(f"stopped at its limit of {limit:.0f} s")
    elif exit_code:
        found["errors"].append(f"its process ended with status {exit_code}")
    status = "passed" if found["checked"] else "not checked"
    if found["errors"]:
        status = "failed"
    return {"status": status, "seconds": round(time.monotonic() - started, 1), **found}


def _commit() -> str | None:
    """Names the checkout's commit, or returns None in a copy without git."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    with suppress(OSError, subprocess.CalledProcessError):
        return (
            subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
            .stdout.decode()
            .strip()
        )
    return None


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--result", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--commit", help="to record, in a copy without git")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Every result says what it was measured on.
    names = [name for name in STAGES if name == "machine" or name in arguments.only]
    if arguments.device == "cpu":
        for name in names:
            _stage_function(name)

    stages: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in STAGES}
    result = {
        "format_version": FORMAT_VERSION,
        "commit": arguments.commit or _commit(),
        "date": datetime.date.today().isoformat(),
        "device": arguments.device,
        "machine": None,
        "stages": stages,
    }
    for name in names:
        print(f"== {name}", flush=True)
        stages[name] = run_stage(name, arguments.device, STAGES[name].limit * arguments.patience)
        result["machine"] = stages["machine"]["figures"].get("name")
        write_json(arguments.result, result)
        print(f"== {name}: {stages[name]['status']}, {stages[name]['seconds']} s", flush=True)
        for error in stages[name]["errors"]:
            print(f"   {error}", flush=True)
        if stages["machine"]["figures"].get("cuda_available") is False:
            print("To rehearse without a GPU: make gpu-check DEVICE=cpu")
            break
    print(f"wrote {arguments.result}")
    return int(any(stage["status"] == "failed" for stage in stages.values()))


if __name__ == "__main__":
    sys.exit(main())
