"""The operations of JAX that Triton's language lacks."""

import triton
import triton.language as tl

from sut.kernels.gpu.blocks import Block

bfloat16 = tl.bfloat16  # The interpreter puts float32 here.


@triton.jit
def erf(x: Block) -> Block:
    """7.1.26 of Abramowitz and Stegun, within 1e-6 in float32. GELU's gradient shares its `exp`."""
    scaled = 1 + 0.3275911 * tl.abs(x)
    t = tl.rsqrt(scaled * scaled)  # One instruction, where a division takes several.
    series = ((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736
    size = 1 - (series * t + 0.254829592) * t * tl.exp(-x * x)
    return tl.where(x < 0, -size, size)


# Near zero, where their closed forms cancel, these take a Taylor series.


@triton.jit
def tanh(x: Block) -> Block:
    series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
    return tl.where(tl.abs(x) < 0.1, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def expm1(x: Block) -> Block:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24))))
    return tl.where(tl.abs(x) < 0.1, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: Block) -> Block:
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4))))
    return tl.where(tl.abs(x) < 0.05, series, tl.log(1 + x))


@triton.jit
def top_k(
    x: Block, LOWEST: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tuple:
    """The largest entry that is left in each row, `K` times over. The first of equals wins."""
    column, slot = tl.arange(0, x.shape[1])[None, :], tl.arange(0, SLOTS)[None, :]
    is_left = tl.broadcast_to(column < WIDTH, x.shape)
    values, places = tl.zeros([x.shape[0], SLOTS], x.dtype), tl.zeros([x.shape[0], SLOTS], tl.int32)
    for rank in tl.static_range(K):
        best = tl.max(tl.where(is_left, x, LOWEST), 1)[:, None]
        place = tl.min(tl.where(is_left & (x == best), column, WIDTH - 1), 1)[:, None]
        values = tl.where(slot == rank, best, values)
        places = tl.where(slot == rank, place, places)
        is_left &= column != place
    return values, places
