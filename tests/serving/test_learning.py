"""`serve --learn`, with a real learner's process."""

import os
import random
import shutil
import signal
import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from drafthead.cli import serve as command
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.inference import loading
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.serving import worker
from drafthead.serving.learning import process as learner
from drafthead.serving.learning.recording import GeneralText, Recording
from drafthead.training.online.learner import Comparison
from drafthead.utils.errors import DraftheadError

LENGTH = 24


def start(stack, *words):
    parser = ArgumentParser()
    command.add_arguments(parser)
    arguments = parser.parse_args([*map(str, words), "--device", "cpu", "--tree-nodes", "6"])
    return command._load_to_learn(arguments, stack)


def prompts(count, seed):
    rng = random.Random(seed)
    return [rng.choices(range(12), k=5) for _ in range(count)]


def acceptance_length(served, asked):
    """And the texts."""
    names = "accepted_tokens_total", "decode_steps_total"
    before = [served.metric(name) for name in names]
    texts = [choice.text for choice in served.complete(asked, max_tokens=LENGTH).choices]
    accepted, steps = (served.metric(name) - old for name, old in zip(names, before, strict=True))
    return 1 + accepted / steps, texts


def test_a_head_grows_from_nothing_and_serving_outlives_the_learner(
    toy_model, tmp_path, serve, caplog, capfd
):
    folder = tmp_path / "head"
    unseen = prompts(16, "unseen")
    with ExitStack() as stack:
        core, learning = start(stack, "--target", toy_model, "--learn", folder)
        served = serve(core, learning)
        assert core.drafter is None and load_head(folder).provenance["step"] == 0
        with pytest.raises(DraftheadError, match="another server"):
            start(stack, "--learn", folder)
        lookup_alone, expected = acceptance_length(served, unseen)

        for seed in range(9):
            served.complete(prompts(64, seed), max_tokens=LENGTH)
        served.wait_until(lambda: served.metric("learner_steps") >= 140, seconds=180)
        served.wait_until(lambda: served.metric("head_swaps_total"), seconds=60)
        assert served.metric("learner_up") and served.metric("held_out_acceptance_length") > 1
        served.wait_until(lambda: served.metric("learning_gain") > 1)
        assert learning._general.num_tokens

        process = psutil.Process(learning.learner.pid)
        statuses = []
        step = core.step

        def watched_step():
            served.wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
            statuses.append(process.status())
            return step()

        core.step = watched_step
        learned, texts = acceptance_length(served, unseen)
        del core.step
        assert statuses and texts == expected and learned > 1.1 * lookup_alone
        served.wait_until(lambda: process.status() != psutil.STATUS_STOPPED)

        os.kill(process.pid, signal.SIGKILL)
        served.wait_until(lambda: "the learner has ended with status -9" in caplog.text)
        assert not served.metric("learner_up")
        assert acceptance_length(served, unseen)[1] == expected

    with ExitStack() as stack:
        core, learning = start(stack, "--learn", folder)
        assert core.drafter.provenance["step"] > 0
    assert not psutil.pid_exists(learning.learner.pid)
    names = {path.name for path in folder.iterdir()} - {"learning.lock"}
    assert names == {"config.json", "model.safetensors", "learning.json"}
    assert "swapped in a new head" in capfd.readouterr().err


def test_a_server_that_is_never_idle_learns_in_its_share_of_the_time(
    toy_model, tmp_path, serve, monkeypatch
):
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 3600)
    asked = prompts(64, 0)
    with ExitStack() as stack:
        words = "--target", toy_model, "--learn", tmp_path / "head", "--learn-share", 0.5
        core, learning = start(stack, *words)
        served = serve(core, learning)
        _, expected = acceptance_length(served, asked)
        seeds = count(1)

        def has_swapped():
            served.complete(prompts(64, next(seeds)), max_tokens=LENGTH)
            return served.metric("head_swaps_total")

        served.wait_until(has_swapped, seconds=240)
        assert core.drafter and acceptance_length(served, asked)[1] == expected


def test_the_folder_is_the_first_head_until_a_better_one_comes(toy_model, tmp_path, cli):
    head = tiny.random_head(AutoModelForCausalLM.from_pretrained(toy_model), vocab=8)
    save_head(head, tmp_path / "first", {})
    with ExitStack() as stack:
        start(stack, "--head", tmp_path / "first", "--target", toy_model, "--learn", tmp_path / "a")
    stored = load_head(tmp_path / "a")
    torch.testing.assert_close(stored.head.state_dict(), head.state_dict(), rtol=0, atol=0)
    assert [stage["name"] for stage in stored.provenance["lineage"]] == ["first"]
    assert cli("export", tmp_path / "a", "--format", "vllm", "--out", tmp_path / "out")[0] == 0


def test_learning_starts_from_the_head_that_was_chosen(toy_model, tmp_path, monkeypatch):
    head = tiny.random_head(AutoModelForCausalLM.from_pretrained(toy_model), vocab=8)
    save_head(head, tmp_path / "first", {})
    monkeypatch.setattr(loading, "shipped_head_for", lambda _: str(tmp_path / "first"))
    with ExitStack() as stack:
        start(stack, "--target", toy_model, "--learn", tmp_path / "a")
    torch.testing.assert_close(load_head(tmp_path / "a").head.state_dict(), head.state_dict())


