"""The CPU back end: a few threaded C++ kernels, each of which reads which tokens are live."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from sut.kernels import plain_attention
from sut.kernels.attended import Attended, AttentionOptions, Entries, Queries
from sut.kernels.cross_entropy import score_tokens
from sut.kernels.derivatives import with_all_derivatives
from sut.kernels.interface import Experts, ExpertWeights, Live, Pairs, summing
from sut.kernels.loops import Loop
from sut.kernels.native import attention, kv_cache
from sut.kernels.native.linear import Panels, Settings, multiply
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

    def attend(self, queries: Queries, attended: Attended, options: AttentionOptions) -> Queries:
        if not self.fuses_attention(queries, attended, options):
            return super().attend(queries, attended, options)
        if attended.entries is not None:
            return kv_cache.attend(self.mask, queries, attended, options)

        def blockwise(mask: Array, *arguments: Any) -> Queries:
            return Tiled(mask).attend(*arguments)

        def on_arrays(attend: Callable[..., Queries], *arrays: Any) -> Queries:
            mask, queries, attended, start, seeds = arrays
            return attend(mask, queries, attended, static._replace(start=start, seeds=seeds))

        static = options._replace(start=0, seeds=None)  # No traced array may be closed over.
        kernel = attention.attend if attention.fits(queries, attended, options) else blockwise
        fast, plain = partial(on_arrays, kernel), partial(on_arrays, plain_attention.attend)
        start = jnp.asarray(options.start, jnp.int32)
        return with_all_derivatives(fast, plain, self.mask, queries, attended, start, options.seeds)

    def fuses_attention(
        self, queries: Queries, attended: Attended, options: AttentionOptions
    ) -> bool:
        if attended.entries is not None:
            return kv_cache.fits(queries, attended, options)
        if attention.fits(queries, attended, options):
            return True
        return Tiled(self.mask).fuses_attention(queries, attended, options)

    def store(self, cache: Entries, entries: Int[Array, "batch length"], new: Entries) -> Entries:
        if not kv_cache.can_store(cache):
            return super().store(cache, entries, new)
        return kv_cache.store(self.mask, cache, entries, new)

    def pack(self, kernel: Float[Array, "*experts inputs outputs"], dtype: Any) -> Panels | None:
        return Panels.of(kernel, dtype) if kernel.dtype == jnp.float32 else None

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
