"""The keys and values that attention reads: whole, in part, or on demand."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int, PyTree


class Memory(NamedTuple):
    """What a sequence offers to attention."""

    keys: Float[Array, "batch positions heads head_dim"]
    values: Float[Array, "batch positions heads head_dim"]
    mask: Bool[Array, "batch positions"]


class Excerpt(NamedTuple):
    """Some positions of a sequence's memory."""

    memory: Memory
    places: Int[Array, "batch positions"]
    length: Int[Array, " batch"]  # Of the whole sequence.


class Lookup(NamedTuple):
    """A memory that is fetched only for live tokens, as `fetch(their sequences' addresses)`."""

    addresses: PyTree
    fetch: Callable[[Any], Memory | Excerpt]
