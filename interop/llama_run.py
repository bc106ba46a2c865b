"""Runs llama-speculative-simple, and reads its rounds from the log."""

import os
import re
import subprocess
from pathlib import Path

from rounds import Run

from drafthead.targets.target import Target

_EVENT = re.compile(
    r"candidate +0, pos +\d+: +(\d+)|accepted (\d+)/\d+ draft tokens, the last target token is: \((\d+)\)"
)


def run_llama(
    program: str, model: str, head: Path, kind: str, target: Target, prompt: list[int], options: str
) -> Run:
    """Greedy, with chains of three."""
    command = [
        program,
        "-m",
        model,
        "-md",
        str(head / "head.gguf"),
        "--spec-type",
        f"draft-{kind}",
        *options.split(),
    ]
    command += [
        "--spec-draft-n-max",
        "3",
        "--temp",
        "0",
        "-c",
        "1024",
        "-v",
        "--offline",
        "--no-escape",
    ]
    command += ["-t", os.environ.get("OMP_NUM_THREADS", "2"), "-p", target.tokenizer.decode(prompt)]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if done.returncode or not re.search(rf"encoded +{len(prompt)} tokens", done.stderr):
        raise SystemExit(
            f"{done.stderr[-3000:]}\nllama.cpp failed, or did not read the prompt as {len(prompt)} tokens."
        )
    text = list(prompt)
    drafts = []
    ids = []
    for drafted, accepted, last in _EVENT.findall(done.stderr):
        if drafted:
            ids.append(int(drafted))
            continue
        if ids:
            drafts.append((len(text) - 1, ids))
        text = [*text, *ids[: int(accepted)], int(last)]
        ids = []
    return Run(text, drafts)
