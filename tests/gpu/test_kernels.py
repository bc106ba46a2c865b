"""Each Triton kernel's values: in the interpreter, or on CUDA where there is a device."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tiny
from as_gpu import interpreted
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling import noise
from drafthead.inference.sampling.sampler import Sampler, SamplingState
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.kernels import reference, select
from drafthead.targets.kernels.select import REFERENCE, TRITON, Kernels, choose_kernels
from drafthead.targets.kernels.triton import launch
from drafthead.targets.kv_cache.batch import StaticBatch
from drafthead.targets.kv_cache.cache import KVCache
from drafthead.targets.kv_cache.layout import AttentionLayout, causal
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.objective.kernels import gradient_tolerance
from drafthead.training.recipe import TrainRecipe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = (
    torch.bfloat16 if torch.cuda.is_available() else torch.float16
)  # the interpreter has no other


def on_triton(test):
    needs_triton = pytest.mark.skipif(not select.has_triton(DEVICE), reason="needs Triton")
    return pytest.mark.gpu(needs_triton(test))


in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)


def assert_close(got, expected):
    allowed = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}[got.dtype]
    torch.testing.assert_close(got.float(), expected.float(), atol=allowed, rtol=allowed)


@on_triton
@in_each_dtype
@pytest.mark.parametrize("windowed", [False, True])
def test_attention_sees_the_text_and_the_path_and_nothing_else(dtype, windowed):
    torch.manual_seed(0)
    starts = torch.tensor([[190], [0], [5]])  # the first tree lies across two blocks and two tiles
    tables = torch.zeros(3, 13, dtype=torch.int32)
    tables[0], tables[1:, 0] = torch.randperm(13) + 3, torch.tensor([2, 1])
    mask = Tree(torch.zeros(3, 4), torch.tensor([[0, 0, 0, 2]] * 3)).mask[:, 1:]
    # The windows of the last two nodes begin at the root, and after it.
    first = starts - torch.tensor([70, 0, -1]) if windowed else torch.zeros(3, 3, dtype=torch.long)
    query = torch.randn(3, 3, 6, 24).to(dtype)
    cache = torch.full((16, 4, 16, 24), torch.nan, dtype=dtype)
    expected = torch.empty(3, 3, 6, 24)
    for row, start in enumerate(starts[:, 0].tolist()):
        own = torch.randn(4, start + 4, 24).to(dtype)
        for slot in range(start + 4):
            cache[tables[row, slot // 16], :, slot % 16] = own[:, slot]
        for slot in range(min(int(first[row].min()), start)):  # released behind the window
            cache[tables[row, slot // 16], :, slot % 16] = torch.nan
        for node in range(3):
            path = [*range(start), *(start + mask[row, node].nonzero()[:, 0])]
            seen = path[max(first[row, node], 0) :]
            keys, values = own[:, seen].float().repeat_interleave(3, 0).chunk(2)
            weights = (keys @ query[row, node, :, :, None].float() / 24**0.5).softmax(1)
            expected[row, node] = (weights * values).sum(1)
    query, cache, tables, starts, mask, first = (
        x.to(DEVICE) for x in (query, cache, tables, starts, mask, first)
    )
    layout = AttentionLayout(StaticBatch(KVCache(15), starts, tables), mask)
    for kernels in TRITON, REFERENCE:
        attend = kernels.paged_attention(
            layout.through(71 * windowed), mask, first if windowed else None
        )
        assert_close(attend(query, cache).cpu(), expected)


@on_triton
def test_a_cache_of_more_than_two_billion_elements():
    x = torch.randn(1, 2, 8, 128, dtype=HALF, device=DEVICE)
    last = (1 << 18) + 1
    memory = KVCache(last)
    cache = memory.buffer(0, x, 4)  # a CPU's takes up memory only where it is written to
    starts, tables = torch.tensor([[[0]], [[last]]], device=DEVICE)
    layout = AttentionLayout(StaticBatch(memory, starts, tables.int()), causal(1, 2, DEVICE))
    settings = reference.Rope(torch.ones(64, device=DEVICE), value_heads=2)
    out = launch.rope(x, layout.positions, settings, reference.CacheWrite(cache, *layout.new_slots))
    assert torch.equal(cache[last, :, :2], out[0, :, 4:].transpose(0, 1))
    got, expected = (
        kernels.paged_attention(layout, layout.mask, None)(out[:, :, :4], cache)
        for kernels in (TRITON, REFERENCE)
    )
    assert_close(got, expected)


@on_triton
@in_each_dtype
@torch.inference_mode()
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma4"])
def test_the_kernels_pass_their_trials_and_give_the_hidden_states_of_transformers(family, dtype):
    model = tiny.make_model(family, num_key_value_heads=1).to(DEVICE, dtype)
    target = load_target(model)
    assert choose_kernels(target) == TRITON
    got = tiny.prefill(TorchBackend(target, TRITON), [3, 9, 4], (1, 2, 3, 4))[
        0
    ].hidden_states.float()
    states = model(torch.tensor([[3, 9, 4]], device=DEVICE), output_hidden_states=True)
    expected = torch.cat(states.hidden_states[1:], -1).float()
    assert (got - expected).norm() / expected.norm() < (1e-5 if dtype == torch.float32 else 0.05)


@on_triton
@in_each_dtype
def test_sampling_keeps_and_draws_the_tokens_that_torch_does(dtype):
    size = 4200  # more than a block
    settings = [
        SamplingParams(),
        SamplingParams(temperature=0.7, top_k=7, seed=-3),
        SamplingParams(temperature=1.5, top_p=0.6, seed=2**62),
        SamplingParams(temperature=2, top_k=90, top_p=0.9, min_p=0.2),
        SamplingParams(temperature=1e-9, top_p=1e-9),
    ]
    states = [SamplingState(Request(0, (0,), params), size, DEVICE) for params in settings]
    states[2].extend([0] * 9)
    logits = 3 * torch.randn(5, 1, size, generator=torch.Generator().manual_seed(0))
    logits[1] = logits[1].round() - 30  # negative, with ties at the cut
    logits[..., ::5] = -torch.inf
    logits = logits.to(DEVICE, dtype)
    tree = Tree.chain(torch.zeros(5, 1, dtype=torch.long, device=DEVICE))
    tree.depths = tree.depths + 2
    fused, unfused = (Sampler(states, size, DEVICE, fused) for fused in (True, False))
    torch.testing.assert_close(fused.process(logits), unfused.process(logits))
    assert torch.equal(fused.sample(logits, tree), unfused.sample(logits, tree))
    keys = fused.inputs["keys"]
    tokens = torch.arange(0, 150_000, 147, device=DEVICE)
    expected = noise.gumbel(keys[:, 0], noise.Stream.DRAFT, keys[:, 1:] + 3, tokens)
    torch.testing.assert_close(
        launch.gumbel(keys, noise.Stream.DRAFT, 3, tokens), expected, atol=1e-5, rtol=1e-5
    )


@interpreted
def test_every_kernel_compiles_within_a_consumer_cards_memory_and_hardly_spills(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len({line.split()[0] for line in done.stdout.splitlines()}) == 7


def ignores_the_window(layout, mask, first):
    return reference.paged_attention(layout, mask, None)


def wrong_for_32_lines(layout, mask, first):
    attend = reference.paged_attention(layout, mask, first)
    return lambda query, cache: attend(query, cache) * (1 + (16 < 2 * query.shape[1] <= 32))


@pytest.mark.parametrize(
    "attention", [ignores_the_window, wrong_for_32_lines, lambda *_: lambda x, _: x * torch.nan]
)
def test_a_kernel_that_is_wrong_or_fails_is_dropped_by_name(attention, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no compiler")

    def add_norm(*arguments):
        return reference.add_norm(*arguments)

    broken = Kernels(add_norm, fail, lambda x: 1.1 * reference.silu_mul(x), attention)
    monkeypatch.setattr(select, "TRITON", broken)
    monkeypatch.setattr(select, "has_triton", lambda device: True)
    assert choose_kernels(load_target(tiny.make_model())) == replace(REFERENCE, add_norm=add_norm)
    names = [message.split()[3] for message in caplog.messages]
    assert names == ["rope", "silu_mul", "paged_attention"]


@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('high')",
    ],
)
def test_a_float32_target_loads_however_tf32_was_turned_on(setting):
    cuda = torch.device("cuda")
    assert select.exact_float32(cuda)
    try:
        exec(setting)
        assert not select.exact_float32(cuda)
        assert gradient_tolerance(TrainRecipe(precision="float32"), cuda) > 0.01
        choose_backend(load_target(tiny.make_model()))
    finally:
        torch.set_float32_matmul_precision("highest")
        for owner in torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul:
            owner.fp32_precision = "none"


def test_joined_weights_are_held_once_and_a_callers_model_is_left_alone(cpu_as_gpu):
    def stored_bytes():
        return sum(
            {
                w.untyped_storage().data_ptr(): w.untyped_storage().nbytes()
                for w in model.parameters()
            }.values()
        )

    model = tiny.make_model("qwen2")
    target = load_target(model)
    before = stored_bytes()
    expected = model(torch.tensor([[1, 2]])).logits[:, -1:]
    TorchBackend(target)
    target.check_unchanged()
    target.watch = None
    for backend in [TorchBackend(target) for _ in range(2)]:
        joined = backend._layers[0]._inputs.keywords["weight"]
        assert joined.data_ptr() == model.model.layers[0].self_attn.q_proj.weight.data_ptr()
        assert_close(tiny.prefill(backend, [1, 2])[0].logits, expected)
    assert stored_bytes() == before
