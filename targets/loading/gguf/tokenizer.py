"""Builds a GGUF file's tokenizer from its vocabulary, by llama.cpp's rules."""

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

from drafthead.targets.loading.gguf.header import Header
from drafthead.targets.loading.gguf.pre_tokenizers import PRE_TOKENIZERS
from drafthead.utils.errors import DraftheadError

_SPACE = "▁"
_LONGEST_PIECE = 512  # in characters, the most that SentencePiece trains
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file often states only one end, so llama.cpp also stops at tokens that it knows by name.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_NAMES = frozenset(
    """
    </s> <eos> [EOS] <|endoftext|> <|end_of_text|> <\uff5cend▁of▁sentence\uff5c>
    <|eot_id|> <|eom_id|> <|im_end|> <|end|> <end_of_turn> <end_of_utterance> <turn|> [e~[
    <EOT> _<EOT> [EOT] <|return|> <|call|> <|calls|> <|flush|> <|tool_response>
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|file_sep|>
    <|fim_repo|> <fim-repo> <|repo_name|> <reponame> <REPO>
    """.split()  # noqa: SIM905
)
# Beside the first token, the second ends no turn: it is gpt-oss's and Solar's end of one message
# among several, or an HTML tag in Gemma. llama.cpp does stop at Gemma 3's, unlike the original.
_NOT_ENDS = {
    "<|return|>": "<|end|>",
    "<|flush|>": "<|end|>",
    "<|tool_response>": "</s>",
    "<end_of_turn>": "</s>",
}
# Phi-3's other added tokens swallow the white space behind them, which its files do not record.
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def stated_id(header: Header, role: str, size: int) -> int | None:
    """Returns the id of a role's token, such as "bos", if it is one of `size` tokens."""
    is_sentencepiece = header.metadata.get("tokenizer.ggml.model") == "llama"
    default = _SENTENCEPIECE_IDS.get(role, -1) if is_sentencepiece else -1
    index = header.get(f"tokenizer.ggml.{role}_token_id", int, default)
    return index if 0 <= index < size else None


def end_ids(header: Header, size: int) -> set[int]:
    """Returns the tokens at which generation stops, among the first `size`."""
    tokens = header.get_list("tokenizer.ggml.tokens", str)[:size]
    named = {token: index for index, token in enumerate(tokens) if token in _END_NAMES}
    ids = {stated_id(header, role, size) for role in _END_ROLES} | set(named.values())
    ids -= {named.get(token) for sign, token in _NOT_ENDS.items() if sign in named}
    return {index for index in ids if index is not None}


def build_tokenizer(header: Header) -> PreTrainedTokenizerFast | None:
    """Returns the tokenizer with its chat template, or None for a file without a vocabulary."""
    tokens = header.get_list("tokenizer.ggml.tokens", str)
    if not tokens:
        return None
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens)]
    vocab = {token: index for index, token in enumerate(tokens)}
    types = header.get_list("tokenizer.ggml.token_type", int) or [TokenType.NORMAL] * len(tokens)
    if not len(tokens) == len(vocab) <= len(types):
        raise _refusal("its vocabulary has a token twice, or one without a type")
    backend, adds_bos = _backend(header, vocab, types)

    ids = {role: stated_id(header, role, len(tokens)) for role in ("bos", "eos", "unknown")}
    first = ids["bos"] if adds_bos else None
    last = ids["eos"] if header.get("tokenizer.ggml.add_eos_token", bool, False) else None
    backend.post_processor = _post_processor(first, last)

    control = {i for i in vocab.values() if types[i] in (TokenType.CONTROL, TokenType.UNKNOWN)}
    # Converters have mistyped the ends of turns. Qwen's ordinary "</s>" does stay text.
    ends = end_ids(header, len(tokens))
    control |= {i for i in ends if tokens[i] != "</s>" or types[i] != TokenType.NORMAL}
    control |= {i for i in (first, ids["eos"]) if i is not None}
    is_phi3 = "phi3" in header.get("general.name", str, "").lower().replace("phi-3", "phi3")
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=index in control,
                normalized=False,
                rstrip=is_phi3 and token not in _PHI3_KEEPS_SPACE,
            )
            for token, index in vocab.items()
            if index in control or types[index] == TokenType.USER_DEFINED
        ]
    )
    ids["padding"] = stated_id(header, "padding", len(tokens))
    roles = {f"{role[:3]}_token": tokens[i] for role, i in ids.items() if i in control}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(header),
        extra_special_tokens=[tokens[index] for index in sorted(control)],
        clean_up_tokenization_spaces=False,
        **roles,
    )


