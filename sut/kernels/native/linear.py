"""A bank of linear experts on live tokens, through `linear.cc`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.kernels.arrays import keep_rows
from sut.kernels.derivatives import with_all_derivatives
from sut.kernels.interface import ExpertWeights
from sut.kernels.native.calls import call
from sut.kernels.native.library import panel_width

Gates = Float[Array, "batch length k"] | None
Chosen = Int[Array, "batch length k"] | None


class Settings(NamedTuple):
    bfloat16: bool  # Whether the factors may be rounded to it.
    clears_y: bool  # Whether dead tokens get zeros in the result,
    clears_dx: bool  # and in the gradient of `x`.


@partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["outputs"])
@dataclass(frozen=True)
class Panels:
    """A kernel in the order in which `panels.cc` reads it. It has no gradient."""

    array: Float[Array, "*experts panels units numbers"]
    outputs: int

    @classmethod
    def of(cls, kernel: Float[Array, "*experts inputs outputs"], dtype: Any) -> Self:
        *banks, inputs, outputs = kernel.shape
        terms, width = 2 if jnp.dtype(dtype) == jnp.bfloat16 else 1, panel_width()
        spare = [(0, 0)] * len(banks) + [(0, -inputs % terms), (0, -outputs % width)]
        padded = jnp.pad(kernel.astype(jnp.bfloat16 if terms == 2 else jnp.float32), spare)
        cut = padded.reshape(*banks, padded.shape[-2] // terms, terms, -1, width)
        return cls(jax.lax.collapse(jnp.einsum("...utpc->...puct", cut), -2), outputs)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, new_axis: None) -> Self:
        """As a bank of one expert."""
        return replace(self, array=self.array[new_axis])


class _Inputs(NamedTuple):
    mask: Bool[Array, "batch length"]
    chosen: Chosen
    x: Float[Array, "batch length #k inputs"]
    kernel: Float[Array, "experts inputs outputs"]
    bias: Float[Array, "experts outputs"] | None
    gates: Gates


def multiply(
    settings: Settings,
    mask: Bool[Array, "batch length"],
    chosen: Chosen,
    layer: ExpertWeights,
    x: Float[Array, "batch length #k inputs"],
    gates: Gates,
) -> Float[Array, "batch length #k outputs"]:
    """In float32. With gates, a token's `k` products are weighted and added."""
    kernel, bias = layer
    if not isinstance(kernel, Panels):
        _check_shapes(_Inputs(mask, chosen, x, kernel, bias, gates))
        kernel = jnp.asarray(kernel, jnp.float32)
    if gates is not None:
        x = jnp.broadcast_to(x, gates.shape + x.shape[3:])
    x, bias, gates = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (x, bias, gates))
    chosen = None if chosen is None else jnp.asarray(chosen, jnp.int32)
    inputs = _Inputs(mask, chosen, x, kernel, bias, gates)
    if isinstance(kernel, Panels):
        return _forward(settings, inputs._replace(kernel=kernel.array), kernel.outputs)
    return with_all_derivatives(partial(_linear, settings), _plain, inputs)


def _check_shapes(inputs: _Inputs) -> None:
    """The C++ checks them too, but only once the program runs, and far from the caller."""
    mask, chosen, x, kernel, bias, gates = inputs
    pairs = (*mask.shape, 1) if chosen is None else chosen.shape
    if len(pairs) != 3 or pairs[:2] != mask.shape:
        raise ValueError(f"chosen has shape {pairs}, but the mask has {mask.shape}")
    if kernel.ndim != 3 or not kernel.size:
        raise ValueError(f"kernel has shape {kernel.shape}, not [experts, inputs, outputs]")
    for name, array, allowed in (
        ("x", x, [(*pairs, kernel.shape[1]), (*mask.shape, 1, kernel.shape[1])]),
        ("bias", bias, [kernel.shape[::2]]),
        ("gates", gates, [pairs]),
    ):
        if array is not None and array.shape not in allowed:
            raise ValueError(
                f"{name} has shape {array.shape}, but a kernel of {kernel.shape} and "
                f"choices of {pairs} need {allowed[0]}"
            )


def _plain(inputs: _Inputs) -> Float[Array, "batch length #k outputs"]:
    mask, _, _, kernel, bias, _ = inputs
    chosen, x, gates = keep_rows(mask, (inputs.chosen, inputs.x, inputs.gates))
    picks = jnp.ones((*mask.shape, 1, 1)) if chosen is None else jax.nn.one_hot(chosen, len(kernel))
    y = jnp.einsum("blki,eio->blkeo", x, kernel)
    y = (picks[..., None] * (y if bias is None else y + bias[None, None, None])).sum(3)
    return keep_rows(mask, y if gates is None else (gates[..., None] * y).sum(2, keepdims=True))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(settings: Settings, inputs: _Inputs) -> Float[Array, "batch length #k outputs"]:
    return _forward(settings, inputs, inputs.kernel.shape[2])


def _forward(
    settings: Settings, inputs: _Inputs, outputs: int
) -> Float[Array, "batch length #k outputs"]:
    k = 1 if inputs.chosen is None or inputs.gates is not None else inputs.chosen.shape[2]
    y = jax.ShapeDtypeStruct((*inputs.mask.shape, k, outputs), jnp.float32)
    return call("linear", inputs, [y], [settings.clears_y, settings.bfloat16])[0]


def _backward(
    settings: Settings, inputs: _Inputs, dy: Float[Array, "batch length #k outputs"]
) -> tuple[_Inputs]:
    words = [settings.clears_dx, settings.bfloat16]
    can_add = [0, 1, 2] if inputs.gates is None else [1, 2]
    found = call("linear_gradient", [*inputs, dy], inputs[2:], words, can_add=can_add)
    return (_Inputs(None, None, *found),)  # type: ignore[arg-type]


_linear.defvjp(lambda settings, inputs: (_linear(settings, inputs), inputs), _backward)
