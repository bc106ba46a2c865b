"""Files are written by the gguf package, and what they should load as is computed with it too."""

import math
import struct
import subprocess
import sys
import warnings

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.inference import Engine
from drafthead.targets.backends.select import choose_backend, logit_error
from drafthead.targets.chat.template import Template
from drafthead.targets.kernels.cpu.build import library
from drafthead.targets.loading.auto import open_target
from drafthead.targets.loading.gguf.header import read_header
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.generation.local_teacher import read_pieces
from gguf_files import AS_IN_FILES, sentencepiece, vocabulary, write_gguf

pytestmark = pytest.mark.skipif(library() is None, reason="needs the CPU kernel")

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "vocab_size": 260,
    "head_dim": 16,
}
TEXT = torch.tensor([[5, 9, 200, 17, 3, 64, 64, 1]])


def assert_same_logits(target, expected):
    for model in target.model, target.as_hf().model:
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
    assert target.precision == "Q5_0 and int4 (with F16 and Q4_1 tensors as int8)"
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


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"rope_scaling_factor": 4.0}, 4.0),
        ({"rope_scaling_factor": 4.0, "rope_scaling_type": gguf.RopeScalingType.LINEAR}, 4.0),
        ({"rope_scaling_factor": 4.0, "rope_scaling_type": gguf.RopeScalingType.NONE}, 1.0),
        ({"rope_scaling_factor": 0.0}, 1.0),
    ],
)
def test_a_rope_factor_is_linear_unless_the_file_says_otherwise(tmp_path, keys, factor):
    rope = {"rope_type": "linear", "rope_theta": 100.0, "factor": factor}
    model = tiny.make_model(**SIZES, rope_parameters=rope)
    expected = write_gguf(tmp_path / "m.gguf", model, keys=keys)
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


@pytest.mark.parametrize("pre", ["newer", "default"])
def test_an_unknown_way_to_split_text_needs_the_original_tokenizer(tmp_path, pre):
    path = tmp_path / "m.gguf"
    write_gguf(path, tiny.make_model(**SIZES), keys=vocabulary(pre))
    with pytest.raises(DraftheadError, match=f"pre-tokenizer '{pre}'.*\n.*--tokenizer NAME"):
        open_target(path)
    target = open_target(path, tokenizer=tiny.word_tokenizer(9))
    assert (target.tokenize("w5"), target.eos_ids) == ([5], {258, 259})


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({}, {"temperature": 0}),
        ({"sampling_temp": 0.0, "sampling_top_k": 5}, {"temperature": 0}),
        (
            {"sampling_temp": 1.7, "sampling_top_k": 9, "sampling_top_p": 0.8},
            {"temperature": 1.7, "top_k": 9, "top_p": 0.8},
        ),
        (
            {"sampling_min_p": 0.2, "sampling_top_k": -1},
            {"temperature": 1, "min_p": 0.2, "top_k": 0},
        ),
        ({"sampling_penalty_repeat": 9.0}, {"temperature": 0, "repetition_penalty": 9.0}),
        ({"sampling_penalty_repeat": 9.0, "sampling_penalty_last_n": 0}, {"temperature": 0}),
    ],
)
def test_the_file_s_sampling_settings_are_the_defaults(tmp_path, keys, settings):
    model = tiny.make_model(**SIZES)

    def answer(name, keys, settings):
        write_gguf(tmp_path / name, model, keys=keys)
        engine = Engine.from_pretrained(None, tmp_path / name)
        return tiny.ids(engine.generate(TEXT.tolist(), 40, seed=1, **settings))

    assert answer("stated.gguf", keys, {}) == answer("silent.gguf", {}, settings)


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
        ("granite", {}, "its architecture is granite"),
        (
            "llama",
            {"keys": {"rope_scaling_type": gguf.RopeScalingType.LONGROPE}},
            "it has LongRoPE",
        ),
        ("phi3", {"tensors": {"rope_factors_long.weight": torch.ones(8)}}, "it has LongRoPE"),
        ("qwen3_moe", {"keys": {"expert_used_count": 5}, "kind": Type.F32}, "must be at most 4"),
        ("qwen3", {"keys": {"sliding_window": 4}}, "sliding_window is 4"),
        ("llama", {"keys": {"expert_count": 8}}, "expert_count is 8"),
        ("llama", {"keys": {"sampling_mirostat": 2}}, "mirostat is 2"),
        ("llama", {"keys": {"head_count": 0}}, "head_count is 0, and must be positive"),
        ("llama", {"keys": {"head_count": [4, 4]}}, r"head_count is \[4, 4\], which is no int"),
        ("llama", {"keys": {"head_count_kv": 3}}, "no model has 4 query heads and 3 KV heads"),
        ("llama", {"keys": {"embedding_length": 32}}, r"and not \[260, 32\]"),
        ("llama", {"keys": {"block_count": 1 << 24}}, "lacks the tensor blk.2.attn_norm"),
        ("llama", {"keys": {"rope_freq_base": math.nan}}, "freq_base is nan"),
        (
            "llama",
            {"tensors": {"blk.0.ffn_up.weight": torch.zeros(96, 64)}},
            "blk.0.ffn_up.weight is all zeros",
        ),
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


