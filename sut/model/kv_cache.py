"""The keys and values of the tokens decoded so far, for each layer that they passed."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from sut.kernels.arrays import merge_axes
from sut.kernels.attended import Attended
from sut.model.attention.key_values import CacheView, KeyValues, KeyValueSlice
from sut.model.attention.patterns import Layer


class KVCache(NamedTuple):
    """Entries never move. When a beam is reordered, only `writer` changes."""

    entries: tuple[Float[Array, "positions layers batch heads head_dim"], ...]  # Keys and values.
    writer: Int[Array, "batch positions"]  # Whose entry each sequence sees at each position.

    def reordered(self, order: Int[Array, " batch"]) -> "KVCache":
        return self._replace(writer=self.writer[order])

    def view(
        self, new: KeyValues, layer: Layer, position: Int[Array, ""] | int, reach: int | None
    ) -> CacheView:
        """What the tokens at `position` attend to in one layer: the cache, and their `new` entry.

        A sparse pattern that looks back only `reach` positions reads no more than those.
        """
        positions = self.writer.shape[1]
        is_slice = reach is not None and reach < positions
        places = position - jnp.arange(reach + 1) if reach and is_slice else jnp.arange(positions)

        def fetch(address: tuple[Int[Array, "groups places"], PyTree]) -> KeyValues | KeyValueSlice:
            writer, new = address
            place = jnp.broadcast_to(places[None], writer.shape)
            is_new = (place == position)[..., None, None]
            keys, values = (
                jnp.where(is_new, x, old.at[place, layer, writer].get(mode="clip"))
                for x, old in zip(new, self.entries, strict=True)
            )
            kv = KeyValues(keys, values, place >= 0)  # The causal mask hides later positions.
            return KeyValueSlice(kv, place, place[:, 0] + 1) if is_slice else kv

        if is_slice:
            return CacheView((self.writer[:, places], new[:2]), fetch)
        layers, batch = self.entries[0].shape[1:3]
        entries = (places[None] * layers + layer % layers) * batch + self.writer
        written = jnp.broadcast_to(places[None] <= position, entries.shape)
        keys, values = merge_axes(self.entries, 3)
        in_cache = Attended(keys, values, written, entries=entries, newest=new[:2])
        return CacheView((self.writer, new[:2]), fetch, in_cache)
