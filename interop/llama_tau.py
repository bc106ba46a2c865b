"""A head's chain τ in llama.cpp is within 3% of ours.

Usage: llama_tau.py PROGRAM TARGET_F16.gguf HEAD
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from drafts import Chains
from llama_run import run_llama

from drafthead.evaluation.prompts import builtin_prompts
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import load_head
from drafthead.heads.formats.engines.launch import draft_tokens
from drafthead.heads.formats.export.write import export
from drafthead.inference import Engine
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.target import Target

TOKENS = 96


def our_roots(head: Head, target: Target, prompt: list[int], answer: list[int]) -> list[int]:
    """Returns the roots of our rounds. As in llama.cpp, the first is the prompt's last token."""
    text = prompt + answer
    roots = [len(prompt) - 1]
    chains = Chains(head, target, text)
    while roots[-1] < len(text) - 1:
        pairs = zip(
            chains.at(roots[-1], draft_tokens(head))[0], text[roots[-1] + 1 :], strict=False
        )
        roots.append(
            roots[-1] + 1 + [*(drafted == true for drafted, true in pairs), False].index(False)
        )
    return roots


def tau(answers: list[list[int]], depth: int) -> float:
    """Returns τ from each answer's roots, over the rounds that its limit cannot have cut short."""
    whole = [[root for root in roots if root - roots[0] < TOKENS - depth] for roots in answers]
    return sum(roots[-1] - roots[0] for roots in whole) / sum(len(roots) - 1 for roots in whole)


def main(program: str, model: str, name: str) -> bool:
    stored = load_head(name)
    target = load_target(stored.target_name, "float32", "cpu")
    head = stored.bind(target)
    prompts = [ids for _, ids in builtin_prompts(target)]
    with TemporaryDirectory() as scratch:
        export(stored, target, "llama.cpp", Path(scratch))
        options = f"-n {TOKENS}"
        runs = [
            run_llama(program, model, Path(scratch), head, target, prompt, options)
            for prompt in prompts
        ]
    answers = [
        done.token_ids
        for done in Engine.from_pretrained(None, target.model).generate(prompts, TOKENS, 0)
    ]
    # Neither side counts the round in which its answer ends.
    roots = [our_roots(head, target, *pair)[:-1] for pair in zip(prompts, answers, strict=True)]
    depth = draft_tokens(head)
    ours = tau(roots, depth)
    theirs = tau([[root for root, _ in run.drafts] for run in runs], depth)
    passed = abs(theirs / ours - 1) <= 0.03
    print(
        f"{'ok  ' if passed else 'FAIL'} {name}, chains of {depth} on {len(prompts)} prompts: "
        f"τ {theirs:.3f} in llama.cpp and {ours:.3f} here ({theirs / ours - 1:+.1%})"
    )
    return passed


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
