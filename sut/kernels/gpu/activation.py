"""An expert's activation, traced so that it can finish each block of a product inside a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
from jax.extend.core import Jaxpr
from jaxtyping import Array

from sut.kernels.gpu import jaxprs
from sut.kernels.gpu.translation import ELEMENTWISE, Translator, can_translate, jit_lines
from sut.kernels.interface import Experts, Pairs
from sut.kernels.row_functions import ROWS


class Activation(NamedTuple):
    """Its methods give Triton functions of a block of so many rows and columns."""

    program: Jaxpr
    gradient: Jaxpr
    width: int
    has_seeds: bool

    def forward(self, rows: int, columns: int) -> triton.JITFunction:
        """`(x, seeds, first column) -> activation`"""
        return self._translated(self.program, rows, columns)

    def backward(self, rows: int, columns: int) -> triton.JITFunction:
        """`(x, seeds, cotangent, first column) -> (activation, cotangent of x)`"""
        return self._translated(self.gradient, rows, columns, "dy")

    def _translated(self, program: Jaxpr, rows: int, columns: int, *more: str) -> Any:
        translator = Translator({ROWS: rows, self.width: columns}, {self.width: "first"})
        results = translator.run(program, "x", *["seeds"] * self.has_seeds, *more)
        lines = (*translator.lines, f"return {', '.join(results)}")
        return jit_lines("activation", ("x", "seeds", *more, "first"), lines)


def trace_activation(experts: Experts, pairs: Pairs) -> Activation | None:
    """None unless it lies between two layers, and works on each column by itself."""
    if len(experts.layers) != 2 or experts.activation is None:
        return None
    function: Callable[[Array, Any], Array] = experts.activation
    width = experts.layers[0].kernel.shape[2]
    if width != experts.layers[1].kernel.shape[1]:
        return None
    x = jax.ShapeDtypeStruct((ROWS, width), jnp.float32)
    seeds = None if pairs.keys is None else jax.ShapeDtypeStruct((ROWS,), pairs.keys.dtype)

    def both_passes(x: Array, seeds: Array | None, dy: Array) -> tuple[Array, Array]:
        y, pull_back = jax.vjp(lambda x: function(x, seeds), x)
        return y, pull_back(dy)[0]

    forward = jax.make_jaxpr(function)(x, seeds)
    if forward.consts or not _is_elementwise(forward.jaxpr, width):
        return None
    backward = jax.make_jaxpr(both_passes)(x, seeds, x).jaxpr
    if not _is_elementwise(backward, width):
        return None
    return Activation(forward.jaxpr, backward, width, seeds is not None)


def _is_elementwise(program: Jaxpr, width: int) -> bool:
    names = {equation.primitive.name for equation in jaxprs.equations(program)}
    sizes = {size for x in jaxprs.arrays(program) for size in x.shape}
    is_plain = names <= {*ELEMENTWISE, "broadcast_in_dim", "iota"} and sizes <= {1, ROWS, width}
    return width > 1 and is_plain and can_translate(program)
