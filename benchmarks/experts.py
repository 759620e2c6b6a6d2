"""One layer of feed-forward experts, forward and backward, against a dense floor and ragged_dot."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from benchmarks.timing import Case, Timer
from benchmarks.workloads import Options
from sut.config import FeedForwardConfig
from sut.kernels import Kernels, select_kernels
from sut.kernels.grouped import Grouped, ragged_dot
from sut.model import FeedForward, Routing

WIDTH = 512
LAYER = FeedForwardConfig(experts=24, top_k=4, hidden=512)


def cases(tokens: int, dtype: str) -> dict[str, Case]:
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), shape, dtype)

    layer = FeedForward(WIDTH, LAYER, dtype=dtype, rngs=nnx.Rngs(0))
    x, cotangent, everyone = (
        normal(1, tokens, WIDTH),
        normal(1, tokens, WIDTH),
        jnp.ones((1, tokens), bool),
    )
    ours = select_kernels()
    routing = jax.jit(lambda layer, x: layer.router(x, ours(everyone)))(layer, x)

    def experts(kernels: Kernels, mask: Array) -> Case:
        def mix(weights: tuple[FeedForward, Array, Array], chosen: Array, mask: Array) -> Array:
            layer, x, gates = weights
            return layer.mix(x, Routing(chosen, gates, None), kernels(mask))

        return _with_backward(
            mix, cotangent, (layer, x, routing.gates.astype(dtype)), routing.chosen, mask
        )

    # As many rows as there are pairs of token and expert, and nothing but the two products.
    rows = tokens * LAYER.top_k
    dense = (normal(rows, WIDTH), normal(WIDTH, LAYER.hidden), normal(LAYER.hidden, WIDTH))
    cotangents = normal(rows, WIDTH)

    def two_products(m: tuple[Array, Array, Array], mask: Array) -> Array:
        live = ours(mask)
        return live.linear(live.linear(m[0][None], m[1]).astype(dtype), m[2]).astype(dtype)

    return {
        "floor": _with_backward(lambda m: (m[0] @ m[1]) @ m[2], cotangents, dense),
        "floor_on_our_kernels": _with_backward(
            two_products, cotangents[None], dense, jnp.ones((1, rows), bool)
        ),
        "sparse": experts(ours, everyone),
        "sparse_half_halted": experts(ours, jnp.arange(tokens)[None] % 2 == 0),
        "sparse_with_router": _with_backward(
            lambda w, mask: w[0](w[1], ours(mask))[0], cotangent, (layer, x), everyone
        ),
        "ragged_dot": experts(partial(Grouped, matmul=ragged_dot), everyone),
    }


def run(options: Options, timer: Timer) -> dict[str, Any]:
    tokens = options.tokens or 2048
    timer.compare(cases(tokens, options.dtype), seconds=90)
    floor = min("floor", "floor_on_our_kernels", key=lambda name: timer.times[name]["median_ms"])
    return {
        "ratios": {
            "time_over_floor": timer.ratio("sparse", floor),
            "time_with_router_over_floor": timer.ratio("sparse_with_router", floor),
            "speedup_over_ragged_dot": timer.ratio("ragged_dot", "sparse"),
            "time_with_half_halted": timer.ratio("sparse_half_halted", "sparse"),
        },
        "shapes": {"tokens": tokens, "width": WIDTH, **LAYER.model_dump(exclude={"sample_last"})},
    }


def _with_backward(
    function: Callable[..., Array], cotangent: Array, inputs: PyTree, *fixed: Array
) -> Case:
    """Everything is an argument, so that the compiler can work nothing out beforehand."""

    def both_passes(cotangent: Array, inputs: PyTree, *fixed: Array) -> tuple[Array, PyTree]:
        output, pull_back = jax.vjp(lambda inputs: function(inputs, *fixed), inputs)
        return output, pull_back(cotangent)

    return Case(both_passes, (cotangent, inputs, *fixed))
