"""Measures the model families on random weights in their real shapes, behind 512 tokens.

  llama   plain decoding and prefill against llama-bench, on the same GGUF file
  int8    weights a second against the Qwen3-0.6B shape: decoding, prefill and a batch of 8
  passes  a tree of 4 and of 8 nodes with its commit, against a pass of 1, in int8

What is compared takes turns, and the median is shown. `make -C interop llama-tools` builds what the
first needs. The models take about 30 GB, and a first run some minutes to make them.
"""

import json
import random
import subprocess
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch

from drafthead.benchmarks.cpu.passes import binary_tree
from drafthead.benchmarks.cpu.random_models import SHAPES, checkpoint, gguf_file
from drafthead.evaluation.report import table
from drafthead.inference import Engine
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.loading import load_core
from drafthead.targets.backends.base import Backend
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.mapped import MappedTarget

BASE = "qwen3-0.6b"
CONTEXT = 512
DECODED = 32
BATCH = 8
SHORT_PROMPT = 16
NODES = (1, 4, 8)
TURNS = 5  # that each size of tree has
PASSES = 3  # in a turn. The first does not count: it finishes the commit of another size
RNG = random.Random(0)

Figures = Sequence[float]


def prompt(length: int) -> list[int]:
    return RNG.choices(range(1000, 10000), k=length)


def in_turns(runs: Sequence[Callable[[], Figures]], rounds: int) -> list[list[float]]:
    """Returns the median of each figure of each run."""
    by_round = [[run() for run in runs] for _ in range(rounds)]
    return [list(map(median, zip(*own, strict=True))) for own in zip(*by_round, strict=True)]


@cache
def warm_core(target: Path, quantize: str | None = None) -> EngineCore:
    core = load_core(None, target, device="cpu", quantize=quantize)
    Engine(core).generate([prompt(CONTEXT)], 2, temperature=0)
    return core


def our_rates(core: EngineCore) -> Figures:
    """Returns the tokens a second of decoding and of prefill."""
    started = time.perf_counter()
    chunks = Engine(core).stream([prompt(CONTEXT)], DECODED + 1, temperature=0, eos_token_id=[])
    times = [time.perf_counter() for _ in chunks]
    assert len(times) == DECODED + 1
    return DECODED / (times[-1] - times[0]), CONTEXT / (times[0] - started)


def batch_rate(core: EngineCore) -> float:
    """Returns the tokens a second of short requests together, once all of them are prefilled."""
    prompts = [prompt(SHORT_PROMPT) for _ in range(BATCH)]
    chunks = Engine(core).stream(prompts, DECODED + 1, temperature=0, eos_token_id=[])
    times = [time.perf_counter() for _ in chunks]
    assert len(times) == BATCH * (DECODED + 1)
    return BATCH * DECODED / (times[-1] - times[BATCH - 1])


def llama_rates(work: Path, model: Path) -> Figures:
    """Does `our_rates` with llama-bench, which warms up by itself."""

    def rate(options: str) -> float:
        options += f" -t {torch.get_num_threads()} -r 1 -o json"
        command = [work / "llama.cpp/bin/llama-bench", "-m", model, *options.split()]
        done = subprocess.run(command, check=True, capture_output=True)
        return float(json.loads(done.stdout)[0]["avg_ts"])

    return rate(f"-p 0 -n {DECODED} -d {CONTEXT}"), rate(f"-p {CONTEXT} -n 0")


def against_llama(arguments: Namespace) -> list[list[str]]:
    rows = [["shape", "file", "decoding, tokens/s", "llama.cpp", "prefill, tokens/s", "llama.cpp"]]
    for shape in arguments.shapes:
        for kind in arguments.types:
            path = gguf_file(arguments, shape, kind)
            runs = [partial(our_rates, warm_core(path)), partial(llama_rates, arguments.work, path)]
            rows.append([shape, kind])
            for ours, theirs in zip(*in_turns(runs, arguments.rounds), strict=True):
                rows[-1] += [f"{ours:.1f} ({ours / theirs:.2f}×)", f"{theirs:.1f}"]
            del runs
            warm_core.cache_clear()
    return rows


