"""Experts that live on different devices: send each row to its expert, and fetch the result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels.grouping import sort_into_groups
from sut.kernels.interface import ExpertWeights, Kernels, Live, merge_axes, split_axis
from sut.kernels.tile_loop import Read, tile_loop

# A round has this much more room than even routing needs. Rows beyond it go in further rounds.
ROOM = 1.25


def rows_per_round(pairs: int, devices: int) -> int:
    """How many of its `pairs` a device can send to each other device at once."""
    return min(pairs, math.ceil(ROOM * pairs / devices))


class Exchange(Live):
    """For use in `shard_map`, where each device along `axis` holds its own tokens and experts."""

    def __init__(self, mask: Bool[Array, "batch length"], kernels: Kernels, axis: str) -> None:
        super().__init__(mask)
        self.kernels, self.axis = kernels, axis
        self.local = kernels(mask)

    def anyone(self) -> Bool[Array, ""]:
        # A device whose own tokens have halted must still serve the tokens of the others.
        return jax.lax.pmax(self.mask.any().astype(int), self.axis) > 0

    def map(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        return self.local.map(function, *inputs)

    def map_sequences(
        self, function: Callable[[Any, Any], Array], tokens: PyTree, sequences: PyTree
    ) -> Array:
        return self.local.map_sequences(function, tokens, sequences)

    def _dispatch(
        self,
        function: Callable[..., Float[Array, "rows outputs"]],
        layers: Sequence[ExpertWeights],
        chosen: Int[Array, "batch length k"],
        inputs: tuple[PyTree, ...],
        summed: bool,
    ) -> Float[Array, "batch length *k outputs"]:
        devices, held = jax.lax.axis_size(self.axis), layers[0].kernel.shape[0]
        owner = jnp.where(self.mask[..., None], chosen // held, devices).ravel()
        order, sizes = sort_into_groups(owner, devices)
        rows = rows_per_round(chosen.size, devices)
        rounds = jax.lax.pmax(-(-sizes.max() // rows), self.axis)
        # Axes: round, receiving device, row.
        rank = jnp.arange(-(-chosen.size // rows) * rows).reshape(-1, 1, rows)
        used = rank < sizes[None, :, None]
        pair = order[jnp.where(used, (jnp.cumsum(sizes) - sizes)[None, :, None] + rank, 0)]
        token = pair // chosen.shape[2]
        arrays, structure = jax.tree.flatten(inputs)

        def serve(used: Array, expert: Array, *rows: Array) -> Array:
            expert, rows = self._swap((jnp.where(used, expert % held, -1), rows))
            one_each = jax.tree.unflatten(structure, [x[:, :, None] for x in rows])
            live = self.kernels(expert >= 0)
            return self._swap(
                live.map_experts(function, layers, expert[..., None], *one_each, summed=True)
            )

        reads = [Read(used, jnp.arange(len(used))), Read(chosen.ravel(), pair)]
        reads += [Read(merge_axes(x, 3), token if x.shape[2] == 1 else pair) for x in arrays]
        shape, size = (self.mask.shape, self.mask.size) if summed else (chosen.shape, chosen.size)
        write = jnp.where(used, token if summed else pair, size)
        return split_axis(tile_loop(serve, rounds, reads, write, size), shape)

    def _swap(self, arrays: PyTree) -> Any:
        """Part `i` of each array goes to device `i`."""
        return jax.lax.all_to_all(arrays, self.axis, 0, 0, tiled=True)
