"""Describes how each family of models names and stores its MTP module."""

from dataclasses import dataclass

from drafthead.heads.config import HeadConfig
from drafthead.heads.mtp import LLAMA_LIKE
from drafthead.targets.loading.mtp_weights import looks_for_mtp
from drafthead.targets.target import Target


@dataclass(frozen=True)
class Family:
    prefix: str  # of the module's tensors; {} stands for the target's depth
    layer: str  # what follows it for the decoder layer
    # The embedding's norm, the state's norm, the projection, the final norm.
    parts: tuple[str, str, str, str]
    count_key: str = "num_nextn_predict_layers"
    norm_offset: float = 0  # what is added to the stored weights of the first two
    state_first: bool = False  # in the projection's input
    tables: tuple[str, ...] = ()  # its copies of the embedding and the output matrix


DEEPSEEK = Family(
    "model.layers.{}.",
    "",
    ("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    tables=("model.layers.{}.embed_tokens.weight", "model.layers.{}.shared_head.head.weight"),
)
_QWEN_PARTS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
QWEN_NEXT = Family("mtp.", "layers.0.", _QWEN_PARTS, norm_offset=1)
QWEN = Family("mtp.", "layers.0.", _QWEN_PARTS, "mtp_num_hidden_layers", norm_offset=1)
MIMO = Family(
    "model.mtp_layers.0.",
    "",
    ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"),
    state_first=True,
    tables=("model.embed_tokens.weight", "lm_head.weight"),
)
# By the model type of a target's text decoder.
NATIVE = {
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": DEEPSEEK,
    "glm4_moe_lite": DEEPSEEK,
    "qwen3_next": QWEN_NEXT,
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN,
}


def family_of(target: Target) -> Family:
    return NATIVE.get(target.config.model_type, MIMO)


def zeroes_first_embedding(engine: str, target: Target) -> bool:
    return engine == "vllm" and family_of(target) in (DEEPSEEK, MIMO)


def family_objection(config: HeadConfig, engine: str, target: Target) -> str | None:
    """Returns why the engine has no place for this MTP module, or None if it has one."""
    name = target.config.model_type
    block = config.block
    family = family_of(target)
    if family is MIMO:
        if engine != "vllm" or name not in LLAMA_LIKE:
            known = ", ".join([*NATIVE, *LLAMA_LIKE] if engine == "vllm" else NATIVE)
            return f"MTP is a matter of the model's family, and it is written for {known}, not for {name}"
        plain = block.get("head_dim") in (None, target.hidden_size / block["num_attention_heads"])
        if (
            not plain
            or block.get("attention_bias")
            or block.get("mlp_bias")
            or block.get("hidden_act", "silu") != "silu"
        ):
            return "its layer is not shaped like Qwen2's, which is what the engine would build"
        return None
    if block["model_type"] != name:
        return f"its layer is of the type {block['model_type']}, and the engine would build one of {name}"
    if block.get("first_k_dense_replace") or block.get("mlp_layer_types") == ["dense"]:
        return (
            "its layer is dense like the target's last, and the engine would build one with experts"
        )
    if getattr(target.model.config, "quantization_config", None):
        return "the target is quantized, so the engine would expect a quantized module"
    if engine == "transformers" and not looks_for_mtp(
        target, prefix := family.prefix.format(target.num_layers)
    ):
        return f"it does not look for a {name} model's module under {prefix}*"
    return None
