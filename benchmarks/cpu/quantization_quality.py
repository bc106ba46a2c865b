"""Measures how far int8 and int4 are from the original, beside llama.cpp's Q8_0 and Q4_0.

`make -C interop llama-tools gguf` builds what it needs. The text is a workload's prompts, end to
end. As in llama-perplexity, it is cut into chunks of 512 tokens, and the second half of each is
scored.
"""

import re
import subprocess
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from drafthead.benchmarks.cpu.llama_server import add_llama_options, gguf_file
from drafthead.cli.options import Workload, add_prompt_options
from drafthead.evaluation.report import table
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.auto import open_target
from drafthead.training.data.generation.teacher import read_pieces

CHUNK = 512
FIRST_SCORED = CHUNK // 2 + 1
KINDS = {"int8": "q8_0", "int4": "q4_0"}


def llama_perplexity(arguments: Namespace, model: Path, *options: str | Path) -> str:
    command = [arguments.work / "llama.cpp/bin/llama-perplexity", "--model", model, *options]
    command += f"--ctx-size {CHUNK} --chunks {arguments.chunks} --threads {torch.get_num_threads()}".split()
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def saved_chunks(path: Path) -> list[list[int]]:
    """Reads the tokens in llama-perplexity's file of logits, behind 8 letters and three sizes."""
    length, _, count = np.fromfile(path, np.int32, 3, offset=8)
    return np.fromfile(path, np.int32, count * length, offset=20).reshape(count, length).tolist()


def log_probabilities(backend: Backend, chunk: list[int]) -> Tensor:
    pieces = read_pieces(backend, chunk, FIRST_SCORED, ())
    return torch.cat([piece.logits[0] for piece in pieces]).log_softmax(-1)


def compare(backend: Backend, chunks: list[list[int]], originals: list[Tensor]) -> list[str]:
    divergences = []
    agreements = []
    for chunk, original in zip(chunks, originals, strict=True):
        quantized = log_probabilities(backend, chunk)
        divergences.append((original.exp() * (original - quantized)).sum(-1))
        agreements.append(original.argmax(-1) == quantized.argmax(-1))
    divergence = torch.cat(divergences)
    agreement = 100 * torch.cat(agreements).float()
    root = len(divergence) ** 0.5
    return cells(
        divergence.mean(), divergence.std() / root, agreement.mean(), agreement.std() / root
    )


def cells(
    divergence: float, divergence_error: float, agreement: float, agreement_error: float
) -> list[str]:
    return [
        f"{divergence:.5f} ± {divergence_error:.5f}",
        f"{agreement:.1f} ± {agreement_error:.1f}",
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_prompt_options(parser)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add_llama_options(parser)
    parser.add_argument("--chunks", type=int, default=12)
    arguments = parser.parse_args()
    f16 = gguf_file(arguments)
    original = open_target(arguments.target, device="cpu")
    _, requests = Workload(arguments).requests(original, 1)

    rows = [["weights", "KL divergence", "same top token, %"]]
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text(
            "\n\n".join(original.decode(request.prompt) for request in requests), encoding="utf-8"
        )
        logits = Path(scratch, "logits")
        llama_perplexity(arguments, f16, "--file", text, "--kl-divergence-base", logits)
        chunks = saved_chunks(logits)
        backend = choose_backend(original)
        originals = [log_probabilities(backend, chunk) for chunk in chunks]
        for format, kind in KINDS.items():
            backend = choose_backend(open_target(arguments.target, quantize=format))
            rows.append([f"drafthead {format}", *compare(backend, chunks, originals)])
            model = gguf_file(arguments, kind)
            report = llama_perplexity(
                arguments, model, "--kl-divergence-base", logits, "--kl-divergence"
            )
            pairs = re.findall(r"(?:Mean +KLD|Same top p): +([\d.]+) ± +([\d.]+)", report)
            rows.append(
                [f"llama.cpp {kind}", *cells(*(float(number) for pair in pairs for number in pair))]
            )
    print(table(rows))
    print(f"{len(chunks) * (CHUNK - FIRST_SCORED):,} tokens; ± is one standard error")


if __name__ == "__main__":
    main()
