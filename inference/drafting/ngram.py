"""Prompt lookup: what last followed the text's longest ending, and how likely it is again."""

import math
from collections.abc import Iterable
from typing import NamedTuple

# Logistic models of the probability that a guess is right, fitted by
# benchmarks/calibrate_lookup.py.
ALONE = (-0.68, 1.2, -1.16)  # on 1, log(length of the match), log(number of its continuations)
# On 1, the log-odds from ALONE, the head's log-odds for the same token.
WITH_HEAD = (0.76, 0.68, 0.53)
# On the first two of those, for a token that the head's vocabulary lacks.
OUTSIDE_HEAD = (-0.29, 1.16)
_LONGEST = 32  # a longer match is no surer
_MOST_HOPS = 16


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def log_odds(probability: float) -> float:
    return math.log((probability + 1e-4) / (1 - probability + 1e-4))


class Guess(NamedTuple):
    token: int
    state: int  # of the match that it continues
    length: int
    choices: int

    @property
    def features(self) -> tuple[float, float]:
        return math.log(min(self.length, _LONGEST)), math.log(self.choices)

    @property
    def odds(self) -> float:
        """The log-odds that it is right, going by the text alone."""
        length, choices = self.features
        return ALONE[0] + ALONE[1] * length + ALONE[2] * choices

    def probability(self, head_probability: float | None) -> float:
        """Once the head has had its say.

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

    def _add_state(self, moves: dict[int, int], link: int, length: int) -> int:
        self._next.append(moves)
        self._link.append(link)
        self._length.append(length)
        return len(self._next) - 1

    def extend(self, tokens: Iterable[int]) -> None:
        moves = self._next
        link = self._link
        for token in tokens:
            self.size += 1
            state = self._whole
            self._whole = self._add_state({}, 0, self.size)
            while state >= 0 and token not in moves[state]:
                moves[state][token] = self._whole
                state = link[state]
            if state < 0:
                continue
            seen = moves[state][token]
            link[self._whole] = seen
            if self._length[seen] > self._length[state] + 1:
                # Only its shorter substrings end here too, so they are split off.
                shorter = self._add_state(dict(moves[seen]), link[seen], self._length[state] + 1)
                link[seen] = shorter
                link[self._whole] = shorter
                while state >= 0 and moves[state].get(token) == seen:
                    moves[state][token] = shorter
                    state = link[state]

    def _guess(self, state: int, length: int) -> Guess | None:
        if state and state == self._whole:  # nothing has followed yet
            state = self._link[state]
            length = self._length[state]
        if not state:
            return None
        continuations = self._next[state]
        return Guess(next(reversed(continuations)), state, length, len(continuations))

    def guess(self) -> Guess | None:
        """For the token after the text.

        Of several continuations, the one that first came up last.
        """
        return self._guess(self._whole, self.size)

    def after(self, before: Guess | None, token: int) -> Guess | None:
        """The guess one token further, if `token` stands where `before` was guessed."""
        state = before.state if before else 0
        length = before.length if before else 0
        hops = 0
        while state and token not in self._next[state]:
            state = self._link[state] if hops < _MOST_HOPS else 0
            length = self._length[state]
            hops += 1
        return self._guess(self._next[state].get(token, 0), length + 1)

    def continuation(self, length: int) -> Continuation:
        """The next tokens, padded to `length`."""
        result = Continuation([], [])
        guess = self.guess()
        score = 0.0
        for _ in range(length):
            score += math.log(sigmoid(guess.odds)) if guess else -100
            result.tokens.append(guess.token if guess else 0)
            result.scores.append(score)
            guess = guess and self.after(guess, guess.token)
        return result

    def num_guessed(self, tokens: list[int]) -> int:
        """How many of the tokens that come next, from the first, lookup alone would have found."""
        guess = self.guess()
        for count, token in enumerate(tokens):
            if not guess or guess.token != token:
                return count
            guess = self.after(guess, token)
        return len(tokens)
