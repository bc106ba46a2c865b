"""Times the head against every other way of decoding and llama.cpp, in turns prompt by prompt.

`make -C interop llama-tools gguf` builds what it needs.
"""

import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

import torch

from drafthead.benchmarks.cpu.llama_server import LlamaServer, add_llama_options, gguf_file
from drafthead.cli import main as drafthead
from drafthead.cli.options import Workload, add_prompt_options
from drafthead.evaluation.methods import Method, Run, core_method
from drafthead.evaluation.page import bench_page
from drafthead.evaluation.report import bench_report
from drafthead.evaluation.suite import run_suite
from drafthead.heads.kinds import new_head
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.utils.files import write_json

RANDOM_HEAD = "random-head"
AGAINST = ["plain", "transformers", "head-only", "lookup-only", "transformers-lookup", RANDOM_HEAD]
DRAFTING = ["", "+head", "+ngram", "+short-ngram"]
LLAMA = [kind + drafting for kind in ("f16", "q8_0", "q4_0", "q4_k_m") for drafting in DRAFTING]
USUAL_LLAMA = ["f16", "q8_0", "f16+head", "q8_0+ngram", "q8_0+short-ngram"]


def drafting_options(stack: ExitStack, arguments: Namespace, drafting: str) -> list[str]:
    if drafting == "head":
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "head")
        if drafthead(["export", arguments.head, "--format", "llama.cpp", "--out", str(folder)]):
            raise SystemExit(1)
        (head,) = folder.glob("*.gguf")
        length = ["--spec-draft-n-max", str(arguments.drafts)]
        return ["-md", str(head), "--spec-type", "draft-eagle3", *length]
    if drafting == "ngram":  # by default it matches 12 tokens and drafts 48
        return ["--spec-type", "ngram-simple"]
    if drafting == "short-ngram":
        sizes = ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "4"]
        return ["--spec-type", "ngram-simple", *sizes]
    return []


def llama_method(stack: ExitStack, arguments: Namespace, name: str) -> Method:
    kind, _, drafting = name.partition("+")
    model = gguf_file(arguments, kind)
    options = drafting_options(stack, arguments, drafting)
    server = LlamaServer(stack, arguments.work, model, torch.get_num_threads(), *options)

    def run(request: Request) -> Run:
        reply = server.complete(list(request.prompt), request.params.max_new_tokens)
        timings = reply["timings"]
        decoded = len(reply["tokens"]) - 1
        # It reports how many drafts were accepted in all, which gives τ, but not in which passes.
        passes = max(decoded - timings.get("draft_n_accepted", 0), 1)
        counts = [1] * (passes - 1) + [decoded - passes + 1] if decoded else []
        return Run(
            reply["tokens"], timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000, counts
        )

    return run


def random_head_method(core: EngineCore) -> Method:
    target = core.target
    head = new_head("eagle3", target, 8192).bind(target).freeze(target.dtype)
    return core_method(core.with_drafter(head_drafter(head, target), lookup=False))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_prompt_options(parser)
    add = parser.add_argument
    add("--head", default="smollm2-135m")
    add("--target", help="another than the head's own, such as its GGUF file")
    add("--quantize", choices=["int8", "int4"], help="for every row but llama.cpp's")
    add("--against", nargs="*", choices=AGAINST, default=AGAINST)
    add("--llama", nargs="*", choices=LLAMA, default=USUAL_LLAMA)
    add("--drafts", type=int, default=2, help="length of llama.cpp's drafts with the head")
    add_llama_options(parser)
    add("--max-new-tokens", type=int, default=128)
    add("--out", type=Path, default=Path("runs/everything"))
    arguments = parser.parse_args()
    core = load_core(arguments.head, arguments.target, device="cpu", quantize=arguments.quantize)
    tasks, requests = Workload(arguments).requests(core.target, arguments.max_new_tokens)
    built_in = [name for name in arguments.against if name != RANDOM_HEAD]
    others = {}
    if RANDOM_HEAD in arguments.against:
        others["random head, no lookup"] = random_head_method(core)
    with ExitStack() as stack:
        for name in arguments.llama:
            others[f"llama.cpp {name}"] = llama_method(stack, arguments, name)
        result = run_suite(core, tasks, requests, built_in, others=others)
    print(bench_report(result))
    write_json(arguments.out / "result.json", result)
    (arguments.out / "report.html").write_text(bench_page(result), encoding="utf-8")


if __name__ == "__main__":
    main()
