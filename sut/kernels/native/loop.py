"""A differentiable loop that ends as soon as it may, and whose kernels work in place.

`jax.lax.scan` takes every step, copies each array that the backward pass needs into a stack and out
again, and adds up the weights' gradients apart from the kernels. On a CPU that takes longer than
the kernels do. So this loop traces a step together with its gradient, and cuts that in two itself.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr
from jax.tree_util import Partial
from jaxtyping import Array, Bool, PyTree

from sut.kernels.derivatives import with_all_derivatives
from sut.kernels.loops import Loop, Number
from sut.kernels.native.calls import call
from sut.kernels.native.graph import Graph, Node, flatten
from sut.kernels.native.schedule import Schedule, base_of, entry, needed_for, with_entry
from sut.kernels.row_functions import is_real, reals, shapes_of, with_reals


class _Traced(NamedTuple):
    """Each program takes what it closed over, the carry and the step's number."""

    goes_on: Jaxpr
    step: Jaxpr
    steps: int
    remat: bool


class _Arrays(NamedTuple):
    conditions: list[Array]  # What `goes_on` closed over,
    weights: list[Array]  # and what `step` did.
    carry: list[Array]


def repeat_in_place(loop: Loop, carry: PyTree) -> tuple[Any, Any] | None:
    """As `Live.repeat`, or None for a step with side effects, such as printing."""
    number = jax.ShapeDtypeStruct((), jnp.int32)
    condition = jax.make_jaxpr(lambda *now: loop.live_mask(*now).any())(carry, number)

    def step(carry: PyTree, number: Number) -> tuple[PyTree, PyTree]:
        return loop.step(carry, number, loop.live_mask(carry, number))

    body, results = jax.make_jaxpr(step, return_shape=True)(carry, number)
    before, after = ([(x.shape, x.dtype) for x in jax.tree.leaves(y)] for y in (carry, results[0]))
    if body.effects or before != after or not loop.steps:
        return None
    arrays = _Arrays(condition.consts, body.consts, jax.tree.leaves(carry))
    traced = _Traced(condition.jaxpr, body.jaxpr, loop.steps, loop.remat)
    fast, plain = partial(_repeat, traced), partial(_scan, traced)
    found = with_all_derivatives(fast, plain, jax.tree.map(jnp.asarray, arrays))
    return jax.tree.unflatten(jax.tree.structure(results), found)


def _scan(loop: _Traced, arrays: _Arrays) -> list[Array]:
    """`_repeat` in a form that JAX can differentiate in any way."""
    count = len(arrays.carry)
    no_records = [jnp.zeros(x.shape, x.dtype) for x in shapes_of(loop.step.outvars)[count:]]

    def take_step(state: tuple[Any, ...], number: Number) -> tuple[Any, Any]:
        was_wanted, carry = state
        wanted = was_wanted & _goes_on(loop, arrays.conditions, carry, number)
        found = jax.lax.cond(
            wanted, lambda: _step(loop, arrays.weights, carry, number), lambda: carry + no_records
        )
        return (wanted, found[:count]), found[count:]

    step = jax.checkpoint(take_step, prevent_cse=False) if loop.remat else take_step
    (_, carry), records = jax.lax.scan(step, (True, arrays.carry), jnp.arange(loop.steps))
    return carry + records


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _repeat(loop: _Traced, arrays: _Arrays) -> list[Array]:
    """The last carry, and then the records."""
    graph = _graph_of(partial(_step, loop), arrays.weights, arrays.carry, jnp.int32(0))
    return _run_forward(loop, arrays, graph, len(graph.outputs), [])[0]


def _step(loop: _Traced, weights: list[Array], carry: list[Array], number: Number) -> list[Array]:
    return jax.core.eval_jaxpr(loop.step, weights, *carry, number)


def _goes_on(
    loop: _Traced, conditions: list[Array], carry: list[Array], number: Number
) -> Bool[Array, ""]:
    return jax.core.eval_jaxpr(loop.goes_on, conditions, *carry, number)[0]


def _run_forward(
    loop: _Traced, arrays: _Arrays, graph: Graph, results: int, residuals: Sequence[Node]
) -> tuple[list[Array], Number, list[Array]]:
    """The loop's results, the steps that it took, and a stack for each of `residuals`."""
    outputs, count = graph.outputs[:results], len(arrays.carry)
    schedule = Schedule(needed_for(graph.operations, [*outputs, *residuals]), outputs, residuals)

    def goes_on(state: tuple[Any, ...]) -> Bool[Array, ""]:
        number, carry, *_ = state
        return (number < loop.steps) & _goes_on(loop, arrays.conditions, carry, number)

    def take_step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        number, carry, records, stacks = state
        values = dict(zip(graph.inputs, [*arrays.weights, *carry, number], strict=False))
        found, stacks = schedule.run(values, number, {}, dict(zip(residuals, stacks, strict=True)))
        records = [with_entry(x, number, y) for x, y in zip(records, found[count:], strict=True)]
        return number + 1, found[:count], records, stacks

    records = [jnp.zeros((loop.steps, *x.shape), x.dtype) for x in outputs[count:]]
    stacks = _empty_stacks(residuals, loop.steps, arrays.carry[0])
    start = (jnp.int32(0), arrays.carry, records, stacks)
    taken, carry, records, stacks = jax.lax.while_loop(goes_on, take_step, start)
    return [*carry, *records], taken, stacks


