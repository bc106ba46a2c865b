"""A run's output folder: claiming it, and its resumable state. docs/formats.md describes the layout."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from drafthead._errors import DraftheadError
from drafthead._files import PARTIAL, read_versioned, write_json, write_tensors
from drafthead.training.recipe import Recipe

VERSION = 1


@dataclass
class RunState:
    step: int = 0
    progress: float = 0  # through the schedule, from 0 to 1
    seconds: float = 0  # of the time budget that are used
    evaluations: int = 0
    finished: bool = False


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / "checkpoints"
        self._record, self._state = self.checkpoints / "run.json", self.checkpoints / "state.safetensors"

    @property
    def has_state(self) -> bool:
        return self._state.exists()

    def check(self, recipe: Recipe, part: str = "recipe") -> None:
        """Refuses a folder that holds anything but this same run, by the recipe as given or as "completed"."""
        if not self._record.exists():
            found = [p for p in self.path.rglob("*") if p.is_file() and p.suffix not in (PARTIAL, ".lock")]
            if found or self.path.is_file():
                what = f"holds other files, such as {found[0].relative_to(self.path)}" if found else "is a file"
                raise DraftheadError(f"{self.path} {what}, and nothing will be overwritten. Choose another --out.")
        elif self.has_state:
            before, now = read_versioned(self._record, VERSION)[part], recipe.portable()
            changes = [
                f"{key} was {value}, is {now.get(key)}" for key, value in before.items() if now.get(key) != value
            ]
            if changes:
                raise DraftheadError(
                    f"{self.path} holds a run with another recipe ({'; '.join(changes)}).\n"
                    "Repeat the first command to resume it, or choose another --out."
                )

    @contextmanager
    def claim(self, recipe: Recipe, completed: Recipe) -> Iterator[None]:
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.checkpoints / "run.lock").acquire(blocking=False)
        except Timeout:
            raise DraftheadError(f"another run is using {self.path}. Wait for it, or choose another --out.") from None
        with held:
            self.check(completed, "completed")
            for leftover in self.path.rglob(f".*{PARTIAL}"):
                leftover.unlink()
            record = {"format_version": VERSION, "recipe": recipe.portable(), "completed": completed.portable()}
            write_json(self._record, record)
            yield

    def log(self, **metrics: float) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def save(self, state: RunState, head: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """All in one file, so that a crash cannot leave parts of two checkpoints."""
        tensors = {f"head/{name}": value for name, value in head.state_dict().items()}
        for number, optimizer in enumerate(optimizers):
            for weight, values in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{number}/{weight}/{name}": value for name, value in values.items()}
        write_tensors(self._state, tensors, {"format_version": str(VERSION), "state": json.dumps(asdict(state))})

    @contextmanager
    def _open_state(self) -> Iterator[Any]:
        try:
            with safe_open(self._state, "pt") as file:
                if (found := (file.metadata() or {}).get("format_version")) != str(VERSION):
                    raise DraftheadError(f"{self._state} has format version {found}. Upgrade drafthead.")
                yield file
        except SafetensorError as error:
            raise DraftheadError(f"{self._state} is damaged ({error}). Delete it to train from the start.") from error

    def state(self) -> RunState:
        if not self.has_state:
            return RunState()
        with self._open_state() as file:
            return RunState(**json.loads(file.metadata()["state"]))

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        with self._open_state() as file:
            names = [name for name in list(file.keys()) if name.startswith(prefix)]
            return {name.removeprefix(prefix): file.get_tensor(name).clone() for name in names}

    def restore(self, optimizers: Sequence[Optimizer]) -> None:
        for number, optimizer in enumerate(optimizers):
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in self.tensors(f"optimizer/{number}/").items():
                weight, name = key.split("/")
                state[int(weight)][name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