def test_a_restart_refuses_a_head_for_another_model(toy_model, chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "_PROGRAM", "import signal; signal.pause()")
    for name, model in ("first", toy_model), ("other", chat_model):
        head = tiny.random_head(AutoModelForCausalLM.from_pretrained(model), vocab=8)
        save_head(head, tmp_path / name, {})

    def served_model(head):
        with ExitStack() as stack:
            return start(stack, "--head", tmp_path / head, "--learn", tmp_path / "a")[0].target.name

    assert served_model("first") == served_model("first") == toy_model
    with pytest.raises(DraftheadError, match=f"other is a head for {chat_model}"):
        served_model("other")
    shutil.rmtree(tmp_path / "first")
    assert served_model("first") == toy_model


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on a signal that only Linux sends")
def test_a_paused_learner_ends_with_the_thread_that_started_it(monkeypatch):
    program = learner._PROGRAM.partition("from drafthead")[0]
    program += "import os; os.kill(os.getpid(), signal.SIGSTOP)"
    monkeypatch.setattr(learner, "_PROGRAM", program)

    def start_and_pause():
        process = learner.LearnerProcess(None, print)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        return process

    with ThreadPoolExecutor() as pool:
        process = pool.submit(start_and_pause).result()
    with closing(process):
        assert process._process.wait(30) == -signal.SIGKILL


def test_bad_flags_and_foreign_folders_are_refused_and_nothing_is_left(tmp_path, cli):
    (tmp_path / "notes.txt").write_text("mine")
    for words, cause in [
        ([tmp_path], "did not write"),
        ([tmp_path / "notes.txt"], "is a file"),
        ([""], "is empty"),
        ([tmp_path / "new", "--learn-share", "20"], "from 0 to 0.5"),
        ([tmp_path / "new", "--fixed-tree"], "neither"),
        ([tmp_path / "new" / "deep", "--head", tmp_path / "absent"], "there is no head"),
    ]:
        status, _, remarks = cli("serve", "--port", 0, "--learn", *words)
        assert status == 1 and cause in remarks
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_examples_hold_the_targets_states_and_distribution_behind_a_reused_prefix(chat_model):
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    core = load_core("lookup", chat_model, device="cpu", tree_nodes=4).with_config(prefill_chunk=4)
    examples = []
    prefix = (5, 6, 7) * 6
    for last, keep in (8, None), (9, examples.append):
        recording = Recording(Request(0, (*prefix, last), SamplingParams(10)), (1, 3), 257, keep)
        outputs = [recording.observe(output) for output in core.run([recording.request])]
    assert outputs[-1].completion.cached_tokens == 16
    assert all(output.logprobs is None and output.hidden_states is None for output in outputs)

    (example,) = examples
    assert example.tokens[19:].tolist() == tiny.reference(model, [*prefix, 9], 10)
    expected = model(example.tokens[None, :-1], output_hidden_states=True)
    states = torch.cat([expected.hidden_states[tap][0] for tap in (1, 3)], -1)
    torch.testing.assert_close(example.states.float(), states, rtol=0.01, atol=1e-3)
    logprobs = expected.logits[0, 18:].log_softmax(-1).topk(20).values
    torch.testing.assert_close(example.top_log_probs.float(), logprobs, rtol=0.01, atol=1e-3)


def test_general_text_is_the_targets_own(chat_model):
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    examples = []
    text = GeneralText(load_core(None, chat_model, device="cpu").backend, (1,), examples.append)
    while not examples:
        text.step()
    prompt, answer = (
        part.tolist() for part in examples[0].tokens.tensor_split([examples[0].start])
    )
    assert answer == tiny.reference(model, prompt, len(answer))


def test_clients_see_no_difference_and_a_full_queue_drops_examples(
    chat_model, tmp_path, served, serve, monkeypatch, caplog
):
    monkeypatch.setattr(learner, "_PROGRAM", "import signal; signal.pause()")  # it never reads
    monkeypatch.setattr(learner, "QUEUE_TOKENS", 40)
    with ExitStack() as stack:
        core, state = start(stack, "--target", chat_model, "--learn", tmp_path)
        learns = serve(core, state)
        for options in {"logprobs": 2}, {"logprobs": 1, "echo": True}, {}, *[{"n": 8}] * 6:
            ours, theirs = (
                server.complete("Hello there", temperature=1, seed=1, **options).choices[0]
                for server in (learns, served)
            )
            assert ours.text == theirs.text
            assert bool(ours.logprobs) == bool(theirs.logprobs)
            if ours.logprobs:
                tops = ours.logprobs.top_logprobs[1:], theirs.logprobs.top_logprobs[1:]
                assert tops[0] == [pytest.approx(top, abs=1e-4) for top in tops[1]]
        assert 0 < learns.metric("recorded_choices_total") < 50
        assert state.learner._num_queued < 40 + 23

        (tmp_path / "model.safetensors").write_bytes(b"damaged")
        state._winner = Comparison(1, 2, 4)
        learns.wait_until(lambda: "learning has failed" in caplog.text)
        assert learns.chat().choices[0].message == served.chat().choices[0].message
