"""The speculators package loads our exports, and we load its own.

Usage: speculators_check.py ITS_PYTHON
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from drafts import Chains, noisy_head
from rounds import exported
from safetensors.torch import load_file

import tiny
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import load_head
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.target import Target

OURS: dict[str, dict[str, Any]] = {
    "eagle3": {"kind": "eagle3", "taps": (1, 3, 6)},
    "eagle3.1": {
        "kind": "eagle3",
        "taps": (1, 2, 4, 7),
        "tap_norm": "each",
        "norm_output": True,
        "num_layers": 2,
    },
    "eagle3-whole": {"kind": "eagle3", "vocab": 48, "norm_before_residual": True},
    "dflash": {"kind": "dflash"},
    "dflash-whole": {"kind": "dflash", "vocab": 48},
    # Its trainer counts a window from the anchor, and the engines from the query. So these hold the
    # whole text.
    "dflash-causal": {"kind": "dflash", "sliding_window": 32, "causal_layers": "sliding"},
    "dspark": {"kind": "dspark", "markov_rank": 8},
    "dspark-from-dflash": {"kind": "dflash", "previous_token_rank": 8},
    "dflash2": {"kind": "dflash2", "vocab": 48, "selector_rank": 8, "selector_top_k": 5},
}
THEIRS = ("their-eagle3-llama", "their-eagle3-qwen3", "their-dflash-qwen3", "their-dspark-qwen3")
TEXT = list(range(5, 47, 2))


def logits_error(head: Head, target: Target, theirs: torch.Tensor, root: int) -> float:
    ours = Chains(head, target, TEXT).at(root, len(theirs))[1]
    if head.config.kind == "dflash2":  # theirs are the selector's scores, for the candidates alone
        candidates = theirs.isfinite()
        ours = ours.masked_fill(~candidates, -torch.inf).log_softmax(-1)[candidates]
        theirs = theirs.log_softmax(-1)[candidates]
    return float((ours - theirs).norm() / ours.norm())


def main(python: str, work: Path) -> bool:
    target = load_target(
        tiny.save(tiny.make_model(num_hidden_layers=8), work / "target"), "float32", "cpu"
    )
    heads = {name: noisy_head(target, **settings) for name, settings in OURS.items()}
    for name, head in heads.items():
        exported(head, target, "speculators", work / name)
    (work / "job.json").write_text(json.dumps({"load": list(OURS), "make": THEIRS, "text": TEXT}))
    # An export names a local target by its folder's name alone.
    subprocess.run(
        [python, str(Path(__file__).resolve().with_name("speculators_side.py")), str(work)],
        check=True,
        cwd=work,
    )

    heads |= {name: load_head(work / name).bind(target) for name in THEIRS}
    reports = json.loads((work / "reports.json").read_text())
    logits = load_file(work / "logits")
    results = []
    for name, head in heads.items():
        report = reports[name]
        error = logits_error(head, target, logits[name], report["root"])
        results.append(error < 1e-4 and not report["faults"])
        keys = (
            "written by it"
            if name in THEIRS
            else f"missing or unexpected keys: {report['faults'] or 'none'}"
        )
        print(
            f"{'ok  ' if results[-1] else 'FAIL'} speculators, {name}: {keys}; its logits differ by {error:.0e}"
        )
    return all(results)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit(not main(sys.argv[1], Path(scratch)))
