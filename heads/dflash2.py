"""DFlash 2 adds convolutions along DFlash's block, and a selector among each slot's best tokens."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from drafthead.heads.config import HeadConfig, LayerShape
from drafthead.heads.dflash import BlockHead
from drafthead.heads.layers import Attend, Layer
from drafthead.heads.options import DFlash2Options
from drafthead.utils.errors import DraftheadError

_BEFORE, _AFTER = 0, 1  # the sides of a sublayer


class _Convolution(nn.Module):
    """Mixes each slot with those before it in its block, before and after a sublayer.

    A weight is the sum of a learned constant for its channel and of a part that the sublayer's
    input predicts for its group of channels. A new module is the identity.
    """

    def __init__(self, hidden: int, options: DFlash2Options) -> None:
        super().__init__()
        assert options.block_size
        self.block_size = options.block_size
        self.kernel_size = options.conv_kernel_size
        self.group_size = options.conv_group_size
        identity = torch.zeros(2, self.kernel_size, hidden)
        identity[:, 0] = 1
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = nn.Linear(
            hidden, 2 * self.kernel_size * hidden // self.group_size, bias=False
        )
        nn.init.zeros_(self.kernel_projection.weight)

    def predict(self, normed: Tensor) -> Tensor:
        """Returns the weights [batch, slots, side, lag, groups] that depend on the input."""
        return torch.unflatten(self.kernel_projection(normed), -1, (2, self.kernel_size, -1))

    def forward(self, x: Tensor, predicted: Tensor, side: int) -> Tensor:
        slots = x.shape[1]
        anchors = slots // self.block_size  # slots are laid out as [place in the block, anchor]
        mixed = torch.zeros_like(x)
        for lag in range(self.kernel_size):
            earlier = nn.functional.pad(x, (0, 0, lag * anchors, 0))[:, :slots]
            weights = self.base_kernel[side, lag] + predicted[:, :, side, lag].repeat_interleave(
                self.group_size, -1
            )
            mixed = mixed + weights * earlier
        return mixed


class _ConvolvedLayer(Layer):
    """A decoder layer with a convolution around each sublayer.

    The context's keys and values do not pass through here, and so are not convolved.
    """

    def __init__(self, index: int, hidden: int, shape: LayerShape, options: DFlash2Options) -> None:
        super().__init__(index, hidden, hidden, shape, qk_norm=True)
        self.attention_conv = _Convolution(hidden, options)
        self.mlp_conv = _Convolution(hidden, options)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None,
        input_embeds: Tensor | None = None,
    ) -> Tensor:
        normed = self.input_layernorm(x)
        predicted = self.attention_conv.predict(normed)
        mixed = self.self_attn(
            self.attention_conv(normed, predicted, _BEFORE), positions, attend, None
        )
        x = x + self.attention_conv(mixed, predicted, _AFTER)

        normed = self.post_attention_layernorm(x)
        predicted = self.mlp_conv.predict(normed)
        mixed = self.mlp(self.mlp_conv(normed, predicted, _BEFORE))
        result: Tensor = x + self.mlp_conv(mixed, predicted, _AFTER)
        return result


class _Selector(nn.Module):
    def __init__(self, hidden: int, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(vocab_size, rank))
        self.hidden_projection = nn.Linear(hidden, rank, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, features: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """Scores how well each candidate follows `previous`. Both are the target's ids."""
        query = nn.functional.embedding(
            previous, self.predecessor_codebook
        ) * self.hidden_projection(features)
        scores: Tensor = (
            nn.functional.embedding(candidates, self.successor_codebook) @ query[..., None]
        )
        return scores[..., 0]


def rescored(logits: Tensor, top_k: int, score: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns logits in which the best candidates' probability is shared out anew, by `score`.

    The other tokens keep theirs, which is at most the candidates' mean. So the likeliest token is
    always the selector's choice, and one cross-entropy trains both the body and the selector.
    """
    best, candidates = logits.topk(min(top_k, logits.shape[-1]))
    best = best.float()
    chosen = (best + score(candidates)).log_softmax(-1) + best.logsumexp(-1, keepdim=True)
    # In drafting, one state serves several previous tokens.
    logits = logits.expand(*chosen.shape[:-1], -1)
    return logits.scatter(-1, candidates.expand_as(chosen), chosen.to(logits.dtype))


class DFlash2(BlockHead):
    Options = DFlash2Options

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        self.candidate_selector = _Selector(
            self.hidden_size, config.target.vocab_size, self.options.selector_rank
        )

    def new_layer(self, index: int) -> Layer:
        if self.hidden_size % self.options.conv_group_size:
            raise DraftheadError(
                f"head.conv_group_size must divide the hidden size, {self.hidden_size}."
            )
        return _ConvolvedLayer(index, self.hidden_size, self.config.layer, self.options)

    def token_tables(self) -> list[str]:
        return [f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")]

    def logits(self, state: Tensor, previous: Tensor | None = None) -> Tensor:
        logits = super().logits(state)
        if previous is None:
            return logits

        def score(candidates: Tensor) -> Tensor:
            ids = self.vocab[candidates]
            return self.candidate_selector.forward(self.features(state), previous, ids)

        return rescored(logits, self.options.selector_top_k, score)
