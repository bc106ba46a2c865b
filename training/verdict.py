"""What a finished run says of its head, and the command that trains it further."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from drafthead.evaluation.replay import NODES
from drafthead.heads.names import as_head_name
from drafthead.training.checkpoint import RunState
from drafthead.training.recipe import Recipe
from drafthead.utils.schema import parse_yaml

_CLIMB = 1.01  # a smaller rise between validations is taken for noise
_FEW_PROMPTS = 20
# Under these, a head is far from its best: see "Training" in docs/benchmarks.md.
_FEW_STEPS = 200
_FEW_TOKENS = 200_000
_BUDGETS = ("train.max_steps", "train.minutes", "train.epochs")


def verdict(
    folder: Path,
    provenance: Mapping[str, Any],
    state: RunState,
    recipe: Recipe,
    lookup_taus: tuple[float, float],
) -> list[str]:
    """Returns the lines that end a run.

    `provenance` is that of the head in `folder`, which is the run's best and may not be its last.
    """
    best = provenance["held_out_tau"]
    when = f"step {provenance['step']:,}"
    if provenance["recipe"]["train.learning_rate"] != recipe.train.learning_rate:
        when += " of an earlier attempt"
    lines = [f"saved {folder}: held-out τ {best:.2f} with {NODES} nodes, at {when}"]
    lookup_alone, with_head = lookup_taus
    lines.append(
        f"  with prompt lookup: τ {with_head:.2f}, against {lookup_alone:.2f} for lookup alone, "
        f"so the head adds {with_head / lookup_alone - 1:.0%}"
    )
    if chains := provenance.get("chain_tau"):
        lengths = [length for length in ("1", "3", "5") if length in chains]
        taus = ", ".join(f"{chains[length]:.2f}" for length in lengths)
        lines.append(
            f"  as a chain of {', '.join(lengths)} draft tokens, as serving engines run it: τ {taus}"
        )
    lines.append(
        f"  trained for {state.step:,} steps on {provenance['tokens']:,} tokens in {provenance['examples']:,} "
        f"examples, each seen about {state.tokens / provenance['tokens']:.1f} times"
    )
    if (prompts := provenance.get("held_out_prompts")) is not None:
        caution = ", so τ is a rough figure" if prompts < _FEW_PROMPTS else ""
        lines.append(f"  prompts held out: {prompts:,}{caution}")
    lines.append(f"  {_trend(state.taus, _is_short(provenance, state, recipe))}")
    if before := state.tau_before:
        general = provenance["reference"]["tau"]
        lines.append(
            f"  τ on the held-out prompts: {before['held_out']:.2f} before, {best:.2f} after"
        )
        lines.append(
            f"  τ on the built-in general prompts: {before['reference']:.2f} before, {general:.2f} after"
        )
    return lines + [f"warning: {text}" for text in _warnings(provenance, state, recipe)]


def _is_short(provenance: Mapping[str, Any], state: RunState, recipe: Recipe) -> bool:
    return not recipe.head.init and (state.step < _FEW_STEPS or provenance["tokens"] < _FEW_TOKENS)


def _trend(taus: Sequence[float], is_short: bool) -> str:
    if len(taus) < 2:
        return "training had one validation, which does not show whether τ was still climbing"
    figures = ", ".join(f"{tau:.2f}" for tau in taus[-5:])
    if taus[-1] > max(taus[:-1]) * _CLIMB:
        return f"τ was still climbing ({figures}), so more training should help"
    caveat = ", but a longer run should get further" if is_short else ""
    return f"τ had stopped climbing ({figures}){caveat}"


def _warnings(provenance: Mapping[str, Any], state: RunState, recipe: Recipe) -> list[str]:
    best = provenance["held_out_tau"]
    warnings = []
    if state.skipped:
        warnings.append(f"{state.skipped:,} steps were not finite, and were skipped.")
    if not provenance["step"]:
        warnings.append(
            "no step improved on the head as it was carried over, so that is the one saved. "
            "Try more data, or a lower train.learning_rate."
        )
    elif best < state.tau_before.get("held_out", 0):
        warnings.append(
            f"{recipe.head.init} drafts better than this head. Try a lower train.learning_rate."
        )
    elif best <= _CLIMB:
        warnings.append("hardly any draft is accepted, so this head will not make decoding faster.")
    if _is_short(provenance, state, recipe):
        warnings.append(
            f"this was a short run. A new head needs {_FEW_STEPS} steps and {_FEW_TOKENS:,} tokens or more."
        )
    return warnings


def next_command(
    folder: Path, given: Recipe, steps: int, flags: Sequence[str], launcher: str
) -> str:
    """Returns a command that continues the head for twice as long.

    The seed stays, so the same prompts stay held out.
    """
    defaults = Recipe().flat()
    keys = {key: value for key, value in given.flat().items() if value != defaults.get(key)}
    # The head's shape comes with it, and a store has no more examples than it had.
    dropped = ("target", "out", "head.", "data.store", "wandb.name")
    keys = {key: value for key, value in keys.items() if not key.startswith(dropped)}
    if not keys.keys() & _BUDGETS:
        keys["train.max_steps"] = steps
    for key in keys.keys() & {*_BUDGETS, "data.tokens"}:
        keys[key] *= 2
    for key, value in keys.pop("data.server", {}).items():
        if value != defaults["data.server"][key]:
            keys[f"data.server.{key}"] = value
    if "engine" in keys:
        keys["engine"] = ",".join(keys["engine"])
    words = ["--target", str(given.target)]
    if source := keys.pop("data.source", None):
        words += ["--data", source]
    named = folder if folder.name not in ("", "..") else folder.resolve()
    words += ["--out", f"{named}-more", *flags]
    for key, value in ({"head.init": as_head_name(folder)} | keys).items():
        words.append(f"{key}={_as_yaml(value)}")
    return f"{launcher} {shlex.join(words)}"


def _as_yaml(value: object) -> str:
    """Spells a value as YAML, without quotes if it reads back as itself."""
    if (
        isinstance(value, str)
        and re.fullmatch(r"[A-Za-z./][\w.,/-]*", value)
        and parse_yaml(value, "a key") == value
    ):
        return value
    return json.dumps(value, ensure_ascii=False)
