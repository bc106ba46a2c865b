"""Prompt lookup: what last followed the text's longest ending, and how likely it is again."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

# Logistic models of the probability that a guess is right, fitted by
# benchmarks/cpu/calibrate_lookup.py.
ALONE = (-0.68, 1.2, -1.16)  # on 1, log(length of the match), log(number of its continuations)
# On 1, the log-odds from ALONE, the head's log-odds for the same token.
WITH_HEAD = (0.76, 0.68, 0.53)
# On the first two of those, for a token that the head's vocabulary lacks.
OUTSIDE_HEAD = (-0.29, 1.16)
_LONGEST = 32  # a longer match is no surer
_MOST_HOPS = 16
_NO_GUESS = -100  # as a log-probability


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def log_odds(probability: float) -> float:
    return math.log((probability + 1e-4) / (1 - probability + 1e-4))


def _features(length: int, choices: int) -> tuple[float, float]:
    return math.log(min(length, _LONGEST)), math.log(choices)


@cache
def _odds(length: int, choices: int) -> float:
    log_length, log_choices = _features(length, choices)
    return ALONE[0] + ALONE[1] * log_length + ALONE[2] * log_choices


@cache
def _log_probability(length: int, choices: int) -> float:
    return math.log(sigmoid(_odds(length, choices)))


class Guess(NamedTuple):
    token: int
    state: int  # of the match that it continues
    length: int
    choices: int

    @property
    def features(self) -> tuple[float, float]:
        return _features(self.length, self.choices)

    @property
    def odds(self) -> float:
        """The log-odds that it is right, going by the text alone."""
        return _odds(min(self.length, _LONGEST), self.choices)

    def probability(self, head_probability: float | None) -> float:
        """Returns the probability that it is right, given the head's for the same token.

        `head_probability` is None if it cannot draft the token.
        """
        if head_probability is None:
            return sigmoid(OUTSIDE_HEAD[0] + OUTSIDE_HEAD[1] * self.odds)
        return sigmoid(
            WITH_HEAD[0] + WITH_HEAD[1] * self.odds + WITH_HEAD[2] * log_odds(head_probability)
        )


class Continuation(NamedTuple):
    tokens: list[int]
    scores: list[float]  # the log-probability that all tokens up to each are right

    def padded(self, length: int) -> "Continuation":
        """Cuts it to a length, or pads it."""
        return Continuation(
            (self.tokens + [0] * length)[:length],
            (self.scores + [self.scores[-1] + _NO_GUESS] * length)[:length],
        )


NO_CHAIN = Continuation([], [])


class NgramIndex:
    """A suffix automaton (Blumer et al., 1985), which takes in a token in amortised constant time.

    A state stands for the substrings that end at the same places. State 0 is the empty one.
    """

    def __init__(self) -> None:
        self.size = 0
        self._next: list[dict[int, int]] = [{}]  # in the order in which they first came up
        self._link = [-1]  # to the state of the longest ending that also ends elsewhere
        self._length = [0]  # of its longest substring
        self._whole = 0  # the state of the whole text

    def extend(self, tokens: Iterable[int]) -> None:
        moves = self._next
        link = self._link
        length = self._length
        whole = self._whole
        for token in tokens:
            state = whole
            whole = len(moves)
            moves.append({})
            link.append(0)
            length.append(length[state] + 1)
            while state >= 0 and token not in moves[state]:
                moves[state][token] = whole
                state = link[state]
            if state < 0:
                continue
            seen = moves[state][token]
            link[whole] = seen
            if length[seen] > length[state] + 1:
                # Only its shorter substrings end here too, so they are split off.
                shorter = len(moves)
                moves.append(moves[seen].copy())
                link.append(link[seen])
                length.append(length[state] + 1)
                link[seen] = shorter
                link[whole] = shorter
                while state >= 0 and moves[state].get(token) == seen:
                    moves[state][token] = shorter
                    state = link[state]
        self._whole = whole
        self.size = length[whole]

    def _guess(self, state: int, length: int) -> Guess | None:
        if state and state == self._whole:  # nothing has followed yet
            state = self._link[state]
            length = self._length[state]
        if not state:
            return None
        continuations = self._next[state]
        return Guess(next(reversed(continuations)), state, length, len(continuations))

    def guess(self) -> Guess | None:
        """Guesses the token after the text.

        Of several continuations, it takes the one that first came up last.
        """
        return self._guess(self._whole, self.size)

    def after(self, before: Guess | None, token: int) -> Guess | None:
        """Guesses one token further, if `token` stands where `before` was guessed."""
        state = before.state if before else 0
        length = before.length if before else 0
        hops = 0
        while state and token not in self._next[state]:
            state = self._link[state] if hops < _MOST_HOPS else 0
            length = self._length[state]
            hops += 1
        return self._guess(self._next[state].get(token, 0), length + 1)

    def continuation(self, length: int) -> Continuation:
        """Guesses the next tokens, padded to `length`.

        It is `guess` and then `after` for each, in one loop, since a GPU waits while this runs.
        """
        tokens = []
        scores = []
        state = self._whole
        matched = 0
        score = 0.0
        for _ in range(length):
            if state and state == self._whole:
                state = self._link[state]
                matched = self._length[state]
            if state:
                continuations = self._next[state]
                token = next(reversed(continuations))
                capped = matched if matched < _LONGEST else _LONGEST
                score += _log_probability(capped, len(continuations))
                state = continuations[token]
                matched += 1
            else:
                token = 0
                score += _NO_GUESS
            tokens.append(token)
            scores.append(score)
        return Continuation(tokens, scores)

    def num_guessed(self, tokens: list[int]) -> int:
        """Counts how many of the next tokens, from the first, lookup alone would have found."""
        guess = self.guess()
        for count, token in enumerate(tokens):
            if not guess or guess.token != token:
                return count
            guess = self.after(guess, token)
        return len(tokens)
