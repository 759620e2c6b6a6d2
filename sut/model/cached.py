"""The decoder, one token at a time, with a key and value cache for each step of the loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.kernels import Kernels, select_kernels
from sut.model.attention import Lookup, Memory
from sut.model.block import States
from sut.model.halting import Step
from sut.model.stack import Stack, StackOutput

# A new token's key and value.
_Entry = tuple[Float[Array, "*steps rows 1 heads head_dim"], ...]


class Cache(NamedTuple):
    """Entries never move. When a beam is reordered, only the note of who wrote them does."""

    entries: tuple[Float[Array, "positions steps rows heads head_dim"], ...]  # Keys and values.
    writer: Int[Array, "rows positions"]  # The row whose entry each row sees at each position.

    def reordered(self, rows: Int[Array, " rows"]) -> "Cache":
        return self._replace(writer=self.writer[rows])


class Extended(NamedTuple):
    states: Float[Array, "rows 1 width"]
    depth: Int[Array, "rows 1"]
    cache: Cache


class CachedDecoder:
    """Gives what the stack gives on the whole target. Each source has `copies` rows in a row."""

    def __init__(
        self, stack: Stack, source: StackOutput, copies: int = 1, kernels: Kernels | None = None
    ) -> None:
        self.stack = stack
        self.kernels = kernels or select_kernels(stack.config.kernels)
        self.rows = jnp.arange(len(source.mask) * copies)
        live = self.kernels(source.mask)

        def shared(memory: Memory | None) -> Lookup:
            return Lookup(self.rows // copies, lambda row: jax.tree.map(lambda x: x[row], memory))

        self.sources = [
            shared(block.remember_source(source.states, live)) for block in stack.blocks
        ]

    def empty_cache(self, positions: int) -> Cache:
        config, rows = self.stack.config, len(self.rows)
        shape = (positions, config.steps, rows, config.attention.heads, config.attention.head_dim)
        return Cache((jnp.zeros(shape, config.dtype),) * 2, jnp.zeros((rows, positions), int))

    def extend(
        self,
        x: Float[Array, "rows 1 width"],
        mask: Bool[Array, "rows 1"],
        position: Int[Array, ""],
        cache: Cache,
        threshold: Float[Array, ""] | float,
    ) -> Extended:
        """Run the tokens at `position`, and add their keys and values to the cache."""
        if self.stack.config.tied:
            states, depth, new = self._run_tied(x, mask, position, cache, threshold)
        else:
            states, depth, new = self._run_untied(x, mask, position, cache)
        if self.stack.final_norm is not None:
            states = self.kernels(mask).update(self.stack.final_norm, states)
        entries = jax.tree.map(lambda old, x: old.at[position].set(x[:, :, 0]), cache.entries, new)
        return Extended(states, depth, Cache(entries, cache.writer.at[:, position].set(self.rows)))

    def _run_tied(
        self,
        x: States,
        mask: Bool[Array, "rows 1"],
        position: Int[Array, ""],
        cache: Cache,
        threshold: Float[Array, ""] | float,
    ) -> tuple[States, Int[Array, "rows 1"], _Entry]:
        steps = self.stack.config.steps

        def run_block(step: Step, _: None) -> tuple[States, None, _Entry]:
            h, new = self._run_block(0, step, position, cache)
            return h, None, new

        looped = self.stack.loop(
            run_block, x, mask, steps=steps, threshold=threshold, kernels=self.kernels
        )
        # At every step deeper than a token went, later tokens see its output.
        early = self.kernels(mask & (looped.depth < steps))
        frozen = self.stack.blocks[0].remember(looped.output, early)[:2]
        halted = (jnp.arange(steps)[:, None, None] >= looped.depth[None])[..., None, None]
        new = jax.tree.map(lambda a, b: jnp.where(halted, a[None], b), frozen, looped.records)
        return looped.output, looped.depth, new

    def _run_untied(
        self, x: States, mask: Bool[Array, "rows 1"], position: Int[Array, ""], cache: Cache
    ) -> tuple[States, Int[Array, "rows 1"], _Entry]:
        live, by_step = self.kernels(mask), []
        for number in range(len(self.stack.blocks)):
            step = Step(jnp.asarray(number), x, x, live, mask)
            x, new = self._run_block(number, step, position, cache)
            by_step.append(new)
        return x, jnp.where(mask, len(by_step), 0), jax.tree.map(lambda *x: jnp.stack(x), *by_step)

    def _run_block(
        self, index: int, step: Step, position: Int[Array, ""], cache: Cache
    ) -> tuple[States, _Entry]:
        block, places = self.stack.blocks[index], jnp.arange(cache.writer.shape[1])[None]
        new = block.remember(step.s, step.live)[:2]

        def fetch(address: tuple[Int[Array, "groups positions"], _Entry]) -> Memory:
            writer, new = address
            is_new = (places == position)[..., None, None]
            keys, values = (
                jnp.where(is_new, x, old.at[places, step.number, writer].get(mode="clip"))
                for x, old in zip(new, cache.entries, strict=True)
            )
            return Memory(keys, values, jnp.ones(writer.shape, bool))  # Causality hides the rest.

        own = Lookup((cache.writer, new), fetch)
        return block(step.h, own, self.sources[index], step.live, start=position)[0], new
