"""The accelerator back end: sort rows by expert, and give them to one grouped-matmul kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels.arrays import keep_rows, merge_axes, split_axis
from sut.kernels.attended import Attended, AttentionOptions, Queries
from sut.kernels.grouping import sort_into_groups
from sut.kernels.interface import Experts, ExpertWeights, Live, Pairs, check_pairs
from sut.kernels.reference import Reference
from sut.kernels.tiled import MAX_SCORES, Tiled, TileSizes, count_keys

# Applies expert 0 to the first `sizes[0]` rows, expert 1 to the next `sizes[1]`, and so on.
# It must not use the rows past the last group, and may return anything for them.
GroupedMatmul = Callable[
    [Float[Array, "rows inputs"], ExpertWeights, Int[Array, " experts"]],
    Float[Array, "rows outputs"],
]

# Each turn of a loop makes the host wait for the device, so only large tiles pay.
ACCELERATOR_TILES = TileSizes(
    tokens=32768, expert=2048, sequence=32, attention=32768, attention_block=512
)


class _Permutation(NamedTuple):
    order: Int[Array, " rows"]
    place: Int[Array, "tokens k"]  # Where each pair stands in `order`.
    live: Bool[Array, " tokens"]


class Grouped(Live):
    """Experts run for live tokens only. Other work is skipped once a batch exceeds one tile."""

    clears_dead_rows = True

    def __init__(
        self,
        mask: Bool[Array, "batch length"],
        matmul: GroupedMatmul,
        sizes: TileSizes = ACCELERATOR_TILES,
        attention: Callable[..., Array] | None = None,
    ) -> None:
        """`attention` is a kernel for long rows, called as `tpu_attention.attend` is."""
        super().__init__(mask)
        self.matmul, self.sizes, self.attention = matmul, sizes, attention

    def like(self, mask: Bool[Array, "batch length"]) -> Live:
        return Grouped(mask, self.matmul, self.sizes, self.attention)

    def run_rows(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        return self._skipping().map(function, *inputs)

    def update(self, function: Callable[..., Any], state: PyTree, *inputs: PyTree) -> Any:
        return self._skipping().update(function, state, *inputs)

    def update_by_sequence(
        self, function: Callable[..., Any], state: PyTree, tokens: PyTree, sequences: PyTree
    ) -> Any:
        is_large = self.mask.size * count_keys(sequences) > MAX_SCORES
        live = Tiled(self.mask, self.sizes) if is_large else self._skipping()
        return live.update_by_sequence(function, state, tokens, sequences)

    def attend(self, queries: Queries, attended: Attended, options: AttentionOptions) -> Queries:
        if self.attention and self._fits_kernel(attended, options):
            return self.attention(self.mask, queries, attended, options, self.sizes.attention_block)
        return Tiled(self.mask, self.sizes).attend(queries, attended, options)

    def fuses_attention(
        self, queries: Queries, attended: Attended, options: AttentionOptions
    ) -> bool:
        if self.attention and self._fits_kernel(attended, options):
            return True
        return Tiled(self.mask, self.sizes).fuses_attention(queries, attended, options)

    def _fits_kernel(self, attended: Attended, options: AttentionOptions) -> bool:
        is_plain = attended.relative is None and options.seeds is None
        return is_plain and self.sizes.takes_blocks(self.mask, attended)

    def _skipping(self) -> Live:
        if self.mask.size <= self.sizes.tokens:
            return Reference(self.mask)
        return Tiled(self.mask, self.sizes)

    def run_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"], pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        if not self.mask.size:
            return Reference(self.mask).map_experts(experts, chosen, pairs)
        check_pairs(self.mask, chosen, pairs)
        count = len(experts.layers[0].kernel)
        permutation, sizes = _permutation(self.mask, chosen, count)
        ungated = merge_axes(pairs._replace(gates=None), 2)
        rows = jax.tree.map(lambda x: _sort(x.shape[1], x, permutation), ungated)
        y = _unsort(chosen.shape[2], self._run_sorted(experts, rows, sizes), permutation)
        y = split_axis(y, self.mask.shape)
        if pairs.gates is None:
            return y
        return (keep_rows(self.mask, pairs.gates)[..., None] * y).sum(2).astype(y.dtype)

    def _run_sorted(
        self, experts: Experts, rows: Pairs, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        def linear(layer: ExpertWeights, x: Array, _: None) -> Array:
            layer.check(x.shape[1])
            return self.matmul(x, layer, sizes)

        return experts.run(linear, rows)  # type: ignore[arg-type]


def _permutation(
    live: Bool[Array, "batch length"], chosen: Int[Array, "batch length k"], experts: int
) -> tuple[_Permutation, Int[Array, " experts"]]:
    """The order that sorts pairs by expert, and the number of pairs of each expert."""
    order, sizes = sort_into_groups(jnp.where(live[..., None], chosen, experts).ravel(), experts)
    place = jnp.zeros(chosen.size, int).at[order].set(jnp.arange(len(order)))
    return _Permutation(order, place.reshape(live.size, -1), live.ravel()), sizes


def ragged_dot(
    x: Float[Array, "rows inputs"], layer: ExpertWeights, sizes: Int[Array, " experts"]
) -> Float[Array, "rows outputs"]:
    """XLA's grouped matmul. On many devices it multiplies every row by every expert."""
    member = jnp.arange(len(x)) < sizes.sum()
    layer = jax.tree.map(lambda w: w.astype(x.dtype), layer)
    y = jax.lax.ragged_dot(keep_rows(member, x), layer.kernel, sizes)
    if layer.bias is not None:
        y += jnp.repeat(layer.bias, sizes, axis=0, total_repeat_length=len(x))
    return keep_rows(member, y)


# Sorting and unsorting are each other's gradient. Saying so keeps both passes free of scatters,
# which are slow on accelerators and add in no fixed order. `copies` is k, or 1 where the pairs of
# a token share one value.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sort(copies: int, x: Array, permutation: _Permutation) -> Array:
    k = permutation.place.shape[1]
    return merge_axes(x, 2)[permutation.order // (k // copies)]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unsort(copies: int, rows: Array, permutation: _Permutation) -> Array:
    pairs = keep_rows(permutation.live, rows[permutation.place])
    return pairs.sum(1, keepdims=True) if copies == 1 else pairs


def _sort_backward(
    copies: int, permutation: _Permutation, rows: Array
) -> tuple[Array | None, None]:
    if rows.dtype == jax.dtypes.float0:
        return None, None
    return _unsort(copies, rows, permutation), None


_sort.defvjp(lambda copies, x, p: (_sort(copies, x, p), p), _sort_backward)
_unsort.defvjp(
    lambda copies, rows, p: (_unsort(copies, rows, p), p),
    lambda copies, p, x: (_sort(copies, x, p), None),
)
