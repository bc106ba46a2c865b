"""The rules that split text before byte-level BPE, under the names that GGUF files give them.

`make -C interop tokenizers` holds each of them to llama.cpp.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """A family's rule. Each pattern cuts up the pieces that the one before it left."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # whether a piece that is a token is taken whole
    adds_bos: bool = False  # where the file does not say


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_BREAKS_AND_SPACES = rf"\s*[\r\n]+|{_SPACES}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_GPT2 = _any_of("'(?:[stmd]|re|ve|ll)", r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, _SPACES)
_LLAMA3 = _any_of(
    _CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _BREAKS_AND_SPACES
)
_QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
_QWEN35 = _any_of(
    _CONTRACTION,
    _LEAD + r"[\p{L}\p{M}]+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    _BREAKS_AND_SPACES,
)
# This is Mistral's own pattern. llama.cpp approximates it, knowing case in ASCII alone.
_TEKKEN = _any_of(
    f"{_LEAD}{_UPPER}*{_LOWER}+",
    f"{_LEAD}{_UPPER}+{_LOWER}*",
    r"\p{N}",
    _SYMBOLS + r"[\r\n/]*",
    _BREAKS_AND_SPACES,
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}",
)

PRE_TOKENIZERS = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2 mpt olmo exaone4 granite-docling mellum": PreTokenizer((_GPT2,)),
        "starcoder refact smollm command-r exaone minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2": PreTokenizer(
            (_LLAMA3,), ignore_merges=True, adds_bos=True
        ),
        "smaug-bpe dbrx": PreTokenizer((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen megrez stablelm2": PreTokenizer((_QWEN2,)),
        "qwen35": PreTokenizer((_QWEN35,)),
        "tekken": PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
        "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    }.items()
    for name in names.split()
}
