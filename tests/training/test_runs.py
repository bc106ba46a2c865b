"""Whole runs: what they learn, and what they leave."""

import json
import time
from collections import Counter

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import tiny
from drafthead.evaluation.replay import Answer, replay
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.loading.pretrained import load_target
from drafthead.training import trainer, validation
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example
from drafthead.training.init.lora import add_adapter, merged_copy
from drafthead.training.objective import losses
from drafthead.training.objective.unroll import unroll
from drafthead.training.recipe import LoraRecipe

SHARD = "checkpoints/data/round-00000.safetensors"


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def state(folder):
    return load_file(folder / "checkpoints/state.safetensors")


def test_defaults_work_on_a_toy_target_and_the_recorded_tau_is_the_engines(toy_head, toy_model):
    stored = load_head(toy_head)
    assert (stored.head.config.taps, stored.head.config.draft_vocab_size) == ((1, 2, 3), 12)
    recorded = stored.provenance["reference"]
    engine = Engine.from_pretrained(toy_head, device="cpu", tree_nodes=8, lookup=False)
    prompts = [[int(t) for t in prompt.split()] for prompt in recorded["prompts"]]
    done = engine.generate(prompts, recorded["new_tokens"][0])
    tau = sum(len(d.token_ids) - 1 for d in done) / sum(d.steps for d in done)

    target = load_target(toy_model)
    answers = []
    for prompt, completion in zip(prompts, done, strict=True):
        tokens = torch.tensor([*prompt, *completion.token_ids])
        with torch.no_grad():
            states = target.model(tokens[None, :-1], output_hidden_states=True).hidden_states
        answers.append(Answer(tokens, len(prompt), torch.cat(states[1:4], -1)[0]))
    drafter = load_core(toy_head, device="cpu").drafter
    assert replay(drafter, target, answers, branching=True) == tau > 2
    # Training rounds the states to bfloat16, and the engine the output rows. Either can flip a
    # near-tie for a tree's last node.
    drafter = head_drafter(stored.head.bind(target).freeze(target.dtype), target, quantized=True)
    rounded = [answer._replace(states=answer.states.bfloat16().float()) for answer in answers]
    assert recorded["tau"] == replay(drafter, target, rounded, branching=True)
    assert recorded["tau"] == pytest.approx(tau, rel=0.04)


@pytest.mark.parametrize(
    "keys",
    [
        "head.kind=eagle3 train.loss=lk train.optimizer=adamw",
        "head.kind=eagle train.loss=hard_ce",
        "head.kind=medusa train.loss=tv",
        "head.kind=mtp head.modules=2 train.depth_weights=dpace",
        "head.kind=dflash head.previous_token_rank=4 train.depth_weights=dpace",
    ],
)
def test_every_kind_learns_drafts_a_fixed_tree_and_starts_from_a_head(train, keys):
    out = train("first", "train.max_steps=50", "head.draft_vocab_size=10", *keys.split())
    core, shapes = load_core(out, device="cpu", tree_nodes=8, fixed_tree=True), set()
    verify = core.backend.verify
    core.backend.verify = lambda ids, tokens, mask, taps: (
        shapes.add(str(mask)) or verify(ids, tokens, mask, taps)
    )
    (done,) = Engine(core).generate([[1, 2]], 30)
    assert done.token_ids == tiny.reference(core.target.model, [1, 2], 30)
    assert (len(shapes), done.tau > 1.3) == (1, True)

    more = train("more", "train.max_steps=1", "train.learning_rate=1e-9", f"head.init={out}")
    torch.testing.assert_close(load_head(more).head.state_dict(), load_head(out).head.state_dict())
    assert "Leave the key out" in train(
        "other", f"head.init={out}", "head.draft_vocab_size=9", status=1
    )


