"""Each Triton kernel's values: in the interpreter, or on CUDA where there is a device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny
from as_gpu import interpreted, needs_cuda
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling import noise
from drafthead.inference.sampling.sampler import Sampler, SamplingState
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.torch import GpuLlamaForward
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kernels import reference as plain
from drafthead.targets.kernels import select as checked
from drafthead.targets.kernels.triton import launch as gpu
from drafthead.targets.kv_cache.paged import PAGE
from drafthead.targets.loading.pretrained import load_target

everywhere = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        *(
            pytest.param("cpu", dtype, marks=interpreted)
            for dtype in (torch.float32, torch.float16)
        ),
        *(
            pytest.param("cuda", dtype, marks=needs_cuda)
            for dtype in (torch.float32, torch.bfloat16)
        ),
    ],
)


def assert_close(got, expected):
    allowed = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}[got.dtype]
    torch.testing.assert_close(got.float(), expected.float(), atol=allowed, rtol=allowed)


@everywhere
@pytest.mark.parametrize("windowed", [False, True])
def test_attention_sees_the_text_and_the_path_and_nothing_else(device, dtype, windowed):
    torch.manual_seed(0)
    starts = torch.tensor([[3 * PAGE - 2], [0], [5]])  # the first tree lies across two pages
    tables = torch.tensor([[4, 1, 6, 2], [5, 0, 0, 0], [3, 0, 0, 0]], dtype=torch.int32)
    mask = Tree(torch.zeros(3, 4), torch.tensor([[0, 0, 0, 2]] * 3)).mask[:, 1:]
    first = (starts - torch.tensor([70, 2, 0])) if windowed else torch.zeros(3, 3, dtype=torch.long)
    query = torch.randn(3, 3, 6, 24).to(dtype)
    cache = torch.full((4, 7 * PAGE, 24), torch.nan, dtype=dtype)
    expected = torch.empty(3, 3, 6, 24)
    for row, start in enumerate(starts[:, 0].tolist()):
        own = torch.randn(4, start + 4, 24).to(dtype)
        cache[
            :, [int(tables[row, slot // PAGE]) * PAGE + slot % PAGE for slot in range(start + 4)]
        ] = own
        for node in range(3):
            seen = [
                *range(max(first[row, node], 0), start),
                *(start + mask[row, node].nonzero()[:, 0]),
            ]
            keys, values = own[:, seen].float().repeat_interleave(3, 0).chunk(2)
            weights = (keys @ query[row, node, :, :, None].float() / 24**0.5).softmax(1)
            expected[row, node] = (weights * values).sum(1)
    inputs = [x.to(device) for x in (query, cache, tables, starts, mask)]
    for attend in gpu.attend_pages, plain.attend_pages:
        assert_close(attend(*inputs, first.to(device) if windowed else None).cpu(), expected)


@needs_cuda
def test_a_cache_of_more_than_two_billion_elements():
    cache = torch.zeros(4, 1 << 23, 128, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(1, 2, 8, 128, dtype=torch.bfloat16, device="cuda")
    slots = torch.tensor([[0, 1]], device="cuda")
    write = plain.CacheWrite(cache, slots + (1 << 23) - PAGE)
    out = gpu.rope(x, slots, plain.Rope(torch.ones(64, device="cuda"), value_heads=2), write)
    assert torch.equal(cache[:, write.slots[0]], out[0, :, 4:].transpose(0, 1))
    mask = torch.ones(1, 2, 2, dtype=torch.bool, device="cuda")
    inputs = out[:, :, :4], cache, (write.slots[:, :1] // PAGE).int(), slots[:, :1], mask, None
    assert_close(gpu.attend_pages(*inputs), plain.attend_pages(*inputs))


@everywhere
@torch.inference_mode()
def test_the_glue_passes_its_check_and_gives_the_hidden_states_of_transformers(device, dtype):
    model = tiny.make_model("qwen3", num_hidden_layers=2).to(device, dtype)
    target = load_target(model)
    assert checked.checked_kernels(target) == checked.TRITON
    backend = TreeBackend(target, GpuLlamaForward(target, checked.TRITON))
    got = backend.prefill(0, [3, 9, 4], 0, (1, 2)).hidden_states.float()
    states = model(
        torch.tensor([[3, 9, 4]], device=device), output_hidden_states=True
    ).hidden_states
    expected = torch.cat(states[1:], -1).float()
    assert (got - expected).norm() / expected.norm() < (1e-5 if dtype == torch.float32 else 0.05)


@everywhere
def test_sampling_keeps_and_draws_the_tokens_that_torch_does(device, dtype):
    size = 4200  # more than a block
    settings = [
        SamplingParams(),
        SamplingParams(temperature=0.7, top_k=7, seed=-3),
        SamplingParams(temperature=1.5, top_p=0.6, seed=2**62),
        SamplingParams(temperature=2, top_k=90, top_p=0.9, min_p=0.2),
        SamplingParams(temperature=1e-9, top_p=1e-9),
    ]
    states = [SamplingState(Request(0, (0,), params), size, device) for params in settings]
    states[2].extend([0] * 9)
    logits = 3 * torch.randn(5, 1, size, generator=torch.Generator().manual_seed(0))
    logits[1] = logits[1].round() - 30  # negative, with ties at the cut
    logits[..., ::5] = -torch.inf
    logits = logits.to(device, dtype)
    tree = Tree.chain(torch.zeros(5, 1, dtype=torch.long, device=device))
    tree.depths = tree.depths + 2
    fused, unfused = (Sampler(states, size, device, fused) for fused in (True, False))
    torch.testing.assert_close(fused.process(logits), unfused.process(logits))
    assert torch.equal(fused.sample(logits, tree), unfused.sample(logits, tree))
    keys = fused.inputs["keys"]
    tokens = torch.arange(0, 150_000, 147, device=device)
    expected = noise.gumbel(keys[:, 0], noise.Stream.DRAFT, keys[:, 1:] + 3, tokens)
    torch.testing.assert_close(
        gpu.gumbel(keys, noise.Stream.DRAFT, 3, tokens), expected, atol=1e-5, rtol=1e-5
    )


@interpreted
def test_every_kernel_compiles_for_a100_and_h100(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(set(done.stdout.splitlines())) == 7 * 2


def test_a_kernel_that_is_wrong_or_fails_is_dropped_by_name(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no compiler")

    def add_norm(*arguments):
        return plain.add_norm(*arguments)

    broken = checked.Kernels(
        add_norm, fail, lambda x: 1.1 * plain.silu_mul(x), lambda query, *_: query * torch.nan
    )
    monkeypatch.setattr(checked, "TRITON", broken)
    monkeypatch.setattr(checked, "has_triton", lambda: True)
    kernels = checked.checked_kernels(load_target(tiny.make_model()))
    assert kernels == checked.Kernels(add_norm, plain.rope, plain.silu_mul, plain.attend_pages)
    assert [message.split()[3] for message in caplog.messages] == [
        "rope",
        "silu_mul",
        "attend_pages",
    ]


def test_joined_weights_are_held_once_and_a_callers_model_is_left_alone():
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
    GpuLlamaForward(target, checked.PLAIN)
    target.check_unchanged()
    target.watch = None
    for forward in [GpuLlamaForward(target, checked.PLAIN) for _ in range(2)]:
        joined = forward._layers[0].qkv.keywords["weight"]
        assert joined.data_ptr() == model.model.layers[0].self_attn.q_proj.weight.data_ptr()
        assert_close(TreeBackend(target, forward).prefill(0, [1, 2], 0, ()).logits, expected)
    assert stored_bytes() == before
