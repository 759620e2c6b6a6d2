"""What the attention kernels share: reading queries and keys, and which of them meet.

A query is a pair of a live token and one of its experts. Pairs are numbered in the order of the
live tokens, so those of a sequence are consecutive, and a tile of them wastes no row on the dead.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sut.kernels.gpu.blocks import Block, Scalar, Vector, load_rows
from sut.kernels.gpu.tuning import MIN_PRODUCT_SIDE, power_of_two
from sut.kernels.hashing import threshold


class Inputs(NamedTuple):
    """Arrays outside a kernel, and pointers to them within. Those with a default may be absent."""

    queries: Any  # [batch, length, k, heads, head_dim]
    key: Any  # [batch, positions, kv_heads, head_dim], or a cache's [entries, kv_heads, head_dim]
    value: Any  # Within a kernel, a tuple's `values` is taken.
    mask: Any  # [batch, positions]
    order: Any  # [batch × length], with the live tokens first
    before: Any  # [batch × length + 1], the live tokens before each
    start: Any  # [batch, 1], the position of each sequence's first query
    length: Any
    positions: Any
    pairs: Any  # batch × length × k
    unpadded: Any = None  # [batch], how many keys come before the first that is masked
    documents: Any = None  # [batch, positions, 2], where each position's own starts and stops
    relative: Any = None  # [heads, head_dim, offsets]
    seeds: Any = None  # [batch, length]
    entries: Any = None  # [batch, positions]


@dataclass(frozen=True)
class Shape:
    k: int
    heads: int
    kv_heads: int
    head_dim: int
    reach: int  # Of the relative term.
    causal: bool
    window: int | None
    dropout: float
    precision: str
    rows: int  # The queries of a tile.
    columns: int  # The keys of a block.
    is_short: bool  # Whether one block holds all keys.

    @property
    def dims(self) -> int:
        return max(MIN_PRODUCT_SIDE, power_of_two(self.head_dim))

    @property
    def offsets(self) -> int:
        return max(MIN_PRODUCT_SIDE, power_of_two(2 * self.reach + 1))

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def scale_in_bits(self) -> float:
        """The device's exponential has the base 2."""
        return self.scale * math.log2(math.e)

    @property
    def threshold(self) -> int:
        return threshold(self.dropout)


class Head(NamedTuple):
    """One head of one sequence."""

    sequence: Any
    number: Any
    first_pair: Any
    stop_pair: Any


class Tile(NamedTuple):
    """Some queries. Each member has one entry for each."""

    q: Any
    row: Any  # In `queries`, seen as rows of `head_dim`.
    exists: Any
    position: Any
    noise: Any  # Its part of the dropout hash.
    place: Any  # In an array of `[heads, pairs]`.


@triton.jit
def find_head(given: Inputs, index: Scalar, S: tl.constexpr) -> Head:
    sequence = index // S.heads
    first = tl.load(given.before + sequence * given.length)
    stop = tl.load(given.before + (sequence + 1) * given.length)
    return Head(sequence, index % S.heads, first * S.k, stop * S.k)


