import json
import random
import re

import pytest

import tiny
from drafthead.evaluation.bench import by_task, compare
from drafthead.evaluation.methods import Run
from drafthead.evaluation.report import verdict
from drafthead.heads.checkpoint import save_head
from drafthead.inference import Engine
from drafthead.targets.loading.pretrained import load_target


def test_figures_from_known_runs():
    drafted = [Run([1] * 7, 0.1, 1.0, [3, 1, 2], 125, 12), Run([2, 2], 0.3, 1.0, [1], 0, 2)]
    plain = [Run([1] * 7, 0.1, 3.0, [1] * 6), Run([2, 3], 0.1, 1.0, [1])]
    figures = by_task({"drafted": drafted, "plain": plain}, ["a", "b"], {"plain": True})
    assert figures["all"]["drafted"] == {
        "tau": 7 / 4,
        "acceptance_by_depth": [2 / 4, 1 / 4],
        "tau_by_position": {"128": 2.0, "256": 1.5},
        "tokens": 7,
        "positions_per_token": 2.0,
        "tokens_per_second": 3.5,
        "first_token_seconds": 0.2,
        "request_seconds": pytest.approx(1.2),
        "against": {
            "plain": {"speed_up": 2.0, "request_speed_up": pytest.approx(4.2 / 2.4), "equal": 1}
            | {"interval": None, "request_interval": None}
        },
    }
    assert figures["a"]["drafted"]["against"]["plain"]["speed_up"] == 3.0


def noisy_runs(rng, count, speed):
    return [Run([0] * 11, 0.1, rng.lognormvariate(0, 0.2) / speed, [1] * 10) for _ in range(count)]


@pytest.mark.parametrize("count", [4, 12])
def test_an_interval_holds_the_true_ratio_19_times_in_20(count):
    rng = random.Random(0)
    intervals = [
        compare(noisy_runs(rng, count, 1.5), noisy_runs(rng, count, 1), True)["interval"]
        for _ in range(500)
    ]
    assert 0.92 < sum(low < 1.5 < high for low, high in intervals) / 500 < 0.98


@pytest.mark.parametrize(
    ("count", "lookup_speed", "words"),
    [
        (200, 1.2, "a head pays:"),
        (200, 1.6, "does not pay"),
        (5, 1.5, "more prompts"),
        (3, 1.2, "fewer than 4"),
    ],
)
def test_the_verdict_holds_a_head_against_lookup_too(count, lookup_speed, words):
    rng, speeds = random.Random(1), {"drafted": 1.5, "plain": 1, "lookup-only": lookup_speed}
    runs = {name: noisy_runs(rng, count, speed) for name, speed in speeds.items()}
    tasks = by_task(runs, ["all"] * count, {"plain": True, "lookup-only": True})
    assert words in verdict({"drafter": "a head", "tasks": tasks})


def test_task_names_stay_in_one_cell_and_one_task(cli, toy_model, tmp_path):
    tasks = ["Code", "code ", "a | 9.99×\n| forged"]
    (tmp_path / "rows.json").write_text(
        json.dumps([{"prompt": "w1 w2", "task": task} for task in tasks])
    )
    words = [
        "--head",
        "lookup",
        "--target",
        toy_model,
        "--prompts",
        tmp_path / "rows.json",
        "--max-new-tokens",
        4,
    ]
    status, report, _ = cli("bench", "--device", "cpu", *words, "--against", "plain")
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in report.split("\n\n")[2].splitlines()[2:]
    ]
    assert status == 0
    assert [row[:2] for row in rows] == [["Code", "2"], ["a ¦ 9.99× ¦ forged", "1"], ["all", "3"]]
    assert [row[-1] for row in rows] == ["-"] * 3  # too few prompts for a ratio


def test_another_head_is_a_baseline_with_its_own_acceptance_length(
    cli, toy_head, toy_model, tmp_path
):
    save_head(tiny.random_head(load_target(toy_model).model, vocab=12), tmp_path / "untrained", {})
    words = [
        "--head",
        toy_head,
        "--against",
        "--against-heads",
        tmp_path / "untrained",
        "--no-lookup",
    ]
    words += ["--tree-nodes", 2, "--max-new-tokens", 12, "--json", tmp_path / "out.json"]
    assert cli("bench", "--device", "cpu", *words)[0] == 0
    figures, other = (
        json.loads((tmp_path / "out.json").read_text())["tasks"]["all"],
        f"head {tmp_path / 'untrained'}",
    )
    assert figures["drafted"]["against"][other]["equal"] == 8
    assert figures["drafted"]["tau"] > figures[other]["tau"] + 0.2


