"""Keeps the embeddings of recent images, so that a second question about one does not encode it."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from drafthead.inference.request import Request
from drafthead.targets.vision.images import Image, Images

_MOST_BYTES = 256 << 20


class ImageCache:
    """Shares embeddings among the requests of one scope, as the KV cache shares prefixes."""

    def __init__(self) -> None:
        self._embeddings: OrderedDict[tuple[object, ...], Tensor] = OrderedDict()  # newest last

    def images_of(self, request: Request) -> Images | None:
        images = request.images
        return images and replace(
            images, embed=partial(self._get, request.cache_salt, images.embed)
        )

    def _get(self, scope: str | None, embed: Callable[[Image], Tensor], image: Image) -> Tensor:
        kept = self._embeddings
        key = scope, image.digest, len(image.places)
        kept[key] = kept.pop(key) if key in kept else embed(image)
        while len(kept) > 1 and sum(one.nbytes for one in kept.values()) > _MOST_BYTES:
            kept.popitem(last=False)
        return kept[key]

    def clear(self) -> None:
        self._embeddings.clear()
