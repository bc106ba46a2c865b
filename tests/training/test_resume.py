"""Runs that are cut off and carried on, in one process and in two."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from accelerate.commands import launch as launcher
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file

import tiny
from drafthead.training.processes import take_fsdp_request
from drafthead.training.run_folder import RunFolder
from launching import CONFIGS, MISHAPS, launch, python

assert_equal = partial(torch.testing.assert_close, atol=0, rtol=0)


def state(folder):
    return load_file(folder / "checkpoints/state.safetensors")


def metrics(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def test_after_kills_signals_and_a_full_disk_the_same_command_ends_bit_equal(
    train, short, toy_model, tmp_path
):
    keys = [
        "train.max_steps=20",
        "train.save_every=4",
        "train.log_every=1",
        "head.kind=eagle",
        "data.batch_size=3",
    ]
    result = python(
        MISHAPS, "alone", "--target", toy_model, "--out", tmp_path / "cut", *short, *keys
    )
    ends = ["-9 0", "-9 0", "-9 4", "130 6", "1 6", "-9 8", "130 13", "-9 16"]
    assert result.stdout.splitlines() == ends, result.stderr
    assert "error: cannot write" in result.stderr and "Traceback" not in result.stderr
    cut, whole = train("cut", *keys), train("whole", *keys)
    assert_equal(state(cut), state(whole))
    assert_equal(load_file(cut / "model.safetensors"), load_file(whole / "model.safetensors"))
    assert metrics(cut) == metrics(whole)
    assert not list(cut.rglob("*.partial"))


def test_two_processes_match_one_shard_the_target_and_lose_nothing(
    train, short, toy_model, jsonl, tmp_path
):
    deep = tiny.save(
        tiny.make_model(vocab_size=12, num_hidden_layers=12),
        tmp_path / "deep",
        tiny.word_tokenizer(12),
    )
    texts = [
        " ".join(f"w{token}" for token in [1, 2, *tokens])
        for tokens in tiny.random_prompts(24, 12, 30)
    ]
    rows = jsonl({"prompt" if index % 4 == 0 else "text": text} for index, text in enumerate(texts))
    keys = [
        "--data",
        rows,
        "train.max_steps=4",
        "train.save_every=2",
        "train.follow_top=0",
        "data.batch_size=2",
    ]
    keys += ["data.max_new_tokens=4", "data.held_out=1"]
    words = ["--target", toy_model, *short, *keys, "train.accumulation=2"]
    result = launch("fsdp.yaml", MISHAPS, "together", tmp_path, deep, *words)
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("report-*"))]
    assert len(reports) == 2, result.stderr
    for report in reports:
        assert [report.get(n) for n in ("sharded", "whole", "skipped", "broken", "cut")] == [
            0,
            0,
            0,
            1,
            130,
        ], result.stderr
        # Those of the last layer and the output rows.
        assert 0.5 < report["held"] < 0.56 and report["copies"] <= 8
    assert reports[0]["tokens"] != reports[1]["tokens"]

    close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)
    close(state(tmp_path / "whole"), state(train("one", *keys)))
    sharded, unsharded = (
        metrics(tmp_path / "sharded"),
        metrics(train("one deep", *keys, "--target", deep)),
    )
    assert sharded == [pytest.approx(row, rel=2e-3) for row in unsharded]
    assert metrics(tmp_path / "skipped")[-1]["skipped"] == 1
    assert_equal(*(load_file(tmp_path / f"head-{rank}.safetensors") for rank in (0, 1)))

    # By SIGTERM; the next save was cut off by kill -9.
    assert RunFolder(tmp_path / "cut").checkpoint.state().step == 1
    shutil.copytree(tmp_path / "cut", tmp_path / "fewer")
    close(state(train("fewer", *keys)), state(tmp_path / "whole"))
    result = launch("two-cpu.yaml", "-m", "drafthead.training", *words, "--out", tmp_path / "cut")
    assert (result.returncode, "processes: 2" in result.stderr) == (0, True), result.stderr
    assert_equal(state(tmp_path / "cut"), state(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("name", "kind", "processes", "machines"),
    [("ddp", "MULTI_GPU", 8, 1), ("fsdp", "FSDP", 8, 1), ("multi-node", "MULTI_GPU", 16, 2)],
)
def test_accelerate_launches_the_configs_as_they_say(name, kind, processes, machines, monkeypatch):
    config = load_config_from_file(str(CONFIGS / f"{name}.yaml"))
    assert (config.distributed_type, config.num_processes, config.num_machines) == (
        kind,
        processes,
        machines,
    )
    assert (config.mixed_precision, config.use_cpu) == ("no", False)
    assert config.fsdp_config == ({"fsdp_version": 2} if kind == "FSDP" else {})

    launched = []
    monkeypatch.setattr(launcher, "multi_gpu_launcher", launched.append)
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda port: False)
    words = [
        "--config_file",
        str(CONFIGS / f"{name}.yaml"),
        "--main_process_ip",
        "127.0.0.1",
        "-m",
        "drafthead.training",
    ]
    launcher.launch_command(launcher.launch_command_parser().parse_args(words))
    (arguments,) = launched
    monkeypatch.setattr(os, "environ", launcher.prepare_multi_gpu_env(arguments))
    assert int(arguments.nproc_per_node) == 8
    if machines > 1:
        assert (arguments.rdzv_backend, arguments.rdzv_endpoint) == ("static", "127.0.0.1:29500")
    assert take_fsdp_request() == (kind == "FSDP")
    assert "ACCELERATE_USE_FSDP" not in os.environ


@pytest.mark.parametrize("name", ["DeepSpeed", "Megatron_LM"])
def test_a_launcher_that_would_take_over_the_backward_is_refused(name, train, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
    assert f"turns on {name}" in train("out", status=1)


def test_only_the_users_own_changes_stop_a_run_from_resuming(train, stopped, tmp_path):
    keys = ["train.max_steps=4", "data.states=online"]
    whole = train("whole", *keys, "train.depth=2")
    stopped("cut", *keys, "train.depth=2")
    assert "train.depth was 2, is None" in train("cut", *keys, status=1)
    assert "train.loss was soft_ce, is tv" in train(
        "cut", *keys, "train.depth=2", "train.loss=tv", status=1
    )

    # As if an earlier release had begun it: one without some keys, in which depth 2 was the
    # default.
    path = tmp_path / "cut/checkpoints/run.json"
    record = json.loads(path.read_text())
    record["recipe"]["train.depth"] = None
    for part in "recipe", "completed":
        record[part] = {
            key: value
            for key, value in record[part].items()
            if not key.startswith(("lora", "data.mix"))
        }
    path.write_text(
        json.dumps({key: record[key] for key in ("format_version", "recipe", "completed")})
    )
    assert_equal(state(train("cut", *keys, "train.save_every=1")), state(whole))


def test_weights_and_biases_continues_one_run_and_is_off_unless_asked_for(
    train, stopped, tmp_path, monkeypatch
):
    for name in "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    keys = ["train.max_steps=4", "train.log_every=1"]
    assert not (train("plain", *keys) / "wandb").exists()
    keys += ["wandb.project=heads", "wandb.mode=offline"]
    stopped("out", *keys)
    out = train("out", *keys)

    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    records = []
    for path in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        # A 7-byte header, and then records, each behind 7 bytes that hold its length. These fit in
        # one block.
        data, at = path.read_bytes(), 7
        while at < len(data):
            length = int.from_bytes(data[at + 4 : at + 6], "little")
            records.append(Record.FromString(data[at + 7 : at + 7 + length]))
            at += 7 + length
    assert {(r.run.project, r.run.run_id) for r in records if r.HasField("run")} == {
        ("heads", json.loads((out / "checkpoints/run.json").read_text())["id"])
    }
    rows = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item}
        for r in records
    ]
    assert {(r.metric.glob_name, r.metric.step_metric) for r in records if r.metric.glob_name} == {
        ("*", "step")
    }
    assert [(row["step"], row["loss"]) for row in rows if row] == [
        (row["step"], row["loss"]) for row in metrics(out)
    ]
