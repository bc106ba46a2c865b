"""A target from a GGUF file in Q8_0 or Q4_0: its config, tokenizer and weights."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import gguf
import torch
from accelerate import init_empty_weights
from tokenizers import pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format
from drafthead.targets.loading.gguf.tensors import GgufMatrix, fill_model
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.matrices import StoredModule
from drafthead.targets.target import WeightSample
from drafthead.utils.errors import DraftheadError, first_line

_FILE_TYPES: dict[int, Format] = {
    gguf.LlamaFileType.MOSTLY_Q8_0: "int8",
    gguf.LlamaFileType.MOSTLY_Q4_0: "int4",
}
# Mistral's files say "llama". Each name is also the model type in transformers.
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"}
# Of a block's largest weight, how far quantizing can move another (1% is for the scale).
_QUANTIZATION_ERROR = {"int8": 1 / 127, "int4": 1.01 / 8}


class GgufTarget(MappedTarget):
    @property
    def precision(self) -> str:
        matrices = [matrix for matrix in self.matrices if isinstance(matrix, GgufMatrix)]
        converted = {matrix.type.name for matrix in matrices if matrix.converted}
        if not converted:
            return super().precision
        return f"{super().precision} (with its {' and '.join(sorted(converted))} tensors as int8)"

    def sample_weights(self) -> WeightSample:
        modules = [
            module for module in self.layers[-1].modules() if isinstance(module, StoredModule)
        ]
        rows = [self.output_rows(torch.tensor([self.vocab_size // 2]))]
        rows += [module.matrix.original(slice(1)) for module in modules[:3]]
        blocks = torch.cat([row[:, :BLOCK_SIZE] for row in rows])
        assert self.quantization
        error = float(blocks.abs().max()) * _QUANTIZATION_ERROR[self.quantization]
        return WeightSample(blocks[:, :4].flatten().tolist(), error)


def read_gguf(path: Path, name: str, tokenizer: PreTrainedTokenizerBase | None) -> GgufTarget:
    """Maps the file, and reads none of its matrices."""
    try:
        # Copy-on-write, since torch takes no read-only arrays.
        reader = gguf.GGUFReader(path, "c")
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise DraftheadError(f"{name} is not a whole GGUF file: {first_line(error)}") from error
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    try:
        _check_layout(reader)
        format = _format(reader)
        config = _config(reader, tensors)
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        fill_model(model, config.model_type, tensors)
        if tokenizer is None:
            tokenizer = _tokenizer(reader, path)
    except (DraftheadError, ValueError) as error:
        raise DraftheadError(f"cannot load {name}: {error}") from error
    return GgufTarget(model.eval().requires_grad_(False), tokenizer, name, format)


def _optional(reader: gguf.GGUFReader, key: str, default: object = None) -> Any:
    field = reader.get_field(key)
    return default if field is None else field.contents()


def _required(reader: gguf.GGUFReader, key: str) -> Any:
    value = _optional(reader, key)
    if value is None:
        raise DraftheadError(f"it lacks the key {key}.")
    return value


def _check_layout(reader: gguf.GGUFReader) -> None:
    if reader.byte_order != "I":
        raise DraftheadError("its byte order is not this machine's.")
    if _optional(reader, "split.count", 1) > 1:
        raise DraftheadError("it is one part of a split file. Join them with llama-gguf-split.")


def _format(reader: gguf.GGUFReader) -> Format:
    file_type = _required(reader, "general.file_type")
    if file_type in _FILE_TYPES:
        return _FILE_TYPES[file_type]
    labels = {known.value: known.name.partition("_")[2] for known in gguf.LlamaFileType}
    label = labels.get(file_type, f"type {file_type}")
    raise DraftheadError(
        f"it is in {label}, and only Q8_0 and Q4_0 files are supported.\n"
        "Use one of those, or the original model with or without --quantize."
    )


def _config(reader: gguf.GGUFReader, tensors: dict[str, gguf.ReaderTensor]) -> PreTrainedConfig:
    architecture = _required(reader, "general.architecture")
    if architecture not in _ARCHITECTURES:
        raise DraftheadError(
            f"its architecture is {architecture}. Supported: {', '.join(_ARCHITECTURES)}."
        )
    if "token_embd.weight" not in tensors:
        raise DraftheadError("it lacks the tensor token_embd.weight.")
    hidden_size = _required(reader, f"{architecture}.embedding_length")
    num_heads = _required(reader, f"{architecture}.attention.head_count")
    head_dim = _optional(reader, f"{architecture}.attention.key_length", hidden_size // num_heads)

    # Each of these changes the forward, and the kernel computes only the value here.
    assumed = {
        "expert_count": 0,
        "attention.sliding_window": 0,
        "rope.dimension_count": head_dim,
        "rope.scaling.type": "none",
        "rope.scale_linear": 1,
    }
    for key, value in assumed.items():
        stated = _optional(reader, f"{architecture}.{key}", value)
        if stated != value:
            raise DraftheadError(
                f"its {architecture}.{key} is {stated}, and only {value} is supported."
            )

    rope_theta = _optional(reader, f"{architecture}.rope.freq_base", 10000.0)
    return AutoConfig.for_model(
        architecture,
        vocab_size=int(tensors["token_embd.weight"].shape[1]),
        hidden_size=hidden_size,
        intermediate_size=_required(reader, f"{architecture}.feed_forward_length"),
        num_hidden_layers=_required(reader, f"{architecture}.block_count"),
        num_attention_heads=num_heads,
        num_key_value_heads=_optional(reader, f"{architecture}.attention.head_count_kv", num_heads),
        head_dim=head_dim,
        max_position_embeddings=_required(reader, f"{architecture}.context_length"),
        rms_norm_eps=_required(reader, f"{architecture}.attention.layer_norm_rms_epsilon"),
        rope_parameters={"rope_type": "default", "rope_theta": rope_theta},
        attention_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_down.bias" in tensors,
        tie_word_embeddings="output.weight" not in tensors,
        bos_token_id=_optional(reader, "tokenizer.ggml.bos_token_id"),
        eos_token_id=_eos_ids(reader) or None,
    )


def _eos_ids(reader: gguf.GGUFReader) -> list[int]:
    """A file often states only one, so llama.cpp also stops at tokens that it knows by name."""
    stated = {_optional(reader, f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")}
    tokens = _optional(reader, "tokenizer.ggml.tokens", [])
    named = {index for index, token in enumerate(tokens) if token in _END_TOKENS}
    return sorted((stated | named) - {None})


def _tokenizer(reader: gguf.GGUFReader, path: Path) -> PreTrainedTokenizerBase | None:
    """With the file's chat template. A file without a vocabulary still takes token ids."""
    if reader.get_field("tokenizer.ggml.tokens") is None:
        return None
    # Alone in a folder, since transformers prefers any tokenizer files that lie beside it.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, path.name).symlink_to(path)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, gguf_file=path.name)
    # The file only names the rule that splits text before BPE, and transformers takes GPT-2's for
    # a name that it does not know.
    rule = _optional(reader, "tokenizer.ggml.pre", "default")
    backend = tokenizer.backend_tokenizer
    splits_like_gpt2 = isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
    if splits_like_gpt2 and rule == "smollm":
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif splits_like_gpt2 and rule not in ("default", "gpt-2"):
        warnings.warn(
            f"{path.name} has the pre-tokenizer {rule!r}, which transformers does not know, so "
            "prompts may be split differently. Give the original model's as tokenizer=.",
            stacklevel=2,
        )
    return tokenizer
