"""A run's figures: always in `metrics.jsonl`, and in Weights & Biases if the recipe asks."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path

from accelerate import Accelerator

from drafthead.training.recipe import Recipe
from drafthead.utils.errors import DraftheadError, first_line
from drafthead.utils.files import replacing


class Metrics:
    """Logs a run's figures. Only the first process has one."""

    def __init__(
        self, accelerator: Accelerator, folder: Path, recipe: Recipe, run_id: str, step: int
    ) -> None:
        self.accelerator = accelerator
        self.path = folder / "metrics.jsonl"
        self._rewind(step)
        if wandb := recipe.wandb if recipe.wandb.project else None:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            given = {"entity": wandb.entity, "name": wandb.name or folder.name, "mode": wandb.mode}
            options = {"id": run_id, "resume": "allow", "dir": str(folder), **given}
            try:
                accelerator.init_trackers(wandb.project, recipe.shareable(), {"wandb": options})
                # wandb drops a step below one that it has, and a resumed run repeats some. So its
                # own step only counts the lines, and the charts go by ours.
                accelerator.get_tracker("wandb", unwrap=True).define_metric("*", step_metric="step")
            except Exception as error:  # wandb has many kinds, for logins, names and the network
                raise DraftheadError(
                    f"cannot start Weights & Biases: {first_line(error)}\nLog in, or set wandb.mode=offline."
                ) from error

    def _rewind(self, step: int) -> None:
        """Drops what was logged after the last checkpoint, since those steps are taken again."""
        if self.path.exists():
            with (
                replacing(self.path) as scratch,
                self.path.open("rb") as old,
                scratch.open("wb") as new,
            ):
                for line in old:
                    with suppress(ValueError):  # the last one may have been cut off
                        new.write(line if step and json.loads(line)["step"] <= step else b"")

    def log(self, step: int, **figures: float) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
        self.accelerator.log({"step": step, **finite})
