"""transformers' own model of a target: the baseline of a benchmark, and the oracle of an audit."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from drafthead.inference.request import Request
from drafthead.targets.backends.select import reference_logits
from drafthead.targets.target import Target
from drafthead.targets.vision.vision import vision_of


class Stock:
    def __init__(self, target: Target) -> None:
        self._original = target
        self.target = target.as_hf()
        self._last_read: tuple[Request, Any] | None = None  # with the output for its prompt

    @cached_property
    def _with_tower(self) -> Any:
        return vision_of(self._original).whole_model(self.target)

    def inputs(self, request: Request) -> tuple[Any, dict[str, Tensor]]:
        """Returns the model that reads a request's prompt, and the keywords to call it with."""
        ids = torch.tensor([request.prompt], device=self.target.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if not request.images:
            return self.target.model, inputs
        pixels = vision_of(self._original).model_inputs(request.prompt, request.images)
        return self._with_tower, inputs | pixels

    def logits(self, request: Request, following: Sequence[int]) -> Tensor:
        """Returns the logits after the prompt and after each following token.

        They come from a forward with no cache. Only a prompt with images is read once and kept,
        since its encoder is slow.
        """
        if not request.images:
            text = [*request.prompt, *following]
            return reference_logits(self.target, text)[len(request.prompt) - 1 :]
        if not (self._last_read and self._last_read[0] is request):
            model, inputs = self.inputs(request)
            self._last_read = request, model(**inputs, use_cache=True, logits_to_keep=1)
        output = self._last_read[1]
        logits = [output.logits[0]]
        if following:
            ids = torch.tensor([following], device=self.target.device)
            name = "cache" if "cache" in output else "past_key_values"  # by transformers' release
            cache = {name: copy.deepcopy(output[name])}
            logits.append(self._with_tower(input_ids=ids, **cache).logits[0])
        return torch.cat(logits)
