"""The back end for models on which a tree would be wrong, such as recurrent ones."""

import copy
import inspect
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from drafthead.targets.backends.base import Backend, Taps, TargetOutput
from drafthead.targets.backends.hf_model import HFModel
from drafthead.targets.kv_cache.batch import HostBatch, KVBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.utils.errors import DraftheadError

_RECORDING_COUNTS = (
    "recurrent_states_to_keep" in inspect.signature(DynamicCache.activate_past_recording).parameters
)


@dataclass
class _State:
    """transformers' own cache of one text."""

    cache: DynamicCache
    chain: Tensor | None = None  # verified, and not yet committed
    cache_before_chain: DynamicCache | None = None


class HFRecurrentBackend(Backend):
    """Verifies chains, request by request, on the cache that knows each family's recurrent state.

    Rejected tokens are cropped off. Where that does not restore the state, `replay` goes back to a
    copy of the cache and passes the accepted tokens again.
    """

    supports_trees = False
    recurrent = True

    def __init__(self, model: HFModel, replay: bool, reason: str) -> None:
        super().__init__(model.target)
        self.model = model
        self.rope_threshold = model.rope_threshold
        self.reread_at = model.reread_at
        self.replay = replay
        self.reason = reason

    @property
    def summary(self) -> str:
        cost = "; a rejection costs a second pass" if self.replay else ""
        return f"chains, as {self.reason}{cost}"

    @torch.inference_mode()
    def bytes_per_token(self, window: int = 0) -> int:
        sequence = KVSequence.alone(1)
        self.prefill(sequence, [0], ())
        layers = sequence.state.cache.layers
        tensors = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def _allow_crop(self, cache: DynamicCache, num_tokens: int) -> None:
        """Readies a cache to have this many tokens cropped off after its next pass."""
        if not self.replay:
            options = {"recurrent_states_to_keep": num_tokens} if _RECORDING_COUNTS else {}
            cache.activate_past_recording(**options)

    def _forward(
        self, sequence: KVSequence, tokens: Tensor, taps: Taps, num_logits: int
    ) -> TargetOutput:
        end = sequence.length + tokens.shape[1]
        if images := sequence.image_chunk(end):
            if images.both_ways != "none":
                raise DraftheadError(f"images need trees here, but it verifies {self.summary}.")
            tokens = images.tokens(tokens)
        inputs = {}
        if "position_ids" in self.model.accepts:
            slots = torch.arange(sequence.length, end, device=tokens.device)
            inputs["position_ids"] = slots[None] + sequence.rope_offset
        return self.model(tokens, sequence.state.cache, taps, num_logits, images, **inputs)

    def prefill(
        self, sequence: KVSequence, tokens: list[int], taps: Taps, num_logits: int = 1
    ) -> TargetOutput:
        if sequence.length:
            self._allow_crop(sequence.state.cache, 0)
        else:
            sequence.state = _State(DynamicCache(config=self.target.model.config))
        new_tokens = torch.tensor([tokens[sequence.length :]], device=self.target.device)
        output = self._forward(sequence, new_tokens, taps, num_logits)
        if sequence.length and not self.replay:
            sequence.state.cache.crop(0)
        sequence.length = len(tokens)
        return output

    def verify(self, batch: KVBatch, tokens: Tensor, mask: Tensor, taps: Taps) -> TargetOutput:
        logits = []
        hidden_states = []
        for sequence, draft in zip(batch.sequences, tokens.split(1), strict=True):
            state = sequence.state
            state.chain = draft[:, : self.max_path_length(sequence)]
            length = state.chain.shape[1]
            if self.replay and length > 1:
                state.cache_before_chain = copy.deepcopy(state.cache)
            self._allow_crop(state.cache, length)
            output = self._forward(sequence, state.chain, taps, length)
            padding = (0, 0, 0, tokens.shape[1] - length)
            logits.append(nn.functional.pad(output.logits, padding))
            hidden_states.append(nn.functional.pad(output.hidden_states, padding))
        return TargetOutput(torch.cat(logits), torch.cat(hidden_states))

    def max_path_length(self, sequence: KVSequence) -> int:
        # Past a RoPE threshold, each token needs a pass of its own.
        return max(1, (self.rope_threshold or self.target.context) - sequence.length)

    def commit(self, batch: HostBatch, paths: list[list[int]]) -> None:
        for sequence, path in zip(batch.sequences, paths, strict=True):
            state = sequence.state
            num_rejected = state.chain.shape[1] - len(path)
            if not self.replay:
                state.cache.crop(-num_rejected)
            elif num_rejected:
                state.cache = state.cache_before_chain
                self._forward(sequence, state.chain[:, : len(path)], (), 1)
            sequence.state = _State(state.cache)
            sequence.length += len(path)
