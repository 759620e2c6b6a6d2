"""What the model asks of a back end: run a function on live tokens, by sequence or by expert."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from sut.kernels import plain_attention
from sut.kernels.arrays import keep_rows, select_rows
from sut.kernels.attended import Attended, AttentionOptions, Entries, Queries
from sut.kernels.cross_entropy import summed_scores
from sut.kernels.hashing import Seeds
from sut.kernels.loops import Loop, run_while_live


class ExpertWeights(NamedTuple):
    """One linear layer for each expert."""

    kernel: Float[Array, "experts inputs outputs"]
    bias: Float[Array, "experts outputs"] | None = None

    def check(self, inputs: int) -> None:
        """For kernels, which would read past the end of an array that is too narrow."""
        experts, own_inputs, outputs = self.kernel.shape
        if inputs != own_inputs:
            raise ValueError(f"rows of width {inputs} do not fit a kernel of {self.kernel.shape}")
        if self.bias is not None and self.bias.shape != (experts, outputs):
            raise ValueError(f"a bias of {self.bias.shape} does not fit {self.kernel.shape}")


class Pairs(NamedTuple):
    """What each token gives each of its `k` experts. With 1 in place of `k`, they share `x`."""

    x: Float[Array, "batch length #k inputs"]
    gates: Float[Array, "batch length k"] | None = None
    keys: Seeds | PRNGKeyArray | None = None  # One for each pair, for the activation.


# `(layer, x, gates)`: applies to each row the layer of that row's expert, times its gate if there
# is one. The product is taken in the type of `x`.
Linear = Callable[[ExpertWeights, Array, Array | None], Array]


class Experts(NamedTuple):
    """Each expert is these layers in turn, with `activation(x, keys)` between them."""

    layers: Sequence[ExpertWeights]
    activation: Callable[[Array, Seeds | PRNGKeyArray | None], Array] | None = None

    def run(self, linear: Linear, pairs: Pairs) -> Array:
        x = pairs.x
        for layer in self.layers[:-1]:
            x = linear(layer, x, None)
            x = self.activation(x, pairs.keys) if self.activation else x
        return linear(self.layers[-1], x, pairs.gates)


class Live(ABC):
    """The tokens of a batch that need work, and the ways to run a function on them.

    The function must treat its rows independently: a back end is free to regroup them. It may
    close over other arrays, and gradients reach those too.

    A back end implements `run_rows` and `run_experts`, under one rule: a dead row may hold
    anything, going in and coming out, and nothing live may depend on it. `map` and the other
    wrappers, which the model calls, then clear or keep dead rows. A back end may replace any of
    them with a fused kernel.
    """

    # Whether dead tokens are skipped inside kernels. Loops then do better not to ask `anyone`,
    # since the host would have to wait for each answer.
    skips_on_device = False
    # Whether its kernels already do what the wrappers promise of dead rows, gradients included.
    clears_dead_rows = False

    def __init__(self, mask: Bool[Array, "batch length"]) -> None:
        self.mask = mask

    @abstractmethod
    def run_rows(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        """Call `function(*rows)`. Inputs and results are `[batch, length, ...]`."""

    @abstractmethod
    def run_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"], pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        """Run each token's chosen experts. With gates, its `k` results are weighted and added."""

    def like(self, mask: Bool[Array, "batch length"]) -> "Live":
        """The same back end for other tokens, or for these in another shape."""
        return type(self)(mask)

    def anyone(self) -> Bool[Array, ""]:
        """Whether there is work to do. Loops must ask this, and not the mask, before they end."""
        return self.mask.any()

    def map(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        """`run_rows`, with zeros at dead tokens."""
        return self._cleared(self.run_rows(function, *self._cleared(inputs)))

    def map_and_sum(self, function: Callable[..., tuple[Any, Any]], *inputs: PyTree) -> Any:
        """`map` of a function with two results. The second is added up over the live tokens."""
        by_token, terms = self.map(function, *inputs)
        return by_token, jax.tree.map(lambda x: x.sum((0, 1)), terms)

    def update(self, function: Callable[..., Any], state: PyTree, *inputs: PyTree) -> Any:
        """`state`, with `function(state, *rows)` in the place of each live token's part."""
        new = self.run_rows(function, *self._cleared((state, *inputs)))
        return select_rows(self.mask, new, state)

    def update_by_sequence(
        self, function: Callable[..., Any], state: PyTree, tokens: PyTree, sequences: PyTree
    ) -> Any:
        """`update`, with `function(state, tokens, sequences)` on groups from one sequence each.

        It gets `state` and `tokens`, given as `[batch, length, ...]`, as `[groups, rows, ...]`,
        and `sequences`, given as `[batch, ...]`, as `[groups, ...]`.
        """
        new = function(*keep_rows(self.mask, (state, tokens)), sequences)
        return select_rows(self.mask, new, state)

    def map_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"] | None, pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        """`run_experts`, with zeros at dead tokens if there are gates.

        `chosen` is None where there is only one expert. Its gate is 1.
        """
        if chosen is not None:
            return self._cleared(self.run_experts(experts, chosen, self._cleared(pairs)))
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
        """`x @ kernel + bias`, taken in the type of `x` and given in float32."""

        def product(x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
            y = jnp.dot(x, kernel.astype(x.dtype), preferred_element_type=float)
            return y if bias is None else y + bias[None]

        return self.map(product, x)

    def project(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        bias: Float[Array, " outputs"] | None = None,
    ) -> Float[Array, "batch length outputs"]:
        """As `linear`, but the result has the type of `x`, and dead rows may hold anything."""
        only = ExpertWeights(kernel[None], None if bias is None else bias[None])
        return self.map_experts(Experts([only]), None, Pairs(x[:, :, None]))[:, :, 0]

    def cross_entropy(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        target: Int[Array, "batch length"],
        choices: int,
        smoothing: float,
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Of the logits `x @ kernel`: the live tokens' summed loss, and how many are right.

        Outputs past `choices` are only padding.
        """
        return summed_scores(smoothing, self.project(x, kernel)[..., :choices], target, self.mask)

    def attend(self, queries: Queries, attended: Attended, options: AttentionOptions) -> Queries:
        """Scaled dot-product attention. Dead rows of the result may hold anything."""
        return plain_attention.attend(self.mask, queries, attended, options)

    def fuses_attention(
        self, queries: Queries, attended: Attended, options: AttentionOptions
    ) -> bool:
        """Whether `attend` has a kernel for these, and so beats `update_by_sequence`."""
        return False

    def store(self, cache: Entries, entries: Int[Array, "batch length"], new: Entries) -> Entries:
        """The cache, with each live token's `new` key and value in its entry."""
        entries = jnp.where(self.mask, entries, len(cache[0]))
        return jax.tree.map(lambda old, x: old.at[entries].set(x, mode="drop"), cache, new)

    def pack(self, kernel: Float[Array, "*experts inputs outputs"], dtype: Any) -> Any:
        """What can stand for a kernel in many products of this type, or None if it serves as it is.

        `linear`, `project` and `map_experts` take it, but need give no gradient.
        """
        return None if kernel.dtype == dtype else kernel.astype(dtype)

    def repeat(self, loop: Loop, carry: PyTree) -> tuple[Any, Any]:
        """The last carry, and each step's record. A step with no live token records zeros.

        A back end may skip such a step or run it, and may scan the loop, unroll it or run its own.
        """
        return run_while_live(loop, carry, lambda mask: self.like(mask).anyone())

    def _cleared(self, arrays: PyTree) -> Any:
        return arrays if self.clears_dead_rows else keep_rows(self.mask, arrays)


Kernels = Callable[[Bool[Array, "batch length"]], Live]


def summing(function: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
    """For a kernel that fuses `map_and_sum`: the second result is added up over the rows."""

    @wraps(function)
    def summed(*rows: PyTree) -> tuple[Any, Any]:
        by_token, terms = function(*rows)
        return by_token, jax.tree.map(lambda x: x.sum(0), terms)

    return summed


def check_pairs(
    mask: Bool[Array, "batch length"], chosen: Int[Array, "batch length k"] | None, pairs: Pairs
) -> None:
    """For kernels, which trust every array to have a row for each token or each pair."""
    shape = (*mask.shape, 1 if chosen is None else chosen.shape[2])
    by_pair = [x.shape for x in (chosen, pairs.gates, pairs.keys) if x is not None]
    if pairs.x.shape[:-1] not in (shape, (*mask.shape, 1)) or any(x != shape for x in by_pair):
        raise ValueError(f"pairs of shapes {[pairs.x.shape, *by_pair]} do not fit {shape}")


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
