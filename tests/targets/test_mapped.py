"""Targets whose matrices stay in their files.

The oracle is transformers, on weights rounded by the gguf package.
"""

import copy
import logging
from dataclasses import replace

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import tiny
from drafthead import DraftheadError
from drafthead.heads.config import TargetRecord
from drafthead.targets.backends import cpp
from drafthead.targets.backends.select import choose_backend, logit_error
from drafthead.targets.kernels.cpu.build import library
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading import auto as loading
from drafthead.targets.loading.auto import open_target
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.pretrained import load_target

pytestmark = pytest.mark.skipif(library() is None, reason="needs the CPU kernel")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
TEXT = [5, 9, 20, 17, 3, 44, 44, 1]
TYPES = {"int8": gguf.GGMLQuantizationType.Q8_0, "int4": gguf.GGMLQuantizationType.Q4_0}


def matrices(model, format):
    """Each with its type in GGUF."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            yield weight, TYPES[format if ".layers." in name else "int8"]


def dequantized(model, format):
    model = copy.deepcopy(model).float()
    for weight, kind in matrices(model, format):
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    return model


def kernel_logits(target):
    backend = choose_backend(target)
    assert "kernel" in backend.summary
    return backend.prefill(KVSequence.alone(len(TEXT)), TEXT, (), len(TEXT)).logits[0]


def logits(model):
    return model(torch.tensor([TEXT])).logits[0]


@pytest.mark.parametrize(
    ("family", "dtype", "tied"),
    [
        ("llama", torch.bfloat16, True),
        ("qwen2", torch.float16, False),
        ("qwen3", torch.bfloat16, False),
    ],
)
def test_a_half_precision_checkpoint_is_the_same_target_without_a_float32_copy(
    tmp_path, family, dtype, tied
):
    tiny.make_model(family, **SIZES, tie_word_embeddings=tied).to(dtype).save_pretrained(
        tmp_path, max_shard_size="50KB"
    )
    target = open_target(tmp_path, device="cpu")
    plain = load_target(tmp_path, device="cpu")
    assert {weight.dtype for weight in target.model.parameters() if weight.ndim == 2} == {dtype}
    assert target.precision == "float32"
    assert target.fingerprint == plain.fingerprint
    assert TargetRecord.of(target) == TargetRecord.of(plain)
    tokens = torch.tensor(TEXT)
    assert torch.equal(target.embed(tokens[None]), plain.embed(tokens[None]))
    assert torch.equal(target.output_rows(tokens), plain.output_weight[tokens])
    assert logit_error(kernel_logits(target), logits(plain.model)) < 1e-5

    stock = target.as_hf().model
    assert [type(module) for module in stock.modules()] == [
        type(module) for module in plain.model.modules()
    ]
    assert (stock.lm_head.weight is stock.model.embed_tokens.weight) == tied
    assert torch.equal(logits(stock), logits(plain.model))


def test_nothing_is_rounded_on_the_way(tmp_path):
    """A config that says bfloat16 over float32 norms, an adapter, and a model that the kernel does
    not run.
    """
    model = tiny.make_model(**SIZES).bfloat16()
    model.model.norm.weight.data = torch.randn(64)
    mixed = tiny.save(model, tmp_path / "mixed")
    base = tiny.save(tiny.make_model(**SIZES).bfloat16(), tmp_path / "base")
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapter = tiny.save(
        get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora), tmp_path / "adapter"
    )
    windowed = tiny.save(tiny.make_model("mistral").bfloat16(), tmp_path / "windowed")
    for name in mixed, adapter, windowed:
        assert torch.equal(
            logits(open_target(name, device="cpu").model),
            logits(load_target(name, device="cpu").model),
        )


@pytest.mark.parametrize("format", TYPES)
@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False)])
def test_a_quantized_target_computes_with_ggufs_weights_and_is_known_as_the_original(
    tmp_path, family, tied, format
):
    model = tiny.make_model(family, **SIZES, tie_word_embeddings=tied)
    target = open_target(tiny.save(model, tmp_path), quantize=format)
    expected = logits(dequantized(model, format))
    assert target.precision == format
    assert target.nbytes == sum(
        gguf.quantize(weight.numpy(), kind).nbytes for weight, kind in matrices(model, format)
    )
    assert torch.equal(logits(target.as_hf().model), expected)
    assert logit_error(logits(target.model), expected) < 1e-5
    # Activations are rounded too, which a kernel on the original weights would not show.
    assert 1e-4 < logit_error(kernel_logits(target), expected) < 0.05
    assert replace(TargetRecord.of(target), name="") == replace(
        TargetRecord.of(load_target(model)), name=""
    )


def test_a_quantized_target_reads_quantized_embeddings():
    model = tiny.make_model("llama", **SIZES)
    backend = choose_backend(open_target(model, quantize="int8"))
    expected = dequantized(model, "int8").get_input_embeddings()(torch.tensor([TEXT]))
    assert torch.equal(tiny.prefill(backend, TEXT, (0,))[0].hidden_states, expected)


def test_a_model_that_the_caller_passes_is_quantized_without_being_changed():
    model = tiny.make_model(**SIZES).bfloat16().requires_grad_(True)
    before = copy.deepcopy(model)
    target = open_target(model, quantize="int4")
    kernel_logits(target)
    assert repr(model) == repr(before)
    assert model.config.to_dict() == before.config.to_dict()
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert now.requires_grad and now.dtype == then.dtype and torch.equal(now, then)


def test_a_wrong_kernel_is_an_error_if_quantized_and_is_otherwise_replaced_aloud(
    tmp_path, monkeypatch, caplog
):
    name = tiny.save(tiny.make_model(**SIZES).bfloat16(), tmp_path)
    stack = cpp.Stack
    monkeypatch.setattr(
        cpp,
        "Stack",
        lambda spec, *weights: stack(replace(spec, layers=spec.layers[::-1]), *weights),
    )
    with pytest.raises(DraftheadError, match=r"the CPU kernel cannot run .* in int8 \(it differs"):
        choose_backend(open_target(name, quantize="int8"))
    with caplog.at_level(logging.WARNING, "drafthead"):
        backend = choose_backend(open_target(name, device="cpu"))
    assert "kernel" not in backend.summary
    assert not isinstance(backend.target, MappedTarget)
    assert "the CPU kernel is not used" in caplog.text


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"quantize": "q8"}, "unknown quantization 'q8'"),
        ("llama", {"quantize": "int8", "device": "cuda"}, "only on a CPU"),
        ("llama", {"quantize": "int8", "dtype": "bfloat16"}, "computes in float32"),
        ("llama", {"quantize": "int4"}, "down_proj has 48 inputs"),
        ("dynamic_rope", {"quantize": "int8"}, "RoPE that does not change"),
        ("gpt2", {"quantize": "int8"}, r"\(gpt2\): the CPU kernel runs only"),
    ],
)
def test_what_cannot_be_quantized_is_refused_before_its_weights_are_read(
    tmp_path, family, options, message
):
    tiny.make_model(family).config.save_pretrained(tmp_path)
    with pytest.raises(DraftheadError, match=message):
        open_target(tmp_path, **options)


def test_quantizing_without_the_kernel_is_an_error(monkeypatch):
    monkeypatch.setattr(loading, "available", lambda: False)
    with pytest.raises(DraftheadError, match="needs a C"):
        open_target(tiny.make_model(**SIZES), quantize="int8")
