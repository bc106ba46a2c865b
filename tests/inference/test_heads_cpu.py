"""Each built-in kind of head in the CPU kernel, against its own forward."""

import logging

import pytest
import torch

import tiny
from drafthead.inference.spec_decode.cpp_heads import CppStep
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.inference.spec_decode.torch_heads import torch_drafter
from drafthead.targets.backends.select import logit_error
from drafthead.targets.kernels.cpu import build
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.pretrained import load_target

pytestmark = pytest.mark.skipif(build.compiler() is None, reason="needs a C++ compiler")

VARIANTS = {
    "eagle3": ("llama", "eagle3", {}),
    "eagle3.1": ("yarn", "eagle3", {"tap_norm": "each", "norm_output": True, "num_layers": 2}),
    "eagle3 with other norms": (
        "qwen3",
        "eagle3",
        {"tap_norm": "none", "norm_before_residual": True},
    ),
    "eagle3 on another family": ("gpt2", "eagle3", {}),
    "eagle": ("qwen2", "eagle", {"fc_bias": True}),
    "mtp": ("qwen2", "mtp", {}),
    "mtp with qk norms": ("qwen3", "mtp", {}),
    "mtp with a gate and partial RoPE": ("qwen3_5", "mtp", {}),
    "mtp with a shared expert": ("qwen3_5_moe", "mtp", {}),
    "mtp on Gemma 3's layer": ("gemma3", "mtp", {}),
    "medusa": ("llama", "medusa", {"num_layers": 2}),
    "dflash": ("llama", "dflash", {}),
    "dflash with a bias": ("yarn", "dflash", {"previous_token_rank": 8}),
    "dflash with scales": (
        "llama",
        "dflash",
        {"embedding_scale": 3, "logit_scale": 2, "logit_softcap": 4},
    ),
    "dspark": ("llama", "dspark", {"markov_rank": 32}),
    "dflash2": ("llama", "dflash2", {"selector_top_k": 5}),
    "dflash2 with a long convolution": (
        "gemma4",
        "dflash2",
        {"conv_kernel_size": 3, "conv_group_size": 4, "sliding_window": 5, "logit_softcap": 4},
    ),
    "eagle3 with a window": (
        "llama",
        "eagle3",
        {"num_layers": 2, "sliding_window": 6, "full_attention_layers": [0]},
    ),
    "mtp with a window within the tree": ("llama", "mtp", {"sliding_window": 2}),
    "dflash with a causal window": (
        "llama",
        "dflash",
        {"sliding_window": 5, "full_attention_layers": [1], "causal_layers": "sliding"},
    ),
}


def frozen_head(family, kind, options):
    model = tiny.make_model(family)
    head = tiny.random_head(model, kind, **options)
    with torch.no_grad():
        for weight in head.parameters():
            if not weight.any():  # a layer that starts as zeros would go unchecked
                weight.normal_(std=0.2)
        if kind == "dflash2":  # and so would a selector that hardly counts
            for weight in head.candidate_selector.parameters():
                weight.mul_(5)
    return head.freeze(torch.float32), load_target(model)


@torch.no_grad()
def all_logits(drafter, target):
    """Of three levels in each of several steps, while ragged requests come and go."""
    generator = torch.Generator().manual_seed(0)

    def tokens(*shape):
        return torch.randint(target.vocab_size, shape, generator=generator)

    def states(*shape):
        return torch.randn(*shape, len(drafter.taps) * target.hidden_size, generator=generator)

    cached = dict(zip((7, 3, 5), KVSequence.several([96] * 3), strict=True))
    for id, length in (7, 75), (3, 2), (5, 9):
        drafter.prefill(cached[id], tokens(length).tolist(), states(1, length - 1))
    first_level = torch.eye(3, dtype=torch.bool)
    second_level = torch.tensor([[0, 0, 1, 1, 0], [1, 0, 0, 0, 1]]).bool()
    logits = []
    for ids, counts in ([7, 3, 5], [1, 3, 2]), ([5, 7], [4, 1]), ([3], [2]), ([3], [1]):
        batch = len(ids)
        rows = HostBatch([cached[id] for id in ids])
        drafted = drafter.begin(rows, tokens(batch))
        logits.append(drafted.logits)
        for parents, mask in ([0, 0, 0], first_level), ([2, 0], second_level):
            level = tokens(batch, len(parents))
            drafted = drafter.extend(
                drafted, level, torch.tensor([parents] * batch), mask.expand(batch, -1, -1)
            )
            logits.append(drafted.logits)
        drafter.commit(rows, tokens(batch, 4), states(batch, 4), counts)
    return torch.cat([part.flatten(0, 1) for part in logits])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kernel_drafts_as_the_forward_does_and_nearly_so_in_int8(variant):
    head, target = frozen_head(*VARIANTS[variant])
    expected = all_logits(torch_drafter(head, target), target)
    exact = head_drafter(head, target)
    small = head_drafter(head, target, quantized=True)
    assert isinstance(exact.step, CppStep)
    assert small.nbytes < exact.nbytes
    torch.testing.assert_close(all_logits(exact, target), expected, atol=2e-4, rtol=1e-4)
    assert 1e-4 < logit_error(all_logits(small, target), expected) < 0.1


def test_a_head_that_the_kernel_would_change_keeps_its_forward_and_says_why(caplog):
    head, target = frozen_head("llama", "eagle3", {})
    head.layers[0].mlp.register_forward_hook(lambda _, args, out: out * 2)
    with caplog.at_level(logging.INFO, "drafthead"):
        assert head_drafter(head, target, quantized=True).step.head is head
    assert "the CPU kernel for the head is not used" in caplog.text


@pytest.mark.parametrize("variant", [("llama", "mtp", {"modules": 2}), ("mixtral", "mtp", {})])
def test_layers_of_other_shapes_keep_their_forward(variant):
    assert not isinstance(head_drafter(*frozen_head(*variant)).step, CppStep)
