"""What a head records of its training, what a run says of it, and training it further."""

import contextlib
import json
import shlex
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import tiny
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.training import run, validation
from drafthead.training.data.store import Shard


@pytest.mark.filterwarnings("error:.*other weights")
@pytest.mark.parametrize("kind", ["adapter", "whole"])
def test_a_head_continued_for_a_fine_tune_records_it_as_its_target(
    kind, train, toy_model, toy_head, tmp_path
):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=32)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(toy_model), config)
    tuned = tmp_path / "tuned"
    if kind == "adapter":
        model.save_pretrained(tuned)
    model = model.merge_and_unload()
    if kind == "whole":
        model.save_pretrained(shutil.copytree(toy_model, tuned))
    expected = tiny.reference(model, [1, 2], 20)
    assert expected != tiny.reference(AutoModelForCausalLM.from_pretrained(toy_model), [1, 2], 20)

    lora = ["lora.rank=2"] if kind == "adapter" else []
    out = train("out", "--target", tuned, f"head.init={toy_head}", "train.max_steps=1", *lora)
    # Release 0.1.0 recorded the base model there, and the fine-tune only in the recipe.
    early = shutil.copytree(out, tmp_path / "early")
    values = json.loads((out / "config.json").read_text())
    values["target"] = json.loads((toy_head / "config.json").read_text())["target"]
    values["provenance"]["recipe"]["target"] = str(tuned)
    del values["provenance"]["lineage"]
    (early / "config.json").write_text(json.dumps(values))
    for folder in out, early:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*other weights")
            (done,) = Engine.from_pretrained(folder, device="cpu").generate([[1, 2]], 20)
        assert done.token_ids == expected
    provenance = load_head(out).provenance
    assert provenance["recipe"]["target"] == "tuned"
    assert str(tmp_path.parent) not in str(provenance)


def test_the_command_that_a_run_ends_with_continues_it_and_the_lineage_grows(
    train, cli, jsonl, toy_head
):
    rows = jsonl(
        ({"body": f"w1 w2 w3 w4 w5 w{index % 12}"} for index in range(30)), "my rows.jsonl"
    )
    keys = [
        "--data",
        rows,
        "data.columns.text=body",
        "train.learning_rate=1e-5",
        "seed=3",
        "head.kind=eagle3",
    ]
    second = load_head(
        train("a run", *keys, f"head.init={toy_head}", "train.max_steps=2", "train.evaluations=1")
    )
    words = shlex.split(train.errors.partition("train it further with: drafthead ")[2])
    status, _, errors = cli(*words)
    assert status == 0, errors
    third = load_head(words[words.index("--out") + 1]).provenance

    changed = {
        key: value
        for key, value in third["recipe"].items()
        if value != second.provenance["recipe"][key]
    }
    assert changed == {"head.init": "a run", "train.max_steps": 4, "data.tokens": 600}
    first = load_head(toy_head).provenance
    assert first["lineage"] == []
    assert [head["name"] for head in third["lineage"]] == [toy_head.name, "a run"]
    for summary, provenance in zip(third["lineage"], [first, second.provenance], strict=True):
        for key in "tokens", "step", "recipe", "held_out_tau", "chain_tau":
            assert summary[key] == provenance[key]
        assert "lineage" not in summary
    assert (
        f"held-out prompts: {second.provenance['held_out_tau']:.2f} before, {third['held_out_tau']:.2f} after"
        in errors
    )
    general = [provenance["reference"]["tau"] for provenance in (second.provenance, third)]
    assert f"general prompts: {general[0]:.2f} before, {general[1]:.2f} after" in errors


def test_a_head_records_the_commit_of_its_target(train, monkeypatch):
    open_target = run.open_target

    def from_the_hub(*arguments, **options):
        target = open_target(*arguments, **options)
        target.revision = "abc123"
        return target

    monkeypatch.setattr(run, "open_target", from_the_hub)
    assert load_head(train("out", "train.max_steps=1")).provenance["target_revision"] == "abc123"


