"""Runs that go wrong, and others that need processes. Each batch of them pays for importing torch only once.

mishaps.py alone WORDS...                  one process, forked and cut off again and again
mishaps.py together FOLDER DEEP WORDS...   under accelerate launch
mishaps.py each JSON                       the same, for a list of runs that go well
"""

import json
import os
import resource
import signal
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator
from safetensors.torch import save_file

from drafthead.cli import main
from drafthead.training import trainer
from drafthead.training.run_folder import RunFolder
from drafthead.training.step import Updater


def killed_writing(name, occurrence=1):
    """kill -9, when a file is half written."""
    calls, replace = count(1), Path.replace

    def cut(scratch, path):
        if path.name.startswith(name) and next(calls) == occurrence:
            os.truncate(scratch, scratch.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(scratch, path)

    return patch.object(Path, "replace", cut)


def at_step(number, action):
    step = trainer.Trainer._step

    def with_action(self, indices):
        if self.state.step + 1 == number:
            action()
        return step(self, indices)

    return patch.object(trainer.Trainer, "_step", with_action)


def signalled(step, number):
    return at_step(step, lambda: os.kill(os.getpid(), number))


def alone(*words):
    """Prints the exit status and the saved step after each."""
    mishaps = [
        killed_writing("run.json"),
        killed_writing("round-00001"),
        killed_writing("state", 2),
        signalled(6, signal.SIGTERM),
        # As on a full disk.
        at_step(7, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))),
        killed_writing("config.json"),
        signalled(13, signal.SIGINT),
        signalled(18, signal.SIGKILL),
    ]
    for mishap in mishaps:
        if not (child := os.fork()):
            with mishap:
                os._exit(main(["train", *words]))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(
            status,
            RunFolder(Path(words[words.index("--out") + 1])).checkpoint.state().step,
            flush=True,
        )


@contextmanager
def not_finite_once():
    backward, factors = Updater._backward, iter([torch.nan])

    def spoiled(self, part, sampled_softmax):
        return backward(self, part._replace(weight=part.weight * next(factors, 1)), sampled_softmax)

    with patch.object(Updater, "_backward", spoiled):
        yield


def together(folder, deep, *words):
    folder, rank, report = Path(folder), int(os.environ["RANK"]), {}
    backward, step = Updater._backward, trainer.Trainer.run

    def train(name, *keys, only_second=None):
        with only_second if only_second and rank else patch.dict({}):
            report[name] = main(["train", *words, "--out", str(folder / name), *keys])
        (folder / f"report-{rank}.json").write_text(json.dumps(report))
        torch.distributed.barrier()

    def held_after(self, *arguments, **keywords):
        step(self, *arguments, **keywords)
        weights = list(self.corpus.target.model.parameters())
        held = sum(
            (w.to_local() if hasattr(w, "to_local") else w).untyped_storage().nbytes()
            for w in weights
        )
        report["held"] = held / sum(w.numel() * w.element_size() for w in weights)
        report["copies"] = len(self.corpus.teacher.backend.model.packed)

    def counted(self, part, sampled_softmax):
        tokens = sum(example.anchors for example in part.examples)
        report.setdefault("tokens", []).append(tokens * bool(part.weight))
        return backward(self, part, sampled_softmax)

    def kept(self, *arguments, **keywords):
        step(self, *arguments, **keywords)
        save_file(dict(self.head.state_dict()), folder / f"head-{rank}.safetensors")

    with patch.object(Accelerator, "end_training"):  # the process group has to outlast each run
        with patch.object(trainer.Trainer, "run", held_after):
            # This first run takes the launcher's FSDP.
            train("sharded", "--target", deep, "data.states=online")
        with patch.object(Updater, "_backward", counted):
            train("whole")
        with patch.object(trainer.Trainer, "run", kept):
            train("skipped", only_second=not_finite_once())
        train("broken", "--data", str(folder / "missing.jsonl"))
        train("cut", only_second=signalled(1, signal.SIGTERM))
        with killed_writing("state"):
            train("cut")


def each(runs):
    with patch.object(Accelerator, "end_training"):
        for words in json.loads(runs):
            assert main(["train", *words]) == 0, words


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
