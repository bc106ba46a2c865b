"""The wheel, installed outside the checkout, trains and generates."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_wheel(tmp_path, chat_model):
    def run(*words, **options):
        return subprocess.run(
            words, check=True, cwd=tmp_path, text=True, stdout=subprocess.PIPE, **options
        ).stdout

    shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"),
    )
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "source")
    (wheel,) = (tmp_path / "dist").iterdir()
    sizes = {entry.filename: entry.file_size for entry in zipfile.ZipFile(wheel).infolist()}
    assert all(name.startswith("drafthead") and "/tests/" not in name for name in sizes)
    sources = [
        *ROOT.glob("targets/kernels/cpu/csrc/*.cpp"),
        *ROOT.glob("targets/kernels/cpu/csrc/*.h"),
        ROOT / "evaluation/page.html",
        ROOT / "serving/page.html",
    ]
    assert {f"drafthead/{path.relative_to(ROOT)}" for path in sources} <= sizes.keys()
    for head in "smollm2-135m", "smollm2-1.7b":
        assert sizes[f"drafthead/recipes/{head}/model.safetensors"] < 25e6

    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", wheel)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(
        sys.executable, "-c", "import drafthead.cli as m; print(m.__file__)", env=env
    )
    keys = ["train.max_steps=2", "data.max_new_tokens=8", "data.held_out=2"]
    run(
        "site/bin/drafthead",
        "train",
        "demo",
        "--target",
        chat_model,
        "--out",
        "head",
        *keys,
        env=env,
    )
    assert run(
        "site/bin/drafthead",
        "generate",
        "Hello",
        "--head",
        "head",
        "--max-new-tokens",
        "8",
        env=env,
    ).strip()
    assert "Paris" in run(
        "site/bin/drafthead", "generate", "What is the capital of France?", env=env
    )
