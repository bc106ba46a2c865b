"""The two promises: programs written against a release keep working, and what it stored still
opens.

Each folder here was written by the commit that it is named after, and is never regenerated.
"""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from drafthead.inference import Engine

HERE = Path(__file__).parent
RELEASE = HERE / "c94b399"
surface = runpy.run_path(str(HERE / "surface.py"))
SURFACE = json.loads((RELEASE / "surface.json").read_text())
OUTPUTS = json.loads((RELEASE / "outputs.json").read_text())
PROMPTS, LENGTH = OUTPUTS["prompts"], OUTPUTS["max_new_tokens"]
TRAIN = [
    *("train", "--cpu", "--target", "target", "data.max_new_tokens=10", "data.held_out=4"),
    *("data.tokens=300", "train.batch_tokens=60", "train.evaluations=2"),
]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))


def load(head, **options):
    return Engine.from_pretrained(head, "target", device="cpu", **options)


@pytest.mark.filterwarnings("error:.*other weights")
@pytest.mark.parametrize("kind", OUTPUTS["steps"])
def test_a_head_of_each_kind_drafts_as_it_did(kind):
    done = load(f"heads/{kind}", tree_nodes=2, lookup=False).generate(PROMPTS, LENGTH)
    assert tiny.ids(done) == [one["token_ids"] for one in OUTPUTS["calls"][0]["completions"]]
    steps = sum(one.steps for one in done)
    assert steps == pytest.approx(OUTPUTS["steps"][kind], abs=1)
    assert steps < (LENGTH - 1) * len(PROMPTS) - 2


@pytest.mark.parametrize("head", [None, "heads/eagle3"])
def test_seeds_give_the_same_tokens(head):
    engine = load(head)
    for call in OUTPUTS["calls"]:
        done = engine.generate(PROMPTS, LENGTH, **call["settings"])
        assert [{"token_ids": c.token_ids, "finish_reason": c.finish_reason} for c in done] == call[
            "completions"
        ]


def test_the_ratio_rule_gives_the_same_tokens_for_a_seed_and_a_chain():
    engine = load("heads/eagle3", tree_nodes=4, acceptance="ratio")
    assert tiny.ids(engine.generate(PROMPTS, LENGTH, temperature=1.0, seed=3)) == OUTPUTS["ratio"]


def test_the_stopped_run_resumes_to_the_same_head(cli):
    status, _, remarks = cli(
        *TRAIN, "train.max_steps=8", "train.save_dtype=float32", "--out", "stopped"
    )
    assert status == 0, remarks
    assert "resuming at step 5" in remarks
    expected = load_file("resumed.safetensors")
    torch.testing.assert_close(load_file("stopped/model.safetensors"), expected, atol=2e-4, rtol=0)


def test_the_store_is_read_whole_and_not_written_again(cli):
    shards = {path: path.read_bytes() for path in Path("store").glob("*.safetensors")}
    status, _, remarks = cli(*TRAIN, "data.store=store", "train.max_steps=2", "--out", "again")
    assert status == 0, remarks
    assert {path: path.read_bytes() for path in Path("store").glob("*.safetensors")} == shards
    folders = ["heads/eagle3", "again"]
    then, now = (
        json.loads(Path(folder, "config.json").read_text())["provenance"] for folder in folders
    )
    assert (now["examples"], now["tokens"]) == (then["examples"], then["tokens"])


def test_bench_keeps_its_json_keys(cli):
    words = [
        "--head",
        "heads/eagle3",
        "--target",
        "target",
        "--device",
        "cpu",
        "--max-new-tokens",
        8,
    ]
    assert cli("bench", *words, "--tree-nodes", 4, "--batch-sizes", 2, "--json", "now.json")[0] == 0
    then, now = (
        surface["key_paths"](json.loads(Path(name).read_text()))
        for name in ("bench.json", "now.json")
    )
    assert then - now == set()


def test_every_call_that_was_valid_still_is():
    now = surface["signatures"]()
    assert SURFACE["signatures"].keys() - now.keys() == set()
    for name, then in SURFACE["signatures"].items():
        for index, old in enumerate(then or []):
            if old["kind"] == "POSITIONAL_OR_KEYWORD":
                assert now[name][index] == old, name
            elif old["kind"] == "KEYWORD_ONLY":
                assert old in now[name], name
        for new in now[name] or []:
            assert new in then or new["default"] is not None or new["kind"] == "VAR_KEYWORD", name


def test_every_flag_and_recipe_key_is_still_there():
    now = surface["flags"]()
    for name, then in SURFACE["flags"].items():
        assert now[name]["nargs"] == then["nargs"], name
        assert set(then["choices"]) <= set(now[name]["choices"] or then["choices"]), name
    assert all(name in SURFACE["flags"] for name, flag in now.items() if flag["required"])
    assert set(SURFACE["recipe_keys"]) <= set(surface["recipe_keys"]())
