"""`drafthead generate`."""

from __future__ import annotations

import sys
import time
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from drafthead.cli.options import add_engine_options, announce_loading, load_engine_core
from drafthead.utils.console import coloured, note, printable
from drafthead.utils.errors import DraftheadError

if TYPE_CHECKING:
    from drafthead.inference import Engine

HELP = "answer a prompt, or chat"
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


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="the user's message; leave it out to chat"
    )
    add_engine_options(parser, max_new_tokens=256)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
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


def _answer(engine: Engine, prompt: Any, arguments: Namespace) -> str:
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


def _chat(
    engine: Engine, messages: list[dict[str, str]], templated: bool, arguments: Namespace
) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if not line.strip():
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            # A model without a chat template continues each line on its own.
            answer = _answer(engine, asked if templated else line, arguments)
            messages = [*asked, {"role": "assistant", "content": answer}]
        except (KeyboardInterrupt, DraftheadError) as error:
            if not interactive:
                raise
            note(f"error: {error}" if isinstance(error, DraftheadError) else "\n[stopped]")


def run(arguments: Namespace) -> None:
    announce_loading(arguments)
    from drafthead.inference import Engine

    core = load_engine_core(arguments)
    engine = Engine(core)
    note(engine.summary)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    if arguments.prompt is None:
        _chat(engine, system, core.target.has_template, arguments)
    elif system:
        _answer(engine, [*system, {"role": "user", "content": arguments.prompt}], arguments)
    else:
        _answer(engine, arguments.prompt, arguments)
