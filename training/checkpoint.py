"""What a run resumes from, in one file, so that a crash cannot leave parts of two checkpoints."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import checksum, open_versioned, write_tensors

VERSION = 2
_REMEDY = "Delete it to train from the start; the examples and the best head so far are kept."


@dataclass
class RunState:
    step: int = 0
    progress: float = 0  # through the schedule, from 0 to 1
    seconds: float = 0  # of the time budget that are used
    evaluations: int = 0
    tokens: int = 0  # learned from
    skipped: int = 0  # steps that were not finite
    finished: bool = False
    taus: list[float] = field(default_factory=list)  # held-out, at each validation
    # Of `head.init`: held_out and reference.
    tau_before: dict[str, float] = field(default_factory=dict)
    # The weights of the first optimizer, whose state is stored by index. Version 1 has no list.
    matrices: list[str] | None = None


class Checkpoint:
    """Saves and restores a run's state, its head and its optimizers."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self) -> bool:
        return self.path.exists()

    def save(self, state: RunState, head: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        tensors = {f"head/{name}": value for name, value in head.state_dict().items()}
        for number, optimizer in enumerate(optimizers):
            for weight, values in optimizer.state_dict()["state"].items():
                for name, value in values.items():
                    tensors[f"optimizer/{number}/{weight}/{name}"] = value
        text = json.dumps(asdict(state))
        checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
        checksums["state"] = zlib.crc32(text.encode())
        metadata = {"format_version": str(VERSION), "state": text, "crc32": json.dumps(checksums)}
        write_tensors(self.path, tensors, metadata)

    def _damaged(self, cause: object) -> DraftheadError:
        return DraftheadError(f"{self.path} is damaged ({cause}). {_REMEDY}")

    def _header(self) -> tuple[RunState, dict[str, int]]:
        """Returns the state and the tensors' checksums, which release 0.1.0 did not write."""
        with open_versioned(self.path, VERSION, _REMEDY) as file:
            metadata = file.metadata()
            names = set(file.keys())
        try:
            state = RunState(**json.loads(metadata["state"]))
            checksums = dict(json.loads(metadata.get("crc32", "{}")))
        except (KeyError, TypeError, ValueError) as error:
            raise self._damaged(error) from error
        if checksums:
            is_intact = checksums.pop("state", None) == zlib.crc32(metadata["state"].encode())
            if not is_intact or checksums.keys() != names:
                raise self._damaged("its header does not match its checksums")
        return state, checksums

    def state(self) -> RunState:
        return self._header()[0] if self.exists() else RunState()

    def _tensors(self, prefix: str) -> dict[str, Tensor]:
        _, checksums = self._header()
        tensors = {}
        with open_versioned(self.path, VERSION, _REMEDY) as file:
            for name in list(file.keys()):
                if name.startswith(prefix):
                    tensor = file.get_tensor(name).clone()
                    if checksums and checksum(tensor) != checksums[name]:
                        raise self._damaged(f"the checksum of {name} is wrong")
                    tensors[name.removeprefix(prefix)] = tensor
        return tensors

    def restore_head(self, head: nn.Module) -> None:
        head.load_state_dict(self._tensors("head/"))

    def restore_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        for number, optimizer in enumerate(optimizers):
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in self._tensors(f"optimizer/{number}/").items():
                weight, name = key.split("/")
                state[int(weight)][name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
