"""Times a pass of the CPU kernel by tree size and storage format, beside the read bandwidth.

The weights are random, in the shape of a SmolLM2 model, so nothing is downloaded. A pass takes in
every layer, attention and the lm_head. Each figure is the best of its repeats.
"""

import argparse
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu import huge_pages
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.cpu import stack as cpu_stack
from drafthead.targets.kernels.cpu.quantize import Quantized, quantize
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.kv_cache.layout import causal


class Shape(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int


SHAPES = {
    "135M": Shape(layers=30, hidden=576, inner=1536, heads=9, kv_heads=3),
    "360M": Shape(layers=32, hidden=960, inner=2560, heads=15, kv_heads=5),
    "1.7B": Shape(layers=24, hidden=2048, inner=8192, heads=32, kv_heads=32),
}
FORMATS = ["float32", "bfloat16", "float16", "int8", "int4"]
VOCABULARY = 49152
HEAD_DIM = 64


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def read_bandwidth(repeats: int) -> float:
    """Bytes a second, as torch adds up 1 GB on all its threads."""
    values = huge_pages.zeros(1 << 30).view(torch.float32).fill_(1)
    return values.nbytes / min(seconds(values.sum) for _ in range(repeats))


def random_model(shape: Shape, format: str) -> tuple[cpu_stack.Stack, cpu.Matrix]:
    @cache  # every layer packs a copy of its own
    def weight(outputs: int, inputs: int) -> Tensor | Quantized:
        values = torch.randn(outputs, inputs) / inputs**0.5
        if format == "int8" or format == "int4":
            return quantize(values, format)
        return values.to(getattr(torch, format))

    def matrix(outputs: int, inputs: int) -> cpu.Matrix:
        return cpu.Matrix(weight(outputs, inputs))

    ones = torch.ones(shape.hidden)
    layers = [
        cpu_stack.Layer(
            attention_norm=ones,
            q=matrix(shape.heads * HEAD_DIM, shape.hidden),
            k=matrix(shape.kv_heads * HEAD_DIM, shape.hidden),
            v=matrix(shape.kv_heads * HEAD_DIM, shape.hidden),
            out=matrix(shape.hidden, shape.heads * HEAD_DIM),
            mlp_norm=ones,
            gate=matrix(shape.inner, shape.hidden),
            up=matrix(shape.inner, shape.hidden),
            down=matrix(shape.hidden, shape.inner),
        )
        for _ in range(shape.layers)
    ]
    frequencies = 1e5 ** -torch.linspace(0, 1, HEAD_DIM // 2)
    geometry = cpu_stack.Geometry(shape.heads, shape.kv_heads, 1e-5, frequencies, 1)
    return cpu_stack.Stack(layers, geometry, ones), matrix(VOCABULARY, shape.hidden)


def binary_tree(nodes: int) -> Tensor:
    mask = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        mask[node] |= mask[(node - 1) // 2]
    return mask[None]


def measure(shape: Shape, format: str, options: argparse.Namespace, bandwidth: float) -> list[str]:
    stack, lm_head = random_model(shape, format)
    kv_cache = DenseKVCache()
    kv_cache.truncate(0, 0)

    def timed_pass(mask: Tensor, keep: int | None = None) -> float:
        x = torch.randn(1, mask.shape[1], shape.hidden)
        return seconds(lambda: lm_head(stack(x, kv_cache.layout([0], mask), keep=keep)[0]))

    prefill = partial(timed_pass, causal(1, options.context, torch.device("cpu")), keep=1)
    prefill_seconds = min(prefill() for _ in range(options.prefill_repeats))
    kv_cache.advance([0], [options.context])
    # The sizes take turns, so that a busy spell does not fall on one of them.
    rounds = [
        [timed_pass(binary_tree(nodes)) for nodes in options.nodes] for _ in range(options.repeats)
    ]
    weight_bytes = stack.nbytes + lm_head.nbytes
    kv_bytes = options.context * shape.layers * 2 * shape.kv_heads * HEAD_DIM * 4
    return [
        format,
        f"{weight_bytes / 1e6:.0f}",
        f"{(weight_bytes + kv_bytes) / bandwidth * 1e3:.1f}",
        *(f"{min(times) * 1e3:.1f}" for times in zip(*rounds, strict=True)),
        f"{options.context / prefill_seconds:.0f}",
    ]


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="135M")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--nodes", nargs="+", type=int, default=[1, 4, 8, 16])
    parser.add_argument("--context", type=int, default=256, help="tokens that are prefilled first")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--prefill-repeats", type=int, default=3)
    options = parser.parse_args()
    if not cpu.available():
        parser.exit(1, "The CPU kernel is not available. It needs a C++ compiler.\n")

    bandwidth = read_bandwidth(options.repeats)
    print(
        f"{options.shape}, {options.context} tokens of context, {cpu.instruction_set()},", end=" "
    )
    print(f"{torch.get_num_threads()} threads, read bandwidth {bandwidth / 1e9:.1f} GB/s\n")
    sizes = [f"Pass of {nodes}, ms" for nodes in options.nodes]
    header = [
        "Format",
        "Weights, MB",
        "Reading weights and KV cache, ms",
        *sizes,
        "Prefill, tokens/s",
    ]
    print_row(header)
    print_row(["---"] * len(header))
    for format in options.formats:
        print_row(measure(SHAPES[options.shape], format, options, bandwidth))


if __name__ == "__main__":
    main()
