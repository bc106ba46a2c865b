"""Turns tokens into text as they come, giving out only what can no longer change."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"


class Detokenizer:
    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        # A token's text can depend on its neighbours, so new tokens are decoded behind the last finished ones.
        self._window: list[int] = []
        self._finished = 0  # tokens of the window that are wholly read
        self._read = 0  # characters of the window's text that are read
        self._held = ""  # read, but possibly the start of a stop string
        self.text = ""
        self.stopped = False

    def push(self, token: int | None, last: bool) -> str:
        """Adds a token (None for one without text), and returns the text that has become final."""
        if token is not None:
            self._window.append(token)
        decoded = self._decode(self._window)
        whole = decoded if last else decoded.rstrip(_INCOMPLETE)
        fresh = whole[self._read :]
        self._read += len(fresh)
        if fresh and whole == decoded:
            self._window = self._window[self._finished :]
            self._finished, self._read = len(self._window), len(self._decode(self._window))

        pending = self._held + fresh
        hits = [pending.index(stop) for stop in self._stops if stop in pending]
        self.stopped = bool(hits)
        end = min(hits) if hits else len(pending) if last else self._safe_length(pending)
        self._held = pending[end:]
        self.text += pending[:end]
        return pending[:end]

    def _safe_length(self, pending: str) -> int:
        starts = range(len(pending)) if self._stops else ()
        return next((i for i in starts if any(stop.startswith(pending[i:]) for stop in self._stops)), len(pending))
