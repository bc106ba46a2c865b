"""`train.minutes` and the progress bar, on a clock that only the work moves."""

import re
import time

import pytest
from tqdm import tqdm

from drafthead.heads.checkpoint import load_head
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.objective.losses import Objective
from drafthead.training.validation import Validator

KEYS = "train.minutes=1", "data.tokens=null", "data.batch_size=2"


@pytest.fixture
def run(train, monkeypatch):
    """Gives the share of a minute that went to generating, and how often the data was seen."""
    clock = {"generating": 0.0, "training": 0.0, "reading the clock": 0.0}
    answer, forward = LocalTeacher.answer, Objective.forward

    def now():
        clock["reading the clock"] += 1e-6
        return sum(clock.values())

    def timed(generating, training, *keys):
        def timed_answer(*arguments):
            examples = answer(*arguments)
            clock["generating"] += generating * sum(e.anchors for e in examples.values())
            return examples

        def timed_forward(self, batch, *rest):
            clock["training"] += training * len(batch.anchors)
            return forward(self, batch, *rest)

        monkeypatch.setattr(time, "monotonic", now)
        monkeypatch.setattr(LocalTeacher, "answer", timed_answer)
        monkeypatch.setattr(Objective, "forward", timed_forward)
        tokens = load_head(train("out", *KEYS, *keys)).provenance["tokens"]
        assert 55 < now() < 63
        return clock["generating"] / 60, clock["training"] / training / tokens

    return timed


def test_slow_training_gets_the_time_to_see_its_data_twice(run):
    share, epochs = run(0.02, 0.04)
    assert share < 0.3 and 1.8 < epochs < 4


def test_slow_generating_gets_no_more_than_its_share(run):
    share, epochs = run(0.05, 0.01)
    assert 0.5 < share < 0.65 and epochs > 2


def test_a_share_that_the_user_set_holds(run):
    share, epochs = run(0.02, 0.04, "data.time_share=0.6")
    assert share > 0.55 and epochs < 0.5


def test_slow_validations_leave_most_of_the_time_to_training(
    cli, short, toy_model, tmp_path, monkeypatch
):
    now = [0.0]

    def taking(seconds, method):
        def timed(*arguments):
            now[0] += seconds
            return method(*arguments)

        return timed

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(Objective, "forward", taking(2, Objective.forward))
    monkeypatch.setattr(Validator, "__call__", taking(8, Validator.__call__))
    keys = [key for key in short if not key.startswith("train.evaluations")]
    _, _, remarks = cli("train", "--target", toy_model, "--out", tmp_path, *keys, "train.minutes=1")
    assert int(re.search(r"trained for (\d+) steps", remarks)[1]) >= 18  # five would leave 10
    assert now[0] <= 60


def test_the_progress_bar_never_goes_back(train, monkeypatch):
    shown = []
    update = tqdm.update

    def watched(bar, step):
        update(bar, step)
        if bar.desc == "generating data":
            shown.append((bar.n, int(re.sub(r"\D", "", bar.postfix))))

    monkeypatch.setattr(tqdm, "update", watched)
    train("out", "train.max_steps=1", "data.batch_size=2")
    for figures in zip(*shown, strict=True):
        assert figures[-1] > figures[0]
        assert figures == pytest.approx(sorted(figures))
