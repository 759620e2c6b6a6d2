"""A grouped matmul for NVIDIA GPUs, forward and backward, in Pallas."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from sut.kernels.grouping import cut_into_tiles, most_tiles
from sut.kernels.interface import ExpertWeights

Ref = Any
PROGRAMS_TO_FILL_DEVICE = 256


class Blocks(NamedTuple):
    """One program makes `rows` by `columns` of a product, `depth` terms of the sum at a time."""

    rows: int = 128
    columns: int = 128
    depth: int = 32
    warps: int = 8
    stages: int = 3
    interpret: bool = False

    def options(self) -> dict[str, Any]:
        tuning = triton.CompilerParams(num_warps=self.warps, num_stages=self.stages)
        return {"compiler_params": tuning, "interpret": self.interpret}


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    layer: ExpertWeights,
    sizes: Int[Array, " experts"],
    blocks: Blocks | None = None,
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    """A `GroupedMatmul`. Rows past the last group are neither read nor written."""
    blocks = blocks or Blocks(depth=128 // x.dtype.itemsize)
    return _linear(blocks._replace(interpret=interpret), x, layer, sizes)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(
    blocks: Blocks,
    x: Float[Array, "rows inputs"],
    layer: ExpertWeights,
    sizes: Int[Array, " experts"],
) -> Float[Array, "rows outputs"]:
    return _multiply(blocks, x, layer.kernel.mT.astype(x.dtype), layer.bias, sizes)


def _backward(
    blocks: Blocks,
    saved: tuple[Float[Array, "rows inputs"], ExpertWeights, Int[Array, " experts"]],
    dy: Float[Array, "rows outputs"],
) -> tuple[Float[Array, "rows inputs"], ExpertWeights, None]:
    x, layer, sizes = saved
    d_kernel, d_bias = _weight_gradients(blocks, x, dy, sizes, layer.bias is not None)
    d_layer = ExpertWeights(d_kernel, None if layer.bias is None else d_bias)
    d_layer = jax.tree.map(lambda d, w: d.astype(w.dtype), d_layer, layer)
    return _multiply(blocks, dy, layer.kernel.astype(x.dtype), None, sizes), d_layer, None


_linear.defvjp(lambda blocks, *inputs: (_linear(blocks, *inputs), inputs), _backward)


def _multiply(
    blocks: Blocks,
    x: Float[Array, "rows inputs"],
    kernel: Float[Array, "experts outputs inputs"],  # Tensor cores want the summed axis last.
    bias: Float[Array, "experts outputs"] | None,
    sizes: Int[Array, " experts"],
) -> Float[Array, "rows outputs"]:
    experts, outputs, inputs = kernel.shape
    columns, depth = _fit(blocks.columns, outputs), _fit(blocks.depth, inputs)
    tiles = cut_into_tiles(sizes, blocks.rows, most_tiles(len(x), experts, blocks.rows))
    column_blocks = pl.cdiv(outputs, columns)

    def program(x: Ref, kernel: Ref, bias: Ref, group: Ref, start: Ref, stop: Ref, y: Ref) -> None:
        tile, block = (
            jax.lax.div(pl.program_id(0), column_blocks),
            jax.lax.rem(pl.program_id(0), column_blocks),
        )
        expert, first, last = group[tile], start[tile], stop[tile]

        @pl.when(first < last)
        def _() -> None:
            row, column = _span(first, blocks.rows, last), _span(block * columns, columns, outputs)

            def add_terms(i: Int[Array, ""], total: Array) -> Array:
                term = _span(i * depth, depth, inputs)
                return total + _dot(_load(x, row, term), _load(kernel, column, term, expert), 1)

            total = jnp.zeros((blocks.rows, columns), jnp.float32)
            total = jax.lax.fori_loop(0, pl.cdiv(inputs, depth), add_terms, total)
            if bias is not None:
                total += triton.load(bias.at[expert, column.index], mask=column.mask)[None]
            _store(y, total, row, column)

    return pl.pallas_call(
        program,
        out_shape=jax.ShapeDtypeStruct((len(x), outputs), x.dtype),
        grid=(len(tiles.group) * column_blocks,),
        name="grouped_matmul",
        **blocks.options(),
    )(x, kernel, bias, tiles.group, tiles.start, tiles.stop)


def _weight_gradients(
    blocks: Blocks,
    x: Float[Array, "rows inputs"],
    dy: Float[Array, "rows outputs"],
    sizes: Int[Array, " experts"],
    bias: bool,
) -> tuple[Float[Array, "experts inputs outputs"], Float[Array, "experts outputs"]]:
    experts, inputs, outputs = len(sizes), x.shape[1], dy.shape[1]
    rows, columns = _fit(blocks.rows, inputs), _fit(blocks.columns, outputs)
    grid = (pl.cdiv(outputs, columns), pl.cdiv(inputs, rows))
    # Small experts have too few blocks to fill the device, so their rows are shared out too.
    shares = pl.cdiv(PROGRAMS_TO_FILL_DEVICE, experts * grid[0] * grid[1])
    ends = jnp.cumsum(sizes)[:, None]
    share_size = -(-sizes[:, None] // shares)
    starts = ends - sizes[:, None] + share_size * jnp.arange(shares)[None]
    stops = jnp.minimum(starts + share_size, ends)

    def program(x: Ref, dy: Ref, start: Ref, stop: Ref, d_kernel: Ref, d_bias: Ref) -> None:
        column = _span(pl.program_id(0) * columns, columns, outputs)
        row, share = _span(pl.program_id(1) * rows, rows, inputs), pl.program_id(2)
        first, last = start[share], stop[share]

        def add_terms(i: Int[Array, ""], totals: tuple[Array, Array]) -> tuple[Array, Array]:
            term = _span(first + i * blocks.depth, blocks.depth, last)
            right = _load(dy, term, column)
            kernel, column_sums = totals
            kernel += _dot(_load(x, term, row), right, 0)
            return kernel, column_sums + right if bias else column_sums

        zeros = tuple(jnp.zeros((n, columns), jnp.float32) for n in (rows, blocks.depth))
        turns = jax.lax.div(last - first + blocks.depth - 1, blocks.depth)
        kernel, column_sums = jax.lax.fori_loop(0, turns, add_terms, zeros)
        _store(d_kernel, kernel, row, column, share)

        @pl.when(pl.program_id(1) == 0)
        def _() -> None:
            triton.store(d_bias.at[share, column.index], column_sums.sum(0), mask=column.mask)

    shapes = [(experts * shares, inputs, outputs), (experts * shares, outputs)]
    parts = pl.pallas_call(
        program,
        out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        grid=(*grid, experts * shares),
        name="grouped_weight_gradients",
        **blocks.options(),
    )(x, dy, starts.ravel(), stops.ravel())
    kernel, d_bias = (p.reshape(experts, shares, *p.shape[1:]).sum(1) for p in parts)
    return kernel, d_bias


class _Span(NamedTuple):
    index: Any
    mask: Array


def _span(start: Int[Array, ""], size: int, limit: Int[Array, ""] | int) -> _Span:
    return _Span(pl.ds(start, size), start + jnp.arange(size) < limit)


def _fit(block: int, size: int) -> int:
    """Blocks are powers of two, and tensor cores take none under 16."""
    return min(block, max(16, pl.next_power_of_2(size)))


def _load(ref: Ref, row: _Span, column: _Span, *leading: Int[Array, ""]) -> Array:
    mask = row.mask[:, None] & column.mask[None]
    return triton.load(ref.at[(*leading, row.index, column.index)], mask=mask, other=0)


def _store(ref: Ref, value: Array, row: _Span, column: _Span, *leading: Int[Array, ""]) -> None:
    mask = row.mask[:, None] & column.mask[None]
    triton.store(ref.at[(*leading, row.index, column.index)], value.astype(ref.dtype), mask=mask)


def _dot(left: Array, right: Array, axis: int) -> Array:
    contraction = (((axis,), (axis,)), ((), ()))
    return jax.lax.dot_general(left, right, contraction, preferred_element_type=jnp.float32)
