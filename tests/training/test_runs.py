"""Whole runs: what they leave, and that they can be cut off and carried on."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import drafthead.recipes
import tiny
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.training import losses, trainer, validation
from drafthead.training.folder import RunFolder
from drafthead.training.recipe import load_recipe

SHORT = [
    "--cpu",
    "data.max_new_tokens=10",
    "data.held_out=4",
    "data.tokens=300",
    "train.batch_tokens=60",
    "train.evaluations=2",
]


@pytest.fixture
def train(cli, toy_model, tmp_path):
    def run(name, *keys, status=0):
        code, _, errors = cli("train", "--target", toy_model, "--out", tmp_path / name, *SHORT, *keys)
        assert code == status, errors
        return errors if status else tmp_path / name

    return run


def state(folder):
    return load_file(folder / "checkpoints/state.safetensors")


def test_defaults_work_on_a_toy_target_and_the_recorded_tau_is_the_engines(toy_head):
    stored = load_head(toy_head)
    assert (stored.head.config.taps, stored.head.config.draft_vocab_size) == ((1, 2, 3), 12)
    recorded, engine = stored.provenance["reference"], Engine.from_pretrained(toy_head, device="cpu", tree_nodes=8)
    done = engine.generate(
        [[int(t) for t in prompt.split()] for prompt in recorded["prompts"]], recorded["new_tokens"][0]
    )
    assert sum(len(d.token_ids) - 1 for d in done) / sum(d.steps for d in done) == recorded["tau"] > 2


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
    engine, shapes = Engine.from_pretrained(out, device="cpu", tree_nodes=8, fixed_tree=True), set()
    draft = engine._loop._draft
    engine._loop._draft = lambda *a: (tree := draft(*a), shapes.add(str(tree.parents)))[0]
    (done,) = engine.generate([[1, 2]], 30)
    assert done.token_ids == tiny.reference(engine._target.model, [1, 2], 30)
    assert (len(shapes), done.tau > 1.3) == (1, True)

    more = train("more", "train.max_steps=1", "train.learning_rate=1e-9", f"head.init={out}")
    torch.testing.assert_close(load_head(more).head.state_dict(), load_head(out).head.state_dict())
    assert "Leave the key out" in train("other", f"head.init={out}", "head.draft_vocab_size=9", status=1)


def test_the_best_head_is_the_one_saved(train, monkeypatch):
    taus = iter([1.2, 0, 1.9, 0, 1.5, 1.4])  # a saved head is measured once more, on the reference prompts
    monkeypatch.setattr(validation, "replay", lambda *_: next(taus))
    provenance = load_head(train("out", "train.max_steps=8", "train.evaluations=4")).provenance
    assert (provenance["step"], provenance["held_out_tau"]) == (4, 1.9)


def test_a_time_budget_covers_data_and_the_whole_schedule(train, monkeypatch):
    """On a clock that only the work moves: a second for each step, and three for each validation."""
    now, rates = [0.0], []
    step, validate = trainer.Trainer._step, validation.Validator.__call__

    def tick(seconds, result):
        now[0] += seconds
        return result

    def timed_step(self, indices):
        loss = step(self, indices)
        rates.append(self.optimizers[0].param_groups[0]["lr"])
        return tick(1, loss)

    monkeypatch.setattr(time, "monotonic", lambda: tick(0.005, now[0]))
    monkeypatch.setattr(trainer.Trainer, "_step", timed_step)
    monkeypatch.setattr(validation.Validator, "__call__", lambda *a: tick(3, validate(*a)))
    train("out", "train.minutes=1", "data.tokens=null")
    assert 54 < now[0] <= 60
    assert 12 < len(rates) < 26
    assert rates[-1] < max(rates) / 8


def test_states_that_are_kept_equal_states_computed_again(train):
    kept, again = (
        train("kept", "train.max_steps=3"),
        train("again", "train.max_steps=3", "data.disk_gb=0", "data.memory_gb=0"),
    )
    shard = "checkpoints/data/round-00000.safetensors"
    assert "states" in load_file(kept / shard) and "states" not in load_file(again / shard)
    kept, again = (json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["loss"] for out in (kept, again))
    assert kept == pytest.approx(again, rel=1e-3)


def test_kill_and_sigterm_then_the_same_command_end_bit_equal(train, toy_model, tmp_path):
    keys, out = ["train.max_steps=120", "train.save_every=5", "head.kind=eagle"], tmp_path / "cut"
    command = [sys.executable, "-m", "drafthead", "train", "--target", toy_model, "--out", out, *SHORT, *keys]
    for number, status in (signal.SIGKILL, -9), (signal.SIGTERM, 130):
        before = RunFolder(out).state().step
        with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
            while RunFolder(out).state().step == before and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(number)
        assert process.returncode == status
    torch.testing.assert_close(state(train("cut", *keys)), state(train("whole", *keys)), atol=0, rtol=0)
    assert (out / "model.safetensors").stat().st_size == (tmp_path / "whole/model.safetensors").stat().st_size
    torch.testing.assert_close(*(load_file(p / "model.safetensors") for p in (out, tmp_path / "whole")), atol=0, rtol=0)


def test_two_processes_match_one(train, toy_model, tmp_path):
    keys = ["train.max_steps=4", "train.follow_top=0", "data.batch_size=2"]
    config = Path(drafthead.recipes.__file__).parent / "accelerate/two-cpu.yaml"
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config, "-m", "drafthead.training"]
    command = [*launch, "--target", toy_model, "--out", tmp_path / "two", *SHORT, *keys]
    result = subprocess.run(
        command, timeout=180, capture_output=True, text=True, env=os.environ | {"ACCELERATE_USE_CPU": "true"}
    )
    assert result.returncode == 0, result.stderr
    assert "processes: 2" in result.stderr
    torch.testing.assert_close(state(tmp_path / "two"), state(train("one", *keys)), atol=2e-4, rtol=1e-3)


def test_steps_that_are_not_finite_are_skipped_until_there_are_too_many(train, monkeypatch):
    factors, loss = iter([1, torch.nan, 1]), losses.soft_cross_entropy
    monkeypatch.setitem(losses.LOSSES, "soft_ce", lambda p, log_q: loss(p, log_q) * next(factors, torch.nan))
    assert all(x.isfinite().all() for x in state(train("once", "train.max_steps=3", "train.depth=1")).values())
    assert "not finite" in train("always", "train.max_steps=30", status=1)


def test_nothing_is_overwritten(train, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/thesis.txt").write_text("mine")
    assert "such as thesis.txt" in train("full", status=1)
    assert "something other than examples" in train("store", f"data.store={tmp_path / 'full'}", status=1)
    assert [path.name for path in (tmp_path / "full").iterdir()] == ["thesis.txt"]

    out = train("run", "train.max_steps=2")
    written = (out / "model.safetensors").stat().st_mtime_ns
    assert "train.max_steps was 2, is 3" in train("run", "train.max_steps=3", status=1)
    assert (train("run", "train.max_steps=2") / "model.safetensors").stat().st_mtime_ns == written
    assert "another seed" in train("shared", f"data.store={out / 'checkpoints/data'}", "seed=1", status=1)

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
        ("deno", "Did you mean demo?"),
    ],
)
def test_a_bad_recipe_is_named_and_leaves_nothing(train, tmp_path, key, message):
    assert message in train("out", key, status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(Path(drafthead.recipes.__file__).parent.glob("*.yaml")), ids=lambda p: p.stem)
def test_bundled_recipes_run(train, path):
    assert load_head(train("out", path.stem, "train.max_steps=2")).head.config.kind == (
        load_recipe(path.stem).head.kind or "eagle3"
    )
