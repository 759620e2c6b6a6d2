"""The decoder, one token at a time, with each row at a position and a step of its own.

A token passes the prelude in `begin`, takes a step of the loop in each `step`, and passes the coda
in `finish`. The tied blocks are the same at every step, so rows at different depths share a pass:
continuous depth-wise batching (Bae et al., 2024).
"""

from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.kernels import Kernels, Live
from sut.kernels.arrays import merge_axes, select_rows
from sut.kernels.attended import Attended, Entries
from sut.model.attention.key_values import CacheView
from sut.model.attention.patterns import Layer
from sut.model.block import States
from sut.model.halting.loop import Step
from sut.model.halting.rules import Halting
from sut.model.halting.step_count import log_steps, step_limits
from sut.model.kv_cache import KVCache, OpenCache, empty_entries, read
from sut.model.outputs import StackOutput
from sut.model.stack import Context, Stack
from sut.model.token_adapters import AtOwnSteps, NeedsOneStepError

Mask = Bool[Array, "rows 1"]
Threshold = Float[Array, ""] | float


class Sources(NamedTuple):
    """For cross-attention. The hypotheses of a slot all read its entries."""

    entries: dict[str, Entries]  # By block. Within one: by any adapter's step, slot and position.
    mask: Bool[Array, "slots length"]


class DecoderState(NamedTuple):
    """All but the cache and the sources describe the token that each row is at."""

    cache: KVCache
    sources: Sources | None
    position: Int[Array, "rows 1"]
    x: Float[Array, "rows 1 width"]  # The input of the loop.
    halting: Halting
    depth: Int[Array, "rows 1"]
    looping: Mask  # Whether it has yet to halt.