@pytest.mark.parametrize("lost", [20, 700, 5000, 40000])
def test_a_download_that_ends_in_reserved_zeros_is_refused(tmp_path, lost):
    path = tmp_path / "m.gguf"
    write_gguf(path, tiny.make_model(**SIZES))
    path.write_bytes(path.read_bytes()[: -lost - 32] + bytes(lost + 32))
    with pytest.raises(DraftheadError, match=r"zeros.*Download it again"):
        open_target(path)


def test_rows_that_pad_the_vocabulary_and_biases_may_be_zeros(tmp_path):
    model = tiny.make_model("qwen2", **SIZES)
    model.lm_head.weight[-3:] = 0
    model.model.layers[0].self_attn.k_proj.bias[:] = 0
    expected = write_gguf(tmp_path / "m.gguf", model)
    assert_same_logits(open_target(tmp_path / "m.gguf"), expected)


def test_the_header_is_what_the_gguf_package_reads(tmp_path):
    keys = vocabulary("qwen2") | {"custom_alignment": 64, "token_scores": [0.5] * 260}
    write_gguf(tmp_path / "m.gguf", tiny.make_model(**SIZES), Type.Q4_0, keys=keys)
    header, reader = read_header(tmp_path / "m.gguf"), gguf.GGUFReader(tmp_path / "m.gguf")
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata == {key: field.contents() for key, field in fields.items()}
    assert [(name, x.type, x.shape, x.data.tobytes()) for name, x in header.tensors.items()] == [
        (x.name, x.tensor_type, tuple(x.shape[::-1]), x.data.tobytes()) for x in reader.tensors
    ]


@pytest.mark.parametrize(
    "start",
    [
        struct.pack("<QQ", 1 << 40, 0),
        struct.pack("<QQ", 0, 1 << 40),
        struct.pack("<QQQsIIQ", 0, 1, 1, b"k", gguf.GGUFValueType.ARRAY, 8, 1 << 40),
    ],
    ids=["tensors", "keys", "strings"],
)
def test_a_count_past_the_limit_is_refused_before_anything_is_read(tmp_path, start):
    with open(tmp_path / "m.gguf", "wb") as file:
        file.write(b"GGUF\3\0\0\0" + start)
        file.truncate(1 << 30)
    with pytest.raises(DraftheadError, match="more than"):
        open_target(tmp_path / "m.gguf")


@pytest.fixture(scope="module", params=["llama", "qwen3_5_moe", "gemma4_moe", "lfm2"])
def whole_file(request, tmp_path_factory):
    """A file's folder and bytes, and the places in its header where each key or tensor is."""
    path = tmp_path_factory.mktemp("damaged") / "whole.gguf"
    family = request.param
    keys = sentencepiece() if family == "gemma4_moe" else vocabulary("llama-bpe")
    keys |= {"sampling_temp": 0.5, "rope_scaling_factor": 2.0 if family == "llama" else None}
    kinds = tiny.FAMILIES[family][2].get("layer_types")
    sizes = {"vocab_size": 288, "num_hidden_layers": 2, "layer_types": kinds and kinds[:2]}
    write_gguf(
        path, tiny.quantizable_model(family, **sizes, **AS_IN_FILES.get(family, {})), keys=keys
    )
    reader = gguf.GGUFReader(path)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    ends = [field.offset + sum(part.nbytes for part in field.parts) for field in fields]
    return path.parent, path.read_bytes(), [0, *ends]


@settings(max_examples=100)
@given(data=st.data())
def test_any_bytes_give_a_target_or_a_clear_error(whole_file, data):
    folder, whole, ends = whole_file
    content = bytearray(whole)
    # Values, types and lengths lie around the ends of entries.
    places = st.builds(lambda end, by: abs(end + by), st.sampled_from(ends), st.integers(-24, 40))
    values = st.binary(min_size=1, max_size=8) | st.sampled_from([bytes(4), b"\xff" * 4, b"\1"])
    for place, value in data.draw(st.lists(st.tuples(places, values), min_size=1, max_size=2)):
        content[place : place + len(value)] = value
    path = folder / "m.gguf"
    path.unlink(missing_ok=True)
    path.write_bytes(content[: data.draw(st.sampled_from([None] * 9 + [ends[1], ends[-1] - 9]))])
    try:
        target = open_target(path)
    except DraftheadError as error:
        assert str(path) in str(error)
    else:
        assert target.model(TEXT).logits.shape == (*TEXT.shape, 288)
        assert target.tokenizer is None or max(target.tokenize("a b")) < 288


def test_all_but_the_model_is_read_without_modelling_code():
    code = (
        "import sys; from drafthead.targets.loading.gguf import config, header, tensors, tokenizer\n"
        "print([name for name in sys.modules if name.startswith('transformers.modeling')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
