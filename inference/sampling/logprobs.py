"""Logprobs of emitted tokens, from the target's raw logits."""

from typing import NamedTuple

from torch import Tensor

from drafthead.inference.outputs import TokenLogprobs


class Logprobs(NamedTuple):
    chosen: Tensor  # [batch, tokens]
    top_ids: Tensor  # [batch, tokens, k]
    top: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, k: int) -> "Logprobs":
        """Computes them from the logits [batch, tokens, vocabulary] that `tokens` were drawn from."""
        logprobs = logits.float().log_softmax(-1)
        top, top_ids = logprobs.topk(k)
        return cls(logprobs.gather(2, tokens[..., None])[..., 0], top_ids, top)

    def read(self, index: int, num_tokens: int, k: int) -> list[TokenLogprobs]:
        """Returns those of one request of the batch."""
        chosen = self.chosen.numpy(force=True)[index, :num_tokens].tolist()
        top_ids = self.top_ids.numpy(force=True)[index, :num_tokens, :k].tolist()
        top = self.top.numpy(force=True)[index, :num_tokens, :k].tolist()
        return [
            TokenLogprobs(value, dict(zip(ids, values, strict=True)))
            for value, ids, values in zip(chosen, top_ids, top, strict=True)
        ]
