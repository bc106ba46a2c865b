"""A head that starts from one for a model of another shape."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tiny
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.inference.spec_decode.torch_heads import torch_drafter
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.pretrained import load_target

TOY = {"vocab_size": 12, "max_position_embeddings": 48}


def tau_before(folder):
    first = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
    assert first["step"] == 0
    return first["held_out_tau"]


@pytest.fixture
def wide_model(tmp_path):
    model = tiny.make_model(seed=1, hidden_size=64, num_hidden_layers=5, **TOY)
    return tiny.save(model, tmp_path / "wide", tiny.word_tokenizer(12))


@pytest.fixture
def warm_head(train, toy_head, wide_model):
    return train("warm", "--target", wide_model, f"head.init={toy_head}", "train.max_steps=4")


def disguised(model):
    """The same function, with the hidden channels shuffled and a last layer that adds nothing."""
    other = tiny.make_model(num_hidden_layers=5, **TOY)
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    state = {name: torch.zeros_like(value) for name, value in other.state_dict().items()}
    for name, value in model.state_dict().items():
        writes = name.endswith(("o_proj.weight", "down_proj.weight"))
        state[name] = value[order] if writes else value[..., order]
    other.load_state_dict(state)
    return other


def test_on_its_own_target_in_disguise_a_head_keeps_its_tau_without_a_step(
    train, toy_model, toy_head, tmp_path
):
    model = AutoModelForCausalLM.from_pretrained(toy_model)
    twin = disguised(model)
    assert tiny.reference(twin, [1, 2], 20) == tiny.reference(model, [1, 2], 20)
    target = tiny.save(twin, tmp_path / "twin", tiny.word_tokenizer(12))
    taps = list(load_head(toy_head).head.config.taps)
    keys = [f"head.init={toy_head}", f"head.taps={taps}", "train.max_steps=1", "data.held_out=16"]
    at_home = tau_before(train("home", *keys))
    assert at_home > 2
    assert tau_before(train("away", "--target", target, *keys)) > 0.9 * at_home


def test_the_fitted_head_is_kept_if_training_spoils_it(train, toy_model, toy_head, tmp_path):
    twin = disguised(AutoModelForCausalLM.from_pretrained(toy_model))
    target = tiny.save(twin, tmp_path / "twin", tiny.word_tokenizer(12))
    keys = [
        f"head.init={toy_head}",
        "train.max_steps=2",
        "train.learning_rate=1",
        "train.evaluations=1",
        "data.held_out=16",
    ]
    out = train("spoiled", "--target", target, *keys)
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    provenance = load_head(out).provenance
    assert provenance["step"] == 0
    assert provenance["held_out_tau"] == tau_before(out) > last["held_out_tau"]
    assert "as it was carried over" in train.errors


def test_it_keeps_its_width_and_drafts_losslessly_for_the_new_target(
    warm_head, wide_model, toy_model
):
    stored = load_head(warm_head)
    assert (stored.head.hidden_size, stored.head.config.target.hidden_size) == (32, 64)
    assert stored.provenance["lineage"][0]["target"] in toy_model
    (done,) = Engine.from_pretrained(warm_head, device="cpu", tree_nodes=6).generate([[1, 2]], 30)
    model = AutoModelForCausalLM.from_pretrained(wide_model)
    assert done.token_ids == tiny.reference(model, [1, 2], 30)


@torch.no_grad()
def test_the_kernel_and_an_export_draft_what_the_head_does(warm_head, wide_model, cli, tmp_path):
    status, _, errors = cli("export", warm_head, "--format", "vllm", "--out", tmp_path / "export")
    assert status == 0, errors
    target = load_target(wide_model, device="cpu")
    ours, exported = (
        load_head(folder).bind(target).freeze(torch.float32)
        for folder in (warm_head, tmp_path / "export")
    )
    assert exported.projections is None
    states = torch.randn(1, 3, 3 * 64, generator=torch.Generator().manual_seed(0))

    def logits(drafter):
        sequence = KVSequence.alone(8)
        drafter.prefill(sequence, [3, 1, 4, 7], states)
        return drafter.begin(HostBatch([sequence]), torch.tensor([7])).logits

    expected = logits(torch_drafter(ours, target))
    torch.testing.assert_close(logits(head_drafter(ours, target)), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits(head_drafter(exported, target)), expected, atol=0.05, rtol=0)


def test_a_stopped_run_ends_with_the_same_weights(warm_head, train, stopped, toy_head, wide_model):
    keys = ["--target", wide_model, f"head.init={toy_head}", "train.max_steps=4"]
    stopped("cut", *keys)
    resumed, whole = (
        load_file(out / "checkpoints/state.safetensors") for out in (train("cut", *keys), warm_head)
    )
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_it_can_be_continued_and_carried_on_to_a_third_shape(warm_head, train, wide_model):
    more = train("more", "--target", wide_model, f"head.init={warm_head}", "train.max_steps=1")
    assert tau_before(more) == load_head(warm_head).provenance["held_out_tau"]
    back = load_head(train("back", f"head.init={more}", "train.max_steps=1"))
    assert len(back.provenance["lineage"]) == 3


def test_what_cannot_be_carried_over_is_refused(train, toy_head, wide_model, tmp_path):
    model = tiny.make_model(hidden_size=64, vocab_size=257, max_position_embeddings=48)
    stranger = tiny.save(model, tmp_path / "stranger", tiny.byte_tokenizer())
    medusa = train("medusa", "head.kind=medusa", "train.max_steps=1")
    for target, keys, cause in [
        (stranger, [f"head.init={toy_head}"], "another tokenizer"),
        (wide_model, [f"head.init={medusa}"], "only an eagle3 head"),
        (wide_model, [f"head.init={toy_head}", "lora.rank=2"], "LoRA cannot"),
    ]:
        assert cause in train("out", "--target", target, *keys, status=1)
        assert not (tmp_path / "out").exists()
