"""Forward-mode and higher derivatives for a kernel that has only a gradient of its own.

`jax.custom_vjp` rules out `jax.jvp`, and JAX cannot differentiate a kernel's gradient again. So a
kernel comes with the same function in plain JAX, which is traced only when one of those is taken.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from sut.kernels.row_functions import is_real, reals

Function = Callable[..., Any]


def with_all_derivatives(fast: Function, plain: Function, *arguments: PyTree) -> Any:
    """`fast(*arguments)`, with its own gradient, and with every other derivative of `plain`.

    Neither function may close over a traced array.
    """
    leaves, tree = jax.tree.flatten(arguments)
    # The gradient of an array that is given twice stays one array, with no zeros to add to it.
    distinct = {id(x): x for x in leaves}
    places = [list(distinct).index(id(x)) for x in leaves]

    def flat(function: Function) -> Function:
        return lambda arrays: function(*jax.tree.unflatten(tree, [arrays[i] for i in places]))

    return _call(flat(fast), flat(plain), list(distinct.values()))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _call(fast: Function, plain: Function, arrays: list[Array]) -> Any:
    return fast(arrays)


@partial(_call.defjvp, symbolic_zeros=True)
def _linearise(fast: Function, plain: Function, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (arrays,), (given,) = primals, tangents
    moving = _moving(arrays, given)
    fixed = jax.lax.stop_gradient(arrays)
    _, pull_back, found = jax.vjp(*_restricted(fast, fixed, moving), has_aux=True)
    # Or a loop would keep both an argument and its fixed copy for the backward pass.
    originals = dict(zip(map(id, fixed), arrays, strict=True))
    pull_back = jax.tree.map(lambda x: originals.get(id(x), x), pull_back)

    def push(known: Any, tangents: list[Array]) -> list[Array]:
        function, point = _restricted(plain, known[0], moving)
        return jax.jvp(function, (point,), (tangents,), has_aux=True)[1]

    def plain_pull(arrays: list[Array], cotangents: list[Array]) -> list[Array]:
        return jax.vjp(*_restricted(plain, arrays, moving), has_aux=True)[1](cotangents)[0]

    def pull(known: Any, cotangents: list[Array]) -> list[Array]:
        arrays, pull_back = known
        (gradients,) = jax.lax.stop_gradient(pull_back)(jax.lax.stop_gradient(cotangents))
        return _varying_as(plain_pull, gradients, (arrays, cotangents))

    results = [jax.typeof(x).to_tangent_aval() for x in reals(jax.tree.leaves(found))]
    moved = _Linear(push, pull, results).apply((arrays, pull_back), [given[i] for i in moving])
    return _varying_as(plain, found, (arrays,)), _tangents_of(found, moved)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _varying_as(plain: Function, value: PyTree, arguments: tuple[PyTree, ...]) -> Any:
    """`value`, which is `plain(*arguments)` worked out in another way."""
    return value


@partial(_varying_as.defjvp, symbolic_zeros=True)
def _vary(plain: Function, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (value, arguments), (arrays, tree) = primals, jax.tree.flatten(primals[1])
    moved = _jvp(
        lambda x: plain(*jax.tree.unflatten(tree, x)), arrays, jax.tree.leaves(tangents[1])
    )
    return _varying_as(plain, value, arguments), _tangents_of(value, moved)


def _moving(arrays: Sequence[Array], tangents: Sequence[Any]) -> list[int]:
    still = (SymbolicZero, ad.Zero)
    return [i for i, x in enumerate(arrays) if is_real(x) and not isinstance(tangents[i], still)]


def _restricted(
    function: Function, arrays: Sequence[Array], moving: list[int]
) -> tuple[Function, list[Array]]:
    """A function from the `moving` arrays to the real results and the whole, and those arrays."""

    def restricted(given: list[Array]) -> tuple[list[Array], Any]:
        new = dict(zip(moving, given, strict=True))
        found = function([new.get(i, x) for i, x in enumerate(arrays)])
        return reals(jax.tree.leaves(found)), found

    return restricted, [arrays[i] for i in moving]


def _jvp(function: Function, arrays: Sequence[Array], tangents: Sequence[Any]) -> list[Array]:
    moving = _moving(arrays, tangents)
    restricted, point = _restricted(function, arrays, moving)
    return jax.jvp(restricted, (point,), ([tangents[i] for i in moving],), has_aux=True)[1]


def _tangents_of(results: PyTree, of_reals: Sequence[Array]) -> Any:
    rest = iter(of_reals)
    return jax.tree.map(
        lambda x: next(rest) if is_real(x) else zero_from_primal(x, symbolic_zeros=True), results
    )


class _Linear(NamedTuple):
    """A linear map that `push` evaluates and `pull` transposes. Each takes known arrays first.

    `jax.custom_derivatives.linear_call` traces both at once, and holds the known arrays constant.
    """

    push: Function
    pull: Function
    results: Sequence[Any]  # Their abstract values.

    def apply(self, known: PyTree, tangents: Sequence[Array]) -> list[Array]:
        leaves, tree = jax.tree.flatten(known)

        def push(arrays: Sequence[Array]) -> list[Array]:
            return self.push(jax.tree.unflatten(tree, arrays[:count]), list(arrays[count:]))

        def pull(known: Sequence[Array], cotangents: list[Array]) -> list[Array]:
            return self.pull(jax.tree.unflatten(tree, known), cotangents)

        count = len(leaves)
        return _linear_p.bind(
            *leaves, *tangents, push=push, pull=pull, known=count, results=tuple(self.results)
        )


def _evaluate(*arrays: Array, push: Function, **_: Any) -> list[Array]:
    return push(arrays)


def _differentiate(arrays: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return _linear_p.bind(*arrays, **params), _jvp(params["push"], arrays, tangents)


def _transpose(cotangents: Any, *arrays: Any, pull: Function, known: int, **_: Any) -> list[Any]:
    found = pull(arrays[:known], [ad.instantiate_zeros(x) for x in cotangents])
    pairs = zip(arrays[known:], found, strict=True)
    return [None] * known + [y if ad.is_undefined_primal(x) else None for x, y in pairs]


def _batch(
    arrays: Any, axes: Any, *, push: Function, pull: Function, known: int, results: Any
) -> tuple[Any, Any]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    tangents = [
        jax.lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs[known:]
    ]
    in_axes = (list(axes[:known]), 0)
    batched = _Linear(
        jax.vmap(lambda known, tangents: push([*known, *tangents]), in_axes),
        jax.vmap(pull, in_axes),
        [x.update(shape=(size, *x.shape)) for x in results],
    )
    return batched.apply(list(arrays[:known]), tangents), [0] * len(results)


_linear_p = Primitive("kernel_tangent")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_linear_p] = _differentiate
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
