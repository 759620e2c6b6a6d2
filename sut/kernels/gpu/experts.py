"""An expert of one or two layers, with its gather, biases, activation and gate inside the products.

The backward pass keeps the input and the first product. It works the activation out again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from sut.kernels.gpu import products
from sut.kernels.gpu.activation import Activation
from sut.kernels.gpu.launch import launch, precision
from sut.kernels.gpu.products import Product
from sut.kernels.gpu.sorting import max_tiles
from sut.kernels.gpu.tuning import Blocks, Tuning, ceil_div, fit, power_of_two
from sut.kernels.grouping import Groups
from sut.kernels.hashing import Seeds
from sut.kernels.interface import ExpertWeights

MIN_SHARED_ROWS = 256  # A share of fewer rows would cost more to add up than it saves.

Rows = Float[Array, "#pairs width"]
Gates = Float[Array, " pairs"] | None


class Sorted(NamedTuple):
    tokens: Groups  # The live ones, then the dead.
    pairs: Groups  # By expert.


class Settings(NamedTuple):
    tuning: Tuning
    activation: Activation | None  # Between two layers.
    dtype: Any  # Of the result.
    clears: bool  # Whether dead pairs get zeros, or are left unwritten.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_experts(
    settings: Settings,
    by: Sorted,
    layers: Sequence[ExpertWeights],
    x: Rows,
    gates: Gates,
    seeds: Seeds | None,
) -> Rows:
    """A row for each pair or, with gates, for each token."""
    return _forward(settings, by, layers, x, gates, seeds)[0]


def _forward(
    settings: Settings,
    by: Sorted,
    layers: Sequence[ExpertWeights],
    x: Rows,
    gates: Gates,
    seeds: Seeds | None,
) -> tuple[Rows, PyTree]:
    (tuning, activation, dtype, clears), hidden, activated = settings, x, x
    if activation:
        hidden, activated = _apply(tuning, by.pairs, layers[0], x, activation, seeds)
    y, _ = _apply(tuning, by.pairs, layers[-1], activated, gates=gates, dtype=dtype, clears=clears)
    summed = gates is not None and len(by.pairs.order) > len(by.tokens.order)
    return _add_pairs(tuning, by, y) if summed else y, (by, layers, x, hidden, gates, seeds)


def _backward(
    settings: Settings, saved: PyTree, dy: Rows
) -> tuple[None, Sequence[ExpertWeights], Rows, Gates, None]:
    tuning, activation = settings.tuning, settings.activation
    by, (*first, last), x, hidden, gates, seeds = saved
    dy, shared, d_gates = dy.astype(x.dtype), len(x) < len(by.pairs.order), None

    def input_gradient(layer: ExpertWeights, dy: Rows) -> Rows:
        weights = ExpertWeights(layer.kernel)
        return _apply(tuning, by.pairs, weights, dy, transposed=True, clears=not shared)[0]

    if activation or gates is not None:
        clears = not (shared or activation)  # Otherwise only kernels read `dx`.
        dx, hidden, d_gates = _through(
            tuning, by.pairs, last, hidden, activation, seeds, gates, dy, clears
        )
    else:
        dx = input_gradient(last, dy)
    d_layers = [_weight_gradients(tuning, by.pairs, last, hidden, dy, gates)]
    for layer in first:
        d_layers.insert(0, _weight_gradients(tuning, by.pairs, layer, x, dx))
        dx = input_gradient(layer, dx)
    return None, d_layers, _add_pairs(tuning, by, dx) if shared else dx, d_gates, None


run_experts.defvjp(_forward, _backward)


def _apply(
    tuning: Tuning,
    groups: Groups,
    layer: ExpertWeights,
    x: Rows,
    activation: Activation | None = None,
    seeds: Seeds | None = None,
    *,
    gates: Gates = None,
    dtype: Any = None,
    transposed: bool = False,
    clears: bool = False,
) -> list[Rows]:
    """The layer's result, and its activation if there is one."""
    name = "input_gradient" if transposed else "activate" if activation else "grouped_matmul"
    kernel = layer.kernel.astype(x.dtype)
    if not transposed:
        layer.check(x.shape[1])
        if x.dtype == jnp.float32:  # In float32, tensor cores want the summed axis last.
            kernel, transposed = kernel.mT, True
    blocks = tuning.activation if activation else tuning.product
    product, options = _plan(tuning, blocks, groups, x, kernel, transposed)
    y = jax.ShapeDtypeStruct((len(groups.order), product.outputs), dtype or x.dtype)
    inputs = {"x": x, "kernel": kernel, "bias": layer.bias, "gates": gates, "seeds": seeds}
    return launch(
        name,
        products.apply_layer,
        tuning,
        inputs=groups._asdict() | inputs,
        results={"y": y, "activated": y if activation else None},
        ACTIVATION=activation and activation.forward(product.rows, product.quarter),
        CLEARS=clears,
        **options,
    )


