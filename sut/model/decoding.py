"""The decoder, one token at a time, with a KV cache for each block that it passes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.kernels import Kernels, select_kernels
from sut.kernels.arrays import merge_axes
from sut.kernels.attended import Attended
from sut.model.attention.key_values import CacheView, KeyValues
from sut.model.attention.patterns import Layer
from sut.model.block import States
from sut.model.halting.loop import Looped
from sut.model.halting.step_count import log_steps, step_limits
from sut.model.kv_cache import KVCache
from sut.model.outputs import StackOutput
from sut.model.stack import Context, Records, SourceKV, Stack

# The keys and values of new tokens.
_Entry = tuple[Float[Array, "*layers rows length heads head_dim"], ...]


class Extended(NamedTuple):
    states: Float[Array, "rows 1 width"]
    depth: Int[Array, "rows 1"]
    cache: KVCache


class CachedDecoder:
    """Decodes incrementally, with the same results as the stack on the whole target.

    Each source has `copies` consecutive hypotheses. With no source, there are `copies` in all.
    """

    def __init__(
        self,
        stack: Stack,
        source: StackOutput | None,
        copies: int = 1,
        kernels: Kernels | None = None,
    ) -> None:
        self.stack, self._has_prompts = stack, source is None
        self.kernels = kernels or select_kernels(stack.config.kernels)
        self.rows = jnp.arange(copies * (len(source.mask) if source else 1))

        self.sources = {
            name: partial(_shared, kv, self.rows // copies)
            for name, kv in stack.project_source_kv(source, self.kernels).items()
        }

    def empty_cache(self, positions: int) -> KVCache:
        config, rows = self.stack.config, len(self.rows)
        shape = (positions, config.layers, rows, *config.attention.kv_shape)
        return KVCache((jnp.zeros(shape, config.dtype),) * 2, jnp.zeros((rows, positions), int))

    def extend(
        self,
        x: Float[Array, "rows 1 width"],
        mask: Bool[Array, "rows 1"],
        position: Int[Array, ""],
        cache: KVCache,
        threshold: Float[Array, ""] | float,
    ) -> Extended:
        """Run the tokens at `position`, and add their keys and values to the cache."""
        config = self.stack.config
        limits = log_steps(position + 1, config.steps) if config.log_steps else config.steps
        context = self._context(mask, threshold, limits)._replace(cache=cache, position=position)
        states, looped, records = self.stack.forward(x, context)
        new = jax.tree.map(lambda x: x[:, :, 0], self._by_layer(looped, records, context))
        writer = self.rows
        if self._has_prompts:  # A sequence still inside its prompt keeps its prefilled entry.
            is_live = mask[None, :, :, None]
            new = jax.tree.map(
                lambda x, old: jnp.where(is_live, x, old[position]), new, cache.entries
            )
            writer = jnp.where(mask[:, 0], writer, cache.writer[:, position])
        entries = jax.tree.map(lambda old, x: old.at[position].set(x), cache.entries, new)
        cache = KVCache(entries, cache.writer.at[:, position].set(writer))
        return Extended(states, looped.depth, cache)

    def prefill(
        self,
        x: States,
        mask: Bool[Array, "batch length"],
        positions: int,
        threshold: Float[Array, ""] | float,
    ) -> tuple[KVCache, Int[Array, "batch length"]]:
        """For a decoder-only model: the cache and the depths after one pass over the prompts."""
        batch, length = mask.shape
        context = self._context(mask, threshold, step_limits(self.stack.config, mask, causal=True))
        _, looped, records = self.stack.forward(x, context)
        copies, empty = len(self.rows) // batch, self.empty_cache(positions)
        entries = jax.tree.map(
            lambda old, new: old.at[:length, :, ::copies].set(jnp.moveaxis(new, 2, 0)),
            empty.entries,
            self._by_layer(looped, records, context),
        )
        first_copy = self.rows // copies * copies
        return KVCache(entries, empty.writer + first_copy[:, None]), looped.depth

    def _context(
        self,
        mask: Bool[Array, "rows length"],
        threshold: Float[Array, ""] | float,
        limits: Int[Array, "*#tokens"] | int,
    ) -> Context:
        return Context(mask, self.kernels, threshold, limits, self.sources, records_kv=True)

    def _by_layer(self, looped: Looped, records: Records, context: Context) -> _Entry:
        """The new cache entries. At the steps after a token halted, they come from its output."""
        stack, steps = self.stack, self.stack.config.steps
        halted = (jnp.arange(steps)[:, None, None] >= looped.depth[None])[..., None, None]

        def filled(name: str, last: KeyValues) -> _Entry:
            return jax.tree.map(lambda a, b: jnp.where(halted, a[None], b), last[:2], records[name])

        group = [records[name] for name in stack.named("group")]
        if stack.config.tied:
            by_block = [filled(*last) for last in self._of_halted(looped, context).items()]
            group = [merge_axes(jax.tree.map(lambda *x: jnp.stack(x, 1), *by_block), 2)]
        prelude, coda = ([records[name] for name in stack.named(x)] for x in ("prelude", "coda"))
        return jax.tree.map(lambda *x: jnp.concatenate(x), *prelude, *group, *coda)

    def _of_halted(self, looped: Looped, context: Context) -> dict[str, KeyValues]:
        """By block. A token's last key and value are those of the first step that it skips."""
        stack, steps = self.stack, self.stack.config.steps

        def project(step: Layer, chosen: Array, old: dict[str, KeyValues]) -> dict[str, KeyValues]:
            live = self.kernels(context.mask & chosen)
            return {
                name: block.project_kv(looped.s, live, old[name], context.position)
                for name, block in stack.group_at(step).items()
            }

        blocks = stack.named("group").items()
        empty = {name: block.self_attention.empty_kv(context.mask) for name, block in blocks}
        if not stack.adapters:
            return project(0, looped.depth < steps, empty)
        return jax.lax.fori_loop(1, steps, lambda n, old: project(n, looped.depth == n, old), empty)


def _shared(source_kv: SourceKV, sources: Int[Array, " rows"], step: Layer) -> CacheView:
    """Each hypothesis reads its source's keys and values, which are never copied."""
    memory = source_kv(step)
    positions = memory.mask.shape[1]
    entries = sources[:, None] * positions + jnp.arange(positions)[None]
    keys, values = merge_axes(memory[:2], 2)
    in_cache = Attended(keys, values, memory.mask[sources], entries=entries)
    return CacheView(sources, lambda rows: jax.tree.map(lambda x: x[rows], memory), in_cache)
