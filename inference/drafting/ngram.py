"""Text lookup: what followed the text's longest ending the last time that it came up, and how likely it is again."""

import math
from collections.abc import Iterable
from typing import NamedTuple

# Logistic models of the chance that a guess is right, fitted by benchmarks/calibrate_lookup.py.
ALONE = (-0.68, 1.2, -1.16)  # on 1, the log of the match's length, and the log of the number of its continuations
WITH_HEAD = (0.76, 0.68, 0.53)  # on 1, the log-odds from ALONE, and the log-odds that the head gives the same token
OUTSIDE_HEAD = (-0.29, 1.16)  # on the first two of those, for a token that the head's vocabulary lacks
_LONGEST = 32  # a longer match is no surer
_MOST_HOPS = 16


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def log_odds(chance: float) -> float:
    return math.log((chance + 1e-4) / (1 - chance + 1e-4))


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

    def chance(self, head_chance: float | None) -> float:
        """Once the head has had its say: None if it cannot draft the token."""
        if head_chance is None:
            return sigmoid(OUTSIDE_HEAD[0] + OUTSIDE_HEAD[1] * self.odds)
        return sigmoid(WITH_HEAD[0] + WITH_HEAD[1] * self.odds + WITH_HEAD[2] * log_odds(head_chance))


class NgramIndex:
    """A suffix automaton (Blumer et al., 1985), which takes in a token in amortised constant time.

    A state stands for the substrings that end at the same places. State 0 is the empty one.
    """

    def __init__(self) -> None:
        self._next: list[dict[int, int]] = [{}]  # in the order in which they first came up
        self._link = [-1]  # to the state of the longest ending that also ends elsewhere
        self._length = [0]  # of its longest substring
        self._whole = self.size = 0

    def _add(self, moves: dict[int, int], link: int, length: int) -> int:
        self._next.append(moves)
        self._link.append(link)
        self._length.append(length)
        return len(self._next) - 1

    def extend(self, tokens: Iterable[int]) -> None:
        moves, link, length = self._next, self._link, self._length
        for token in tokens:
            self.size += 1
            state, self._whole = self._whole, self._add({}, 0, self.size)
            while state >= 0 and token not in moves[state]:
                moves[state][token] = self._whole
                state = link[state]
            if state < 0:
                continue
            seen = link[self._whole] = moves[state][token]
            if length[seen] > length[state] + 1:  # only its shorter substrings end here too, so they are split off
                link[seen] = link[self._whole] = shorter = self._add(dict(moves[seen]), link[seen], length[state] + 1)
                while state >= 0 and moves[state].get(token) == seen:
                    moves[state][token] = shorter
                    state = link[state]

    def _guess(self, state: int, length: int) -> Guess | None:
        if state == self._whole and state:  # nothing has followed yet
            state = self._link[state]
            length = self._length[state]
        return Guess(next(reversed(self._next[state])), state, length, len(self._next[state])) if state else None

    def guess(self) -> Guess | None:
        """For the token after the text. Of several continuations, it is the one that came up first most recently."""
        return self._guess(self._whole, self.size)

    def after(self, before: Guess | None, token: int) -> Guess | None:
        """The guess one token further, if `token` stands where `before` was guessed."""
        state, length = (before.state, before.length) if before else (0, 0)
        hops = 0
        while state and token not in self._next[state]:
            state, hops = self._link[state] if hops < _MOST_HOPS else 0, hops + 1
            length = self._length[state]
        return self._guess(self._next[state].get(token, 0), length + 1)

    def chain(self, length: int) -> tuple[list[int], list[float]]:
        """The next tokens, padded to `length`, and the log-probability that all up to each are right."""
        tokens, scores, guess, score = [], [], self.guess(), 0.0
        for _ in range(length):
            score += math.log(sigmoid(guess.odds)) if guess else -100
            tokens.append(guess.token if guess else 0)
            scores.append(score)
            guess = guess and self.after(guess, guess.token)
        return tokens, scores
