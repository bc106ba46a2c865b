import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["targets", "heads", "inference", "evaluation", "training", "cli"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_only_upwards_and_transformers_stays_in_targets(folder):
    forbidden = [f"drafthead.{later}" for later in FOLDERS[FOLDERS.index(folder) + 1 :]]
    forbidden += ["transformers"] * (folder != "targets")
    nodes = [node for path in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    ]
    assert names
    assert [name for name in names if name.startswith(tuple(forbidden))] == []


def test_heavy_libraries_are_imported_only_when_used():
    code = (
        "import sys, drafthead.cli; assert 'torch' not in sys.modules\n"
        "import drafthead.inference, drafthead.training.run; print({'datasets', 'wandb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
