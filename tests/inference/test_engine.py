"""What an application needs from `Engine`: threads, streams, and prompts as clients send them."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from unittest import mock

import pytest
import torch

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.loading import load_core


@pytest.fixture
def core(toy_head):
    return load_core(toy_head, device="cpu")


@pytest.fixture
def batches(core):
    """The size of each decode step's batch so far."""
    sizes, verify = [], core.backend.verify
    core.backend.verify = lambda batch, *rest: (
        sizes.append(len(batch.sequences)) or verify(batch, *rest)
    )
    return sizes


def test_threads_share_the_batch_and_get_what_they_would_alone(core, batches):
    engine, plain = Engine(core), Engine(core.without_drafter())
    calls = [
        {
            "prompts": tiny.random_prompts(2, 12, seed=n),
            "max_new_tokens": 10 + n % 20,
            "temperature": n % 3 / 2,
            "seed": n,
        }
        for n in range(60)
    ]
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda call: tiny.ids(engine.generate(**call)), calls, timeout=120))
    assert outputs == [tiny.ids(plain.generate(**call)) for call in calls]
    assert max(batches) > 2
    assert tiny.is_idle(core)


def test_open_streams_share_the_batch_and_wait_for_their_reader(core, batches):
    engine, prompts = Engine(core), [[1, 2], [4, 5, 6], [3]]
    expected = [tiny.reference(core.target.model, prompt, 30) for prompt in prompts]
    first, second, paused = (engine.stream([prompt], 30) for prompt in prompts)
    opening = next(paused)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert [
        [chunk.token_id for chunk in own] for own in zip(*zip_longest(first, second), strict=True)
    ] == expected[:2]
    assert max(batches) == 3
    assert [chunk.token_id for chunk in [opening, *paused]] == expected[2]


def test_a_long_call_keeps_to_its_batch_size_and_lets_a_later_one_in(core, batches):
    engine = Engine(core)
    long = engine.stream(tiny.random_prompts(500, 12), 20, batch_size=3)
    next(long)
    engine.generate([[1]], 20)
    assert max(batches) == 4 and len(batches) < 20


@pytest.mark.parametrize("way", ["closed", "dropped", "collected in a step"])
def test_a_stream_that_is_let_go_frees_its_requests(core, way):
    engine = Engine(core)
    held = [engine.stream(tiny.random_prompts(40, 12), 30)]
    next(chunk for chunk in held[0] if chunk.index == 2)
    assert len(core.scheduler.running) == 16
    if way == "closed":
        held[0].close()
    elif way == "dropped":
        held.clear()
    else:
        held.append(held)  # a cycle, which only the collector frees
        del held
        verify = core.backend.verify
        core.backend.verify = lambda *arguments: (gc.collect(), verify(*arguments))[1]
        assert tiny.ids(engine.generate([[1]], 3)) == [tiny.reference(core.target.model, [1], 3)]
    assert tiny.is_idle(core)


def test_a_failed_step_fails_the_calls_that_shared_it_and_no_later_one(core, monkeypatch):
    engine = Engine(core)
    running, unstarted = engine.stream([[1]], 30), engine.stream([[2]], 5)
    next(running)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(core.backend, "verify", mock.Mock(side_effect=MemoryError("no room")))
        engine.generate([[3]], 5)
    with pytest.raises(RuntimeError, match="no room"):
        list(running)
    assert [chunk.token_id for chunk in unstarted] == tiny.reference(core.target.model, [2], 5)


def test_a_dict_is_read_as_the_message_or_the_encoding_that_it_is(chat_model):
    engine = Engine.from_pretrained(None, chat_model, device="cpu")
    encoding = engine.tokenizer("u:Hi<end>a:")
    (expected,) = engine.generate(["Hi"], 6)
    assert expected.prompt_tokens == len(encoding["input_ids"])
    assert (
        engine.generate({"role": "user", "content": "Hi"}, 6)
        == engine.generate(encoding, 6)
        == [expected]
    )
    assert engine.generate([encoding, encoding], 6) == [expected] * 2
    with pytest.raises(DraftheadError):
        engine.generate({"question": "Hi"})


