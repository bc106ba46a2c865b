"""Memory and disk, counted in tensors' bytes. benchmarks/training/memory.py measures
the process.
"""

import math
import re
import shutil
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

import tiny
from drafthead.targets.loading.pretrained import load_target
from drafthead.training import plan
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example, stored_bytes
from drafthead.training.objective import attention as draft_attention
from drafthead.training.objective import unroll
from drafthead.training.objective.losses import Objective
from drafthead.training.recipe import TrainRecipe

RECIPE = TrainRecipe(depth=3, depth_decay=0.8, follow_top=0)
MODEL = tiny.make_model()
KINDS = {
    "eagle3": {"num_layers": 2},
    "eagle": {},
    "medusa": {},
    "mtp": {"modules": 3},
    "dflash": {"previous_token_rank": 4},
}


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = [
            x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)
        ]
        for storage in (
            x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)
        ):
            if storage.nbytes() > 4096 and not any(storage is other for other in given):
                self.live[storage] = storage.nbytes()
                self.bytes = max(self.bytes, sum(self.live.values()))
        return result


def example(head, length, start=1, scale=1.0):
    torch.manual_seed(length)
    vocab = head.config.target.vocab_size
    log_probs, ids = torch.randn(length - start, 48).log_softmax(-1).topk(8)
    states = torch.randn(length - 1, len(head.config.taps) * head.hidden_size) * scale
    return Example(torch.randint(vocab, [length]), start, ids, log_probs, states)


