"""The keys and values of the tokens decoded so far, for each layer that they passed."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from sut.config import ModelConfig
from sut.kernels import Live
from sut.kernels.attended import Attended, Entries
from sut.model.attention.key_values import CacheView, KeyValues, KeyValueSlice
from sut.model.attention.patterns import Layer

Places = Int[Array, "rows positions"]


class KVCache(NamedTuple):
    """Entries are written once and never move. Reordering a beam changes only whose are read."""

    entries: Entries  # By layer, row and position, on one axis.
    writer: Places  # The row whose entries each sequence reads at each position.
    # A token that halted has entries up to the first step that it skipped. Later steps read those.
    depth: Places

    @classmethod
    def empty(cls, config: ModelConfig, rows: int, positions: int) -> "KVCache":
        entries = empty_entries(config, config.layers * rows * positions)
        writer = jnp.broadcast_to(jnp.arange(rows)[:, None], (rows, positions))
        return cls(entries, writer, jnp.zeros((rows, positions), int))

    def entry(self, layer: Layer, row: Array, position: Array) -> Array:
        rows, positions = self.writer.shape
        layers = len(self.entries[0]) // (rows * positions)
        return (layer % layers * rows + row) * positions + position

    def stored(
        self, new: Entries, layer: Layer, row: Array, position: Array, live: Live
    ) -> "KVCache":
        entry = jnp.broadcast_to(self.entry(layer, row, position), live.mask.shape)
        return self._replace(entries=live.store(self.entries, entry, new))

    def reordered(self, order: Int[Array, " rows"]) -> "KVCache":
        return self._replace(writer=self.writer[order], depth=self.depth[order])


class OpenCache:
    """A cache while the token at each row's `position` passes some blocks, which each add to it."""

    def __init__(self, config: ModelConfig, cache: KVCache, position: Int[Array, "rows 1"]) -> None:
        self.config, self.cache, self.position = config, cache, position
        self._row = jnp.arange(len(position))[:, None]

    def store(self, kv: KeyValues, layer: Layer, live: Live) -> None:
        self.cache = self.cache.stored(kv[:2], layer, self._row, self.position, live)

    def view(self, layer: Layer) -> CacheView:
        """A sparse pattern that looks back only `reach` positions reads no more than those."""
        config, position, (_, writer, depth) = self.config, self.position, self.cache
        first, size, reach = 0 * position, writer.shape[1], config.attention.reach
        if reach is not None and reach + 1 < size:
            first, size = jnp.maximum(position - reach, 0), reach + 1
            places = first + jnp.arange(size)[None]
            writer, depth = (jnp.take_along_axis(x, places, axis=1) for x in (writer, depth))
        places, earlier_layer = first + jnp.arange(size)[None], layer
        if config.tied and (config.halting or config.log_steps):
            step = (layer - config.prelude) // config.group
            earlier_layer = layer - jnp.maximum(step - depth, 0) * config.group
        entries = jnp.where(
            places < position,
            self.cache.entry(earlier_layer, writer, places),
            self.cache.entry(layer, self._row, position),
        )
        keys, values = self.cache.entries
        in_cache = Attended(keys, values, places <= position, entries=entries)

        def fetch(address: tuple[Places, Places, Array, Array]) -> KeyValueSlice:
            entries, places, position, layer = address
            kv = read(in_cache[:2], entries, places <= position)
            return KeyValueSlice(kv, places, position[:, 0] + 1, layer[:, 0])

        address = (entries, places, position, jnp.broadcast_to(layer, position.shape))
        return CacheView(address, fetch, in_cache, position - first)


def empty_entries(config: ModelConfig, count: int) -> Entries:
    return tuple(jnp.zeros((count, *config.attention.kv_shape), config.dtype) for _ in range(2))


def read(cache: Entries, entries: Places, mask: Bool[Array, "rows positions"]) -> KeyValues:
    """Outside the mask, an entry may be left from another sequence, so it is read as zeros."""
    entries = jnp.where(mask, entries, len(cache[0]))
    keys, values = (x.at[entries].get(mode="fill", fill_value=0) for x in cache)
    return KeyValues(keys, values, mask)
