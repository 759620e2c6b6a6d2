"""The decoder, one token at a time, with a key and value cache for each block that it passes."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.kernels import Kernels, Live, select_kernels
from sut.kernels.interface import merge_axes
from sut.model.block import Block, States
from sut.model.halting import Step
from sut.model.memory import Excerpt, Lookup, Memory
from sut.model.patterns import Layer
from sut.model.stack import Stack, StackOutput
from sut.model.step_count import log_steps

# A new token's key and value.
_Entry = tuple[Float[Array, "*layers rows 1 heads head_dim"], ...]


class Cache(NamedTuple):
    """Entries never move. When a beam is reordered, only the note of who wrote them does."""

    entries: tuple[Float[Array, "positions layers rows heads head_dim"], ...]  # Keys and values.
    writer: Int[Array, "rows positions"]  # The row whose entry each row sees at each position.

    def reordered(self, rows: Int[Array, " rows"]) -> "Cache":
        return self._replace(writer=self.writer[rows])


class Extended(NamedTuple):
    states: Float[Array, "rows 1 width"]
    depth: Int[Array, "rows 1"]
    cache: Cache


class _Now(NamedTuple):
    mask: Bool[Array, "rows 1"]
    position: Int[Array, ""]
    cache: Cache


class _Reader(NamedTuple):
    block: Block
    source: Lookup | None


class CachedDecoder:
    """Gives what the stack gives on the whole target.

    Each source has `copies` rows in a row. With no source, there are `copies` rows in all.
    """

    def __init__(
        self,
        stack: Stack,
        source: StackOutput | None,
        copies: int = 1,
        kernels: Kernels | None = None,
    ) -> None:
        self.stack = stack
        self.kernels = kernels or select_kernels(stack.config.kernels)
        self.rows = jnp.arange(copies * (len(source.mask) if source else 1))

        def reader(block: Block) -> _Reader:
            memory = source and block.remember_source(source.states, self.kernels(source.mask))
            return _Reader(block, memory and Lookup(self.rows // copies, partial(_take, memory)))

        self.opening, self.blocks, self.closing = (
            list(map(reader, blocks)) for blocks in (stack.opening, stack.blocks, stack.closing)
        )

    def empty_cache(self, positions: int) -> Cache:
        config, rows = self.stack.config, len(self.rows)
        shape = (positions, config.layers, rows, config.attention.heads, config.attention.head_dim)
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
        config, now = self.stack.config, _Now(mask, position, cache)
        live = self.kernels(mask)
        if config.tied:
            x, first = self._run_row(self.opening, 0, x, x, live, now)
            x, depth, looped = self._run_loop(x, threshold, now)
            x, last = self._run_row(self.closing, -config.closing, x, x, live, now)
            parts = [*first, looped, *last]
        else:
            x, parts = self._run_row(self.blocks, 0, x, x, live, now)
            depth = jnp.where(mask, config.steps, 0)
        if self.stack.final_norm is not None:
            x = live.update(self.stack.final_norm, x)
        new = _joined(parts)
        entries = jax.tree.map(lambda old, x: old.at[position].set(x[:, :, 0]), cache.entries, new)
        return Extended(x, depth, Cache(entries, cache.writer.at[:, position].set(self.rows)))

    def _run_loop(
        self, x: States, threshold: Float[Array, ""] | float, now: _Now
    ) -> tuple[States, Int[Array, "rows 1"], _Entry]:
        config = self.stack.config

        def run_group(step: Step, _: None) -> tuple[States, None, _Entry]:
            layer = config.opening + step.number * config.group
            h, new = self._run_row(self.blocks, layer, step.h, step.s, step.live, now)
            return h, None, _joined(new)

        looped = self.stack.loop(
            run_group,
            x,
            now.mask,
            steps=config.steps,
            threshold=threshold,
            kernels=self.kernels,
            limits=log_steps(now.position + 1, config.steps) if config.log_steps else None,
        )
        # At every step deeper than a token went, later tokens see its output.
        early = self.kernels(now.mask & (looped.depth < config.steps))
        frozen = _joined([_entry(block.remember(looped.output, early)) for block, _ in self.blocks])
        halted = jnp.arange(config.steps)[:, None, None] >= looped.depth[None]
        halted = halted[:, None, :, :, None, None]
        new = jax.tree.map(lambda a, b: jnp.where(halted, a[None], b), frozen, looped.records)
        return looped.output, looped.depth, merge_axes(new, 2)

    def _run_row(
        self, readers: Iterable[_Reader], first: Layer, h: States, s: States, live: Live, now: _Now
    ) -> tuple[States, list[_Entry]]:
        """Only the first block takes its key and value from `s`."""
        entries = []
        for index, (block, source) in enumerate(readers):
            new = block.remember(h if index else s, live)
            own = self._own_memory(new, first + index, now)
            h, _ = block(h, own, source, live, start=now.position, layer=first + index)
            entries.append(_entry(new))
        return h, entries

    def _own_memory(self, new: Memory, layer: Layer, now: _Now) -> Lookup:
        (_, position, cache), reach = now, self.stack.config.attention.reach
        positions = cache.writer.shape[1]
        in_part = reach is not None and reach < positions
        places = position - jnp.arange(reach + 1) if reach and in_part else jnp.arange(positions)

        def fetch(address: tuple[Int[Array, "groups places"], _Entry]) -> Memory | Excerpt:
            writer, new = address
            place = jnp.broadcast_to(places[None], writer.shape)
            is_new = (place == position)[..., None, None]
            keys, values = (
                jnp.where(is_new, x, old.at[place, layer, writer].get(mode="clip"))
                for x, old in zip(new, cache.entries, strict=True)
            )
            memory = Memory(keys, values, place >= 0)  # Causality hides the later ones.
            return Excerpt(memory, place, place[:, 0] + 1) if in_part else memory

        return Lookup((cache.writer[:, places] if in_part else cache.writer, new[:2]), fetch)


def _take(memory: Memory, rows: Int[Array, " groups"]) -> Memory:
    return jax.tree.map(lambda x: x[rows], memory)


def _entry(memory: Memory) -> _Entry:
    return memory.keys[None], memory.values[None]


def _joined(entries: list[_Entry]) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *entries)
