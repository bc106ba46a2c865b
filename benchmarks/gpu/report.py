"""Keeps what one stage of check.py has found, and saves each entry so that a timeout loses none."""

import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from drafthead.utils.errors import first_line
from drafthead.utils.files import write_json


class Report(logging.Handler):
    def __init__(self, device: str, path: Path) -> None:
        super().__init__(logging.WARNING)
        self.device = torch.device(device)
        self.on_gpu = device == "cuda"
        self._path = path
        self._figures: dict[str, Any] = {}
        self._checked: list[str] = []
        self._not_checked: list[str] = []
        self._errors: list[str] = []

    def save(self) -> None:
        found = {
            "figures": self._figures,
            "checked": self._checked,
            "not_checked": self._not_checked,
            "errors": self._errors,
        }
        write_json(self._path, found)

    def _add(self, entries: list[str], entry: str) -> None:
        if entry not in entries:
            entries.append(entry)
            self.save()

    def record(self, name: str, value: object) -> None:
        self._figures[name] = _rounded(value)
        print(f"{name}: {self._figures[name]}", flush=True)
        self.save()

    def fail(self, error: str) -> None:
        self._add(self._errors, error)

    def require(self, claim: str, holds: bool) -> None:
        """Records whether a claim holds. The stage goes on, since its figures are still wanted."""
        if holds:
            self._add(self._checked, claim)
        else:
            self.fail(f"not true: {claim}")

    def require_on_gpu(self, claim: str, holds: Callable[[], bool]) -> None:
        if self.on_gpu:
            self.require(claim, holds())
        else:
            self.skip(claim)

    def skip(self, claim: str) -> None:
        self._add(self._not_checked, claim)

    def emit(self, record: logging.LogRecord) -> None:
        self.fail(f"fallback: {record.getMessage()}")

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Fails the stage on an exception, and on a fallback, which is logged or says "slower"."""
        show = warnings.showwarning

        def on_warning(message: Warning | str, *details: Any) -> None:
            if "slower" in str(message):
                self.fail(f"fallback: {message}")
            show(message, *details)

        logger = logging.getLogger("drafthead")
        logger.addHandler(self)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = on_warning
                yield
        except Exception as error:
            traceback.print_exc()
            self.fail(f"{type(error).__name__}: {first_line(error)}")
        finally:
            logger.removeHandler(self)


def _rounded(value: object) -> object:
    """Rounds to four digits. JSON has no NaN, so that becomes text."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, float):
        text = f"{value:.4g}"
        return text if text in ("nan", "inf", "-inf") else float(text)
    return value
