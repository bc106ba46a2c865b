import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["targets", "heads", "inference", "evaluation", "training", "serving", "cli"]


def imported(paths):
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    return names + [f"{node.module}.{alias.name}" for node in modules for alias in node.names]


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_only_upwards_and_transformers_stays_in_targets(folder):
    forbidden = [f"drafthead.{later}" for later in FOLDERS[FOLDERS.index(folder) + 1 :]]
    forbidden += ["transformers"] * (folder != "targets")
    names = imported((ROOT / folder).rglob("*.py"))
    assert names
    assert [name for name in names if name.startswith(tuple(forbidden))] == []


TARGETS = ["cache", "kernels", "mapped", "backends"]
INFERENCE = [
    "results",
    "tree",
    "request",
    "batch",
    "arguments",
    "sampling",
    "drafting",
    "tuning",
    "detokenizer",
]
INFERENCE += [
    "sequence",
    "scheduler",
    "state",
    "prefill",
    "step",
    "room",
    "capture",
    "inputs",
    "graphs",
]
INFERENCE += ["prefill_graphs", "runner", "warm_up", "gpu", "core", "sharing", "loading", "engine"]


@pytest.mark.parametrize(("folder", "order"), [("targets", TARGETS), ("inference", INFERENCE)])
def test_the_parts_of_a_folder_import_only_earlier_ones(folder, order):
    for index, part in enumerate(order):
        paths = [*(ROOT / folder).glob(f"{part}.py"), *(ROOT / folder / part).glob("*.py")]
        later = tuple(f"drafthead.{folder}.{name}." for name in order[index + 1 :])
        assert paths, part
        assert [name for name in imported(paths) if name.startswith(later)] == [], part


def test_heavy_libraries_are_imported_only_when_used():
    code = (
        "import sys, drafthead.cli; assert 'torch' not in sys.modules\n"
        "import drafthead.inference, drafthead.training.run; "
        "print({'datasets', 'wandb', 'llguidance', 'fastapi', 'uvicorn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
