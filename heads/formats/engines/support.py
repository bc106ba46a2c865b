"""Says which heads each engine can run. Engines load many others in silence, and draft badly."""

import warnings
from dataclasses import replace

from drafthead.heads.config import HeadConfig
from drafthead.heads.formats.engines.families import tap_objection
from drafthead.heads.formats.engines.served import served_config
from drafthead.heads.formats.engines.traits import Trait, options_of, traits
from drafthead.heads.formats.layouts.mtp_families import family_objection, zeroes_first_embedding
from drafthead.heads.options import LONG_WINDOW, WindowOptions
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, suggestion

_SERVED = "head_dim rope_linear rope_llama3 rope_yarn"
_EAGLE3 = f"{_SERVED} draft_vocab own_output taps joined_norm"
_EAGLE31 = f"{_EAGLE3} tap_count tap_norms norm_output layers"
_WINDOWS = "window mixed_windows"
_BLOCK = f"{_SERVED} {_WINDOWS} attention_bias causal_full mixed_causal"
_GGUF_BLOCK = (
    f"{_SERVED} {_WINDOWS} rope_longrope causal_full scaled_embedding own_output own_embedding"
)
_SELECTOR = "logit_scale logit_softcap"

# For each engine and kind, the traits that it honours. The others are refused.
_HONOURED = {
    "vllm": {
        "eagle3": f"{_EAGLE31} {_WINDOWS} first_tap one_tap normed_residual own_embedding own_width attention_bias"
        " last_output",
        "eagle": f"{_SERVED} own_embedding",
        "medusa": "draft_vocab own_output layers many_heads",
        "mtp": "",
        "dflash": f"{_BLOCK} last_output draft_vocab own_output own_embedding",
        "dspark": f"{_BLOCK} last_output draft_vocab own_output own_embedding",
        "dflash2": f"{_BLOCK} {_SELECTOR} last_output many_candidates scaled_embedding",
    },
    "sglang": {
        "eagle3": f"{_EAGLE31} own_width window",
        "eagle": f"{_SERVED} draft_vocab fc_bias",
        "mtp": "",
        "dflash": _BLOCK,
        "dspark": _BLOCK,
        "dflash2": f"{_BLOCK} {_SELECTOR} many_candidates",
    },
    "llama.cpp": {
        "eagle3": f"{_EAGLE3} rope_longrope normed_residual own_embedding own_width",
        "dflash": f"{_GGUF_BLOCK} draft_vocab",
        "dspark": f"{_GGUF_BLOCK} draft_vocab",
        "dflash2": f"{_GGUF_BLOCK} {_SELECTOR}",
    },
    "speculators": {
        "eagle3": f"{_EAGLE31} {_WINDOWS} first_tap one_tap normed_residual own_embedding qk_norm",
        "dflash": f"{_SERVED} {_WINDOWS} draft_vocab",
        "dspark": f"{_SERVED} {_WINDOWS} draft_vocab",
        "dflash2": f"{_SERVED} {_WINDOWS} many_candidates",
    },
    "eagle": {
        "eagle3": "head_dim draft_vocab own_output own_embedding own_width",
        "eagle": "fc_bias qkv_bias own_embedding",
    },
    "medusa": {"medusa": "own_output"},
    "transformers": {"mtp": ""},
}
ENGINES = tuple(_HONOURED)


def _obstacle(
    config: HeadConfig, engine: str, target: Target, any_family: bool = False
) -> str | None:
    """Returns why the engine cannot run the head, if no option of the head can mend that."""
    if (config.kind, engine) == ("mtp", "llama.cpp"):
        return (
            "its MTP graphs attend to one slot more than the head was trained with. For Qwen3.5, Qwen3-Next and "
            "GLM-4 MoE, its own `convert_hf_to_gguf.py --mtp` takes an export for sglang all the same"
        )
    if config.kind not in _HONOURED[engine]:
        return f"it takes only {', '.join(_HONOURED[engine])}"
    if config.kind == "mtp":
        return family_objection(config, engine, target)
    return None if any_family else tap_objection(engine, config.kind, target)


def _ignored(config: HeadConfig, engine: str, target: Target) -> list[Trait]:
    honoured = _HONOURED[engine][config.kind].split()
    honoured.append("zeroed_first" if zeroes_first_embedding(engine, target) else "kept_first")
    return [trait for trait in traits(config, target) if trait.name not in honoured]


def runs(config: HeadConfig, engine: str, target: Target) -> bool:
    return not _obstacle(config, engine, target) and not _ignored(config, engine, target)


def without_window(
    config: HeadConfig, engine: str, target: Target, shortest: int = LONG_WINDOW
) -> HeadConfig:
    """Returns the config without a long sliding window, if the engine would ignore that."""
    if (config.options.get("sliding_window") or 0) < shortest:
        return config
    if _obstacle(config, engine, target, True) or not any(
        trait.name == "window" for trait in _ignored(config, engine, target)
    ):
        return config
    return replace(config, options=config.options | vars(WindowOptions()))


def adapted(config: HeadConfig, engine: str, target: Target) -> HeadConfig:
    """Returns the config with the same weights that is nearest to what the engine runs.

    It drafts from all tokens, has no window, or treats position 0 as the engine does.
    """
    config = without_window(config, engine, target, shortest=1)
    ignored = (
        []
        if _obstacle(config, engine, target, True)
        else [trait.name for trait in _ignored(config, engine, target)]
    )
    if "draft_vocab" in ignored and not config.own_outputs:
        config = replace(config, draft_vocab_size=target.vocab_size)
    if "zeroed_first" in ignored or "kept_first" in ignored:
        flipped = not options_of(config).zero_first_embedding
        config = replace(config, options=config.options | {"zero_first_embedding": flipped})
    return config


def _describe(trait: Trait) -> str:
    if not trait.key:
        return f"  {trait.description}"
    return f"  {trait.description}; train with head.{trait.key}"


def check_engine(config: HeadConfig, engine: str, target: Target, any_family: bool = False) -> None:
    """Raises unless the engine would start, and draft from such a head exactly what we do.

    With `any_family`, the engine is taken to be a release that can tap the target.
    """
    if engine not in ENGINES:
        raise DraftheadError(f"unknown engine {engine!r}. {suggestion(engine, ENGINES)}")
    config = served_config(config)
    if obstacle := _obstacle(config, engine, target, any_family):
        lines = [f"{engine} cannot run this {config.kind} head: {obstacle}."]
        if not _obstacle(config, engine, target, any_family=True):
            lines.append(
                "For a release of it that can, export with --any-family, and set no `engine` in a recipe."
            )
    elif ignored := _ignored(config, engine, target):
        lines = [f"{engine} would ignore or misread what this {config.kind} head has:"]
        lines += [_describe(trait) for trait in ignored]
        if runs(adapted(config, engine, target), engine, target):
            lines.append(
                "`drafthead export --adapt` gives a trained head the engine's way, which changes some drafts."
            )
    else:
        if (config.kind, engine) == ("medusa", "vllm"):
            warnings.warn(
                "vLLM dropped Medusa in 0.33, so this head needs 0.32 or older.", stacklevel=2
            )
        return
    others = [other for other in ENGINES if runs(config, other, target)]
    lines.append(f"As it is, it runs in: {', '.join(['drafthead', *others])}.")
    raise DraftheadError("\n".join(lines))
