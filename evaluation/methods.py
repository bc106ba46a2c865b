"""Ways of decoding that can be timed against each other in turns."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from tqdm import tqdm

from drafthead.evaluation.stock import Stock
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request

_WARM_UP_TOKENS = 8


@dataclass
class Run:
    tokens: list[int]
    first_seconds: float  # to the first token
    decode_seconds: float  # from the first token to the last
    # Tokens from each target pass after the prefill.
    counts: list[int] = field(default_factory=list)
    prompt_length: int = 0
    positions: int = 0  # that the target computed in those passes
    # Each token's text, and if it was drafted.
    pieces: list[tuple[str, bool]] = field(default_factory=list)


Method = Callable[[Request], Run]


def core_method(core: EngineCore) -> Method:
    def run(request: Request) -> Run:
        core.clear()  # a cached prefix would flatter the time to the first token
        outputs = []
        times = [time.perf_counter()]
        for output in core.run([request]):
            outputs.append(output)
            times.append(time.perf_counter())
        return Run(
            tokens=[token for output in outputs for token in output.tokens],
            first_seconds=times[1] - times[0],
            decode_seconds=times[-1] - times[1],
            counts=[len(output.tokens) for output in outputs[1:]],
            prompt_length=len(request.prompt),
            positions=sum(output.num_nodes for output in outputs),
            pieces=[
                (text, i < output.num_drafted)
                for output in outputs
                for i, text in enumerate(output.texts)
            ],
        )

    return run


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then the tokens of each pass."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        """Does nothing, since nothing is buffered."""


def transformers_method(stock: Stock, prompt_lookup_num_tokens: int | None = None) -> Method:
    """Makes a method of transformers' `generate`. The processor's time counts, as it does for us."""

    @torch.inference_mode()
    def run(request: Request) -> Run:
        params = request.params
        options: dict[str, object] = {"do_sample": params.temperature > 0}
        if params.temperature:
            options |= {
                "temperature": params.temperature,
                "top_k": params.top_k,
                "top_p": params.top_p,
            }
        if prompt_lookup_num_tokens:
            options["prompt_lookup_num_tokens"] = prompt_lookup_num_tokens
        watch = _Stopwatch()
        started = time.perf_counter()
        model, inputs = stock.inputs(request)
        output = model.generate(
            **inputs,
            max_new_tokens=params.max_new_tokens,
            streamer=watch,
            use_cache=True,
            return_dict_in_generate=False,
            tokenizer=stock.target.tokenizer if params.stop else None,
            **options,
        )
        return Run(
            tokens=output[0, len(request.prompt) :].tolist(),
            first_seconds=watch.times[1] - started,
            decode_seconds=watch.times[-1] - watch.times[1],
            counts=watch.counts[2:],
            prompt_length=len(request.prompt),
        )

    return run


def baselines(core: EngineCore, names: Sequence[str]) -> dict[str, Method]:
    """Makes the named methods that a drafting core can be compared with."""
    stock = cache(lambda: Stock(core.target))
    known: dict[str, Callable[[], Method]] = {
        "plain": lambda: core_method(core.without_drafter()),
        "head-only": lambda: core_method(core.with_config(lookup=False)),
        "lookup-only": lambda: core_method(core.without_drafter(lookup=True)),
        "transformers": lambda: transformers_method(stock()),
        "transformers-lookup": lambda: transformers_method(stock(), prompt_lookup_num_tokens=10),
    }
    return {name: known[name]() for name in names}


def run_interleaved(
    methods: Mapping[str, Method], requests: Sequence[Request]
) -> dict[str, list[Run]]:
    """Runs the methods in turns, prompt by prompt, so that noise hits all alike."""
    by_length = sorted(requests, key=lambda request: len(request.prompt))
    for method in methods.values():
        for request in by_length[0], by_length[-1]:
            method(request.capped(_WARM_UP_TOKENS))
    names = list(methods)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for number, request in enumerate(
        tqdm(requests, desc="benchmark", unit="prompt", disable=None, leave=False)
    ):
        first = number % len(names)  # none always goes first
        for name in names[first:] + names[:first]:
            runs[name].append(methods[name](request))
    return runs
