"""A target as it is stored, for exports that have to match or copy it."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from drafthead.targets.loading.checkpoint import load_config
from drafthead.targets.target import Target
from drafthead.utils.device import DTYPES
from drafthead.utils.hub import Location


def stored_dtype(name: str, trust_remote_code: bool = False) -> torch.dtype:
    """Returns the dtype that serving engines compute in by default."""
    try:
        config = load_config(Location.parse(name), trust_remote_code)
    except Exception:  # an adapter has no config, and any real fault is for `load_target` to report
        return torch.float32
    stated = config.dtype or config.get_text_config(decoder=True).dtype
    return DTYPES.get(str(stated).removeprefix("torch."), torch.float32)


def checkpoint_folder(target: Target) -> Path:
    location = Location.parse(target.name)
    if location.local:
        return Path(location.repository)
    inside = f"{location.subfolder}/*".lstrip("/")
    skipped = ["*.bin", "*.pt", "*.pth", "*.gguf", f"{inside}/*"]
    snapshot = snapshot_download(
        location.repository,
        revision=target.revision,
        allow_patterns=[inside],
        ignore_patterns=skipped,
    )
    return Path(snapshot, location.subfolder)


def is_adapter(target: Target) -> bool:
    """Returns whether the target's name is that of a PEFT adapter, merged into another model."""
    if target.model.name_or_path in ("", target.name):
        return False
    return Location.parse(target.name).file("adapter_config.json") is not None
