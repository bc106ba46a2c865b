"""The torch forward runs every family that has a reader, as transformers does."""

from dataclasses import replace

import pytest
import torch

import tiny
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends import torch as torch_backend
from drafthead.targets.backends import torch_mlp
from drafthead.targets.backends.select import choose_backend, logit_error
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.backends.torch_weights import Weights
from drafthead.targets.kernels.cpu import stack
from drafthead.targets.kernels.select import REFERENCE
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.pretrained import load_target

families = pytest.mark.parametrize("family", tiny.FAST_FAMILIES)
TAPS = (0, 2, 4)


def check(model, text, logits, states):
    """Compares the outputs for a text's last tokens."""
    expected = model(torch.tensor([text]), output_hidden_states=True, use_cache=False)
    assert logit_error(logits, expected.logits[0, -len(logits) :]) < 5e-5
    tapped = torch.cat([expected.hidden_states[tap][0, -len(states) :] for tap in TAPS], -1)
    torch.testing.assert_close(states, tapped, atol=1e-3, rtol=1e-3)


@torch.inference_mode()
def check_prefills_and_trees(model):
    backend = TorchBackend(load_target(model))
    torch.manual_seed(0)
    texts = [torch.randint(48, (length,)).tolist() for length in (75, 1, 18)]
    batch = HostBatch(KVSequence.several([110, 80, 80]))
    backend.prefill(batch.sequences[0], texts[0][:2], ())
    for text, output in zip(texts, backend.prefill_together(batch, texts, TAPS), strict=True):
        check(model, text, output.logits[0], output.hidden_states[0])
    for size in 9, 1, 7:
        parents = [[int(torch.randint(max(node, 1), ())) for node in range(size)] for _ in texts]
        tree = Tree(torch.randint(48, (len(texts), size)), torch.tensor(parents))
        logits, states = backend.verify(batch, tree.tokens, tree.mask, TAPS)
        paths = [mask[size * 3 // 4].nonzero()[:, 0].tolist() for mask in tree.mask]
        for row, path in enumerate(paths):
            texts[row] += tree.tokens[row, path].tolist()
            check(model, texts[row], logits[row, path], states[row, path])
        backend.commit(batch, paths)


@families
def test_shared_prefills_and_batches_of_trees_equal_transformers(family):
    check_prefills_and_trees(tiny.make_model(family))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2"])
@torch.inference_mode()
def test_neither_a_repeated_pass_nor_nan_in_another_rows_tree_changes_a_state(family):
    model = tiny.make_model(family)
    model.get_input_embeddings().weight[47] = torch.nan
    backend, batch = TorchBackend(load_target(model)), HostBatch(KVSequence.several([16, 16]))
    backend.prefill_together(batch, [[1, 2], [3]], ())
    tree = Tree(torch.tensor([[4, 47, 5], [6, 7, 8]]), torch.tensor([[0, 0, 0]] * 2))
    for _ in range(2):
        backend.verify(batch, tree.tokens, tree.mask, ())
        batch.form_states(torch.tensor([1, 1]))
    backend.commit(batch, [[0, 2]] * 2)
    logits, states = backend.verify(batch, torch.tensor([[9], [9]]), tree.mask[:, :1, :1], TAPS)
    check(model, [3, 6, 8, 9], logits[1], states[1])


@pytest.mark.parametrize("family", ["phi4_mini", "qwen3_5"])
def test_yarn_scales_only_the_channels_that_it_turns(family):
    model = tiny.make_model(family)
    model.model.rotary_emb.attention_scaling = 1.3
    check_prefills_and_trees(model)


@families
def test_packed_texts_have_the_hidden_states_of_transformers(family, monkeypatch):
    monkeypatch.setattr(torch_backend, "_PACK", 80)
    model = tiny.make_model(family)
    texts = [[5], list(range(35)) * 2, [7, 3], list(range(20))]
    found = TorchBackend(load_target(model)).hidden_states(texts, TAPS)
    for text, states in zip(texts, found, strict=True):
        alone = model(torch.tensor([text]), output_hidden_states=True).hidden_states
        expected = torch.cat([alone[tap][0] for tap in TAPS], -1)
        torch.testing.assert_close(states, expected, atol=1e-3, rtol=1e-3)


@families
def test_without_a_compiler_an_engine_drafts_on_the_torch_forward(family, monkeypatch):
    monkeypatch.setattr(stack, "available", lambda: False)
    model, prompts = tiny.make_model(family), [[3], list(range(30))]
    expected = [tiny.reference(model, prompt, 16) for prompt in prompts]
    texts = [prompt + answer for prompt, answer in zip(prompts, expected, strict=True)]
    engine = tiny.engine_with(model, tiny.Scripted(texts, 48, (0, 1, 0, None)))
    assert "torch forward" in engine.summary and "without" not in engine.summary
    assert tiny.ids(engine.generate(prompts, 16)) == expected


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gemma4_moe", "lfm2"])
@torch.inference_mode()
def test_in_bfloat16_it_is_as_close_to_float32_as_transformers_is(family):
    model, text = tiny.quantizable_model(family).bfloat16(), list(range(40))
    ours = TorchBackend(load_target(model)).prefill(KVSequence.alone(40), text, (), 40).logits
    theirs = model(torch.tensor([text])).logits
    exact = model.float()(torch.tensor([text])).logits
    assert ours.dtype == torch.bfloat16
    assert logit_error(ours, exact) < 1.5 * logit_error(theirs, exact)


def test_one_plus_a_norms_weight_is_not_rounded_to_bfloat16():
    model = tiny.make_model("gemma3").bfloat16()
    model.model.norm.weight.copy_(torch.linspace(0, 0.01, 32))
    x = torch.randn(50, 32).bfloat16()
    norm = Weights(load_target(model), REFERENCE).norm("model.norm")
    assert torch.equal(norm(x), model.model.norm(x))


@pytest.mark.parametrize("way", ["_copied", "_all", "_grouped", "on the device"])
def test_every_way_to_run_experts_ignores_those_that_no_token_chose(way, monkeypatch):
    monkeypatch.setattr(torch_mlp, "groups_on_device", lambda target: way == "on the device")
    model = tiny.make_model("qwen3_moe")
    module, target = model.model.layers[0].mlp.experts, load_target(model)
    experts = torch_mlp.Experts(target.spec.layers[0].experts, Weights(target, REFERENCE))
    x, chosen = torch.randn(3, 32), torch.tensor([[3, 0], [2, 3], [0, 2]])
    shares = torch.rand(3, 2)
    expected = module(x, chosen, shares)
    module.gate_up_proj[1] = torch.nan
    outputs = getattr(experts, way, experts._grouped)(x, chosen)
    torch.testing.assert_close((outputs * shares[..., None]).sum(1), expected)


def test_the_probe_notices_a_window_that_a_forward_misses(caplog):
    model = tiny.make_model("mistral", sliding_window=40)
    target = load_target(model)
    layers = [
        replace(one, attention=replace(one.attention, window=None)) for one in target.spec.layers
    ]
    layers[0] = target.spec.layers[0]
    target.spec = replace(target.spec, layers=tuple(layers))
    assert "stock forward" in choose_backend(target).summary
    assert "the torch forward is not used" in caplog.text
