"""The NVIDIA back end. Each kernel reads which tokens are live, so the host decides nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels.arrays import keep_rows, merge_axes, split_axis
from sut.kernels.attended import Attended, AttentionOptions, Queries
from sut.kernels.gpu import attention
from sut.kernels.gpu.activation import trace_activation
from sut.kernels.gpu.cross_entropy import cross_entropy
from sut.kernels.gpu.experts import Settings, Sorted, run_experts
from sut.kernels.gpu.rows import map_rows
from sut.kernels.gpu.sorting import sort_pairs, sort_tokens
from sut.kernels.gpu.tuning import Tuning
from sut.kernels.grouped import ACCELERATOR_TILES
from sut.kernels.interface import Experts, ExpertWeights, Live, Pairs, check_pairs, summing
from sut.kernels.loops import Loop, run_every_step
from sut.kernels.reference import Reference
from sut.kernels.tiled import MAX_SCORES, Tiled, count_keys

# A vocabulary's product is left to cuBLAS, which is faster, and every target token needs it.
MAX_OUTPUTS = 8192


class Fused(Live):
    """A function that no kernel can run is left to XLA, which works on dead tokens too."""

    skips_on_device = clears_dead_rows = True

    def __init__(self, mask: Bool[Array, "batch length"], tuning: Tuning) -> None:
        super().__init__(mask)
        self.tuning, self.live = tuning, sort_tokens(tuning, mask.ravel())
        self.tokens = self.live.groups

    def like(self, mask: Bool[Array, "batch length"]) -> Live:
        return type(self)(mask, self.tuning)

    def repeat(self, loop: Loop, carry: PyTree) -> tuple[Any, Any]:
        return run_every_step(loop, carry)

    def run_rows(self, function: Callable[..., Any], *inputs: PyTree) -> Any:
        found = self._by_token(function, inputs, in_place=False)
        return Reference(self.mask).map(function, *inputs) if found is None else found

    def map_and_sum(self, function: Callable[..., tuple[Any, Any]], *inputs: PyTree) -> Any:
        found = map_rows(
            self.tuning, self.tokens, summing(function), merge_axes(inputs, 2), in_place=False
        )
        if found is None:
            return Reference(self.mask).map_and_sum(function, *inputs)
        return split_axis(found[0], self.mask.shape), found[1]

    def update(self, function: Callable[..., Any], state: PyTree, *inputs: PyTree) -> Any:
        found = self._by_token(function, (state, *inputs), in_place=True)
        return Reference(self.mask).update(function, state, *inputs) if found is None else found

    def update_by_sequence(
        self, function: Callable[..., Any], state: PyTree, tokens: PyTree, sequences: PyTree
    ) -> Any:
        is_large = self.mask.size * count_keys(sequences) > MAX_SCORES
        plain = Tiled(self.mask, ACCELERATOR_TILES) if is_large else Reference(self.mask)
        return plain.update_by_sequence(function, state, tokens, sequences)

    def cross_entropy(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        target: Int[Array, "batch length"],
        choices: int,
        smoothing: float,
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        if not self.mask.size:
            return super().cross_entropy(x, kernel, target, choices, smoothing)
        # Unlike `project`, this spends no pass over the logits on clearing dead rows.
        logits = keep_rows(self.mask, x) @ kernel.astype(x.dtype)
        rows = merge_axes((logits, jnp.where(self.mask, target, -1)), 2)
        return cross_entropy(self.tuning, choices, smoothing, *rows)

    def attend(self, queries: Queries, attended: Attended, options: AttentionOptions) -> Queries:
        if not attention.fits(self.tuning, queries, attended):
            return Tiled(self.mask, ACCELERATOR_TILES).attend(queries, attended, options)
        attended.check(queries.shape, self.mask.shape)
        return attention.attend(self.tuning, self.live, queries, attended, options)

    def fuses_attention(
        self, queries: Queries, attended: Attended, options: AttentionOptions
    ) -> bool:
        if attention.fits(self.tuning, queries, attended):
            return True
        return Tiled(self.mask, ACCELERATOR_TILES).fuses_attention(queries, attended, options)

    def linear(
        self,
        x: Float[Array, "batch length inputs"],
        kernel: Float[Array, "inputs outputs"],
        bias: Float[Array, " outputs"] | None = None,
    ) -> Float[Array, "batch length outputs"]:
        if kernel.shape[1] > MAX_OUTPUTS or not self.mask.size:
            return Reference(self.mask).linear(x, kernel, bias)
        layer = ExpertWeights(kernel[None], None if bias is None else bias[None])
        by, pairs = Sorted(self.tokens, self.tokens), Pairs(x[:, :, None])
        check_pairs(self.mask, None, pairs)
        return self._run(by, Experts([layer]), pairs, jnp.float32)[:, :, 0]

    def map_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"] | None, pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        is_vocabulary = chosen is None and experts.layers[-1].kernel.shape[2] > MAX_OUTPUTS
        if is_vocabulary or not self.mask.size:
            return Reference(self.mask).map_experts(experts, chosen, pairs)
        check_pairs(self.mask, chosen, pairs)
        if chosen is not None:
            return self.run_experts(experts, chosen, pairs)
        by, is_mixture = Sorted(self.tokens, self.tokens), pairs.gates is not None
        y = self._run(by, experts, pairs._replace(gates=None), pairs.x.dtype, clears=is_mixture)
        return y[:, :, 0] if is_mixture else y

    def run_experts(
        self, experts: Experts, chosen: Int[Array, "batch length k"], pairs: Pairs
    ) -> Float[Array, "batch length *k outputs"]:
        count = len(experts.layers[0].kernel)
        by_expert = sort_pairs(self.tuning, self.mask.ravel(), merge_axes(chosen, 2), count)
        clears = pairs.gates is not None and chosen.shape[2] == 1  # Adding up pairs clears too.
        return self._run(Sorted(self.tokens, by_expert), experts, pairs, pairs.x.dtype, clears)

    def _run(
        self, by: Sorted, experts: Experts, pairs: Pairs, dtype: Any, clears: bool = False
    ) -> Array:
        k = len(by.pairs.order) // self.mask.size

        def run(layers: Sequence[ExpertWeights], pairs: Pairs, activation: Any = None) -> Array:
            settings = Settings(self.tuning, activation, dtype, clears)
            y = run_experts(settings, by, list(layers), *merge_axes(pairs, 3))
            return split_axis(y, (*self.mask.shape, k) if pairs.gates is None else self.mask.shape)

        if activation := trace_activation(experts, pairs):
            return run(experts.layers, pairs, activation)
        apart = Experts(
            experts.layers, experts.activation and partial(self._by_pair, experts.activation)
        )
        return apart.run(lambda layer, x, gates: run([layer], Pairs(x, gates)), pairs)

    def _by_pair(self, function: Callable[..., Array], x: Array, keys: Array | None) -> Array:
        """`map`, where each of a token's `k` pairs is a row."""
        live = self.like(jnp.broadcast_to(self.mask.reshape(-1, 1), (self.mask.size, x.shape[2])))
        return split_axis(live.map(function, *merge_axes((x, keys), 2)), self.mask.shape)

    def _by_token(self, function: Callable[..., Any], inputs: PyTree, in_place: bool) -> Any:
        found = map_rows(self.tuning, self.tokens, function, merge_axes(inputs, 2), in_place)
        return split_axis(found, self.mask.shape)
