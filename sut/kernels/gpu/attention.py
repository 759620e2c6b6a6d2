"""Softmax attention for the live queries, at any length, with its relative term and dropout.

Memory is linear in the length, since the backward pass works the weights out again. Blocks that a
causal mask, a window or a document's end rules out are never read.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sut.kernels.attended import Attended, AttentionOptions, Queries
from sut.kernels.gpu import attention_kernels as kernels
from sut.kernels.gpu.attention_blocks import Inputs, Shape
from sut.kernels.gpu.launch import launch, precision
from sut.kernels.gpu.sorting import LiveTokens
from sut.kernels.gpu.tuning import MIN_PRODUCT_SIDE, Blocks, Tuning, ceil_div, fit
from sut.kernels.hashing import Seeds

MAX_OFFSETS, MAX_HEAD_DIM = 128, 128
ByPair = Float[Array, "heads pairs"]


class Options(NamedTuple):
    tuning: Tuning
    causal: bool
    window: int | None
    dropout: float


def fits(tuning: Tuning, queries: Queries, attended: Attended) -> bool:
    if not queries.size or not attended.mask.size or attended.keys.dtype != queries.dtype:
        return False
    offsets = 0 if attended.relative is None else attended.relative.shape[2]
    if attended.directions is not None or offsets > MAX_OFFSETS or queries.shape[4] > MAX_HEAD_DIM:
        return False
    smallest = Blocks(MIN_PRODUCT_SIDE, MIN_PRODUCT_SIDE, stages=1)
    shape, _ = _plan(Options(tuning, False, None, 0), smallest, queries, attended)
    return _shared_numbers(shape, 1) * queries.dtype.itemsize <= tuning.shared_bytes


def attend(
    tuning: Tuning,
    live: LiveTokens,
    queries: Queries,
    attended: Attended,
    options: AttentionOptions,
) -> Queries:
    """Dead tokens' rows are left unwritten, in the result and in the gradient of `queries`."""
    if attended.relative is not None and attended.relative.shape[2] == 1:
        attended = attended._replace(relative=None)  # The softmax ignores a term that all keys get.
    start, causal, window, dropout, seeds = options
    static = Options(tuning, causal, window, 0.0 if seeds is None else dropout)
    starts = jnp.broadcast_to(jnp.asarray(start, jnp.int32), (len(queries), 1))
    return _attend(static, queries, attended, (live, starts, seeds))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Options, queries: Queries, attended: Attended, rest: Any) -> Queries:
    return _forward(options, queries, attended, rest)[0]


def _forward(
    options: Options, queries: Queries, attended: Attended, rest: Any
) -> tuple[Queries, Any]:
    tuning, given = options.tuning, _inputs(queries, attended, *rest)
    is_short = given.positions <= tuning.short_attention.columns
    blocks = tuning.short_attention if is_short else tuning.attention
    shape, settings = _plan(options, blocks, queries, attended)
    tiles = ceil_div(given.length * shape.k, shape.rows)
    y, log_mass = launch(
        "attend",
        kernels.attend,
        tuning,
        (len(queries) * shape.heads * tiles,),
        {"given": given._replace(unpadded=None) if shape.is_short else given, "tiles": tiles},
        {"y": _like(queries), "log_mass": None if shape.is_short else _by_pair(given, shape)},
        **settings,
    )
    return y, (queries, attended, rest, None if shape.is_short else (y, log_mass))


def _backward(options: Options, saved: Any, dy: Queries) -> tuple[Queries, Attended, None]:
    queries, attended, rest, results = saved
    if attended.entries is not None:
        raise NotImplementedError("attention to a KV cache has no gradient")
    given, (batch, _, _, heads, head_dim) = _inputs(queries, attended, *rest), queries.shape
    by_head = jax.ShapeDtypeStruct((batch, given.positions, heads, head_dim), queries.dtype)
    of_keys = {"d_keys": by_head, "d_values": by_head}
    if results is None:
        dq, dk, dv, tables = _short_gradient(options, given, attended, dy, of_keys)
    else:
        dq, dk, dv, tables = _long_gradient(options, given, attended, dy, of_keys, *results)
    dk, dv = (x.reshape(*attended.keys.shape[:3], -1, head_dim).sum(3) for x in (dk, dv))
    d_table = None
    if (table := attended.relative) is not None:
        d_table = tables.sum((0, 2), table.dtype)[:, :head_dim, : table.shape[2]]
    return dq, Attended(dk, dv, None, d_table), None  # type: ignore[arg-type]


_attend.defvjp(_forward, _backward)


def _short_gradient(
    options: Options, given: Inputs, attended: Attended, dy: Queries, of_keys: dict[str, Any]
) -> list[Array]:
    shape, settings = _plan(options, options.tuning.short_gradient, dy, attended)
    return launch(
        "attend_gradient",
        kernels.short_gradient,
        options.tuning,
        (len(dy) * shape.heads,),
        {"given": given._replace(unpadded=None), "dy": dy},
        {"d_queries": _like(dy), **of_keys, "d_tables": _tables(given, shape, 1)},
        **settings,
    )


