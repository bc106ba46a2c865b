"""vLLM drafts the same ids as we do from random heads, and from trained ones.

Usage: vllm_check.py ITS_PYTHON [CASE_OR_HEAD ...]
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drafts import noisy_head
from rounds import LLAMA3, Run, exported, verdict, with_taps_moved

import tiny
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import load_head
from drafthead.heads.formats.engines.launch import vllm_options
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.target import Target

VOCAB = 256
# vLLM's kernels want attention heads that are at least 32 wide.
SIZES = {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 8}
EAGLE31 = {"tap_norm": "each", "norm_output": True, "num_layers": 2, "taps": (2, 3, 5, 7)}
# name: (the target's family, the export's format, the head)
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "eagle3": ("llama", "vllm", {"kind": "eagle3", "taps": (2, 3, 7), "rope": LLAMA3}),
    "eagle3.1": ("llama", "vllm", {"kind": "eagle3", **EAGLE31}),
    "eagle3-narrow": ("llama", "vllm", {"kind": "eagle3", "own_embedding": 64, "own_outputs": 1}),
    "eagle3-window": ("llama", "vllm", {"kind": "eagle3", "taps": (2, 3, 7), "sliding_window": 8}),
    "eagle": ("llama", "vllm", {"kind": "eagle", "vocab": VOCAB}),
    "medusa": ("llama", "vllm", {"kind": "medusa", "num_layers": 2}),
    "mtp": ("llama", "vllm", {"kind": "mtp", "vocab": VOCAB}),
    "mtp-glm": ("glm4_moe", "vllm", {"kind": "mtp", "vocab": VOCAB, "zero_first_embedding": True}),
    "dflash": ("llama", "vllm", {"kind": "dflash", "taps": (2, 3, 7)}),
    "speculators-eagle3": ("llama", "speculators", {"kind": "eagle3", **EAGLE31}),
    "speculators-dflash": ("llama", "speculators", {"kind": "dflash", "taps": (2, 3, 7)}),
}
PROMPT = list(range(3, 120, 7))
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
tiny.FAMILIES["glm4_moe"] = ("glm4_moe", True, {"head_dim": 32, "n_routed_experts": 4, **EXPERTS})


def share_key_norms(head: Head) -> None:
    """Gives every DFlash layer the first one's key norm, as vLLM 0.32's CPU build applies it."""
    norms = [x for name, x in head.state_dict().items() if name.endswith("k_norm.weight")]
    for weight in norms[1:]:
        weight.copy_(norms[0])


def prepare(name: str, work: Path) -> tuple[Head, Target, dict[str, Any]]:
    """Exports a case, or else the head of that name, and gives the job for `vllm_side.py`."""
    if name in CASES:
        family, engine, settings = CASES[name]
        folder = tiny.save(tiny.make_model(family, **SIZES), work / "target")
        target = load_target(folder, "float32", "cpu")
        share_key_norms(head := noisy_head(target, **{"vocab": 100} | settings))
        prompt = PROMPT
    else:
        stored = load_head(name)
        target = load_target(stored.target_name, "float32", "cpu")
        head = stored.bind(target)
        engine = "vllm"
        prompt = Template(target).encode("Explain how a rainbow forms.")
    options = vllm_options(head, target, str(exported(head, target, engine, work / "export")))
    return head, target, {"options": options, "prompt": prompt}


def main(python: str, names: list[str], work: Path) -> bool:
    version = "from importlib.metadata import packages_distributions as p, version; print(version(p()['vllm'][0]))"
    found = subprocess.run([python, "-c", version], capture_output=True, text=True)
    if found.returncode:
        print(
            f"SKIPPED vLLM: {python} does not have it. Name one that does: make interop VLLM_PYTHON=..."
        )
        return True
    release = tuple(map(int, found.stdout.split(".")[:2]))
    if release > (0, 32) and "medusa" in names:
        print("SKIPPED vLLM, medusa: releases after 0.32 do not have it.")
        names.remove("medusa")

    heads = {}
    jobs = {}
    results = []
    for number, name in enumerate(names):
        head, target, jobs[number] = prepare(name, work / str(number))
        heads[name] = head, target
        # Its later steps read the state before the final norm.
        if name == "mtp-glm" and release < (0, 35):
            jobs[number]["options"]["speculative_config"]["num_speculative_tokens"] = 1
    (work / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run([python, str(Path(__file__).with_name("vllm_side.py")), str(work)], check=True)

    for number, (name, (head, target)) in enumerate(heads.items()):
        if not (work / f"{number}.json").exists():
            print(
                (work / f"{number}.log").read_text()[-3000:], f"\nFAIL vLLM, {name}: it did not run"
            )
            results.append(False)
            continue
        run = Run(**json.loads((work / f"{number}.json").read_text()))
        control = run.agreeing(with_taps_moved(head), target) if name in CASES else None
        results.append(
            verdict(
                f"vLLM {found.stdout.strip()}, {name}", run, run.agreeing(head, target), control
            )
        )
    return all(results)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit(not main(sys.argv[1], sys.argv[2:] or [*CASES, "smollm2-135m"], Path(scratch)))
