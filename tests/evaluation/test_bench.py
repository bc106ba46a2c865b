import json

from drafthead.evaluation.bench import Run, by_task
from drafthead.inference import Engine


def test_figures_from_known_runs():
    drafted = [Run([1] * 7, 0.1, 1.0, [3, 1, 2], 125), Run([2, 2], 0.3, 1.0, [1])]
    plain = [Run([1] * 7, 0.1, 3.0, [1] * 6), Run([2, 3], 0.1, 1.0, [1])]
    figures = by_task({"drafted": drafted, "plain": plain}, ["a", "b"], {"plain": True})
    assert figures["all"]["drafted"] == {
        "tau": 7 / 4,
        "acceptance_by_depth": [2 / 4, 1 / 4],
        "tau_by_position": {"128": 2.0, "256": 1.5},
        "tokens": 7,
        "tokens_per_second": 3.5,
        "first_token_seconds": 0.2,
        "against": {"plain": {"speed_up": 2.0, "equal": 1}},
    }
    assert figures["a"]["drafted"]["against"]["plain"] == {"speed_up": 3.0, "equal": 1}


def test_the_command_reports_each_task(cli, toy_head, tmp_path):
    rows = [{"turns": [f"w{i} w1", "w2"], "category": "low" if i < 3 else "high\x1b"} for i in range(6)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    words = ["--head", toy_head, "--prompts", tmp_path / "rows.json", "--every", 2, "--max-new-tokens", 12]
    status, report, _ = cli("bench", "--device", "cpu", *words, "--json", tmp_path / "out.json")
    result = json.loads((tmp_path / "out.json").read_text())
    assert (status, [task["prompts"] for task in result["tasks"].values()]) == (0, [2, 1, 3])
    drafted = result["tasks"]["all"]["drafted"]
    assert [other["equal"] for other in drafted["against"].values()] == [3, 3]
    done = Engine.from_pretrained(toy_head, device="cpu").generate([[0, 1], [2, 1], [4, 1]], 12, batch_size=1)
    assert drafted["tau"] == 33 / sum(completion.steps for completion in done)
    assert f"{drafted['tau']:.2f}" in report and "3 of 3" in report and "\x1b" not in report
    assert result["added_bytes"] > (toy_head / "model.safetensors").stat().st_size
    assert cli("bench", *words, "--json", tmp_path / "rows.json")[0] == 1
    assert json.loads((tmp_path / "rows.json").read_text()) == rows
