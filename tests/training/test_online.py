"""The learner of `serve --learn`, in this process."""

import copy
import math
import pickle
import random
from dataclasses import replace

import pytest
import torch

import tiny
from drafthead import DraftheadError
from drafthead.evaluation.replay import Answer, replay
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.heads.kinds import new_head
from drafthead.heads.registry import BUILT_IN
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.data.store import Example
from drafthead.training.objective import losses
from drafthead.training.online import replay_buffer as online_examples
from drafthead.training.online.folder import OnlineFolder
from drafthead.training.online.learner import Learner, Setup
from drafthead.training.online.replay_buffer import Mixture, cropped, is_held_out
from drafthead.training.online.target_tables import TargetTables


@pytest.fixture(scope="module")
def core(toy_model):
    return load_core("lookup", toy_model, device="cpu", tree_nodes=8)


def examples(core, taps, count=80):
    rng = random.Random(0)
    prompts = [rng.choices(range(12), k=5) for _ in range(count)]
    return list(
        LocalTeacher(core.backend, taps, 16, 48).answer(prompts, 20, 0, rng, math.inf).values()
    )


def fed_learner(core, folder, init, lookup=False, **changes):
    recipe, taps = OnlineFolder(folder).begin(core.target, init, None)
    recipe = replace(recipe, batch_tokens=128, **changes)
    learner = Learner(Setup(folder, TargetTables(core.target), recipe, True, lookup))
    for example in examples(core, taps):
        learner.add(example, "traffic")
    return learner


@pytest.mark.parametrize("kind", BUILT_IN)
def test_every_kind_learns_and_the_folder_holds_the_winner(core, kind, tmp_path):
    save_head(new_head(kind, core.target, 8), tmp_path / "first", {})
    learner = fed_learner(core, tmp_path / "live", str(tmp_path / "first"), learning_rate=0.03)
    for _ in range(12):
        learner.train_step()
    comparison = learner.compare()
    assert comparison.is_won

    served = load_core(tmp_path / "live", device="cpu", tree_nodes=8, lookup=False)
    held_out = [e for e in examples(core, served.drafter.taps) if is_held_out(e)]
    assert len(held_out) == comparison.num_requests
    assert engine_tau(served, held_out) == pytest.approx(comparison.candidate, rel=0.03)


def engine_tau(core, examples):
    steps = 0
    for example in examples:
        request = Request(0, tuple(example.tokens[: example.start].tolist()), SamplingParams(20))
        steps += sum(output.phase == "decode" for output in core.run([request]))
    return sum(example.anchors for example in examples) / steps


def test_a_head_that_got_worse_is_not_saved(core, tmp_path):
    learner = fed_learner(core, tmp_path, None, lookup=True, learning_rate=0.03)
    assert not learner.compare().is_won  # against lookup alone
    for _ in range(40):
        learner.train_step()
    first = learner.compare()
    saved = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    for weight in learner._average.parameters():
        weight.normal_()
    second = learner.compare()
    assert first.is_won and not second.is_won and second.current == first.candidate
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == saved
    assert load_head(tmp_path).provenance["step"] == 40


def test_steps_that_are_not_finite_are_reported_and_do_not_go_on_for_ever(
    core, tmp_path, monkeypatch
):
    learner = fed_learner(core, tmp_path, None)
    monkeypatch.setitem(losses.LOSSES, "soft_ce", lambda p, log_q: log_q.sum(-1) * torch.nan)
    with pytest.warns(match="skipped a step"), pytest.raises(DraftheadError, match="in a row"):
        for _ in range(20):
            learner.train_step()


def test_one_request_that_is_not_finite_spoils_no_step(core, tmp_path):
    learner = fed_learner(core, tmp_path, None)
    example = next(e for e in examples(core, (1, 2, 3), 4) if not is_held_out(e))
    with pytest.warns(match="skips requests"):
        learner.add(replace(example, states=example.states * torch.inf), "traffic")
    for _ in range(16):
        learner.train_step()
    assert learner.compare().candidate > 1.2


def test_the_learner_of_a_model_on_a_gpu_trains_on_the_cpu_with_a_cpus_recipe(core, tmp_path):
    on_gpu = copy.copy(core.target)
    on_gpu.device = torch.device("cuda")
    recipe, _ = OnlineFolder(tmp_path).begin(on_gpu, None, None)
    assert (recipe.depth, recipe.shortlist, recipe.precision) == (3, 2048, "float32")

    half = load_target(tiny.make_model().bfloat16())
    tables = pickle.loads(pickle.dumps(TargetTables(half)))
    tokens = torch.arange(half.vocab_size)
    torch.testing.assert_close(tables.embed(tokens), half.embed(tokens).float(), rtol=0, atol=0)


def test_the_draft_vocabulary_stays_where_the_head_has_rows_of_its_own_for_it(core, tmp_path):
    first = new_head("dflash", core.target, 4, options={"previous_token_rank": 2})
    save_head(first, tmp_path / "first", {})
    learner = fed_learner(core, tmp_path / "live", str(tmp_path / "first"))
    learner.train_step()
    assert learner._head.vocab.tolist() == first.vocab.tolist()


def test_replay_with_lookup_alone_gives_the_engines_acceptance_length(core):
    written = examples(core, (1,), count=6)
    answers = [Answer(e.tokens, e.start, e.states) for e in written]
    replayed = replay(None, core.target, answers, branching=True, lookup=True)
    assert replayed == pytest.approx(engine_tau(core, written)) and replayed > 1


def blank(length, start, mark=0):
    places = torch.arange(length)
    return Example(places + mark, start, places[start:], places[start:], places[:-1, None])


def test_a_long_example_keeps_its_parts_in_line():
    example = cropped(blank(3000, 2000))
    assert example.tokens.tolist() == list(range(464, 2512))
    assert example.top_ids.tolist() == example.tokens[example.start :].tolist()
    assert example.states[:, 0].tolist() == example.tokens[:-1].tolist()


def test_the_mixture_is_bounded_has_general_text_and_runs_out(monkeypatch):
    monkeypatch.setattr(online_examples, "TRAFFIC_TOKENS", 4000)
    mixture = Mixture(100)
    mixture.add(blank(10, 2, mark=-1), "general")
    for mark in range(300):
        mixture.add(blank(20, 2, mark), "traffic")
    marks = []
    while mixture.has_batch:
        *traffic, general = (int(example.tokens[0]) for example in mixture.batch())
        assert general == -1
        marks += traffic
    assert marks[:200] == list(range(100, 300)) and min(marks) == 100
    assert len(marks) == pytest.approx(4 * 200, abs=6)
