"""The portable sparse back end: compact the live rows into tiles, and loop over those in use."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels.grouping import Groups, cut_into_tiles, most_tiles, sort_into_groups
from sut.kernels.interface import ExpertWeights, Live, merge_axes, plain_linear, split_axis
from sut.kernels.tile_loop import Read, tile_loop


class TileSizes(NamedTuple):
    """Upper limits, in rows. Larger tiles multiply faster but are left emptier."""

    tokens: int = 256
    expert: int = 128
    sequence: int = 8
    attention: int = 256  # Tiles of different sequences run together, up to this many rows.


class _Schedule(NamedTuple):
    turns: Int[Array, ""]
    group: Int[Array, " turns *together"]
    read: Int[Array, "turns *together rows"]
    used: Bool[Array, "turns *together rows"]


class Tiled(Live):
    """Time follows the number of live tokens and chosen experts, to the nearest tile."""

    def __init__(self, mask: Bool[Array, "batch length"], sizes: TileSizes | None = None) -> None:
        super().__init__(mask)
        self.sizes = sizes or TileSizes()
        self.compacted = sort_into_groups(jnp.where(mask.ravel(), 0, 1), 1)

    def map(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        tokens = self.mask.size
        # A small batch, as in decoding, still gets a few tiles, or halting could save nothing.
        plan = _schedule(self.compacted, min(self.sizes.tokens, tokens, max(32, tokens // 3)))
        reads = [Read(merge_axes(x, 2), plan.read) for x in inputs]
        write = jnp.where(plan.used, plan.read, tokens)
        return split_axis(tile_loop(function, plan.turns, reads, write, tokens), self.mask.shape)

    def map_sequences(
        self, function: Callable[[Any, Any], Array], tokens: PyTree, sequences: PyTree
    ) -> Array:
        batch, length = self.mask.shape
        rows = min(self.sizes.sequence, length)
        together = max(self.sizes.attention // self.sizes.sequence, 1)
        together = min(together, batch * -(-length // rows))
        # Compaction keeps tokens in order, so they are already grouped by sequence.
        plan = _schedule(Groups(self.compacted.order, self.mask.sum(1)), rows, together)
        reads = [Read(merge_axes(tokens, 2), plan.read), Read(sequences, plan.group)]
        write = jnp.where(plan.used, plan.read, self.mask.size)
        result = tile_loop(function, plan.turns, reads, write, self.mask.size)
        return split_axis(result, self.mask.shape)

    def _dispatch(
        self,
        function: Callable[..., Float[Array, "rows outputs"]],
        layers: Sequence[ExpertWeights],
        chosen: Int[Array, "batch length k"],
        inputs: tuple[PyTree, ...],
        summed: bool,
    ) -> Float[Array, "batch length *k outputs"]:
        experts, k = layers[0].kernel.shape[0], chosen.shape[2]
        pairs = sort_into_groups(jnp.where(self.mask[..., None], chosen, experts).ravel(), experts)
        plan = _schedule(pairs, _expert_tile(chosen.size // experts, self.sizes.expert))
        pair, token = plan.read, plan.read // k
        arrays, structure = jax.tree.flatten(inputs)

        def run_expert(layers: Sequence[ExpertWeights], *rows: Array) -> Array:
            return function(*map(plain_linear, layers), *jax.tree.unflatten(structure, rows))

        reads = [Read(layers, plan.group)]
        reads += [Read(merge_axes(x, 3), token if x.shape[2] == 1 else pair) for x in arrays]
        shape, size = (self.mask.shape, self.mask.size) if summed else (chosen.shape, chosen.size)
        write = jnp.where(plan.used, token if summed else pair, size)
        return split_axis(tile_loop(run_expert, plan.turns, reads, write, size), shape)


def _expert_tile(rows_per_expert: int, limit: int) -> int:
    """The largest power of two, from 8 up to `limit`, that an average expert fills twice."""
    return min(limit, 1 << max(3, rows_per_expert.bit_length() - 2))


def _schedule(groups: Groups, rows: int, together: int | None = None) -> _Schedule:
    """Which items each turn takes: one tile, or `together` of them along an axis of their own."""
    per_turn = together or 1
    turns = -(-most_tiles(len(groups.order), len(groups.sizes), rows) // per_turn)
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
