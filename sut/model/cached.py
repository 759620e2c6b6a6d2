"""The decoder, one token at a time, with a key and value cache for each step of the loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.kernels import Kernels, select_kernels
from sut.model.attention import Memory
from sut.model.block import Block, States
from sut.model.halting import Step
from sut.model.stack import Stack, StackOutput

# Keys and values: those of earlier tokens at each step, or of one new token.
KeysAndValues = tuple[Float[Array, "rows *steps positions heads head_dim"], ...]


class Extended(NamedTuple):
    states: Float[Array, "rows 1 width"]
    depth: Int[Array, "rows 1"]
    cache: KeysAndValues


class CachedDecoder:
    """Gives what the stack gives on the whole target. Each source has `copies` rows in a row."""

    def __init__(
        self, stack: Stack, source: StackOutput, copies: int = 1, kernels: Kernels | None = None
    ) -> None:
        self.stack = stack
        self.kernels = kernels or select_kernels(stack.config.kernels)
        self.rows = len(source.mask) * copies
        live = self.kernels(source.mask)
        sources = [block.remember_source(source.states, live) for block in stack.blocks]
        self.sources = jax.tree.map(lambda x: jnp.repeat(x, copies, axis=0), sources)

    def empty_cache(self, positions: int) -> KeysAndValues:
        config = self.stack.config
        heads = (config.attention.heads, config.attention.head_dim)
        return (jnp.zeros((self.rows, config.steps, positions, *heads), config.dtype),) * 2

    def extend(
        self,
        x: Float[Array, "rows 1 width"],
        mask: Bool[Array, "rows 1"],
        position: Int[Array, ""],
        cache: KeysAndValues,
        threshold: Float[Array, ""] | float,
    ) -> Extended:
        """Run the tokens at `position`, and add their keys and values to the cache."""
        if self.stack.config.tied:
            states, depth, new = self._run_tied(x, mask, position, cache, threshold)
        else:
            states, depth, new = self._run_untied(x, mask, position, cache)
        if self.stack.final_norm is not None:
            states = self.kernels(mask).map(self.stack.final_norm, states)
        return Extended(
            states, depth, _insert(cache, tuple(x.swapaxes(0, 1) for x in new), position)
        )

    def _run_tied(
        self,
        x: States,
        mask: Bool[Array, "rows 1"],
        position: Int[Array, ""],
        cache: KeysAndValues,
        threshold: Float[Array, ""] | float,
    ) -> tuple[States, Int[Array, "rows 1"], KeysAndValues]:
        block, steps = self.stack.blocks[0], self.stack.config.steps

        def run_block(step: Step, _: None) -> tuple[States, None, KeysAndValues]:
            h, new = _run_block(block, step, position, cache, self.sources[0])
            return h, None, new

        looped = self.stack.loop(
            run_block, x, mask, steps=steps, threshold=threshold, kernels=self.kernels
        )
        # At every step deeper than a token went, later tokens see its output.
        frozen = block.remember(looped.output, self.kernels(mask & (looped.depth < steps)))[:2]
        halted = (jnp.arange(steps)[:, None, None] >= looped.depth[None])[..., None, None]
        new = jax.tree.map(lambda a, b: jnp.where(halted, a[None], b), frozen, looped.records)
        return looped.output, looped.depth, new

    def _run_untied(
        self, x: States, mask: Bool[Array, "rows 1"], position: Int[Array, ""], cache: KeysAndValues
    ) -> tuple[States, Int[Array, "rows 1"], KeysAndValues]:
        live, by_step = self.kernels(mask), []
        for number, block in enumerate(self.stack.blocks):
            step = Step(jnp.asarray(number), x, x, live, mask)
            x, new = _run_block(block, step, position, cache, self.sources[number])
            by_step.append(new)
        return x, jnp.where(mask, len(by_step), 0), jax.tree.map(lambda *x: jnp.stack(x), *by_step)


def _run_block(
    block: Block, step: Step, position: Int[Array, ""], cache: KeysAndValues, source: Memory
) -> tuple[States, KeysAndValues]:
    new = block.remember(step.s, step.live)[:2]
    keys, values = _insert(tuple(x[:, step.number] for x in cache), new, position)
    own = Memory(keys, values, jnp.ones(keys.shape[:2], bool))  # Causality hides the unwritten.
    return block(step.h, own, source, step.live, start=position)[0], new


def _insert(cache: KeysAndValues, new: KeysAndValues, position: Int[Array, ""]) -> KeysAndValues:
    return jax.tree.map(
        lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, position, old.ndim - 3),
        cache,
        new,
    )
