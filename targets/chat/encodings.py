"""Reads a prompt that is not a string: a list, or the output of a tokenizer or a processor."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from drafthead.utils.errors import DraftheadError

# All that the processors of the families with images give for them.
PIXEL_KEYS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
_ENCODING_KEYS = {
    *(*PIXEL_KEYS, "num_soft_tokens_per_image"),
    *("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "special_tokens_mask"),
    *("offset_mapping", "length", "assistant_masks", "labels"),
}


def prompt_items(prompt: object) -> Sequence[Any]:
    """Returns the messages or the token ids of a prompt that is not a string."""
    if isinstance(prompt, Mapping):
        if "role" in prompt:
            return [prompt]
        if "input_ids" in prompt:
            return _encoded_ids(prompt)
        keys = ", ".join(map(str, prompt))[:200] or "no keys"
        raise DraftheadError(
            f"a dict as a prompt needs a role or input_ids, and this one has {keys}."
        )
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(items, Sequence) or isinstance(items, bytes | bytearray):
        raise DraftheadError(
            f"a prompt is a string, messages or a list of token ids, not {type(prompt).__name__}."
        )
    return items


def _encoded_ids(encoding: Mapping[str, Any]) -> list[int]:
    """Returns the ids in a tokenizer's output for one text, without its padding."""
    for key, value in encoding.items():
        if key not in _ENCODING_KEYS and value is not None:
            raise DraftheadError(
                f"the prompt has {key} beside its input_ids, and only text and images are read."
            )
    ids = _one_row(encoding["input_ids"], "input_ids")
    if encoding.get("attention_mask") is None:
        return ids
    mask = _one_row(encoding["attention_mask"], "attention_mask")
    if len(mask) != len(ids):
        raise DraftheadError(
            f"the encoding has {len(ids)} input_ids, but an attention_mask of {len(mask)}."
        )
    return [token for token, attended in zip(ids, mask, strict=True) if attended]


def _one_row(values: Any, name: str) -> list[int]:
    row = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(row, list | tuple) and row and not isinstance(row[0], Integral):
        if len(row) > 1:
            raise DraftheadError(
                f"the encoding holds {len(row)} texts. Tokenize each alone, without padding."
            )
        row = row[0]
    if not isinstance(row, list | tuple) or not all(isinstance(item, Integral) for item in row):
        raise DraftheadError(f"the encoding's {name} must be whole numbers.")
    return list(row)
