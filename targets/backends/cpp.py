"""Runs a target's `DecoderSpec` in the C++ kernel."""

from collections.abc import Sequence

from torch import Tensor

from drafthead.targets.backends.base import Taps, TargetOutput
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kernels.cpu.stack import Stack
from drafthead.targets.kv_cache.batch import HostBatch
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
        # `target.embed` gives a quantized target's original rows, for heads.
        self._embedding = target.packed(spec.embedding) if target.quantization else None
        self._layer_embedding = spec.layer_inputs and target.packed(spec.layer_inputs.embedding)
        self.stack = Stack(spec, target)
        self.recurrent = spec.is_recurrent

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
        spec = self.stack.spec
        if self._embedding is None:
            x = self.target.embed(tokens)
        else:
            x = self._embedding.rows(tokens).mul_(spec.embedding_scale)
        layer_embeds = self._layer_embedding.rows(tokens) if self._layer_embedding else None
        normed, states = self.stack(x, layout, taps, num_logits, layer_embeds=layer_embeds)
        logits = self.lm_head(normed)
        if cap := spec.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return TargetOutput(logits, states)

    def commit(self, batch: HostBatch, paths: list[list[int]]) -> None:
        batch.commit(paths)
        if self.recurrent:
            for sequence, path in zip(batch.sequences, paths, strict=True):
                sequence.state.commit(path)
