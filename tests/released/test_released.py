"""What a release stored opens whole in every later one, through the commands and `Engine` alone.

Each release's folder was written by the commit that it is named after, and is never regenerated.
All were written for the model in `target`, with the command `TRAIN`.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from drafthead.inference import Engine

HERE = Path(__file__).parent
OUTPUTS = {
    release: json.loads((HERE / release / "outputs.json").read_text())
    for release in ("c94b399", "4a6f39a")
}
HEADS = [(release, name) for release, outputs in OUTPUTS.items() for name in outputs["steps"]]
TRAIN = [
    *("train", "--cpu", "--target", "target", "data.max_new_tokens=10", "data.held_out=4"),
    *("data.tokens=300", "train.batch_tokens=60", "train.evaluations=2"),
]


@pytest.fixture(autouse=True)
def outputs(release, tmp_path, monkeypatch):
    """Moves into a copy of the release's folder, and gives the outputs that it recorded."""
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / "copy"))
    shutil.copytree(HERE / "target", "target")
    return OUTPUTS[release]


def generate(engine, outputs, **settings):
    return engine.generate(outputs["prompts"], outputs["max_new_tokens"], **settings)


def load(head, **options):
    return Engine.from_pretrained(head, "target", device="cpu", **options)


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def check_drafts(head, outputs, expected_steps):
    done = generate(load(head, tree_nodes=2, lookup=False), outputs)
    greedy = outputs["calls"][0]["completions"]
    assert [one.token_ids for one in done] == [one["token_ids"] for one in greedy]
    assert sum(one.steps for one in done) == pytest.approx(expected_steps, abs=1)


@pytest.mark.filterwarnings("error:.*other weights")
@pytest.mark.parametrize(("release", "name"), HEADS)
def test_a_head_drafts_as_it_did(name, outputs):
    check_drafts(f"heads/{name}", outputs, outputs["steps"][name])


def holds(now, then):
    """Tells whether a JSON value has all that an older one had. It may have gained keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    return now == then


@pytest.mark.parametrize(("release", "name"), HEADS)
def test_a_head_that_is_continued_keeps_every_weight_and_setting(name, cli):
    unchanged = "train.max_steps=1", "train.learning_rate=1e-9", "train.save_dtype=float32"
    words = f"head.init=heads/{name}", "data.store=store", "--out", "again"
    status, _, remarks = cli(*TRAIN, *words, *unchanged)
    assert status == 0, remarks
    weights = [load_file(f"{folder}/model.safetensors") for folder in ("again", f"heads/{name}")]
    torch.testing.assert_close(*weights, check_dtype=False, atol=1e-6, rtol=0)
    now, then = config("again"), config(f"heads/{name}")
    assert now["provenance"]["lineage"][-1]["held_out_tau"] == then["provenance"]["held_out_tau"]
    del then["provenance"], then["target"]["name"], then["format_version"]
    assert holds(now, then)


@pytest.mark.parametrize("head", [None, "heads/eagle3"])
@pytest.mark.parametrize("release", OUTPUTS)
def test_seeds_give_the_same_tokens(head, outputs):
    engine = load(head)
    for call in outputs["calls"]:
        done = generate(engine, outputs, **call["settings"])
        found = [{"token_ids": one.token_ids, "finish_reason": one.finish_reason} for one in done]
        assert found == call["completions"]


@pytest.mark.parametrize("release", OUTPUTS)
def test_the_ratio_rule_gives_the_same_tokens_for_a_seed_and_a_chain(outputs):
    engine = load("heads/eagle3", tree_nodes=4, acceptance="ratio")
    done = generate(engine, outputs, temperature=1.0, seed=3)
    assert [one.token_ids for one in done] == outputs["ratio"]


@pytest.mark.parametrize(
    ("release", "suffix", "keys"),
    [
        ("c94b399", "", []),
        ("4a6f39a", "", []),
        # Its MLP is as wide as its draft vocabulary, so that release gave the MLP to AdamW.
        ("4a6f39a", "-mlp", ["head.intermediate_size=12", "data.store=store"]),
    ],
)
def test_a_stopped_run_resumes_to_the_same_head(suffix, keys, cli):
    words = "train.max_steps=8", "train.save_dtype=float32", "--out", f"stopped{suffix}"
    status, _, remarks = cli(*TRAIN, *keys, *words)
    assert status == 0, remarks
    assert "resuming at step 5" in remarks
    resumed = load_file(f"stopped{suffix}/model.safetensors")
    expected = load_file(f"resumed{suffix}.safetensors")
    torch.testing.assert_close(resumed, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("release", ["4a6f39a"])
def test_a_stopped_run_keeps_its_optimizers_when_it_is_stopped_again(cli):
    words = [*TRAIN, "head.intermediate_size=12", "data.store=store", "train.max_steps=8"]
    words += ["train.save_dtype=float32", "--out", "stopped-mlp"]
    with register_optimizer_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM)):
        assert "saved step 6" in cli(*words)[2]
    assert "resuming at step 6" in cli(*words)[2]
    resumed = load_file("stopped-mlp/model.safetensors")
    torch.testing.assert_close(resumed, load_file("resumed-mlp.safetensors"), atol=2e-4, rtol=0)


@pytest.mark.parametrize("release", OUTPUTS)
def test_the_store_is_read_whole_and_not_written_again(cli):
    shards = {path: path.read_bytes() for path in Path("store").glob("*.safetensors")}
    status, _, remarks = cli(*TRAIN, "data.store=store", "train.max_steps=2", "--out", "again")
    assert status == 0, remarks
    assert {path: path.read_bytes() for path in Path("store").glob("*.safetensors")} == shards
    then, now = (config(folder)["provenance"] for folder in ("heads/eagle3", "again"))
    assert (now["examples"], now["tokens"]) == (then["examples"], then["tokens"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("release", ["4a6f39a"])
def test_a_server_goes_on_from_the_head_in_its_learn_folder(outputs):
    stored = {path: path.read_bytes() for path in Path("learned").iterdir()}
    serve = "-m drafthead serve --target target --learn learned --port 0 --device cpu"
    with subprocess.Popen(
        [sys.executable, *serve.split()], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            remarks = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+/v1", remarks)):
                remarks += (line := server.stderr.readline())
                assert line, remarks
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=address[0], api_key="none", http_client=http) as client:
                reply = client.completions.create(
                    model=client.models.list().data[0].id,
                    prompt=outputs["prompts"][0],
                    max_tokens=outputs["max_new_tokens"],
                    temperature=0,
                )
        finally:
            server.terminate()
    assert "going on from the head" in remarks
    greedy = outputs["calls"][0]["completions"][0]["token_ids"]
    assert reply.choices[0].text.split() == [f"w{token}" for token in greedy]
    assert {path: path.read_bytes() for path in stored} == stored
    check_drafts("learned", outputs, outputs["learned_steps"])
