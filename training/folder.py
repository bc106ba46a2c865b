"""A run's output folder: claiming it, and its resumable state. docs/formats.md describes the layout."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim import Optimizer

from drafthead._errors import DraftheadError
from drafthead._files import PARTIAL, open_versioned, read_versioned, write_json, write_tensors
from drafthead.training.recipe import Recipe

VERSION = 1


@dataclass
class RunState:
    step: int = 0
    progress: float = 0  # through the schedule, from 0 to 1
    seconds: float = 0  # of the time budget that are used
    evaluations: int = 0
    tokens: int = 0  # learned from
    skipped: int = 0  # steps that were not finite
    finished: bool = False


def _changes(record: dict[str, Any], recipe: Recipe) -> list[str]:
    """Only keys that the user set, then or now, can differ: a new key or a new default is no change of theirs."""
    now = recipe.portable()
    given = Recipe().portable() | record["recipe"]
    return [
        f"{key} was {given.get(key)}, is {now.get(key)}"
        for key in dict.fromkeys([*record.get("stated", ()), *recipe.stated])
        if key in given | now and now.get(key) not in (given.get(key), record["completed"].get(key, given.get(key)))
    ]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / "checkpoints"
        self._record, self._state = self.checkpoints / "run.json", self.checkpoints / "state.safetensors"
        self.rows = self.checkpoints / f".rows{PARTIAL}"  # scratch, for as long as the folder is claimed

    @property
    def has_state(self) -> bool:
        return self._state.exists()

    def resume(self, recipe: Recipe) -> Recipe:
        """The recipe with the values that its run began with. Refuses a folder that holds anything else."""
        if not self._record.exists():
            found = next((p for p in self.path.rglob("*") if p.is_file() and p.suffix not in (PARTIAL, ".lock")), None)
            if found or self.path.is_file():
                what = f"holds other files, such as {found.relative_to(self.path)}" if found else "is a file"
                raise DraftheadError(f"{self.path} {what}, and nothing will be overwritten. Choose another --out.")
            return recipe
        record = read_versioned(self._record, VERSION)
        if not (changes := _changes(record, recipe)):
            return recipe.with_values(record["completed"] | {"target": recipe.target})
        if self.has_state:
            raise DraftheadError(
                f"{self.path} holds a run with another recipe ({'; '.join(changes)}).\n"
                "Repeat the first command to resume it, or choose another --out."
            )
        return recipe

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the folder. A run that fails before it is recorded leaves nothing behind."""
        made = [path for path in (self.checkpoints, *self.checkpoints.parents) if not path.exists()]
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        lock = self.checkpoints / "run.lock"
        try:
            held = FileLock(lock).acquire(blocking=False)
        except Timeout:
            raise DraftheadError(f"another run is using {self.path}. Wait for it, or choose another --out.") from None
        with held:
            for leftover in self.path.rglob(f".*{PARTIAL}"):
                leftover.unlink()
            try:
                yield
            finally:
                self.rows.unlink(missing_ok=True)
                if not self._record.exists():
                    with suppress(OSError):
                        lock.unlink()
                        for path in made:
                            path.rmdir()

    def record(self, recipe: Recipe, completed: Recipe) -> str:
        """Notes the recipe as given and with its defaults. Returns the run's id, which resuming keeps."""
        before = read_versioned(self._record, VERSION) if self._record.exists() else {}
        record = {"format_version": VERSION, "id": before.get("id") or secrets.token_hex(6)}
        record |= {"stated": [key for key in recipe.stated if key in recipe.portable()], "recipe": recipe.portable()}
        write_json(self._record, record | {"completed": completed.portable()})
        return str(record["id"])

    def save(self, state: RunState, head: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """All in one file, so that a crash cannot leave parts of two checkpoints."""
        tensors = {f"head/{name}": value for name, value in head.state_dict().items()}
        for number, optimizer in enumerate(optimizers):
            for weight, values in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{number}/{weight}/{name}": value for name, value in values.items()}
        write_tensors(self._state, tensors, {"format_version": str(VERSION), "state": json.dumps(asdict(state))})

    def _open_state(self) -> AbstractContextManager[Any]:
        return open_versioned(self._state, VERSION, "Delete it to train from the start.")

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
