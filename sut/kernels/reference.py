"""The plain back end that the others are tested against: compute everything, then mask."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from sut.kernels.interface import ExpertWeights, Live, keep_rows, merge_axes, split_axis


class Reference(Live):
    """Runs every expert on every token, so it saves no time."""

    def map(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        rows = merge_axes(keep_rows(self.mask, inputs), 2)
        return keep_rows(self.mask, split_axis(function(*rows), self.mask.shape))

    def map_sequences(
        self, function: Callable[[Any, Any], Array], tokens: PyTree, sequences: PyTree
    ) -> Array:
        return keep_rows(self.mask, function(keep_rows(self.mask, tokens), sequences))

    def _dispatch(
        self,
        function: Callable[..., Float[Array, "rows outputs"]],
        layers: Sequence[ExpertWeights],
        chosen: Int[Array, "batch length k"],
        inputs: tuple[PyTree, ...],
        summed: bool,
    ) -> Float[Array, "batch length *k outputs"]:
        pairs = jax.tree.map(lambda x: jnp.broadcast_to(x, chosen.shape + x.shape[3:]), inputs)
        linears = [partial(_pick_from_all, layer, chosen.ravel()) for layer in layers]
        rows = function(*linears, *merge_axes(keep_rows(self.mask, pairs), 3))
        result = keep_rows(self.mask, split_axis(rows, chosen.shape))
        return result.sum(2) if summed else result


def _pick_from_all(
    layer: ExpertWeights,
    expert: Int[Array, " rows"],
    x: Float[Array, "rows inputs"],
    gate: Float[Array, " rows"] | None = None,
) -> Float[Array, "rows outputs"]:
    layer = jax.tree.map(lambda w: w.astype(x.dtype), layer)
    y = jnp.einsum("ri,eio->reo", x, layer.kernel)[jnp.arange(len(x)), expert]
    if layer.bias is not None:
        y += layer.bias[expert]
    return y if gate is None else gate[:, None].astype(y.dtype) * y