def weights_read(target: MappedTarget) -> tuple[float, float]:
    """Returns how many weights a token meets in the layers, and in the lm_head."""
    spec = target.spec
    shares = {name: 1.0 for name in spec.matrices if name not in spec.tables}
    for experts in (layer.experts for layer in spec.layers if layer.experts):
        for name in *experts.mlp.gate_up, experts.mlp.down:
            shares[name] = experts.top_k / experts.num_experts
    matrices = ((target.weights[f"{name}.weight"], share) for name, share in shares.items())
    layers = sum(one.outputs * one.inputs * share for one, share in matrices)
    return layers, target.vocab_size * target.hidden_size


def int8_cores(arguments: Namespace) -> dict[str, EngineCore]:
    shapes = [BASE, *arguments.shapes]
    return {shape: warm_core(checkpoint(arguments, shape), "int8") for shape in shapes}


def against_base(arguments: Namespace) -> list[list[str]]:
    cores = int8_cores(arguments)
    runs = [lambda core=core: (*our_rates(core), batch_rate(core)) for core in cores.values()]
    rows = [["shape, tokens/s (weights/s)", "decoding", "prefill", f"a batch of {BATCH}"]]
    base: list[float] = []
    for (shape, core), rates in zip(cores.items(), in_turns(runs, arguments.rounds), strict=True):
        layers, lm_head = weights_read(core.backend.target)
        counts = layers + lm_head, layers, layers + lm_head  # a prefill skips the lm_head
        speeds = [rate * count for rate, count in zip(rates, counts, strict=True)]
        base = base or speeds
        cells = zip(rates, speeds, base, strict=True)
        rows.append([shape, *(f"{rate:.1f} ({own / other:.2f}×)" for rate, own, other in cells)])
    return rows


@torch.inference_mode()
def pass_seconds(backend: Backend) -> Figures:
    """Times a binary tree of each size, with the commit of its longest path."""
    sequence = KVSequence.alone(CONTEXT + TURNS * PASSES * sum(NODES) + max(NODES))
    batch = HostBatch([sequence])
    backend.prefill(sequence, prompt(CONTEXT), ())

    def timed(nodes: int) -> float:
        mask = binary_tree(nodes)
        tokens = torch.tensor([prompt(nodes)])
        path = mask[0, -1].nonzero().flatten().tolist()
        started = time.perf_counter()
        backend.verify(batch, tokens, mask, ())
        backend.commit(batch, [path])
        return time.perf_counter() - started

    def turn(nodes: int) -> Figures:
        _, *counted = (timed(nodes) for _ in range(PASSES))
        return [median(counted)]

    return [seconds for (seconds,) in in_turns([partial(turn, size) for size in NODES], TURNS)]


def passes(arguments: Namespace) -> list[list[str]]:
    cores = int8_cores(arguments)
    runs = [partial(pass_seconds, core.backend) for core in cores.values()]
    rows = [["shape", "1 node, ms", *(f"{size} nodes (against {BASE})" for size in NODES[1:])]]
    base: list[float] = []
    for shape, (one, *larger) in zip(cores, in_turns(runs, arguments.rounds), strict=True):
        ratios = [seconds / one for seconds in larger]
        base = base or ratios
        cells = [
            f"{own:.2f}× ({own / other:.2f}×)" for own, other in zip(ratios, base, strict=True)
        ]
        rows.append([shape, f"{1000 * one:.1f}", *cells])
    return rows


MEASURES = {"llama": against_llama, "int8": against_base, "passes": passes}


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--work", type=Path, default=Path("interop/.work"), help="WORK of interop/Makefile")
    add("--models", type=Path, help="the folder that keeps the models; by default in --work")
    add("--shapes", nargs="+", choices=SHAPES, default=[one for one in SHAPES if one != BASE])
    add("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    add("--types", nargs="+", default=["Q8_0", "Q4_K_M"], help="of the GGUF files")
    add("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    arguments.models = arguments.models or arguments.work / "random-models"
    for measure in arguments.measures:
        print(table(MEASURES[measure](arguments)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