def test_the_verdict_survives_a_stop(train, stopped, toy_head):
    keys = [f"head.init={toy_head}", "train.max_steps=4"]
    stopped("cut", *keys)
    verdicts = []
    for name in "cut", "whole":
        train(name, *keys)
        verdicts.append([line for line in train.errors.splitlines() if line.startswith("  ")])
    assert verdicts[0] == verdicts[1]
    assert any("before" in line for line in verdicts[0])


@pytest.mark.parametrize(
    ("taus", "said"),
    [
        ([1.2, 0, 1.5, 0], "was still climbing (1.20, 1.50)"),
        ([1.5, 0, 1.4], "had stopped climbing (1.50, 1.40)"),
    ],
)
def test_the_verdict_says_how_much_was_trained_and_whether_more_would_help(
    taus, said, train, jsonl, monkeypatch
):
    # A saved head is measured once more, on the reference prompts. The last two are with lookup.
    measured = iter([*taus, 1.25, 2.0])
    monkeypatch.setattr(validation, "replay", lambda *_, **__: next(measured))
    rows = jsonl([{"text": "w1 w2 w3 w4 w5 w6 w7"}] * 20)
    out = train("out", "--data", rows, "train.max_steps=4", "train.batch_tokens=45")
    assert load_head(out).provenance["held_out_prompts"] == 2
    assert "4 steps on 90 tokens in 18 examples, each seen about 2.0 times" in train.errors
    assert "τ 2.00, against 1.25 for lookup alone, so the head adds 60%" in train.errors
    assert all(text in train.errors for text in (said, "prompts held out: 2", "a short run"))


@pytest.mark.parametrize(
    ("keys", "depth"), [("head.kind=eagle3", 8), ("head.kind=medusa", 3), ("head.kind=dflash", 3)]
)
def test_chain_tau_is_what_the_engine_gets_with_such_a_chain(keys, depth, train):
    out = train(
        "out", keys, "train.max_steps=12", "train.save_dtype=float32", "train.evaluations=1"
    )
    recorded = load_head(out).provenance["chain_tau"]
    assert list(recorded) == [str(length) for length in range(1, depth + 1)]
    shard = Shard(out / "checkpoints/data/held-out.safetensors")
    prompts = [
        example.tokens[: example.start].tolist() for example in map(shard.read, range(len(shard)))
    ]
    for length in 1, 3:
        # The ratio rule drafts a chain, and so near temperature 0 it is the greedy one.
        engine = Engine.from_pretrained(
            out, device="cpu", tree_nodes=length + 1, lookup=False, acceptance="ratio"
        )
        done = engine.generate(prompts, 10, temperature=1e-5)
        tau = sum(len(one.token_ids) - 1 for one in done) / sum(one.steps for one in done)
        assert recorded[str(length)] == pytest.approx(tau, abs=1e-3)
    assert recorded["3"] > 1.1


def test_a_dry_run_foresees_the_number_of_steps(train, cli, short, toy_model, jsonl):
    rows = jsonl([{"text": "w1 w2 w3 w4 w5 w6 w7"}] * 20)
    keys = ["--data", rows, "train.epochs=2", "train.batch_tokens=45"]
    out = train("out", *keys)
    assert "trained for 4 steps" in train.errors
    assert (
        "steps: at most about 4\n"
        in cli("train", "--dry-run", "--target", toy_model, "--out", out, *short, *keys)[1]
    )


def test_a_folder_with_a_shipped_heads_name_is_spelled_as_a_folder(cli, short, toy_model, tmp_path):
    with contextlib.chdir(tmp_path):
        words = "--target", toy_model, "--out", "smollm2-135m", "train.max_steps=1"
        status, _, remarks = cli("train", *short, *words)
    assert status == 0, remarks
    assert "--head ./smollm2-135m" in remarks and "head.init=./smollm2-135m" in remarks
