"""Any function of rows as one call of the interpreter, and its gradient as another.

The backward call works the function out again, so only its inputs are saved between the passes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.tree_util import Partial
from jaxtyping import Array, Bool, PyTree

from sut.kernels.arrays import select_rows
from sut.kernels.derivatives import with_all_derivatives
from sut.kernels.interface import Kernels
from sut.kernels.native.calls import call
from sut.kernels.native.graph import Node
from sut.kernels.native.lowering import HELD_AS, Lowered, UnsupportedError, has_rows
from sut.kernels.native.program import ANYTHING, ZEROS
from sut.kernels.reference import Reference
from sut.kernels.row_functions import is_real, reals, shapes_of, trace_gradient, trace_rows
from sut.kernels.tiled import Tiled

Mask = Bool[Array, "batch length"]


class _Kernel:
    """A traced program, ready to run on arrays whose first axes are `leading`.

    `passed` names the input that a result is at dead tokens. Other results get zeros there,
    unless the rows are pairs of token and expert, which nothing reads at dead tokens.
    """

    def __init__(
        self, name: str, program: Jaxpr, leading: tuple[int, ...], passed: dict[int, int]
    ) -> None:
        self.name, self.leading, self.lowered = name, leading, Lowered(program)
        self.stored = {i: x for i, x in enumerate(self.lowered.outputs) if has_rows(x)}
        self.aliases: dict[int, int] = {}
        for result, (i, node) in enumerate(self.stored.items(), start=len(self.lowered.sums)):
            dead_rows = ZEROS if len(leading) == 2 else ANYTHING
            if i in passed:
                old = self.lowered.inputs[passed[i]]
                if (old.shape, old.dtype) != (node.shape, node.dtype):
                    raise UnsupportedError
                dead_rows = self.lowered.read(old)
                self.aliases[dead_rows] = result
            self.lowered.store(node, result, dead_rows)
        self.words = self.lowered.builder.encode(per_token=math.prod(leading[2:]))

    def __call__(self, mask: Mask, arrays: Sequence[Array]) -> list[Array]:
        lowered = self.lowered
        known: dict[Node, Array] = dict(zip(lowered.inputs, arrays, strict=True))
        given = [_evaluate(x, known).astype(HELD_AS[str(x.dtype)]) for x in lowered.reads]
        shapes = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in lowered.sums] + [
            jax.ShapeDtypeStruct((*self.leading, *x.shape[1:]), HELD_AS[str(x.dtype)])
            for x in self.stored.values()
        ]
        fresh = set(range(len(shapes))) - set(self.aliases.values())
        can_add = [i for i in fresh if is_real(shapes[i])]
        with jax.named_scope(self.name):
            found = iter(
                shapes and call("rows", [mask, *given], shapes, self.words, self.aliases, can_add)
            )
        known.update({x: next(found).astype(x.dtype) for x in lowered.sums})
        stored = {i: next(found).astype(x.dtype) for i, x in self.stored.items()}
        return [
            stored[i] if i in stored else _evaluate(x, known) for i, x in enumerate(lowered.outputs)
        ]


class _Function(NamedTuple):
    name: str
    leading: tuple[int, ...]
    in_place: bool
    program: Jaxpr
    forward: _Kernel
    one_row: Jaxpr  # For the derivatives that cannot be lowered.


class _Arrays(NamedTuple):
    rows: list[Array]
    weights: list[Array]
    one_row_weights: list[Array]


def map_rows(
    mask: Mask, function: Callable[..., Any], inputs: PyTree, in_place: bool = False, axes: int = 2
) -> Any | None:
    """`function(*inputs)` at live tokens, or None if it needs what the interpreter cannot do.

    The first `axes` axes of each input count its rows: `[batch, length]`, and perhaps `k`. A result
    without an axis of rows must be a sum over them.
    """
    rows = [jnp.asarray(x) for x in jax.tree.leaves(inputs)]
    leading = (*mask.shape, *rows[0].shape[2:axes]) if rows else mask.shape
    if any(x.shape[:axes] != leading for x in rows):
        raise ValueError(f"every input must have a row for each of {leading} tokens")
    if not mask.size:
        return None
    program, weights, results = trace_rows(function, inputs, axes)
    name = getattr(function, "__name__", type(function).__name__).strip("_<>")
    passed = {i: i for i in range(len(program.outvars) if in_place else 0)}
    try:
        forward = _Kernel(name, program, leading, passed)
    except UnsupportedError:
        return None
    one_row = trace_rows(function, inputs, axes, size=1)
    traced = _Function(name, leading, in_place, program, forward, one_row.program)
    fast, plain = partial(_apply, traced), partial(_row_by_row, Reference, traced)
    arrays = _Arrays(rows, weights, one_row.weights)
    return results.unflatten(with_all_derivatives(fast, plain, mask, arrays))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(function: _Function, mask: Mask, arrays: _Arrays) -> list[Array]:
    return function.forward(mask, arrays.rows + arrays.weights)


def _forward(function: _Function, mask: Mask, arrays: _Arrays) -> tuple[list[Array], Any]:
    """Only now is the gradient traced, so inference never waits for it."""
    gradient, needed = trace_gradient(function.program)
    updated = reals(shapes_of(function.program.outvars)) if function.in_place else []
    passed = {i: sum(needed) + i for i in range(len(updated))}
    try:
        backward = _Kernel(f"{function.name}_gradient", gradient, function.leading, passed)
    except UnsupportedError:
        return jax.vjp(partial(_row_by_row, Tiled, function, mask), arrays)
    shapes = jax.tree.map(is_real, arrays)

    def pull_back(mask: Mask, residuals: list[Array], cotangents: list[Array]) -> tuple[_Arrays]:
        found = iter(backward(mask, residuals + reals(cotangents)))
        rows, weights = ([next(found) if real else None for real in part] for part in shapes[:2])
        return (_Arrays(rows, weights, [None] * len(shapes.one_row_weights)),)  # type: ignore[arg-type, list-item]

    residuals = list(itertools.compress(arrays.rows + arrays.weights, needed))
    return _apply(function, mask, arrays), Partial(pull_back, mask, residuals)


_apply.defvjp(_forward, lambda _, pull_back, cotangents: (None, *pull_back(cotangents)))


def _row_by_row(kernels: Kernels, function: _Function, mask: Mask, arrays: _Arrays) -> list[Array]:
    is_sum = [not has_rows(x) for x in function.forward.lowered.outputs]

    def one_row(*row: Array) -> list[Array]:
        given = [x[None] for x in row] + arrays.one_row_weights
        found = jax.core.eval_jaxpr(function.one_row, [], *given)
        return [x if summed else x[0] for x, summed in zip(found, is_sum, strict=True)]

    by_token = jax.vmap(one_row) if len(function.leading) == 2 else jax.vmap(jax.vmap(one_row))
    found = kernels(mask).map(by_token, *arrays.rows)
    if function.in_place:
        return select_rows(mask, found, arrays.rows[: len(found)])
    return [x.sum((0, 1)) if summed else x for x, summed in zip(found, is_sum, strict=True)]


def _evaluate(node: Node, known: dict[Node, Array]) -> Array:
    """By XLA, for what does not depend on any one row."""
    if node not in known and node.source is not None:
        known.update(node.source.run([_evaluate(x, known) for x in node.source.inputs]))
    return known[node] if node in known else jnp.asarray(node.constant)
