"""llama.cpp drafts the same ids as we do from random heads.

Usage: llama_drafts.py PROGRAM TARGET_F32.gguf [CASE ...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drafts import noisy_head
from llama_run import run_llama
from rounds import LLAMA3, YARN, Run, exported, verdict, with_taps_moved

from drafthead.heads.base import Head
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.pretrained import load_target

CASES: dict[str, dict[str, Any]] = {
    "eagle3": {"kind": "eagle3", "taps": (4, 11, 20)},
    "dflash": {"kind": "dflash", "taps": (3, 9, 17, 25)},
    "eagle3, normed residual, Llama-3 RoPE": {
        "kind": "eagle3",
        "norm_before_residual": True,
        "rope": LLAMA3,
    },
    "eagle3, narrow, own tables": {
        "kind": "eagle3",
        "tap_norm": "none",
        "own_embedding": 256,
        "own_outputs": 1,
    },
    "dflash, whole vocabulary, YaRN": {"kind": "dflash", "vocab": 49152, "rope": YARN},
    "dflash, causal, window": {"kind": "dflash", "sliding_window": 16, "causal_layers": "all"},
    "dspark": {"kind": "dspark"},
    "dspark, root drafts nothing": {"kind": "dspark", "sample_from_anchor": False},
    "dspark, confidence from the state": {"kind": "dspark", "confidence": "state"},
    "dflash2": {"kind": "dflash2", "vocab": 49152},
}
CONTROLLED = ("eagle3", "dflash", "dspark", "dflash2")
EXACT = "-ctk f32 -ctv f32 -ctkd f32 -ctvd f32 -fa off -n 32"


def main(program: str, model: str, *names: str) -> bool:
    target = load_target("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", "cpu")
    prompt = Template(target).encode("Explain how a rainbow forms.")
    results = []

    def run(head: Head) -> Run:
        with TemporaryDirectory() as scratch:
            folder = exported(head, target, "llama.cpp", Path(scratch))
            return run_llama(program, model, folder, head, target, prompt, EXACT)

    for name in names or CASES:
        head = noisy_head(target, **{"vocab": 4096} | CASES[name])
        control = run(with_taps_moved(head)).agreeing(head, target) if name in CONTROLLED else None
        results.append(
            verdict(
                f"llama.cpp, {name}", theirs := run(head), theirs.agreeing(head, target), control
            )
        )
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
