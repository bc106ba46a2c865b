"""A run's output folder: what it holds, and who may write there. See docs/formats.md."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from drafthead.heads.names import as_head_name
from drafthead.heads.source import CONFIG, WEIGHTS
from drafthead.training.checkpoint import Checkpoint
from drafthead.training.data.store import LOCK
from drafthead.training.recipe import Recipe
from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import (
    is_partial,
    lock_folder,
    read_versioned,
    remove_scratch,
    scratch_path,
    write_json,
)

VERSION = 1
# What a run did if its release lacked the key.
_UNRECORDED = {
    "train.stretch_share": 0.0,
    "train.shortlist": 0,
    "train.wiring": False,
    "data.drop_media": True,
}


def _changes(record: dict[str, Any], recipe: Recipe) -> dict[str, str]:
    """Describes each key that differs from the recorded run's.

    Only keys that the user set, then or now, count: a new key or default is no change of theirs.
    """
    now = recipe.portable()
    given = Recipe().portable() | record["recipe"]
    changes = {}
    for key in [*record.get("stated", ()), *recipe.stated]:
        completed = (_UNRECORDED | record["completed"]).get(key, given.get(key))
        # A folder that has a shipped head's name could once be named without the ./
        if key == "head.init" and now[key] == f"./{completed}":
            continue
        if key in given | now and now.get(key) not in (given.get(key), completed):
            changes[key] = f"{key} was {given.get(key)}, is {now.get(key)}"
    return changes


def _is_retry(record: dict[str, Any], changes: dict[str, str]) -> bool:
    """Tells whether a run that diverged is being started again with other `train.*` keys."""
    return bool(record.get("diverged") and changes) and all(
        key.startswith("train.") for key in changes
    )


class RunFolder:
    """Locks a run's folder, and keeps the record that a later attempt is compared with."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.checkpoint = Checkpoint(self.checkpoints / "state.safetensors")
        self.rows = scratch_path(self.checkpoints / "rows")  # for as long as the folder is claimed
        self._record_path = self.checkpoints / "run.json"
        self._lock_path = self.checkpoints / "run.lock"

    def _record(self) -> dict[str, Any]:
        if not self._record_path.exists():
            return {}
        return read_versioned(self._record_path, VERSION, required=("recipe", "completed"))

    @property
    def has_head(self) -> bool:
        return (self.path / WEIGHTS).exists() and (self.path / CONFIG).exists()

    @property
    def _holds_work(self) -> bool:
        return (
            self.checkpoint.exists()
            or (self.path / WEIGHTS).exists()
            or (self.path / CONFIG).exists()
        )

    @property
    def finished(self) -> bool:
        """Tells whether the run is done, even if its checkpoint has since been deleted."""
        return (
            bool(self._record().get("finished") and self.has_head)
            or self.checkpoint.state().finished
        )

    @property
    def provenance(self) -> dict[str, Any]:
        """Returns the lineage, and the commits of the target and the data, as the run began."""
        return dict(self._record().get("provenance", {}))

    def resume(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with the values that its run began with.

        It refuses a folder that holds anything else.
        """
        record = self._record()
        if not record:
            self._check_empty()
            return recipe
        changes = _changes(record, recipe)
        began_with = _UNRECORDED | record["completed"]
        began_with |= {"target": recipe.target, "head.init": recipe.head.init}
        if not changes:
            return recipe.with_values(began_with)
        if _is_retry(record, changes):
            return recipe.with_values(
                {k: v for k, v in began_with.items() if not k.startswith("train.")}
            )
        if self._holds_work:
            raise DraftheadError(
                f"{self.path} holds a run with another recipe ({'; '.join(changes.values())}).\n"
                "Repeat the first command to resume it, or choose another --out. "
                f"There, head.init={as_head_name(self.path)} continues from its head."
            )
        return recipe

    def _check_empty(self) -> None:
        advice = "and nothing will be overwritten. Choose another --out."
        if self.path.is_file():
            raise DraftheadError(f"{self.path} is a file, {advice}")
        for path in self.path.rglob("*"):
            is_ours = path == self._lock_path or path.name == LOCK or is_partial(path)
            if path.is_file() and not is_ours:
                raise DraftheadError(
                    f"{self.path} holds other files, such as {path.relative_to(self.path)}, {advice}"
                )

    def compare(self, origin: Mapping[str, Any]) -> bool:
        """Refuses data or a target other than the run's, and tells whether it recorded them."""
        recorded = self._record().get("origin")
        if recorded is None or not self._holds_work:
            return False
        for key in origin:
            if recorded.get(key, origin[key]) != origin[key]:
                raise DraftheadError(
                    f"{self.path} holds a run for another {key}, and is left as it is. "
                    "Put that back as it was, or choose another --out."
                )
        return True

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the folder. A run that fails before it is recorded leaves nothing behind."""
        busy = f"another run is using {self.path}. Wait for it, or choose another --out."
        with lock_folder(self._lock_path, self._record_path, busy):
            remove_scratch(self.path)
            try:
                yield
            finally:
                self.rows.unlink(missing_ok=True)

    def begin(
        self,
        given: Recipe,
        completed: Recipe,
        origin: Mapping[str, Any],
        provenance: Mapping[str, Any],
    ) -> str:
        """Records the run, once it has been compared. Returns its id, which resuming keeps."""
        before = self._record()
        if before and _is_retry(before, _changes(before, given)):
            self.checkpoint.path.unlink(missing_ok=True)
            before = {}
        kept = before if self.checkpoint.exists() else {}
        run_id: str = before.get("id") or secrets.token_hex(6)
        keys = given.portable()
        record = {
            "format_version": VERSION,
            "id": run_id,
            "stated": [key for key in given.stated if key in keys],
            "recipe": keys,
            "completed": completed.portable(),
            "origin": kept.get("origin", origin),
            "provenance": kept.get("provenance", provenance),
        }
        write_json(self._record_path, record)
        return run_id

    def mark(self, outcome: Literal["finished", "diverged"]) -> None:
        write_json(self._record_path, self._record() | {outcome: True})
