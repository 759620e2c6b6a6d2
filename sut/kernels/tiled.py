"""The portable sparse back end: compact the live rows into tiles, and loop over those in use."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels import blockwise
from sut.kernels.arrays import merge_axes, split_axis
from sut.kernels.attended import Attended, AttentionOptions, Queries
from sut.kernels.grouping import Groups, compact, cut_into_tiles, max_tiles, sort_into_groups
from sut.kernels.interface import Experts, ExpertWeights, Live, Pairs, plain_linear
from sut.kernels.reference import Reference
from sut.kernels.tile_loop import Mode, Read, tile_loop

MAX_SCORES = 2**25  # The maximum number of attention scores that the plain route holds at once.
MIN_WINDOW = 128  # A narrower one leaves blocks mostly empty, and the model's bands do better.


class TileSizes(NamedTuple):
    """Upper limits, in rows. Larger tiles multiply faster but are left emptier."""

    tokens: int = 128
    expert: int = 128
    sequence: int = 8
    attention: int = 128  # Tiles of different sequences run together, up to this many rows.
    attention_block: int = 256  # Of queries and of keys, in blockwise attention.
    short: int = 1024  # Attention between sequences up to this long is not taken in blocks.

    def takes_blocks(self, live: Bool[Array, "batch length"], attended: Attended) -> bool:
        is_plain = attended.entries is None and attended.directions is None
        is_long = live.shape[1] * attended.mask.shape[1] > self.short**2
        return is_plain and is_long and live.size > 0


class _Schedule(NamedTuple):
    turns: Int[Array, ""]
    group: Int[Array, " turns *together"]
    read: Int[Array, "turns *together rows"]
    used: Bool[Array, "turns *together rows"]


class Tiled(Live):
    """Time follows the number of live tokens and chosen experts, to the nearest tile."""

    clears_dead_rows = True

    def __init__(self, mask: Bool[Array, "batch length"], sizes: TileSizes | None = None) -> None:
        super().__init__(mask)
        self.sizes = sizes or TileSizes()
        self.compacted = compact(mask.ravel())

    def like(self, mask: Bool[Array, "batch length"]) -> Live:
        return type(self)(mask, self.sizes)

    def run_rows(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        return self._by_token(function, inputs, "set")

    def update(self, function: Callable[..., Any], state: PyTree, *inputs: PyTree) -> Any:
        return self._by_token(function, (state, *inputs), "update")

    def update_by_sequence(
        self, function: Callable[..., Any], state: PyTree, tokens: PyTree, sequences: PyTree
    ) -> Any:
        if not self.mask.size:
            return Reference(self.mask).update_by_sequence(function, state, tokens, sequences)
        (batch, length), size = self.mask.shape, self.mask.size
        # A sequence with one live token still fills a tile, so short sequences get small ones.
        # Each tile fetches its sequence's keys, so it gets more rows where those are many.
        keys = count_keys(sequences)
        at_once = min(self.sizes.attention, max(1, MAX_SCORES // max(keys, 1)))
        max_rows = max(self.sizes.sequence, min(length // 32, at_once))
        rows = min(length, 2 * max_rows) if keys >= 4 * length else min(max_rows, -(-length // 4))
        together = max(at_once // max(rows, 4), 1)
        together = min(together, batch * -(-length // rows))
        # Compaction keeps tokens in order, so they are already grouped by sequence.
        plan = _schedule(Groups(self.compacted.order, self.mask.sum(1)), rows, together)
        reads = [Read(merge_axes(x, 2), plan.read) for x in (state, tokens)]
        reads.append(Read(sequences, plan.group))
        write = jnp.where(plan.used, plan.read, size)
        result = tile_loop(function, plan.turns, reads, write, size, "update")
        return split_axis(result, self.mask.shape)

    def attend(self, queries: Queries, attended: Attended, options: AttentionOptions) -> Queries:
        if not self.fuses_attention(queries, attended, options):
            return super().attend(queries, attended, options)
        return blockwise.attend(self.mask, queries, attended, options, self.sizes.attention_block)

    def fuses_attention(
        self, queries: Queries, attended: Attended, options: AttentionOptions
    ) -> bool:
        is_narrow = options.window is not None and options.window < MIN_WINDOW
        return not is_narrow and self.sizes.takes_blocks(self.mask, attended)

    def _by_token(self, function: Callable[..., Any], inputs: Sequence[PyTree], mode: Mode) -> Any:
        size = self.mask.size
        if not size:  # Zero tokens make no tile.
            plain = Reference(self.mask)
            return (plain.map if mode == "set" else plain.update)(function, *inputs)
        # A small batch, as in decoding, still gets a few tiles, or halting could save nothing.
        plan = _schedule(self.compacted, min(self.sizes.tokens, size, max(32, size // 3)))
        reads = [Read(merge_axes(x, 2), plan.read) for x in inputs]
        write = jnp.where(plan.used, plan.read, size)
        return split_axis(
            tile_loop(function, plan.turns, reads, write, size, mode), self.mask.shape
        )

    def run_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"], pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        if not self.mask.size:
            return Reference(self.mask).map_experts(experts, chosen, pairs)
        count = len(experts.layers[0].kernel)
        groups = sort_into_groups(jnp.where(self.mask[..., None], chosen, count).ravel(), count)
        plan = _schedule(groups, _expert_tile(chosen.size // count, self.sizes.expert))

        def run_expert(layers: Sequence[ExpertWeights], rows: Pairs) -> Array:
            return experts._replace(layers=layers).run(plain_linear, rows)

        weights = Read(experts.layers, plan.group)
        return loop_over_pairs(run_expert, plan.turns, weights, chosen, pairs, plan.read, plan.used)


def count_keys(sequences: PyTree) -> int:
    """The number of keys for each sequence, in what `update_by_sequence` is given."""
    return max((x.shape[1] for x in jax.tree.leaves(sequences) if x.ndim > 1), default=0)


def loop_over_pairs(
    function: Callable[[Any, Pairs], Array],
    turns: Int[Array, ""],
    other: Read,
    chosen: Int[Array, "batch length k"],
    pairs: Pairs,
    pair: Int[Array, " turns *rows"],
    used: Bool[Array, " turns *rows"],
) -> Float[Array, "batch length *k outputs"]:
    """`map_experts`, from `function(other, rows)` on the pairs that each turn names."""
    token = pair // chosen.shape[2]
    shape, place = (chosen.shape, pair) if pairs.gates is None else (chosen.shape[:2], token)
    x, *rest = merge_axes(pairs, 3)
    reads = [other, Read(x, token if pairs.x.shape[2] == 1 else pair), Read(rest, pair)]
    size = math.prod(shape)
    write = jnp.where(used, place, size)
    mode: Mode = "set" if pairs.gates is None else "add"
    result = tile_loop(
        lambda other, x, rest: function(other, Pairs(x, *rest)), turns, reads, write, size, mode
    )
    return split_axis(result, shape)


def _expert_tile(rows_per_expert: int, limit: int) -> int:
    """The largest power of two, from 8 up to `limit`, that an average expert fills twice."""
    return min(limit, 1 << max(3, rows_per_expert.bit_length() - 2))


def _schedule(groups: Groups, rows: int, together: int | None = None) -> _Schedule:
    """Which items each turn takes: one tile, or `together` of them along an axis of their own."""
    per_turn = together or 1
    turns = -(-max_tiles(len(groups.order), len(groups.sizes), rows) // per_turn)
    tiles = cut_into_tiles(groups.sizes, rows, turns * per_turn)
    place = tiles.start[:, None] + jnp.arange(rows)[None]
    used = place < tiles.stop[:, None]
    # Spare rows repeat a real one, so that the function never meets a halted or padding token.
    real = used[:, 0]
    spare = jnp.where(real, tiles.start, 0)
    read = groups.order[jnp.where(used, place, spare[:, None])]
    group = jnp.where(real, tiles.group, tiles.group[0])
    shape = (turns, together) if together else (turns,)
    return _Schedule(-(-tiles.used // per_turn), *split_axis((group, read, used), shape))
