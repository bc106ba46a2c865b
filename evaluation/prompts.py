"""Built-in prompts for measuring, on any target."""

import random
from importlib.resources import files

import yaml

from drafthead.targets.chat.template import Template
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError


def reads_english(target: Target) -> bool:
    """Returns whether the target has a real tokenizer, and not a toy one or none."""
    sentence = "Where is the quick brown fox"
    try:
        return target.decode(target.tokenize(sentence)).lower().split() == sentence.lower().split()
    except DraftheadError:
        return False


def random_prompt(target: Target, rng: random.Random) -> list[int]:
    tokens = [token for token in range(min(target.vocab_size, 1000)) if token not in target.eos_ids]
    return rng.choices(tokens, k=rng.randint(1, max(1, min(12, target.context // 4))))


def builtin_prompts(target: Target) -> list[tuple[str, list[int]]]:
    """Returns each task and its token ids, which leave at least half of the context free."""
    if not reads_english(target):
        rng = random.Random("builtin")
        return [("random tokens", random_prompt(target, rng)) for _ in range(8)]
    tasks = yaml.safe_load(
        (files("drafthead.evaluation") / "prompts.yaml").read_text(encoding="utf-8")
    )
    return [
        (task, Template(target).encode(text)[-(target.context // 2) :])
        for task, texts in tasks.items()
        for text in texts
    ]
