"""Engines as they load on CUDA. Without a device, the same tests run on its stand-in."""

import pytest
import torch

import tiny
from as_gpu import HEADS, random_drafter, references, small
from drafthead.inference import Engine
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.setup import cuda_core, warm_up
from drafthead.inference.loading import load_core
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.pretrained import load_target

pytestmark = pytest.mark.gpu
SAMPLING = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3}


def core_on(model, kind, nodes):
    backend = choose_backend(load_target(model))
    config = EngineConfig(nodes, lookup=True, max_batch_size=2, prefill_chunk=64)
    return cuda_core(backend, random_drafter(model, kind, backend.target), config)


@pytest.mark.parametrize(
    ("family", "kind", "nodes"),
    [
        *(("llama", kind, 4) for kind in HEADS),
        ("mistral", "eagle3", None),
        ("gemma2", "eagle3", None),
    ],
)
def test_graphs_give_the_tokens_of_generate_and_of_plain_sampling(
    family, kind, nodes, cuda, caplog
):
    model = small(family).to(cuda)
    prompts = [[5], [1, 2, 3] * 30, [1, 2, 3] * 12]  # two share blocks
    core = core_on(model, kind, nodes)
    engine, plain = Engine(core), Engine(EngineCore(core.backend, None, EngineConfig()))
    assert tiny.ids(engine.generate(prompts, 10)) == references(model, prompts, 10)
    ours, theirs = (
        each.generate(prompts[1:], 8, logprobs=2, **SAMPLING) for each in (engine, plain)
    )
    assert tiny.ids(ours) == tiny.ids(theirs) and ours[0].cached_tokens == 80
    assert ours[0].logprobs == pytest.approx(theirs[0].logprobs, abs=1e-3)
    assert "is not used" not in caplog.text
    assert "CUDA graphs" in core.summary and ("Triton" in core.summary) == (family != "gemma2")


@pytest.mark.parametrize(("family", "drafts"), [("llama", "model"), ("qwen3_next", "lookup")])
def test_what_cannot_be_captured_runs_eagerly(family, drafts, cuda):
    model, prompts = small(family).to(cuda), [[5], [1, 2, 3] * 8]
    if drafts == "model":
        core = load_core(None, model, draft_model=small(seed=1).to(cuda), tree_nodes=3)
    else:
        core = load_core("lookup", model)
    warm_up(core)
    assert tiny.ids(Engine(core).generate(prompts, 8)) == references(model, prompts, 8)
    assert not core.runner.captured


def test_decoding_and_later_captures_survive_a_refused_capture(cuda, caplog):
    model, prompts = small("gemma2").to(cuda), tiny.random_prompts(3, 8)
    expected = references(model, prompts, 6)
    refused = load_core(None, model)

    def reads_the_device(module, inputs):
        inputs[0].sum().item()

    with model.model.norm.register_forward_pre_hook(reads_the_device):
        assert tiny.ids(Engine(refused).generate(prompts, 6)) == expected
    assert not refused.runner.captured and "the step waits for the device" in caplog.text

    later = refused.with_config()
    assert tiny.ids(Engine(later).generate(prompts, 6)) == expected
    assert later.runner.captured


def test_graphs_outlive_those_of_another_core_in_their_pool(cuda):
    model, prompts = small().to(cuda), [[1, 2], [3]]
    expected = references(model, prompts, 6)
    core = load_core(None, model)
    Engine(core).generate(prompts, 6)
    for batch_size in 1, 2:
        Engine(other := core.with_config()).generate(prompts, 6, batch_size=batch_size)
        other.runner.graphs.steps.clear()
        torch.cuda.empty_cache()
        assert tiny.ids(Engine(core).generate(prompts, 6, batch_size=batch_size)) == expected


def test_a_first_head_that_is_swapped_in_gets_the_kernels(cuda, caplog):
    model = small().to(cuda)
    core = load_core("lookup", model, tree_nodes=4)
    Engine(core).generate([[1, 2]], 4)
    core.swap_drafter(random_drafter(model, "eagle3", core.target))
    assert tiny.ids(Engine(core).generate([[1, 2]], 8)) == references(model, [[1, 2]], 8)
    assert core.drafter.kernels == core.backend.kernels and "is not used" not in caplog.text
