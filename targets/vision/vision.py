"""`Vision`: transformers' processor and vision tower, which turn a prompt's pictures into `Images`."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from drafthead.targets.chat.encodings import PIXEL_KEYS
from drafthead.targets.target import Target, model_lock
from drafthead.targets.vision import loading
from drafthead.targets.vision.families import FAMILIES, BothWays
from drafthead.targets.vision.images import Image, Images, MRope
from drafthead.targets.vision.pictures import Picture
from drafthead.utils.errors import DraftheadError, first_line, suggestion

Pixels = dict[str, Tensor]
_LONGEST_RUN = 512  # tokens that see each other both ways, which one prefill chunk must hold
_OUR_OPTIONS = ("return_tensors", "device")


class Prepared:
    """A picture that the processor has seen. `tokens` take the place of its marker in a prompt."""

    def __init__(self, process: Callable[[], tuple[list[int], Pixels]], digest: bytes) -> None:
        self._process = process
        self.digest = digest
        self.tokens, pixels = process()
        self.grid = pixels.get("image_grid_thw")
        self.kept: Pixels | None = pixels

    def pixels(self) -> Pixels:
        kept, self.kept = self.kept, None
        return kept or self._process()[1]


class Vision:
    """Serves one target, from any thread. The processor and the tower load when first needed."""

    def __init__(self, target: Target) -> None:
        if not loading.reads_images(target):
            raise DraftheadError(
                f"{target.name} cannot be given images: it is a {loading.model_type(target)} model. "
                f"They work with {', '.join(FAMILIES)}."
            )
        self._reference = weakref.ref(target)  # so that `_VISIONS` keeps no target alive
        # Pictures are prepared one at a time, which bounds their memory. The engine never waits
        # for that, but only for the tower to load.
        self._preparing = threading.Lock()
        self._loading = threading.Lock()
        self._loaded_tower: Any = None
        self._newest: Prepared | None = None  # the only one that keeps its pixels while it waits
        self.config = loading.load_config(target)
        self._family = FAMILIES[self.config.model_type]
        self._placeholder = int(self.config.image_token_id)

    @property
    def _target(self) -> Target:
        target = self._reference()
        assert target
        return target

    @cached_property
    def _processor(self) -> Any:
        return loading.load_processor(self._target, self.config)

    @property
    def _tower(self) -> Any:
        with self._loading:
            if self._loaded_tower is None:
                self._loaded_tower = loading.load_tower(self._target, self.config)
            return self._loaded_tower

    @property
    def marker(self) -> str:
        """What a chat template prints for an image."""
        return str(self._processor.image_token)

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuses an option that the processor would ignore."""
        kinds = self._processor.image_processor.valid_kwargs.__annotations__
        known = [name for name in kinds if name not in _OUR_OPTIONS]
        for name in options:
            if name not in known:
                raise DraftheadError(
                    f"the processor of {self._target.name} has no option {name}. "
                    f"{suggestion(str(name), known)}"
                )

    def _process(self, picture: Picture, options: Mapping[str, Any]) -> tuple[list[int], Pixels]:
        image = picture.decoded()
        try:
            output = self._processor(
                text=[self.marker],
                images=[[image]],
                add_special_tokens=False,
                return_tensors="pt",
                images_kwargs=dict(options),
            )
        except Exception as error:  # its checks raise several kinds
            given = f" with the options {dict(options)}" if options else ""
            raise DraftheadError(
                f"the processor of {self._target.name} refuses {picture.label}{given}: "
                f"{' '.join(str(error).split()):.300}"
            ) from error
        pixels = {key: output[key] for key in PIXEL_KEYS if key in output}
        return output["input_ids"][0].tolist(), pixels

    def prepare(self, picture: Picture, options: Mapping[str, Any]) -> Prepared:
        self.check_options(options)
        digest = hashlib.sha256(picture.digest + ascii(sorted(options.items())).encode()).digest()
        with self._preparing:
            if self._newest:
                self._newest.kept = None
            self._newest = Prepared(partial(self._process, picture, options), digest)
            return self._newest

    def text_of(self, prepared: Prepared) -> str:
        """Returns what the processor writes in the place of a picture's marker."""
        tokenizer = self._processor.tokenizer
        return str(tokenizer.decode(prepared.tokens, clean_up_tokenization_spaces=False))

    def place(self, tokens: list[int], prepared: Sequence[Prepared]) -> Images:
        """Finds the placeholders of some pictures in their prompt."""
        counts = [one.tokens.count(self._placeholder) for one in prepared]
        places = self._places(tokens)
        if len(places) != sum(counts) or not all(counts):
            raise DraftheadError(
                f"the tokenizer of {self._target.name} does not match its processor: the prompt "
                f"has {len(places)} image tokens, and its images need {sum(counts)}."
            )
        spans = pairwise(accumulate(counts, initial=0))
        items = [
            Image(places[first:end], one.digest, one.pixels)
            for one, (first, end) in zip(prepared, spans, strict=True)
        ]
        return self._images(tokens, items, [one.grid for one in prepared])

    def adopt(self, tokens: list[int], output: Mapping[str, Any]) -> Images:
        """Takes the images of a processor's output for one prompt."""
        try:
            pixels = {
                key: torch.as_tensor(output[key]).clone()
                for key in PIXEL_KEYS
                if output.get(key) is not None
            }
        except (TypeError, ValueError, RuntimeError) as error:
            raise DraftheadError(
                f'call the processor with return_tensors="pt" ({first_line(error)})'
            ) from error
        places = self._places(tokens)
        if not places or "pixel_values" not in pixels:
            raise DraftheadError(
                "a processor's output needs both pixel_values and image tokens in its input_ids."
            )
        digest = hashlib.sha256()
        for key, value in pixels.items():
            digest.update(ascii((key, value.shape, value.dtype)).encode())
            digest.update(value.cpu().contiguous().view(torch.uint8).numpy().data)
        image = Image(places, digest.digest(), lambda: pixels)
        return self._images(tokens, [image], [pixels.get("image_grid_thw")])

    def _places(self, tokens: list[int]) -> list[int]:
        return [place for place, token in enumerate(tokens) if token == self._placeholder]

    def _images(self, tokens: list[int], items: list[Image], grids: list[Any]) -> Images:
        text_config = self.config.text_config
        both_ways: BothWays = self._family.both_ways
        if both_ways == "window" and text_config.use_bidirectional_attention != "vision":
            both_ways = "none"
        mrope = None
        if self._family.has_mrope:
            mrope = cache(partial(self._mrope, tokens[: items[-1].places[-1] + 1], grids))
        stand_in = getattr(text_config, "pad_token_id", None) or 0
        if not 0 <= stand_in < self._target.vocab_size:
            stand_in = 0
        images = Images(tuple(items), self._embed, stand_in, both_ways, mrope)
        if (longest := max(map(len, images.runs()), default=0)) > _LONGEST_RUN:
            raise DraftheadError(
                f"an image has {longest} tokens that all see each other, and the limit is "
                f"{_LONGEST_RUN}. Lower the processor's max_soft_tokens."
            )
        return images

    def _mrope(self, tokens: list[int], grids: list[Tensor]) -> MRope:
        ids = torch.tensor([tokens])
        model = self._tower.model
        positions, _ = model.get_rope_index(
            ids, (ids == self._placeholder).int(), image_grid_thw=torch.cat(grids).cpu()
        )
        # The frequencies take turns among the axes, until height and width have had their share.
        config = self.config.text_config
        rope = config.rope_parameters
        axes = torch.zeros(int(config.head_dim * rope.get("partial_rotary_factor", 1)) // 2).long()
        for axis, count in enumerate(rope.get("mrope_section", [11, 11, 10])):
            axes[axis : 3 * count : 3] = axis
        return MRope(positions[:, 0], axes)

    def _on_device(self, pixels: Pixels) -> Pixels:
        target = self._target
        return {
            key: value.to(target.device, target.dtype if value.is_floating_point() else None)
            for key, value in pixels.items()
        }

    @torch.inference_mode()
    def _embed(self, image: Image) -> Tensor:
        """Runs the vision tower, and returns a vector for each of the image's placeholders."""
        tower = self._tower
        pixels = self._on_device(image.pixels())
        with model_lock(tower):
            features = tower.model.get_image_features(**pixels, return_dict=True).pooler_output
        embeddings = torch.cat([part.reshape(-1, part.shape[-1]) for part in features])
        if len(embeddings) != len(image.places):
            raise DraftheadError(
                f"the prompt has {len(image.places)} image tokens, but its pixels give "
                f"{len(embeddings)}. Give a processor's output for one prompt, uncut."
            )
        return embeddings

    def whole_model(self, stock: Target) -> Any:
        """Returns transformers' own model with its tower, for a target from `Target.as_hf`."""
        tower = self._tower
        return stock.model if tower.lm_head else loading.with_decoder(tower, stock)

    def model_inputs(self, tokens: Sequence[int], images: Images) -> Pixels:
        """Returns what that model takes beside the ids of a text."""
        parts = [image.pixels() for image in images.items]
        axis = self._family.image_axis
        inputs = {key: torch.cat([part[key] for part in parts], axis) for key in parts[0]}
        if self._family.token_types:
            types = torch.zeros(1, len(tokens), dtype=torch.long)
            types[0, [place for image in images.items for place in image.places]] = 1
            inputs[self._family.token_types] = types
        return self._on_device(inputs)


_VISIONS: weakref.WeakKeyDictionary[Target, Vision] = weakref.WeakKeyDictionary()
_MAKING = threading.Lock()


def vision_of(target: Target) -> Vision:
    """Returns the target's `Vision`, or refuses a target that reads no images."""
    with _MAKING:
        if target not in _VISIONS:
            _VISIONS[target] = Vision(target)
        return _VISIONS[target]