def _long_gradient(
    options: Options,
    given: Inputs,
    attended: Attended,
    dy: Queries,
    of_keys: dict[str, Any],
    y: Queries,
    log_mass: ByPair,
) -> list[Array]:
    tuning, inputs = options.tuning, {"given": given, "dy": dy, "log_mass": log_mass}
    shape, settings = _plan(options, tuning.query_gradient, dy, attended)
    tiles, heads = ceil_div(given.length * shape.k, shape.rows), len(dy) * shape.heads
    dq, tables, means = launch(
        "attend_query_gradient",
        kernels.query_gradient,
        tuning,
        (heads * tiles,),
        inputs | {"y": y, "tiles": tiles},
        {
            "d_queries": _like(dy),
            "d_tables": _tables(given, shape, tiles),
            "means": _by_pair(given, shape),
        },
        **settings,
    )
    shape, settings = _plan(options, tuning.key_gradient, dy, attended)
    grid = (heads * ceil_div(given.positions, shape.columns),)
    dk, dv = launch(
        "attend_key_gradient",
        kernels.key_gradient,
        tuning,
        grid,
        inputs | {"means": means},
        of_keys,
        **settings,
    )
    return [dq, dk, dv, tables]


def _inputs(
    queries: Queries, attended: Attended, live: LiveTokens, start: Array, seeds: Seeds | None
) -> Inputs:
    (batch, length, k), positions = queries.shape[:3], attended.mask.shape[1]
    unpadded = jnp.where(attended.mask, positions, jnp.arange(positions)[None]).min(1)
    return Inputs(
        *(queries, attended.keys, attended.values, attended.mask, live.groups.order, live.before),
        *(start, length, positions, batch * length * k),
        unpadded if attended.entries is None else None,
        None if attended.documents is None else _bounds(attended.documents),
        None if attended.relative is None else attended.relative.astype(queries.dtype),
        seeds,
        attended.entries,
    )


def _bounds(documents: Int[Array, "batch positions"]) -> Int[Array, "batch positions 2"]:
    """Where the document of each position starts and stops."""
    place, differs = jnp.arange(documents.shape[1])[None], documents[:, 1:] != documents[:, :-1]
    is_first, is_last = (jnp.pad(differs, ((0, 0), ends)) for ends in ((1, 0), (0, 1)))
    start = jax.lax.cummax(jnp.where(is_first, place, 0), axis=1)
    stop = jax.lax.cummin(jnp.where(is_last, place + 1, place.size), axis=1, reverse=True)
    return jnp.stack([start, stop], axis=-1)


def _plan(
    options: Options, blocks: Blocks, queries: Queries, attended: Attended
) -> tuple[Shape, dict[str, Any]]:
    """Blocks no larger than the sequences, and small enough for the device's shared memory."""
    (_, length, k, heads, head_dim), positions = queries.shape, attended.mask.shape[1]
    rows, columns = fit(blocks.rows, length * k), fit(blocks.columns, positions)
    is_short, stages = positions <= options.tuning.short_attention.columns, blocks.stages
    reach = 0 if attended.relative is None else attended.relative.shape[2] // 2
    while True:
        shape = Shape(
            *(k, heads, attended.keys.shape[-2], head_dim, reach, *options[1:], precision()),
            *(rows, columns, is_short),
        )
        if _shared_numbers(shape, stages) * queries.dtype.itemsize <= options.tuning.shared_bytes:
            break
        if stages > 2 or (stages > 1 and rows <= 32):
            stages -= 1
        elif not is_short and columns > rows:
            columns //= 2
        elif rows > MIN_PRODUCT_SIDE:
            rows //= 2
        else:
            break
    warps = min(blocks.warps, max(2, max(rows, columns) // 16))
    return shape, {"warps": warps, "stages": stages, "registers": blocks.registers, "S": shape}


def _shared_numbers(shape: Shape, stages: int) -> int:
    """A bound for any of the kernels: two factors stay, and two more come in stages."""
    staged = 2 * shape.dims * (stages + 1) * max(shape.rows, shape.columns)
    offsets = shape.offsets * (2 * shape.dims + 3 * shape.rows) if shape.reach else 0
    return staged + offsets + 2 * shape.rows * shape.columns


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _by_pair(given: Inputs, shape: Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((shape.heads, given.pairs), jnp.float32)


def _tables(given: Inputs, shape: Shape, tiles: int) -> jax.ShapeDtypeStruct | None:
    """The relative table's gradient, from each program."""
    size = (len(given.queries), shape.heads, tiles, shape.dims, shape.offsets)
    return None if given.relative is None else jax.ShapeDtypeStruct(size, given.queries.dtype)
