"""What a step costs, learned from the steps that are taken.

A step's time is modelled as a sum of parts, each an amount of work times its price. Only the ratio
between one step and the next is fitted, so a machine that turns slow for a while teaches it nothing
wrong. The fit is an extended Kalman filter on the logs of the prices.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drafthead.targets.models.sizes import Sizes

Floats = NDArray[np.float64]

# A position has a price of its own in each of these ranges, as kernels work in tiles.
_EDGES = np.array(
    [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 256, math.inf]
)
_RANGES = np.diff(_EDGES)
_FORGETTING = 0.001  # the share of its first uncertainty that the model regains in each step
_PAUSED_FORGETTING = 0.005  # the same for a paused drafter's prices, which also drift back
_NOISE_STEP = 1.3  # the factor by which each step moves the estimate of the noise
# Of the experts that chance would add to a pass, since a text's tokens choose partly the same. The
# guess is a hopeful one, so that a drafter gets its trial.
_NEW_EXPERTS = 0.6
_WILD = 2.5  # standard deviations


class Work(NamedTuple):
    """One step's. `nodes` and `levels` may be arrays, to price many steps at once."""

    batch: int
    context: float  # the mean length of the requests' texts
    nodes: int | Floats
    levels: int | Floats  # of the drafter


class _Parts(NamedTuple):
    """The parts of a step's cost beside its positions, with an amount or a price for each."""

    further_requests: ArrayLike
    cache_read: ArrayLike  # in thousands of tokens
    attention: ArrayLike  # of each position, over a thousand tokens
    further_experts: ArrayLike  # that the pass reads, in units of those of one position
    # The drafter's:
    commit: ArrayLike
    commit_by_request: ArrayLike
    levels: ArrayLike
    levels_by_request: ArrayLike


_POSITIONS = slice(len(_RANGES))
_DRAFTER = slice(len(_RANGES) + _Parts._fields.index("commit"), None)
_NUM_PRICES = len(_RANGES) + len(_Parts._fields)


def _amounts(work: Work, routed_share: float) -> Floats:
    """Returns the amounts of work: first the positions in each range, and then the `_Parts`.

    Each position takes `routed_share` of the experts. Fewer and fewer of them are new to the pass.
    """
    positions = work.batch * np.asarray(work.nodes)
    drafted = np.sign(work.levels)
    parts = _Parts(
        further_requests=work.batch - 1,
        cache_read=work.batch * work.context / 1000,
        attention=positions * work.context / 1000,
        further_experts=(1 - (1 - routed_share) ** positions) / routed_share - 1,
        commit=drafted,
        commit_by_request=drafted * work.batch,
        levels=work.levels,
        levels_by_request=work.levels * work.batch,
    )
    amounts = np.empty((*positions.shape, _NUM_PRICES))
    past_edges = np.maximum(positions[..., None] - _EDGES[:-1], 0)
    amounts[..., _POSITIONS] = np.minimum(past_edges, _RANGES)
    for index, amount in enumerate(parts, len(_RANGES)):
        amounts[..., index] = amount
    return amounts


def _first_prices(cpu: bool, batched: bool, sizes: Sizes) -> Floats:
    """Guesses the prices, in units of the time to read the weights that one token needs."""
    if cpu:
        per_position = np.interp(_EDGES[:-1], [1, 4, 16], [0.03, 0.05, 0.1])
    else:
        per_position = np.interp(_EDGES[:-1], [1, 64, 256], [0.001, 0.002, 0.005])
    scale = per_position[-1]
    # A recurrent state is in float32. Each request reads and writes it, and each node multiplies it.
    state = 4 * sizes.state / sizes.active
    per_position *= 1 + 3 * state
    parts = _Parts(
        further_requests=0.1 * scale + 2 * state if batched else 1,
        cache_read=0.1 if cpu else 0.01,
        attention=0.5 * scale,
        further_experts=_NEW_EXPERTS * max(sizes.routed, 1) / sizes.active,
        commit=0.02,
        commit_by_request=0.1 * scale,
        levels=0.04,
        levels_by_request=0.1 * scale,
    )
    return np.concatenate([per_position, np.array(parts, dtype=float)])


def _first_covariance() -> Floats:
    """Prices are known to about a factor of two, and those of a kind err together."""
    places = np.arange(len(_RANGES))
    nearness = np.exp(-abs(places[:, None] - places) / 4)
    covariance = 0.25 * np.eye(_NUM_PRICES)
    covariance[_POSITIONS, _POSITIONS] = 0.2 + 0.15 * nearness + 0.1 * np.eye(len(places))
    covariance[_DRAFTER, _DRAFTER] += 0.3
    return covariance


class CostModel:
    def __init__(self, cpu: bool, batched: bool = True, sizes: Sizes | None = None) -> None:
        """Starts from guesses. Without `batched`, the target runs once for each request."""
        sizes = sizes or Sizes(dense=1, experts=0, routed=0, state=0)
        self._routed_share = sizes.routed / sizes.experts if sizes.experts else 1
        self._first_log_prices = np.log(_first_prices(cpu, batched, sizes))
        self._log_prices = self._first_log_prices.copy()
        self._prior = _first_covariance()
        self._covariance = self._prior.copy()
        self._noise = 0.1**2  # the variance of the log of a ratio of two timings
        self._previous: tuple[Floats, float] | None = None

    def cost(self, work: Work) -> Floats:
        return 1 + _amounts(work, self._routed_share) @ np.exp(self._log_prices)

    def _forget_drafter(self) -> None:
        """Lets a paused drafter's prices drift back, or one spoilt by stalls would never recover."""
        excess = np.maximum(self._log_prices - self._first_log_prices, 0)
        self._log_prices[_DRAFTER] -= _PAUSED_FORGETTING * excess[_DRAFTER]
        if excess[_DRAFTER].any():
            doubt = (self._prior - self._covariance)[_DRAFTER, _DRAFTER].diagonal().clip(min=0)
            self._covariance[_DRAFTER, _DRAFTER] += _PAUSED_FORGETTING * np.diag(doubt)

    def record(self, work: Work, seconds: float) -> None:
        previous = self._previous
        amounts = _amounts(work, self._routed_share)
        self._previous = amounts, seconds
        self._covariance += _FORGETTING * (self._prior - self._covariance)
        if not work.levels:
            self._forget_drafter()
        if previous is None:
            return
        previous_amounts, previous_seconds = previous
        prices = np.exp(self._log_prices)
        cost = 1 + amounts @ prices
        previous_cost = 1 + previous_amounts @ prices
        error = math.log(seconds / previous_seconds) - math.log(cost / previous_cost)
        # The noise follows the errors' running median, which a rare surprise hardly moves.
        self._noise *= _NOISE_STEP if 2 * error**2 > self._noise else 1 / _NOISE_STEP
        self._noise = max(self._noise, 0.02**2)

        gradient = prices * (amounts / cost - previous_amounts / previous_cost)
        spread = self._covariance @ gradient
        variance = gradient @ spread + self._noise
        limit = _WILD * math.sqrt(variance)
        # A stall, or a price that is far off: it moves a little, and gets no surer.
        if abs(error) > limit:
            self._log_prices += spread * (math.copysign(limit, error) / variance)
        else:
            self._log_prices += spread * (error / variance)
            self._covariance -= np.outer(spread, spread / variance)
