"""Holds our logits on each family's GGUF files to llama.cpp's, and to the original model's.

llama.cpp's own tools convert, quantize and split a small random model. An error is `logit_error` at
the median token, since rounding may choose other experts for a few.
Usage: gguf_check.py LLAMA_LOGITS LLAMA_BIN LLAMA_SOURCE CONVERTER_PYTHON [CASE...]
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import tiny
from drafthead.targets.backends.select import choose_backend, logit_error
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.auto import open_target
from drafthead.targets.loading.mtp_weights import read_mtp
from gguf_files import AS_IN_FILES, mtp_tensors

VOCABULARY = 512
TEXT = torch.randint(VOCABULARY, [48], generator=torch.Generator().manual_seed(0)).tolist()
# Widths are multiples of 256, without which the quantizer falls back from K-quants.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "initializer_range": 0.02,
}
EXPERTS = {"moe_intermediate_size": 256}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 512}
NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 6}
GEMMA4 = {"global_head_dim": 128}
LAYER_INPUTS = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 256}
LLAMA3 = tiny.YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
# name: (family, changes, the converter's options)
CASES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3}, ""),
    "mistral": ("mistral", {}, ""),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, ""),
    "qwen3-yarn": ("qwen3", {"rope_parameters": tiny.YARN}, ""),
    "qwen3moe": ("qwen3_moe", EXPERTS, ""),
    "qwen35": ("qwen3_5", NET | {"linear_num_value_heads": 2}, "--no-mtp"),
    "qwen35-mtp": ("qwen3_5", NET, ""),
    "qwen35moe-mtp": ("qwen3_5_moe", NET | SHARED, ""),
    "qwen35moe-fused": ("qwen3_5_moe", NET | SHARED, "--no-mtp --fuse-gate-up-exps"),
    "gemma3": (
        "gemma3",
        {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 64}
        | {"rope_parameters": GEMMA3_ROPE, "tie_word_embeddings": True},
        "",
    ),
    "gemma4": ("gemma4", GEMMA4 | LAYER_INPUTS | {"use_double_wide_mlp": True}, ""),
    "gemma4-moe": ("gemma4_moe", GEMMA4 | EXPERTS, ""),
    "phi3": ("phi4_mini", {"sliding_window": None}, ""),  # llama.cpp leaves the window out
    "smollm3": ("smollm3", {}, ""),
    "lfm2": ("lfm2", {}, ""),
}
# The largest error against llama.cpp. It has GELU in float16, and rounds activations in blocks of
# 256 for K-quants, where we have blocks of 32.
BOUNDS = {"F32": 2e-3, "Q8_0": 0.05, "Q4_K_M": 0.06}


def run(*command: object) -> bytes:
    done = subprocess.run(list(map(str, command)), capture_output=True)
    if done.returncode:
        sys.exit(f"{done.stderr.decode(errors='replace')[-3000:]}\n{command[0]} failed.")
    return done.stdout


def save_model(folder: Path, name: str) -> Tensor:
    """Returns its logits."""
    family, changes, _ = CASES[name]
    model = tiny.make_model(family, **SIZES | AS_IN_FILES.get(family, {}) | changes)
    if family.startswith("gemma4"):  # it leaves the scale of the scores to these weights
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.mul_(layer.self_attn.head_dim**-0.5)
    tiny.save(model, folder, tiny.word_tokenizer(VOCABULARY))
    if name.endswith("mtp"):
        path = folder / "model.safetensors"
        weights = {name: weight.clone() for name, weight in load_file(path).items()}
        save_file(weights | mtp_tensors(weights, 3), path, {"format": "pt"})
    return model(torch.tensor([TEXT])).logits[0]


@torch.inference_mode()
def our_logits(path: Path) -> Tensor:
    backend = choose_backend(open_target(path))
    assert "kernel" in backend.summary
    assert ("Q4_K" in backend.target.precision) == (path.stem not in ("F32", "Q8_0"))
    return backend.prefill(KVSequence.alone(len(TEXT)), TEXT, (), len(TEXT)).logits[0]


def error(got: Tensor, expected: Tensor) -> float:
    return median(map(logit_error, got, expected))


def kl(got: Tensor, expected: Tensor) -> float:
    got, expected = got.double().log_softmax(-1), expected.double().log_softmax(-1)
    return float((expected.exp() * (expected - got)).sum(-1).mean())


def check(folder: Path, original: Tensor, llama_logits: str, tools: Path) -> list[str]:
    """Prints a row for each file, and returns what is wrong."""
    wrong = []
    for kind, bound in BOUNDS.items():
        path = folder / f"{kind}.gguf"
        if kind != "F32":
            run(tools / "llama-quantize", folder / "F32.gguf", path, kind, 1)
        ours = our_logits(path)
        output = bytearray(run(llama_logits, path, *TEXT))
        theirs = torch.frombuffer(output, dtype=torch.float32).view_as(ours)
        between, own, other = error(ours, theirs), error(ours, original), error(theirs, original)
        print(
            f"{folder.name:16} {kind:7} against llama.cpp: error {between:.1e}, KL "
            f"{kl(ours, theirs):.1e}; against the original: {own:.1e}, and llama.cpp {other:.1e}",
            flush=True,
        )
        if not (between < bound and own < (1e-4 if kind == "F32" else 1.2 * other)):
            wrong.append(f"{folder.name} in {kind}")

    run(tools / "llama-gguf-split", "--split-max-tensors", 15, path, folder / "split")
    first, _, *_ = sorted(folder.glob("split-*.gguf"))
    if not torch.equal(our_logits(first), ours):
        wrong.append(f"{folder.name} in parts")
    if folder.name.endswith("mtp"):
        modules = [read_mtp(open_target(source)) for source in (folder / "F32.gguf", folder)]
        torch.testing.assert_close(*modules)
    return wrong


def main(llama_logits: str, tools: str, source: str, python: str, *names: str) -> None:
    with tempfile.TemporaryDirectory() as work:
        folders = [Path(work, name) for name in names or CASES]
        originals = [save_model(folder, folder.name) for folder in folders]
        commands = [
            shlex.join([str(one), "--outfile", f"{one}/F32.gguf"])
            + f" --outtype f32 {CASES[one.name][2]}"
            for one in folders
        ]
        run(python, Path(__file__).with_name("llama_convert.py"), source, *commands)
        wrong = [
            problem
            for folder, original in zip(folders, originals, strict=True)
            for problem in check(folder, original, llama_logits, Path(tools))
        ]
    if wrong:
        sys.exit(f"These differ by too much: {', '.join(wrong)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
