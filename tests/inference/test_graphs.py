"""The captured step. Without CUDA, a recording of its operators stands in for the graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import as_gpu
import tiny
from as_gpu import Recording
from drafthead.inference import Engine
from drafthead.inference.batch import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.graphs import bucket
from drafthead.inference.spec_decode import planner
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.inference.spec_decode.tuner import Choice
from drafthead.targets.backends.hf import HFForward, HFModel
from drafthead.targets.backends.torch import GpuLlamaForward
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kernels.select import PLAIN
from drafthead.targets.loading.pretrained import load_target

KINDS = {
    "plain": None,
    "eagle3": {},
    "eagle": {},
    "medusa": {},
    "dflash": {"previous_token_rank": 4},
    "mtp": {"modules": 2},
}
SAMPLING = {
    "temperature": 0.8,
    "top_k": 5,
    "top_p": 0.9,
    "repetition_penalty": 1.2,
    "logit_bias": {1: 0.5},
}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    as_gpu.no_cpu_shortcuts(monkeypatch)


def graph_core(model, kind, capture, nodes=5, rule="match"):
    target = load_target(model)
    forward = HFForward(HFModel(target))
    if model.config.model_type in ("llama", "qwen3"):
        forward = GpuLlamaForward(target, PLAIN)
    drafter = None
    if KINDS[kind] is not None:
        drafter = head_drafter(
            tiny.random_head(model, kind, 6, **KINDS[kind]).freeze(torch.float32), target
        )
    return EngineCore(
        TreeBackend(target, forward),
        drafter,
        EngineConfig(nodes, bool(drafter), rule, capture=capture),
    )


def graph_engine(*arguments, **options):
    return Engine(graph_core(*arguments, **options))


def small(family="llama", **changes):
    return tiny.make_model(family, vocab_size=8, max_position_embeddings=1024, **changes)


@pytest.mark.parametrize(
    ("family", "kind"),
    [*(("llama", kind) for kind in KINDS), ("qwen3", "eagle3"), ("gemma2", "eagle3")],
)
def test_replays_give_the_tokens_and_the_steps_of_eager_decoding(family, kind, monkeypatch):
    model, recordings = (
        small(family, **({} if family == "gemma2" else {"num_hidden_layers": 2})),
        [],
    )
    # The last outgrows its bucket of slots, and the cache.
    prompts = [*tiny.random_prompts(5, 8), [1, 2, 3] * 80]
    engine = graph_engine(
        model, kind, lambda work: recordings.append(Recording(work)) or recordings[-1]
    )
    done = engine.generate(prompts, 24, batch_size=5)
    assert "CUDA graphs" in engine.summary and 2 <= len(recordings) <= 10
    assert tiny.ids(done) == [tiny.reference(model, prompt, 24) for prompt in prompts]
    assert (sum(one.steps for one in done) < 23 * 6) == (kind != "plain")
    monkeypatch.setattr(planner, "needs_static_shapes", lambda device: True)
    assert graph_engine(model, kind, None).generate(prompts, 24, batch_size=5) == done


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
    engine, prompts = graph_engine(model, "eagle3", Recording), [[token] * 9 for token in range(8)]
    engine.generate(prompts, [3, 3, 3, 20, 20, 20, 20, 20])  # five requests run as six
    assert tiny.ids(engine.generate(prompts, 6)) == [
        tiny.reference(model, prompt, 6) for prompt in prompts
    ]


def test_graphs_spare_half_a_prompt_and_give_way_to_a_grammar():
    model = tiny.make_model(vocab_size=257, eos_token_id=256)
    core = graph_core(model, "eagle3", Recording).with_config(prefill_chunk=4, copy_prefixes=True)
    core.target.tokenizer = tiny.byte_tokenizer()
    engine = Engine(core)
    prompts = [[1], [2], [3], [4], [5] * 3, [5] * 14]  # five run as six while the last is prefilled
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
        1 if kind == "plain" else 5,
    )


def refused(work):
    raise RuntimeError("not on this machine")


def wrong(work):
    result = work()
    result.paths.tokens.add_(1)
    return lambda: result


@pytest.mark.parametrize(("capture", "message"), [(refused, "failed"), (wrong, "is not used")])
def test_a_capture_that_fails_or_is_wrong_is_dropped_by_name(capture, message, caplog):
    model = small()
    engine = graph_engine(model, "eagle3", capture)
    assert tiny.ids(engine.generate([[1, 2]], 12)) == [tiny.reference(model, [1, 2], 12)]
    assert len(caplog.messages) == 1 and f"graph of 1 rows of 5 nodes {message}" in caplog.text
    assert ("CUDA graphs" in engine.summary) == (capture is wrong)


def test_buckets():
    assert [bucket(size) for size in range(1, 14)] == [1, 2, 3, 4, 6, 6, 8, 8, 12, 12, 12, 12, 16]
    assert [bucket(size, 256) for size in (5, 256, 257, 385)] == [256, 256, 384, 512]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("nodes", [None, 6])
@pytest.mark.parametrize(("family", "kind"), [("llama", "eagle3"), ("gemma2", "eagle3")])
def test_on_cuda(family, kind, nodes):
    model, prompts = small(family).cuda(), [*tiny.random_prompts(5, 8), [1, 2, 3] * 80]
    drafter = None
    if KINDS[kind] is not None:
        head = tiny.random_head(model, kind, 6, **KINDS[kind]).freeze(torch.float32)
        drafter = head_drafter(head, load_target(model))
    core = tiny.core_with(model, drafter, nodes, lookup=bool(drafter))
    engine, eager = (
        Engine(core),
        Engine(core.with_config(capture=None, pool=None).without_drafter()),
    )
    assert tiny.ids(engine.generate(prompts, 24, batch_size=5)) == [
        tiny.reference(model, p, 24) for p in prompts
    ]
    assert tiny.ids(engine.generate(prompts, 24, seed=1, **SAMPLING)) == tiny.ids(
        eager.generate(prompts, 24, seed=1, **SAMPLING)
    )
    assert "CUDA graphs" in engine.summary and ("Triton" in engine.summary) == (family == "llama")
