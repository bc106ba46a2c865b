"""Reads and deletes the files of hidden states that vLLM writes, one for each request."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path, PurePosixPath

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from drafthead.utils.errors import DraftheadError

_POLL_SECONDS = 0.005
_SHOWING_SECONDS = 10  # for a network file system to show a new file
_SWEEP_SECONDS = 60


class Mismatch(DraftheadError):
    """The server is not the one that the recipe needs. The message is only the cause."""


class Unwritten(DraftheadError):
    """A file is missing or incomplete, so its request may be sent again."""


class StateFiles:
    """Takes each request's file out of the folder, so that the disk stays bounded.

    The server holds a lock on NAME.lock from before its reply until NAME is written.
    """

    def __init__(self, folder: Path, shape: tuple[int, int], timeout: float) -> None:
        self._folder = folder
        self._shape = shape  # taps and width
        self._timeout = timeout
        self._next_sweep = 0.0

    def take(self, named: object, tokens: list[int]) -> Tensor:
        """Returns the states [tokens, taps, width] in the file that a reply has named."""
        if not isinstance(named, str):
            raise Mismatch("it hands over no hidden states")
        # Only the file's name is used, since another machine may mount the folder elsewhere.
        theirs = PurePosixPath(named)
        if theirs.parent.name != self._folder.name or theirs.suffix != ".safetensors":
            raise Mismatch(
                f"it writes to {theirs.parent} and not to {self._folder}, so it was started for "
                "other taps"
            )
        if time.monotonic() > self._next_sweep:
            self.sweep()
        tensors = self._load(self._folder / theirs.name, theirs.parent)
        states = tensors.get("hidden_states", torch.empty(0))
        if tensors.get("token_ids", torch.empty(0)).tolist() != tokens:
            raise Mismatch("its states are of other token ids than those that it was sent")
        if states.shape != (len(tokens), *self._shape):
            raise Mismatch(
                f"its states have the shape {list(states.shape)}, where tokens, taps and width are "
                f"{[len(tokens), *self._shape]}"
            )
        return states

    def _load(self, path: Path, their_folder: PurePosixPath) -> dict[str, Tensor]:
        lock = path.with_name(f"{path.name}.lock")
        started = time.monotonic()
        try:
            while (waited := time.monotonic() - started) < self._timeout:
                try:
                    with suppress(BlockingIOError), lock.open() as file:  # it is still writing
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        return load(path.read_bytes())
                except FileNotFoundError:
                    if waited > _SHOWING_SECONDS:
                        break
                time.sleep(_POLL_SECONDS)
        except SafetensorError as error:
            raise Unwritten(f"{path} is damaged: is its disk full?") from error
        finally:
            for own in path, lock:
                own.unlink(missing_ok=True)
        raise Unwritten(
            f"It writes to {their_folder}, and nothing appears in {self._folder}. Do both sides see "
            "that folder? It is set by data.server.states."
        )

    def sweep(self) -> None:
        """Deletes what requests have left that timed out, or whose trainer was killed."""
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        for path in self._folder.glob("*cmpl-*.safetensors*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > 2 * self._timeout:
                    path.unlink()
