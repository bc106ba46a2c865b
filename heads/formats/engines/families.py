"""Lists the targets whose hidden states each engine can hand to a head.

With any other, the engine stops at its start. The names are transformers' model types.
They were read from vLLM 0.35.0, SGLang 0.5.23 and llama.cpp 0c1e57098.
"""

from drafthead.heads.formats.layouts.published import BLOCK_KINDS
from drafthead.targets.target import Target


def _names(*lists: str) -> frozenset[str]:
    return frozenset(" ".join(lists).split())


_QWEN3 = """
    qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text qwen3_vl
    qwen3_vl_moe
"""
_GEMMA4 = "gemma4 gemma4_text gemma4_unified"
# SGLang runs all of these on its DeepSeek code.
_DEEPSEEK = "deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa kimi_k2 kimi_k25"

_VLLM_TAPS = """
    afmoe apertus arcee cohere2_moe cwm deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5
    exaone4_5 flex_olmo gemma glm glm5_next glm_moe_dsa gpt_bigcode gpt_neox gpt_oss gptj granite
    granitemoe granitemoeshared hunyuan_v1_dense hunyuan_v1_moe jais2 kimi_k2 kimi_k25 kimi_linear
    laguna llama llama4 llama4_text llava mellum mimo_v2_flash minicpm3 minimax_m2 minimax_m3_vl
    ministral3 mistral mistral3 muse_glimmer muse_spark nemotron_h olmo olmo2 olmo3 olmoe phi phi3
    qwen2 qwen2_5_vl qwen2_moe qwen4_exp seed_oss smollm3 stablelm starcoder2 vaultgemma youtu
"""
# EAGLE-1 reads only the final state, but borrows the embedding from where Llama keeps it.
_VLLM_FINAL_STATE = """
    cohere cohere2 ernie4_5_moe exaone4 exaone_moe falcon_h1 gemma2 gemma3 gemma3_text glm4 glm4_moe
    glm4_moe_lite granitemoehybrid lfm2 lfm2_moe longcat_flash mixtral nemotron
"""
_SGLANG_ALL = f"""
    {_QWEN3} {_GEMMA4} {_DEEPSEEK} glm5_next gpt_oss llama mellum minimax_m3_vl ministral3 mistral
    phi3 qwen4_exp
"""
_SGLANG_EAGLE3 = """
    apertus exaone_moe gemma3 gemma3_text glm4_moe llama4 llama4_text longcat_flash minimax_m2 qwen2
    qwen2_5_vl
"""
_SGLANG_DFLASH = "laguna lfm2 lfm2_moe lfm2_vl mimo_v2_flash muse_glimmer muse_spark nemotron_h"
_SGLANG_FINAL_STATE = """
    deepseek_v4 ernie4_5_moe exaone4 falcon_h1 glm4 laguna llava mimo_v2_flash mistral3 nemotron_h
    opt
"""
_LLAMA_CPP = """
    deepseek_v4 gemma4_text gpt_oss lfm2 llama mimo_v2_flash minimax minimax_m2 mistral mixtral
    nemotron_h qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
"""

# By engine and kind. The other kinds that an engine takes have no such limit, or are MTP.
_TAPPED = {
    ("vllm", "eagle3"): _names(_VLLM_TAPS, _QWEN3, _GEMMA4),
    ("vllm", "dflash"): _names(_VLLM_TAPS, _QWEN3, _GEMMA4),
    ("vllm", "eagle"): _names(_VLLM_TAPS, _QWEN3, _GEMMA4, _VLLM_FINAL_STATE),
    ("sglang", "eagle3"): _names(_SGLANG_ALL, _SGLANG_EAGLE3),
    ("sglang", "dflash"): _names(_SGLANG_ALL, _SGLANG_DFLASH),
    ("sglang", "eagle"): _names(_SGLANG_ALL, _SGLANG_EAGLE3, _SGLANG_FINAL_STATE),
    ("llama.cpp", "eagle3"): _names(_LLAMA_CPP),
    ("llama.cpp", "dflash"): _names(_LLAMA_CPP),
    ("eagle", "eagle3"): _names("llama mixtral qwen2 qwen3"),
    ("eagle", "eagle"): _names("llama mixtral qwen2 qwen3"),
    ("medusa", "medusa"): _names("llama mistral"),
}


def tap_objection(engine: str, kind: str, target: Target) -> str | None:
    """Returns why the engine cannot feed this kind of head from the target, or None if it can."""
    # An export for speculators is served by vLLM.
    server = "vllm" if engine == "speculators" else engine
    known = _TAPPED.get((server, "dflash" if kind in BLOCK_KINDS else kind))
    # llama.cpp converts the text decoder alone. The others build the whole model.
    config = target.config if engine == "llama.cpp" else target.model.config
    if known is None or config.model_type in known:
        return None
    listed = ", ".join(sorted(known))
    return f"{server} cannot hand it the hidden states of a {config.model_type} model, only of {listed}"


def _on_deepseek_code(target: Target) -> bool:
    return target.config.model_type in _names(_DEEPSEEK)


def taps_from_sglang(ids: tuple[int, ...], target: Target) -> tuple[int, ...]:
    """Returns the taps that SGLang reads for the layer ids in an EAGLE-3 head's `eagle_config`.

    The ids name the layers whose outputs are read, but for two cases, in which they name inputs.
    """
    if _on_deepseek_code(target) and ids[0] != 1:
        return ids
    if max(ids) == target.num_layers:
        return ids
    return tuple(index + 1 for index in ids)


def sglang_ids(taps: tuple[int, ...], target: Target) -> tuple[int, ...]:
    """Returns SGLang's layer ids for taps. On DeepSeek's code, none select a first tap of 1."""
    if _on_deepseek_code(target) and taps[0] != 2:
        return taps
    return tuple(tap - 1 for tap in taps)
