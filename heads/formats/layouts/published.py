"""Holds what the layouts of published heads share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig
from drafthead.heads.weights import Weights
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.schema import build

T = TypeVar("T")
EMBEDDING = "embed_tokens.weight"
OUTPUT = "lm_head.weight"
BLOCK_KINDS = ("dflash", "dspark", "dflash2")  # those on DFlash's body
# SGLang also reads these keys at the top level, behind "dspark_".
_DSPARK_KEYS = {"mask_token_id": "noise_token_id"} | {
    key: key for key in ("block_size", "markov_rank", "markov_head_type", "target_layer_ids")
}


@dataclass(frozen=True)
class Published:
    """A head's config and tensors, as another project stores them."""

    config: dict[str, Any]  # config.json
    tensors: dict[str, Tensor]
    spell: Callable[[str], str] = str  # from a layout's name for a tensor to the key in `tensors`


@dataclass(frozen=True)
class _Nested:
    dflash_config: dict[str, Any] = field(default_factory=dict)
    dspark_config: dict[str, Any] = field(default_factory=dict)


def pick(cls: type[T], values: Mapping[str, Any]) -> T:
    """Builds a dataclass from the keys that it names.

    A foreign config has many more, and null means absent there.
    """
    names = (entry.name for entry in fields(cls))  # type: ignore[arg-type]
    return build(cls, {name: values[name] for name in names if values.get(name) is not None})


def flat_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config with DFlash's and DSpark's nested and prefixed keys at the top level."""
    nested = pick(_Nested, config)
    prefixed = {ours: config.get(f"dspark_{theirs}") for ours, theirs in _DSPARK_KEYS.items()}
    for inner in nested.dflash_config, nested.dspark_config, prefixed:
        config = config | {key: value for key, value in inner.items() if value is not None}
    return config


def require(values: Mapping[str, Any], **only: object) -> None:
    """Refuses the settings that would change a forward pass in a way that ours cannot follow."""
    for key, value in only.items():
        if values.get(key) not in (None, value):
            raise DraftheadError(
                f"its config sets {key} to {values[key]!r}, which drafthead cannot run."
            )


def check_sizes(target: Target, **stated: int | None) -> None:
    """Refuses a head that states other sizes than these attributes of the target."""
    for name, size in stated.items():
        if size not in (None, getattr(target, name)):
            raise DraftheadError(
                f"it is for a model with {name} {size}, but {target.name} has {getattr(target, name)}. "
                "Give its own model as --target."
            )


def our_taps(inputs: tuple[int, ...], target: Target) -> tuple[int, ...]:
    """Converts the engines' layer numbers to taps.

    Behind the last layer, engines take the state before the final norm.
    """
    depth = target.num_layers
    if max(inputs) > depth:
        raise DraftheadError(
            f"it reads the output of layer {max(inputs) - 1}, but {target.name} has only the layers "
            f"0..{depth - 1}. Give its own model as --target."
        )
    return tuple(depth + 1 if index == depth else index for index in inputs)


def their_taps(config: HeadConfig) -> tuple[int, ...]:
    """Converts a head's taps to the engines' layer numbers."""
    return tuple(min(tap, config.target.num_layers) for tap in config.taps)


def is_copy(rows: Tensor, original: Callable[[Tensor], Tensor], ids: Tensor) -> bool:
    """Says whether `rows` are `original(ids)`, up to a cast to half precision."""
    for part, some in zip(rows.split(4096), ids.split(4096), strict=True):
        theirs = original(some).float().cpu()
        if part.shape != theirs.shape or not torch.allclose(
            part.float(), theirs, rtol=2**-7, atol=1e-7
        ):
            return False
    return True


@dataclass(frozen=True)
class Tables:
    """A file's vocabulary, output matrices and embedding.

    Those that only repeat the target's are not kept.
    """

    vocab: Tensor
    outputs: list[Tensor]
    embedding: Tensor | None
    order: Tensor  # of the file's rows, which makes the vocabulary ascend

    @classmethod
    def of(
        cls, target: Target, ids: Tensor, outputs: list[Tensor], embedding: Tensor | None = None
    ) -> "Tables":
        vocab, order = ids.long().sort()
        if (
            not len(vocab)
            or vocab[0] < 0
            or vocab[-1] >= target.vocab_size
            or (vocab.diff() == 0).any()
        ):
            raise DraftheadError(
                f"its vocabulary map must give distinct ids within 0..{target.vocab_size - 1}."
            )
        outputs = [rows[order] for rows in outputs]
        if all(is_copy(rows, target.output_rows, vocab) for rows in outputs):
            outputs = []
        every = torch.arange(target.vocab_size)
        if embedding is not None and is_copy(
            embedding, lambda some: target.embed(some.to(target.device)), every
        ):
            embedding = None
        return cls(vocab, outputs, embedding, order)

    @classmethod
    def take(cls, weights: Weights, target: Target, hidden_size: int, size: int | None) -> "Tables":
        """Takes the tables out of a layout that maps its vocabulary with `d2t`."""
        size = size or target.vocab_size
        ids = torch.arange(size)
        borrows = hidden_size == target.hidden_size
        if size != target.vocab_size or "d2t" in weights:
            ids = ids + weights.take("d2t", [size], floating=False)
        if "t2d" in weights:
            weights.take("t2d", [target.vocab_size], floating=False)
        needed = size != target.vocab_size or not borrows
        outputs = [weights.take(OUTPUT, [size, hidden_size])] if needed or OUTPUT in weights else []
        return cls.of(target, ids, outputs, take_embedding(weights, target, hidden_size))

    def describe(self, config: HeadConfig) -> HeadConfig:
        hidden_size = 0 if self.embedding is None else self.embedding.shape[1]
        return replace(
            config,
            draft_vocab_size=len(self.vocab),
            own_outputs=len(self.outputs),
            own_embedding=hidden_size,
        )

    @property
    def state(self) -> dict[str, Tensor]:
        own = {} if self.embedding is None else {"own_embedding.weight": self.embedding}
        return {
            "vocab": self.vocab,
            **own,
            **{f"own_rows.{i}": rows for i, rows in enumerate(self.outputs)},
        }


def take_embedding(weights: Weights, target: Target, hidden_size: int) -> Tensor | None:
    wanted = EMBEDDING in weights or hidden_size != target.hidden_size
    return weights.take(EMBEDDING, [target.vocab_size, hidden_size]) if wanted else None


def output_matrices(head: Head) -> list[Tensor]:
    return [rows.detach() for rows in head.own_rows] or [head.output_rows]


def body(head: Head, rename: Callable[[str], str] = str) -> dict[str, Tensor]:
    """Returns a head's tensors but for its vocabulary and output rows, where layouts differ."""
    tensors = {
        name: x
        for name, x in head.state_dict().items()
        if not name.startswith(("vocab", "own_rows."))
    }
    return {
        EMBEDDING if name == "own_embedding.weight" else rename(name): x
        for name, x in tensors.items()
    }


def vocabulary_map(head: Head) -> dict[str, Tensor]:
    """Returns `d2t` and `t2d`, or nothing for a whole vocabulary, where engines refuse them.

    `d2t` holds offsets: draft token j is the target's j + d2t[j].
    """
    vocab = head.vocab.cpu()
    size = head.config.target.vocab_size
    if len(vocab) == size:
        return {}
    return {
        "d2t": vocab - torch.arange(len(vocab)),
        "t2d": torch.zeros(size, dtype=torch.bool).index_fill(0, vocab, 1),
    }
