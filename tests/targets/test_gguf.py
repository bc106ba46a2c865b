"""Files are written by the gguf package, and what they should load as is computed with it too."""

import warnings

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers import pre_tokenizers

import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.targets.backends.reading import read_pieces
from drafthead.targets.backends.select import choose_backend, logit_error
from drafthead.targets.chat.template import Template
from drafthead.targets.kernels.cpu.build import library
from drafthead.targets.loading.open import open_target
from drafthead.targets.loading.pretrained import load_target
from gguf_files import write_gguf

pytestmark = pytest.mark.skipif(library() is None, reason="needs the CPU kernel")

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "vocab_size": 260,
    "head_dim": 16,
}
TEXT = torch.tensor([[5, 9, 200, 17, 3, 64, 64, 1]])


def vocabulary(pre):
    """Every byte, two merged spaces, and three special tokens."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ", "<start>", "<end>", "<|eot_id|>"]
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": pre,
        "token_list": tokens,
        "token_types": [1] * 257 + [3] * 3,
        "token_merges": ["Ġ Ġ"],
        "bos_token_id": 257,
        "eos_token_id": 258,
        "add_bos_token": True,
        "chat_template": tiny.CHAT_TEMPLATE,
    }


def assert_same_logits(target, expected):
    for model in target.model, target.stock().model:
        torch.testing.assert_close(model(TEXT).logits, expected(TEXT).logits, atol=1e-4, rtol=1e-4)
    (piece,) = read_pieces(choose_backend(target), [*TEXT[0].tolist(), 0], 1, ())
    assert logit_error(piece.logits, expected(TEXT).logits) < 0.05


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("llama", Type.Q8_0, {"attention_bias": True, "mlp_bias": True}),
        ("llama", Type.Q4_0, {"tie_word_embeddings": True}),
        ("qwen2", Type.Q4_0, {}),
        ("qwen3", Type.Q8_0, {"head_dim": 32}),
    ],
)
def test_a_file_loads_as_the_model_with_its_weights(tmp_path, family, kind, changes):
    path = tmp_path / "Model.GGUF"
    expected = write_gguf(path, tiny.make_model(family, **SIZES | changes), kind)
    target = open_target(path)
    assert target.precision == {Type.Q8_0: "int8", Type.Q4_0: "int4"}[kind]
    assert_same_logits(target, expected)
    assert torch.equal(target.embed(TEXT), expected.get_input_embeddings()(TEXT))
    assert torch.equal(target.output_rows(TEXT[0]), expected.lm_head.weight[TEXT[0]])


def test_matrices_of_another_type_become_int8_and_the_summary_says_so(tmp_path):
    kinds = {
        "token_embd.weight": Type.F16,
        "output.weight": Type.Q5_0,
        "blk.0.attn_k.weight": Type.Q4_1,
    }
    expected = write_gguf(tmp_path / "m.gguf", tiny.make_model(**SIZES), Type.Q4_0, kinds)
    target = open_target(tmp_path / "m.gguf")
    assert target.precision == "int4 (with its F16 and Q4_1 and Q5_0 tensors as int8)"
    assert_same_logits(target, expected)


def test_llama3_rope_scaling_is_read_from_its_tensor(tmp_path):
    rope = {
        "rope_type": "llama3",
        "rope_theta": 100.0,
        "factor": 8.0,
        "original_max_position_embeddings": 16,
    }
    model = tiny.make_model(
        **SIZES, rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    )
    divisors = 100.0 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq
    expected = write_gguf(tmp_path / "m.gguf", model, tensors={"rope_freqs.weight": divisors})
    assert_same_logits(open_target(tmp_path / "m.gguf"), expected)


def test_the_tokenizer_template_and_stop_tokens_are_the_file_s(tmp_path):
    tiny.word_tokenizer(9).save_pretrained(tmp_path)  # another model's, in the same folder
    (tmp_path / "chat_template.jinja").write_text("wrong")
    write_gguf(tmp_path / "m.gguf", tiny.make_model(**SIZES), keys=vocabulary("smollm"))
    target = open_target(tmp_path / "m.gguf")
    pieces = target.tokenizer.convert_ids_to_tokens(Template(target).encode("x  1"))
    # GPT-2's rule would give the second space to the digit.
    assert pieces == ["u", ":", "x", "ĠĠ", "1", "<end>", "a", ":"]
    assert target.tokenize("  ") == [257, 256]
    assert target.eos_ids == {258, 259}


def test_an_unknown_way_to_split_text_is_a_warning(tmp_path):
    write_gguf(tmp_path / "m.gguf", tiny.make_model(**SIZES), keys=vocabulary("newer"))
    with pytest.warns(UserWarning, match="pre-tokenizer 'newer'"):
        open_target(tmp_path / "m.gguf")


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0])
def test_a_head_knows_its_target_in_a_file_and_no_other(tmp_path, kind):
    model = tiny.make_model(**SIZES)
    save_head(tiny.random_head(model), tmp_path, {})
    write_gguf(tmp_path / "same.gguf", model, kind)
    write_gguf(tmp_path / "other.gguf", tiny.make_model(seed=1, **SIZES), kind)
    with warnings.catch_warnings(action="error"):
        load_head(str(tmp_path)).bind(open_target(tmp_path / "same.gguf"))
    with pytest.warns(UserWarning, match="has other weights"):
        load_head(str(tmp_path)).bind(open_target(tmp_path / "other.gguf"))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"kind": Type.Q5_0}, "it is in Q5_0, and only Q8_0 and Q4_0"),
        ("llama", {"kind": Type.F16}, "it is in F16"),
        ("granite", {}, "its architecture is granite"),
        (
            "llama",
            {"keys": {"rope_scaling_type": gguf.RopeScalingType.YARN}},
            "rope.scaling.type is yarn",
        ),
        ("llama", {"keys": {"expert_count": 8}}, "expert_count is 8"),
        (
            "llama",
            {"tensors": {"blk.1.ffn_up.weight": None}},
            "lacks the tensor blk.1.ffn_up.weight",
        ),
        (
            "llama",
            {"tensors": {"blk.1.attn_q.bias": torch.ones(64)}},
            "has the tensor blk.1.attn_q.bias",
        ),
        (
            "llama",
            {"tensors": {"output_norm.weight": torch.ones(32)}},
            r"output_norm.weight has the shape \[32\]",
        ),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, family, options, message):
    write_gguf(tmp_path / "m.gguf", tiny.make_model(family, **SIZES), **options)
    with pytest.raises(DraftheadError, match=message):
        open_target(tmp_path / "m.gguf")


def test_missing_cut_and_misused_files_are_refused(tmp_path):
    path = tmp_path / "m.gguf"
    with pytest.raises(DraftheadError, match="there is no file"):
        open_target(path)
    write_gguf(path, tiny.make_model(**SIZES))
    with pytest.raises(DraftheadError, match="already in int8"):
        open_target(path, quantize="int4")
    with pytest.raises(DraftheadError, match="needs the original model"):
        load_target(path)
    whole = path.read_bytes()
    for content in b"", b"<html>Not found</html>", whole[:200], whole[:-100]:
        path.write_bytes(content)
        with pytest.raises(DraftheadError, match="not a whole GGUF file"):
            open_target(path)
