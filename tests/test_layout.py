import ast
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["utils", "targets", "heads", "inference", "evaluation", "training", "serving", "cli"]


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


def module_name(path):
    return ".".join(["drafthead", *path.relative_to(ROOT).with_suffix("").parts])


def test_no_modules_import_each_other():
    """Imports inside functions count too, since they are how a cycle hides."""
    paths = {
        module_name(path): path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")
    }
    graph = {
        module: {
            known
            for name in imported([path])
            for known in (name, name.rpartition(".")[0])
            if known in paths
        }
        for module, path in paths.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [path.parent for top in [*FOLDERS, "recipes"] for path in (ROOT / top).rglob("*.py")]
    assert set(listed) == {"drafthead", *map(module_name, found)}


def test_heavy_libraries_are_imported_only_when_used():
    code = (
        "import sys, drafthead.cli; assert 'torch' not in sys.modules\n"
        "import drafthead.inference, drafthead.training.run; "
        "print({'datasets', 'wandb', 'llguidance', 'openai', 'fastapi', 'uvicorn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
