"""Experts that live on different devices: send each row to its expert, and fetch the result."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels.attended import Attended, AttentionOptions, Entries, Queries
from sut.kernels.grouping import sort_into_groups
from sut.kernels.interface import Experts, Kernels, Live, Pairs
from sut.kernels.tile_loop import Read
from sut.kernels.tiled import loop_over_pairs

# A round has this much more room than even routing needs. Rows beyond it go in further rounds.
ROOM = 1.25


def rows_per_round(pairs: int, devices: int) -> int:
    """How many of its `pairs` a device can send to each other device at once."""
    return min(pairs, math.ceil(ROOM * pairs / devices))


class Exchange(Live):
    """For use in `shard_map`, where each device along `axis` holds its own tokens and experts."""

    clears_dead_rows = True

    def __init__(self, mask: Bool[Array, "batch length"], kernels: Kernels, axis: str) -> None:
        super().__init__(mask)
        self.kernels, self.axis = kernels, axis
        self.local = kernels(mask)

    def like(self, mask: Bool[Array, "batch length"]) -> Live:
        return Exchange(mask, self.kernels, self.axis)

    def anyone(self) -> Bool[Array, ""]:
        # A device whose own tokens have halted must still serve the tokens of the others.
        return jax.lax.pmax(self.mask.any().astype(int), self.axis) > 0

    def run_rows(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        return self.local.map(function, *inputs)

    def update(self, function: Callable[..., Any], state: PyTree, *inputs: PyTree) -> Any:
        return self.local.update(function, state, *inputs)

    def update_by_sequence(
        self, function: Callable[..., Any], state: PyTree, tokens: PyTree, sequences: PyTree
    ) -> Any:
        return self.local.update_by_sequence(function, state, tokens, sequences)

    def linear(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        bias: Float[Array, " outputs"] | None = None,
    ) -> Float[Array, "batch length outputs"]:
        return self.local.linear(x, kernel, bias)

    def map_and_sum(self, function: Callable[..., tuple[Any, Any]], *inputs: PyTree) -> Any:
        return self.local.map_and_sum(function, *inputs)

    def cross_entropy(self, *arguments: Any) -> Any:
        return self.local.cross_entropy(*arguments)

    def attend(self, queries: Queries, attended: Attended, options: AttentionOptions) -> Queries:
        return self.local.attend(queries, attended, options)

    def fuses_attention(
        self, queries: Queries, attended: Attended, options: AttentionOptions
    ) -> bool:
        return self.local.fuses_attention(queries, attended, options)

    def store(self, cache: Entries, entries: Int[Array, "batch length"], new: Entries) -> Entries:
        return self.local.store(cache, entries, new)

    def pack(self, kernel: Float[Array, "*experts inputs outputs"], dtype: Any) -> Any:
        return self.local.pack(kernel, dtype)

    def map_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"] | None, pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        if chosen is None:  # Every device has a layer that is its only expert.
            return self.local.map_experts(experts, None, pairs)
        return self.run_experts(experts, chosen, pairs)

    def run_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"], pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        devices, held = jax.lax.axis_size(self.axis), len(experts.layers[0].kernel)
        owner = jnp.where(self.mask[..., None], chosen // held, devices).ravel()
        order, sizes = sort_into_groups(owner, devices)
        rows = rows_per_round(chosen.size, devices)
        rounds = jax.lax.pmax(-(-sizes.max() // rows), self.axis)
        # Axes: round, receiving device, row.
        rank = jnp.arange(-(-chosen.size // rows) * rows).reshape(-1, 1, rows)
        used = rank < sizes[None, :, None]
        pair = order[jnp.where(used, (jnp.cumsum(sizes) - sizes)[None, :, None] + rank, 0)]

        def serve(expert: Int[Array, "devices rows"], rows: Pairs) -> Array:
            expert, rows = self._swap((expert, rows))
            one_each = jax.tree.map(lambda x: x[:, :, None], rows)
            result = self.kernels(expert >= 0).map_experts(experts, expert[..., None], one_each)
            return self._swap(result.reshape(*expert.shape, -1))

        by_round = Read(jnp.where(used, chosen.ravel()[pair] % held, -1), jnp.arange(len(used)))
        return loop_over_pairs(serve, rounds, by_round, chosen, pairs, pair, used)

    def _swap(self, arrays: PyTree) -> Any:
        """Part `i` of each array goes to device `i`."""
        return jax.lax.all_to_all(arrays, self.axis, 0, 0, tiled=True)
