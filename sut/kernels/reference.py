"""The plain back end that the others are tested against: compute everything, then mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from sut.kernels.arrays import merge_axes, split_axis
from sut.kernels.interface import Experts, ExpertWeights, Live, Pairs


class Reference(Live):
    """Runs every expert on every token, so it saves no time."""

    def run_rows(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        return split_axis(function(*merge_axes(inputs, 2)), self.mask.shape)

    def run_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"], pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        each = pairs._replace(x=jnp.broadcast_to(pairs.x, chosen.shape + pairs.x.shape[3:]))
        rows = experts.run(partial(_pick_from_all, chosen.ravel()), merge_axes(each, 3))
        result = split_axis(rows, chosen.shape)
        return result if pairs.gates is None else result.sum(2)


def _pick_from_all(
    expert: Int[Array, " rows"],
    layer: ExpertWeights,
    x: Float[Array, "rows inputs"],
    gate: Float[Array, " rows"] | None,
) -> Float[Array, "rows outputs"]:
    layer = jax.tree.map(lambda w: w.astype(x.dtype), layer)
    y = jnp.einsum("ri,eio->reo", x, layer.kernel)[jnp.arange(len(x)), expert]
    if layer.bias is not None:
        y += layer.bias[expert]
    return y if gate is None else gate[:, None].astype(y.dtype) * y
