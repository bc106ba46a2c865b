"""Reads a picture as a user gives it, within stated limits. Nothing here uses the network."""

import base64
import binascii
import hashlib
import io
import os
import re
import struct
import warnings
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from drafthead.utils.errors import DraftheadError, first_line

MAX_IMAGES = 32  # of one prompt
MAX_BYTES = 24 << 20
MAX_PIXELS = 64_000_000
MAX_ASPECT = 200  # of the sides. Qwen takes no more, and a thin image is slow to scale
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]{1,20}://|data:", re.IGNORECASE)
# What pillow raises on a damaged file.
_DAMAGE = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    IndexError,
    TypeError,
    KeyError,
    struct.error,
)


class Picture:
    """A PIL image, a file's bytes, a path or a `data:` URL. A path is not opened until it is read.

    `label` names it in an error.
    """

    def __init__(self, source: object, label: str) -> None:
        if not isinstance(source, Image.Image | bytes | str | os.PathLike) or source == "":
            found = "nothing" if isinstance(source, str | None) else f"a {type(source).__name__}"
            raise DraftheadError(
                f"{label} must be a data: URL, or in Python a PIL image or a path, and is {found}."
            )
        is_data = isinstance(source, str) and bool(_DATA_URL.match(source))
        if isinstance(source, str) and not is_data and _OTHER_URL.match(source):
            raise DraftheadError(
                f"{label} is the URL {source[:60]!r}, and nothing is fetched. "
                "Give the image itself, as in data:image/png;base64,…"
            )
        self.is_path = isinstance(source, str | os.PathLike) and not is_data
        self.label = f"{label} ({source!s:.200})" if self.is_path else label
        self._source = source

    @cached_property
    def _content(self) -> bytes | Image.Image:
        """What it holds when it is first read, so that a later change to its source is not seen."""
        source = self._source
        if isinstance(source, Image.Image):
            return self._in_rgb(source)
        if isinstance(source, bytes):
            data = source
        elif self.is_path:
            data = self._file_bytes(Path(os.path.expanduser(source)))
        else:
            try:
                data = base64.b64decode(str(source).partition(",")[2] + "==", altchars="-_")
            except (binascii.Error, ValueError) as error:
                raise DraftheadError(f"{self.label} is not valid base64: {error}.") from None
        if len(data) > MAX_BYTES:
            raise DraftheadError(f"{self.label} is larger than the limit of {MAX_BYTES >> 20} MiB.")
        return data

    def _file_bytes(self, path: Path) -> bytes:
        try:
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DraftheadError(f"cannot read {self.label}: {cause}.") from None

    @cached_property
    def digest(self) -> bytes:
        content = self._content
        if not isinstance(content, bytes):
            content = ascii(content.size).encode() + content.tobytes()
        return hashlib.sha256(content).digest()

    def decoded(self) -> Image.Image:
        """Returns it upright and in RGB."""
        content = self._content
        if not isinstance(content, bytes):
            return content
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(content), formats=FORMATS)
        except Image.DecompressionBombError:
            raise self._too_many_pixels("") from None
        except _DAMAGE:
            raise DraftheadError(
                f"{self.label} is in none of the formats {', '.join(FORMATS)}, or its header is "
                f"damaged. It begins with {content[:16]!r}."
            ) from None
        # A camera's MPO file has previews beside the photo.
        return self._in_rgb(image, one_frame=image.format != "MPO")

    def _too_many_pixels(self, size: str) -> DraftheadError:
        return DraftheadError(
            f"{self.label} has {size}more pixels than the limit of {MAX_PIXELS:,}. Scale it down."
        )

    def _in_rgb(self, image: Image.Image, one_frame: bool = False) -> Image.Image:
        from transformers.image_utils import load_image  # which takes a second to import

        if image.width * image.height > MAX_PIXELS:
            raise self._too_many_pixels(f"{image.width:,} by {image.height:,}, which is ")
        if max(image.size) > MAX_ASPECT * min(image.size) or not min(image.size):
            raise DraftheadError(
                f"{self.label} has {image.width:,} by {image.height:,} pixels, and one side may be "
                f"at most {MAX_ASPECT} times the other."
            )
        try:
            if one_frame and getattr(image, "is_animated", False):
                raise DraftheadError(
                    f"{self.label} has several pages or frames. Give each as an image of its own."
                )
            if image.mode[0] in "IF" and np.asarray(image).max() > 255:
                raise DraftheadError(
                    f"{self.label} has more than 8 bits of grey, which would come out white. "
                    "Save it with 8."
                )
            upright: Image.Image = load_image(image)
        except DraftheadError:
            raise
        except AssertionError:
            raise DraftheadError(f"{self.label} is of a file that has been closed.") from None
        except _DAMAGE as error:
            raise DraftheadError(
                f"{self.label} is cut short or damaged: {first_line(error)}"
            ) from None
        return upright


def data_url(data: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
