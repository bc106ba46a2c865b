"""The frozen model and its tokenizer, with the facts that the rest of the package needs
about them.
"""

import hashlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from drafthead.targets.kernels.cpu.matrix import Matrix
from drafthead.targets.loading.matrices import StoredModule
from drafthead.targets.loading.watch import ModelWatch
from drafthead.targets.models.families import module_names, read_spec
from drafthead.targets.models.rotary import rope_settings
from drafthead.targets.models.spec import DecoderSpec
from drafthead.targets.models.windows import usable_context
from drafthead.utils.errors import DraftheadError, first_line
from drafthead.utils.fallbacks import Fallbacks

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int]

_UNLIMITED = 1 << 20
# A call may reset a tokenizer's padding, which fails while another runs.
_TOKENIZING = threading.Lock()
_MODEL_LOCKS: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


class WeightSample(NamedTuple):
    values: list[float]
    # How far each may be from the original model's, if only quantized weights are known.
    error: float


class Target:
    quantization: str | None = None  # "int8" or "int4"
    revision: str | None = None  # the commit that its files came from, for a model from the hub
    watch: ModelWatch | None = None  # of a model that the caller still holds

    def __init__(self, model: Any, tokenizer: Any, name: str) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.config = model.config.get_text_config(decoder=True)
        self.embedding: nn.Module = model.get_input_embeddings()
        self.output_weight: Tensor = model.get_output_embeddings().weight
        self.dtype: torch.dtype = model.dtype
        self.device: torch.device = model.device
        self.hidden_size: int = self.config.hidden_size
        self.vocab_size = self.output_weight.shape[0]  # may be padded past the tokenizer's
        self.decoder, self.layers = _find_layers(model, self.config.num_hidden_layers, name)
        self.num_layers = len(self.layers)
        self.context = usable_context(self.decoder, self.config, _context_length(self.config), name)
        self.fallbacks = Fallbacks()
        self._packed: dict[str, Matrix] = {}

    @cached_property
    def spec(self) -> DecoderSpec | None:
        """The description of its layers, if its family has a reader and its modules are plain."""
        spec = read_spec(self.decoder, self.model)
        if spec is None:
            return None
        names = module_names(self.model)
        lm_head = self.model.get_output_embeddings()
        for module in self.embedding, lm_head, *map(self.model.get_submodule, spec.matrices):
            if type(module) not in (nn.Linear, nn.Embedding) and not isinstance(
                module, StoredModule
            ):
                return None
        tied = lm_head.weight is self.embedding.weight and lm_head.bias is None
        return replace(
            spec,
            embedding=names[self.embedding],
            lm_head=names[self.embedding if tied else lm_head],
        )

    def vector(self, name: str) -> Tensor:
        """Returns the weight of a norm that `spec` names."""
        weight: Tensor = self.model.get_submodule(name).weight.detach()
        return weight

    def packed(self, name: str) -> Matrix:
        """Returns a matrix that `spec` names, packed for the C++ kernel. It is packed only once."""
        if name not in self._packed:
            module = self.model.get_submodule(name)
            weight = module.matrix.read() if isinstance(module, StoredModule) else module.weight
            self._packed[name] = Matrix(weight, getattr(module, "bias", None))
        return self._packed[name]

    @property
    def in_one_piece(self) -> bool:
        """Whether it is neither sharded nor spread over devices."""
        return all(
            type(weight) is nn.Parameter and weight.device == self.device
            for weight in self.model.parameters()
        )

    def made_from(self, source: "Target") -> Self:
        """For another form of the same model, which keeps what is known of where it came from."""
        self.revision = source.revision
        self.watch = source.watch
        self.fallbacks = source.fallbacks
        return self

    def check_unchanged(self) -> None:
        """Packed weights and cached prompts are copies, made from the model as it was."""
        if self.watch and self.watch.changed():
            raise DraftheadError(
                f"the weights or adapters of {self.name} have changed since the engine was made. Make a new engine."
            )

    @property
    def generation_config(self) -> Any:
        return self.model.generation_config

    @property
    def eos_ids(self) -> frozenset[int]:
        eos = self.generation_config.eos_token_id
        return frozenset([] if eos is None else [eos] if isinstance(eos, int) else eos)

    @cached_property
    def fingerprint(self) -> str:
        """Of a sample from every weight, so that it shows an adapter or a fine-tune of any one
        layer.
        """
        samples = [
            weight.detach().flatten()[:: max(1, weight.numel() // 61)]
            for weight in self.model.parameters()
        ]
        values = torch.cat([sample.to("cpu", torch.bfloat16) for sample in samples])
        return hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest()[:16]

    def sample_weights(self) -> WeightSample:
        """A few weights, which tell models of one shape apart. Heads store them."""
        matrices = [weight for weight in self.layers[-1].parameters() if weight.ndim > 1]
        rows = [
            self.output_weight[self.vocab_size // 2],
            *(weight.flatten() for weight in matrices[:3]),
        ]
        return WeightSample([value for row in rows for value in row[:4].tolist()], 0)

    @property
    def nbytes(self) -> int:
        """Of the weights, once."""
        return sum(weight.nbytes for weight in self.model.parameters())

    @property
    def precision(self) -> str:
        """In words, for a summary."""
        return self.quantization or str(self.dtype).removeprefix("torch.")

    def stock(self) -> "Target":
        """The same weights in an unmodified transformers model, for baselines.

        It may be a full copy.
        """
        return self

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def embed(self, tokens: Tensor) -> Tensor:
        # Through the module, since some families scale what they look up.
        with torch.no_grad():
            embedded: Tensor = self.embedding(tokens)
        return embedded

    def output_rows(self, tokens: Tensor) -> Tensor:
        """The lm_head's weights for some tokens."""
        return self.output_weight.detach()[tokens.to(self.output_weight.device)]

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
                f"{self.name} has no tokenizer. Pass token ids, or give tokenizer=."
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
    """Held for each forward.

    Hooks and settings are put on a model for one call, and engines may share a model.
    """
    return _MODEL_LOCKS.setdefault(model, threading.RLock())


def _context_length(config: Any) -> int:
    """Prompt and answer together.

    Scaled RoPE may reach further than `max_position_embeddings` says.
    """
    stated = (
        getattr(config, "max_position_embeddings", None)
        or getattr(config, "max_seq_len", None)
        or _UNLIMITED
    )
    reach = [
        (settings.get("original_max_position_embeddings") or stated) * (settings.get("factor") or 1)
        for settings in rope_settings(config)
        if settings.get("rope_type") in ("dynamic", "yarn")
    ]
    return int(max([stated, *reach]))


def _find_layers(model: Any, count: int, name: str) -> tuple[Any, list[nn.Module]]:
    """The text decoder and its stack of layers, whatever the family calls them."""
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
    """Each with the module that holds it."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield module, child
        else:
            yield from _outermost_lists(child)
