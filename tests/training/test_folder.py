"""A run's folder is compared before it is skipped or overwritten, and loses nothing."""

import json
import shutil
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from drafthead import DraftheadError
from drafthead.heads.checkpoint import load_head
from drafthead.training import validation
from drafthead.training.data import store
from drafthead.training.objective import losses
from drafthead.training.run_folder import RunFolder
from drafthead.utils import files
from drafthead.utils.files import scratch_path

STATE = "checkpoints/state.safetensors"


def texts(word):
    return [{"text": f"w{word} w2 w3 w4 w5 w6 w{index}"} for index in range(10)]


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }


@pytest.mark.parametrize("deleted", ["nothing", "the checkpoint", "the examples", "the origin"])
def test_a_finished_run_is_skipped_only_for_its_own_recipe_data_and_weights(
    deleted, train, jsonl, toy_model, tmp_path
):
    target = shutil.copytree(toy_model, tmp_path / "target")
    words = ["out", "--target", target, "--data", jsonl(texts(1)), "train.max_steps=2"]
    out = train(*words)
    if deleted == "the checkpoint":
        (out / STATE).unlink()
    elif deleted == "the examples":
        shutil.rmtree(out / "checkpoints/data")
    elif deleted == "the origin":  # as release 0.1.0 wrote it
        record = json.loads((out / "checkpoints/run.json").read_text())
        old = {
            key: record[key] for key in ("format_version", "id", "stated", "recipe", "completed")
        }
        (out / "checkpoints/run.json").write_text(json.dumps(old))
    before = contents(out)

    train(*words)
    assert "already trained" in train.errors
    assert "train.max_steps was 2, is 1" in train(*words, "train.max_steps=1", status=1)
    jsonl(texts(7))
    assert "another data" in train(*words, status=1)
    jsonl(texts(1))
    weights = load_file(target / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"] *= 2
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    assert "another weights" in train(*words, status=1)
    assert contents(out) == before


def test_a_stopped_run_does_not_resume_on_other_data_or_from_another_head(
    train, stopped, jsonl, toy_head, tmp_path
):
    init = shutil.copytree(toy_head, tmp_path / "init")
    words = ["out", "--data", jsonl(texts(1)), "train.max_steps=3", f"head.init={init}"]
    stopped(*words)
    jsonl(texts(7))
    assert "another data" in train(*words, f"data.store={tmp_path / 'new'}", status=1)
    jsonl(texts(1))
    shutil.copytree(train("other", "train.max_steps=1"), init, dirs_exist_ok=True)
    assert "another head.init" in train(*words, status=1)


def test_a_run_resumes_on_the_commit_of_a_hub_set_that_it_began_with(train, stopped, monkeypatch):
    import datasets
    import huggingface_hub

    newest = SimpleNamespace(resolved="1")
    monkeypatch.setattr(huggingface_hub, "resolve_revision", lambda *_, **__: newest)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, **k: datasets.Dataset.from_list(texts(k["revision"]))
    )
    words = ["out", "--data", "owner/set/en@main", "train.max_steps=3"]
    stopped(*words)
    newest.resolved = "7"
    provenance = load_head(train(*words)).provenance
    assert (
        provenance["data_revisions"]
        == {provenance["recipe"]["data.source"]: "1"}
        == {"owner/set/en@main": "1"}
    )
    assert "another data" in train(*words, status=1)


def test_without_its_checkpoint_a_run_keeps_its_head_until_that_is_beaten(
    train, stopped, monkeypatch, tmp_path
):
    stopped("out", "train.max_steps=4")
    (tmp_path / "out" / STATE).unlink()
    head = (tmp_path / "out/model.safetensors").read_bytes()
    assert "another recipe" in train("out", "train.max_steps=1", status=1)
    monkeypatch.setattr(validation, "replay", lambda *_, **__: 0.5)
    assert (train("out", "train.max_steps=4") / "model.safetensors").read_bytes() == head


