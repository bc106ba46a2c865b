"""Times a pass of the CPU kernel by tree size and storage format, beside the read bandwidth.

The weights are random, in the shape of a SmolLM2 model, so nothing is downloaded. A pass takes in
every layer, attention and the lm_head. Each figure is the best of its repeats.
"""

import argparse
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.evaluation.timing import seconds
from drafthead.targets.kernels.cpu import huge_pages
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.cpu.quantize import Quantized, quantize
from drafthead.targets.kernels.cpu.stack import Stack
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import AttentionLayout, causal
from drafthead.targets.models.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, RopeSpec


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
CPU = torch.device("cpu")


def read_bandwidth(repeats: int) -> float:
    """Returns the bytes a second at which torch adds up 1 GB on all its threads."""
    values = huge_pages.zeros(1 << 30).view(torch.float32).fill_(1)
    return values.nbytes / min(seconds(values.sum, CPU) for _ in range(repeats))


def random_model(shape: Shape, format: str) -> tuple[Stack, cpu.Matrix]:
    """Returns the layers and the lm_head."""
    hidden = shape.hidden
    sizes = {
        "q": (shape.heads * HEAD_DIM, hidden),
        "kv": (shape.kv_heads * HEAD_DIM, hidden),
        "out": (hidden, shape.heads * HEAD_DIM),
        "up": (shape.inner, hidden),
        "down": (hidden, shape.inner),
        "lm_head": (VOCABULARY, hidden),
    }

    @cache  # every layer packs a copy of its own
    def weight(name: str) -> Tensor | Quantized:
        values = torch.randn(sizes[name]) / sizes[name][1] ** 0.5
        if format == "int8" or format == "int4":
            return quantize(values, format)
        return values.to(getattr(torch, format))

    rope = RopeSpec(tuple((1e5 ** -torch.linspace(0, 1, HEAD_DIM // 2)).tolist()))
    attention = AttentionSpec(shape.heads, shape.kv_heads, HEAD_DIM, rope, ("q", "kv", "kv"), "out")
    layer = LayerSpec("norm", "norm", attention, mlp=MlpSpec(shape.inner, ("up", "up"), "down"))
    spec = DecoderSpec(hidden, 1e-5, (layer,) * shape.layers, "norm")
    stack = Stack(
        spec,
        SimpleNamespace(
            packed=lambda name, rows=None: cpu.Matrix(weight(name)),
            vector=lambda name: torch.ones(hidden),
        ),
    )
    return stack, cpu.Matrix(weight("lm_head"))


def binary_tree(nodes: int) -> Tensor:
    mask = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        mask[node] |= mask[(node - 1) // 2]
    return mask[None]


def measure(shape: Shape, format: str, options: argparse.Namespace, bandwidth: float) -> list[str]:
    stack, lm_head = random_model(shape, format)
    batch = HostBatch([KVSequence.alone(options.context + max(options.nodes))])

    def timed_pass(mask: Tensor, num_logits: int | None = None) -> float:
        x = torch.randn(1, mask.shape[1], shape.hidden)
        layout = AttentionLayout(batch, mask)
        return seconds(lambda: lm_head(stack(x, layout, (), num_logits)[0]), CPU)

    prefill = partial(timed_pass, causal(1, options.context, CPU), num_logits=1)
    prefill_seconds = min(prefill() for _ in range(options.prefill_repeats))
    batch.advance([options.context])
    # The sizes take turns, so that a busy spell does not fall on one of them.
    rounds = [
        [timed_pass(binary_tree(nodes)) for nodes in options.nodes] for _ in range(options.repeats)
    ]
    weight_bytes = stack.nbytes + lm_head.nbytes
    kv_bytes = options.context * batch.cache.bytes_per_token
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
    header = ["Format", "Weights, MB", "Reading weights and KV, ms", *sizes, "Prefill, tokens/s"]
    print_row(header)
    print_row(["---"] * len(header))
    for format in options.formats:
        print_row(measure(SHAPES[options.shape], format, options, bandwidth))


if __name__ == "__main__":
    main()
