"""Sliding-window attention in a head. The window changes masks, and no weights."""

from dataclasses import dataclass

from drafthead.utils.errors import DraftheadError
from drafthead.utils.schema import bounded


@dataclass(frozen=True)
class WindowOptions:
    # A query at position i sees the keys at j with i - j < sliding_window, as in transformers.
    sliding_window: int | None = bounded(None, low=2)
    full_attention_layers: tuple[int, ...] | None = None  # those that keep the whole context

    def window(self, layer: int) -> int | None:
        return None if layer in (self.full_attention_layers or ()) else self.sliding_window

    def check_layers(self, num_layers: int) -> None:
        exempt = list(self.full_attention_layers or ())
        if exempt and not self.sliding_window:
            raise DraftheadError("head.full_attention_layers needs a head.sliding_window.")
        if any(layer not in range(num_layers) for layer in exempt):
            raise DraftheadError(
                f"head.full_attention_layers must lie within 0..{num_layers - 1}, not {exempt}."
            )
