"""Runs a target's `DecoderSpec` in the C++ kernel."""

from collections.abc import Callable, Sequence

from torch import Tensor

from drafthead.targets.backends.base import Taps, TargetOutput
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kernels.cpu.stack import Stack
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.target import Target


class CppBackend(TreeBackend):
    """Computes in float32 on a CPU, with packed copies of the weights."""

    label = "native kernel"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        spec = target.spec
        assert spec and spec.embedding and spec.lm_head
        # The largest matrices go first, while there is the most room for their temporary copies.
        self.lm_head = target.packed(spec.lm_head)
        self._embed: Callable[[Tensor], Tensor] = target.embed
        if target.quantization:  # `target.embed` gives the original's rows, for heads
            self._embed = target.packed(spec.embedding).rows
        self.stack = Stack(spec, target.packed, target.vector)

    def can_prefill_together(self, counts: Sequence[int]) -> bool:
        return True  # the kernel skips padding

    def forward(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        normed, states = self.stack(self._embed(tokens), layout, taps, num_logits)
        return TargetOutput(self.lm_head(normed), states)
