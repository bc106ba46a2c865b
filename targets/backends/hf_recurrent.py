"""The back end for models on which a tree would be wrong, such as recurrent ones."""

import copy
import inspect
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from drafthead.targets.backends.base import Backend, Taps, TargetOutput
from drafthead.targets.backends.hf import HFModel

_RECORDING_COUNTS = (
    "recurrent_states_to_keep" in inspect.signature(DynamicCache.activate_past_recording).parameters
)


@dataclass
class _Text:
    cache: DynamicCache
    length: int = 0
    chain: Tensor | None = None  # verified, and not yet committed
    cache_before_chain: DynamicCache | None = None


class ChainBackend(Backend):
    """Request by request on transformers' own cache, which knows each family's recurrent state.

    Rejected tokens are cropped off. Where that does not restore the state, `replay` goes back to a
    copy of the cache and passes the accepted tokens again.
    """

    supports_trees = False

    def __init__(self, model: HFModel, replay: bool, reason: str) -> None:
        super().__init__(model.target)
        self.model = model
        self.replay = replay
        self.reason = reason
        self._texts: dict[int, _Text] = {}

    @property
    def summary(self) -> str:
        cost = "; a rejection costs a second pass" if self.replay else ""
        return f"chains, as {self.reason}{cost}"

    def fresh(self) -> "ChainBackend":
        return ChainBackend(self.model, self.replay, self.reason)

    def reusable(self, id: int, num_shared: int, prompt_length: int) -> int:
        """Recurrent state is reused whole or not at all."""
        length = self._texts[id].length
        return length if num_shared >= length and not self.threshold else 0

    def _allow_crop(self, text: _Text, num_tokens: int) -> None:
        """Readies a cache to have this many tokens cropped off after its next pass."""
        if not self.replay:
            options = {"recurrent_states_to_keep": num_tokens} if _RECORDING_COUNTS else {}
            text.cache.activate_past_recording(**options)

    def _forward(self, text: _Text, tokens: Tensor, taps: Taps, num_logits: int) -> TargetOutput:
        inputs = {}
        if "position_ids" in self.model.accepts:
            end = text.length + tokens.shape[1]
            inputs["position_ids"] = torch.arange(text.length, end, device=tokens.device)[None]
        return self.model(tokens, text.cache, taps, num_logits, **inputs)

    def prefill(
        self, id: int, tokens: list[int], num_cached: int, taps: Taps, num_logits: int = 1
    ) -> TargetOutput:
        if num_cached:
            self._allow_crop(self._texts[id], 0)
        else:
            self._texts[id] = _Text(DynamicCache(config=self.target.model.config))
        text = self._texts[id]
        new_tokens = torch.tensor([tokens[num_cached:]], device=self.target.device)
        output = self._forward(text, new_tokens, taps, num_logits)
        if num_cached and not self.replay:
            text.cache.crop(0)
        text.length = len(tokens)
        return output

    def verify(self, ids: list[int], tokens: Tensor, mask: Tensor, taps: Taps) -> TargetOutput:
        logits = []
        hidden_states = []
        for id, draft in zip(ids, tokens.split(1), strict=True):
            text = self._texts[id]
            text.chain = draft[:, : self.room(id)]
            length = text.chain.shape[1]
            if self.replay and length > 1:
                text.cache_before_chain = copy.deepcopy(text.cache)
            self._allow_crop(text, length)
            output = self._forward(text, text.chain, taps, length)
            padding = (0, 0, 0, tokens.shape[1] - length)
            logits.append(nn.functional.pad(output.logits, padding))
            hidden_states.append(nn.functional.pad(output.hidden_states, padding))
        return TargetOutput(torch.cat(logits), torch.cat(hidden_states))

    def room(self, id: int) -> int:
        # Past a RoPE threshold, each token needs a pass of its own.
        return max(1, (self.threshold or self.target.context) - self._texts[id].length)

    def commit(self, ids: list[int], paths: list[list[int]]) -> None:
        for id, path in zip(ids, paths, strict=True):
            text = self._texts[id]
            assert text.chain is not None
            num_rejected = text.chain.shape[1] - len(path)
            if not self.replay:
                text.cache.crop(-num_rejected)
            elif num_rejected:
                text.cache = text.cache_before_chain
                self._forward(text, text.chain[:, : len(path)], (), 1)
            self._texts[id] = _Text(text.cache, text.length + len(path))

    def transfer(self, source: int, id: int) -> None:
        self._texts[id] = self._texts.pop(source)

    def copy(self, source: int, id: int, length: int) -> None:
        self._texts[id] = copy.deepcopy(self._texts[source])

    def free(self, id: int) -> None:
        self._texts.pop(id, None)
