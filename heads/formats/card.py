"""The model card of an export."""

from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from drafthead._console import printable
from drafthead.heads.base import Head

_TITLES = {"eagle3": "EAGLE-3", "eagle": "EAGLE", "medusa": "Medusa", "mtp": "MTP", "dflash": "DFlash"}


def public_name(name: str) -> str:
    """A hub id as it is, and a folder without the place where it lies."""
    return Path(name).name if Path(name).is_absolute() or Path(name).exists() else name


def _literal(value: Any) -> str:
    """As an indented code block, which nothing in it can close."""
    text = value if isinstance(value, str) else yaml.safe_dump(value, sort_keys=False, default_flow_style=False)
    return indent(printable(text.rstrip()), "    ", lambda line: True)


def _training(provenance: dict[str, Any], adapted: bool) -> list[str]:
    if not isinstance(recipe := provenance.get("recipe"), dict):
        return ["The head came without a record of its recipe, data or τ. `drafthead bench --head` measures τ."]
    measured = {"on held-out answers": provenance.get("held_out_tau")}
    if isinstance(reference := provenance.get("reference"), dict):
        measured["on drafthead's built-in prompts"] = reference.get("tau")
    data = {"prompts": recipe.get("data.source") or "written by the target"}
    data |= {key: provenance.get(key) for key in ("examples", "tokens")}
    run = {key: provenance.get(key) for key in ("step", "minutes", "device", "date", "versions")}
    names = {key: public_name(str(recipe[key])) for key in ("target", "head.init") if recipe.get(key)}
    return [
        "## Measured τ",
        "Tokens for each pass of the target, with greedy decoding and drafthead's trees of 8 nodes. An engine that "
        "drafts a single chain gets fewer."
        + " They were measured before the head was adapted to the engine."
        * adapted,
        _literal({label: round(tau, 2) for label, tau in measured.items() if isinstance(tau, int | float)}),
        "## Data",
        _literal(data),
        "## Recipe",
        _literal(recipe | names),
        "## Run",
        _literal(run),
    ]


def model_card(head: Head, provenance: dict[str, Any], commands: dict[str, str], adapted: bool) -> str:
    config, target = head.config, public_name(head.config.target.name)
    header: dict[str, Any] = {"base_model": target} if "/" in target else {}
    header["tags"] = ["speculative-decoding", "drafthead", config.kind, *commands]
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_TITLES[config.kind]} draft head",
        "It makes its target generate faster, and does not change what the target says. Exported with drafthead.",
        _literal({"target": target, "taps": str(list(config.taps)), "draft vocabulary": config.draft_vocab_size}),
        "## Use",
        *(part for engine, command in commands.items() for part in (f"With {engine}:", _literal(command))),
        *_training(provenance, adapted),
    ]
    return "\n\n".join(sections) + "\n"
