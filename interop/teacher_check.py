"""A real vLLM teaches as the local teacher does: the same states, and a head of the same τ.

Usage: teacher_check.py ITS_PYTHON
"""

import json
import math
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from drafthead.heads.checkpoint import load_head
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.auto import open_target
from drafthead.training.data.generation.generator import data_origin
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.data.generation.turns import Text
from drafthead.training.data.store import MANIFEST, Shard, write_shard
from drafthead.training.init.new_head import prepare_head
from drafthead.training.recipe import Recipe, load_recipe
from drafthead.training.run import train
from drafthead.training.setup import load_meta_target
from drafthead.training.vllm.launch import serve_command
from drafthead.utils.files import write_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = "data.tokens=3000 data.max_new_tokens=48 data.max_length=512 data.held_out=24"
KEYS += " data.batch_size=16 train.max_steps=30 train.batch_tokens=256 train.evaluations=1"
ON_A_CPU = "--dtype float32 --enforce-eager --kv-cache-memory-bytes 2000000000"
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@contextmanager
def serving(python: str, recipe: Recipe, log: Path) -> Iterator[None]:
    """Runs the very command that the trainer prints."""
    target = load_meta_target(recipe, torch.device("cpu"), False)
    command = serve_command(prepare_head(recipe, target, bind=False).recipe, target)
    path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    with (
        log.open("w") as file,
        subprocess.Popen(
            ["env", *shlex.split(f"{command} {ON_A_CPU}")],
            env=os.environ | VARIABLES | {"PATH": path},
            stdout=file,
            stderr=file,
        ) as server,
    ):
        try:
            yield  # the trainer's retries wait for it to start
        except Exception:
            print(log.read_text()[-3000:])
            raise
        finally:
            server.terminate()


def read_again(source: Path, copy: Path, taps: tuple[int, ...]) -> tuple[float, float]:
    """Copies a store with the local teacher's states and logprobs for the same texts.

    Returns the worst relative error of a tap in any text, and of any of the likeliest probabilities.
    """
    teacher = LocalTeacher(choose_backend(open_target(MODEL)), taps, 16, 512)
    state_error = probability_error = 0.0
    copy.mkdir(parents=True)
    for path in source.glob("*.safetensors"):
        shard = Shard(path)
        theirs = [shard.read(index) for index in range(len(shard))]
        ours = teacher.read([Text(e.tokens.tolist(), e.start) for e in theirs], math.inf)
        write_shard(copy / path.name, ours, shard.seconds, with_states=True)
        for own, other in zip(ours, theirs, strict=True):
            assert own.states is not None and other.states is not None
            want, got = (
                e.float().unflatten(1, (len(taps), -1)) for e in (own.states, other.states)
            )
            state_error = max(
                state_error, float(((got - want).norm(dim=2) / want.norm(dim=2)).max())
            )
            difference = own.top_log_probs.float().exp() - other.top_log_probs.float().exp()
            probability_error = max(probability_error, float(difference.abs().max()))
    return state_error, probability_error


def main(python: str, work: Path) -> bool:
    if subprocess.run([python, "-c", "import vllm"], capture_output=True).returncode:
        print(f"SKIPPED the vLLM teacher: {python} does not have vLLM. Set VLLM_PYTHON.")
        return True
    with socket.create_server(("127.0.0.1", 0)) as unused:
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
    server = [
        f"data.server.url={url}",
        f"data.server.states={work}/states",
        "data.server.retries=60",
    ]

    def recipe(name: str, *keys: str) -> Recipe:
        return load_recipe(None, [*KEYS.split(), *keys], target=MODEL, out=str(work / name))

    remote = recipe("remote", *server, f"data.store={work}/theirs")
    with serving(python, remote, work / "vllm.log"):
        train(remote, cpu=True)
    left = [*(work / "states").rglob("*.safetensors*")]

    manifest = json.loads((work / "theirs" / MANIFEST).read_text())
    state_error, probability_error = read_again(
        work / "theirs", work / "ours", tuple(manifest["taps"])
    )
    local = recipe("local", f"data.store={work}/ours")
    target = open_target(MODEL)
    origin = data_origin(target, prepare_head(local, target).recipe, None)
    write_json(work / "ours" / MANIFEST, manifest | {"origin": origin})
    train(local, cpu=True)

    taus = [load_head(work / name).provenance["held_out_tau"] for name in ("remote", "local")]
    checks = {
        f"states differ by at most {state_error:.1e}": state_error < 1e-2,
        f"probabilities differ by at most {probability_error:.1e}": probability_error < 1e-2,
        f"τ is {taus[0]:.3f} through vLLM and {taus[1]:.3f} locally": math.isclose(
            *taus, rel_tol=0.02
        ),
        f"{len(left)} files are left": not left,
    }
    for text, passed in checks.items():
        print(f"{'PASS' if passed else 'FAIL'} the vLLM teacher: {text}")
    return all(checks.values())


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sys.exit(not main(sys.argv[1], Path(folder)))
