"""Drafts from text that is known beforehand: a request's prediction, and its scope's answers.

A text is a string with one character for each token, so `str.find` searches it without an index.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from drafthead.inference.request import Request
from drafthead.inference.spec_decode.ngram import ALONE, NO_CHAIN, Continuation, sigmoid

LONGEST_CHAIN = 63
_END = "\0"  # of a text
_ENDING = 32  # the most tokens of an answer by which its place is looked for
_SURE_RUN = 8  # matching tokens, which are hardly chance
_LEAST_PROBABILITY = 0.5  # of a chain's first token; below it, ordinary drafts do as well
_LEARNING_RATE = 0.3
_MOST_BIAS = 2
_SHARED_RUN = 4  # tokens in a row, from which on an answer counts as repeating its prediction
_MOST_SCOPES = 256
_MOST_ANSWERS = 256  # of a scope
_MOST_TOKENS = 32768  # of a scope; a step may search them all
# The log-odds that a match of each length goes on.
_ODDS = [ALONE[0] + ALONE[1] * math.log(max(run, 1)) for run in range(129)]


def _as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(token + 1) for token in tokens])


class Follower:
    """Keeps an answer's place in a known text, and finds it again after they have differed."""

    def __init__(self, text: str, start: int | None, shortest: int, bias: float) -> None:
        """Expects the answer at `start`, if anywhere. A match needs `shortest` tokens."""
        self._text = text + _END
        self._shortest = shortest
        self._place = start  # of the token that should come next
        self._run = _SURE_RUN  # tokens that have matched up to there
        self._left_at = len(text) if start is None else start  # where the last sure run ended
        self._bias = bias  # on the log-odds; it follows this request's hits and misses

    def _probability(self, run: int) -> float:
        return sigmoid(_ODDS[min(run, len(_ODDS) - 1)] + self._bias)

    def read(self, new: str, ending: str) -> None:
        """Takes the answer's new tokens, and its last ones."""
        for token in new:
            if self._place is None:
                break
            right = self._text[self._place] == token
            bias = self._bias + _LEARNING_RATE * (right - self._probability(self._run))
            self._bias = min(max(bias, -_MOST_BIAS), _MOST_BIAS)
            self._place = self._place + 1 if right else None
            self._run += 1
            if self._place and self._run > _SURE_RUN:
                self._left_at = self._place
        if self._place is None:
            self._find(ending)

    def _find(self, ending: str) -> None:
        """Moves to the longest match: the next after the place that was left, or else the last."""
        text = self._text
        length = self._shortest
        while length <= len(ending):
            start = text.find(ending[-length:], max(self._left_at - length, 0))
            if start < 0 and (start := text.rfind(ending[-length:], 0, self._left_at)) < 0:
                return
            self._place = start + length
            while length < len(ending) and text.endswith(ending[-length - 1 :], 0, self._place):
                length += 1
            self._run = length
            length += 1

    @property
    def probability(self) -> float:
        """That the answer goes on as the text does."""
        if self._place is None or self._text[self._place] == _END:
            return 0
        return self._probability(self._run)

    def continuation(self, length: int) -> Continuation:
        assert self._place is not None
        following = self._text[self._place : self._place + length].partition(_END)[0]
        scores = []
        score = 0.0
        for run in range(self._run, self._run + len(following)):
            score += math.log(self._probability(run))
            scores.append(score)
        return Continuation([ord(token) - 1 for token in following], scores)


class KnownTexts:
    """All that one request follows."""

    def __init__(self, request: Request, answers: Follower | None) -> None:
        self._followers = [answers] if answers else []
        if request.prediction:
            self._followers.insert(0, Follower(_as_text(request.prediction), 0, 1, bias=0))
        self._num_read = len(request.prompt)
        self._max_length = len(request.prompt) + request.params.max_new_tokens
        self._ending = ""

    def chain(self, tokens: list[int]) -> Continuation:
        """Returns what is likely to follow the request's tokens, which may be nothing."""
        new = _as_text(tokens[self._num_read :])
        self._num_read = len(tokens)
        self._ending = (self._ending + new)[-_ENDING:]
        for follower in self._followers:
            follower.read(new, self._ending)
        best = max(self._followers, key=lambda follower: follower.probability)
        if best.probability < _LEAST_PROBABILITY:
            return NO_CHAIN
        return best.continuation(min(LONGEST_CHAIN, self._max_length - len(tokens) - 1))


class EarlierAnswers:
    """Keeps the newest answers of the most recent cache scopes. No scope meets another's.

    Without `for_all`, only scopes that the caller has named have any.
    """

    def __init__(self, for_all: bool) -> None:
        self._for_all = for_all
        self._scopes: OrderedDict[str | None, dict[int, str]] = OrderedDict()  # the newest last

    @staticmethod
    def _question(request: Request) -> int:
        """Returns a key that requests share if they are likely to get the same answer."""
        params = request.params
        images = request.images and request.images.digests(0, len(request.prompt))
        return hash((request.prompt, images, params.seed if params.temperature else None))

    def add(self, request: Request, tokens: Sequence[int]) -> None:
        if not (self._for_all or request.has_named_scope) or len(tokens) < _SURE_RUN:
            return
        answers = self._scopes.pop(request.cache_salt, {})
        self._scopes[request.cache_salt] = answers
        question = self._question(request)
        answers.pop(question, None)
        answers[question] = _as_text(tokens[:_MOST_TOKENS])
        while len(answers) > _MOST_ANSWERS or sum(map(len, answers.values())) > _MOST_TOKENS:
            del answers[next(iter(answers))]
        if len(self._scopes) > _MOST_SCOPES:
            self._scopes.popitem(last=False)

    def follower(self, request: Request) -> Follower | None:
        answers = self._scopes.get(request.cache_salt)
        if not (answers and (self._for_all or request.has_named_scope)):
            return None
        text = _END.join(answers.values())
        same = answers.get(self._question(request))
        start = f"{_END}{text}{_END}".rfind(f"{_END}{same}{_END}") if same else None
        # Among so much text, a short match says little.
        return Follower(text, start, shortest=3, bias=0 if same else -1)

    def clear(self) -> None:
        self._scopes.clear()


def num_repeated(prediction: Sequence[int], answer: Sequence[int]) -> int:
    """Counts the tokens of a prediction that its answer has too, in runs of a few or more."""
    size = min(_SHARED_RUN, len(prediction))

    def covered(text: str, other: str) -> int:
        runs = {other[start : start + size] for start in range(len(other) - size + 1)}
        starts = [start for start in range(len(text)) if text[start : start + size] in runs]
        return len({start + offset for start in starts for offset in range(size)})

    texts = _as_text(prediction), _as_text(answer)
    return min(covered(*texts), covered(*reversed(texts)))
