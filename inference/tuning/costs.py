"""What a step costs on this machine: measured on the rows in flight, and cached."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch

from drafthead._errors import DraftheadError
from drafthead._files import read_versioned, write_json
from drafthead.inference.drafting.drafter import Drafter
from drafthead.targets.backends.tree import Backend
from drafthead.targets.cache.dense import causal
from drafthead.targets.kernels.build import cache_folder, processor

Work = Callable[[], object]
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_HOPELESS = 2.5  # plain steps; no larger tree is tried once one costs this much
_VERSION, _REPEATS, _LIFE_SECONDS = 1, 3, 7 * 86400


class Costs(NamedTuple):
    passes: dict[int, float]  # seconds of a target pass, by nodes in each row's tree
    level: float  # seconds for the drafter to add a level


def seconds(work: Work, device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def measure(
    backend: Backend, drafter: Drafter | None, rows: int, prepare: Callable[[Work], Work] = lambda work: work
) -> Costs:
    """The drafter must have read its rows. `prepare` turns work into what a step would run, such as a CUDA graph."""
    device = backend.target.device
    one = torch.zeros(rows, 1, dtype=torch.long, device=device)

    def level() -> None:
        assert drafter
        logits = drafter.begin(one[:, 0])
        if drafter.max_depth != 1:
            logits = drafter.extend(one, one, causal(rows, 1, device))
        logits.float().log_softmax(-1).topk(min(8, logits.shape[-1]))

    works: dict[int, Work] = {}
    best: dict[int, float] = {}
    for nodes in SIZES:
        works[nodes] = prepare(lambda nodes=nodes: backend.rehearse(rows, nodes))  # type: ignore[misc]
        best[nodes] = seconds(works[nodes], device)
        if nodes > 2 and min(best[nodes], seconds(works[nodes], device)) > _HOPELESS * min(best.values()):
            break
    if drafter:
        works[0] = prepare(level)
    for _ in range(_REPEATS):  # in turns, so that a busy moment cannot spoil all timings of one size
        for nodes, work in works.items():
            best[nodes] = min(best.get(nodes, torch.inf), seconds(work, device))
    drafting = best.pop(0, 0)
    # Noise only ever adds time, and no tree costs more than a larger one.
    return Costs({nodes: min(best[more] for more in best if more >= nodes) for nodes in best}, drafting)


class CostBook:
    """The costs of one target and drafter on one machine, by bucket of rows and of text length."""

    def __init__(self, backend: Backend, drafter: Drafter | None, captured: bool) -> None:
        target = backend.target
        hardware = torch.cuda.get_device_name(target.device) if target.device.type == "cuda" else processor()
        shapes = [list(weight.shape) for weight in target.model.parameters()]
        self._subject = [hardware, torch.__version__, target.device.type, captured, target.dtype, backend.summary]
        self._subject += [target.name, shapes, drafter and drafter.description]
        self._known: dict[tuple[int, ...], Costs] = {}

    def get(self, rows: int, length: int, measure: Callable[[], Costs]) -> Costs:
        bucket = (torch.get_num_threads(), (rows - 1).bit_length(), max(length.bit_length() - 9, 0) // 2)
        if bucket not in self._known:
            digest = hashlib.sha256(repr((self._subject, bucket)).encode()).hexdigest()[:16]
            path = cache_folder() / f"costs-{digest}.json"
            with suppress(OSError, DraftheadError, KeyError, TypeError, ValueError):  # then it is measured again
                found = read_versioned(path, _VERSION)
                passes = {int(nodes): float(cost) for nodes, cost in found["passes"]}
                if time.time() - path.stat().st_mtime < _LIFE_SECONDS and passes[1] > 0 and min(passes.values()) > 0:
                    self._known[bucket] = Costs(passes, float(found["level"]))
            if bucket not in self._known:
                costs = self._known[bucket] = measure()
                with suppress(OSError):
                    write_json(
                        path, {"format_version": _VERSION, "passes": [*costs.passes.items()], "level": costs.level}
                    )
        return self._known[bucket]
