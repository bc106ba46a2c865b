"""Random numbers as a pure function of (seed, stream, position, token).

What a position draws then depends on neither the tree, the batch nor the device. Changing these
functions would change every seeded output.
"""

from enum import IntEnum

from torch import Tensor


class Stream(IntEnum):
    """Independent sources of randomness."""

    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


def signed(value: int) -> int:
    """Wraps any integer into int64."""
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = signed(0x9E3779B97F4A7C15)


def _mix(x: Tensor) -> Tensor:
    """Applies SplitMix64's finaliser.

    Products wrap, and the masks turn arithmetic shifts into logical ones.
    """
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x >> shift).bitwise_and_((1 << 64 - shift) - 1).bitwise_xor_(x).mul_(signed(factor))
    return x


def uniform(seeds: Tensor, stream: Stream, positions: Tensor, tokens: Tensor) -> Tensor:
    """Returns float32 [batch, n, vocabulary] inside (0, 1), by seed, position and token."""
    keys = _mix(_mix(seeds + _GOLDEN)[:, None] + (positions * 4 + (stream + 1)) * _GOLDEN)
    bits = (_mix(keys[..., None] + (tokens + 1) * _GOLDEN) >> 24).bitwise_and_(2**40 - 1)
    return bits.float().add_(0.5).mul_(2.0**-40).clamp_(max=1 - 2.0**-24)


def gumbel(seeds: Tensor, stream: Stream, positions: Tensor, tokens: Tensor) -> Tensor:
    """Returns noise such that the argmax of logits plus it is a draw from their softmax."""
    # The large values, which decide a draw, come from uniforms near 0, where float32 is dense.
    return uniform(seeds, stream, positions, tokens).neg_().log1p_().neg_().log_().neg_()
