"""Writing to a KV cache and attending to it in place, through `kv_cache.cc`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from sut.kernels.attended import Attended, AttentionOptions, Entries, Queries
from sut.kernels.native.calls import call

_TYPES = (jnp.float32, jnp.bfloat16)


def fits(queries: Queries, attended: Attended, options: AttentionOptions) -> bool:
    is_plain = options.seeds is None and attended.documents is None
    is_ordered = options.causal or attended.directions is None
    return is_plain and is_ordered and queries.shape[1] == 1 and can_store(attended[:2])


def can_store(cache: Entries) -> bool:
    return all(x.size and x.dtype in _TYPES for x in cache)


def attend(
    live: Bool[Array, "batch 1"], queries: Queries, attended: Attended, options: AttentionOptions
) -> Queries:
    """In float32, and with no gradient. Dead tokens' rows of the result are left unwritten."""
    attended.check(queries.shape, live.shape)
    start = jnp.broadcast_to(jnp.asarray(options.start, jnp.int32), live.shape)
    wide, *terms = jax.tree.map(
        lambda x: jnp.asarray(x, jnp.float32), (queries, attended.relative, attended.directions)
    )
    inputs = [live, start, wide, *attended[:3], jnp.asarray(attended.entries, jnp.int32), *terms]
    settings = [options.causal, -1 if options.window is None else options.window]
    return call("cached_attention", inputs, [wide], settings)[0].astype(queries.dtype)


def store(
    live: Bool[Array, "batch length"],
    cache: Entries,
    entries: Int[Array, "batch length"],
    new: Entries,
) -> Entries:
    inputs = [live, entries.astype(jnp.int32), *new, *cache]
    keys, values = call("store", inputs, cache, aliases={4: 0, 5: 1})
    return keys, values
