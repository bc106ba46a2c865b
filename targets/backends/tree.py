"""What the back ends for trees share: a forward pass that takes a mask, on the paged KV cache."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from drafthead.targets.backends.base import PREFILL_CHUNK, Backend, Taps, TargetOutput
from drafthead.targets.kv_cache.batch import Counts, HostBatch, KVBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import AttentionLayout, causal, padded_causal
from drafthead.targets.target import Target

# The padding that is worth computing to save a pass, in tokens.
_CPU_PADDING = 16
_ACCELERATOR_PADDING = 128


def packs(texts: Sequence[list[int]], size: int) -> Iterator[list[list[int]]]:
    """Groups texts in order, into at most `size` tokens. A longer text is a group of its own."""
    pack: list[list[int]] = []
    for text in texts:
        if pack and sum(map(len, pack)) + len(text) > size:
            yield pack
            pack = []
        pack.append(text)
    if pack:
        yield pack


class TreeBackend(Backend):
    supports_trees = True
    label: str  # names the forward in a summary

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        """Returns the logits of each row's last `num_logits` tokens, and all hidden states."""

    @property
    def summary(self) -> str:
        return f"trees ({self.label})"

    @torch.inference_mode()
    def bytes_per_token(self, window: int = 0) -> int:
        sequence = KVSequence.alone(1, window)
        self.prefill(sequence, [0], ())
        return sequence.cache.bytes_per_token

    def prefill(
        self, sequence: KVSequence, tokens: list[int], taps: Taps, num_logits: int = 1
    ) -> TargetOutput:
        device = self.target.device
        batch = HostBatch([sequence])
        first_with_logits = len(tokens) - num_logits
        outputs = []
        while sequence.length < len(tokens):
            end = sequence.chunk_end(min(sequence.length + PREFILL_CHUNK, len(tokens)))
            chunk = torch.tensor([tokens[sequence.length : end]], device=device)
            count = chunk.shape[1]
            if images := sequence.image_chunk(end):
                chunk = images.tokens(chunk)
            mask = causal(1, count, device)
            layout = AttentionLayout(batch, mask, is_prefill=True, images=images)
            wanted = min(max(sequence.length + count - first_with_logits, 1), count)
            outputs.append(self.forward(chunk, layout, taps, wanted, len(tokens)))
            sequence.advance(count)
        logits = torch.cat([output.logits for output in outputs], 1)
        hidden_states = torch.cat([output.hidden_states for output in outputs], 1)
        return TargetOutput(logits[:, -num_logits:], hidden_states)

    def can_prefill_together(self, counts: Sequence[int]) -> bool:
        allowed = _CPU_PADDING if self.target.device.type == "cpu" else _ACCELERATOR_PADDING
        padding = len(counts) * max(counts) - sum(counts)
        return not self.rope_threshold and padding <= allowed * (len(counts) - 1)

    def prefill_padded(
        self, batch: KVBatch, tokens: Tensor, counts: Counts, taps: Taps
    ) -> TargetOutput:
        # The padding repeats a row's last token and sees what that sees, so it has its logits.
        mask = padded_causal(torch.as_tensor(counts, device=tokens.device), tokens.shape[1])
        return self.forward(tokens, AttentionLayout(batch, mask, counts, is_prefill=True), taps, 1)

    def verify(self, batch: KVBatch, tokens: Tensor, mask: Tensor, taps: Taps) -> TargetOutput:
        return self.forward(tokens, AttentionLayout(batch, mask), taps, tokens.shape[1])

    def max_path_length(self, sequence: KVSequence) -> int:
        if self.reread_at and sequence.length < self.reread_at:
            return self.reread_at - sequence.length
        return self.target.context - sequence.length

    def commit(self, batch: HostBatch, paths: list[list[int]]) -> None:
        batch.commit(paths)


class SpecBackend(TreeBackend):
    """A forward of our own, which runs the target's `DecoderSpec`."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        assert target.spec
        self.spec = spec = target.spec
        self.recurrent = spec.is_recurrent
        windows = [group.window or 0 for group in spec.kv_groups]
        self.window = max((size for size in windows if size < target.context), default=0)
        for layer in spec.layers:
            if mixer := layer.delta_net or layer.short_conv:
                tail = (mixer.conv.size - 1) * mixer.conv.channels
                self.state_bytes += tail * target.dtype.itemsize
            if net := layer.delta_net:
                self.state_bytes += net.key_dim * net.output_width * torch.float32.itemsize

    def bytes_per_token(self, window: int = 0) -> int:
        return self.target.dtype.itemsize * sum(
            planes * group.head_dim
            for group, planes in self.spec.kv_groups.items()
            if not group.window or group.window > window
        )

    def _capped(self, logits: Tensor) -> Tensor:
        cap = self.spec.logit_softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