def _forward(loop: _Traced, marked: _Arrays) -> tuple[list[Array], Partial]:
    wanted = [x.perturbed for x in marked.weights]  # type: ignore[attr-defined]
    _, weights, carry = arrays = jax.tree.map(lambda x: x.value, marked)
    results = shapes_of(loop.step.outvars)
    shapes = (weights, carry, jnp.int32(0), reals(results), _only(weights, wanted))
    graph = _graph_of(partial(_both_passes, loop, wanted), *shapes)
    first, last = len(weights), len(weights) + len(carry)
    residuals = _residuals(graph, graph.inputs[first:last], len(results), loop.remat)
    gradients = graph.outputs[len(results) :]
    schedule = Schedule(needed_for(graph.operations, gradients, residuals), gradients)
    inputs, is_carried = graph.inputs[:first] + graph.inputs[last:], list(map(is_real, carry))
    count, nothing = sum(is_carried), jax.tree.map(lambda _: None, arrays)

    def pull_back(weights: list[Array], taken: Number, stacks: list[Array], given: Any) -> _Arrays:
        filled = dict(zip(residuals, stacks, strict=True))
        cotangents = [
            jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in reals(given)
        ]

        def take_back(state: tuple[Any, ...]) -> tuple[Any, ...]:
            # Under `vmap`, an example that is back at its start idles until the deepest one is.
            number, d_carry, totals = jnp.maximum(state[0] - 1, 0), *state[1:]
            d_records = [entry(x, number) for x in cotangents[count:]]
            values = [*weights, number, *d_carry, *d_records, *totals]
            found, _ = schedule.run(dict(zip(inputs, values, strict=True)), number, filled, {})
            return number, found[:count], found[count:]

        start = (taken, cotangents[:count], [jnp.zeros_like(x) for x in _only(weights, wanted)])
        _, d_carry, totals = jax.lax.while_loop(lambda state: state[0] > 0, take_back, start)
        return nothing._replace(
            weights=_replaced(nothing.weights, wanted, totals),
            carry=_replaced(nothing.carry, is_carried, d_carry),
        )

    found, taken, stacks = _run_forward(loop, arrays, graph, len(results), residuals)
    return found, Partial(pull_back, weights, taken, stacks)


_repeat.defvjp(_forward, lambda _, pull_back, given: (pull_back(given),), symbolic_zeros=True)


def _both_passes(
    loop: _Traced,
    wanted: list[bool],
    weights: list[Array],
    carry: list[Array],
    number: Number,
    cotangents: list[Array],
    totals: list[Array],
) -> tuple[list[Array], list[Array], list[Array]]:
    """A step's results, its carry's gradient, and `totals` plus the wanted weights' gradients."""

    def of_reals(given: list[Array], carried: list[Array]) -> tuple[list[Array], list[Array]]:
        found = _step(loop, _replaced(weights, wanted, given), with_reals(carry, carried), number)
        return reals(found), found

    _, pull_back, found = jax.vjp(of_reals, _only(weights, wanted), reals(carry), has_aux=True)
    d_weights, d_carry = pull_back(cotangents)
    return found, d_carry, [x + y for x, y in zip(totals, d_weights, strict=True)]


def _residuals(graph: Graph, carry: list[Node], results: int, remat: bool) -> list[Node]:
    """What the backward pass takes from the forward one. It works out the rest again."""
    varying = set(carry)
    for operation in [] if remat else needed_for(graph.operations, graph.outputs[:results]):
        if varying.intersection(map(base_of, operation.inputs)):
            varying.update(operation.outputs)
    gradients = graph.outputs[results:]
    backward = needed_for(graph.operations, gradients, varying)
    read = map(base_of, itertools.chain(gradients, *(x.inputs for x in backward)))
    return [x for x in dict.fromkeys(read) if x in varying]


def _graph_of(function: Callable[..., Any], *arguments: PyTree) -> Graph:
    traced = jax.make_jaxpr(function)(*arguments)
    return flatten(traced.jaxpr, traced.consts)


def _empty_stacks(nodes: Sequence[Node], steps: int, own: Array) -> list[Array]:
    """XLA would fill them with zeros. `own` keeps it from sharing them with another loop."""
    shapes = [jax.ShapeDtypeStruct((steps, *x.shape), x.dtype) for x in nodes]
    empty = iter(call("allocate", [own], reals(shapes)) if reals(shapes) else ())
    return [next(empty) if is_real(x) else jnp.zeros(x.shape, x.dtype) for x in shapes]


def _only(arrays: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
    return list(itertools.compress(arrays, wanted))


def _replaced(arrays: Sequence[Any], wanted: Sequence[bool], new: Sequence[Array]) -> list[Any]:
    rest = iter(new)
    return [next(rest) if is_wanted else x for x, is_wanted in zip(arrays, wanted, strict=True)]
