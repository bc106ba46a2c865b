"""Loads a head's tensors strictly, and names any that is missing, unknown, misshapen or damaged."""

from collections.abc import Callable, Sequence

from torch import Tensor

from drafthead.heads.base import Head
from drafthead.utils.errors import DraftheadError


class TensorMismatch(DraftheadError):
    """The tensors are not those of the head that the config describes."""


class Weights:
    """Hands out each tensor once. `spell` turns the name asked for into the file's."""

    def __init__(self, tensors: dict[str, Tensor], spell: Callable[[str], str] = str) -> None:
        self.left = dict(tensors)
        self.spell = spell

    def get(self, name: str) -> Tensor | None:
        """Returns a tensor without taking it."""
        return self.left.get(self.spell(name))

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def drop(self, *names: str) -> None:
        for name in names:
            self.left.pop(self.spell(name), None)

    def take(self, name: str, shape: Sequence[int], floating: bool = True) -> Tensor:
        name = self.spell(name)
        if (tensor := self.left.pop(name, None)) is None:
            raise TensorMismatch(f"the tensor {name} is missing.")
        if list(tensor.shape) != list(shape):
            raise TensorMismatch(f"{name} has shape {list(tensor.shape)}, not {list(shape)}.")
        if tensor.is_floating_point() != floating or (floating and tensor.element_size() < 2):
            wanted = "unquantized weights" if floating else "whole numbers"
            raise DraftheadError(
                f"{name} holds {str(tensor.dtype).removeprefix('torch.')}, not {wanted}."
            )
        if not tensor.isfinite().all():
            raise DraftheadError(f"{name} is damaged: not all of its values are finite.")
        return tensor

    def fill(
        self, head: Head, known: dict[str, Tensor] | None = None, rename: Callable[[str], str] = str
    ) -> Head:
        """Loads into the head what is not `known` already, which must use up the tensors."""
        state = dict(known or {})
        for name, wanted in head.state_dict().items():
            if name not in state:
                state[name] = self.take(rename(name), wanted.shape, wanted.is_floating_point())
        if self.left:
            raise TensorMismatch(f"the tensor {min(self.left)} is unknown.")
        vocab = state["vocab"]
        if vocab[0] < 0 or vocab[-1] >= head.config.target.vocab_size or (vocab.diff() <= 0).any():
            raise DraftheadError("vocab is damaged: it must hold ascending ids of the target.")
        head.load_state_dict(state)
        return head
