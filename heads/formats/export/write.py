"""Exports a head: checks it, writes it, reads it back, and only then puts the files in place."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.checkpoint import StoredHead, load_head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.formats.engines.launch import command, draft_tokens
from drafthead.heads.formats.engines.served import served_head
from drafthead.heads.formats.engines.support import adapted, check_engine, runs, without_window
from drafthead.heads.formats.export.card import model_card
from drafthead.heads.formats.export.compare import check_same
from drafthead.heads.formats.export.whole_model import write_whole_model
from drafthead.heads.formats.foreign import LAYOUTS
from drafthead.heads.formats.layouts import eagle, speculators
from drafthead.heads.formats.layouts.llama_cpp import write_gguf
from drafthead.heads.formats.layouts.mtp_families import MIMO, family_of
from drafthead.heads.formats.layouts.published import Published
from drafthead.heads.formats.origin import ORIGIN, Origin
from drafthead.heads.kinds import build_head
from drafthead.heads.source import CONFIG, GGUF, MEDUSA_WEIGHTS, TOKEN_MAP, WEIGHTS
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import PARTIAL, write_json, write_tensors
from drafthead.utils.hub import Location

CARD = "README.md"
# For each kind, the engines that read one and the same folder.
_SHARED = {
    "eagle3": ["vllm", "sglang", "eagle"],
    "eagle": ["vllm", "eagle"],
    "mtp": ["vllm", "sglang", "transformers"],
    "dflash": ["vllm", "sglang"],
    "dspark": ["vllm", "sglang"],
    "dflash2": ["vllm", "sglang"],
}


def earlier_files(out: Path) -> tuple[str, ...]:
    """Returns the files of an earlier export in `out`, and refuses any other non-empty folder."""
    if (out / ORIGIN).is_file():
        return tuple(name for name in Origin.read(out / ORIGIN).files if Path(name).name == name)
    if out.exists() and (
        not out.is_dir() or any(not file.name.endswith(PARTIAL) for file in out.iterdir())
    ):
        raise DraftheadError(
            f"{out} is neither an empty folder nor an earlier export. Choose another --out."
        )
    return ()


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files replace an earlier export's if the block succeeds."""
    earlier = earlier_files(out)
    existed = out.exists()
    out.mkdir(parents=True, exist_ok=True)
    scratch = Path(mkdtemp(PARTIAL, ".", out))
    try:
        yield scratch
        names = [file.name for file in scratch.iterdir()]
        if taken := [
            name for name in names if name not in (*earlier, ORIGIN) and (out / name).exists()
        ]:
            raise DraftheadError(
                f"{out / taken[0]} is not from the earlier export. Move it, or choose another --out."
            )
        # The config goes first and comes last, so that no engine finds a mix of two exports.
        for name in sorted(earlier, key=lambda name: name != CONFIG):
            (out / name).unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: (name == CONFIG, name != ORIGIN)):
            (scratch / name).replace(out / name)
    finally:
        shutil.rmtree(scratch)
        if not existed and not any(out.iterdir()):
            out.rmdir()


def _cast(x: Tensor, dtype: torch.dtype | None, target: Target) -> Tensor:
    """Casts to `dtype`, or else to the narrowest type that holds the tensor exactly."""
    if not x.is_floating_point():
        return x
    halves = sorted([torch.float16, torch.bfloat16], key=lambda half: half != target.dtype)
    exact = (half for half in halves if torch.equal(x.to(half).to(x.dtype), x))
    # safetensors refuses tensors that share memory.
    return x.to(dtype or next(exact, x.dtype), copy=True)


def _write(
    head: Head, target: Target, engine: str, folder: Path, dtype: torch.dtype | None
) -> None:
    kind = head.config.kind
    published: Published = LAYOUTS[kind].write(head, target, engine)
    if engine == "llama.cpp":
        return write_gguf(published, kind, target, folder / GGUF, dtype)
    if engine == "speculators":
        published = speculators.nest(published, kind, target, draft_tokens(head))
    tensors = {name: _cast(x, dtype, target).cpu() for name, x in published.tensors.items()}
    if kind == "mtp" and (family := family_of(target)) is not MIMO:
        prefix = family.prefix.format(target.num_layers)
        return write_whole_model(replace(published, tensors=tensors), prefix, target, folder)
    if kind == "eagle" and eagle.TOKEN_MAP in tensors:
        torch.save(tensors.pop(eagle.TOKEN_MAP).tolist(), folder / TOKEN_MAP)
    if engine == "medusa":
        torch.save(tensors, folder / MEDUSA_WEIGHTS)
    else:
        write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})
    write_json(folder / CONFIG, published.config)


def _changed(head: Head, config: HeadConfig, target: Target) -> Head:
    if config == head.config:
        return head
    changed = build_head(config)
    state = head.state_dict()
    if len(changed.vocab) != len(head.vocab):
        state["vocab"] = changed.vocab
        for name in head.draft_vocab_tables():  # the new tokens get rows of zeros
            state[name] = (
                state[name]
                .new_zeros(len(changed.vocab), state[name].shape[1])
                .index_copy(0, head.vocab, state[name])
            )
    changed.load_state_dict(state)
    return changed.bind(target)


def _engines_served(head: Head, engine: str, target: Target) -> list[str]:
    shared = _SHARED.get(head.config.kind, [])
    if engine not in shared:
        return [engine]
    others = [other for other in shared if other != engine and runs(head.config, other, target)]
    return [engine, *others]


def _read_back(head: Head, target: Target, folder: Path, dtype: torch.dtype | None) -> None:
    try:
        check_same(
            head, load_head(folder).bind(target), target, rounded=dtype not in (None, torch.float32)
        )
    except DraftheadError as error:
        raise DraftheadError(
            f"the export did not read back as its source, so nothing was kept: {error}"
        ) from error


def export(
    stored: StoredHead,
    target: Target,
    engine: str,
    out: Path,
    dtype: torch.dtype | None = None,
    adapt: bool = False,
    repository: str | None = None,
    any_family: bool = False,
) -> dict[str, str]:
    """Writes the head to `out`, and returns the launch commands of each engine that it serves.

    The card's commands name `repository`, if it is given.
    """
    source = served_head(stored.bind(target), target)
    config = (adapted if adapt else without_window)(source.config, engine, target)
    head = _changed(source, config, target)
    check_engine(head.config, engine, target, any_family)
    record = TargetRecord.of(target)
    caveats = []
    if (window := source.layer_window(0)) and not head.layer_window(0):
        dropped = (
            f"{engine} has no sliding window, so the head's own of {window} tokens is dropped."
        )
        warnings.warn(f"{dropped} It drafts less well on longer texts.", stacklevel=2)
        caveats.append(dropped)
    if head is not source:
        caveats.append("The figures are from before the head was adapted to the engine.")
    if head.config.target.signature and not head.config.target.same_weights(record):
        caveats.append(
            "The figures are for the model that the head was trained for, which has other weights."
        )
    engines = _engines_served(head, engine, target)
    published = Location(repository) if repository else Location(".", local=True)

    with _staging(out) as folder:
        _write(head, target, engine, folder, dtype)
        (folder / ORIGIN).unlink(missing_ok=True)  # the target's, if that is an export too
        _read_back(head, target, folder, dtype)
        commands = {name: command(name, head, target, published, public=True) for name in engines}
        card = model_card(
            head, target, stored.provenance, commands, caveats, hosted=bool(repository)
        )
        (folder / CARD).write_text(card, encoding="utf-8")
        Origin.write(folder, record, stored.provenance)
    here = Location(str(out), local=True)
    return {name: command(name, head, target, here) for name in engines}
