"""What the model asks of a back end: run a function on live tokens, by sequence or by expert."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree


class ExpertWeights(NamedTuple):
    """One linear layer for each expert."""

    kernel: Float[Array, "experts inputs outputs"]
    bias: Float[Array, "experts outputs"] | None = None


class Linear(Protocol):
    """Applies to each row the layer of that row's expert, times its gate if one is given.

    The product is taken in the type of `x`.
    """

    def __call__(
        self, x: Float[Array, "rows inputs"], gate: Float[Array, " rows"] | None = None
    ) -> Float[Array, "rows outputs"]: ...


class Live(ABC):
    """The tokens of a batch that need work, and three ways to run a function on them.

    The function must treat its rows independently: a back end is free to regroup them. It may
    close over other arrays, and gradients reach those too. Results are zero at other tokens,
    whose inputs are never used.
    """

    def __init__(self, mask: Bool[Array, "batch length"]) -> None:
        self.mask = mask

    def anyone(self) -> Bool[Array, ""]:
        """Whether there is work to do. Loops must ask this, and not the mask, before they end."""
        return self.mask.any()

    @abstractmethod
    def map(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        """Call `function(*rows)`. Inputs and results are `[batch, length, ...]`."""

    @abstractmethod
    def map_sequences(
        self, function: Callable[[Any, Any], Array], tokens: PyTree, sequences: PyTree
    ) -> Array:
        """Call `function(tokens, sequences)` on groups of tokens that share a sequence.

        It gets `tokens`, given as `[batch, length, ...]`, as `[groups, rows, ...]`, and
        `sequences`, given as `[batch, ...]`, as `[groups, ...]`.
        """

    def map_experts(
        self,
        function: Callable[..., Float[Array, "rows outputs"]],
        layers: Sequence[ExpertWeights],
        chosen: Int[Array, "batch length k"] | None,
        *inputs: PyTree,
        summed: bool,
    ) -> Float[Array, "batch length *k outputs"]:
        """Call `function(*linears, *rows)` with one row for each token and chosen expert.

        Each of `layers` arrives as a `Linear`. An input is `[batch, length, k, ...]`, or has 1 in
        place of `k` if a token's experts share it. `summed` adds up each token's `k` results.
        `chosen` is None where there is a single expert.
        """
        if chosen is not None:
            return self._dispatch(function, layers, chosen, inputs, summed)
        linears = [plain_linear(jax.tree.map(lambda w: w[0], layer)) for layer in layers]
        rows = jax.tree.map(lambda x: x[:, :, 0], inputs)
        result = self.map(lambda *rows: function(*linears, *rows), *rows)
        return result if summed else result[:, :, None]

    @abstractmethod
    def _dispatch(
        self,
        function: Callable[..., Float[Array, "rows outputs"]],
        layers: Sequence[ExpertWeights],
        chosen: Int[Array, "batch length k"],
        inputs: tuple[PyTree, ...],
        summed: bool,
    ) -> Float[Array, "batch length *k outputs"]:
        """`map_experts` where tokens have a choice."""

    def where(self, new: PyTree, old: PyTree) -> Any:
        """`new` at live tokens and `old` at the others."""
        return jax.tree.map(lambda a, b: select_rows(self.mask, a, b), new, old)


Kernels = Callable[[Bool[Array, "batch length"]], Live]


def plain_linear(weights: ExpertWeights) -> Linear:
    """The `Linear` of one expert, whose weights have lost their first axis."""

    def linear(
        x: Float[Array, "rows inputs"], gate: Float[Array, " rows"] | None = None
    ) -> Float[Array, "rows outputs"]:
        kernel, bias = jax.tree.map(lambda w: w.astype(x.dtype), weights)
        if gate is None:
            y = x @ kernel
            return y if bias is None else y + bias[None]
        # Gating the input, not the product, lets the backward pass do without the product.
        gate = gate[:, None].astype(x.dtype)
        y = (gate * x) @ kernel
        return y if bias is None else y + gate * bias[None]

    return linear


def select_rows(mask: Bool[Array, "..."], new: Array, old: Array) -> Array:
    """`jnp.where` with a mask over the leading axes."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (new.ndim - mask.ndim)), new, old)


def keep_rows(mask: Bool[Array, "..."], arrays: PyTree) -> Any:
    """Zero what the mask leaves out. Unlike a product, this stops a NaN."""
    return jax.tree.map(lambda x: select_rows(mask, x, jnp.zeros_like(x)), arrays)


def merge_axes(arrays: PyTree, count: int) -> Any:
    """Flatten the first `count` axes into one."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, count), arrays)


def split_axis(arrays: PyTree, shape: tuple[int, ...]) -> Any:
    """Undo `merge_axes`."""
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), arrays)
