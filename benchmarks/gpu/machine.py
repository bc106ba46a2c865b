"""Describes the machine and runs the GPU's tests, for check.py."""

import logging
import platform
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

from drafthead.benchmarks.gpu.report import Report
from drafthead.evaluation.timing import seconds

TESTS = Path(__file__).resolve().parents[2] / "tests/gpu"
_PACKAGES = ("torch", "transformers", "triton", "accelerate")


def bandwidth(device: torch.device) -> float:
    """Returns the bytes a second that a plain copy reads and writes."""
    size = 1 << (24 if device.type == "cpu" else 31)
    source = torch.ones(size, dtype=torch.uint8, device=device)
    copy = torch.empty_like(source)
    return 2 * size / min(seconds(lambda: copy.copy_(source), device) for _ in range(5))


def _flops(device: torch.device) -> float:
    size = 128 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(5))


def machine(report: Report) -> None:
    versions = {name: found.version for name in _PACKAGES for found in distributions(name=name)}
    report.record("versions", {"python": platform.python_version(), **versions})
    if report.on_gpu:
        report.record("cuda_available", torch.cuda.is_available())
    report.require_on_gpu("CUDA is there", torch.cuda.is_available)
    if not report.on_gpu:
        report.record("name", "a CPU, in a rehearsal on tiny shapes")
    elif torch.cuda.is_available():
        report.record("name", torch.cuda.get_device_name())
        report.record("memory_gb", torch.cuda.mem_get_info()[1] / 1e9)
    else:
        return
    report.record("copy_gb_per_second", bandwidth(report.device) / 1e9)
    report.record("bf16_tflops", _flops(report.device) / 1e12)


class _Reporter:
    """Reports each test as it ends, as a plugin of pytest."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._report.record("selected", len(session.items))
        for item in () if self._report.on_gpu else session.items:
            self._report.skip(f"{item.nodeid} passes")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._report.require(f"{report.nodeid} passes", report.passed)


def tests(report: Report) -> None:
    """Runs the tests marked `gpu`. A rehearsal only lists them, since `make test` runs them too."""
    logging.getLogger("drafthead").removeHandler(report)  # some tests provoke a fallback
    options = ["-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    options += [] if report.on_gpu else ["--collect-only"]
    status = pytest.main([str(TESTS), *options], [_Reporter(report)])
    if status != pytest.ExitCode.OK:
        report.fail(f"pytest ended with {pytest.ExitCode(status).name}")
