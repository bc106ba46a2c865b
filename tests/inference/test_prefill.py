"""Chunked prefill, prefixes that are copied from running requests, and the prompt's logprobs."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import tiny
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.loading.pretrained import load_target

PROMPT = tuple(tiny.random_prompts(1, longest=40)[0][:22])


def drafted_core(model, kind="eagle3", **config):
    drafter = head_drafter(tiny.random_head(model, kind).freeze(torch.float32), load_target(model))
    return tiny.core_with(model, drafter, 4).with_config(**config)


def finish(core):
    outputs = [output for _ in range(200) for output in core.step()]
    return {output.request_id: output.completion for output in outputs if output.completion}


@pytest.mark.parametrize("family", ["llama", "mistral", "longrope", "dynamic_rope", "lfm2"])
def test_chunks_and_copied_prefixes_give_the_tokens_of_transformers(family):
    model = tiny.make_model(family)
    prompts = [PROMPT[:9], PROMPT[:13], PROMPT, (*PROMPT[:7], 1, 2), PROMPT]
    engine = Engine(load_core("lookup", model, tree_nodes=3).with_config(prefill_chunk=4))
    assert tiny.ids(engine.generate(prompts, 10)) == [
        tiny.reference(model, list(prompt), 10) for prompt in prompts
    ]


def test_decode_steps_alternate_with_the_chunks_of_a_long_prompt_and_with_many_short_ones():
    core = load_core(None, tiny.make_model()).with_config(prefill_chunk=8)
    core.add(Request(0, (1,), SamplingParams(50)))
    core.step()
    core.step()
    core.add(Request(1, PROMPT, SamplingParams(1)))
    for id in range(2, 7):
        core.add(Request(id, (id,) * 4, SamplingParams(1)))
    assert [core.step()[0].request_id for _ in range(13)] == [1, 0, 1, 0, 1, 2, 0, 3, 4, 0, 5, 6, 0]


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
@pytest.mark.parametrize("source", ["running", "aborted in its prefill"])
def test_a_reused_prefix_leaves_the_drafter_as_a_whole_prefill_would(kind, source):
    core = drafted_core(tiny.make_model(), kind, prefill_chunk=8)
    core.add(Request(0, PROMPT, SamplingParams(30)))
    for _ in range(5 if source == "running" else 1):
        core.step()
    if source != "running":
        core.abort(0)
    request = Request(1, (*PROMPT[:18], 3, 3), SamplingParams(6))
    whole = core.with_config(prefill_chunk=None)
    logits = []
    for one in core, whole:
        one.add(request)
        for _ in range(9):
            if any(output.request_id == 1 and output.tokens for output in one.step()):
                break
        with torch.inference_mode():
            logits.append(one.drafter.begin([1], torch.tensor(one.runner.states[1].tokens[-1:])))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    reused, fresh = finish(core)[1], finish(whole)[1]
    assert reused == fresh
    assert (reused.cached_tokens, fresh.cached_tokens) == (17 if source == "running" else 8, 0)


def test_recurrent_state_is_copied_whole_and_its_source_goes_on():
    model = tiny.make_model("lfm2")
    core = load_core(None, model)
    expected = tiny.reference(model, list(PROMPT), 8)
    core.add(Request(0, PROMPT, SamplingParams(8)))
    core.step()
    core.add(Request(1, (*PROMPT, *expected[:2]), SamplingParams(6)))
    done = finish(core)
    assert (done[0].token_ids, done[1].token_ids) == (expected, expected[2:])
    assert done[1].cached_tokens == len(PROMPT)


@pytest.mark.parametrize("length", [1, 9, 22])
def test_the_prompts_logprobs_are_those_of_transformers_even_behind_a_cached_prefix(length):
    model = tiny.make_model()
    core = drafted_core(model, prefill_chunk=8)
    request = Request(0, PROMPT[:length], SamplingParams(1, logprobs=2))
    list(core.run([request]))
    core.add(replace(request, params=replace(request.params, prompt_logprobs=True)))
    found = [entry for _ in range(4) for output in core.step() for entry in output.prompt_logprobs]
    expected = model(torch.tensor([request.prompt])).logits[0, :-1].log_softmax(-1)
    chosen = [float(row[token]) for row, token in zip(expected, request.prompt[1:], strict=True)]
    assert [entry.chosen for entry in found] == pytest.approx(chosen, abs=1e-4)
    assert [list(entry.top) for entry in found] == expected.topk(2).indices.tolist()


def test_a_failed_prefill_ends_its_own_call_alone(monkeypatch):
    model = tiny.make_model()
    core = drafted_core(model)
    engine = Engine(core)
    running = engine.stream([[1, 2, 3]], 12)
    first = next(running)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(core.backend, "prefill", mock.Mock(side_effect=MemoryError))
        engine.generate([[1, 2, 3, 4]], 5)
    assert [chunk.token_id for chunk in (first, *running)] == tiny.reference(model, [1, 2, 3], 12)
    assert len(core.backend.cache) == 1
