"""Chunked prefill, passes that short prompts share, and the prompt's logprobs."""

import random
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


@pytest.mark.parametrize("family", ["llama", "mistral", "longrope", "dynamic_rope", "lfm2"])
def test_chunks_and_reused_prefixes_give_the_tokens_of_transformers(family):
    model = tiny.make_model(family)
    prompts = [PROMPT[:9], PROMPT[:13], PROMPT, (*PROMPT[:7], 1, 2), PROMPT]
    engine = Engine(load_core("lookup", model, tree_nodes=3).with_config(prefill_chunk=4))
    assert tiny.ids(engine.generate(prompts, 10)) == [
        tiny.reference(model, list(prompt), 10) for prompt in prompts
    ]


def test_decode_steps_alternate_with_the_chunks_of_a_long_prompt_and_with_many_short_ones():
    core = load_core(None, tiny.make_model()).with_config(prefill_chunk=8)
    core.add([Request(0, (1,), SamplingParams(50))])
    core.step()
    tiny.step(core)
    short = [Request(id, (id,) * 4, SamplingParams(1)) for id in range(2, 7)]
    core.add([Request(1, PROMPT, SamplingParams(1)), *short])
    steps = [[output.request_id for output in tiny.step(core)] for _ in range(12)]
    assert steps == [[1], [0], [1], [0], [1], [2, 3], [0], [4, 5], [0], [6], [0], [0]]


@pytest.mark.parametrize(
    ("family", "passes"),
    [("llama", [4]), ("gemma2", [2, 2]), ("gpt2", [2, 2]), ("lfm2", [4]), ("qwen3_next", [1] * 6)],
)
def test_short_prompts_share_a_pass_unless_that_computes_much_padding(family, passes):
    model = tiny.make_model(family, max_position_embeddings=128)
    core = drafted_core(model)
    prompts = [random.Random(length).choices(range(48), k=length) for length in (3, 12, 60, 50)]
    core.add(Request(id, tuple(prompt), SamplingParams(5)) for id, prompt in enumerate(prompts))
    assert [len(tiny.step(core)) for _ in passes] == passes
    done = tiny.finish(core)
    assert [done[id].completion.token_ids for id in range(4)] == [
        tiny.reference(model, prompt, 5) for prompt in prompts
    ]


def test_a_failure_in_a_shared_pass_ends_only_the_request_that_causes_it(monkeypatch):
    model = tiny.make_model()
    core = drafted_core(model)
    forward = core.backend.forward

    def failing(tokens, layout, *rest):
        if tokens.shape[1] > 8:
            raise MemoryError
        return forward(tokens, layout, *rest)

    monkeypatch.setattr(core.backend, "forward", failing)
    core.add([Request(0, (1, 2), SamplingParams(5)), Request(1, PROMPT, SamplingParams(5))])
    done = tiny.finish(core)
    assert done[0].completion.token_ids == tiny.reference(model, [1, 2], 5)
    assert isinstance(done[1].error, MemoryError) and tiny.is_idle(core)


@pytest.mark.parametrize("length", [1, 9, 22])
def test_the_prompts_logprobs_are_those_of_transformers_even_behind_a_cached_prefix(length):
    model = tiny.make_model()
    core = drafted_core(model, prefill_chunk=8)
    request = Request(0, PROMPT[:length], SamplingParams(1, logprobs=2))
    list(core.run([request]))
    core.add([replace(request, params=replace(request.params, prompt_logprobs=True))])
    found = [
        entry for _ in range(4) for output in tiny.step(core) for entry in output.prompt_logprobs
    ]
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
    assert tiny.is_idle(core)
