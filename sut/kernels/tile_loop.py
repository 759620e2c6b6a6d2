"""A differentiable loop of gather, compute and scatter whose length is decided at run time.

JAX cannot reverse a loop of unknown length, so the backward pass is a second loop over the same
tiles. It recomputes each tile, which is why only the inputs are kept between the passes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

Index = Int[Array, "turns *rows"]
FlatFunction = Callable[..., list[Array]]


class Read(NamedTuple):
    """At turn `t`, the function gets `array[rows[t]]` for each of `arrays`."""

    arrays: PyTree
    rows: Index


class _Plan(NamedTuple):
    turns: Int[Array, ""]
    reads: list[Index | None]  # None takes the whole array.
    write: Index


def tile_loop(
    function: Callable[..., Any],
    turns: Int[Array, ""],
    reads: Sequence[Read],
    write: Index,
    size: int,
) -> Any:
    """For each turn, add `function(*reads)` to rows `write[turn]` of zeroed results of `size` rows.

    Every index that is read must exist. A row that is written to `size` is dropped.
    """
    arrays = jax.tree.leaves([read.arrays for read in reads])
    indices = [read.rows for read in reads for _ in jax.tree.leaves(read.arrays)]
    flat, closed_over, shapes = _hoist_closure(function, [_tile_shapes(read) for read in reads])
    tiles, structure = jax.tree.flatten(shapes)
    results = tuple(
        jax.ShapeDtypeStruct((size, *tile.shape[write.ndim - 1 :]), tile.dtype) for tile in tiles
    )
    plan = _Plan(turns, [*[None] * len(closed_over), *indices], write)
    return jax.tree.unflatten(structure, _loop(flat, results, plan, [*closed_over, *arrays]))


def _tile_shapes(read: Read) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(read.rows.shape[1:] + x.shape[1:], x.dtype), read.arrays
    )


def _hoist_closure(
    function: Callable[..., Any], arguments: Sequence[PyTree]
) -> tuple[FlatFunction, list[Array], PyTree]:
    """Turn what `function` closes over into leading arguments, as a custom VJP requires."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program, count = traced.jaxpr, len(traced.consts)

    def flat(*arrays: Array) -> list[Array]:
        return jax.core.eval_jaxpr(program, arrays[:count], *arrays[count:])

    return flat, [jnp.asarray(x) for x in traced.consts], shapes


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loop(
    function: FlatFunction,
    results: tuple[jax.ShapeDtypeStruct, ...],
    plan: _Plan,
    arrays: list[Array],
) -> list[Array]:
    def turn(t: Int[Array, ""], totals: list[Array]) -> list[Array]:
        tiles = function(
            *[_gather(x, index, t) for x, index in zip(arrays, plan.reads, strict=True)]
        )
        return [_add(total, plan.write, t, tile) for total, tile in zip(totals, tiles, strict=True)]

    return jax.lax.fori_loop(0, plan.turns, turn, [jnp.zeros(r.shape, r.dtype) for r in results])


def _forward(
    function: FlatFunction,
    results: tuple[jax.ShapeDtypeStruct, ...],
    plan: _Plan,
    arrays: list[Array],
) -> tuple[list[Array], tuple[_Plan, list[Array]]]:
    return _loop(function, results, plan, arrays), (plan, arrays)


def _backward(
    function: FlatFunction,
    results: tuple[jax.ShapeDtypeStruct, ...],
    saved: tuple[_Plan, list[Array]],
    cotangents: list[Array],
) -> tuple[None, list[Array | None]]:
    plan, arrays = saved
    inputs = [i for i, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.inexact)]
    outputs = [i for i, y in enumerate(results) if jnp.issubdtype(y.dtype, jnp.inexact)]

    def turn(t: Int[Array, ""], totals: dict[int, Array]) -> dict[int, Array]:
        tiles = [_gather(x, index, t) for x, index in zip(arrays, plan.reads, strict=True)]

        def differentiable(floats: dict[int, Array]) -> list[Array]:
            ys = function(*[floats.get(i, tile) for i, tile in enumerate(tiles)])
            return [ys[i] for i in outputs]

        _, pull_back = jax.vjp(differentiable, {i: tiles[i] for i in inputs})
        (gradients,) = pull_back(
            [cotangents[i].at[plan.write[t]].get(mode="fill", fill_value=0) for i in outputs]
        )
        return {i: _add(totals[i], plan.reads[i], t, gradients[i]) for i in inputs}

    totals = jax.lax.fori_loop(0, plan.turns, turn, {i: jnp.zeros_like(arrays[i]) for i in inputs})
    return None, [totals.get(i) for i in range(len(arrays))]


_loop.defvjp(_forward, _backward)


def _gather(array: Array, index: Index | None, t: Int[Array, ""]) -> Array:
    if index is None:
        return array
    array = jnp.asarray(array)  # A constant can reach the backward pass as a NumPy array.
    return array.at[index[t]].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add(total: Array, index: Index | None, t: Int[Array, ""], tile: Array) -> Array:
    if index is None:
        return total + tile
    if index.ndim == 1:
        return jax.lax.dynamic_update_index_in_dim(
            total, _gather(total, index, t) + tile, index[t], 0
        )
    return total.at[index[t]].add(tile, mode="drop", wrap_negative_indices=False)