def _refusal(cause: str) -> DraftheadError:
    return DraftheadError(
        f"{cause}.\nName the original model with --tokenizer NAME (in Python, tokenizer=)."
    )


def _backend(header: Header, vocab: dict[str, int], types: list[int]) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer of ordinary text, and whether a text begins with BOS."""
    model = header.get("tokenizer.ggml.model", str)
    if model == "gemma4":  # llama.cpp adds BOS whatever the file says, as early ones are wrong
        return _sentencepiece(header, vocab, _listed_merges(header, vocab), False), True
    if model == "llama":
        space_prefix = header.get("tokenizer.ggml.add_space_prefix", bool, True)
        backend = _sentencepiece(header, vocab, _scored_merges(header, vocab, types), space_prefix)
        return backend, header.get("tokenizer.ggml.add_bos_token", bool, True)
    if model != "gpt2":
        raise _refusal(f"its tokenizer is of the unsupported kind {model!r:.40}")
    name = header.get("tokenizer.ggml.pre", str, "default")
    if name not in PRE_TOKENIZERS:
        raise _refusal(f"its pre-tokenizer {name!r:.40} is not among those supported")
    rule = PRE_TOKENIZERS[name]
    merges = _listed_merges(header, vocab)
    # SmolLM3's files name a rule that does not take whole tokens, and its original does.
    is_whole = rule.ignore_merges or header.metadata.get("general.architecture") == "smollm3"
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=is_whole))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, header.get("tokenizer.ggml.add_bos_token", bool, rule.adds_bos)


def _listed_merges(header: Header, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """Returns the file's merges, less any of a token that the converter has respelt."""
    if "tokenizer.ggml.merges" not in header.metadata:
        raise _refusal("it lacks the key tokenizer.ggml.merges")
    listed = dict.fromkeys(header.get_list("tokenizer.ggml.merges", str))
    return [
        (left, right)
        for left, _, right in (merge.partition(" ") for merge in listed)
        if left in vocab and right in vocab and left + right in vocab
    ]


def _scored_merges(
    header: Header, vocab: dict[str, int], types: list[int]
) -> list[tuple[str, str]]:
    """Returns SentencePiece's merges: any two tokens that spell a third, by the third's score.

    Among equal scores it merges from the left, so the longer left part goes first.
    """
    scores = header.get_list("tokenizer.ggml.scores", float) or [0.0] * len(vocab)
    if len(scores) < len(vocab):
        raise _refusal("its vocabulary has a token without a score")
    ranked = sorted(
        (-scores[index], -cut, token[:cut], token[cut:])
        for token, index in vocab.items()
        if types[index] == TokenType.NORMAL
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in vocab and token[cut:] in vocab
    )
    return [(left, right) for _, _, left, right in ranked]


def _sentencepiece(
    header: Header, vocab: dict[str, int], merges: list[tuple[str, str]], space_prefix: bool
) -> Tokenizer:
    """Returns a BPE of characters that falls back on bytes.

    The space prefix goes before the text and behind each added token.
    """
    unknown = stated_id(header, "unknown", len(vocab))
    unk_token = None if unknown is None else list(vocab)[unknown]
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unk_token, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] * space_prefix
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * space_prefix)
    return backend


def _post_processor(first: int | None, last: int | None) -> processors.TemplateProcessing:
    """Returns the step that puts these tokens around a text."""
    around = {name: index for name, index in (("bos", first), ("eos", last)) if index is not None}
    single = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in around]
    return processors.TemplateProcessing(single=single, special_tokens=list(around.items()))


def _chat_template(header: Header) -> str | dict[str, str] | None:
    """Returns the chat template, or all of them by name if the file has several."""
    key = "tokenizer.chat_template"
    names = header.get_list("tokenizer.chat_templates", str)
    named = {name: header.get(f"{key}.{name}", str) for name in names}
    if default := header.get(key, str, ""):
        return named | {"default": default} if named else default
    return named or None
