"""Writes the model card of an export."""

import re
from textwrap import indent
from typing import Any

import yaml

from drafthead.heads.base import Head
from drafthead.heads.formats.engines.launch import draft_tokens
from drafthead.heads.formats.origin import is_local, public_name, without_paths
from drafthead.targets.target import Target
from drafthead.utils.console import printable
from drafthead.utils.errors import DraftheadError
from drafthead.utils.hub import Location

_TITLES = {
    "eagle3": "EAGLE-3",
    "eagle": "EAGLE",
    "medusa": "Medusa",
    "mtp": "MTP",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "dflash2": "DFlash 2",
}
LLAMA_CPP_CAUTION = (
    "In llama.cpp on a CPU, a head can cost a small model more time than it saves. "
    "Time it with and without the head."
)
TRAFFIC_CAUTION = (
    "This head learned from the requests of a server's users, and may have memorised some. "
    "Share it only with those who may see that traffic."
)


def has_seen_traffic(provenance: dict[str, Any]) -> bool:
    earlier = provenance.get("lineage")
    stages = [*earlier, provenance] if isinstance(earlier, list) else [provenance]
    return any(isinstance(stage, dict) and "served" in stage for stage in stages)


def license_id(text: str) -> str:
    """Returns a licence's identifier as the hub spells it."""
    spelled = "-".join(text.lower().split())
    if not re.fullmatch(r"[a-z0-9][a-z0-9._+-]{0,63}", spelled):
        raise DraftheadError(
            f"--license takes an identifier such as apache-2.0, mit or llama3.1, not {text!r}."
        )
    return spelled


def _literal(value: Any) -> str:
    """Returns the value as an indented code block, which nothing in it can close."""
    if not isinstance(value, str):
        value = yaml.safe_dump(value, sort_keys=False, default_flow_style=False, allow_unicode=True)
    return indent(printable(value.rstrip()), "    ", lambda line: True)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _acceptance(provenance: dict[str, Any], length: int, caveats: list[str]) -> list[str]:
    count = provenance.get("held_out_prompts")
    held_out = f"{count} held-out prompts" if _is_number(count) else "held-out prompts"
    figures = {}
    chains = provenance.get("chain_tau")
    if isinstance(chains, dict) and _is_number(chains.get(str(length))):
        chain = f"a chain of {length}, as the commands above draft it"
        figures[f"{chain}, on {held_out}"] = f"{chains[str(length)]:.2f}"
    if _is_number(provenance.get("held_out_tau")):
        figures[f"drafthead's tree of 8 nodes, on {held_out}"] = f"{provenance['held_out_tau']:.2f}"
    reference = provenance.get("reference")
    if isinstance(reference, dict) and _is_number(reference.get("tau")):
        figures["the same tree, on drafthead's built-in prompts"] = f"{reference['tau']:.2f}"
    served = provenance.get("served")
    if isinstance(served, dict) and _is_number(served.get("held_out_tau")):
        tree = "tree of 8 nodes" + (" with prompt lookup" if served.get("lookup") else "")
        figures[f"drafthead's {tree}, on held-out requests"] = f"{served['held_out_tau']:.2f}"
    if not figures:
        return ["The head came without a record of its τ. `drafthead bench --head` measures it."]
    method = (
        "τ is the number of tokens for each forward pass of the target, with greedy decoding. "
        "Held-out prompts are of the training data's kind, and other prompts usually get less."
    )
    lines = [f"{label}: {figure}" for label, figure in figures.items()]
    return [" ".join([method, *caveats]), _literal("\n".join(lines))]


def _stage(provenance: dict[str, Any]) -> dict[str, Any]:
    """Returns what one run, or one published head, put into the head."""
    keys = (
        "name",
        "source",
        "target",
        "license",
        "examples",
        "tokens",
        "step",
        "minutes",
        "held_out_tau",
        "device",
        "date",
    )
    stage = {key: provenance[key] for key in keys if provenance.get(key) is not None}
    if "served" in provenance:
        stage["prompts"] = "a server's traffic"
    recipe = provenance.get("recipe")
    if isinstance(recipe, dict):
        mix = recipe.get("data.mix")
        stage["prompts"] = recipe.get("data.source") or mix or "written by the target"
        if recipe.get("head.init"):
            stage["started from"] = recipe["head.init"]
    return stage


def _training(provenance: dict[str, Any]) -> list[str]:
    earlier = provenance.get("lineage")
    earlier = (
        [_stage(one) for one in earlier if isinstance(one, dict)]
        if isinstance(earlier, list)
        else []
    )
    latest = _stage(provenance)
    latest.pop("license", None)
    if not earlier and not latest:
        return ["The head came without a record of its recipe or data."]
    sections = ["Every stage that made these weights, oldest first.", _literal([*earlier, latest])]
    if "started from" in latest and not earlier:
        sections[0] = (
            "The last stage. It started from another head, whose training is not on record."
        )
    if isinstance(provenance.get("recipe"), dict):
        recipe = provenance["recipe"] | {"versions": provenance.get("versions")}
        sections += ["The recipe of the last stage:", _literal(recipe)]
    return sections


def _licence(provenance: dict[str, Any]) -> list[str]:
    terms = (
        "The head was trained on its target's outputs and may hold rows of the target's weights, "
        "so the terms of the target and of the training data may apply as well."
    )
    if provenance.get("license"):
        return [_literal(str(provenance["license"])), terms]
    return [f"None is stated. {terms}"]


def _front_matter(
    head: Head, target: Target, provenance: dict[str, Any], engines: list[str]
) -> str:
    header: dict[str, Any] = {}
    if provenance.get("license"):
        header["license"] = provenance["license"]
    if not is_local(target.name) and "/" in target.name:
        header["base_model"] = Location.parse(target.name).repository
    header["tags"] = ["speculative-decoding", "drafthead", head.config.kind, *engines]
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---"


def model_card(
    head: Head,
    target: Target,
    provenance: dict[str, Any],
    commands: dict[str, str],
    caveats: list[str],
    hosted: bool,
) -> str:
    """Returns the text of README.md.

    `caveats` are sentences on the recorded τ. `hosted` says that the commands name a repository.
    """
    config = head.config
    provenance = without_paths(provenance)
    facts = {
        "target": public_name(target.name),
        **({"its commit": target.revision} if target.revision else {}),
        "taps": str(list(config.taps)),
        "draft vocabulary": config.draft_vocab_size,
    }
    sections = [
        _front_matter(head, target, provenance, list(commands)),
        f"# {_TITLES[config.kind]} draft head",
        "A head for speculative decoding, exported with drafthead. It does not change what its target generates.",
        _literal(facts),
        "## Use",
    ]
    if not hosted:
        sections.append("Run the commands in the folder that holds this file.")
    for engine, command in commands.items():
        sections += [f"With {engine}:", _literal(command)]
    if "llama.cpp" in commands:
        sections.append(LLAMA_CPP_CAUTION)
    sections += ["## Acceptance length", *_acceptance(provenance, draft_tokens(head), caveats)]
    sections += ["## Training", *_training(provenance)]
    if has_seen_traffic(provenance):
        sections.append(TRAFFIC_CAUTION)
    sections += ["## Licence", *_licence(provenance)]
    return "\n\n".join(sections) + "\n"
