"""Sorting items into groups, and cutting the groups into tiles of one size."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Groups(NamedTuple):
    order: Int[Array, " items"]  # The items of group 0, then of group 1, ..., then the rest.
    sizes: Int[Array, " groups"]


class Tiles(NamedTuple):
    """Tile `t` covers the sorted items from `start[t]` up to `stop[t]`, all of one group."""

    used: Int[Array, ""]  # Tiles past this many are empty.
    group: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    stop: Int[Array, " tiles"]


def sort_into_groups(group: Int[Array, " items"], groups: int) -> Groups:
    """A stable sort by group. An item whose group is `groups` belongs to none."""
    items = len(group)
    if (groups + 1) * items < 2**31:
        # XLA sorts one array of distinct keys several times faster than keys with values.
        order = jnp.sort(group * items + jnp.arange(items, dtype=group.dtype), stable=False) % items
    else:
        order = jnp.argsort(group)
    sizes = (group[None] == jnp.arange(groups, dtype=group.dtype)[:, None]).sum(1)
    return Groups(order, sizes)


def compact(wanted: Bool[Array, " items"]) -> Groups:
    """One group, of the wanted items. The rest of `order` is zeros. It is faster than a sort."""
    items, counts = jnp.arange(len(wanted)), jnp.cumsum(wanted)
    place = jnp.where(wanted, counts - 1, len(wanted))
    return Groups(jnp.zeros_like(items).at[place].set(items, mode="drop"), counts[-1:])


def max_tiles(items: int, groups: int, rows: int) -> int:
    """How many tiles the worst grouping needs: each group can leave one nearly empty."""
    return (items + min(groups, items) * (rows - 1)) // rows


def cut_into_tiles(sizes: Int[Array, " groups"], rows: int, tiles: int) -> Tiles:
    """Cover each group with tiles of at most `rows` items."""
    needed = -(-sizes // rows)
    tile_ends, item_ends = jnp.cumsum(needed), jnp.cumsum(sizes)
    tile = jnp.arange(tiles)
    group = jnp.searchsorted(tile_ends, tile, side="right", method="compare_all")
    group = jnp.minimum(group, len(sizes) - 1)
    start = (item_ends - sizes)[group] + (tile - (tile_ends - needed)[group]) * rows
    return Tiles(tile_ends[-1], group, start, jnp.minimum(start + rows, item_ends[group]))
