"""`Target`: the frozen model and its tokenizer, as the rest of the package sees them."""

import hashlib
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from drafthead.targets.kernels.cpu.matrix import Matrix, as_slice
from drafthead.targets.loading.watch import ModelWatch
from drafthead.targets.models.sizes import Sizes
from drafthead.targets.models.spec import DecoderSpec
from drafthead.utils.errors import DraftheadError, first_line
from drafthead.utils.fallbacks import Fallbacks
from drafthead.utils.hub import Location

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int]

# A call may reset a tokenizer's padding, which fails while another runs.
_TOKENIZING = threading.Lock()
_MODEL_LOCKS: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


class WeightSample(NamedTuple):
    values: list[float]
    # How far each may be from the original model's, if only quantized weights are known.
    error: float


class Target(ABC):
    """Asking for `model`, or for any of its parts, may load it. Nothing else here does."""

    model: Any  # transformers' own
    spec: DecoderSpec | None
    generation_config: Any
    dtype: torch.dtype
    device: torch.device
    hidden_size: int
    vocab_size: int  # may be padded past the tokenizer's
    num_layers: int
    context: int
    in_one_piece: bool  # whether it is neither sharded nor spread over devices
    quantization: str | None = None  # "int8" or "int4"
    revision: str | None = None  # the commit that its files came from, for a model from the hub
    stored_at: Location | None = None  # the checkpoint, if it has just those weights
    watch: ModelWatch | None = None  # of a model that the caller still holds

    def __init__(self, tokenizer: Any, name: str) -> None:
        self.tokenizer = tokenizer
        self.name = name
        self.fallbacks = Fallbacks()
        self._packed: dict[tuple[str, range | None], Matrix] = {}

    @cached_property
    def config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    @cached_property
    def embedding(self) -> nn.Module:
        module: nn.Module = self.model.get_input_embeddings()
        return module

    @cached_property
    def output_weight(self) -> Tensor:
        weight: Tensor = self.model.get_output_embeddings().weight
        return weight

    @cached_property
    def _stack(self) -> tuple[Any, list[nn.Module]]:
        return _find_layers(self.model, self.config.num_hidden_layers, self.name)

    @property
    def decoder(self) -> Any:
        return self._stack[0]

    @property
    def layers(self) -> list[nn.Module]:
        return self._stack[1]

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the weights, with tied ones counted once."""

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """Returns the embedding of some tokens, as the first layer gets it."""

    @abstractmethod
    def output_rows(self, tokens: Tensor) -> Tensor:
        """Returns the lm_head's weights for some tokens."""

    @abstractmethod
    def sample_weights(self) -> WeightSample:
        """Returns a few weights, which tell models of one shape apart. Heads store them."""

    @abstractmethod
    def vector(self, name: str) -> Tensor:
        """Returns a weight that `spec` names and that is no matrix, such as a norm's."""

    @abstractmethod
    def _pack(self, name: str, rows: slice) -> Matrix: ...

    def packed(self, name: str, rows: range | None = None) -> Matrix:
        """Returns a matrix that `spec` names, or some of its rows, packed once for the C++ kernel."""
        if (name, rows) not in self._packed:
            self._packed[name, rows] = self._pack(name, as_slice(rows))
        return self._packed[name, rows]

    def made_from(self, source: "Target") -> Self:
        """Takes over what is known of the origin of `source`, another form of the same model."""
        self.revision = source.revision
        self.stored_at = source.stored_at
        self.watch = source.watch
        self.fallbacks = source.fallbacks
        return self

    def check_unchanged(self) -> None:
        """Refuses a model that has changed, since packed weights and cached prompts are copies."""
        if self.watch and self.watch.changed():
            raise DraftheadError(
                f"the weights or adapters of {self.name} have changed since the engine was made. Make a new engine."
            )

    @property
    def sizes(self) -> Sizes | None:
        return Sizes.of(self.spec, self.vocab_size) if self.spec else None

    @property
    def eos_ids(self) -> frozenset[int]:
        eos = self.generation_config.eos_token_id
        return frozenset([] if eos is None else [eos] if isinstance(eos, int) else eos)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of a sample from every weight, which shows a fine-tune of any one layer."""
        samples = [
            weight.detach().flatten()[:: max(1, weight.numel() // 61)]
            for weight in self.model.parameters()
        ]
        values = torch.cat([sample.to("cpu", torch.bfloat16) for sample in samples])
        return hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest()[:16]

    @property
    def precision(self) -> str:
        """The type of its weights in words, for a summary."""
        return self.quantization or str(self.dtype).removeprefix("torch.")

    def as_hf(self) -> "Target":
        """Returns the same weights in an unmodified transformers model. It may be a full copy."""
        return self

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def decode(self, tokens: Sequence[int]) -> str:
        if self.tokenizer is None:
            return ""
        return str(
            self.tokenizer.decode(
                list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def tokenize(self, text: str, special_tokens: bool = True) -> list[int]:
        """Returns the tokens of a text as it stands, without the chat template."""
        if self.tokenizer is None:
            raise DraftheadError(
                f"{self.name} has no tokenizer. Give --tokenizer (in Python, tokenizer=, or pass "
                "token ids)."
            )
        try:
            with _TOKENIZING:
                return list(
                    self.tokenizer(text, add_special_tokens=special_tokens, verbose=False)[
                        "input_ids"
                    ]
                )
        except Exception as error:  # tokenizers raises plain Exception
            raise DraftheadError(
                f"{self.name} cannot tokenize {text[:40]!r}: {first_line(error)}"
            ) from error


def model_lock(model: nn.Module) -> AbstractContextManager[bool]:
    """Returns the lock that each forward pass holds.

    Hooks and settings are put on a model for one call, and engines may share a model.
    """
    return _MODEL_LOCKS.setdefault(model, threading.RLock())


def _find_layers(model: Any, count: int, name: str) -> tuple[Any, list[nn.Module]]:
    """Finds the text decoder and its stack of layers, whatever the family calls them."""
    stacks = list(_outermost_lists(model.get_decoder()))
    if not stacks:
        raise DraftheadError(
            f"{name} is not a stack of decoder layers, so a head has no states to read."
        )
    # A config may count attention blocks, of which a layer can have several.
    largest = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack[1].parameters()))
    parent, layers = next((stack for stack in stacks if len(stack[1]) == count), largest)
    return parent, list(layers)


def _outermost_lists(module: nn.Module) -> Iterator[tuple[nn.Module, nn.ModuleList]]:
    """Yields each outermost list of modules, with the module that holds it."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield module, child
        else:
            yield from _outermost_lists(child)
