"""What `generate` and `chat` share: their options, and how an answer is printed."""

from __future__ import annotations

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from drafthead.cli.options import add_engine_options
from drafthead.utils.console import coloured, note, printable

if TYPE_CHECKING:
    from drafthead.inference import Engine
    from drafthead.targets.vision.pictures import Picture

_NUMBERS = {
    "temperature": "divide the logits by this; 0 is greedy",
    "top_p": "keep the likeliest tokens up to this total probability",
    "min_p": "drop tokens below this share of the best one's probability",
    "repetition_penalty": "penalise earlier tokens, as transformers does",
    "presence_penalty": "subtract this from the logits of the answer's tokens",
    "frequency_penalty": "subtract this for each of their occurrences",
}
_GREEN = "\x1b[32m{}\x1b[0m"


def _bias(text: str) -> tuple[int, float]:
    token, _, value = text.partition("=")
    return int(token), float(value)


def add_answer_options(parser: ArgumentParser, max_new_tokens: int) -> None:
    add_engine_options(parser, max_new_tokens)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="show the model an image with the first message; may be repeated",
    )
    parser.add_argument(
        "--color",
        choices=["auto", "always", "never"],
        default="auto",
        help="show drafted tokens in green",
    )
    sampling = parser.add_argument_group("sampling (defaults follow the model's generation_config)")
    for name, text in _NUMBERS.items():
        sampling.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="X", help=text)
    sampling.add_argument(
        "--top-k", type=int, metavar="N", help="keep this many tokens; 0 keeps all"
    )
    sampling.add_argument("--seed", type=int, metavar="N", help="seed the sampling")
    sampling.add_argument(
        "--logit-bias",
        type=_bias,
        action="append",
        metavar="ID=X",
        help="add X to a token's logit; may be repeated",
    )
    sampling.add_argument(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end the answer at this text; may be repeated",
    )


def system_messages(arguments: Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


def read_pictures(paths: Sequence[str]) -> list[Picture]:
    """Reads images at once, so that a bad one fails before a model loads."""
    if not paths:
        return []
    from drafthead.targets.vision.pictures import Picture

    pictures = [Picture(path, "the image") for path in paths]
    for picture in pictures:
        picture.decoded()
    return pictures


def user_message(text: str, pictures: Sequence[Picture]) -> dict[str, Any]:
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def print_answer(engine: Engine, prompt: Any, arguments: Namespace) -> str:
    """Prints an answer as it comes and then its figures, and returns its text."""
    color = coloured(arguments.color)
    options = {
        name: getattr(arguments, name)
        for name in (*_NUMBERS, "top_k", "seed", "stop", "max_new_tokens")
    }
    first = None
    for chunk in engine.stream(
        [prompt], logit_bias=arguments.logit_bias and dict(arguments.logit_bias), **options
    ):
        first = first or time.perf_counter()
        text = printable(chunk.text)
        print(_GREEN.format(text) if color and chunk.drafted else text, end="", flush=True)
    print(flush=True)
    done = chunk.completion
    assert done and first
    remarks = [f"{len(done.token_ids)} tokens", f"τ {done.tau:.2f}"]
    if done.steps:
        remarks.append(f"{(len(done.token_ids) - 1) / (time.perf_counter() - first):.1f} tokens/s")
    if done.finish_reason == "length":
        remarks.append("cut at the length limit")
    if done.lossy:
        remarks.append("LOSSY")
    note(f"[{', '.join(remarks)}]")
    return done.text
