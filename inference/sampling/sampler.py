"""From logits to the distribution that the target samples, at every node of a tree."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from drafthead.inference.rows import Row
from drafthead.inference.sampling import noise
from drafthead.inference.settings import Settings
from drafthead.inference.tree import Tree

# A drafter's softmax says how likely the target is to sample a token, but a tree needs the chance that it is the
# target's argmax (after noise), which is more peaked. Chosen on held-out prompts.
SHARPNESS = 0.9
_NUCLEUS_GUESS = 1024


def may_look(x: Tensor) -> bool:
    """Whether reading a value is free. It would stall an accelerator, and break a trace."""
    return x.is_cpu and not torch.compiler.is_compiling()


def truncate(logits: Tensor, settings: Settings) -> Tensor:
    """Temperature, top-k, top-p and min-p, in transformers' order. Tokens that tie at a cut are all kept."""
    # Shifted first, so that a tiny temperature cannot overflow.
    logits = (logits - logits.amax(-1, keepdim=True)) / max(settings.temperature, 1e-20)
    size = logits.shape[-1]
    if 0 < settings.top_k < size:
        logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[..., -1:], -torch.inf)
    if settings.top_p < 1:
        total = logits.logsumexp(-1, keepdim=True)
        # Sorting a whole vocabulary takes a CPU as long as a target pass, and looking at a result costs it nothing.
        for width in (min(_NUCLEUS_GUESS, size), size) if may_look(logits) else (size,):
            best = logits.topk(width).values
            mass = (best - total).exp().cumsum(-1)
            if width == size or bool((mass[..., -1] >= settings.top_p).all()):
                break
        last = (mass < settings.top_p).sum(-1, keepdim=True).clamp(max=width - 1)
        logits = logits.masked_fill(logits < best.gather(-1, last), -torch.inf)
    if settings.min_p > 0:
        logits = logits.masked_fill(logits.exp() < settings.min_p, -torch.inf)
    return logits


@lru_cache(maxsize=1)
def _bias(biases: tuple[tuple[int, float], ...], vocab_size: int, device: torch.device) -> Tensor:
    bias = torch.zeros(vocab_size)
    bias[[token for token, _ in biases]] = bias.new_tensor([value for _, value in biases])
    return bias.to(device)


class Sampler:
    """The settings as they apply to a batch of rows in one step. Depth 0 draws each row's next token.

    All that comes from the host is in `keys`, `history` and `bias`, which a captured step keeps and refills.
    """

    def __init__(self, settings: Settings, rows: Sequence[Row], vocab_size: int, device: torch.device) -> None:
        self.settings, self.vocab_size, self.device = settings, vocab_size, device
        self.greedy = settings.temperature == 0
        # [batch, 2]: each row's seed, and the number of tokens that it has emitted.
        keys = [] if self.greedy else [[noise.signed(row.request.seed), row.emitted] for row in rows]
        self.keys = torch.tensor(keys, dtype=torch.long, device=device)
        # [batch, 2, vocabulary]: how often a token is in the prompt, and in the output.
        self.history = torch.stack([row.counts(vocab_size, device) for row in rows]) if settings.penalised else None
        self.bias = _bias(tuple(settings.logit_bias.items()), vocab_size, device) if settings.logit_bias else None

    def refill(self, other: "Sampler") -> None:
        """Takes on the rows of one with the same settings and batch size, in place."""
        self.keys.copy_(other.keys)
        if self.history is not None and other.history is not None:
            self.history.copy_(other.history)

    def _penalise(self, logits: Tensor, tree: Tree | None = None, vocab: Tensor | None = None) -> Tensor:
        settings, columns = self.settings, slice(None) if vocab is None else vocab
        logits = logits.float()
        if self.bias is not None:
            logits = logits + self.bias[columns]
        if self.history is None:
            return logits
        prompt, output = self.history[..., columns].chunk(2, 1)
        if tree is not None:  # the root is in the output already
            path = tree.tokens[:, None, 1:].expand(-1, logits.shape[1], -1)
            output = output.expand_as(logits).scatter_add(2, path, tree.mask[..., 1:].float())
        repeated = torch.where(logits < 0, logits * settings.repetition_penalty, logits / settings.repetition_penalty)
        logits = torch.where(prompt + output > 0, repeated, logits)
        return logits - settings.frequency_penalty * output - settings.presence_penalty * (output > 0)

    def process(self, logits: Tensor, tree: Tree | None = None) -> Tensor:
        """[batch, nodes, vocabulary] after every processor, each node on its own path."""
        logits = self._penalise(logits, tree)
        return logits if self.greedy else truncate(logits, self.settings)

    def _gumbel(self, stream: noise.Stream, depths: Tensor | int, vocab: Tensor | None = None) -> Tensor:
        tokens = torch.arange(self.vocab_size, device=self.device) if vocab is None else vocab
        return noise.gumbel(self.keys[:, 0], stream, self.keys[:, 1:] + depths, tokens)

    def draw(self, processed: Tensor, depths: Tensor | int, stream: noise.Stream = noise.Stream.TARGET) -> Tensor:
        """One token for each node of [batch, nodes, vocabulary]."""
        scores = processed if self.greedy else processed + self._gumbel(stream, depths)
        # NumPy's is vectorised, and about ten times as fast as torch's on a CPU.
        return torch.from_numpy(scores.numpy().argmax(-1)) if may_look(scores) else scores.argmax(-1)

    def coins(self, depths: Tensor) -> Tensor:
        """Uniform numbers [batch, nodes] for the ratio rule."""
        keys = self.keys
        return noise.uniform(keys[:, 0], noise.Stream.ACCEPT, keys[:, 1:] + depths, depths.new_zeros(1))[..., 0]

    def forecast(self, logits: Tensor, vocab: Tensor | None, depth: int) -> Tensor:
        """From a drafter's logits, those of the chance that the target will draw each token.

        It looks at the very noise that the target will use. That cannot bias the output, which under the match rule
        never depends on the draft.
        """
        logits = self._penalise(logits, vocab=vocab)
        if not self.greedy:
            logits = logits + self.settings.temperature * self._gumbel(noise.Stream.TARGET, depth, vocab)
        return logits / SHARPNESS