def test_the_best_head_is_the_one_saved(train, monkeypatch):
    # A saved head is measured once more, on the reference prompts. The verdict measures lookup.
    taus = iter([1.2, 0, 1.9, 0, 1.5, 1.4, 1, 1])
    monkeypatch.setattr(validation, "replay", lambda *_: next(taus))
    provenance = load_head(train("out", "train.max_steps=8", "train.evaluations=4")).provenance
    assert (provenance["step"], provenance["held_out_tau"]) == (4, 1.9)


def test_a_time_budget_covers_data_and_the_whole_schedule(train, monkeypatch):
    """On a clock that only the work moves: a second for each step, and three for
    each validation.
    """
    now, rates = [0.0], []
    step, validate = trainer.Trainer._step, validation.Validator.__call__

    def tick(seconds, result):
        now[0] += seconds
        return result

    def timed_step(self, indices):
        loss = step(self, indices)
        rates.append(self.updater.optimizers[0].param_groups[0]["lr"])
        return tick(1, loss)

    monkeypatch.setattr(time, "monotonic", lambda: tick(0.005, now[0]))
    monkeypatch.setattr(trainer.Trainer, "_step", timed_step)
    monkeypatch.setattr(validation.Validator, "__call__", lambda *a: tick(3, validate(*a)))
    train("out", "train.minutes=1", "data.tokens=null")
    assert 54 < now[0] <= 60
    assert 12 < len(rates) < 26
    assert rates[-1] < max(rates) / 8


def test_cached_and_online_states_and_any_accumulation_give_one_loss(train):
    def losses(name, *keys):
        out = train(name, "train.max_steps=3", "train.log_every=1", "train.follow_top=0", *keys)
        return [row["loss"] for row in metrics(out)], "states" in load_file(out / SHARD)

    expected = pytest.approx(losses("cached", "data.states=cache")[0], rel=1e-3)
    assert losses("online", "data.states=online") == (expected, False)
    assert losses("no room", "data.disk_gb=0", "data.memory_gb=0") == (expected, False)
    assert losses("in parts", "train.accumulation=4", "train.checkpointing=true") == (
        expected,
        True,
    )
    half = losses("half", "train.precision=bfloat16")[0]
    assert half == pytest.approx(expected.expected, rel=0.05) and half[0] != pytest.approx(
        expected.expected[0]
    )


def test_epochs_take_every_row_that_often(train, jsonl, monkeypatch):
    seen, step = Counter(), trainer.Trainer._step
    monkeypatch.setattr(
        trainer.Trainer, "_step", lambda self, indices: seen.update(indices) or step(self, indices)
    )
    paths = [
        jsonl([{"text": "w1 w2 w3 w4 w5 w6 w7"}] * count, f"{count}.jsonl") for count in (5, 9)
    ]
    out = train(
        "out",
        "--data",
        paths[0],
        "--data",
        paths[1],
        "train.epochs=2",
        "data.tokens=null",
        "train.batch_tokens=20",
    )
    assert list(seen.values()) == [2] * 12
    assert [source["path"] for source in load_head(out).provenance["recipe"]["data.mix"]] == [
        "5.jsonl",
        "9.jsonl",
    ]


def test_lora_changes_a_head_by_low_rank_and_saves_an_ordinary_one(train, toy_head):
    keys = [
        f"head.init={toy_head}",
        "lora.rank=2",
        "lora.modules=[fc,up_proj]",
        "train.save_dtype=float32",
    ]
    out = train("out", *keys, "train.max_steps=4", "train.evaluations=1")
    before, after, saved = (
        load_head(toy_head).head.state_dict(),
        load_head(out).head.state_dict(),
        state(out),
    )
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        "fc.weight",
        "layers.0.mlp.up_proj.weight",
    }
    change = 2 * saved["head/fc.lora_B.default.weight"] @ saved["head/fc.lora_A.default.weight"]
    torch.testing.assert_close(after["fc.weight"] - before["fc.weight"], change)
    assert metrics(out)[0].keys() == {"step", "held_out_tau"}
    assert "Did you mean fc?" in train("other", *keys, "lora.modules=[fcc]", status=1)


