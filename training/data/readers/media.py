"""Finds images, audio and video in the fields of a row that are not read as text."""

import re
from collections.abc import Mapping
from typing import Any

_KEY = re.compile(
    r"((input|decoded|question)_?)?(image|img|photo|picture|screenshot|audio|video|pixel_value)s?"
    r"(_?(\d+|url|uri|path|file|filename|filepath|base64|b64|bytes|data)s?)?"
    r"|attachments?|sampling_rate"
)
_FILE_NAME = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|opus|m4a|mp4|mov|avi|mkv|webm)"
    r"(\?\S*)?$",
    re.IGNORECASE,
)
_MIME_TYPE = re.compile(r"(image|audio|video)/[\w.+-]+$|data:[\w.+-]+/[\w.+-]+;")
BASE64_IMAGES = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # PNG, JPEG, GIF, and WebP or WAV
# Also MP3, FLAC and Ogg.
_BASE64_STARTS = (*BASE64_IMAGES, "SUQz", "ZkxhQ", "T2dnUw")
_LONGEST_DIGEST = 64  # bytes
_LONGEST_NAME = 4096  # characters of a path or a URL
_MOST_SPACES = 3  # in a file's name. With more, it is a sentence that ends in one


def _holds_media(value: Any) -> bool:
    if isinstance(value, Mapping):
        return bool(media_keys(value))
    if isinstance(value, list):
        return any(map(_holds_media, value))
    if isinstance(value, bytes):
        return len(value) > _LONGEST_DIGEST
    if not isinstance(value, str):
        return False
    is_name = len(value) <= _LONGEST_NAME and value.count(" ") <= _MOST_SPACES
    is_file = is_name and _FILE_NAME.search(value)
    return bool(is_file or _MIME_TYPE.match(value) or value.startswith(_BASE64_STARTS))


def media_keys(fields: Mapping[Any, Any]) -> list[str]:
    """Returns the keys that hold media, as their names or their values show."""
    return [
        str(key)
        for key, value in fields.items()
        if (_KEY.fullmatch(str(key).lower()) and value and value != "[]") or _holds_media(value)
    ]