@triton.jit
def load_tile(given: Inputs, head: Head, first: Scalar, stop: Scalar, S: tl.constexpr) -> Tile:
    pair = first + tl.arange(0, S.rows)
    exists, slot = pair < stop, pair % S.k
    token = tl.load(given.order + pair // S.k, exists, head.sequence * given.length)
    row = (token * S.k + slot) * S.heads + head.number
    noise = tl.zeros([S.rows], tl.uint32)
    if given.seeds is not None:  # The counter is that of `sut.model.dropout`.
        counter = (head.number * S.k + slot) * given.positions
        noise = tl.load(given.seeds + token) + counter.to(tl.uint32) * 0x9E3779B9
    q = load_rows(given.queries, row, exists, 0, S.head_dim, S.dims)
    position = _position(given, head, token)
    return Tile(q, row, exists, position, noise, head.number * given.pairs + pair)


@triton.jit
def load_keys(
    given: Inputs, head: Head, first: Scalar, S: tl.constexpr, MASKED: tl.constexpr
) -> tl.tuple:
    """A block's positions, whether each is real, and their keys and values."""
    position, kv_head = first + tl.arange(0, S.columns), head.number // (S.heads // S.kv_heads)
    entry = head.sequence * given.positions + position
    real = tl.full([S.columns], 1, tl.int1)
    exists = real
    if MASKED:
        exists = position < given.positions
        real = tl.load(given.mask + entry, exists, 0)
    if given.entries is not None:
        entry, exists = tl.load(given.entries + entry, exists, 0), real
    row = entry.to(tl.int64) * S.kv_heads + kv_head
    keys = load_rows(given.key, row, exists, 0, S.head_dim, S.dims)
    values = load_rows(given.value, row, exists, 0, S.head_dim, S.dims)
    return position, real, keys, values


@triton.jit
def load_table(given: Inputs, head: Head, S: tl.constexpr) -> Block:
    dim = tl.arange(0, S.dims)
    row = head.number * S.head_dim + dim
    return load_rows(given.relative, row, dim < S.head_dim, 0, 2 * S.reach + 1, S.offsets)


@triton.jit
def offset_column(query: Block, key: Block, S: tl.constexpr) -> Block:
    """The column of the relative table for these positions."""
    return tl.minimum(tl.maximum(key - query, -S.reach), S.reach) + S.reach


@triton.jit
def hide(
    given: Inputs, head: Head, scores: Block, query: Block, key: Block, real: Block, S: tl.constexpr
) -> Block:
    """Minus infinity where the query at a position does not see the key at another."""
    visible = real
    if S.causal or S.window is not None or given.documents is not None:
        start, stop = _partners(given, head, query, S, True)
        visible = visible & (key >= start) & (key < stop)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def dropped(given: Inputs, x: Block, noise: Block, key: Block, S: tl.constexpr) -> Block:
    """As `sut.kernels.hashing.survives`. The caller scales the survivors."""
    if given.seeds is not None:
        bits = noise + key.to(tl.uint32) * 0x9E3779B9
        x = tl.where((bits ^ (bits >> 15)) * 0x85EBCA6B >= S.threshold, x, 0)
    return x


class Span(NamedTuple):
    """The blocks that a program visits. A run of `inner` ones needs no mask, unlike the `outer`."""

    start: Any
    inner_start: Any
    inner_stop: Any
    outer: Any


@triton.jit
def key_span(given: Inputs, head: Head, first_pair: Scalar, S: tl.constexpr) -> Span:
    """The keys that a tile of queries sees."""
    last_pair = tl.minimum(first_pair + S.rows, head.stop_pair) - 1
    first = _position(given, head, tl.load(given.order + first_pair // S.k))
    last = _position(given, head, tl.load(given.order + last_pair // S.k))
    start, inner_stop = _partners(given, head, first, S, True)
    inner_start, stop = _partners(given, head, last, S, True)
    inner_stop = tl.minimum(inner_stop, _unpadded(given, head))
    stop = tl.minimum(stop, given.positions)
    return _span(start // S.columns * S.columns, stop, inner_start, inner_stop, S.columns)


@triton.jit
def query_span(given: Inputs, head: Head, first: Scalar, S: tl.constexpr) -> Span:
    """The pairs that see a block of keys."""
    start, inner_stop = _partners(given, head, first, S, False)
    last = tl.minimum(first + S.columns, given.positions) - 1
    inner_start, stop = _partners(given, head, last, S, False)
    inner_stop = tl.where(first + S.columns <= _unpadded(given, head), inner_stop, 0)
    return _span(
        _pair_at(given, head, start, S),
        _pair_at(given, head, stop, S),
        _pair_at(given, head, inner_start, S),
        _pair_at(given, head, inner_stop, S),
        S.rows,
    )


@triton.jit
def outer_block(span: Span, number: Scalar, SIZE: tl.constexpr) -> Scalar:
    first = span.start + number * SIZE
    return tl.where(first < span.inner_start, first, first + span.inner_stop - span.inner_start)


@triton.jit
def _span(
    start: Scalar, stop: Scalar, inner_start: Scalar, inner_stop: Scalar, SIZE: tl.constexpr
) -> Span:
    blocks = tl.cdiv(tl.maximum(stop - start, 0), SIZE)
    skipped = tl.minimum(tl.cdiv(inner_start - start, SIZE), blocks)
    inner = tl.maximum((inner_stop - start) // SIZE - skipped, 0)
    return Span(start, start + skipped * SIZE, start + (skipped + inner) * SIZE, blocks - inner)


@triton.jit
def _partners(
    given: Inputs, head: Head, position: Vector, S: tl.constexpr, IS_QUERY: tl.constexpr
) -> tl.tuple:
    """The range of the keys that a query sees, or of the queries that see a key.

    Neither end falls as the position rises, so the ends of a block speak for all of it.
    """
    start, stop = position * 0, position * 0 + 2**30
    if given.documents is not None:
        bounds = given.documents + 2 * (head.sequence * given.positions + position)
        start, stop = tl.load(bounds), tl.load(bounds + 1)
    if S.window is not None:
        start = tl.maximum(start, position - S.window)
        stop = tl.minimum(stop, position + S.window + 1)
    if S.causal and IS_QUERY:
        stop = position + 1
    elif S.causal:
        start = position
    return start, stop


@triton.jit
def _position(given: Inputs, head: Head, token: Vector) -> Vector:
    return token - head.sequence * given.length + tl.load(given.start + head.sequence)


@triton.jit
def _pair_at(given: Inputs, head: Head, position: Scalar, S: tl.constexpr) -> Scalar:
    """The first pair at this position or after it."""
    start = tl.load(given.start + head.sequence)
    token = tl.minimum(tl.maximum(position - start, 0), given.length)
    return tl.load(given.before + head.sequence * given.length + token) * S.k


@triton.jit
def _unpadded(given: Inputs, head: Head) -> Scalar:
    count = head.sequence * 0
    if given.unpadded is not None:
        count = tl.load(given.unpadded + head.sequence)
    return count
