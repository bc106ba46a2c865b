"""Reads and writes DFlash 2 as its authors and the engines store it."""

from dataclasses import asdict, dataclass, replace

from drafthead.heads.base import Head
from drafthead.heads.formats.layouts import dflash
from drafthead.heads.formats.layouts.published import Published, flat_config, pick, require
from drafthead.targets.target import Target
from drafthead.utils.schema import bounded


@dataclass(frozen=True)
class _Keys:
    """DFlash 2's own config keys, which are also the names of our options."""

    conv_kernel_size: int = bounded(2)
    conv_group_size: int = bounded(16)
    selector_rank: int = bounded(256)
    selector_top_k: int = bounded(16)


OWN_KEYS = tuple(asdict(_Keys()))


def read(published: Published, target: Target) -> Head:
    values = flat_config(published.config)
    require(values, sample_from_anchor=False)

    def their_name(name: str) -> str:
        # The authors' class holds each codebook in an embedding module, and saves it as that.
        as_module = f"{name}.weight"
        return as_module if as_module in published.tensors else name

    return dflash.read_body(published, target, "dflash2", asdict(pick(_Keys, values)), their_name)


def write(head: Head, target: Target, engine: str) -> Published:
    published = dflash.write(head, target, engine)
    inner = published.config["dflash_config"] | {
        key: getattr(head.options, key) for key in OWN_KEYS
    }
    inner["selector_top_k"] = min(inner["selector_top_k"], len(head.vocab))
    return replace(
        published,
        config=published.config | {"architectures": ["DFlash2DraftModel"], "dflash_config": inner},
    )
