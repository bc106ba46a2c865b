"""The kinds of head, by the name that recipes and checkpoints use."""

from drafthead._errors import DraftheadError, suggestion
from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig
from drafthead.heads.eagle3 import Eagle3

KINDS: dict[str, type[Head]] = {"eagle3": Eagle3}


def head_class(kind: str) -> type[Head]:
    if kind not in KINDS:
        raise DraftheadError(f"unknown kind of head {kind!r}. {suggestion(kind, KINDS)}")
    return KINDS[kind]


def check_taps(taps: tuple[int, ...], num_layers: int) -> None:
    if not taps or list(taps) != sorted(set(taps)) or taps[0] < 0 or taps[-1] > num_layers:
        raise DraftheadError(f"taps must be distinct, ascending and within 0..{num_layers}, not {list(taps)}.")


def new_head(config: HeadConfig) -> Head:
    check_taps(config.taps, config.target.num_layers)
    return head_class(config.kind)(config)
