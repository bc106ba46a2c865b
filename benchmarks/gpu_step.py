"""The cost of a whole step by tree size and batch, against the time to read its weights and cache once.

The target has Llama-3.1-8B's shape and random weights, so nothing is downloaded, and acceptance means nothing here.
"""

import statistics
import time
from argparse import ArgumentParser
from itertools import islice

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from drafthead.evaluation.report import table
from drafthead.evaluation.timing import seconds
from drafthead.heads.kinds import new_head
from drafthead.inference.batch import EngineConfig
from drafthead.inference.core import EngineCore
from drafthead.inference.drafting.heads import head_drafter
from drafthead.inference.graphs import cuda_capture
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.probe import choose_backend
from drafthead.targets.loading import load_target, resolve_dtype

STEPS, WARM_UP = 20, 3


def bandwidth(device: torch.device, size: int) -> float:
    """Bytes a second of a plain copy, which reads and writes each."""
    source = torch.ones(size, dtype=torch.uint8, device=device)
    copy = torch.empty_like(source)
    return 2 * size / min(seconds(lambda: copy.copy_(source), device) for _ in range(5))


def step_seconds(core: EngineCore, batch: int, context: int) -> float:
    """The median from one step's tokens to the next's, with all that the host does between them."""
    prompts = torch.randint(core.target.vocab_size, (batch, context), generator=torch.Generator().manual_seed(0))
    requests = [Request(index, tuple(prompt), SamplingParams(1024)) for index, prompt in enumerate(prompts.tolist())]
    firsts = (output for output in core.run(requests) if output.phase == "decode" and output.request_id == 0)
    times = [time.perf_counter() for _ in islice(firsts, WARM_UP + STEPS)]
    return statistics.median(torch.tensor(times[WARM_UP:], dtype=torch.float64).diff().tolist())


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--nodes", nargs="+", type=int, default=[1, 4, 16, 64], help="1 is plain decoding")
    parser.add_argument("--context", type=int, default=400)
    parser.add_argument("--shrink", type=int, default=1, help="divide the model's sizes by this, up to 8")
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    device, shrink = arguments.device, arguments.shrink
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("error: torch finds no CUDA device. To try the script without one: --device cpu --shrink 8")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(**{name: size // shrink for name, size in sizes.items()}, max_position_embeddings=1 << 17)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=resolve_dtype(None, device)).requires_grad_(False)
    target = load_target(model)
    backend = choose_backend(target)
    drafter = head_drafter(new_head("eagle3", target, 32000 // shrink).bind(target).freeze(target.dtype), target)
    capture = cuda_capture(target.device) if device.type == "cuda" else None

    rate = bandwidth(device, (1 << 30) // shrink)
    weights = sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes
    slot = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * target.dtype.itemsize
    name = torch.cuda.get_device_name(device) if capture else "CPU"
    print(f"{name}, {target.dtype}, {rate / 1e9:.0f} GB/s, {arguments.context} tokens of context; {backend.summary}")
    rows = [["batch", "nodes", "step, ms", "floor, ms", "times the floor", "times the first size", "captured"]]
    for batch in arguments.batches:
        floor, costs = (weights + batch * arguments.context * slot) / rate, []
        for nodes in arguments.nodes:
            settings = EngineConfig(nodes, lookup=nodes > 1, max_batch_size=batch, capture=capture)
            core = EngineCore(backend, drafter if nodes > 1 else None, settings)
            costs.append(step_seconds(core, batch, arguments.context))
            figures = [1000 * costs[-1], 1000 * floor, costs[-1] / floor, costs[-1] / costs[0]]
            captured = "yes" if core.runner.captured else "no"
            rows.append([str(batch), str(nodes), *(f"{figure:.2f}" for figure in figures), captured])
    print(table(rows))


if __name__ == "__main__":
    main()
