"""What the model hands to an attention kernel, besides the queries."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from sut.kernels.hashing import Seeds

Queries = Float[Array, "batch length k heads head_dim"]
Entries = tuple[Float[Array, "*entries kv_heads head_dim"], ...]  # Keys and values.
Start = Int[Array, ""] | Int[Array, "batch 1"] | int


class Attended(NamedTuple):
    """What the queries of each sequence attend to.

    With fewer heads than the queries, each serves a run of consecutive query heads.
    """

    keys: Float[Array, "*entries kv_heads head_dim"]  # By sequence and position, or a KV cache.
    values: Float[Array, "*entries kv_heads head_dim"]
    mask: Bool[Array, "batch positions"]
    relative: Float[Array, "heads head_dim offsets"] | None = None
    entries: Int[Array, "batch positions"] | None = None  # Where the cache has each position.
    # Geometric attention in place of the softmax: each query's terms for its right and its left.
    directions: Float[Array, "batch length 2 heads"] | None = None
    # In self-attention, a token sees only its own document. The numbers never fall along a row.
    documents: Int[Array, "batch positions"] | None = None

    def check(self, queries: tuple[int, ...], tokens: tuple[int, ...]) -> None:
        """For kernels, given the shapes of the queries and of the mask of live tokens."""
        keys = (*self.mask.shape, self.keys.shape[-2], queries[4])
        if queries[:2] != tokens or len(self.mask) != tokens[0] or queries[3] % keys[2]:
            raise ValueError(f"queries of {queries} do not fit {tokens} tokens and {keys}")
        for x in (self.keys, self.values):
            if x.shape != (keys if self.entries is None else (len(x), *keys[2:])):
                raise ValueError(f"keys or values of {x.shape} do not fit {keys}")


class AttentionOptions(NamedTuple):
    start: Start = 0  # The position of the first query. With a KV cache, each sequence has its own.
    causal: bool = False
    window: int | None = None  # A query sees only the keys within so many positions of its own.
    dropout: float = 0.0
    seeds: Seeds | None = None  # One for each query. Without them, nothing is dropped.