def test_damage_to_any_part_of_a_checkpoint_is_named(train, stopped, tmp_path):
    stopped("out", "train.max_steps=4")
    path = tmp_path / "out" / STATE
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    without_one = dict(sorted(tensors.items())[:-1])
    for damaged, header in [
        (tensors | {"head/fc.weight": tensors["head/fc.weight"] * 0}, metadata),
        (tensors | {"optimizer/1/0/step": torch.tensor(7.0)}, metadata),
        (without_one, metadata),
        (tensors, metadata | {"state": metadata["state"].replace('"step": 2', '"step": 3')}),
    ]:
        save_file(damaged, path, header)
        assert "state.safetensors is damaged" in train("out", "train.max_steps=4", status=1)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_diverged_run_fails_and_its_advice_can_be_followed(dtype, train):
    keys = ["train.max_steps=6", "train.save_every=1", f"train.save_dtype={dtype}"]
    errors = train("out", *keys, "train.learning_rate=1e30", status=1)
    assert "Lower train.learning_rate" in errors and "saved" not in errors
    assert "seed was 0" in train("out", *keys, "train.learning_rate=0.01", "seed=1", status=1)
    again, fresh = (train(name, *keys, "train.learning_rate=0.01") for name in ("out", "fresh"))
    torch.testing.assert_close(load_file(again / STATE), load_file(fresh / STATE), atol=0, rtol=0)
    assert "another recipe" in train("out", *keys, "train.learning_rate=0.02", status=1)


def test_a_run_whose_steps_were_mostly_skipped_is_not_called_saved(train, monkeypatch):
    monkeypatch.setitem(losses.LOSSES, "soft_ce", lambda p, log_q: log_q.sum(-1) * torch.nan)
    assert "3 of 3 steps were not finite" in train("out", "train.max_steps=3", status=1)


def test_saved_means_that_the_head_loads(train, monkeypatch):
    save_head = validation.save_head

    def torn(head, folder, *arguments):
        save_head(head, folder, *arguments)
        (folder / "model.safetensors").write_bytes(
            (folder / "model.safetensors").read_bytes()[:-4] + b"torn"
        )

    monkeypatch.setattr(validation, "save_head", torn)
    assert "cannot load the head" in train("out", "train.max_steps=1", status=1)


def test_only_our_own_files_are_deleted(train, stopped, tmp_path):
    out = tmp_path / "out"
    examples = out / "checkpoints/data"
    examples.mkdir(parents=True)
    # Release 0.1.0 could leave the last three, if it was killed before it had recorded anything.
    theirs = [out / ".thesis.partial", out / "checkpoints/.rows.partial"]
    theirs += [out / "checkpoints/.run.json.41.partial", examples / ".data.json.41.partial"]
    for path in theirs:
        path.write_text("text")

    stopped("out", "train.max_steps=3")
    (out / "inner").mkdir()
    theirs += [examples / "mine.safetensors", scratch_path(out / "inner/config.json")]
    ours = [scratch_path(path) for path in (out / STATE, out / "a", examples / "data.json")]
    ours.append(RunFolder(out).rows)
    for path in theirs + ours:
        path.write_text("text")
    train("out", "train.max_steps=3")
    assert [path for path in theirs + ours if path.exists()] == theirs
    origin = json.loads((examples / "data.json").read_text())["origin"]
    store.Store(examples, origin, [1], 1).forget()
    assert all(path.exists() for path in theirs)


def test_the_second_run_on_a_new_store_waits_and_then_compares(tmp_path, monkeypatch):
    folder = tmp_path / "store"
    waiting = threading.Event()
    errors = []

    def second():
        try:
            with store.claim_store(folder):
                store.Store(folder, {"weights": "w", "data": "b"}, [1], 8).save(None)
        except DraftheadError as error:
            errors.append(str(error))

    monkeypatch.setattr(files, "note", lambda text: waiting.set())
    thread = threading.Thread(target=second)
    with store.claim_store(folder):
        thread.start()
        assert waiting.wait(60)
        store.Store(folder, {"weights": "w", "data": "a"}, [1], 8).save(None)
    thread.join()
    assert errors == [f"{folder} holds examples for another data. Choose another folder."]


def test_a_run_holds_its_store_while_it_generates(train, tmp_path, monkeypatch):
    save = store.Store.save
    free = []

    def watched(self, rounds):
        with suppress(Timeout), FileLock(self.folder / "data.lock", blocking=False):
            free.append(rounds)
        save(self, rounds)

    monkeypatch.setattr(store.Store, "save", watched)
    train("out", "train.max_steps=1", f"data.store={tmp_path / 'store'}")
    assert (tmp_path / "store/data.json").exists() and not free
