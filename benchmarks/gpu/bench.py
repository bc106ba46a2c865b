"""A random target of Llama-3.1-8B's shape, and how its steps are timed. Nothing is downloaded."""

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
from drafthead.inference.batch import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.capture import cuda_capture
from drafthead.inference.cuda.setup import prepare
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.head_drafter import forward_drafter
from drafthead.inference.spec_decode.rejection import RULES, Decisions, match
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.backends.torch import GpuLlamaForward
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kernels.select import PLAIN
from drafthead.targets.kv_cache.paged import PagePool
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.target import Target

FORCED_DEPTH = 3
DRAFT_VOCAB_SIZE = 32000
GREEDY = SamplingParams()
TOP_P = SamplingParams(temperature=0.8, top_p=0.9)
_WARM_UP_STEPS = 2
_MOST_REQUESTS = 64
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
    """Does the work of `match`, but accepts every node down to a depth. Only for timing."""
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
    """A target with a random EAGLE-3 head."""

    def __init__(
        self,
        target: Target,
        draft_vocab_size: int = DRAFT_VOCAB_SIZE,
        cpu_pages: int = 16,
    ) -> None:
        RULES["forced"] = forced
        self.target = target
        head = new_head("eagle3", target, draft_vocab_size).bind(target)
        self.drafter = forward_drafter(head.freeze(target.dtype), target)
        # All of its cores share one pool of pages.
        config = EngineConfig(max_batch_size=_MOST_REQUESTS)
        if target.device.type == "cuda":
            self.backend = choose_backend(target)
            self._config = prepare(self.backend, self.drafter, config)
        else:  # the same code, with plain torch in place of each kernel
            self.backend = TreeBackend(target, GpuLlamaForward(target, PLAIN))
            pool = PagePool(cpu_pages, target.device, PLAIN.attend_pages)
            self._config = replace(config, pool=pool)

    def core(self, nodes: int, max_batch_size: int, **options: Any) -> EngineCore:
        """With a tree of fixed shape and forced acceptance. One node is plain decoding."""
        free_memory()
        device = self.target.device
        options.setdefault("capture", cuda_capture(device) if device.type == "cuda" else None)
        config = replace(self._config, tree_nodes=nodes, max_batch_size=max_batch_size, **options)
        if nodes == 1:
            return EngineCore(self.backend, None, config)
        drafter = self.drafter.fresh()
        drafter.max_depth = 4 if nodes <= 8 else 6
        rank_scores = torch.tensor([_RANK_SHARES], device=device).log()
        config = replace(config, acceptance="forced", rank_scores=rank_scores)
        return EngineCore(self.backend, drafter, config)

    def bytes_read(self, batch: int, context: int) -> int:
        """By a plain step: the weights but for the embedding, and the KV cache."""
        target = self.target
        config = target.config
        weights = target.nbytes - target.embedding.weight.nbytes
        slot = 2 * target.num_layers * config.num_key_value_heads * config.head_dim
        return weights + batch * context * slot * target.dtype.itemsize


@contextmanager
def decoding(core: EngineCore, batch: int, context: int, params: SamplingParams) -> Iterator[None]:
    """Inside, each `core.step()` is a decode step of the whole batch."""
    params = replace(params, max_new_tokens=256)  # more than any measurement takes
    for id, prompt in enumerate(random_prompts(core.target, [context] * batch)):
        core.add(Request(id, tuple(prompt), replace(params, seed=id)))
    try:
        whole_steps = 0
        while whole_steps < _WARM_UP_STEPS:
            outputs = core.step()
            if not outputs:
                raise RuntimeError(f"{batch} requests of {context} tokens never ran as one batch")
            if len(outputs) == batch and outputs[0].phase == "decode":
                whole_steps += 1
        yield
    finally:
        core.clear()


class StepTime(NamedTuple):
    seconds: float  # the median from one step's tokens to the next's, with all the host's work
    tokens: float  # for each request


def time_steps(
    core: EngineCore, num_steps: int, clock: Callable[[], float] = time.perf_counter
) -> StepTime:
    times = []
    counts = []
    for _ in range(num_steps):
        started = clock()
        outputs = core.step()
        times.append(clock() - started)
        counts += [len(output.tokens) for output in outputs]
    return StepTime(statistics.median(times), statistics.fmean(counts))
