"""`drafthead train` checks what was typed before it imports anything heavy."""

import subprocess
import sys

MISTAKES = {
    "train.minuts=5": "Did you mean train.minutes?",
    "train.minutes=soon": "must be a number",
    "head.kind=eagle4": "Did you mean eagle",
    "head.kind=mtp head.modules=0": "head.modules must be from 1 to 8",
    "head.init=smolm2-135m": "Did you mean smollm2-135m?",
    "head.init=./runs/absent": "there is no head ./runs/absent",
    "--data absent.jsonl": "there is no file absent.jsonl",
    "twice.yaml": "seed twice, on lines 1 and 2",
}
PROGRAM = """
import sys
from drafthead.cli import main

sys.modules["torch"] = sys.modules["transformers"] = None  # so that importing them fails
for words in sys.argv[1:]:
    main(["train", "--target", "owner/model", *words.split()])
"""


def test_mistakes_are_refused_and_the_target_is_named_before_torch_is_imported(tmp_path):
    (tmp_path / "twice.yaml").write_text("seed: 1\nseed: 2")
    command = [sys.executable, "-c", PROGRAM, *MISTAKES, "head.kind=dflash head.num_layers=1"]
    lines = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True
    ).stderr.splitlines()
    for line, message in zip(lines, MISTAKES.values(), strict=False):
        assert line.startswith("error: ") and message in line
    assert lines[len(MISTAKES)] == "loading owner/model"
    assert "import of torch halted" in lines[-1]
