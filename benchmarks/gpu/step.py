"""Times a whole step by tree size and batch, against the time to read weights and cache once.

The target has Llama-3.1-8B's shape and random weights, so acceptance means nothing here.
"""

from argparse import ArgumentParser

import torch

from drafthead.benchmarks.gpu.bench import (
    DRAFT_VOCAB_SIZE,
    GREEDY,
    Bench,
    decoding,
    llama_config,
    random_target,
    time_steps,
)
from drafthead.benchmarks.gpu.machine import bandwidth
from drafthead.utils.device import resolve_dtype

STEPS = 20
COLUMNS = ["nodes", "batch", "step, ms", "floor, ms", "× floor", "× first size", "captured"]


def print_row(cells: list[object]) -> None:
    texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    aligned = [text.rjust(len(column)) for text, column in zip(texts, COLUMNS, strict=True)]
    print("  ".join(aligned), flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--nodes", nargs="+", type=int, default=[1, 4, 16, 64], help="1 is plain")
    parser.add_argument("--context", type=int, default=400)
    parser.add_argument("--shrink", type=int, default=1, help="divides the model's sizes, up to 8")
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    context = arguments.context
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit(
            "error: torch finds no CUDA device. To try without: --device cpu --shrink 8"
        )

    rate = bandwidth(device)
    target = random_target(llama_config(arguments.shrink), device, resolve_dtype(None, device))
    bench = Bench(target, max(arguments.batches), context, DRAFT_VOCAB_SIZE // arguments.shrink)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, {target.precision}, {rate / 1e9:.0f} GB/s, {context} tokens of context")
    print(f"verifies {bench.backend.summary}")
    print_row(COLUMNS)
    first_size: dict[int, float] = {}  # by batch
    for nodes in arguments.nodes:
        core = bench.core(nodes)
        for batch in arguments.batches:
            with decoding(core, batch, context, GREEDY) as step:
                ms = 1000 * time_steps(step, STEPS).seconds
            floor = 1000 * bench.bytes_read(batch, context) / rate
            first = first_size.setdefault(batch, ms)
            captured = "yes" if core.runner.captured else "no"
            print_row([nodes, batch, ms, floor, ms / floor, ms / first, captured])


if __name__ == "__main__":
    main()
