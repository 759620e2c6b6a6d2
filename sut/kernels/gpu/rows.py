"""Any function of rows as one kernel over the live tokens, and its gradient as another.

The backward kernel works the function out again, so only its inputs are saved between the passes.
"""

import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jaxtyping import Array, PyTree

from sut.kernels.gpu import jaxprs
from sut.kernels.gpu.row_kernel import fits, run_on_rows
from sut.kernels.gpu.tuning import Tuning
from sut.kernels.grouping import Groups
from sut.kernels.row_functions import is_real, reals, trace_gradient, trace_rows


class RowFunction(NamedTuple):
    name: str
    forward: Jaxpr  # Of the rows, then the weights that the function closed over.
    backward: Jaxpr  # Of the inputs that it needs, then the cotangents of the real results.
    needed: tuple[bool, ...]
    in_place: bool  # A dead token's results are its first inputs, and not zeros.


def map_rows(
    tuning: Tuning, live: Groups, function: Callable[..., Any], inputs: PyTree, in_place: bool
) -> Any | None:
    """`function(*inputs)` on `[tokens, ...]`, or None if it needs what a kernel cannot do.

    A result without an axis of rows must be a sum over them.
    """
    if any(len(x) != len(live.order) for x in jax.tree.leaves(inputs)):
        raise ValueError(f"every input must have a row for each of {len(live.order)} tokens")
    forward, weights, results = trace_rows(function, inputs)
    if not len(live.order) or not fits(tuning, forward):
        return None
    backward, needed = trace_gradient(forward)
    if not fits(tuning, backward):
        return None
    own_name = getattr(function, "__name__", type(function).__name__)
    name = "rows_" + re.sub("[^A-Za-z0-9_]", "", own_name).strip("_")
    arrays = [*map(jnp.asarray, jax.tree.leaves(inputs)), *weights]
    found = _apply(tuning, RowFunction(name, forward, backward, needed, in_place), live, arrays)
    return jax.tree.unflatten(results, found)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(tuning: Tuning, function: RowFunction, live: Groups, arrays: list[Array]) -> list[Array]:
    passed = {i: i for i in range(len(function.forward.outvars) if function.in_place else 0)}
    return run_on_rows(tuning, function.name, function.forward, live, arrays, passed)


def _forward(
    tuning: Tuning, function: RowFunction, live: Groups, arrays: list[Array]
) -> tuple[list[Array], tuple[Groups, list[Array]]]:
    residuals = list(itertools.compress(arrays, function.needed))
    return _apply(tuning, function, live, arrays), (live, residuals)


def _backward(
    tuning: Tuning, function: RowFunction, saved: tuple[Groups, list[Array]], given: list[Array]
) -> tuple[None, list[Array | None]]:
    (live, residuals), cotangents = saved, reals(given)
    passed = {i: len(residuals) + i for i in range(len(cotangents) if function.in_place else 0)}
    name = f"{function.name}_gradient"
    found = iter(run_on_rows(tuning, name, function.backward, live, residuals + cotangents, passed))
    return None, [
        next(found) if is_real(x) else None for x in jaxprs.types(function.forward.invars)
    ]


_apply.defvjp(_forward, _backward)
