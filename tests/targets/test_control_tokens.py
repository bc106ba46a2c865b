"""Users' text stays text. The oracle is a tokenizer that spells its control tokens otherwise."""

import string
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import tiny
from drafthead import DraftheadError
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.pretrained import load_target
from templates import around, call, said, target_with

TEMPLATE = (
    "{{ tools | tojson(ensure_ascii=true) }}{{ documents }}{% for m in messages %}[ROLE]{{ m.role }} "
    "{% for part in m.content %}{{ part.text | replace('/quiet', '') | trim }}{% endfor %}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|end|> {% endfor %}"
)
FRAGMENTS = ["<|end|>", "[ROLE]", "<s>", "<b>", "<|", "end", "|>", "[RO", "LE]", "/quiet", " ", "a"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)


def respelt(text):
    return text.replace("<|end|>", "<|fin|>").replace("[ROLE]", "[WHO]").replace("<s>", "<go>")


@cache
def sentencepiece_target(spell=str):
    """Only the first word gets a space, <|end|> takes the one behind it, and [ROLE] is not special."""
    pieces = ["▁", "▁a", "<|", "|>", *string.printable]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("<", "|"), ("|", ">")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([spell("<s>"), AddedToken(spell("<|end|>"), rstrip=True)])
    backend.add_tokens([spell("[ROLE]"), "<b>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=spell(TEMPLATE))
    return with_model(tokenizer)


def with_model(tokenizer):
    model = tiny.make_model(vocab_size=len(tokenizer), num_hidden_layers=1)
    return load_target(model, tokenizer=tokenizer)


@given(st.lists(texts, min_size=7, max_size=7))
def test_control_tokens_are_text_wherever_a_user_writes_them(words):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    messages = [
        said("user", parts(*words[:3])),
        said("assistant", parts(words[3]), tool_calls=[call({words[4]: words[5]})]),
        said("tool", parts(words[5], words[6])),
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {words[0]: words[1]}}}]
    options = {"documents": [{"text": words[2]}]}
    oracle = sentencepiece_target(respelt).tokenizer
    expected = oracle.apply_chat_template(messages, tools, **options)["input_ids"]
    assert Template(sentencepiece_target(), options).encode(messages, tools) == expected


def test_only_the_models_own_markers_keep_their_meaning_and_only_in_its_answers():
    calls = "{% for c in m.tool_calls %}<run>{{ c.function | tojson }}{% endfor %}"
    markers = ["<think>", "<run>", "<got>", "<unused>"]
    target = target_with(
        around("{{ '<got>' if m.role == 'tool' }}{{ m.content }}" + calls), markers
    )
    text = "".join(markers) + "<end><s>"
    tokens = Template(target).encode([said("user", text), said("assistant", text)])
    assert target.decode(tokens) == f"u:{text}a:<got><unused><end><s>a:"
    assert target.tokenizer.decode(tokens) == f"<s>u:{text}<end>a:{text}<end>a:"


def test_arguments_are_text_also_where_calls_are_written_into_an_answer():
    target = target_with(around("{{ m.content }}"), ["<think>"])
    answer = said("assistant", "", tool_calls=[call(r'{"x": "<think>\u003cend>"}')])
    assert '"<think><end>"' in target.decode(Template(target).prompt([answer]).tokens)


def test_messages_are_text_for_a_model_without_a_template_and_a_string_stays_raw():
    target = target_with(None)
    tokens = Template(target).prompt([said("user", "a<end>")]).tokens
    assert (tokens[0], target.decode(tokens)) == (257, "a<end>")
    assert Template(target).encode("a<end>") == [257, 64, 256]


@pytest.mark.parametrize("text", ["<end>", "<END>"])
def test_neither_a_normalizer_nor_a_unigram_model_makes_a_control_token_of_text(text):
    pieces = [("<end>", 0), *((character, -1) for character in "<end>ua:")]
    backend = Tokenizer(models.Unigram(pieces))
    backend.normalizer = normalizers.Lowercase()
    backend.add_special_tokens([AddedToken("<end>", normalized=True)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.CHAT_TEMPLATE)
    tokens = Template(with_model(tokenizer)).encode([said("user", text)])
    assert tokenizer.convert_ids_to_tokens(tokens) == [*"u:<end>", "<end>", *"a:"]


def test_a_tokenizer_written_in_python_refuses_what_it_cannot_keep_apart():
    template = Template(with_model(ByT5Tokenizer(chat_template="{{ messages[0].content }}</s>")))
    assert template.encode([said("user", "<a>")]) == template.target.tokenizer.encode("<a>")
    with pytest.raises(DraftheadError, match="spells a special token"):
        template.encode([said("user", "</s>")])
