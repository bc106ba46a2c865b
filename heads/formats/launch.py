"""The command that serves an export, for each engine."""

import json
import shlex
from typing import Any

from drafthead.heads.base import Head
from drafthead.heads.formats.foreign import GGUF, TOKEN_MAP
from drafthead.heads.formats.mtp_families import MIMO, family_of
from drafthead.targets.target import Target


def draft_tokens(head: Head) -> int:
    return head.max_depth or 3


def vllm_options(head: Head, target: Target, folder: str) -> dict[str, Any]:
    """Arguments of `vllm serve`, by their names in Python."""
    kind, drafts = head.config.kind, {"num_speculative_tokens": draft_tokens(head)}
    if kind == "mtp" and family_of(target) is not MIMO:
        if target.config.model_type == "glm4_moe":  # vLLM's further steps would read the state before the final norm
            drafts["num_speculative_tokens"] = 1
        return {"model": folder, "speculative_config": {"method": "mtp", **drafts}}
    options = {"model": target.name, "speculative_config": {"method": kind, "model": folder, **drafts}}
    if (
        kind == "medusa" and len(head.vocab) < target.vocab_size
    ):  # vLLM loads the token map, and then reports it missing
        return options | {"model_loader_extra_config": {"enable_weights_track": False}}
    return options | {"hf_overrides": {MIMO.count_key: 1}} if kind == "mtp" else options


def _vllm(head: Head, target: Target, model: str, folder: str) -> str:
    options = vllm_options(head, target, folder)
    served = options.pop("model")
    words = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", json.dumps(value))]
    command = shlex.join(["vllm", "serve", model if served == target.name else served, *words])
    return command + "  # vLLM 0.32 or older" * (head.config.kind == "medusa")


def _sglang(head: Head, target: Target, model: str, folder: str) -> str:
    kind, count = head.config.kind, draft_tokens(head)
    options: dict[str, Any] = {"algorithm": "NEXTN" if kind == "mtp" else kind.upper()}
    options |= {} if kind == "mtp" else {"draft-model-path": folder}
    options |= {} if kind == "dflash" else {"num-steps": count, "eagle-topk": 1}
    options["num-draft-tokens"] = count + 1
    if kind == "eagle" and len(head.vocab) < target.vocab_size:
        options["token-map"] = f"{folder}/{TOKEN_MAP}"
    words = [word for key, value in options.items() for word in (f"--speculative-{key}", str(value))]
    return shlex.join(
        ["python", "-m", "sglang.launch_server", "--model-path", folder if kind == "mtp" else model, *words]
    )


def command(engine: str, head: Head, target: Target, model: str, folder: str) -> str:
    """`model` and `folder` are the target and the export, as the reader would name them."""
    kind, count = head.config.kind, draft_tokens(head)
    if engine in ("vllm", "speculators"):
        return _vllm(head, target, model, folder)
    if engine == "sglang":
        return _sglang(head, target, model, folder)
    if engine == "llama.cpp":
        drafts = ["--spec-type", f"draft-{kind}", "--spec-draft-n-max", str(count)]
        return shlex.join(["llama-server", "-m", "TARGET.gguf", "-md", f"{folder}/{GGUF}", *drafts])
    base, path = json.dumps(model), json.dumps(folder)
    if engine == "eagle":
        paths = f"base_model_path={base}, ea_model_path={path}"
        return f"EaModel.from_pretrained({paths}, use_eagle3={kind == 'eagle3'}).eagenerate(input_ids)"
    if engine == "medusa":  # its own tree may be deeper than the head
        tree = [[0] * depth for depth in range(1, count + 1)]
        return f"MedusaModel.from_pretrained({path}).medusa_generate(input_ids, medusa_choices={tree})"
    return f"AutoModelForCausalLM.from_pretrained({path}).generate(input_ids, use_mtp=True)"
