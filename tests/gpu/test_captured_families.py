"""Recurrent layers, experts and windows inside graphs. Without CUDA, they run on its stand-in."""

import pytest
import torch

import tiny
import tiny_vision
from as_gpu import Recording, parts, random_drafter, references, small
from drafthead.inference import Engine
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.setup import cuda_core
from drafthead.targets.backends import torch as torch_backend
from drafthead.targets.backends import torch_mlp
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.kernels.select import choose_kernels
from drafthead.targets.loading.pretrained import load_target
from fake_cuda import KERNELS
from tiny_vision import Original, asking, picture

PROMPTS = [[5], [1, 2, 3] * 25, [2, 7, 7]]  # three requests run as four


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_moe", {}),
        ("qwen3_moe", {"num_experts": 128}),  # so many that a step copies those that it needs
        ("lfm2", {}),
        ("gemma4", {}),
        ("gemma4_moe", {}),
        ("phi4_mini", {}),
    ],
)
def test_graphs_give_the_tokens_of_generate_also_behind_a_reused_prefix(family, changes, cuda):
    model = small(family, **changes).to(cuda)
    backend = choose_backend(load_target(model))
    config = EngineConfig(4, lookup=True, max_batch_size=4, prefill_chunk=64, kv_cache_tokens=400)
    core = cuda_core(backend, random_drafter(model, "eagle", backend.target), config)
    expected = references(model, PROMPTS, 10)
    done = Engine(core).generate(PROMPTS, 10)
    assert tiny.ids(done) == expected and sum(one.steps for one in done) < 27
    (again,) = Engine(core).generate(PROMPTS[1:2], 10)
    assert (again.token_ids, again.cached_tokens) == (expected[1], 64)
    assert "Triton" in core.summary and core.runner.captured and not core.target.fallbacks.dropped
    assert bool(core.runner.graphs.prefills.graphs) != bool(backend.spec.routers)


def core_of(model, kind, **settings):
    config = EngineConfig(3, True, capture=Recording, kv_cache_tokens=256, **settings)
    return EngineCore(*parts(model, kind, KERNELS), config)


def test_with_a_grouped_product_on_the_device_experts_prefill_in_a_graph(cpu_as_gpu, monkeypatch):
    for module in torch_backend, torch_mlp:
        monkeypatch.setattr(module, "groups_on_device", lambda target: True)
    model = small("qwen3_moe")
    core = core_of(model, None, max_batch_size=1)
    assert tiny.ids(Engine(core).generate(PROMPTS, 5)) == references(model, PROMPTS, 5)
    assert core.runner.graphs.prefills.graphs and not core.target.fallbacks.dropped


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_nans_in_a_neighbour_and_in_used_slots_and_blocks_reach_no_request(family, cpu_as_gpu):
    model = small(family, vocab_size=48)
    expected = references(model, PROMPTS, 8)
    unused = max(set(range(48)).difference(*PROMPTS, *expected))
    core = core_of(model, None, max_batch_size=4).with_config(lookup=False, tree_nodes=1)
    model.get_input_embeddings().weight.data[unused] = torch.nan
    core.target.watch = None
    engine = Engine(core)
    engine.generate([[unused] * 40 + [row] for row in range(4)], 8)
    cache = core.kv_cache_manager.target_cache
    dirty = cache.states or cache.windowed.buffers
    assert any(one.isnan().any() for one in dirty.values())
    assert tiny.ids(engine.generate([[unused] * 3, *PROMPTS], 8))[1:] == expected
    assert core.runner.captured and not core.target.fallbacks.dropped


@pytest.fixture(scope="module", params=["qwen3_5", "gemma3"])
def answered_on_a_cpu(request, tmp_path_factory):
    original = Original(tiny_vision.save(request.param, tmp_path_factory.mktemp("model")))
    prompts = [asking(picture(0, 64, 32), "What is it?"), asking("No image.")]
    return original.model, prompts, [original.answer(prompt)[1] for prompt in prompts]


@pytest.mark.gpu
def test_graphs_decode_behind_images_at_their_positions(answered_on_a_cpu, cuda):
    model, prompts, expected = answered_on_a_cpu
    target = load_target(model.to(cuda))
    backend = torch_backend.TorchBackend(target, choose_kernels(target))
    config = EngineConfig(4, lookup=True, max_batch_size=2, kv_cache_tokens=400)
    core = cuda_core(backend, None, config)
    assert tiny.ids(Engine(core).generate(prompts, 12)) == expected
    assert core.runner.captured and not core.target.fallbacks.dropped
