"""Measures how far quantized weights are from the original, here and in llama.cpp.

In Q8_0 and Q4_0 we quantize the original ourselves. In the other types both read llama.cpp's file.
A third row says how far our logits are from llama.cpp's.

`make -C interop llama-tools gguf` builds what it needs. The text is a workload's prompts, end to
end. As in llama-perplexity, it is cut into chunks of 512 tokens, and the second half of each is
scored.
"""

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
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.auto import open_target
from drafthead.targets.target import Target
from drafthead.training.data.generation.local_teacher import read_pieces

CHUNK = 512
FIRST_SCORED = CHUNK // 2 + 1
FORMATS = {"q8_0": "int8", "q4_0": "int4"}
KINDS = [*FORMATS, "q4_k_m", "q5_k_m", "q6_k"]


def llama_log_probabilities(
    arguments: Namespace, model: Path, text: str
) -> tuple[list[list[int]], Tensor]:
    """Returns the chunks that llama-perplexity makes of a text, and its logits for them.

    Its file has 8 letters, three sizes and the tokens. Each row of logits is then a scale and an
    offset in float32, and 16 bits for each token. Those 16 nats below the best are all alike.
    """
    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch, "text.txt"), Path(scratch, "logits")
        source.write_text(text, encoding="utf-8")
        command = [arguments.work / "llama.cpp/bin/llama-perplexity", "--model", model]
        command += ["--file", source, "--kl-divergence-base", saved]
        command += f"--ctx-size {CHUNK} --chunks {arguments.chunks} --threads {torch.get_num_threads()}".split()
        subprocess.run(command, check=True, capture_output=True)
        length, vocab_size, count = np.fromfile(saved, np.int32, 3, offset=8)
        tokens = np.fromfile(saved, np.int32, count * length, offset=20)
        rows = np.fromfile(saved, np.uint16, offset=20 + tokens.nbytes)
    rows = rows.reshape(count * (CHUNK - FIRST_SCORED), -1)
    scales, offsets = rows[:, :4].view(np.float32).T[..., None]
    log_probabilities = torch.from_numpy(rows[:, 4 : 4 + vocab_size] * scales + offsets)
    return tokens.reshape(count, length).tolist(), log_probabilities


def our_log_probabilities(target: Target, chunks: list[list[int]]) -> Tensor:
    backend = choose_backend(target)
    pieces = (piece for chunk in chunks for piece in read_pieces(backend, chunk, FIRST_SCORED, ()))
    return torch.cat([piece.logits[0].log_softmax(-1) for piece in pieces])


def compare(reference: Tensor, other: Tensor) -> list[str]:
    """Leaves out, as llama-perplexity does, the tokens that its file does not tell apart."""
    terms = reference.exp() * (reference - other)
    divergence = terms.masked_fill_(reference <= -16, 0).sum(-1)
    agreement = 100 * (reference.argmax(-1) == other.argmax(-1)).float()
    root = len(divergence) ** 0.5
    return [
        f"{divergence.mean():.5f} ± {divergence.std() / root:.5f}",
        f"{agreement.mean():.1f} ± {agreement.std() / root:.1f}",
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_prompt_options(parser)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add_llama_options(parser)
    parser.add_argument("--formats", nargs="+", choices=KINDS, default=KINDS[:3])
    parser.add_argument("--chunks", type=int, default=12)
    arguments = parser.parse_args()
    target = open_target(arguments.target, device="cpu")
    _, requests = Workload(arguments).requests(target, 1)
    text = "\n\n".join(target.decode(request.prompt) for request in requests)

    rows = [["weights", "KL divergence", "same top token, %"]]
    original = None
    for kind in arguments.formats:
        model = gguf_file(arguments, kind)
        chunks, theirs = llama_log_probabilities(arguments, model, text)
        if original is None:
            original = our_log_probabilities(target, chunks)
        source = arguments.target if kind in FORMATS else model
        ours = our_log_probabilities(open_target(source, quantize=FORMATS.get(kind)), chunks)
        rows.append([f"drafthead {FORMATS.get(kind, kind)}", *compare(original, ours)])
        rows.append([f"llama.cpp {kind}", *compare(original, theirs)])
        rows.append(["the first from the second", *compare(theirs, ours)])
    print(table(rows))
    print(f"{len(chunks) * (CHUNK - FIRST_SCORED):,} tokens; ± is one standard error")


if __name__ == "__main__":
    main()
