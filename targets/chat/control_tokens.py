"""Keeps the tokens that structure a chat apart from users' text that merely spells them.

A rendered chat is one string. Where a user wrote a control token, `ESCAPE` follows its first
character, and `tokenize` encodes it as ordinary text.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError

# Digits survive whatever escaping or change of case a template applies, and nobody can guess these.
ESCAPE = str(10**17 + secrets.randbelow(9 * 10**17))
_PUNCTUATION = "<[|"  # of nearly all control tokens
_MARKER = re.compile(r"[<\[].+[>\]]")


def template_source(tokenizer: Any) -> str:
    """Returns the text of all the tokenizer's chat templates."""
    named = getattr(tokenizer, "chat_template", None) or ""
    return " ".join(named.values()) if isinstance(named, Mapping) else named


def extends(tokenizer: Any, other: Any) -> bool:
    """Returns whether a tokenizer has all tokens of another under their ids, as a fine-tune's does."""
    return bool(other.get_vocab().items() <= tokenizer.get_vocab().items())


def unescaped(text: str) -> str:
    return text.replace(ESCAPE, "")


def _any_of(words: Iterable[str]) -> str:
    """Returns a regex for the longest of the words, as a trie, since there may be thousands."""
    groups = groupby(sorted(words, reverse=True), lambda word: word[:1])
    branches = [
        first and re.escape(first) + _any_of(word[1:] for word in group) for first, group in groups
    ]
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


class ControlTokens:
    """Finds and escapes a tokenizer's special tokens, and the added ones that its template prints.

    The role markers of DeepSeek, and Qwen's <tool_response>, are of the second kind.
    """

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = dict(getattr(tokenizer, "added_tokens_decoder", {}))
        listed = getattr(tokenizer, "chat_control_tokens", None) or ()
        self.ids = {
            text: id
            for id, token in self._added.items()
            if (text := token.content).strip()
            and (
                token.special
                or text in listed
                or text.startswith("<|")
                or (_MARKER.fullmatch(text) and text in source)
            )
        }
        # The unknown token also stands for ordinary text.
        self._reserved = set(self.ids.values()) - {getattr(tokenizer, "unk_token_id", None)}
        spelled = _any_of(self.ids)
        self._unescaped = re.compile(f"({spelled}(?!{ESCAPE}))")
        self._start = re.compile(f"(?={spelled}).", re.DOTALL)
        others = _any_of(text for text in self.ids if text[0] not in _PUNCTUATION)
        self._other_start = re.compile(f"(?={others}).", re.DOTALL)

    def find(self, text: str) -> list[str]:
        """Returns the control tokens in a text that are not escaped."""
        return self._unescaped.findall(text)

    def escape(self, text: str) -> str:
        """Escapes every control token in a text."""
        return self._start.sub(rf"\g<0>{ESCAPE}", text)

    def escape_input(self, value: Any) -> Any:
        """Escapes whatever could become part of a control token, in every string of a JSON value.

        Whole tokens would not be enough, since a template joins, trims and edits its input.
        """
        if isinstance(value, str):
            value = self._other_start.sub(rf"\g<0>{ESCAPE}", value)
            for character in _PUNCTUATION:
                value = value.replace(character, character + ESCAPE)
            return value
        if isinstance(value, Mapping):
            return {self.escape_input(key): self.escape_input(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_input(item) for item in value]
        return value

    def tidy(self, text: str) -> str:
        """Removes the escapes of `escape_input` that turned out to break no control token."""
        pieces = self._unescaped.split(text)
        pieces[::2] = [self.escape(unescaped(piece)) for piece in pieces[::2]]
        return "".join(pieces)

    def tokenize(self, target: Target, text: str, special_tokens: bool = False) -> list[int]:
        """Returns the ids of a text, with its escaped control tokens encoded as ordinary text."""
        if ESCAPE not in text:
            tokens = target.tokenize(text, special_tokens)
            # A normalizer can make a control token out of other characters.
            num_reserved = sum(token in self._reserved for token in tokens)
            if special_tokens or num_reserved <= len(self.find(text)):
                return tokens
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise DraftheadError(
                f"a message spells a special token, which the tokenizer of {target.name} cannot "
                "encode as ordinary text. Remove it, or pass token ids."
            )
        pieces = self._unescaped.split(text)
        pieces[::2] = map(unescaped, pieces[::2])
        pieces[1::2] = [ESCAPE + piece for piece in pieces[1::2]]
        tokenizer, ids = self._with_aliases
        encoding = tokenizer.encode("".join(pieces), add_special_tokens=special_tokens)
        tokens = []
        for id, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if is_added:
                tokens.append(id)
            elif id in ids:
                tokens.append(ids[id])
            elif id in self._reserved:  # a unigram model has it among its ordinary pieces
                spelling = map(tokenizer.model.tokenize, self._added[id].content)
                tokens += [piece.id for character in spelling for piece in character]
            else:
                tokens.append(id)
        return tokens

    @cached_property
    def _with_aliases(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """Returns a tokenizer that knows a control token only behind `ESCAPE`, and the true ids.

        One pass over the whole text keeps the original's rules for the spaces around added tokens.
        """
        original = self._tokenizer.backend_tokenizer
        tokenizer = Tokenizer(original.model)
        for stage in "normalizer", "pre_tokenizer", "post_processor":
            setattr(tokenizer, stage, getattr(original, stage))
        added = {
            id: AddedToken(
                ESCAPE + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            if token.content in self.ids
            else token
            for id, token in self._added.items()
        }
        tokenizer.add_tokens(list(added.values()))
        return tokenizer, {tokenizer.token_to_id(token.content): id for id, token in added.items()}


_cached = lru_cache(maxsize=4)(ControlTokens)


def control_tokens(target: Target) -> ControlTokens:
    return _cached(target.tokenizer, template_source(target.tokenizer))
