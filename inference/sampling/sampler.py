"""Turns logits into tokens at every node of a tree, with each request's own settings."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling import noise
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.kernels.triton import launch

# A drafter's softmax says how likely the target is to sample a token, but a tree needs the
# probability that it is the target's argmax (after noise), which is more peaked. Chosen on held-out
# prompts.
SHARPNESS = 0.9
_NUCLEUS_GUESS = 1024
_LARGEST = 1e18  # the product of two such settings is still finite in float32


def may_look(x: Tensor) -> bool:
    """Returns whether reading a value is free. It stalls an accelerator, and breaks a trace."""
    return x.is_cpu and not torch.compiler.is_compiling()


def _finite(value: float) -> float:
    return float(min(max(value, -_LARGEST), _LARGEST))


def sampling_numbers(params: SamplingParams, vocab_size: int) -> dict[str, float]:
    """Lists a request's settings. One that does not apply is neutral, so its stage does nothing.

    The Triton kernel reads the first four by their places.
    """
    sampled = params.temperature > 0
    return {
        "temperature": max(_finite(params.temperature), 1e-20) if sampled else 0,
        "top_k": params.top_k if sampled and params.top_k < vocab_size else 0,
        "top_p": params.top_p if sampled else 1,
        "min_p": params.min_p if sampled else 0,
        "repetition_penalty": _finite(params.repetition_penalty),
        "presence_penalty": _finite(params.presence_penalty),
        "frequency_penalty": _finite(params.frequency_penalty),
    }


_COLUMNS = tuple(sampling_numbers(SamplingParams(), 1))


class SamplingState:
    """What the sampler keeps of one request between steps."""

    def __init__(self, request: Request, vocab_size: int, device: torch.device) -> None:
        self.params = request.params
        self.numbers = list(sampling_numbers(self.params, vocab_size).values())
        self.num_generated = 0
        self.bias: Tensor | None = None
        # [2, vocabulary]: of each token in the prompt, and in the output.
        self.counts: Tensor | None = None
        if self.params.logit_bias:
            values = [x if x == -math.inf else _finite(x) for x in self.params.logit_bias.values()]
            bias = torch.zeros(vocab_size)
            bias[list(self.params.logit_bias)] = torch.tensor(values)
            self.bias = bias.to(device)
        if self.params.penalised:
            self.counts = torch.zeros(2, vocab_size, device=device)
            self._count(self.counts[0], list(request.prompt))

    @property
    def key(self) -> list[int]:
        """What the noise of its next token depends on."""
        return [noise.signed(self.params.seed), self.num_generated]

    @staticmethod
    def _count(counts: Tensor, tokens: list[int]) -> None:
        counts.index_add_(
            0, torch.tensor(tokens, device=counts.device), counts.new_ones(len(tokens))
        )

    def extend(self, tokens: list[int]) -> None:
        self.num_generated += len(tokens)
        if self.counts is not None:
            self._count(self.counts[1], tokens)


class Stages(NamedTuple):
    """Which stages any request of a batch needs. The operators that run depend on nothing else."""

    bias: bool = False
    penalties: bool = False
    sampling: bool = False
    top_k: int = 0  # a power of two that covers every k
    top_p: bool = False
    min_p: bool = False

    @classmethod
    def of(cls, batch: list[SamplingParams], vocab_size: int) -> "Stages":
        sampled = [params for params in batch if params.temperature]
        top_k = max((params.top_k for params in sampled if params.top_k < vocab_size), default=0)
        return cls(
            bias=any(params.logit_bias for params in batch),
            penalties=any(params.penalised for params in batch),
            sampling=bool(sampled),
            top_k=min(1 << int(top_k - 1).bit_length(), vocab_size) if top_k else 0,
            top_p=any(params.top_p < 1 for params in sampled),
            min_p=any(params.min_p > 0 for params in sampled),
        )


def _stacked(rows: list[Tensor | None]) -> Tensor:
    zeros = torch.zeros_like(next(row for row in rows if row is not None))
    return torch.stack([zeros if row is None else row for row in rows])


class Sampler:
    """Samples for one step of a batch. Depth 0 draws each request's next token.

    All that comes from the host is in `inputs`, which a captured step keeps and refills. A batch
    that is all greedy has none.
    """

    def __init__(
        self,
        states: list[SamplingState],
        vocab_size: int,
        device: torch.device,
        fused: bool = False,
    ) -> None:
        """Gathers the settings. With `fused`, Triton does the temperature, cuts, noise and draw."""
        self.vocab_size = vocab_size
        self.device = device
        self.fused = fused
        stages = Stages.of([state.params for state in states], vocab_size)
        inputs = {}
        if stages.sampling:
            inputs["keys"] = torch.tensor([state.key for state in states], device=device)
        if stages.sampling or stages.penalties:
            numbers = [state.numbers for state in states]
            inputs["numbers"] = torch.tensor(numbers, dtype=torch.float32, device=device)
        if stages.bias:
            inputs["bias"] = _stacked([state.bias for state in states])
        if stages.penalties:
            inputs["counts"] = _stacked([state.counts for state in states])
        self.bind(stages, inputs)

    def bind(self, stages: Stages, inputs: dict[str, Tensor]) -> None:
        self.stages = stages
        self.inputs = inputs
        self._columns: dict[str, Tensor] = {}  # views of inputs["numbers"], each [batch, 1, 1]
        if "numbers" in inputs:
            self._columns = dict(
                zip(_COLUMNS, inputs["numbers"][:, None].split(1, -1), strict=True)
            )

    @property
    def greedy(self) -> Tensor:
        """[batch, 1], in a batch that samples."""
        return self._columns["temperature"][..., 0] == 0

    def _penalise(
        self, logits: Tensor, tree: Tree | None = None, vocab: Tensor | None = None
    ) -> Tensor:
        columns = slice(None) if vocab is None else vocab
        # The kernels read any dtype.
        if self.stages.bias or self.stages.penalties or not self.fused:
            logits = logits.float()
        if self.stages.bias:
            logits = logits + self.inputs["bias"][:, None, columns]
        if not self.stages.penalties:
            return logits
        in_prompt, in_output = self.inputs["counts"][..., columns].chunk(2, 1)
        if tree is not None:  # the root is in the output already
            path = tree.tokens[:, None, 1:].expand(-1, logits.shape[1], -1)
            in_output = in_output.expand_as(logits).scatter_add(2, path, tree.mask[..., 1:].float())
        penalty = self._columns["repetition_penalty"]
        repeated = torch.where(logits < 0, logits * penalty, logits / penalty)
        logits = torch.where(in_prompt + in_output > 0, repeated, logits)
        logits = logits - self._columns["frequency_penalty"] * in_output
        return logits - self._columns["presence_penalty"] * (in_output > 0)

    def _top_k(self, logits: Tensor) -> Tensor:
        top_k = self._columns["top_k"].long()
        last = (top_k - 1).clamp(min=0).expand(-1, logits.shape[1], -1)
        cut = logits.topk(self.stages.top_k).values.gather(-1, last)
        return logits.masked_fill(logits < cut.masked_fill(top_k == 0, -torch.inf), -torch.inf)

    def _top_p(self, logits: Tensor) -> Tensor:
        top_p = self._columns["top_p"]
        off = top_p == 1
        total = logits.logsumexp(-1, keepdim=True)
        size = logits.shape[-1]
        # Sorting a whole vocabulary takes a CPU as long as a target pass, so it first tries a part.
        widths = [_NUCLEUS_GUESS, size] if may_look(logits) and size > _NUCLEUS_GUESS else [size]
        for width in widths:
            best = logits.topk(width).values
            mass = (best - total).exp().cumsum(-1)
            if width == size or bool(((mass[..., -1:] >= top_p) | off).all()):
                break
        last = (mass < top_p).sum(-1, keepdim=True).clamp(max=width - 1)
        cut = best.gather(-1, last).masked_fill(off, -torch.inf)
        return logits.masked_fill(logits < cut, -torch.inf)

    def process(self, logits: Tensor, tree: Tree | None = None) -> Tensor:
        """Applies every stage to [batch, nodes, vocabulary], each node on its own path.

        The order is transformers', and tokens that tie at a cut are all kept.
        """
        logits = self._penalise(logits, tree)
        if not self.stages.sampling:
            return logits
        if self.fused:
            return launch.sample(logits, self.inputs["numbers"], self.inputs["keys"], None)
        temperature = self._columns["temperature"]
        # Shifted first, so that a tiny temperature cannot overflow.
        logits = (logits - logits.amax(-1, keepdim=True)) / temperature.masked_fill(
            temperature == 0, 1
        )
        if self.stages.top_k:
            logits = self._top_k(logits)
        if self.stages.top_p:
            logits = self._top_p(logits)
        if self.stages.min_p:
            logits = logits.masked_fill(logits.exp() < self._columns["min_p"], -torch.inf)
        return logits

    def _gumbel(
        self, stream: noise.Stream, depths: Tensor | int, vocab: Tensor | None = None
    ) -> Tensor:
        keys = self.inputs["keys"]
        tokens = torch.arange(self.vocab_size, device=self.device) if vocab is None else vocab
        if self.fused and isinstance(depths, int):
            return launch.gumbel(keys, stream, depths, tokens)
        return noise.gumbel(keys[:, 0], stream, keys[:, 1:] + depths, tokens)

    def draw(
        self, processed: Tensor, depths: Tensor | int, stream: noise.Stream = noise.Stream.TARGET
    ) -> Tensor:
        """Draws one token for each node of [batch, nodes, vocabulary]."""
        scores = processed
        if self.stages.sampling:
            scores = torch.addcmul(
                processed, self._gumbel(stream, depths), self._columns["temperature"].sign()
            )
        if may_look(scores):  # NumPy's argmax is vectorised, and about ten times as fast as torch's
            return torch.from_numpy(scores.float().numpy().argmax(-1))
        return scores.argmax(-1)

    def sample(self, logits: Tensor, tree: Tree) -> Tensor:
        """Draws the target's token at each node, from its raw logits."""
        if self.fused and self.stages.sampling:
            logits = self._penalise(logits, tree)
            return launch.sample(logits, self.inputs["numbers"], self.inputs["keys"], tree.depths)
        return self.draw(self.process(logits, tree), tree.depths)

    def coins(self, depths: Tensor) -> Tensor:
        """Returns uniform numbers [batch, nodes] for the ratio rule."""
        keys = self.inputs["keys"]
        return noise.uniform(
            keys[:, 0], noise.Stream.ACCEPT, keys[:, 1:] + depths, depths.new_zeros(1)
        )[..., 0]

    def draft_logits(self, logits: Tensor, vocab: Tensor | None, depth: int) -> Tensor:
        """Turns a drafter's logits into those of the chance that the target draws each token.

        It looks at the very noise that the target will use. That cannot bias the output, which
        under the match rule never depends on the draft.
        """
        logits = self._penalise(logits, vocab=vocab)
        if self.stages.sampling:
            logits = logits + self._columns["temperature"] * self._gumbel(
                noise.Stream.TARGET, depth, vocab
            )
        return logits.float() / SHARPNESS
