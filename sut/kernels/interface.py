"""What the model asks of a back end: run a function on live tokens, by sequence or by expert."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree


class ExpertWeights(NamedTuple):
    """One linear layer for each expert."""

    kernel: Float[Array, "experts inputs outputs"]
    bias: Float[Array, "experts outputs"] | None = None


class Pairs(NamedTuple):
    """What each token gives each of its `k` experts. With 1 in place of `k`, they share `x`."""

    x: Float[Array, "batch length #k inputs"]
    gates: Float[Array, "batch length k"] | None = None
    keys: PRNGKeyArray | None = None  # One for each pair, for the activation.


# `(layer, x, gates)`: applies to each row the layer of that row's expert, times its gate if there
# is one. The product is taken in the type of `x`.
Linear = Callable[[ExpertWeights, Array, Array | None], Array]


class Experts(NamedTuple):
    """Each expert is these layers in turn, with `activation(x, keys)` between them."""

    layers: Sequence[ExpertWeights]
    activation: Callable[[Array, PRNGKeyArray | None], Array] | None = None

    def run(self, linear: Linear, pairs: Pairs) -> Array:
        x = pairs.x
        for layer in self.layers[:-1]:
            x = linear(layer, x, None)
            x = self.activation(x, pairs.keys) if self.activation else x
        return linear(self.layers[-1], x, pairs.gates)


class Live(ABC):
    """The tokens of a batch that need work, and the ways to run a function on them.

    The function must treat its rows independently: a back end is free to regroup them. It may
    close over other arrays, and gradients reach those too. Other tokens' inputs are never used.
    """

    def __init__(self, mask: Bool[Array, "batch length"]) -> None:
        self.mask = mask

    def like(self, mask: Bool[Array, "batch length"]) -> "Live":
        """The same back end for other tokens, or for these in another shape."""
        return type(self)(mask)

    def anyone(self) -> Bool[Array, ""]:
        """Whether there is work to do. Loops must ask this, and not the mask, before they end."""
        return self.mask.any()

    @abstractmethod
    def map(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        """Call `function(*rows)`. Inputs and results are `[batch, length, ...]`.

        Results are zero at other tokens.
        """

    @abstractmethod
    def update(self, function: Callable[..., Any], state: PyTree, *inputs: PyTree) -> Any:
        """`state`, with `function(state, *rows)` in the place of each live token's part."""

    @abstractmethod
    def update_by_sequence(
        self, function: Callable[..., Any], state: PyTree, tokens: PyTree, sequences: PyTree
    ) -> Any:
        """`update`, with `function(state, tokens, sequences)` on groups from one sequence each.

        It gets `state` and `tokens`, given as `[batch, length, ...]`, as `[groups, rows, ...]`,
        and `sequences`, given as `[batch, ...]`, as `[groups, ...]`.
        """

    def map_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"] | None, pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        """Run each token's chosen experts. `chosen` is None where there is only one.

        With gates, a token's `k` results are weighted and added up, and other tokens get zero.
        Without, each is returned, and other tokens' rows may hold anything.
        """
        if chosen is not None:
            return self._dispatch(experts, chosen, pairs)
        only = experts._replace(layers=jax.tree.map(lambda w: w[0], experts.layers))
        rows = jax.tree.map(lambda x: x[:, :, 0], pairs)
        result = self.map(lambda rows: only.run(plain_linear, rows), rows)
        return result[:, :, None] if pairs.gates is None else result

    def linear(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        bias: Float[Array, " outputs"] | None = None,
    ) -> Float[Array, "batch length outputs"]:
        """`x @ kernel + bias`, taken in the type of `x` and given in float32.

        Other tokens' rows may hold anything. It can be faster than the same through `map`.
        """

        def product(x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
            y = jnp.dot(x, kernel.astype(x.dtype), preferred_element_type=float)
            return y if bias is None else y + bias[None]

        return self.map(product, x)

    @abstractmethod
    def _dispatch(
        self, experts: Experts, chosen: Int[Array, "batch length k"], pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        """`map_experts` where tokens have a choice."""


Kernels = Callable[[Bool[Array, "batch length"]], Live]


def plain_linear(
    layer: ExpertWeights, x: Float[Array, "rows inputs"], gate: Float[Array, " rows"] | None
) -> Float[Array, "rows outputs"]:
    """The `Linear` of one expert, whose weights have lost their first axis."""
    kernel, bias = jax.tree.map(lambda w: w.astype(x.dtype), layer)
    if gate is None:
        return x @ kernel if bias is None else x @ kernel + bias[None]
    # Gating the input, not the product, lets the backward pass do without the product.
    gate = gate[:, None].astype(x.dtype)
    y = (gate * x) @ kernel
    return y if bias is None else y + gate * bias[None]


def select_rows(mask: Bool[Array, "..."], new: PyTree, old: PyTree) -> Any:
    """`jnp.where` with a mask over the leading axes."""
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b),
        new,
        old,
    )


def keep_rows(mask: Bool[Array, "..."], arrays: PyTree) -> Any:
    """Zero what the mask leaves out. Unlike a product, this stops a NaN."""
    return select_rows(mask, arrays, jax.tree.map(jnp.zeros_like, arrays))


def merge_axes(arrays: PyTree, count: int) -> Any:
    """Flatten the first `count` axes into one."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, count), arrays)


def split_axis(arrays: PyTree, shape: tuple[int, ...]) -> Any:
    """Undo `merge_axes`."""
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), arrays)
