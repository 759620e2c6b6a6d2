"""Reading a traced function."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    """With those of the functions that it calls in the place of the calls."""
    for equation in program.eqns:
        if inner := callee(equation):
            yield from equations(inner)
        else:
            yield equation


def callee(equation: JaxprEqn) -> Jaxpr | None:
    inner = equation.params.get(_CALLS.get(equation.primitive.name, ""))
    return None if inner is None or inner.consts else inner.jaxpr


def arrays(program: Jaxpr) -> list[Any]:
    """The shape and dtype of each input and of each result of an equation."""
    results = (x for equation in equations(program) for x in equation.outvars)
    return types([*program.invars, *results])


def types(variables: Sequence[Any]) -> list[Any]:
    return [x.aval for x in variables]


def factors(program: Jaxpr) -> list[Any]:
    """The types of both factors of each product of matrices."""
    products = [e for e in equations(program) if e.primitive.name == "dot_general"]
    pairs = [types(product.invars) for product in products]
    return [x for pair in pairs if all(x.ndim == 2 for x in pair) for x in pair]
