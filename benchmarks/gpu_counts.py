"""What can be measured of a GPU's decode step without a GPU, for Llama-3.1-8B's shape and EAGLE-3.

It needs Triton, and downloads SmolLM2's tokenizer for the host's time.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from gpu_bench import (
    GREEDY,
    TOP_P,
    Bench,
    decoding,
    llama_config,
    random_target,
    time_steps,
    tiny_config,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer
from triton.runtime.interpreter import InterpreterBuilder

from drafthead.heads.kinds import new_head
from drafthead.inference.batch import Builder, DraftPlan, EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.graphs import Graphs, _Key
from drafthead.inference.cuda.head_kernels import use_kernels
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.sampler import Sampler, SamplingState, Stages
from drafthead.inference.spec_decode.head_drafter import forward_drafter
from drafthead.inference.spec_decode.step import StepSpec
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.torch import GpuLlamaForward
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kernels.select import PLAIN, TRITON
from drafthead.targets.kernels.triton import launch as gpu
from drafthead.targets.kv_cache.paged import PagePool
from drafthead.targets.target import Target, WeightSample

META = torch.device("meta")
CPU = torch.device("cpu")
NO_KERNEL = ("empty", "new_empty", "_unsafe_view")


class Counter(TorchDispatchMode):
    """Of the operators that compute. A few of them, such as topk, are several kernels on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.bytes = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        if not operator.is_view and not operator.__name__.startswith(NO_KERNEL):
            self.launches += 1
            self.bytes += sum(
                x.nbytes for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)
            )
        return result


def meta_graphs() -> Graphs:
    with META:
        model = AutoModelForCausalLM.from_config(llama_config(), dtype=torch.bfloat16)
        target = Target(model.requires_grad_(False), None, "8B")
        target.sample_weights = lambda: WeightSample([0.0], 0)  # there are no values to sample
        head = new_head("eagle3", target, 32000).bind(target).freeze(target.dtype)
    use_kernels(head, TRITON)
    pool = PagePool(4096, META, TRITON.attend_pages)
    backend = TreeBackend(target, GpuLlamaForward(target, TRITON)).on_pages(pool)
    drafter = forward_drafter(head, target)
    drafter.share_pages(backend.cache)
    drafter.prefill(0, [0, 0], backend.prefill(0, [0], 0, drafter.taps).hidden_states)
    backend.free(0)
    return Graphs(backend, drafter, EngineConfig(pool=pool, fused_sampling=True))


def count_launches(graphs: Graphs, launch: mock.Mock) -> None:
    for rows, nodes, depth in (1, 1, 0), (1, 32, 6), (32, 8, 4):
        for lookup, sampling in (False, False), (True, False), (True, True):
            plan = DraftPlan.of(Builder.TOP_K, nodes, True, depth, lookup and nodes > 1)
            key = _Key(
                rows, 2048, StepSpec(plan, graphs.drafter.taps, None), Stages(sampling=sampling)
            )
            graph = graphs._new_graph(key)
            launch.reset_mock()
            with Counter() as counter:
                graphs._step(graph, key)
            total = counter.launches + launch.call_count
            print(f"launches, {rows} rows, {nodes} nodes, {lookup=}, {sampling=}: {total}")


def measure_pool(graphs: Graphs) -> None:
    pool = graphs.config.pool
    for id, length in enumerate([16_000] + [1024] * 31):
        assert graphs.backend.cache.reserve(id, length + 60)  # with the largest tuned draft
    page_bytes = pool.nbytes / (pool.num_pages + 1)
    used = (pool.num_pages - pool.num_free) * page_bytes
    print(f"pool, 31 rows of 1,024 tokens and one of 16,000, target and head: {used / 1e9:.1f} GB")


def sampling_bytes(params: SamplingParams) -> None:
    """For 32 rows of 8 nodes. The kernel's loads are counted for one node, as all load the same."""
    size = llama_config().vocab_size

    def sample(rows: int, nodes: int, device: torch.device, fused: bool) -> Callable[[], object]:
        states = [SamplingState(Request(0, (0,), params), size, device)] * rows
        logits = torch.randn(rows, nodes, size, device=device).bfloat16()
        tree = Tree.chain(torch.zeros(rows, nodes, dtype=torch.long, device=device))
        sampler = Sampler(states, size, device, fused)
        return lambda: sampler.sample(logits, tree)

    in_torch = sample(32, 8, META, fused=False)
    with Counter() as counter:
        in_torch()
    loaded = []
    load = InterpreterBuilder.create_masked_load

    def counted_load(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        result = load(builder, pointers, mask, *rest)
        loaded.append(int(mask.data.sum()) * result.data.itemsize)
        return result

    with mock.patch.object(InterpreterBuilder, "create_masked_load", counted_load):
        sample(1, 1, CPU, fused=True)()
    print(
        f"sampling, top-p: {256 * sum(loaded) / 1e9:.2f} GB in the kernel, {counter.bytes / 1e9:.1f} GB in torch"
    )


def host_time() -> None:
    """Of a step of 32 requests whose replay takes no time, and gives each four tokens of
    the docs.
    """
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    docs = "".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    text = torch.tensor(tokenizer(docs, verbose=False)["input_ids"][: 32 * 256]).view(32, 256)
    upcoming: list[torch.Tensor] = []  # empty while the graphs are checked

    def capture(work: Callable[[], Any]) -> Callable[[], Any]:
        result = work()

        def replay() -> Any:
            if upcoming:
                result.paths.tokens[:, :4] = upcoming.pop(0)
            return result

        return replay

    target = random_target(tiny_config(2048), CPU, torch.float32)
    target.tokenizer = tokenizer
    forced = Bench(target, 256).core(8, 32)
    backend = TreeBackend(target, GpuLlamaForward(target, PLAIN))
    drafter = forward_drafter(
        new_head("eagle3", target, 256).bind(target).freeze(target.dtype), target
    )
    drafter.max_depth = 4
    for lookup in False, True:
        config = replace(
            forced.config,
            lookup=lookup,
            capture=capture,
            pool=PagePool(256, CPU, PLAIN.attend_pages),
        )
        core = EngineCore(backend, drafter, config)
        steps = []
        for _ in range(4):  # from the second on, the detokenizer has seen each token
            upcoming.clear()
            with decoding(core, 32, 64, GREEDY):
                upcoming[:] = text.split(4, 1)[:40]
                steps += [time_steps(core, 8, time.thread_time) for _ in range(5)]
        ms = 1000 * min(step.seconds for step in steps)
        tokens = statistics.fmean(step.tokens for step in steps)
        print(f"host, 32 requests, {tokens:.1f} tokens each, {lookup=}: {ms:.2f} ms")


@torch.no_grad()
def main() -> None:
    with mock.patch.object(gpu, "launch") as launch:
        graphs = meta_graphs()
        count_launches(graphs, launch)
    measure_pool(graphs)
    sampling_bytes(TOP_P)
    host_time()


if __name__ == "__main__":
    main()
