"""Prompts that the target writes for itself, so that training needs no data set.

It completes varied openings in the user's turn of its own chat template (Magpie; Xu et al., 2024),
and continues others as plain text to get passages and foreign sentences.
"""

import random
import re
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

import yaml

from drafthead.evaluation.prompts import random_prompt, reads_english
from drafthead.targets.chat.template import Template
from drafthead.targets.target import Target

# Samples a continuation of each (token ids, most new tokens).
Continue = Callable[[list[tuple[list[int], int]]], list[list[int]]]

_PASSAGE_USES = 3  # a passage costs more to write than to read, so several prompts share it
_MARK = "\ue000"


@cache
def _seeds() -> dict[str, Any]:
    return dict(
        yaml.safe_load(
            (files("drafthead.training.data.generation") / "openings.yaml").read_text(
                encoding="utf-8"
            )
        )
    )


def _fill(templates: list[str], rng: random.Random, **given: str) -> str:
    def slot(found: re.Match[str]) -> str:
        if found[1] in given:
            return given[found[1]]
        if found[1] == "n":
            return str(rng.choice([rng.randint(2, 30), rng.randint(2, 20) * 5]))
        return str(
            rng.randint(1850, 2020)
            if found[1] == "year"
            else rng.choice(_seeds()["words"][found[1]])
        )

    return re.sub(r"\{(\w+)\}", slot, rng.choice(templates))


def _whole_sentences(text: str) -> str:
    ends = [found.end() for found in re.finditer(r"[.?!](?=\s|$)", text) if found.end() > 30]
    return text[: ends[-1]] if ends else text


def _grown(
    target: Target, proceed: Continue, openings: list[str], limits: list[int], before: str = ""
) -> list[str]:
    starts = [target.tokenize(before + opening, special_tokens=not before) for opening in openings]
    grown = zip(openings, starts, proceed(list(zip(starts, limits, strict=True))), strict=True)
    # Decoded behind the opening's last token, since some tokenizers drop a leading space.
    return [
        text + target.decode(start[-1:] + more)[len(target.decode(start[-1:])) :]
        for text, start, more in grown
    ]


def write_passages(
    target: Target, proceed: Continue, count: int, longest: int, rng: random.Random
) -> list[str]:
    """Returns pieces of prose, each with up to about `longest` tokens."""
    openings = [_fill(_seeds()["passage"], rng) for _ in range(count)]
    limits = [rng.randint(longest // 2, longest) for _ in openings]
    return [_whole_sentences(text) for text in _grown(target, proceed, openings, limits)]


def write_prompts(
    target: Target, proceed: Continue, count: int, rng: random.Random
) -> list[list[int]]:
    if not reads_english(target):
        return [random_prompt(target, rng) for _ in range(count)]
    seeds = _seeds()
    if not target.has_template:
        texts = [
            _fill(
                seeds[rng.choice(["passage", "passage", "chat", "question", "code", "maths"])], rng
            )
            for _ in range(count)
        ]
        starts = [(target.tokenize(text), rng.choice([8, 16, 32, 96])) for text in texts]
        return [start + more for (start, _), more in zip(starts, proceed(starts), strict=True)]

    grow = partial(_grown, target, proceed)
    tasks = rng.choices(list(seeds["weights"]), list(seeds["weights"].values()), k=count)
    spoken = [task for task in tasks if task not in ("translation", "summary", "reading")]
    user_turn = (
        Template(target).render([{"role": "user", "content": _MARK}]).text.partition(_MARK)[0]
    )
    limits = [{"question": 16, "maths": 56}.get(task, 40) for task in spoken]
    prompts = [
        _whole_sentences(text)
        for text in grow([_fill(seeds[task], rng) for task in spoken], limits, user_turn)
    ]
    questions = [
        text for task, text in zip(spoken, prompts, strict=True) if task == "question"
    ] or ["What happened?"]

    foreign = rng.choices(seeds["foreign"], k=tasks.count("translation"))
    long = [task for task in tasks if task in ("summary", "reading")]
    openings = [_fill(seeds["passage"], rng) for _ in long[::_PASSAGE_USES]]
    limits = [rng.randint(80, 280) for _ in openings] + [rng.randint(6, 24) for _ in foreign]
    texts = grow(openings + [_fill([start], rng) for _, start in foreign], limits)
    passages = [_whole_sentences(text) for text in texts[: len(openings)]]
    for (tongue, _), text in zip(foreign, texts[len(openings) :], strict=True):
        prompts.append(
            _fill(
                seeds["translation"],
                rng,
                tongue=tongue,
                text=_whole_sentences(text.partition("\n")[0]),
            )
        )
    for index, task in enumerate(long):
        text = passages[index // _PASSAGE_USES]
        if rng.random() < 0.2:  # some far longer contexts
            text = "\n".join([*rng.sample(passages, min(2, len(passages))), text])
        phrase = rng.choice(re.findall(r"(?:[A-Z]|the )\w+ \w+ \w+", text) or ["this"])
        prompts.append(
            _fill(seeds[task], rng, text=text, phrase=phrase, question=rng.choice(questions))
        )
    return [Template(target).encode(prompt.strip()) for prompt in prompts]
