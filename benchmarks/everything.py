"""The head against every other way of decoding, llama.cpp included, in one run that takes turns prompt by prompt.

`make -C interop llama-tools gguf` builds what it needs. llama.cpp's servers listen on loopback, and their own clocks
give their times, so HTTP costs them nothing.
"""

import json
import socket
import subprocess
import tempfile
import time
from argparse import ArgumentParser
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import torch

from drafthead._files import write_json
from drafthead.cli import main as drafthead
from drafthead.cli.options import Workload, add_prompt_options
from drafthead.evaluation.contenders import Contender, Run, core_contender
from drafthead.evaluation.page import bench_page
from drafthead.evaluation.report import bench_report
from drafthead.evaluation.suite import run_suite
from drafthead.heads.kinds import new_head
from drafthead.inference.core import EngineCore
from drafthead.inference.drafting.heads import head_drafter
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request

AGAINST = ["plain", "transformers", "head-only", "lookup-only", "transformers-lookup"]
OPENER = build_opener(ProxyHandler({}))


def llama_contender(stack: ExitStack, *command: Any) -> Contender:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads {torch.get_num_threads()} --parallel 1 --ctx-size 2048"
    quiet = subprocess.DEVNULL
    server = stack.enter_context(
        subprocess.Popen([*command, *options.split(), "--cache-ram", "0"], stdout=quiet, stderr=quiet)
    )
    stack.callback(server.terminate)
    while True:
        if server.poll() is not None:
            raise SystemExit(f"error: {' '.join(map(str, command))} ended with status {server.returncode}")
        with suppress(OSError), OPENER.open(f"http://127.0.0.1:{port}/health"):
            break
        time.sleep(0.2)

    def run(request: Request) -> Run:
        body = {"prompt": request.prompt, "n_predict": request.params.max_new_tokens, "temperature": 0, "top_k": 1}
        body |= {"samplers": ["top_k"], "cache_prompt": False, "return_tokens": True}
        with OPENER.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as response:
            reply = json.load(response)
        timings, later = reply["timings"], len(reply["tokens"]) - 1
        # It reports how many drafts were accepted in all, which gives τ, but not in which passes.
        passes = max(later - timings.get("draft_n_accepted", 0), 1)
        counts = [1] * (passes - 1) + [later - passes + 1] if later else []
        return Run(reply["tokens"], timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000, counts)

    return run


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_prompt_options(parser)
    parser.add_argument("--head", default="smollm2-135m")
    parser.add_argument("--work", type=Path, default=Path("interop/.work"), help="WORK of interop/Makefile")
    parser.add_argument("--drafts", nargs="+", default=["2"], help="lengths of llama.cpp's drafts")
    parser.add_argument("--against", nargs="*", default=AGAINST)
    parser.add_argument("--out", type=Path, default=Path("runs/everything"))
    arguments = parser.parse_args()
    core = load_core(arguments.head, device="cpu")
    target = core.target
    tasks, requests = Workload(arguments).requests(target, 128)
    useless = head_drafter(new_head("eagle3", target, 8192).bind(target).freeze(target.dtype), target)
    others = {
        "random head, no lookup": core_contender(
            EngineCore(core.backend, useless, core.config).with_config(lookup=False)
        )
    }

    with ExitStack() as stack:
        scratch, tools = Path(stack.enter_context(tempfile.TemporaryDirectory())), arguments.work / "llama.cpp/bin"
        f16, q8 = arguments.work / "smollm2-135m-f16.gguf", scratch / "q8_0.gguf"
        subprocess.run([tools / "llama-quantize", f16, q8, "q8_0"], check=True, capture_output=True)
        if drafthead(["export", arguments.head, "--format", "llama.cpp", "--out", str(scratch / "head")]):
            raise SystemExit(1)
        (head,) = (scratch / "head").glob("*.gguf")
        drafting = ["-md", head, "--spec-type", "draft-eagle3", "--spec-draft-n-max"]
        ways = {"f16": [f16], "q8_0": [q8]} | {f"f16, {n} drafts": [f16, *drafting, n] for n in arguments.drafts}
        for name, words in ways.items():
            others[f"llama.cpp {name}"] = llama_contender(stack, tools / "llama-server", "-m", *words)
        result = run_suite(core, tasks, requests, arguments.against, others=others)
    print(bench_report(result))
    write_json(arguments.out / "result.json", result)
    (arguments.out / "report.html").write_text(bench_page(result), encoding="utf-8")


if __name__ == "__main__":
    main()
