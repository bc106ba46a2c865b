"""The folder of `serve --learn`: a head at all times, and nothing else. See docs/formats.md."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from drafthead.heads.checkpoint import StoredHead, load_head, save_head
from drafthead.heads.source import CONFIG
from drafthead.targets.target import Target
from drafthead.training.defaults import complete_train
from drafthead.training.init.new_head import prepare_head
from drafthead.training.online.target_tables import TargetTables
from drafthead.training.recipe import HeadRecipe, Recipe, TrainRecipe
from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import is_partial, lock_folder, read_versioned, write_json

VERSION = 1


def is_trained(provenance: dict[str, Any]) -> bool:
    """Tells a trained head from the random one that stands until a head first beats lookup."""
    return bool(provenance.get("lineage") or provenance.get("step"))


class OnlineFolder:
    """Locks and fills the folder that a server learns into."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._marker = self.path / "learning.json"
        self._lock = self.path / "learning.lock"

    def _check_ours(self) -> None:
        if self._marker.exists():
            read_versioned(self._marker, VERSION)
            return
        if self.path.is_file():
            raise DraftheadError(f"{self.path} is a file. Give --learn a folder.")
        if any(path != self._lock and not is_partial(path) for path in self.path.glob("*")):
            raise DraftheadError(
                f"{self.path} holds files that --learn did not write, and nothing will be "
                "overwritten. Choose another folder. --head names the head to start from."
            )

    def claim(self) -> AbstractContextManager[None]:
        """Locks the folder. A start that fails before `begin` leaves nothing behind."""
        self._check_ours()
        busy = f"another server is learning in {self.path}. Choose another folder."
        return lock_folder(self._lock, self._marker, busy)

    def stored(self) -> StoredHead | None:
        return load_head(self.path) if (self.path / CONFIG).exists() else None

    def begin(
        self, target: Target, init: str | None, draft_vocab_size: int | None
    ) -> tuple[TrainRecipe, tuple[int, ...]]:
        """Puts the head `init` there, or an untrained one, unless that is the folder's own.

        It returns how to train the head, and its taps.
        """
        wanted = HeadRecipe(init=init, draft_vocab_size=draft_vocab_size)
        start = prepare_head(Recipe(target.name, head=wanted), target, bind=False)
        if init != str(self.path):
            write_json(self._marker, {"format_version": VERSION})
            save_head(start.head, self.path, {"lineage": start.lineage, "step": 0})
        return complete_train(
            TrainRecipe(), start.head, TargetTables.device
        ), start.head.config.taps
