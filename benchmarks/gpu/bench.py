"""Makes a random target of Llama-3.1-8B's shape, and times its steps. Nothing is downloaded."""

import copy
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from drafthead.heads.kinds import new_head
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.setup import cuda_core
from drafthead.inference.outputs import StepOutput
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.rejection import RULES, Decisions, match
from drafthead.inference.spec_decode.torch_heads import torch_drafter
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.target import Target

Step = Callable[[], list[StepOutput]]
FORCED_DEPTH = 3
DRAFT_VOCAB_SIZE = 32000
GREEDY = SamplingParams()
TOP_P = SamplingParams(temperature=0.8, top_p=0.9)
_WARM_UP_STEPS = 3  # a graph's first two runs are checked against eager ones
_ANSWER_LENGTH = 256  # more than any measurement takes
# How often a draft of each rank is taken to be right. A random head's own scores give flat trees.
_RANK_SHARES = [0.7, 0.12, 0.05, 0.03, 0.02, 0.01]
_LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def forced(tree: Tree, logits: Tensor, sampler: Sampler) -> Decisions:
    """Does the work of `match`, but accepts every node down to a depth, for timing."""
    return Decisions(tree.depths <= FORCED_DEPTH, match(tree, logits, sampler).next_token)


def llama_config(shrink: int = 1) -> LlamaConfig:
    sizes = {name: size // shrink for name, size in _LLAMA_8B.items()}
    return LlamaConfig(**sizes, max_position_embeddings=1 << 14, eos_token_id=None)


def tiny_config(vocab_size: int = 256) -> LlamaConfig:
    return LlamaConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        vocab_size=vocab_size,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=512,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=None,
    )


def random_target(config: LlamaConfig, device: torch.device, dtype: torch.dtype) -> Target:
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    target = load_target(model.eval().requires_grad_(False))
    target.watch = None  # as if loaded by name: nobody else holds the model
    return target


def stage_target(device: torch.device) -> Target:
    config = tiny_config() if device.type == "cpu" else llama_config()
    return random_target(config, device, torch.bfloat16)


def random_prompts(target: Target, lengths: list[int]) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(target.vocab_size, [n], generator=generator).tolist() for n in lengths]


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Bench:
    """Holds a target, a random EAGLE-3 head, and a KV cache for a batch of some context length."""

    def __init__(
        self, target: Target, batch: int, context: int, draft_vocab_size: int = DRAFT_VOCAB_SIZE
    ) -> None:
        RULES["forced"] = forced
        self.target = target
        head = new_head("eagle3", target, draft_vocab_size).bind(target)
        drafter = torch_drafter(head.freeze(target.dtype), target)
        drafter.rank_scores = torch.tensor([_RANK_SHARES], device=target.device).log()
        tokens = batch * (context + 2 * _ANSWER_LENGTH)
        config = EngineConfig(max_batch_size=batch, kv_cache_tokens=tokens)
        if target.device.type == "cuda":
            self._core = cuda_core(choose_backend(target), drafter, config)
        else:  # the same code, with plain torch in place of each kernel
            self._core = EngineCore(TorchBackend(target), drafter, config)
        self.backend = self._core.backend

    def core(self, nodes: int, **changes: Any) -> EngineCore:
        """Makes a core with a fixed tree and forced acceptance. One node is plain decoding."""
        free_memory()
        if nodes == 1:
            return self._core.with_drafter(None, **changes)
        drafter = copy.copy(self._core.drafter)
        drafter.max_depth = 4 if nodes <= 8 else 6
        fixed = {"tree_nodes": nodes, "fixed_tree": True, "acceptance": "forced"}
        return self._core.with_drafter(drafter, **fixed, **changes)

    def bytes_read(self, batch: int, context: int) -> int:
        """Returns what a plain step reads: the weights but for the embedding, and the KV cache."""
        weights = self.target.nbytes - self.target.embedding.weight.nbytes
        return weights + batch * context * self.backend.bytes_per_token()


@contextmanager
def decoding(core: EngineCore, batch: int, context: int, params: SamplingParams) -> Iterator[Step]:
    """Prefills and warms up a batch, and yields what runs one decode step of all of it."""
    group = core.add(
        Request(id, tuple(prompt), replace(params, max_new_tokens=_ANSWER_LENGTH, seed=id))
        for id, prompt in enumerate(random_prompts(core.target, [context] * batch))
    )

    def step() -> list[StepOutput]:
        group.outputs.clear()
        if not core.step():
            raise RuntimeError(f"{batch} requests of {context} tokens never ran as one batch")
        return list(group.outputs)

    try:
        for _ in range(_WARM_UP_STEPS):
            while [output.phase for output in step()] != ["decode"] * batch:
                pass
        yield step
    finally:
        core.clear()


class StepTime(NamedTuple):
    seconds: float  # the median from one step's tokens to the next's, with all the host's work
    tokens: float  # for each request


def time_steps(step: Step, num_steps: int) -> StepTime:
    times = []
    counts = []
    for _ in range(num_steps):
        started = time.perf_counter()
        outputs = step()
        times.append(time.perf_counter() - started)
        counts += [len(output.tokens) for output in outputs]
    return StepTime(statistics.median(times), statistics.fmean(counts))
