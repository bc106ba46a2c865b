"""Holds every tokenizer that a GGUF target may have to llama.cpp.

Each vocabulary file must give its expected ids. Then llama.cpp itself, under every name that we
accept for that file's rule, must agree on BOS, the ends of turns, and the ids of random texts that
hold added tokens. Usage: tokenizers_check.py LLAMA_TOKENIZE MODELS_FOLDER TEKKEN.gguf
"""

import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
from gguf import TokenType

from drafthead.targets.loading.gguf.header import Header, read_header
from drafthead.targets.loading.gguf.pre_tokenizers import PRE_TOKENIZERS
from drafthead.targets.loading.gguf.tokenizer import build_tokenizer, end_ids
from gguf_files import add_keys, finish

FILES = """llama-spm phi-3 gemma-4 llama-bpe qwen2 qwen35 gpt-2 mpt starcoder refact command-r
deepseek-coder"""
PIECES = [
    *[" ", "  ", " " * 19, "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", "/", "...", "$", "▁"],
    *["the", " river", "camelCase", "HTML", "'s", "'LL", "7", "2026", "½", "(x)", "->", "_"],
    *[" Việt", " için", "Größe", "中文", "かな", "한국어", "🦙"],
]
# llama.cpp's pattern for tekken differs from Mistral's on these.
MARKS_AND_CASE = [" हिन्दी", "ไทยนี้", "e\u0301", "приВет"]
GEMMA_3_NAMES = {
    "<|turn>": "<start_of_turn>",
    "<turn|>": "<end_of_turn>",
    "<|tool_response>": "<unused>",
}


def with_keys(header: Header, **keys: object) -> Header:
    changed = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return replace(header, metadata=header.metadata | changed)


def report(name: str, checks: list[tuple[str, object, object]]) -> bool:
    """Prints how many of the checks hold, each a label, our result and the expected one."""
    wrong = [check for check in checks if check[1] != check[2]]
    print(f"{name}: {len(checks) - len(wrong)} of {len(checks)}", flush=True)
    for label, ours, theirs in wrong[:3]:
        print(f"  {label!r}\n    ours     {ours}\n    expected {theirs}")
    return not wrong


def check_expected_ids(path: Path, header: Header) -> bool:
    tokenizer = build_tokenizer(header)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    checks = [("the count", len(tokenizer), len(header.metadata["tokenizer.ggml.tokens"]))]
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        ids = [int(word) for word in line.split()]
        checks.append((text, tokenizer.encode(text, add_special_tokens=False), ids))
        checks.append((f"decoded: {text}", tokenizer.decode(ids), text))
    return report(path.name, checks)


def check_against_llama(program: str, path: Path, header: Header, pre: str, space: bool) -> bool:
    header = with_keys(header, pre=pre, add_space_prefix=space)
    tokenizer = build_tokenizer(header)
    # llama.cpp takes the longest of overlapping added tokens first, and the originals the leftmost.
    added = [token for token in sorted(tokenizer.get_added_vocab()) if not token.isspace()]
    pieces = PIECES + MARKS_AND_CASE * (pre != "tekken")
    if "phi-3" in path.name:  # its added tokens swallow any white space, and in llama.cpp ASCII's
        pieces = [piece for piece in pieces if piece.isascii() or not piece.isspace()]
    rng = random.Random(0)
    texts = [
        "".join(rng.choices(pieces + rng.choices(added, k=4), k=rng.randrange(12)))
        for _ in range(500)
    ]
    done = subprocess.run(
        [program, path, pre, str(int(space))],
        input="".join(f"{text}\0" for text in texts).encode(),
        capture_output=True,
        check=True,
    )
    ends, *lines = ([int(word) for word in line.split()] for line in done.stdout.splitlines())
    if "gemma-3" in path.name:  # an HTML tag, at which the original does not stop
        ends.remove(tokenizer.convert_tokens_to_ids("</s>"))
    checks = [("the ends", sorted(end_ids(header, len(tokenizer))), ends)]
    checks += [(text, tokenizer.encode(text), ids) for text, ids in zip(texts, lines, strict=True)]
    return report(f"  llama.cpp as {pre}{' with a space prefix' * space}", checks)


def write_gemma_3(path: Path, gemma_4: Header) -> None:
    """llama.cpp ships no vocabulary of Gemma 3. This is Gemma 4's, in the form of Gemma 3's files.

    They are SentencePiece with scores, and their runs of white space are added tokens.
    """
    tokens, types = [], []
    stated = [gemma_4.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type")]
    for token, kind in zip(*stated, strict=True):
        is_run = token != "▁" and not token.strip("▁\n\t") and len(set(token)) == 1
        tokens.append(token.replace("▁", " ") if is_run else GEMMA_3_NAMES.get(token, token))
        types.append(TokenType.USER_DEFINED if is_run else kind)
    keys = {
        "tokenizer_model": "llama",
        "token_list": tokens,
        "token_types": types,
        "token_scores": [-float(index) for index in range(len(tokens))],
        "bos_token_id": 2,
        "eos_token_id": 1,
        "unk_token_id": 3,
        "add_space_prefix": False,
    }
    writer = gguf.GGUFWriter(path, "gemma3")
    add_keys(writer, keys)
    finish(writer)


def main(program: str, models: str, tekken: str) -> None:
    paths = [*(Path(models, f"ggml-vocab-{name}.gguf") for name in FILES.split()), Path(tekken)]
    unchecked = dict(PRE_TOKENIZERS)
    passed = True
    for path in paths:
        header = read_header(path)
        passed &= check_expected_ids(path, header)
        model = header.metadata["tokenizer.ggml.model"]
        own = header.metadata.get("tokenizer.ggml.pre", "default")
        names = [own]
        if model == "gpt2":
            patterns = PRE_TOKENIZERS[own].patterns
            names += [name for name, rule in unchecked.items() if rule.patterns == patterns]
        for name in dict.fromkeys(names):
            unchecked.pop(name, None)
            for space in (True, False) if model == "llama" else (False,):
                passed &= check_against_llama(program, path, header, name, space)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gemma-3.gguf")
        write_gemma_3(path, read_header(Path(models, "ggml-vocab-gemma-4.gguf")))
        print(path.name)
        passed &= check_against_llama(program, path, read_header(path), "default", False)
    if unchecked:
        sys.exit(f"No vocabulary file has the rule of {', '.join(unchecked)}.")
    if not passed:
        sys.exit("Some tokenizers differ from llama.cpp's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
