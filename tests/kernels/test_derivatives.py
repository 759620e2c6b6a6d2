"""Per-example gradients, forward mode and second derivatives, each against the reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sut.kernels.arrays import keep_rows
from sut.kernels.attended import Attended, AttentionOptions
from sut.kernels.derivatives import with_all_derivatives
from sut.kernels.native import Native
from sut.kernels.reference import Reference
from sut.kernels.tiled import Tiled, TileSizes
from tests.kernels.test_native import built  # noqa: F401
from tests.kernels.test_native_kernels import assert_close, loop_inputs, looped, normal, seeds, some

pytestmark = pytest.mark.usefixtures("built")


def along(function):
    return lambda x: jax.jvp(function, (x,), (jax.tree.map(jnp.cos, x),))[1]


def squared(function):
    return lambda x: sum((y**2).sum() for y in jax.tree.leaves(function(x)))


@jax.custom_vjp
def opaque_sine(x):
    """Like a kernel, it hides both passes from JAX."""
    return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")


opaque_sine.defvjp(
    lambda x: (opaque_sine(x), x),
    lambda x, dy: (dy * jax.pure_callback(np.cos, x, x, vmap_method="expand_dims"),),
)


@pytest.mark.parametrize(
    "derivative",
    [
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.jacrev(jax.grad(f)),
        lambda f: jax.grad(along(f)),
        lambda f: along(along(f)),
        lambda f: along(jax.grad(squared(jax.grad(f)))),
        lambda f: jax.grad(squared(jax.vmap(f))),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
    ],
)
def test_derivatives_of_a_kernel_compose_in_any_order(derivative):
    def total(sine, x):
        return (x * sine(x * x) ** 2).sum()

    ours, expected = (
        jax.jit(derivative(jax.jit(partial(total, sine))))(normal(3))
        for sine in (partial(with_all_derivatives, opaque_sine, jnp.sin), jnp.sin)
    )
    assert_close(ours, expected)


def test_a_gradient_never_traces_the_plain_function():
    def total(x):
        return with_all_derivatives(opaque_sine, pytest.fail, x).sum()

    for gradient in (jax.grad(total), jax.grad(lambda x: jax.vmap(total)(x).sum())):
        assert_close(jax.jit(gradient)(normal(3)), np.cos(normal(3)))


@pytest.mark.slow
def test_per_example_gradients_of_a_loop_that_ends_at_different_steps():
    _, *weights = loop_inputs(1, 4)
    # The first feature decides when a token halts.
    inputs = normal(2, 1, 5, 4) + np.float32([[9, 0, 0, 0], [-9, 0, 0, 0]])[:, None, None]

    def total(kernels, weights, x):
        found = looped(kernels, x, *weights)
        return jnp.sin(found.output).sum(), found.depth.max()

    ours, expected = (
        jax.jit(jax.vmap(jax.grad(partial(total, kernels), has_aux=True), (None, 0)))(
            weights, inputs
        )
        for kernels in (Native, Reference)
    )
    assert expected[1][0] < expected[1][1]
    assert_close(ours, expected)


@pytest.mark.slow
def test_forward_mode_and_a_hessian_product_of_the_loop():
    def total(kernels, arrays):
        return jnp.sin(looped(kernels, *arrays).output).sum()

    ours, expected = (
        jax.jit(along(jax.value_and_grad(partial(total, kernels))))(loop_inputs(1, 4))
        for kernels in (Native, Reference)
    )
    assert_close(ours, expected, 1e-4)
    forward = jax.jit(along(partial(total, Native)))(loop_inputs(1, 4))
    assert_close(forward, expected[0], 1e-4)


def test_a_second_derivative_through_tiles():
    def total(kernels, arrays):
        x, scale = arrays
        return kernels(some(2, 40)).update(lambda x: jnp.sort(x * scale) ** 3, x).sum()

    ours, expected = (
        jax.jit(jax.grad(along(partial(total, kernels))))((normal(2, 40, 3), normal(1, 3)))
        for kernels in (Native, Reference)
    )
    assert_close(ours, expected)


@pytest.mark.parametrize("kind", ["relative", "geometric", "cache", "blocks"])
def test_plain_attention_is_what_the_kernels_compute(kind):
    length = 1 if kind == "cache" else 9
    live, q, (keys, values) = some(3, length), normal(3, length, 2, 2, 4), normal(2, 3, 9, 2, 4)
    attended = Attended(keys, values, some(3, 9, 1)[..., 0], normal(2, 4, 5))
    options = {"start": 0, "causal": False, "window": None, "dropout": 0.2, "seeds": seeds(3, 9)}
    kernels = Native
    if kind == "geometric":
        attended = attended._replace(relative=None, directions=normal(3, 9, 2, 2))
    elif kind == "cache":
        options |= {"start": 7, "causal": True, "dropout": 0, "seeds": None}
        cache = {"keys": keys[0], "values": values[0]}
        attended = attended._replace(**cache, entries=(seeds(3, 9) % 9).astype(np.int32))
    elif kind == "blocks":
        kernels = partial(Tiled, sizes=TileSizes(attention_block=4, short=1))
        grouped = {"keys": keys[:, :, :1], "values": values[:, :, :1]}
        attended = attended._replace(**grouped, documents=np.tile(np.arange(9) // 4, (3, 1)))
    options = AttentionOptions(**options)
    assert kernels(live).fuses_attention(q, attended, options)
    fast = jax.jit(lambda *arrays: keep_rows(live, kernels(live).attend(*arrays, options)))
    plain = jax.jit(partial(Reference(live).attend, options=options))
    assert_close(plain(q, attended), fast(q, attended))
