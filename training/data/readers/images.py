"""Puts a row's images into its messages, from its image parts and its image columns."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from drafthead.targets.vision.pictures import Picture, data_url
from drafthead.training.data.readers.media import BASE64_IMAGES
from drafthead.training.data.readers.records import (
    BrokenRow,
    as_list,
    first_of,
    parse_nested,
    without_keys,
)
from drafthead.utils.errors import DraftheadError

Message = dict[str, Any]
_COLUMN = re.compile(
    r"((input|decoded|question)_?)?(image|img|photo|picture|screenshot)s?"
    r"(_?(\d+|url|uri|path|file|filename|filepath|file_name|base64|b64|bytes|data)s?)?"
)
_NAME_COLUMN = re.compile(r"(name|path|file|id|source|url)$")
_FILE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_NUMBER = re.compile(r"(?<!base)(?<!b)(?<!\d)\d+$")
# LLaVA and LLaMA-Factory mark an image's place in the text, with a line break beside it.
_MARKER = re.compile(r"<image>\n|\n?<image>")
_LONE_MARKER = re.compile(r"\A<image>\n|\n<image>\Z")  # which shows that an image is missing
_REASON = "bad image"


def image_columns(fields: Mapping[str, Any], named: str | None) -> list[str]:
    """Returns the columns that hold a row's images: one, or several in the order of their numbers."""
    if named:
        return [named]
    found = [
        key for key in fields if _COLUMN.fullmatch(key) and fields[key] and fields[key] != "[]"
    ]
    numbers = {key: int(number[0]) for key in found if (number := _NUMBER.search(key))}
    if numbers:
        return sorted(found, key=lambda key: numbers.get(key, 0))
    found = found or [key for key in fields if _names_image(key, fields[key])]
    return sorted(found, key=lambda key: (key not in ("image", "images"), _is_address(key)))[:1]


def _is_address(key: str) -> bool:
    return key.removesuffix("s").endswith(("url", "uri"))


def beside_images(fields: Mapping[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """Returns the other fields, without any that only say where the images came from."""
    origins = [
        key
        for key, value in fields.items()
        if _names_image(key, value) or (_COLUMN.fullmatch(key) and _is_address(key))
    ]
    return without_keys(fields, [*columns, *origins] if columns else [])


def _names_image(key: str, value: Any) -> bool:
    """Recognises a file's name, such as the `file_name` of an image folder's metadata.jsonl."""
    return bool(_NAME_COLUMN.search(key) and isinstance(value, str) and _FILE_NAME.search(value))


def column_images(fields: Mapping[str, Any], columns: Sequence[str]) -> list[Any]:
    images = []
    for key in columns:
        value = fields[key]
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = parse_nested(value, f"the column {key}")
        images += [one for one in as_list(value) if one is not None]
    return images


def _source(value: Any, folders: Sequence[Path]) -> object:
    """Returns an image as a `data:` URL or an absolute path, if it is one."""
    if isinstance(value, Mapping):
        value = first_of({key: one for key, one in value.items() if one}, "bytes", "path", "url")
    if isinstance(value, bytes):
        return data_url(value)
    if not isinstance(value, str) or re.match(r"data:|\w+://", value := value.strip(), re.I):
        return value
    if value.startswith(BASE64_IMAGES):
        return f"data:;base64,{value}"
    if not folders:
        raise BrokenRow(
            f"its image {value[:100]!r} is a path, and the rows are not from this machine. "
            "Say where the files are with data.image_folder=FOLDER.",
            _REASON,
        )
    path = Path(os.path.expanduser(value.replace("\\", "/")))
    for folder in folders:
        if os.path.isfile(folder / path):
            return str((folder / path).absolute())
    places = "" if path.is_absolute() else f" in {' or '.join(map(str, folders))}"
    raise BrokenRow(
        f"there is no image {value[:100]!r}{places}. If it lies elsewhere, set data.image_folder.",
        _REASON,
    )


def _with_places(message: Message) -> Message:
    """Turns the markers in a message's text into image parts that have no image yet."""
    content = message["content"]
    if message["role"] == "assistant" or not isinstance(content, str) or "<image>" not in content:
        return message
    parts = [
        part
        for text in _MARKER.split(content)
        for part in ({"type": "image", "image": None}, {"type": "text", "text": text})
        if part.get("text") != ""
    ]
    return message | {"content": parts[1:]}


def image_parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[Message]:
    for message in messages:
        if isinstance(message.get("content"), list):
            yield from (part for part in message["content"] if part["type"] == "image")


def with_images(
    messages: list[Message], images: list[Any], folders: Sequence[Path]
) -> list[Message]:
    """Returns messages in which each image part has a checked source, and its digest as `id`.

    `images` are those of the columns. They go to the places that the messages mark, or else before
    the user's first text.
    """
    is_marked = any(
        _LONE_MARKER.search(str(one["content"])) for one in messages if one["role"] == "user"
    )
    if (images or is_marked) and not any(image_parts(messages)):
        messages = [_with_places(message) for message in messages]
    if images and not any(image_parts(messages)):
        first = next(one for one in messages if one["role"] == "user")
        text = [{"type": "text", "text": first["content"]}] * bool(first["content"])
        first["content"] = [*({"type": "image", "image": None} for _ in images), *text]
    parts = list(image_parts(messages))
    empty = [part for part in parts if part["image"] is None]
    # Some data sets list the images of their parts in a column too.
    if len(empty) != len(images) and (empty or len(parts) != len(images)) and (empty or images):
        raise BrokenRow(
            f"it has {len(images)} images in its columns, and its messages have places for {len(empty)}.",
            _REASON,
        )
    for part, image in zip(empty, images, strict=False):
        part["image"] = image
    for number, part in enumerate(parts, 1):
        part["image"] = _source(part["image"], folders)
        try:
            picture = Picture(part["image"], f"image {number}")
            picture.decoded()
        except DraftheadError as error:
            raise BrokenRow(str(error), _REASON) from None
        part["id"] = picture.digest.hex()[:32]
    return messages


def without_sources(messages: list[Message]) -> list[Message]:
    """Returns the messages with each image's digest alone, which is short and names no folder."""
    return [
        message | {"content": [{**part, "image": None} for part in message["content"]]}
        if isinstance(message["content"], list)
        else message
        for message in messages
    ]
