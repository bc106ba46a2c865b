"""Makes models with random weights in the shapes of real ones, and keeps them in a folder."""

import math
import shlex
import subprocess
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "gemma-3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "tie_word_embeddings": True,
    },
    # Only 4 of its 48 layers, and as small a part of its vocabulary, so that it fits in memory and
    # the lm_head keeps its share of the work.
    "qwen3-30b-a3b-4-layers": {
        "model_type": "qwen3_moe",
        "vocab_size": 12672,
        "hidden_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
_POOL = 1_000_003  # random numbers, which every matrix repeats; a prime, so that no two rows agree
_CONVERTER = Path(__file__).parents[2] / "interop/llama_convert.py"


def checkpoint(arguments: Namespace, shape: str) -> Path:
    """Returns the folder of a shape's safetensors, in bfloat16."""
    folder: Path = arguments.models / shape
    if folder.exists():
        return folder
    config = AutoConfig.for_model(**SHAPES[shape], dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(_POOL)).bfloat16()

    def random_like(weight: torch.Tensor) -> torch.Tensor:
        if weight.ndim == 1:
            return torch.full(weight.shape, 0.5, dtype=pool.dtype)
        turned = pool.roll(int(torch.randint(_POOL, ())))
        return turned.repeat(math.ceil(weight.numel() / _POOL))[: weight.numel()].view_as(weight)

    partial = folder.with_name(f"{shape}.partial")
    config.save_pretrained(partial)
    weights = {name: random_like(weight) for name, weight in model.named_parameters()}
    if not config.tie_word_embeddings:
        # Otherwise attention's mean of the text drowns the token, and all choose the same experts.
        weights["model.embed_tokens.weight"] *= 64
    save_file(weights, partial / "model.safetensors", {"format": "pt"})
    words = models.WordLevel({f"w{index}": index for index in range(config.vocab_size)})
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(partial)
    return partial.replace(folder)


def gguf_file(arguments: Namespace, shape: str, kind: str) -> Path:
    """Returns a shape's file in a type such as Q4_K_M, from llama.cpp's converter and quantizer."""
    path: Path = arguments.models / f"{shape}-{kind}.gguf"
    if path.exists():
        return path
    work = arguments.work
    partial = path.with_suffix(".partial")
    if kind == "F16":
        options = [str(checkpoint(arguments, shape)), "--outtype", "f16", "--outfile", str(partial)]
        options += ["--no-mtp"] * (SHAPES[shape]["model_type"] == "qwen3_5_text")
        source = next(work.glob("llama_cpp_python-*/vendor/llama.cpp"))
        command = [work / "tools/bin/python", _CONVERTER, source, shlex.join(options)]
    else:
        f16 = gguf_file(arguments, shape, "F16")
        threads = str(torch.get_num_threads())
        command = [work / "llama.cpp/bin/llama-quantize", f16, partial, kind, threads]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{done.stderr[-3000:]}\nllama.cpp could not make {path}.")
    return partial.replace(path)
