"""Output is cut exactly where plain decoding cuts it, and a stream never shows what it must take
back.
"""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.core.detokenizer import Detokenizer, own_texts

PROMPT = [5, 6, 7]
drafters = pytest.mark.parametrize("ranks", [(0,), (None,)], ids=["perfect", "always wrong"])
BYTES = tiny.byte_tokenizer()


@drafters
@pytest.mark.parametrize("family", ["gpt2", "mpt"])  # neither has anything past its last position
def test_eos_cap_and_end_of_context(family, ranks):
    model = tiny.make_model(
        family, max_position_embeddings=18, max_seq_len=18, initializer_range=0.6
    )
    full = tiny.reference(model, PROMPT, 15)
    engine = tiny.engine_with(model, tiny.Scripted([PROMPT + full], 48, ranks))
    for place, cap in itertools.product([*range(0, 15, 2), None], [1, 2, 4, 7, 15, 99]):
        eos = [] if place is None else [full[place], full[-1]]
        expected = tiny.reference(
            model, PROMPT, min(cap, 15), eos_token_id=eos or None, pad_token_id=0
        )
        chunks = list(engine.stream([PROMPT], cap, eos_token_id=eos))
        done = chunks[-1].completion
        assert [chunk.token_id for chunk in chunks] == done.token_ids == expected
        assert done.finish_reason == ("stop" if expected[-1] in eos else "length")
        assert not any(chunk.completion for chunk in chunks[:-1])
    assert (done.steps, sum(chunk.drafted for chunk in chunks)) == (
        (3, 12) if ranks == (0,) else (14, 0)
    )


@drafters
def test_stop_strings_in_the_middle_of_a_path(ranks):
    model, tokenizer = tiny.make_model(), tiny.word_tokenizer(48)
    full = tiny.reference(model, PROMPT, 20)
    text = " " + tokenizer.decode(full)  # as it continues the prompt
    engine = tiny.engine_with(model, tiny.Scripted([PROMPT + full], 48, ranks), tokenizer=tokenizer)
    for start in range(0, len(text) - 6, 3):
        stop = text[start : start + 6]
        count = next(n for n in range(21) if stop in " " + tokenizer.decode(full[:n]))
        chunks = list(engine.stream([PROMPT], 20, stop=["never", stop]))
        done = chunks[-1].completion
        assert (done.token_ids, done.finish_reason) == (full[:count], "stop")
        assert "".join(chunk.text for chunk in chunks) == done.text == text[: text.index(stop)]


@given(
    st.text("ab é東🙂\ufffd", max_size=20),
    st.lists(st.text("ab東🙂", min_size=1, max_size=3), max_size=2),
)
def test_a_stream_has_whole_characters_and_nothing_of_a_stop_string(text, stops):
    tokens, detokenizer, shown = BYTES.encode(text), Detokenizer(BYTES.decode, {}, [], stops), ""
    for place, token in enumerate(tokens):
        shown += detokenizer.push(token, last=place + 1 == len(tokens))
        assert text.startswith(shown)
        if detokenizer.stopped:
            break
    read = next(
        (text[:n] for n in range(len(text)) if any(stop in text[:n] for stop in stops)), text
    )
    assert (
        shown
        == detokenizer.text
        == read[: min((read.index(s) for s in stops if s in read), default=len(read))]
    )


@given(st.lists(st.integers(0, 256), min_size=1, max_size=20))
def test_any_tokens_stream_to_what_decode_gives(tokens):
    def decode(ids):
        return BYTES.decode(ids, skip_special_tokens=True)

    def stream(own_text):
        detokenizer = Detokenizer(decode, {256: "<end>"}, [], (), own_text=own_text)
        return [detokenizer.push(t, i + 1 == len(tokens)) for i, t in enumerate(tokens)]

    assert "".join(stream(None)) == decode(tokens)
    assert stream(own_texts(BYTES, decode)) == stream(None)


def test_only_a_byte_level_decoder_gives_tokens_texts_of_their_own():
    assert own_texts(BYTES, BYTES.decode)(BYTES.encode("a")[0]) == "a"
    other = PreTrainedTokenizerFast(tokenizer_object=sentencepiece())
    assert own_texts(other, other.decode) is None


def sentencepiece():
    """As Llama 2's: a space is part of the next word, the first is dropped, and other characters
    are bytes.
    """
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁the", "▁lake", "▁is", "▁"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


PIECES = [[256], [257], [259], *(list(character.encode()) for character in "a東🙂\ufffd")]


@given(
    st.lists(st.sampled_from(PIECES[:-1]), min_size=1, max_size=4),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=10),
)
def test_prompt_and_output_join_to_the_whole_text(prompt, output):
    decode, (prompt, output) = (
        sentencepiece().decode,
        (list(itertools.chain(*x)) for x in (prompt, output)),
    )
    detokenizer = Detokenizer(decode, {}, prompt, ())
    shown = "".join(detokenizer.push(token, i + 1 == len(output)) for i, token in enumerate(output))
    assert decode(prompt) + shown == decode(prompt + output)


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_replacement_characters_do_not_stall_a_stream(kind):
    text = "\ufffd" * 40
    decode, tokens = (
        (BYTES.decode, BYTES.encode(text))
        if kind == "byte level"
        else (sentencepiece().decode, text.encode())
    )
    detokenizer = Detokenizer(decode, {}, [], ())
    assert len("".join(detokenizer.push(token, last=False) for token in tokens)) >= 37


@pytest.mark.parametrize(
    ("stop", "count", "text"),
    [("<end>", 3, "ab"), ("b<end>c", 4, "a"), ("bc", 4, "a"), ("<end>x", 5, "abcd")],
)
def test_a_stop_string_may_hold_a_special_token(stop, count, text):
    chain = BYTES.encode("?ab<end>cd")
    model = tiny.make_model(vocab_size=257, num_hidden_layers=1)
    for weight in model.model.layers.parameters():
        weight.zero_()
    model.model.norm.weight.fill_(1)
    model.lm_head.weight.zero_()
    # Each token names the next.
    model.lm_head.weight[chain[1:]] = model.model.embed_tokens.weight[chain[:-1]]
    chunks = list(
        Engine.from_pretrained(None, model, tokenizer=BYTES).stream([chain[:1]], 5, stop=stop)
    )
    assert (chunks[-1].completion.token_ids, "".join(chunk.text for chunk in chunks)) == (
        chain[1 : 1 + count],
        text,
    )


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([1] * 128, "128 tokens.*context"),
        ([], "empty"),
        ([48], "outside"),
        ("text", "no tokenizer"),
        (None, "a prompt is"),
    ],
)
def test_bad_prompts_are_refused_before_any_work(prompt, message):
    with pytest.raises(DraftheadError, match=message):
        Engine.from_pretrained(None, tiny.make_model()).stream([[1], prompt])
