"""A decoder's matrices in the form in which a back end multiplies few rows by them fastest."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx

from sut.kernels import Kernels
from sut.model.experts import ExpertLinear
from sut.model.parameters import Linear
from sut.model.transformer import Transformer
from sut.model.weights import dotted

Packed = dict[str, Any]  # By the name of the layer.
_OUTPUT_LAYER = "output"


def pack(model: Transformer, kernels: Kernels) -> Packed:
    """Worth keeping for as long as the weights stay the same."""
    live, dtype = kernels(jnp.ones((1, 1), bool)), model.config.dtype
    packed = {_OUTPUT_LAYER: live.pack(model.output_weights.T, dtype)}
    for name, layer in _hidden_layers(model):
        own_dtype = (layer.dtype or "float32") if isinstance(layer, Linear) else dtype
        packed[name] = live.pack(layer.kernel[...], own_dtype)
    return packed


def with_packed(model: Transformer, packed: Packed) -> Transformer:
    """A copy whose products read what `pack` gave."""
    model = nnx.clone(model)
    model.packed_output = nnx.data(packed[_OUTPUT_LAYER])
    for name, layer in list(_hidden_layers(model)):
        layer.packed = nnx.data(packed[name])
    return model


def _hidden_layers(model: Transformer) -> Iterator[tuple[str, Linear | ExpertLinear]]:
    for path, layer in nnx.iter_graph(model.decoder):
        if isinstance(layer, Linear | ExpertLinear) and layer.kernel.role == "hidden":
            yield dotted(path), layer
