"""Output is cut exactly where plain decoding cuts it, and a stream never shows what it must take back."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.detokenizer import Detokenizer

PROMPT = [5, 6, 7]
drafters = pytest.mark.parametrize("ranks", [(0,), (None,)], ids=["perfect", "always wrong"])
BYTES = tiny.byte_tokenizer()


@drafters
@pytest.mark.parametrize("family", ["gpt2", "mpt"])  # neither has anything past its last position
def test_eos_cap_and_end_of_context(family, ranks):
    model = tiny.make_model(family, max_position_embeddings=18, max_seq_len=18, initializer_range=0.6)
    full = tiny.reference(model, PROMPT, 15)
    engine = tiny.engine_with(model, tiny.Scripted([PROMPT + full], 48, ranks))
    for place, cap in itertools.product([*range(0, 15, 2), None], [1, 2, 4, 7, 15, 99]):
        eos = [] if place is None else [full[place], full[-1]]
        expected = tiny.reference(model, PROMPT, min(cap, 15), eos_token_id=eos or None, pad_token_id=0)
        chunks = list(engine.stream([PROMPT], cap, eos_token_id=eos))
        done = chunks[-1].completion
        assert [chunk.token_id for chunk in chunks] == done.token_ids == expected
        assert done.finish_reason == ("stop" if expected[-1] in eos else "length")
        assert not any(chunk.completion for chunk in chunks[:-1])
    assert (done.steps, sum(chunk.drafted for chunk in chunks)) == ((3, 12) if ranks == (0,) else (14, 0))


@drafters
def test_stop_strings_in_the_middle_of_a_path(ranks):
    model, tokenizer = tiny.make_model(), tiny.word_tokenizer(48)
    full = tiny.reference(model, PROMPT, 20)
    text = tokenizer.decode(full)
    engine = tiny.engine_with(model, tiny.Scripted([PROMPT + full], 48, ranks), tokenizer=tokenizer)
    for start in range(0, len(text) - 6, 3):
        stop = text[start : start + 6]
        count = next(n for n in range(21) if stop in tokenizer.decode(full[:n]))
        chunks = list(engine.stream([PROMPT], 20, stop=["never", stop]))
        done = chunks[-1].completion
        assert (done.token_ids, done.finish_reason) == (full[:count], "stop")
        assert "".join(chunk.text for chunk in chunks) == done.text == text[: text.index(stop)]


@given(st.text("ab é東🙂\ufffd", max_size=20), st.lists(st.text("ab東🙂", min_size=1, max_size=3), max_size=2))
def test_a_stream_has_whole_characters_and_nothing_of_a_stop_string(text, stops):
    tokens, transcript, shown = BYTES.encode(text), Detokenizer(BYTES.decode, stops), ""
    for place, token in enumerate(tokens):
        shown += transcript.push(token, last=place + 1 == len(tokens))
        assert text.startswith(shown)
        if transcript.stopped:
            break
    read = next((text[:n] for n in range(len(text)) if any(stop in text[:n] for stop in stops)), text)
    assert shown == transcript.text == read[: min((read.index(s) for s in stops if s in read), default=len(read))]


@given(st.lists(st.integers(0, 256), min_size=1, max_size=20))
def test_any_tokens_stream_to_what_decode_gives(tokens):
    def decode(ids):
        return BYTES.decode(ids, skip_special_tokens=True)

    transcript = Detokenizer(decode, ())
    assert "".join(transcript.push(t, i + 1 == len(tokens)) for i, t in enumerate(tokens)) == decode(tokens)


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