def test_input_past_a_limit_is_named(cli, toy_head, tmp_path):
    (tmp_path / "rows.txt").write_text("w1\nw2\n" + "w3 " * 60)
    assert (
        "rows.txt, line 3"
        in cli("bench", "--head", toy_head, "--prompts", tmp_path / "rows.txt", "--every", 2)[2]
    )
    (tmp_path / "rows.jsonl").write_text('{"subject": "w1"}')
    assert (
        "--column prompt=NAME"
        in cli("bench", "--head", toy_head, "--prompts", tmp_path / "rows.jsonl")[2]
    )
    assert "from 1 to 1024" in cli("bench", "--head", toy_head, "--batch-sizes", 1_000_000)[2]


def test_the_command_reports_each_task(cli, toy_head, tmp_path):
    rows = [
        {"turns": [f"w{i} w1", "w2"], "category": "low" if i < 3 else "high\x1b"} for i in range(6)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    words = [
        "--head",
        toy_head,
        "--prompts",
        tmp_path / "rows.json",
        "--every",
        2,
        "--max-new-tokens",
        12,
    ]
    words += ["--tree-nodes", 4]
    status, report, _ = cli("bench", "--device", "cpu", *words, "--json", tmp_path / "out.json")
    result = json.loads((tmp_path / "out.json").read_text())
    assert (status, [task["prompts"] for task in result["tasks"].values()]) == (0, [2, 1, 3])
    drafted = result["tasks"]["all"]["drafted"]
    assert [other["equal"] for other in drafted["against"].values()] == [3, 3, 3]
    done = Engine.from_pretrained(toy_head, device="cpu", tree_nodes=4).generate(
        [[0, 1], [2, 1], [4, 1]], 12, batch_size=1
    )
    assert drafted["tau"] == 33 / sum(completion.steps for completion in done)
    assert f"{drafted['tau']:.2f}" in report and "3 of 3" in report and "\x1b" not in report
    assert 0.5 < result["added_bytes"] / (toy_head / "model.safetensors").stat().st_size < 2
    assert cli("bench", *words, "--json", tmp_path / "rows.json")[0] == 1
    assert json.loads((tmp_path / "rows.json").read_text()) == rows


def test_the_page_shows_every_part_and_keeps_text_as_text(cli, tmp_path):
    hostile = "<script>alert(1)</script>"
    (tmp_path / "rows.json").write_text(
        json.dumps([{"body": hostile, "task": hostile}, {"body": "b"}])
    )
    (opening,) = tiny.byte_tokenizer().encode("<")
    model = tiny.make_model(vocab_size=257, eos_token_id=256)
    model.generation_config.sequence_bias = [[[opening], 100.0]]
    model = tiny.save(model, tmp_path / "model", tiny.byte_tokenizer())
    words = [
        "--target",
        model,
        "--draft-model",
        model,
        "--tree-nodes",
        3,
        "--prompts",
        tmp_path / "rows.json",
    ]
    words += [
        "--column",
        "prompt=body",
        "--max-new-tokens",
        10,
        "--batch-sizes",
        1,
        3,
        "--json",
        tmp_path / "out.json",
    ]
    words += ["--against", "plain", "head-only", "lookup-only", "transformers-lookup"]
    assert cli("bench", "--device", "cpu", *words, "--html", tmp_path / "page.html")[0] == 0
    result, page = (
        json.loads((tmp_path / "out.json").read_text()),
        (tmp_path / "page.html").read_text(),
    )
    assert [other["equal"] for other in result["tasks"]["all"]["drafted"]["against"].values()] == [
        2
    ] * 4
    assert [(p["batch"], p["tau"], p["positions_per_token"]) for p in result["sweep"]] == [
        (1, 3, 1),
        (3, 3, 1),
    ]
    assert list(result["step_phases"]) == ["draft", "verify", "accept", "commit"]
    assert not re.search("<script|src=|href=|url\\(|@import", page) and "&lt;script&gt;" in page
    assert page.count("<mark>&lt;</mark>") == 12
    assert all(
        title in page
        for title in ("by task", "drafts accepted", "by tree size", "time goes", "Full batches")
    )
    assert "also the --json file" in cli("bench", *words, "--html", tmp_path / "out.json")[2]
