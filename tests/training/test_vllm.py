"""vLLM as the teacher. interop/teacher_check.py does the same against the real one."""

import json
import os
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fake_vllm
import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import load_head
from drafthead.targets.loading.pretrained import load_meta_target, load_target
from drafthead.targets.loading.tables import TablesOnlyTarget
from drafthead.training import step
from drafthead.training.vllm import state_files
from drafthead.training.vllm.teacher import VllmTeacher

pytestmark = pytest.mark.filterwarnings("ignore:.*trying again", "ignore:.*take over")
CPU = torch.device("cpu")


def tables_of(folder):
    target = TablesOnlyTarget(load_meta_target(str(folder), torch.float32, CPU))
    target.load_tables()
    return target


@pytest.mark.parametrize(
    "family", ["llama", "granite", "gpt2", "neox", "gemma4_moe", "cohere2", "qwen3_5", "lfm2"]
)
def test_the_tables_alone_give_the_models_logits(family, tmp_path):
    model = tiny.make_model(family, tie_word_embeddings=family in ("gpt2", "gemma4_moe"))
    model.save_pretrained(tmp_path, max_shard_size="7KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in shards.items() if not any(map(str.isdigit, name))}
    for file in {*shards.values()} - needed:
        (tmp_path / file).unlink()
    tokens = torch.tensor([[3, 1, 4, 1, 5]])
    last = []
    load_target(model).layers[-1].register_forward_hook(lambda *call: last.append(call[-1]))
    expected = model(tokens, output_hidden_states=True)

    target = tables_of(tmp_path)
    residual = (last[0][0] if isinstance(last[0], tuple) else last[0])[0]
    torch.testing.assert_close(target.logits(residual), expected.logits[0])
    torch.testing.assert_close(target.final_state(residual), expected.hidden_states[-1][0])
    assert torch.equal(target.embed(tokens), model.get_input_embeddings()(tokens))
    assert len(needed) < len({*shards.values()})


def test_a_quantized_lm_head_is_refused(toy_model, tmp_path):
    tiny.save(AutoModelForCausalLM.from_pretrained(toy_model), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].to(torch.float8_e4m3fn)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(DraftheadError, match=r"lm_head\.weight .* is quantized"):
        tables_of(tmp_path)


@pytest.fixture
def taught(cli, short, chat_model, jsonl, tmp_path, monkeypatch):
    """Starts servers by the command that a dry run prints. Gives the run's words, and the servers."""
    monkeypatch.setattr(state_files, "_SHOWING_SECONDS", 0.01)
    rows = jsonl({"turns": [f"q{index}", "more"]} for index in range(9))
    words = ["--target", chat_model, "--data", rows, "train.max_steps=4", "train.batch_tokens=9"]
    words += ["data.max_new_tokens=4", "train.log_every=1"]

    def start(*keys, count=1):
        models = [load_target(chat_model).model for _ in range(count)]
        servers = [stack.enter_context(fake_vllm.running(one, chat_model)) for one in models]
        remote = [
            f"data.server.url={','.join(server.url for server in servers)}",
            f"data.server.states={tmp_path / 'states'}",
            "data.server.retries=1",
        ]
        status, shown, remarks = cli("train", "--dry-run", *short, *words, *keys, *remote)
        assert status == 0, remarks
        for server in servers:
            server.start_as(shown)
        return [*words, *keys], remote, servers

    with ExitStack() as stack:
        yield start


def losses(out):
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def left_over(server):
    return [path.name for path in server.folder.iterdir()]


@pytest.mark.parametrize(
    "keys",
    ["data.states=online", "head.kind=eagle data.max_length=16", "data.states=auto data.disk_gb=0"],
)
def test_a_run_equals_the_local_teachers_and_leaves_no_file(taught, train, chat_model, keys):
    words, remote, (server,) = taught(*keys.split())
    out = train("remote", *words, *remote)
    assert "vllm serve" in train.errors and left_over(server) == []
    assert losses(out) == pytest.approx(losses(train("local", *words)), rel=1e-2)
    assert load_head(out).head.config.target.is_of(load_target(chat_model))


def test_the_next_steps_states_are_asked_for_before_this_step_runs(taught, train, monkeypatch):
    words, remote, _ = taught("data.states=online")
    asked, early = set(), []
    prefetch, train_step = VllmTeacher.prefetch, step.Updater.train_step

    def noted(self, texts):
        texts = list(texts)
        asked.update(map(tuple, texts))
        prefetch(self, texts)

    def checked(self, parts, *rest):
        known = set(asked)
        parts = list(parts)
        early.append((known, {tuple(e.tokens[:-1].tolist()) for p in parts for e in p.examples}))
        return train_step(self, parts, *rest)

    monkeypatch.setattr(VllmTeacher, "prefetch", noted)
    monkeypatch.setattr(step.Updater, "train_step", checked)
    # A new head is first fitted to all of these few examples.
    monkeypatch.setattr("drafthead.training.run.fit_to_data", lambda *_: None)
    train("out", *words, *remote)
    (known, first), (_, second), *_ = early
    assert second - first and second <= known


def test_faults_pass_another_server_takes_over_and_an_outage_loses_nothing(taught, train, stopped):
    words, remote, (flaky, dying) = taught("data.states=online", count=2)
    expected = losses(train("calm", *words, *remote))
    assert len(flaky.seen) > 5 < len(dying.seen)

    flaky.seen.clear(), dying.seen.clear()
    flaky.fault = {3: 503, 6: "cut", 9: "unwritten"}.get
    dying.fault = lambda number: 503 if number > 4 else None
    stopped("rough", *words, *remote)
    flaky.fault = lambda number: 503
    assert "run the same command again" in train("rough", *words, *remote, status=1)
    flaky.fault = dying.fault = lambda number: None
    assert losses(train("rough", *words, *remote)) == expected
    assert "resuming at step 2" in train.errors and left_over(flaky) == []


def other_model(server):
    server.model = tiny.make_model(seed=1, vocab_size=257)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (other_model, "another model or other taps"),
        (lambda server: server.taps.insert(0, server.taps.pop()), "another model or other taps"),
        (lambda server: server.taps.pop(0), r"tokens, taps and width are"),
        (lambda server: vars(server).update(folder=server.folder.parent / "taps-1"), "other taps"),
        (lambda server: server.listed.update(root="someone/else"), "runs someone/else"),
        (lambda server: server.listed.update(max_model_len=20), "it takes 20 tokens"),
        (lambda server: vars(server).update(fault=lambda _: "other tokens"), "other token ids"),
        (lambda server: vars(server).update(fault=lambda _: "no states"), "no hidden states"),
        (lambda server: vars(server).update(fault=lambda _: "unwritten"), "see that folder"),
    ],
)
def test_a_wrong_server_is_refused_before_any_data_is_generated(
    taught, train, tmp_path, spoil, cause
):
    words, remote, (server,) = taught()
    spoil(server)
    assert cause in train("out", *words, *remote, status=1)
    assert len(server.seen) <= 3 and not (tmp_path / "out").exists()


def test_a_reply_reaches_no_file_outside_the_folder_and_only_stale_ones_are_swept(tmp_path):
    folder = tmp_path / "taps-4"
    folder.mkdir()
    names = "cmpl-old.safetensors", "cmpl-old.safetensors.lock", "mine.safetensors"
    for path in [*(folder / name for name in names), tmp_path / "cmpl-1.safetensors"]:
        path.touch()
        os.utime(path, (0, 0))
    (folder / "cmpl-new.safetensors").touch()
    files = state_files.StateFiles(folder, (1, 32), timeout=60)
    for named in tmp_path / "cmpl-1.safetensors", folder / "../cmpl-1.safetensors":
        with pytest.raises(state_files.Mismatch):
            files.take(str(named), [1])
    files.sweep()
    kept = {path.name for path in tmp_path.rglob("*.safetensors*")}
    assert kept == {"mine.safetensors", "cmpl-new.safetensors", "cmpl-1.safetensors"}
