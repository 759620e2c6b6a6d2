"""The CPU back end: a few threaded C++ kernels, each of which reads which tokens are live."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from sut.kernels.cross_entropy import score_tokens
from sut.kernels.derivatives import with_all_derivatives
from sut.kernels.hashing import Seeds
from sut.kernels.interface import Attended, Experts, ExpertWeights, Live, Pairs, summing
from sut.kernels.loops import Loop
from sut.kernels.native import attention, plain_attention
from sut.kernels.native.linear import Settings, multiply
from sut.kernels.native.loop import repeat_in_place
from sut.kernels.native.rows import map_rows
from sut.kernels.tiled import Tiled


class Native(Live):
    """A function that no kernel can run takes the general route of `Tiled`, which is slower."""

    clears_dead_rows = True

    def repeat(self, loop: Loop, carry: PyTree) -> tuple[Any, Any]:
        return repeat_in_place(loop, carry) or super().repeat(loop, carry)

    def run_rows(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        found = map_rows(self.mask, function, inputs)
        return Tiled(self.mask).map(function, *inputs) if found is None else found

    def map_and_sum(self, function: Callable[..., tuple[Any, Any]], *inputs: PyTree) -> Any:
        found = map_rows(self.mask, summing(function), inputs)
        return super().map_and_sum(function, *inputs) if found is None else found

    def update(self, function: Callable[..., Any], state: PyTree, *inputs: PyTree) -> Any:
        found = map_rows(self.mask, function, (state, *inputs), in_place=True)
        return Tiled(self.mask).update(function, state, *inputs) if found is None else found

    def update_by_sequence(
        self, function: Callable[..., Any], state: PyTree, tokens: PyTree, sequences: PyTree
    ) -> Any:
        return Tiled(self.mask).update_by_sequence(function, state, tokens, sequences)

    def cross_entropy(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        target: Int[Array, "batch length"],
        choices: int,
        smoothing: float,
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        logits = self.project(x, kernel)[..., :choices]
        loss, correct = self.map(partial(score_tokens, smoothing), logits, target)
        return loss.sum(), correct.sum()

    def attend(
        self,
        queries: Float[Array, "batch length k heads head_dim"],
        attended: Attended,
        *,
        start: Int[Array, ""] | int,
        causal: bool,
        window: int | None,
        dropout: float,
        seeds: Seeds | None,
    ) -> Float[Array, "batch length k heads head_dim"] | None:
        if not queries.size or not attended.mask.size:
            return None
        options: dict[str, Any] = {"causal": causal, "window": window, "dropout": dropout}
        is_grouped = attended.keys.shape[-2] != queries.shape[3]
        needs_blocks = window is not None or attended.documents is not None or is_grouped

        def fast(mask: Array, queries: Array, attended: Attended, start: Array, seeds: Any) -> Any:
            if needs_blocks:
                return Tiled(mask).attend(queries, attended, start=start, seeds=seeds, **options)
            return attention.attend(mask, queries, attended, start, causal, dropout, seeds)

        plain = partial(plain_attention.attend, **options)
        arrays = (self.mask, queries, attended, jnp.asarray(start, jnp.int32), seeds)
        return with_all_derivatives(fast, plain, *arrays)

    def linear(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        bias: Float[Array, " outputs"] | None = None,
    ) -> Float[Array, "batch length outputs"]:
        only = ExpertWeights(kernel[None], None if bias is None else bias[None])
        settings = Settings(x.dtype == jnp.bfloat16, clears_y=True, clears_dx=True)
        return multiply(settings, self.mask, None, only, x[:, :, None], None)[:, :, 0]

    def map_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"] | None, pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        return self.run_experts(experts, chosen, pairs)

    def run_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"] | None, pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        """What passes between an expert's layers stays in float32."""
        x, last = pairs.x, len(experts.layers) - 1
        for number, layer in enumerate(experts.layers):
            gates = pairs.gates if number == last else None
            settings = Settings(pairs.x.dtype == jnp.bfloat16, gates is not None, number == 0)
            x = multiply(settings, self.mask, chosen, layer, x, gates)
            if experts.activation and number < last:
                x = self._activate(experts.activation, x, pairs.keys)
        return (x if pairs.gates is None else x[:, :, 0]).astype(pairs.x.dtype)

    def _activate(
        self,
        activation: Callable[..., Array],
        x: Float[Array, "batch length k hidden"],
        keys: Array | None,
    ) -> Float[Array, "batch length k activated"]:
        found = map_rows(self.mask, activation, (x, keys), axes=3)
        return Tiled(self.mask).map(activation, x, keys) if found is None else found