def gradients(head, recipe, examples, autocast=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = Objective(head, recipe)(collate(examples, load_target(MODEL)))
    return loss, torch.autograd.grad(
        loss, list(head.parameters()), allow_unused=True, materialize_grads=True
    )


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_and_recomputation_change_neither_loss_nor_gradient(kind, monkeypatch):
    head, recipe = tiny.random_head(MODEL, kind, **KINDS[kind]), replace(RECIPE, follow_top=12)
    examples = [example(head, 23, 4), example(head, 7)]
    expected = gradients(head, recipe, examples)
    monkeypatch.setattr(unroll, "CHUNK_LOGITS", 5 * len(head.vocab))
    monkeypatch.setattr(draft_attention, "QUERY_CHUNK", 7)
    monkeypatch.setattr(draft_attention, "KEPT_SLOTS", 10)
    for checkpointing in False, True:
        got = gradients(head, replace(recipe, checkpointing=checkpointing), examples)
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_examples_leave_loss_and_gradient_finite(kind, autocast):
    head = tiny.random_head(MODEL, kind, **KINDS[kind])
    outside = torch.tensor([token for token in range(48) if token not in head.vocab][:8])
    shorter_than_depth, no_anchor = example(head, 3), example(head, 4, start=3)
    undraftable = replace(example(head, 6), top_ids=outside.expand(5, 8))
    for loss in "soft_ce", "lk":
        for examples in [shorter_than_depth, no_anchor], [undraftable, example(head, 7, scale=3e4)]:
            value, grads = gradients(
                head, replace(RECIPE, loss=loss, checkpointing=True), examples, autocast
            )
            assert value.isfinite() and all(grad.isfinite().all() for grad in grads)


def peak(head, target, recipe, length):
    batch, objective = collate([example(head, length)], target), Objective(head, recipe)
    with Peak() as found:
        objective(batch).backward()
    return found.bytes


def test_memory_is_linear_in_length_follows_the_plan_and_falls_with_checkpointing():
    head, target = tiny.random_head(MODEL), load_target(MODEL)
    short, long = peak(head, target, RECIPE, 1100), peak(head, target, RECIPE, 3300)
    assert long < 3.1 * short
    assert long == pytest.approx(plan.step_bytes(head, RECIPE, 3300, 3300, 3300), rel=0.3)
    deep = replace(RECIPE, depth=6)
    assert peak(head, target, replace(deep, checkpointing=True), 300) < 0.5 * peak(
        head, target, deep, 300
    )


def test_the_plan_counts_the_experts_that_an_mtp_head_routes_to():
    model = tiny.make_model(
        "qwen3_moe", num_experts=8, num_experts_per_tok=6, moe_intermediate_size=128
    )
    head = tiny.random_head(model, "mtp")
    found = peak(head, load_target(model), RECIPE, 300)
    assert found == pytest.approx(plan.step_bytes(head, RECIPE, 300, 300, 300), rel=0.3)


def test_a_150k_vocabulary_never_has_a_sequences_logits_at_once(monkeypatch):
    for module in unroll, plan:
        monkeypatch.setattr(module, "CHUNK_LOGITS", 8 * 150_000)
    model = tiny.make_model(vocab_size=150_000, hidden_size=8, num_attention_heads=2)
    head, recipe = tiny.random_head(model, vocab=150_000), replace(RECIPE, depth=2)
    found = peak(head, load_target(model), recipe, 66)
    assert found == pytest.approx(plan.step_bytes(head, recipe, 64, 64, 64), rel=0.2)
    assert found < 64 * 150_000 * 4 / 2


def figure(text, label):
    number, unit = re.search(rf"{label} ([\d,.]+) (\w)B", text).groups()
    return float(number.replace(",", "")) * 1000 ** "_kMGT".index(unit)


def test_the_plan_predicts_the_cache_and_a_short_disk_is_refused(
    cli, train, short, toy_model, jsonl, tmp_path, monkeypatch
):
    rows = jsonl({"prompt": "w1 " * (5 + index % 9)} for index in range(40))
    keys = ["--data", rows, "data.states=cache", "data.tokens=null", "train.epochs=0.1"]
    status, shown, _ = cli(
        "train", "--dry-run", "--target", toy_model, "--out", tmp_path / "out", *short, *keys
    )
    assert (status, (tmp_path / "out").exists()) == (0, False)
    out = train("out", *keys)
    rounds = sum(path.stat().st_size for path in out.glob("checkpoints/data/round-*"))
    assert figure(shown, "; states") + figure(shown, "; examples") == pytest.approx(
        rounds, rel=0.03
    )
    assert stored_bytes(out / "checkpoints/data") > rounds

    free = math.floor(figure(shown, "disk:") - rounds / 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    assert "Set data.states=online" in train("short", *keys, status=1)
    assert not (tmp_path / "short").exists()
    train("short", *keys, "data.states=online")


def test_a_dry_run_plans_a_70b_target_from_its_config_alone(cli, tmp_path):
    sizes = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    }
    AutoConfig.for_model("llama", num_hidden_layers=80, vocab_size=128256, **sizes).save_pretrained(
        tmp_path / "big"
    )
    words = [
        "train",
        "--dry-run",
        "--gpus",
        8,
        "--target",
        tmp_path / "big",
        "--out",
        tmp_path / "out",
    ]
    whole, sharded = cli(*words)[1], cli(*words, "shard_target=true")[1]
    assert figure(whole, r"\(target") == pytest.approx(2 * 70.55e9, rel=1e-3)
    assert 141e9 / 8 < figure(sharded, r"\(target") < 141e9 / 5
    assert "states computed at each step" in whole and 'train.precision="bfloat16"' in whole


def test_a_dry_run_counts_recurrent_states(cli, tmp_path):
    # transformers' defaults are Qwen3.5-35B-A3B: 30 layers of DeltaNet, and 10 of attention.
    AutoConfig.for_model("qwen3_5_moe_text", num_experts=16).save_pretrained(tmp_path / "big")
    words = ["--cpu", "--target", tmp_path / "big", "--out", tmp_path / "out", "quantize=int8"]
    shown = cli("train", "--dry-run", *words, "data.batch_size=10", "data.max_length=500")[1]
    keys_and_values = 10 * 2 * 2 * 256 * 500
    state = 30 * (32 * 128 * 128 + 3 * 8192)
    assert figure(shown, "and up to") == pytest.approx(
        10 * 4 * (keys_and_values + 2 * state), rel=0.04
    )


def test_a_dry_run_counts_only_a_window_and_a_chunk_for_sliding_layers(cli, tmp_path):
    # Of the 26 layers, 4 see everything. Each has 4 key heads of width 256.
    AutoConfig.for_model("gemma3_text", sliding_window=512).save_pretrained(tmp_path / "big")
    words = ["--cpu", "--target", tmp_path / "big", "--out", tmp_path / "out"]
    shown = cli("train", "--dry-run", *words, "data.batch_size=1", "data.max_length=8000")[1]
    slots = 4 * 8000 + 22 * (512 + 512)
    assert figure(shown, "and up to") == pytest.approx(4 * 2 * 4 * 256 * slots, rel=0.01)


def test_an_8b_target_plans_within_24_gb_and_not_within_16(cli, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    AutoConfig.for_model("llama", vocab_size=128256, **sizes).save_pretrained(tmp_path / "big")
    words = ["train", "--dry-run", "--gpus", 1, "--target", tmp_path / "big"]
    words += ["--out", tmp_path / "out"]
    roomy, tight = (cli(*words, f"train.memory_gb={size}")[1] for size in (140, 24))
    assert figure(roomy, r"\(target") == pytest.approx(2 * 8.03e9, rel=0.01)
    assert figure(roomy, "each process:") > 40e9 and "step: 1\n" in roomy
    assert figure(tight, "each process:") <= 24e9 and "train.batch_tokens=8192" in tight
    assert "a batch of 128" in roomy and "a batch of 16" in tight
    assert "may need" not in cli(*words, "train.memory_gb=24")[2]
    assert "and has 16.0 GB" in cli(*words, "train.memory_gb=16")[2]
    assert "and has 24.0 GB" in cli(*words, "train.memory_gb=24", "train.accumulation=1")[2]


def test_a_step_that_runs_out_of_memory_is_split_before_any_data_is_generated(
    train, tmp_path, monkeypatch
):
    forward, passes = Objective.forward, []

    def limited(self, batch, *rest):
        if len(batch.anchors) > most:
            raise torch.OutOfMemoryError
        passes.append(len(batch.anchors))
        return forward(self, batch, *rest)

    monkeypatch.setattr(Objective, "forward", limited)
    most = 5
    assert "even the smallest step" in train("none", "train.max_steps=2", status=1)
    assert not (tmp_path / "none").exists()
    most = 30
    train("out", "train.max_steps=2")
    assert "train.accumulation=4" in train.errors and sum(passes[1:]) >= 2 * 60
