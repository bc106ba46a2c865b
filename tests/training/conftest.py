import json
import os
import signal

import pytest

from drafthead.training import trainer

SHORT = "--cpu data.max_new_tokens=10 data.held_out=4 data.tokens=300 train.batch_tokens=60 train.evaluations=2"


@pytest.fixture
def short():
    return SHORT.split()


@pytest.fixture
def train(cli, toy_model, tmp_path):
    """A short run in this process.

    Gives its folder, or its stderr if it is meant to fail; `errors` has that too.
    """

    def run(name, *keys, status=0):
        code, _, run.errors = cli(
            "train", "--target", toy_model, "--out", tmp_path / name, *SHORT.split(), *keys
        )
        assert code == status, run.errors
        return run.errors if status else tmp_path / name

    return run


@pytest.fixture
def stopped(train, monkeypatch):
    """A run that gets SIGTERM in its second step."""

    def run(*words):
        step = trainer.Trainer._step

        def signalled(self, indices):
            if self.state.step == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            return step(self, indices)

        with monkeypatch.context() as patch:
            patch.setattr(trainer.Trainer, "_step", signalled)
            assert "saved step 2" in train(*words, status=130)

    return run


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write