class CachedDecoder:
    """Gives what the stack gives on the whole target. A slot is `copies` consecutive rows."""

    def __init__(self, stack: Stack, kernels: Kernels, threshold: Threshold, copies: int) -> None:
        self.stack, self.kernels, self.threshold, self.copies = stack, kernels, threshold, copies
        self.config = stack.config

    def empty(self, slots: int, positions: int, source_length: int | None) -> DecoderState:
        config, rows, sources = self.config, slots * self.copies, None
        if source_length is not None:
            entries = {
                name: empty_entries(config, readings * slots * source_length)
                for name, readings in self._source_readings().items()
            }
            sources = Sources(entries, jnp.zeros((slots, source_length), bool))
        x, zeros = jnp.zeros((rows, 1, config.width)), jnp.zeros((rows, 1), int)
        cache = KVCache.empty(config, rows, positions)
        return DecoderState(cache, sources, zeros, x, self.stack.loop.begin(x), zeros, zeros > 0)

    def with_sources(
        self, state: DecoderState, slots: Int[Array, " batch"], source: StackOutput
    ) -> DecoderState:
        """Each of `slots` gets a row of the encoder's output, unless it is out of range."""
        assert state.sources
        (count, length), entries = state.sources.mask.shape, dict(state.sources.entries)
        by_block = self.stack.project_source_kv(source, self.kernels)
        for name, readings in self._source_readings().items():
            step = jnp.arange(readings)
            keys, values, mask, _ = merge_axes(jax.vmap(by_block[name])(step), 2)
            first = (step[:, None] * count + slots[None]).reshape(-1, 1) * length
            entry = first + jnp.arange(length)[None]
            entries[name] = self.kernels(mask).store(entries[name], entry, (keys, values))
        mask = state.sources.mask.at[slots].set(source.mask, mode="drop")
        return state._replace(sources=Sources(entries, mask))

    def with_prompts(
        self,
        state: DecoderState,
        slots: Int[Array, " batch"],
        x: States,
        mask: Bool[Array, "batch length"],
    ) -> tuple[DecoderState, Int[Array, "batch length"]]:
        """The same for the prompts of a decoder-only model, read in one pass. With their depths."""
        stack, config, cache = self.stack, self.config, state.cache
        limits = step_limits(config, mask, causal=True)
        context = Context(mask, self.kernels, self.threshold, limits, {}, records_kv=True)
        _, looped, records = stack.forward(x, context)
        row, position = slots[:, None] * self.copies, jnp.arange(mask.shape[1])[None]
        for name, first in stack.first_layers().items():
            steps, kv = len(records[name][0]), merge_axes(records[name], 2)
            step = jnp.arange(steps).repeat(len(mask))[:, None]
            live = self.kernels(jnp.tile(looped.depth, (steps, 1)) > step)
            layer, rows = first + step * config.group, jnp.tile(row, (steps, 1))
            cache = cache.stored(kv, layer, rows, position, live)
        cache = self._with_halted(cache, looped.s, looped.depth, mask, row, position, None)
        rows = row + jnp.arange(self.copies)[None]
        cache = cache._replace(
            writer=cache.writer.at[rows].set(row[..., None], mode="drop"),
            depth=cache.depth.at[rows, : mask.shape[1]].set(looped.depth[:, None], mode="drop"),
        )
        return state._replace(cache=cache), looped.depth

    def begin(
        self, state: DecoderState, x: States, position: Int[Array, "rows 1"], mask: Mask
    ) -> DecoderState:
        """The rows of `mask` start on new tokens, whose embeddings are `x`."""
        state = state._replace(position=jnp.where(mask, position, state.position))
        context, cache = self._context(state, mask)
        x, _ = self.stack.run_once("prelude", x, context)
        new = (x, self.stack.loop.begin(x), 0 * state.depth)
        x, halting, depth = select_rows(mask, new, (state.x, state.halting, state.depth))
        looping = state.looping | mask
        return state._replace(cache=cache.cache, x=x, halting=halting, depth=depth, looping=looping)

    def step(self, number: Int[Array, ""] | int, state: DecoderState) -> DecoderState:
        """One pass for the rows that are looping. An untied stack takes all its layers in one.

        Unless the decoder `mixes_steps`, they must all be at step `number`.
        """
        return self._step(None if self.mixes_steps else jnp.asarray(number), state)

    def _step(self, number: Int[Array, ""] | None, state: DecoderState) -> DecoderState:
        stack, old, mask = self.stack, state.halting, state.looping
        context, cache = self._context(state, mask)
        if not self.config.tied:
            h, _, depth, *_ = stack.run_untied(state.x, context)
            halting, depth = old._replace(h=h, s=h), jnp.where(mask, depth, state.depth)
            return state._replace(
                cache=cache.cache, halting=halting, depth=depth, looping=mask & False
            )
        live = self._live(mask, state.depth if number is None else None)
        step = Step(state.depth if number is None else number, old.h, old.s, live, mask)
        h, *_ = stack.step(state.x, context, step, dict.fromkeys(stack.named("group")))
        halting, depth = stack.loop.advance(old, h, self.kernels(mask)), state.depth + mask
        looping = mask & ~stack.loop.has_halted(halting, self.threshold) & (depth < context.limits)
        return state._replace(cache=cache.cache, halting=halting, depth=depth, looping=looping)

    def finish(
        self, state: DecoderState, mask: Mask
    ) -> tuple[Float[Array, "rows 1 width"], DecoderState]:
        """The stack's output for the rows of `mask`, whose tokens have halted."""
        stack, cache, s = self.stack, state.cache, state.halting.s
        row = jnp.arange(len(mask))[:, None]
        if stack.injection and self.config.tied:
            s = stack.injection.apply(s, state.x, self.kernels(mask))
        own_steps = state.depth if self.mixes_steps else None
        cache = self._with_halted(cache, s, state.depth, mask, row, state.position, own_steps)
        context, open_cache = self._context(state._replace(cache=cache), mask)
        states, _ = stack.run_coda(stack.loop.rule.output(state.halting), context)
        is_new = mask & (jnp.arange(cache.writer.shape[1])[None] == state.position)
        writer = jnp.where(is_new, row, cache.writer)
        depth = jnp.where(is_new, state.depth, cache.depth)
        return states, state._replace(cache=KVCache(open_cache.cache.entries, writer, depth))

    @cached_property
    def mixes_steps(self) -> bool:
        """Whether rows at different steps can share a pass. Only some adapters rule that out."""
        if self.stack.adapters:
            source_length = 1 if self.stack.blocks[0].cross_attention else None
            try:
                jax.eval_shape(lambda: self._step(None, self.empty(1, 1, source_length)))
            except NeedsOneStepError:
                return False
        return self.config.tied

    def _context(self, state: DecoderState, mask: Mask) -> tuple[Context, OpenCache]:
        config, position, source_kv = self.config, state.position, {}
        if sources := state.sources:
            source_kv = {name: partial(self._source, sources, name) for name in sources.entries}
        limits = log_steps(position + 1, config.steps) if config.log_steps else config.steps
        cache = OpenCache(config, state.cache, position)
        context = Context(mask, self.kernels, self.threshold, limits, source_kv)
        return context._replace(cache=cache, position=position), cache

    def _live(self, mask: Array, own_steps: Array | None) -> Live:
        if own_steps is None or not self.stack.adapters:
            return self.kernels(mask)
        return AtOwnSteps.of(self.kernels(mask), own_steps)

    def _with_halted(
        self,
        cache: KVCache,
        s: States,
        depth: Int[Array, "batch length"],
        mask: Bool[Array, "batch length"],
        row: Int[Array, "batch 1"],
        position: Int[Array, "#batch length"],
        own_steps: Int[Array, "batch length"] | None,
    ) -> KVCache:
        """A token's last keys and values come from its output, at the first step that it skips."""
        stack, config = self.stack, self.config
        if not config.tied or not (config.halting or config.log_steps):
            return cache

        def stored(cache: KVCache, step: Layer, chosen: Array) -> KVCache:
            live = self._live(mask & chosen, own_steps)
            for index, block in enumerate(stack.group_at(step).values()):
                kv = block.new_kv(s, live, position[:, :1])
                layer = config.prelude + depth * config.group + index
                cache = cache.stored(kv[:2], layer, row, position, live)
            return cache

        if own_steps is not None or not stack.adapters:
            return stored(cache, depth, depth < config.steps)
        return jax.lax.fori_loop(1, config.steps, lambda n, old: stored(old, n, depth == n), cache)

    def _source_readings(self) -> dict[str, int]:
        """How many sets of keys and values each block makes of the source."""
        adapted = self.stack.named("group") if self.stack.adapters else {}
        return {x: self.config.steps if x in adapted else 1 for x in self.stack.first_layers()}

    def _source(self, sources: Sources, name: str, step: Layer) -> CacheView:
        (slots, length), cache = sources.mask.shape, sources.entries[name]
        slot = jnp.arange(slots * self.copies)[:, None] // self.copies
        reading = step if self._source_readings()[name] > 1 else 0
        entries = (reading * slots + slot) * length + jnp.arange(length)[None]
        mask = sources.mask.repeat(self.copies, 0)
        in_cache = Attended(cache[0], cache[1], mask, entries=entries)
        return CacheView((entries, mask), lambda address: read(cache, *address), in_cache)
