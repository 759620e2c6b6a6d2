"""A differentiable loop of gather, compute and scatter whose length is decided at run time.

JAX cannot reverse a loop of unknown length, so the backward pass is a second loop over the same
tiles. It recomputes each tile, which is why only the inputs are kept between the passes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int, PyTree

from sut.kernels.derivatives import with_all_derivatives

Index = Int[Array, "turns *rows"]
Mode = Literal["add", "set", "update"]


class Read(NamedTuple):
    """At turn `t`, the function gets `array[rows[t]]` for each of `arrays`."""

    arrays: PyTree
    rows: Index


class _Body(NamedTuple):
    function: Callable[..., list[Array]]  # Of the tiles of all arrays.
    results: tuple[jax.ShapeDtypeStruct, ...]
    mode: Mode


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
    mode: Mode,
) -> Any:
    """For each turn, put `function(*reads)` in rows `write[turn]` of results of `size` rows.

    With "add" and "set" the results start as zeros. With "update" they start as the arrays of the
    first read, which must read the rows that are written: then no other row is touched.
    Every index that is read must exist. A row that is written to `size` is dropped.
    """
    arrays = jax.tree.leaves([read.arrays for read in reads])
    indices = [read.rows for read in reads for _ in jax.tree.leaves(read.arrays)]
    flat, closed_over, shapes = _hoist_closure(function, [_tile_shapes(read) for read in reads])
    tiles, structure = jax.tree.flatten(shapes)
    results = tuple(
        jax.ShapeDtypeStruct((size, *tile.shape[write.ndim - 1 :]), tile.dtype) for tile in tiles
    )
    plan = _Plan(turns, [*indices, *[None] * len(closed_over)], write)
    body, arrays = _Body(flat, results, mode), [*map(jnp.asarray, arrays), *closed_over]
    plain = partial(_run, body, every_turn=True)
    found = with_all_derivatives(partial(_loop, body), plain, plan, arrays)
    # `jax.checkpoint` redoes a while loop whatever its policy, but can keep a result with a name.
    return jax.tree.unflatten(structure, [checkpoint_name(x, "tiles") for x in found])


def _tile_shapes(read: Read) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(read.rows.shape[1:] + x.shape[1:], x.dtype), read.arrays
    )


def _hoist_closure(
    function: Callable[..., Any], arguments: Sequence[PyTree]
) -> tuple[Callable[..., list[Array]], list[Array], PyTree]:
    """Turn the traced values that `function` closes over into last arguments, for a custom VJP.

    Constants stay inside. As arguments, they would be differentiated, which a kernel may refuse.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program, count = traced.jaxpr, len(traced.in_avals)
    constants = [None if isinstance(x, jax.core.Tracer) else x for x in traced.consts]

    def flat(*arrays: Array) -> list[Array]:
        hoisted = iter(arrays[count:])
        closure = [next(hoisted) if x is None else x for x in constants]
        return jax.core.eval_jaxpr(program, closure, *arrays[:count])

    return flat, [x for x in traced.consts if isinstance(x, jax.core.Tracer)], shapes


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loop(body: _Body, plan: _Plan, arrays: list[Array]) -> list[Array]:
    return _run(body, plan, arrays, every_turn=False)


def _run(body: _Body, plan: _Plan, arrays: list[Array], every_turn: bool) -> list[Array]:
    """With `every_turn` the length is fixed, so JAX can reverse it. Spare turns write nothing."""
    updated = len(body.results) if body.mode == "update" else 0

    def turn(t: Int[Array, ""], results: list[Array]) -> list[Array]:
        # Reading the results, and not the arrays that they began as, lets XLA work in place.
        tiles = body.function(*_gather_all([*results[:updated], *arrays[updated:]], plan, t))
        write = _add if body.mode == "add" else _set
        return [write(x, plan.write, t, tile) for x, tile in zip(results, tiles, strict=True)]

    start = arrays[:updated] or [jnp.zeros(r.shape, r.dtype) for r in body.results]
    return jax.lax.fori_loop(0, len(plan.write) if every_turn else plan.turns, turn, start)


def _backward(
    body: _Body, saved: tuple[_Plan, list[Array]], cotangents: list[Array]
) -> tuple[None, list[Array | None]]:
    plan, arrays = saved
    inputs = [i for i, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.inexact)]
    outputs = [i for i, y in enumerate(body.results) if jnp.issubdtype(y.dtype, jnp.inexact)]
    updated = outputs if body.mode == "update" else []

    def turn(t: Int[Array, ""], totals: dict[int, Array]) -> dict[int, Array]:
        tiles = _gather_all(arrays, plan, t)

        def differentiable(floats: dict[int, Array]) -> list[Array]:
            ys = body.function(*[floats.get(i, tile) for i, tile in enumerate(tiles)])
            return [ys[i] for i in outputs]

        _, pull_back = jax.vjp(differentiable, {i: tiles[i] for i in inputs})
        incoming = [totals[i] if i in updated else jnp.asarray(cotangents[i]) for i in outputs]
        (found,) = pull_back([x.at[plan.write[t]].get(mode="fill", fill_value=0) for x in incoming])
        return {
            i: _set(totals[i], plan.write, t, found[i])
            if i in updated
            else _add(totals[i], plan.reads[i], t, found[i])
            for i in inputs
        }

    start = {i: cotangents[i] if i in updated else jnp.zeros_like(arrays[i]) for i in inputs}
    totals = jax.lax.fori_loop(0, plan.turns, turn, start)
    return None, [totals.get(i) for i in range(len(arrays))]


_loop.defvjp(lambda body, *inputs: (_loop(body, *inputs), inputs), _backward)


def _gather_all(arrays: list[Array], plan: _Plan, t: Int[Array, ""]) -> list[Array]:
    return [_gather(x, index, t) for x, index in zip(arrays, plan.reads, strict=True)]


def _gather(array: Array, index: Index | None, t: Int[Array, ""]) -> Array:
    if index is None:
        return array
    array = jnp.asarray(array)  # A constant can reach the backward pass as a NumPy array.
    return array.at[index[t]].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _set(total: Array, index: Index, t: Int[Array, ""], tile: Array) -> Array:
    return total.at[index[t]].set(tile, mode="drop", wrap_negative_indices=False)


def _add(total: Array, index: Index | None, t: Int[Array, ""], tile: Array) -> Array:
    if index is None:
        return total + tile
    if index.ndim == 1:
        return jax.lax.dynamic_update_index_in_dim(
            total, _gather(total, index, t) + tile, index[t], 0
        )
    return total.at[index[t]].add(tile, mode="drop", wrap_negative_indices=False)