@pytest.mark.parametrize("kind", ["eagle", "medusa", "mtp", "dflash"])
def test_merging_an_adapter_keeps_the_heads_logits(kind):
    model = tiny.make_model()
    head, target = tiny.random_head(model, kind), load_target(model)
    add_adapter(head, LoraRecipe(2, 4.0), seed=0)
    for weight in head.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    states = torch.randn(7, len(head.config.taps) * 32)
    batch = collate(
        [Example(torch.arange(8), 1, torch.zeros(7, 1), torch.zeros(7, 1), states)], target
    )
    adapted, merged, plain = (
        next(unroll(each, batch, 1)).logits
        for each in (head, merged_copy(head), tiny.random_head(model, kind))
    )
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(plain, adapted, atol=1e-2)


def test_steps_that_are_not_finite_are_skipped_until_there_are_too_many(train, monkeypatch):
    # The first is for the step that is tried before the data is generated.
    factors, loss = iter([1, 1, torch.nan, 1]), losses.soft_cross_entropy
    monkeypatch.setitem(
        losses.LOSSES, "soft_ce", lambda p, log_q: loss(p, log_q) * next(factors, torch.nan)
    )
    assert all(
        x.isfinite().all()
        for x in state(train("once", "train.max_steps=3", "train.depth=1")).values()
    )
    assert "not finite" in train("always", "train.max_steps=30", status=1)


def test_nothing_is_overwritten(train, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/thesis.txt").write_text("mine")
    assert "such as thesis.txt" in train("full", status=1)
    assert "something other than examples" in train(
        "store", f"data.store={tmp_path / 'full'}", status=1
    )
    assert [path.name for path in (tmp_path / "full").iterdir()] == ["thesis.txt"]

    out = train("run", "train.max_steps=2")
    written = (out / "model.safetensors").stat().st_mtime_ns
    assert "train.max_steps was 2, is 3" in train("run", "train.max_steps=3", status=1)
    assert (train("run", "train.max_steps=2") / "model.safetensors").stat().st_mtime_ns == written
    assert "another seed" in train(
        "shared", f"data.store={out / 'checkpoints/data'}", "seed=1", status=1
    )

    (tmp_path / "busy/checkpoints").mkdir(parents=True)
    with FileLock(tmp_path / "busy/checkpoints/run.lock"):
        assert "another run" in train("busy", status=1)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("train.max_step=3", "Did you mean train.max_steps?"),
        ("trian.minutes=3", "Did you mean train?"),
        ("head.num_layer=3", "Did you mean head.num_layers?"),
        ("head.kind=meduza", "Did you mean medusa?"),
        ("train.max_steps=soon", "must be a whole number"),
        ("train.minutes=-1", "must be at least"),
        ("train.loss=tvd", "Did you mean tv?"),
        ("head.taps=[3,1]", "ascending"),
        ("head.taps=[1,", "not valid YAML"),
        ("lora.rank=4", "needs both lora.rank and head.init"),
        ("train.epochs=1 data.tokens=null", "needs data with an end"),
        ("wandb.mode=offline", "wandb.project is missing"),
        ("data.mix=[{path:\na,\nweight:\n1},{path:\nb}]", "Give one to each"),
        ("engine=llama.cpp head.tap_norm=each", "llama.cpp"),
        ("engine=vllm,llama.cpp head.tap_norm=each", "llama.cpp"),
        ("engine=[vllm,lama.cpp]", "Did you mean llama.cpp?"),
        ("deno", "Did you mean demo?"),
    ],
)
def test_a_bad_recipe_is_named_and_leaves_nothing(train, tmp_path, key, message):
    assert message in train("out", *key.split(" "), status=1)
    assert not (tmp_path / "out").exists()
