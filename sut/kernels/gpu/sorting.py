"""A counting sort of tokens by expert in one kernel, and how other kernels read its result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Bool, Int

from sut.kernels.gpu.blocks import Pointer, Scalar, Vector
from sut.kernels.gpu.launch import launch
from sut.kernels.gpu.tuning import Tuning, ceil_div, power_of_two
from sut.kernels.grouping import Groups

MAX_PARTS = 8  # Each part counts through all the items, so more would not be faster.


class LiveTokens(NamedTuple):
    groups: Groups  # The live tokens, then the dead.
    before: Int[Array, " tokens+1"]  # How many live tokens come before each place.


def sort_tokens(tuning: Tuning, live: Bool[Array, " tokens"]) -> LiveTokens:
    order, sizes, before = _sort(tuning, live, None, 1)
    return LiveTokens(Groups(order, sizes), before)


def sort_pairs(
    tuning: Tuning, live: Bool[Array, " tokens"], chosen: Int[Array, "tokens k"], experts: int
) -> Groups:
    """A stable sort of the pairs of token and expert. A last group has those of dead tokens."""
    return Groups(*_sort(tuning, live, chosen.astype(jnp.int32), experts)[:2])


def max_tiles(groups: Groups, rows: int) -> int:
    return ceil_div(len(groups.order), rows) + len(groups.sizes) - 1


def _sort(tuning: Tuning, live: Array, chosen: Array | None, experts: int) -> list[Array]:
    k = 1 if chosen is None else chosen.shape[1]
    items = len(live) * k
    lengths = {"order": items, "sizes": experts + 1, "before": items + 1}
    if not items:
        return [jnp.zeros(length, jnp.int32) for length in lengths.values()]
    size = min(tuning.sorted_at_once, max(32, power_of_two(items)))
    part = size * ceil_div(items, size * MAX_PARTS)
    results = {key: jax.ShapeDtypeStruct((length,), jnp.int32) for key, length in lengths.items()}
    return launch(
        "sort_tokens" if chosen is None else "sort_pairs",
        _sort_part,
        tuning,
        (experts + 1, ceil_div(items, part)),
        {"live": live, "chosen": chosen, "items": items, "part": part},
        results if chosen is None else {**results, "before": None},
        warps=8,
        EXPERTS=experts,
        K=k,
        SIZE=size,
    )


@triton.jit
def _sort_part(
    live: Pointer,
    chosen: Pointer,
    items: Scalar,
    part: Scalar,
    order: Pointer,
    sizes: Pointer,
    before: Pointer,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """A program places the members of one group that lie in one part of the items."""
    own, start = tl.program_id(0), tl.program_id(1) * part
    earlier, members = tl.zeros([SIZE], tl.int32), tl.zeros([SIZE], tl.int32)
    for first in tl.range(0, items, SIZE, loop_unroll_factor=4):
        group = _groups(live, chosen, first, items, EXPERTS, K, SIZE)
        earlier += (group < own + (first < start)).to(tl.int32)
        members += (group == own).to(tl.int32)
    placed, total = tl.sum(earlier), tl.sum(members)
    tl.store(sizes + own, total)
    for first in range(start, tl.minimum(start + part, items), SIZE):
        item = first + tl.arange(0, SIZE)
        member = (_groups(live, chosen, first, items, EXPERTS, K, SIZE) == own).to(tl.int32)
        place = placed + tl.cumsum(member) - member
        tl.store(order + place, item, member > 0)
        if before is not None:
            tl.store(before + item, place, item < tl.where(own == 0, items, 0))
        placed += tl.sum(member)
    if before is not None:
        tl.store(before + items, total, own == 0)


@triton.jit
def _groups(
    live: Pointer,
    chosen: Pointer,
    first: Scalar,
    items: Scalar,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    SIZE: tl.constexpr,
) -> Vector:
    item = tl.multiple_of(first, SIZE) + tl.arange(0, SIZE)
    group = tl.zeros([SIZE], tl.int32)
    if chosen is not None:  # Whatever a router gives, no kernel may read past the weights.
        group = tl.minimum(tl.maximum(tl.load(chosen + item, item < items, 0), 0), EXPERTS - 1)
    group = tl.where(tl.load(live + item // K, item < items, 0), group, EXPERTS)
    return tl.where(item < items, group, EXPERTS + 1)


@triton.jit
def find_group(sizes: Pointer, group: Scalar, GROUPS: tl.constexpr) -> tl.tuple:
    """Where its items start and stop."""
    number, size = _read_sizes(sizes, GROUPS)
    start = tl.sum(tl.where(number < group, size, 0))
    return start, start + tl.load(sizes + group)


@triton.jit
def find_tile(sizes: Pointer, tile: Scalar, GROUPS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Its group, its first item and the group's end. Tiles past the last are of no group."""
    number, size = _read_sizes(sizes, GROUPS)
    needed = (size + ROWS - 1) // ROWS
    passed = tl.cumsum(needed) <= tile
    group = tl.sum(passed.to(tl.int32))
    start = tl.sum(tl.where(passed, size - needed * ROWS, 0)) + tile * ROWS
    return group, start, tl.sum(tl.where(number <= group, size, 0))


@triton.jit
def _read_sizes(sizes: Pointer, GROUPS: tl.constexpr) -> tl.tuple:
    number = tl.arange(0, triton.next_power_of_2(GROUPS))
    return number, tl.load(sizes + number, number < GROUPS, 0)