def _through(
    tuning: Tuning,
    groups: Groups,
    layer: ExpertWeights,
    hidden: Rows,
    activation: Activation | None,
    seeds: Seeds | None,
    gates: Gates,
    dy: Rows,
    clears: bool,
) -> tuple[Rows, Rows, Gates]:
    """The cotangent of `hidden`, the layer's input times its gate, and the gates' cotangent."""
    kernel, pairs = layer.kernel.astype(dy.dtype), len(groups.order)
    product, options = _plan(tuning, tuning.activation_gradient, groups, dy, kernel, True)
    rows = jax.ShapeDtypeStruct((pairs, product.outputs), hidden.dtype)
    terms = jax.ShapeDtypeStruct((pairs, product.parts), jnp.float32)
    inputs = {"dy": dy, "kernel": kernel, "bias": layer.bias, "gates": gates, "seeds": seeds}
    dx, gated, terms = launch(
        "activate_gradient" if activation else "gate_gradient",
        products.through_layer,
        tuning,
        inputs=groups._asdict() | inputs | {"hidden": hidden},
        results={"dx": rows, "gated": rows, "d_gates": None if gates is None else terms},
        ACTIVATION=activation and activation.backward(product.rows, product.quarter),
        SHARING=pairs // len(hidden),
        CLEARS=clears,
        **options,
    )
    return dx, gated, None if gates is None else terms.sum(1).astype(gates.dtype)


def _plan(
    tuning: Tuning, blocks: Blocks, groups: Groups, x: Rows, kernel: Array, transposed: bool
) -> tuple[Product, dict[str, Any]]:
    """Blocks no larger than the product, or than the rows of an average expert."""
    experts, pairs, outputs = len(kernel), len(groups.order), kernel.shape[1 if transposed else 2]
    rows, columns = fit(blocks.rows, 2 * pairs // experts), fit(blocks.columns, outputs)
    depth = fit(blocks.depth * 2 // x.dtype.itemsize, x.shape[1])
    product = Product(
        experts, x.shape[1], outputs, rows, columns, depth, precision(), pairs // len(x), transposed
    )
    return product, {
        "grid": (max_tiles(groups, rows) * product.parts,),
        "warps": min(blocks.warps, max(4, rows * columns // 2048)),
        "stages": blocks.stages_within(tuning.shared_bytes),
        "registers": blocks.registers,
        "P": product,
    }


def _weight_gradients(
    tuning: Tuning, groups: Groups, layer: ExpertWeights, x: Rows, dy: Rows, gates: Gates = None
) -> ExpertWeights:
    """`xᵀ dy` over each expert's pairs, and for the bias the sum of `dy`, times any `gates`."""
    (experts, inputs, outputs), pairs = layer.kernel.shape, len(groups.order)
    blocks, has_bias = tuning.weight_gradient, layer.bias is not None
    rows, columns = fit(blocks.rows, inputs), fit(blocks.columns, outputs)
    depth = fit(blocks.depth * 2 // x.dtype.itemsize, pairs)
    product = Product(experts, inputs, outputs, rows, columns, depth, precision(), pairs // len(x))
    # Few experts have too few blocks to fill the device, so their pairs are shared out too.
    programs = ceil_div(inputs, rows) * product.parts
    shares = tuning.cores // (experts * programs)
    shares = max(1, min(shares, pairs // experts // MIN_SHARED_ROWS))
    d_bias = jax.ShapeDtypeStruct((shares, experts, outputs), jnp.float32)
    parts = launch(
        "weight_gradients",
        products.weight_gradients,
        tuning,
        (programs + has_bias * product.parts, experts, shares),
        groups._asdict() | {"x": x, "dy": dy, "gates": gates if has_bias else None},
        # Rounded to the type of the product, as XLA's would be. Steps are added in float32.
        {
            "d_kernel": jax.ShapeDtypeStruct((shares, *layer.kernel.shape), x.dtype),
            "d_bias": d_bias if has_bias else None,
        },
        warps=blocks.warps,
        # Half of Triton's stages go to reading the rows' numbers.
        stages=2 * blocks.stages_within(tuning.shared_bytes) - 1,
        registers=blocks.registers,
        P=product,
        DY_SHARING=pairs // len(dy),
    )
    return jax.tree.map(_add_shares, ExpertWeights(*parts), layer)


def _add_shares(shares: Float[Array, " shares *shape"], like: Array) -> Float[Array, "*shape"]:
    """Unlike a reduction, additions fuse with those that add up the steps."""
    first, *others = shares.astype(like.dtype)
    return sum(others, first)


def _add_pairs(tuning: Tuning, by: Sorted, y: Rows) -> Rows:
    tokens, width = len(by.tokens.order), y.shape[1]
    columns = min(power_of_two(width), 512)
    rows = min(128, max(1, tuning.row_elements // columns))
    return launch(
        "add_pairs",
        products.add_pairs,
        tuning,
        (ceil_div(tokens, rows), ceil_div(width, columns)),
        by.tokens._asdict() | {"y": y, "tokens": tokens},
        {"sums": jax.ShapeDtypeStruct((tokens, width), y.dtype)},
        K=len(y) // tokens,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
    )[0]
