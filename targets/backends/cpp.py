"""Runs a target's `DecoderSpec` in the C++ kernel."""

from collections.abc import Sequence

from torch import Tensor

from drafthead.targets.backends.base import Taps, TargetOutput
from drafthead.targets.backends.tree import SpecBackend
from drafthead.targets.kernels.cpu.stack import Stack
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.target import Target


class CppBackend(SpecBackend):
    """Computes in float32 on a CPU, with packed copies of the weights."""

    label = "native kernel"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        spec = self.spec
        assert spec.embedding and spec.lm_head
        # The largest matrices go first, while there is the most room for their temporary copies.
        self.lm_head = target.packed(spec.lm_head)
        # `target.embed` gives a quantized target's original rows, for heads.
        self._embedding = target.packed(spec.embedding) if target.quantization else None
        self._layer_embedding = spec.layer_inputs and target.packed(spec.layer_inputs.embedding)
        self.stack = Stack(spec, target)

    def can_prefill_together(self, counts: Sequence[int]) -> bool:
        return True  # the kernel skips padding

    def prefill_together(
        self, batch: HostBatch, texts: Sequence[list[int]], taps: Taps
    ) -> list[TargetOutput]:
        """Leaves the texts as they were if it fails, though the kernel advances states in place."""
        saved = {one: one.saved_state() for one in batch.sequences if self.recurrent and one.length}
        try:
            return super().prefill_together(batch, texts, taps)
        except Exception:
            for sequence, state in saved.items():
                sequence.restore_state(state)
            raise

    def forward(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        if self._embedding is None:
            x = self.target.embed(tokens)
        else:
            x = self._embedding.rows(tokens).mul_(self.spec.embedding_scale)
        layer_embeds = self._layer_embedding.rows(tokens) if self._layer_embedding else None
        if layout.images:
            x = layout.images.embedded(x)
        normed, states = self.stack(
            x, layout, taps, num_logits, None, layout.shifted_positions, layer_embeds
        )
        return TargetOutput(self._capped(self.lm_head(normed)), states)

    def commit(self, batch: HostBatch, paths: list[list[int]]) -> None:
        batch.commit(paths)
        if self.recurrent:
            for sequence, path in zip(batch.sequences, paths, strict=True):
                sequence.state.commit(path)
