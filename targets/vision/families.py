"""The families whose images can be read, and what each does with an image's tokens."""

from typing import Literal, NamedTuple

# The layers in which an image's tokens also see the later ones of that image.
BothWays = Literal["none", "window", "all"]


class Family(NamedTuple):
    token_types: str | None = None  # the input of its forward that marks the images' tokens
    image_axis: int = 0  # along which a processor lists the images of one prompt
    has_mrope: bool = False  # whether a token has positions in time, height and width
    both_ways: BothWays = "none"  # "window" holds only if the config asks for it


_SMOLVLM = Family(image_axis=1)
_QWEN = Family("mm_token_type_ids", has_mrope=True)
# By transformers' model type. One that is not listed may add features inside its layers, or mask
# in a way of its own, so it is refused.
FAMILIES = {
    "gemma3": Family("token_type_ids", both_ways="all"),
    "gemma4": Family("mm_token_type_ids", both_ways="window"),
    "idefics3": _SMOLVLM,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "smolvlm": _SMOLVLM,
}
