"""`make gpu-check`, rehearsed on a CPU."""

import json
import logging
import os
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from drafthead.benchmarks.gpu import bench, decoding, traffic
from drafthead.benchmarks.gpu import check as gpu_check
from drafthead.benchmarks.gpu.report import Report
from drafthead.inference import loading
from drafthead.targets.loading.pretrained import load_target

ROOT = Path(__file__).parents[2]
LACKING = ["datasets", "wandb", "pyarrow", "gguf", "fastapi", "pydantic", "openai", "llguidance"]


def test_every_stage_runs_without_optional_libraries_and_says_that_it_was_a_cpu(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({LACKING}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    path = tmp_path / "a folder" / "result.json"
    command = [
        "make",
        "gpu-check",
        "DEVICE=cpu",
        "PATIENCE=5",
        f"PYTHON={sys.executable}",
        f"RESULT={path}",
        "COMMIT=1234abc",
    ]
    own = {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=ROOT, env=os.environ | own, check=True)

    result = json.loads(path.read_text())
    assert (result["format_version"], result["device"], result["commit"]) == (1, "cpu", "1234abc")
    assert "CPU" in result["machine"]
    stages = result["stages"]
    assert {name: stage["status"] for name, stage in stages.items()} == {
        "machine": "not checked",
        "tests": "not checked",
        **dict.fromkeys(
            ["exact", "steps", "traffic", "load", "train", "learn", "products"], "passed"
        ),
    }
    assert len(stages["tests"]["not_checked"]) == stages["tests"]["figures"]["selected"] > 10
    assert "every step is captured" in stages["steps"]["not_checked"]
    assert "no block is lost" in stages["traffic"]["checked"]
    assert any("test_kernels" in claim for claim in stages["tests"]["not_checked"])
    baseline = stages["steps"]["figures"]["transformers"]
    assert baseline["ms"] == min(baseline["with_cudnn"], baseline["without_cudnn"])


@pytest.mark.parametrize("half", ["tests exact steps traffic", "load products train learn"])
def test_each_half_that_the_makefile_names_fits_in_nine_minutes(half):
    assert f'ONLY="{half}"' in (ROOT / "Makefile").read_text()
    assert sum(gpu_check.STAGES[name].limit for name in ["machine", *half.split()]) < 540


@pytest.mark.parametrize("stage", [decoding.exact, decoding.steps, traffic.traffic, traffic.load])
def test_what_only_a_gpu_checks_holds_on_its_stand_in(stage, fake_gpu, monkeypatch, tmp_path):
    target = bench.random_target(bench.tiny_config(), torch.device("cpu"), torch.bfloat16)
    target = load_target(target.model.cuda())
    monkeypatch.setattr(bench, "stage_target", lambda device: target)
    monkeypatch.setattr(decoding, "bandwidth", lambda device: 1e9)
    monkeypatch.setitem(decoding.SIZES, "cuda", decoding.SIZES["cpu"]._replace(batches=(1,)))
    monkeypatch.setattr(loading, "EngineArgs", partial(loading.EngineArgs, max_batch_size=1))
    report = Report("cuda", tmp_path / "report.json")
    with report.catching():
        stage(report)
    found = json.loads((tmp_path / "report.json").read_text())
    assert found["checked"] and (found["errors"], found["not_checked"]) == ([], [])


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command with stages that the test defines, and gives its status and results."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # so that it is put back

    def run(*words, **stages):
        stages = {"machine": lambda report: report.record("name", "none"), **stages}
        monkeypatch.setitem(
            sys.modules, "drafthead.benchmarks.gpu.stages", SimpleNamespace(**stages)
        )
        limits = {name: gpu_check.Stage("stages", 3 if name == "hangs" else 60) for name in stages}
        monkeypatch.setattr(gpu_check, "STAGES", limits)
        path = tmp_path / "result.json"
        monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", "--result", str(path), *words])
        return gpu_check.main(), json.loads(path.read_text())["stages"]

    return run


def hangs(report):
    report.record("before", float("nan"))
    time.sleep(60)


def test_a_stage_that_fails_in_any_way_keeps_its_figures_and_spares_the_others(check, tmp_path):
    def last(report):
        so_far = json.loads((tmp_path / "result.json").read_text())["stages"]
        report.require(
            "the file is written after each stage",
            so_far["false"]["status"] == "failed",
        )

    status, stages = check(
        hangs=hangs,
        crashes=lambda report: os._exit(7),
        raises=lambda report: 1 / 0,
        warns=lambda report: warnings.warn("eager, and so slower", stacklevel=1),
        logs=lambda report: logging.getLogger("drafthead").warning("a kernel is not used"),
        false=lambda report: report.require("it holds", False),
        last=last,
    )
    assert status == 1
    assert {
        name: stage["errors"] for name, stage in stages.items() if stage["status"] == "failed"
    } == {
        "hangs": ["stopped at its limit of 3 s"],
        "crashes": ["its process ended with status 7"],
        "raises": ["ZeroDivisionError: division by zero"],
        "warns": ["fallback: eager, and so slower"],
        "logs": ["fallback: a kernel is not used"],
        "false": ["not true: it holds"],
    }
    assert stages["hangs"]["figures"] == {"before": "nan"}
    assert stages["last"]["status"] == "passed"


def test_only_runs_one_stage(check):
    status, stages = check(
        "--only",
        "good",
        hangs=hangs,
        good=lambda report: report.require("it holds", True),
    )
    assert (status, stages["hangs"]["status"], stages["good"]["status"]) == (0, "not run", "passed")
