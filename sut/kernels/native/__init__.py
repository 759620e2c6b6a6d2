"""The CPU back end: `Tiled`, with the experts' products in C++, where rows need no padding."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sut.kernels.interface import Experts, ExpertWeights, Pairs, merge_axes, split_axis
from sut.kernels.native.library import TARGETS
from sut.kernels.tiled import Tiled

Gates = Float[Array, "tokens k"] | None


class Native(Tiled):
    """Unlike the others, it widens narrow inputs to float32, and never rounds a weight."""

    def map_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"] | None, pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        only = jnp.zeros((*self.mask.shape, 1), jnp.int32)
        live_choices = jnp.where(self.mask[..., None], only if chosen is None else chosen, -1)

        def linear(layer: ExpertWeights, x: Array, gates: Array | None) -> Array:
            if gates is not None:
                x = jnp.broadcast_to(x, gates.shape + x.shape[3:])
            floats = jax.tree.map(
                lambda x: x.astype(jnp.float32), (layer, merge_axes((x, gates), 2))
            )
            y = _linear(floats[0], *floats[1], merge_axes(live_choices.astype(jnp.int32), 2))
            y = split_axis(y.astype(x.dtype), self.mask.shape)
            return y if gates is None else y[:, :, 0]

        activation = experts.activation and partial(self.update, experts.activation)
        return Experts(experts.layers, activation).run(linear, pairs)

    def linear(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        bias: Float[Array, " outputs"] | None = None,
    ) -> Float[Array, "batch length outputs"]:
        only = ExpertWeights(kernel[None], None if bias is None else bias[None])
        return self.map_experts(Experts([only]), None, Pairs(x[:, :, None].astype(float)))[:, :, 0]


@jax.custom_vjp
def _linear(
    layer: ExpertWeights,
    x: Float[Array, " tokens #k inputs"],
    gates: Gates,
    chosen: Int[Array, "tokens k"],
) -> Float[Array, " tokens #k outputs"]:
    shape = (len(x), chosen.shape[1] if gates is None else 1, layer.kernel.shape[2])
    return _call(TARGETS[0], [shape], x, *layer, gates, chosen)[0]


def _backward(
    saved: tuple[ExpertWeights, Array, Gates, Array], dy: Float[Array, " tokens #k outputs"]
) -> tuple[ExpertWeights, Array, Gates, None]:
    layer, x, gates, chosen = saved
    shapes = [x.shape, layer.kernel.shape, layer.kernel.shape[::2], chosen.shape]
    dx, d_kernel, d_bias, d_gates = _call(TARGETS[1], shapes, x, *layer, gates, chosen, dy)
    d_layer = ExpertWeights(d_kernel, None if layer.bias is None else d_bias)
    return d_layer, dx, None if gates is None else d_gates, None


_linear.defvjp(lambda *inputs: (_linear(*inputs), inputs), _backward)


def _call(target: str, shapes: list[tuple[int, ...]], *arrays: Array | None) -> Any:
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    given = [jnp.zeros(0, jnp.float32) if x is None else x for x in arrays]
    return jax.ffi.ffi_call(target, results, vmap_method="sequential")(*given)
