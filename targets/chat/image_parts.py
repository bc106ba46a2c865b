"""Reads the image parts of messages, in the spellings of transformers, OpenAI and Anthropic."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from drafthead.targets.vision.pictures import Picture
from drafthead.utils.errors import DraftheadError

IMAGE_PARTS = ("image", "image_url", "input_image")
_SOURCES = ("image", "image_url", "url", "path", "base64", "source", "file_id")


def is_image_part(part: object) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return kind in IMAGE_PARTS or isinstance(part, Image.Image)


def source_of(part: Mapping[str, Any], label: str) -> object:
    """Returns what a part says its image is, or None if it does not say."""
    given = {key: part[key] for key in _SOURCES if part.get(key) is not None}
    if len(given) > 1:
        raise DraftheadError(f"{label} has both {' and '.join(given)}. Give one.")
    match given:
        case {"base64": str(data)} | {"source": {"type": "base64", "data": str(data)}}:
            return data if data.startswith("data:") else f"data:;base64,{data}"
        case {"image_url": {"url": url}} | {"source": {"url": url}}:
            return url
        case {"file_id": _} | {"source": {"file_id": _}}:
            raise DraftheadError(f"{label} names a stored file, and there are none. Give its data.")
    return next(iter(given.values()), None)


def image_part(part: Any, label: str) -> dict[str, Any]:
    """Returns a part in the form that chat templates take, with a `Picture` as its image."""
    source = part if isinstance(part, Image.Image) else source_of(part, label)
    picture = source if isinstance(source, Picture) else Picture(source, label)
    return {"type": "image", "image": picture}
