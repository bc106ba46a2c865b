"""A GGUF file's tokenizer, on tiny vocabularies. `make -C interop tokenizers` runs real ones."""

import gguf
import pytest

from drafthead import DraftheadError
from drafthead.targets.loading.gguf.header import read_header
from drafthead.targets.loading.gguf.tokenizer import build_tokenizer, end_ids
from gguf_files import add_keys, finish, sentencepiece, vocabulary


@pytest.fixture
def header_of(tmp_path):
    def write(keys):
        writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
        add_keys(writer, keys)
        finish(writer)
        return read_header(tmp_path / "vocabulary.gguf")

    return write


def pieces(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer.encode(text)))


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("gpt-2", "It's 12345!\n\n  x", ["It", "'s", " 12345", "!", "\n\n ", " x"]),
        ("smollm", "a  12", ["a", "  ", "1", "2"]),
        ("llama-bpe", "WE'LL 12345!\n\n.x", ["WE", "'LL", " ", "123", "45", "!\n\n", ".x"]),
        ("qwen2", "12 e\u0301s", ["1", "2", " e", "\u0301s"]),
        ("qwen35", "12 e\u0301s", ["1", "2", " e\u0301s"]),
        ("tekken", "it's camelCase;\n/", ["it", "'s", " camel", "Case", ";\n/"]),
        ("deepseek-coder", "a中文 ();\n\n12", ["a", "中文", " ();", "\n", "\n", "1", "2"]),
    ],
)
def test_text_is_split_by_the_family_s_rule(header_of, pre, text, expected):
    backend = build_tokenizer(header_of(vocabulary(pre))).backend_tokenizer
    spans = [span for _, span in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert [text[start:end] for start, end in spans] == expected


@pytest.mark.parametrize(
    ("pre", "keys", "expected"),
    [
        ("llama-bpe", {}, "<start> a Ġsea"),
        ("tekken", {}, "<start> a Ġsea"),
        ("llama-bpe", {"add_bos_token": False, "add_eos_token": True}, "a Ġsea <end>"),
        ("qwen2", {}, "a Ġ s e a"),
        ("qwen2", {"add_bos_token": True}, "<start> a Ġ s e a"),
    ],
)
def test_bos_and_whole_words_follow_the_family_and_the_file(header_of, pre, keys, expected):
    keys = vocabulary(pre, words=["Ġsea"]) | {"add_bos_token": None} | keys
    assert pieces(build_tokenizer(header_of(keys)), "a sea") == expected


def test_the_tokens_are_the_file_s_and_no_others(header_of):
    wide = ["<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cUser\uff5c>"]
    keys = vocabulary("deepseek-r1-qwen", words=["<think>"], controls=wide)
    keys["token_types"][257] = gguf.TokenType.USER_DEFINED
    tokenizer = build_tokenizer(header_of(keys))
    assert tokenizer.get_vocab() == {token: i for i, token in enumerate(keys["token_list"])}
    assert set(tokenizer.all_special_tokens) == set(wide)
    ids = tokenizer.encode(f"{wide[1]}<think>")
    assert ids == [258, 259, 257]
    assert tokenizer.decode(ids) == f"{wide[0]}{wide[1]}<think>"
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "a a", "<s> ▁a ▁a"),
        ({}, " b", "<s> ▁▁ b"),
        ({}, "abc", "<s> ▁a bc"),
        ({}, "é<|end|>a", "<s> ▁ <0xC3> <0xA9> <|end|> ▁a"),
        ({"add_space_prefix": False, "add_bos_token": False}, "a<|end|>a a", "a <|end|> a ▁a"),
        ({"name": "Phi-3 Mini"}, "<|end|>\na", "<s> <|end|> ▁a"),
    ],
)
def test_sentencepiece_merges_by_score_behind_its_space_prefix(header_of, keys, text, expected):
    assert pieces(build_tokenizer(header_of(sentencepiece() | keys)), text) == expected


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_decodes_to_the_text_that_it_encoded(header_of, space_prefix):
    tokenizer = build_tokenizer(header_of(sentencepiece() | {"add_space_prefix": space_prefix}))
    text = " a  é<s>\n"
    ids = tokenizer.encode(text, split_special_tokens=True)
    assert tokenizer.decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end|>", "<|im_end|>", "<|file_sep|>", "<EOT>", "</s>"], ["<|user|>"]),
        (["<end_of_turn>", "<eos>"], ["</s>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
    ],
)
def test_generation_stops_at_the_ends_that_llama_cpp_knows_by_name(header_of, ends, others):
    keys = vocabulary("qwen2", controls=["<start>", "<end>", *ends, *others])
    tokens = keys["token_list"]
    assert {tokens[i] for i in end_ids(header_of(keys), len(tokens))} == {"<end>", *ends}


def test_an_end_of_turn_that_is_typed_as_a_word_is_still_one_token(header_of):
    tokenizer = build_tokenizer(header_of(vocabulary("qwen2", words=["<|im_end|>", "</s>"])))
    assert pieces(tokenizer, "<|im_end|></s>") == "<start> <|im_end|> < / s >"


def test_a_template_for_tools_is_used_with_tools(header_of):
    templates = [{"name": name, "template": name} for name in ("default", "tool_use")]
    tokenizer = build_tokenizer(header_of(vocabulary("qwen2") | {"chat_template": templates}))
    assert tokenizer.get_chat_template() == "default"
    assert tokenizer.get_chat_template(tools=[{}]) == "tool_use"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (vocabulary("qwen2", words=["a"]), "a token twice"),
        (vocabulary("qwen2") | {"token_merges": None}, "lacks the key tokenizer.ggml.merges"),
        (vocabulary("qwen2") | {"tokenizer_model": "bert"}, "unsupported kind 'bert'"),
        (sentencepiece() | {"token_scores": [1.0]}, "without a score"),
    ],
)
def test_a_vocabulary_that_cannot_be_followed_is_refused(header_of, keys, cause):
    with pytest.raises(DraftheadError, match=cause):
        build_tokenizer(header_of(keys))


def test_smollm3_takes_a_piece_that_is_a_token_whole_as_its_original_does(header_of):
    header = header_of(vocabulary("smaug-bpe", words=["ab"]))
    assert build_tokenizer(header).tokenize("ab") == ["a", "b"]
    header.metadata["general.architecture"] = "smollm3"
    assert build_tokenizer(header).tokenize("ab") == ["ab"]
