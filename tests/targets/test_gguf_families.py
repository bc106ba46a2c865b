"""Each family's GGUF file, whole and in parts. `make -C interop gguf-files` uses llama.cpp's own."""

import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import RopeScalingType

import hub
import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.targets.backends.load import load_backend
from drafthead.targets.backends.select import logit_error
from drafthead.targets.kernels.cpu.build import library
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading import auto
from drafthead.targets.loading.auto import open_target
from drafthead.targets.loading.mtp_weights import read_mtp
from gguf_files import AS_IN_FILES, mtp_tensors, write_gguf

pytestmark = pytest.mark.skipif(library() is None, reason="needs the CPU kernel")

TEXT = [5, 9, 20, 17, 3, 44, 44, 1, 30, 2]
NET = {"linear_value_head_dim": 32, "linear_num_value_heads": 6}
CHANGES = {
    "qwen3_5": NET,
    "qwen3_5_moe": NET,
    "gemma4_moe": {"top_k_experts": 4},  # rounding may choose another of so few
    "gemma3": {"query_pre_attn_scalar": 8},
    "gemma4": {"use_double_wide_mlp": True, "tie_word_embeddings": True},
}
FAMILIES = [name for name in tiny.FAST_FAMILIES if name not in ("ministral", "gemma4_unified")]


def model_of(family, **changes):
    changes = AS_IN_FILES.get(family, {}) | CHANGES.get(family, {}) | changes
    return tiny.quantizable_model(family, **changes)


def logits(model):
    return model(torch.tensor([TEXT])).logits[0]


def kernel_logits(source, **options):
    backend = load_backend(source, device="cpu", **options)
    assert "kernel" in backend.summary
    return backend.prefill(KVSequence.alone(len(TEXT)), TEXT, (), len(TEXT)).logits[0]


def remembered_logits(source, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.delattr(auto, "open_target")
        return kernel_logits(source, **options)


@pytest.mark.parametrize("kind", [Type.BF16, Type.Q8_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_loads_as_its_model_and_is_remembered(tmp_path, monkeypatch, family, kind):
    path = tmp_path / "m.gguf"
    expected = logits(write_gguf(path, model_of(family), kind))
    target = open_target(path)
    assert target.quantization == ("int8" if kind == Type.Q8_0 else None)
    assert logit_error(logits(target.as_hf().model), expected) < 1e-4
    first = kernel_logits(path)
    assert logit_error(first, expected) < (0.1 if target.quantization else 1e-4)
    assert torch.equal(remembered_logits(path, monkeypatch), first)


def test_a_file_of_floats_is_quantized_as_its_checkpoint_is(tmp_path, monkeypatch):
    path = tmp_path / "m.gguf"
    model = write_gguf(path, model_of("llama"), Type.F16)
    expected = kernel_logits(model, quantize="int4")
    assert torch.equal(kernel_logits(path, quantize="int4"), expected)
    assert torch.equal(remembered_logits(path, monkeypatch, quantize="int4"), expected)


def test_yarn_is_read_from_its_keys(tmp_path):
    keys = {
        "rope_scaling_type": RopeScalingType.YARN,
        "rope_scaling_factor": 4.0,
        "rope_scaling_orig_ctx_len": 32,
    }
    model = write_gguf(tmp_path / "m.gguf", tiny.make_model("yarn"), Type.F32, keys=keys)
    assert logit_error(kernel_logits(tmp_path / "m.gguf"), logits(model)) < 1e-4


def test_columns_that_a_file_has_in_another_order_are_widened(tmp_path):
    expected = write_gguf(tmp_path / "m.gguf", model_of("qwen3_5"), Type.Q4_0)
    target = open_target(tmp_path / "m.gguf")
    assert target.precision == "int4 (with Q4_0 tensors as int8)"
    assert logit_error(logits(target.model), logits(expected)) < 0.01


def test_keys_and_values_that_gemma_4_does_not_use_are_passed_over(tmp_path):
    path = tmp_path / "m.gguf"
    spare = torch.ones(16, 32)
    expected = write_gguf(path, model_of("gemma4"), tensors={"blk.2.attn_k.weight": spare})
    assert logit_error(logits(open_target(path).model), logits(expected)) < 1e-4
    write_gguf(path, model_of("gemma4"), tensors={"blk.4.attn_k.weight": spare})
    with pytest.raises(DraftheadError, match=r"has the tensor blk\.4\.attn_k"):
        open_target(path)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_file_s_own_mtp_module_drafts(tmp_path, family):
    path = tmp_path / "m.gguf"
    model = model_of(family)
    mtp = mtp_tensors(model.state_dict(), 3)
    write_gguf(path, model, Type.F32, mtp=mtp)
    expected = {
        "enorm.weight": mtp.pop("mtp.pre_fc_norm_embedding.weight") + 1,
        "hnorm.weight": mtp.pop("mtp.pre_fc_norm_hidden.weight") + 1,
        "eh_proj.weight": mtp.pop("mtp.fc.weight"),
    }
    expected |= {name.replace("mtp.", "block.model."): weight for name, weight in mtp.items()}
    torch.testing.assert_close(read_mtp(open_target(path)), [expected])
    engine = Engine.from_pretrained("target-mtp", path, tree_nodes=4)
    assert tiny.ids(engine.generate([TEXT], 6)) == [tiny.reference(model, TEXT, 6)]

    write_gguf(tmp_path / "without.gguf", model)
    with pytest.raises(DraftheadError, match="found no MTP weights"):
        Engine.from_pretrained("target-mtp", tmp_path / "without.gguf")


@pytest.fixture
def parts(tmp_path):
    """The logits of a whole file, and its parts, of which the first has no tensors."""
    model = model_of("qwen3_moe")
    write_gguf(tmp_path / "whole.gguf", model)
    (tmp_path / "parts").mkdir()
    write_gguf(tmp_path / "parts/m.gguf", model, split_max_tensors=20, small_first_shard=True)
    paths = sorted((tmp_path / "parts").iterdir())
    assert paths[-1].name == "m-00004-of-00004.gguf"
    return kernel_logits(tmp_path / "whole.gguf"), paths


def test_a_split_file_loads_by_any_part_and_from_the_hub(parts, tmp_path, monkeypatch):
    expected, paths = parts
    with hub.serving({"owner/model": {"main": tmp_path}}, tmp_path / "cache"):
        for source in paths[0], paths[2], f"owner/model/parts/{paths[0].name}":
            assert torch.equal(kernel_logits(source), expected)
            assert torch.equal(remembered_logits(source, monkeypatch), expected)


def test_missing_misplaced_and_damaged_parts_are_named(parts, tmp_path):
    _, (first, second, third, _) = parts
    kernel_logits(first)  # a record of the whole must not hide any of these

    def refused(source, message):
        with pytest.raises(DraftheadError, match=message):
            kernel_logits(source)

    refused(shutil.copy(first, tmp_path / "renamed.gguf"), "it is part 1 of 4 of a split file")
    second.write_bytes(second.read_bytes()[:-64] + bytes(64))
    refused(first, f"{second.name}: it .*zeros")
    third.replace(second)
    refused(first, f"there is no file .*{third.name}")
    shutil.copy(second, third)
    refused(first, f"{second.name}: it is part 3 of 4")
