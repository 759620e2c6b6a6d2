"""A traced function as one flat list of operations, which is easier to rearrange than a jaxpr."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxtyping import Array

_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclass(eq=False)
class Node:
    """An array."""

    shape: tuple[int, ...]
    dtype: Any
    source: "Operation | None" = None  # None for inputs and constants.
    constant: Any = None


@dataclass(eq=False)
class Operation:
    equation: JaxprEqn
    inputs: list[Node]
    outputs: list[Node]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def run(self, arrays: Sequence[Array]) -> dict[Node, Array]:
        found = self.equation.primitive.bind(*arrays, **self.params)
        return dict(zip(self.outputs, jax.tree.leaves(found), strict=True))


class Graph(NamedTuple):
    inputs: list[Node]
    operations: list[Operation]
    outputs: list[Node]


def flatten(program: Jaxpr, constants: Sequence[Any] = ()) -> Graph:
    """With the functions that it calls inlined, so it is not for differentiating again."""
    inputs = [_node(x) for x in program.invars]
    operations: list[Operation] = []
    return Graph(inputs, operations, _inline(program, constants, inputs, operations))


def _inline(
    program: Jaxpr, constants: Sequence[Any], inputs: Sequence[Node], operations: list[Operation]
) -> list[Node]:
    nodes: dict[Any, Node] = dict(zip(program.invars, inputs, strict=True))
    for variable, constant in zip(program.constvars, constants, strict=True):
        nodes[variable] = _node(variable, constant=constant)

    def read(x: Any) -> Node:
        dtype = x.aval.dtype
        return _node(x, constant=np.asarray(x.val, dtype)) if isinstance(x, Literal) else nodes[x]

    for equation in program.eqns:
        given = [read(x) for x in equation.invars]
        if inner := equation.params.get(_CALLS.get(equation.primitive.name, "")):
            found = _inline(inner.jaxpr, inner.consts, given, operations)
        elif equation.primitive.name == "stop_gradient":
            found = given
        else:
            operations.append(operation := Operation(equation, given, []))
            found = operation.outputs = [_node(x, source=operation) for x in equation.outvars]
        nodes.update(zip(equation.outvars, found, strict=True))
    return [read(x) for x in program.outvars]


def _node(variable: Any, **origin: Any) -> Node:
    return Node(variable.aval.shape, variable.aval.dtype, **origin)
