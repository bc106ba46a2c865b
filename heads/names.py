"""The names that stand for a head. They are checked without torch, so a typo is refused at once."""

import os
from pathlib import Path

from drafthead.utils.errors import DraftheadError, suggestion
from drafthead.utils.hub import Location

SHIPPED = "smollm2-135m"  # the default
SHIPPED_HEADS = (SHIPPED, "smollm2-1.7b")
LOOKUP = "lookup"  # in place of a head: prompt lookup alone
NATIVE = "target-mtp"  # the MTP weights in the target's own checkpoint
AUTO = "auto"  # a shipped head for the target, or else its MTP weights, or else prompt lookup
NONE = "none"  # no drafts, for a command line
# These win over a folder of the same name, which is asked for as ./NAME.
BUILT_IN_NAMES = (*SHIPPED_HEADS, LOOKUP, NATIVE, AUTO, NONE)


def as_head_name(path: str | os.PathLike[str]) -> str:
    """Returns the name that stands for a head. A path object always means a folder or a file."""
    name = os.fspath(path)
    return f"./{name}" if name in BUILT_IN_NAMES and not isinstance(path, str) else name


def check_head_name(name: str) -> None:
    """Refuses a name that is neither built in, nor a folder or a GGUF file, nor a hub id.

    It does not ask the hub, so a hub id may still turn out to be missing.
    """
    if name in BUILT_IN_NAMES:
        return
    location = Location.parse(name)
    path = Path(name).expanduser()
    if path.is_dir() or (path.is_file() and path.suffix == ".gguf"):
        return
    if path.is_file():
        raise DraftheadError(f"{name} is a file. Give the head's folder, or a .gguf file.")
    neighbours = [str(config.parent) for config in path.parent.glob("*/config.json")]
    is_hub_id = not location.local and "/" in location.repository
    # Among other heads, it is more likely a mistyped folder, which is not sent to the hub.
    if is_hub_id and (location.revision or not neighbours):
        return
    raise DraftheadError(
        f"there is no head {name}. {suggestion(name, [*BUILT_IN_NAMES, *neighbours[:20]])} "
        "A head may also be a folder from `drafthead train`, or a hub id."
        + f" For the one on the hub, write {name}@main."
        * is_hub_id
    )
