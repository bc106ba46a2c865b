"""Runs llama-speculative-simple, and reads its rounds from the log."""

import os
import re
import subprocess
from pathlib import Path

from rounds import Run

from drafthead.heads.base import Head
from drafthead.heads.formats.engines.launch import draft_tokens, method
from drafthead.targets.target import Target

_ROUND = re.compile(r"accepted (\d+)/(\d+) draft tokens, the last target token is: \((\d+)\)")
_SLOT = re.compile(r"ubatch_print: +\d+: id = +(\d+) ")


def run_llama(
    program: str,
    model: str,
    export: Path,
    head: Head,
    target: Target,
    prompt: list[int],
    options: str,
) -> Run:
    """Generates greedily, with the chains of the head's launch command."""
    drafting = f"--spec-type draft-{method(head)} --spec-draft-n-max {draft_tokens(head)}"
    command = [program, "-m", model, "-md", str(export / "head.gguf")]
    command += f"{drafting} {options} --temp 0 -c 1024 -v --offline --no-escape".split()
    command += ["-t", os.environ.get("OMP_NUM_THREADS", "2"), "-p", target.tokenizer.decode(prompt)]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
        env=os.environ | {"LLAMA_BATCH_DEBUG": "2"},  # logs the tokens of every pass
    )
    if done.returncode or not re.search(rf"encoded +{len(prompt)} tokens", done.stderr):
        raise SystemExit(
            f"{done.stderr[-3000:]}\nllama.cpp failed, or did not read the prompt as {len(prompt)} tokens."
        )
    text = list(prompt)
    drafts = []
    for found in _ROUND.finditer(done.stderr):
        accepted, drafted, last = map(int, found.groups())
        ids = [int(id) for id in _SLOT.findall(done.stderr, 0, found.start())]
        ids = ids[len(ids) - drafted :]
        if ids:
            drafts.append((len(text) - 1, ids))
        text = [*text, *ids[:accepted], last]
    return Run(text, drafts)