@pytest.mark.parametrize(("side", "kind"), [("left", "pt"), ("right", None)])
def test_a_padded_batch_is_read_without_its_padding(chat_model, side, kind):
    engine, texts = Engine.from_pretrained(None, chat_model, device="cpu"), ["a", "a longer text"]
    engine.tokenizer.pad_token = "<end>"
    padded = engine.tokenizer(texts, padding=True, padding_side=side, return_tensors=kind)
    expected = tiny.ids(engine.generate([engine.tokenizer.encode(text) for text in texts], 6))
    assert tiny.ids(engine.generate(padded, 6)) == expected


def test_likely_slips_are_named(chat_model):
    with pytest.warns(UserWarning, match="they are ordinary text"):
        Engine.from_pretrained(None, chat_model, device="cpu").generate("u:Hi<end>a:", 1)
    with pytest.raises(DraftheadError, match="A model goes in target="):
        Engine.from_pretrained(tiny.make_model())


def test_a_target_alone_gets_a_drafter_and_a_bias_takes_openais_keys(toy_model):
    engine = Engine.from_pretrained(target=toy_model)
    assert "prompt lookup" in engine.summary
    assert engine.generate([[1]], 2, logit_bias={"5": 100})[0].token_ids == [5, 5]
    by_model = Engine.from_pretrained(target=toy_model, draft_model=toy_model)
    assert (
        by_model.summary == Engine.from_pretrained(None, toy_model, draft_model=toy_model).summary
    )


def test_a_tokenizer_may_be_named(chat_model, toy_model, tmp_path):
    assert len(Engine.from_pretrained(None, chat_model, tokenizer=toy_model).tokenizer) == 12
    with pytest.raises(DraftheadError, match="there is no tokenizer at"):
        Engine.from_pretrained(None, chat_model, tokenizer=tmp_path)


def test_the_chat_templates_arguments_reach_it():
    template = (
        "{{ mood }}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        + tiny.CHAT_TEMPLATE
    )
    model, tokenizer = tiny.make_model(vocab_size=257), tiny.byte_tokenizer(template)
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "{"},
    ]
    (done,) = Engine.from_pretrained(None, model, tokenizer=tokenizer).generate(
        [messages],
        8,
        tools=[{"type": "function", "function": {"name": "look"}}],
        chat_template_kwargs={"mood": "calm "},
        continue_final_message=True,
    )
    prompt = tokenizer.encode("calm looku:Hi<end>a:{")
    assert (done.prompt_tokens, done.token_ids) == (len(prompt), tiny.reference(model, prompt, 8))


def test_an_unknown_keyword_is_named_with_a_suggestion(core, toy_model):
    with pytest.raises(DraftheadError, match=r"keyword max_tokens\. Did you mean max_new_tokens"):
        Engine(core).generate([[1]], max_tokens=3)
    with pytest.raises(DraftheadError, match=r"keyword tree_node\. Did you mean tree_nodes"):
        Engine.from_pretrained(None, toy_model, tree_node=3)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("in_step", [False, True])
def test_a_forked_process_generates_or_is_told_why_it_cannot(core, in_step):
    engine, verify, statuses = Engine(core), core.backend.verify, []
    expected = engine.generate([[1, 2]], 5)

    def fork():
        core.backend.verify = verify
        if pid := os.fork():
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            return
        signal.alarm(60)
        try:
            os._exit(int(engine.generate([[1, 2]], 5) != expected))
        except DraftheadError as error:
            os._exit(2 if "forked in the middle of a step" in str(error) else 1)
        finally:
            os._exit(1)

    if in_step:
        core.backend.verify = lambda *arguments: (fork(), verify(*arguments))[1]
        assert engine.generate([[1, 2]], 5) == expected
    else:
        fork()
    assert statuses == [2 if in_step else 0]
