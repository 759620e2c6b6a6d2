"""The keys and values that attention reads: whole, in part, or on demand."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels.attended import Attended, Start


class KeyValues(NamedTuple):
    """The keys and values of whole sequences."""

    keys: Float[Array, "batch positions heads head_dim"]
    values: Float[Array, "batch positions heads head_dim"]
    mask: Bool[Array, "batch positions"]
    documents: Int[Array, "batch positions"] | None = None  # Of a packed row, in self-attention.


class KeyValueSlice(NamedTuple):
    """The keys and values at some positions of a sequence."""

    memory: KeyValues
    places: Int[Array, "batch positions"]
    length: Int[Array, " batch"]  # Of the whole sequence.
    layer: Int[Array, " batch"] | None = None  # In decoding, where rows are at different steps.


class CacheView(NamedTuple):
    """Keys and values that are fetched only for live tokens, as `fetch(addresses)`."""

    addresses: PyTree
    fetch: Callable[[Any], KeyValues | KeyValueSlice]
    in_cache: Attended | None = None  # The same, for a kernel that reads a KV cache in place.
    start: Start = 0  # Where the query stands among those.
