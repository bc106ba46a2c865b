"""The captured step. Without CUDA, a recording of its operators stands in for the graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tiny
from as_gpu import Recording, parts, random_drafter, references, small
from drafthead.inference import Engine
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.graphs import bucket
from drafthead.inference.spec_decode import planner
from drafthead.inference.spec_decode.tuner import Choice
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.pretrained import load_target

pytestmark = pytest.mark.usefixtures("cpu_as_gpu")
KINDS = [None, "eagle3", "eagle", "medusa", "dflash", "mtp"]
SAMPLING = {
    "temperature": 0.8,
    "top_k": 5,
    "top_p": 0.9,
    "repetition_penalty": 1.2,
    "logit_bias": {1: 0.5},
}


def graph_core(model, kind, capture, nodes=5, rule="match"):
    if model.config.model_type in ("llama", "qwen3"):
        backend, drafter = parts(model, kind)
    else:
        backend = choose_backend(load_target(model))
        drafter = random_drafter(model, kind, backend.target)
    config = EngineConfig(nodes, bool(kind), acceptance=rule, capture=capture, kv_cache_tokens=999)
    return EngineCore(backend, drafter, config)


def graph_engine(*arguments, **options):
    return Engine(graph_core(*arguments, **options))


@pytest.mark.parametrize(
    ("family", "kind"),
    [*(("llama", kind) for kind in KINDS), ("qwen3", "eagle3"), ("gemma2", "eagle3")],
)
def test_replays_give_the_tokens_and_the_steps_of_eager_decoding(family, kind, monkeypatch):
    model, recordings = small(family), []
    prompts = [*tiny.random_prompts(3, 8), [1, 2, 3] * 75]  # the last outgrows its bucket of slots
    engine = graph_engine(
        model, kind, lambda work: recordings.append(Recording(work)) or recordings[-1]
    )
    done = engine.generate(prompts, 20, batch_size=3)
    assert "CUDA graphs" in engine.summary and 2 <= len(recordings) <= 10
    assert "without" not in engine.summary
    assert tiny.ids(done) == references(model, prompts, 20)
    assert (sum(one.steps for one in done) < 19 * 4) == bool(kind)
    monkeypatch.setattr(planner, "needs_static_shapes", lambda device: True)
    assert graph_engine(model, kind, None).generate(prompts, 20, batch_size=3) == done


@pytest.mark.parametrize("rule", ["match", "ratio"])
def test_replays_sample_as_eager_decoding_does(rule):
    model, prompts = small(), tiny.random_prompts(3, 8)
    captured, eager = (
        graph_engine(model, "eagle3", capture, rule=rule) for capture in (Recording, None)
    )
    for seed in 1, 2:
        outputs = [
            tiny.ids(engine.generate(prompts, 12, seed=seed, **SAMPLING))
            for engine in (captured, eager)
        ]
        assert outputs[0] == outputs[1]
    assert "CUDA graphs" in captured.summary


def test_other_values_of_the_same_settings_need_no_other_graph():
    model, recordings = small(), []
    captured = graph_engine(
        model, "eagle3", lambda work: recordings.append(Recording(work)) or recordings[-1]
    )
    plain = Engine.from_pretrained(None, model)
    for number in range(3):
        settings = {
            "temperature": [0.5 + number, 0],
            "top_p": 0.9 - number / 10,
            "top_k": 5 + number,
            "seed": number,
        }
        settings |= {"logit_bias": {number: 2.0}, "presence_penalty": 0.1 + number, "logprobs": 2}
        ours, theirs = (
            engine.generate([[1, 2], [3]], [12, 4], **settings) for engine in (captured, plain)
        )
        assert tiny.ids(ours) == tiny.ids(theirs)
        assert ours[0].logprobs == pytest.approx(theirs[0].logprobs, abs=1e-4)
    assert len(recordings) == 2  # for two requests, and for one


def test_a_graphs_padding_spares_the_caches_of_ended_requests():
    model = small()
    engine, prompts = graph_engine(model, "eagle3", Recording), [[token] * 17 for token in range(8)]
    engine.generate(prompts, [3, 3, 3, 20, 20, 20, 20, 20])  # five requests run as eight
    again = engine.generate(prompts, 6)
    assert tiny.ids(again) == references(model, prompts, 6)
    assert {one.cached_tokens for one in again} == {16}


def test_graphs_spare_half_a_prompt_and_give_way_to_a_grammar():
    model = tiny.make_model(vocab_size=257, eos_token_id=256)
    core = graph_core(model, "eagle3", Recording).with_config(prefill_chunk=4)
    core.target.tokenizer = tiny.byte_tokenizer()
    engine = Engine(core)
    prompts = [
        [1],
        [2],
        [3],
        [4],
        [5] * 3,
        [5] * 14,
    ]  # five run as eight while the last is prefilled
    free = engine.stream(prompts, 14)
    chunks = [next(free) for _ in range(30)]
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "forced"}}}
    assert engine.generate([[6]], 14, response_format=schema)[0].text == '"forced"'
    found = {
        chunk.index: chunk.completion.token_ids for chunk in [*chunks, *free] if chunk.completion
    }
    assert found == {
        index: tiny.reference(model, prompt, 14) for index, prompt in enumerate(prompts)
    }
    assert core.runner.captured


def test_tuned_graphs_switch_between_drafting_and_pausing():
    model, prompts = small(), tiny.random_prompts(4, 8)
    core, shapes = (
        graph_core(model, "eagle3", Recording, nodes=None),
        iter([(4, 2), (1, 0), (4, 0), (1, 0), (2, 1)] * 99),
    )
    core.runner.planner.tuner.choose = lambda *_: Choice(*next(shapes))
    outputs = tiny.ids(Engine(core).generate(prompts, 30, batch_size=3))
    assert outputs == [tiny.reference(model, prompt, 30) for prompt in prompts]
    assert core.runner.captured


@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_the_step_runs_on_the_meta_device(kind):
    works = []
    core = graph_core(small(), kind, lambda work: works.append(work) or Recording(work))
    Engine(core).generate([[1, 2, 3]], 2, logprobs=2, **SAMPLING)

    class OnMeta(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
            return operator(
                *args, **kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {})
            )

    with OnMeta():
        accepted = works[0]()
    assert accepted.paths.tokens.is_meta and accepted.paths.tokens.shape == (
        1,
        1 if kind is None else 5,
    )


def refused(work):
    raise RuntimeError("not on this machine")


def no_room(work):
    raise torch.OutOfMemoryError("CUDA out of memory")


def wrong(work):
    result = work()
    result.paths.tokens.add_(1)
    return lambda: result


def frozen(work):
    """Is right on the inputs of its capture, and on no others."""
    result = work()
    return lambda: result


def not_a_number(work):
    def replay():
        result = work()
        result.hidden_states.fill_(torch.nan)
        return result

    return replay


@pytest.mark.parametrize("broken", [refused, no_room, wrong, frozen, not_a_number])
@pytest.mark.parametrize("rows", [2, 1])
def test_a_graph_that_fails_or_is_wrong_is_dropped_alone_and_by_name(broken, rows, caplog):
    model, prompts = small(), [[1, 2], [3]]
    captures = iter([broken, Recording] if rows == 2 else [Recording, broken])
    core = graph_core(model, "eagle3", lambda work: next(captures)(work))
    ours, plain = (
        engine.generate(prompts, [8, 24], temperature=2, seed=0)
        for engine in (Engine(core), Engine.from_pretrained(None, model))
    )
    assert tiny.ids(ours) == tiny.ids(plain)
    assert len(caplog.messages) == 1 and f"graph of {rows} rows of 5 nodes is not" in caplog.text
    # If the very first capture is refused, the family's forward is at fault.
    assert core.runner.captured == ((broken, rows) != (refused, 2))


def test_buckets():
    assert [bucket(size) for size in range(1, 14)] == [1, 2, 3, 4, 6, 6, 8, 8, 12, 12, 12, 12, 16]
    assert [bucket(size, 256) for size in (5, 256, 257, 385)] == [256, 256, 384, 512]


@pytest.mark.parametrize("kind", [None, "eagle3"])
def test_a_prediction_gets_long_chains_in_graphs(kind, monkeypatch):
    monkeypatch.setattr(planner.CostModel, "record", lambda *_: None)  # which goes by the clock
    model, prompts = small("llama"), tiny.random_prompts(2, 8)
    expected = references(model, prompts, 60)
    engine = graph_engine(model, kind, Recording, nodes=None)
    done = engine.generate(prompts, 60, prediction=expected)
    assert tiny.ids(done) == expected and max(one.steps for one in done) < 59 / 8
    assert "CUDA graphs" in engine.summary and "without" not in engine.summary
