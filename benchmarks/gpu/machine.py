"""The stages of check.py that need no large model."""

import logging
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

from drafthead.benchmarks.gpu.report import Report
from drafthead.evaluation.timing import seconds

TESTS = Path(__file__).resolve().parents[2] / "tests"
# Such a test's reason to skip, or its mark.
_NEEDS_CUDA = re.compile("needs[ _]cuda", re.IGNORECASE)
_PACKAGES = ("torch", "transformers", "triton", "accelerate")


def bandwidth(device: torch.device) -> float:
    """Bytes a second of a plain copy, which reads and writes each."""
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


class _CudaTests:
    """A pytest plugin that keeps the tests which need CUDA, and reports each as it ends."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        def needs_cuda(item: pytest.Item) -> bool:
            reasons = [mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")]
            return any(_NEEDS_CUDA.search(reason) for reason in reasons)

        items[:] = filter(needs_cuda, items)
        self._report.record("selected", len(items))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._report.require_on_gpu(f"{report.nodeid} passes", lambda: report.passed)


def tests(report: Report) -> None:
    # Other files may import what this machine lacks. The stage `learn` stands for the real models'.
    files = [
        str(path)
        for path in sorted(TESTS.rglob("test_*.py"))
        if _NEEDS_CUDA.search(path.read_text()) and path.name != "test_real_models.py"
    ]
    logging.getLogger("drafthead").removeHandler(report)  # some tests provoke a fallback
    status = pytest.main(
        [*files, "-q", "--tb=short", "-p", "no:cacheprovider"],
        [_CudaTests(report)],
    )
    if status != pytest.ExitCode.OK:
        report.fail(f"pytest ended with {pytest.ExitCode(status).name}")
