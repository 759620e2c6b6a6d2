"""Attention by blocks with a running softmax (Dao, 2023), and its gradient.

No program adds to what another writes, so the results are the same on every run.
"""

import triton
import triton.language as tl

from sut.kernels.gpu.attention_blocks import (
    Head,
    Inputs,
    Tile,
    dropped,
    find_head,
    hide,
    key_span,
    load_keys,
    load_table,
    load_tile,
    offset_column,
    outer_block,
    query_span,
)
from sut.kernels.gpu.blocks import Block, Pointer, Scalar, Vector, load_rows, store_rows


@triton.jit
def attend(given: Inputs, tiles: Scalar, y: Pointer, log_mass: Pointer, S: tl.constexpr) -> None:
    """A program serves a tile of queries. `log_mass` is each softmax's denominator, in bits."""
    head, first_pair = _find_tile(given, tiles, S)
    if first_pair < head.stop_pair:
        tile = load_tile(given, head, first_pair, head.stop_pair, S)
        by_offset, zeros = _by_offset(given, head, tile, S), tl.zeros([S.rows], tl.float32)
        sums = zeros - 1e30, zeros, tl.zeros([S.rows, S.dims], tl.float32)
        if S.is_short:
            sums = _add_keys(given, head, tile, by_offset, 0, sums, S, True)
        else:
            span = key_span(given, head, first_pair, S)
            if given.unpadded is not None:
                for first in range(span.inner_start, span.inner_stop, S.columns):
                    sums = _add_keys(given, head, tile, by_offset, first, sums, S, False)
            for number in range(span.outer):
                first = outer_block(span, number, S.columns)
                sums = _add_keys(given, head, tile, by_offset, first, sums, S, True)
        highest, mass, total = sums
        mass = tl.where(mass == 0, 1, mass)  # A query that sees nothing gets zeros.
        total *= (1 / ((1 - S.dropout) * mass))[:, None]
        store_rows(y, total, tile.row, tile.exists, 0, S.head_dim)
        if log_mass is not None:
            tl.store(log_mass + tile.place, highest + tl.log2(mass), tile.exists)


@triton.jit
def short_gradient(
    given: Inputs,
    dy: Pointer,
    d_queries: Pointer,
    d_keys: Pointer,
    d_values: Pointer,
    d_tables: Pointer,
    S: tl.constexpr,
) -> None:
    """A program serves a head whose keys fit one block, so it needs nothing of the forward pass."""
    head = find_head(given, tl.program_id(0), S)
    key, real, keys, values = load_keys(given, head, 0, S, True)
    dk, dv = tl.zeros([S.columns, S.dims], tl.float32), tl.zeros([S.columns, S.dims], tl.float32)
    d_table = tl.zeros([S.dims, S.offsets], tl.float32)
    for first_pair in range(head.first_pair, head.stop_pair, S.rows):
        tile = load_tile(given, head, first_pair, head.stop_pair, S)
        d_output = load_rows(dy, tile.row, tile.exists, 0, S.head_dim, S.dims)
        by_offset = _by_offset(given, head, tile, S)
        scores = _scores(given, head, tile, by_offset, key, real, keys, S, True)
        weights = tl.exp2(scores - tl.maximum(tl.max(scores, 1), -1e30)[:, None])
        weights *= (1 / tl.maximum(tl.sum(weights, 1), 1))[:, None]
        d_weights = _weight_cotangents(given, tile, d_output, key, values, S)
        d_scores = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
        weights = dropped(given, weights, tile.noise[:, None], key[None, :], S)
        dv = tl.dot(tl.trans(weights.to(keys.dtype)), d_output, dv, S.precision)
        dk = tl.dot(tl.trans(d_scores.to(keys.dtype)), tile.q, dk, S.precision)
        dq = tl.dot(d_scores.to(keys.dtype), keys, None, S.precision)
        if given.relative is not None:
            d_by_offset = _sum_by_offset(d_scores, tile, 0, S)
            dq, d_table = _through_table(given, head, tile, d_by_offset, dq, d_table, S)
        store_rows(d_queries, dq * S.scale, tile.row, tile.exists, 0, S.head_dim)
    _store_keys(given, head, key, d_keys, dk, d_values, dv, S)
    _store_table(d_tables, d_table, S)


@triton.jit
def query_gradient(
    given: Inputs,
    tiles: Scalar,
    y: Pointer,
    dy: Pointer,
    log_mass: Pointer,
    d_queries: Pointer,
    d_tables: Pointer,
    means: Pointer,
    S: tl.constexpr,
) -> None:
    """A program serves a tile of queries. `means` are `y · dy`, which the keys need too."""
    head, first_pair = _find_tile(given, tiles, S)
    d_table = tl.zeros([S.dims, S.offsets], tl.float32)
    if first_pair < head.stop_pair:
        tile = load_tile(given, head, first_pair, head.stop_pair, S)
        d_output = load_rows(dy, tile.row, tile.exists, 0, S.head_dim, S.dims)
        output = load_rows(y, tile.row, tile.exists, 0, S.head_dim, S.dims)
        mean = tl.sum(output.to(tl.float32) * d_output.to(tl.float32), 1)
        tl.store(means + tile.place, mean, tile.exists)
        log_total = tl.load(log_mass + tile.place, tile.exists, 0)
        saved = _by_offset(given, head, tile, S), d_output, log_total, mean
        sums = tl.zeros([S.rows, S.dims], tl.float32), tl.zeros([S.rows, S.offsets], tl.float32)
        span = key_span(given, head, first_pair, S)
        for first in range(span.inner_start, span.inner_stop, S.columns):
            sums = _add_to_queries(given, head, tile, saved, first, sums, S, False)
        for number in range(span.outer):
            first = outer_block(span, number, S.columns)
            sums = _add_to_queries(given, head, tile, saved, first, sums, S, True)
        dq, d_by_offset = sums
        if given.relative is not None:
            dq, d_table = _through_table(given, head, tile, d_by_offset, dq, d_table, S)
        store_rows(d_queries, dq * S.scale, tile.row, tile.exists, 0, S.head_dim)
    _store_table(d_tables, d_table, S)


@triton.jit
def key_gradient(
    given: Inputs,
    dy: Pointer,
    log_mass: Pointer,
    means: Pointer,
    d_keys: Pointer,
    d_values: Pointer,
    S: tl.constexpr,
) -> None:
    """A program serves a block of keys."""
    blocks = tl.cdiv(given.positions, S.columns)
    head, first = find_head(given, tl.program_id(0) // blocks, S), tl.program_id(0) % blocks
    first *= S.columns
    block, saved = load_keys(given, head, first, S, True), (dy, log_mass, means)
    sums = tl.zeros([S.columns, S.dims], tl.float32), tl.zeros([S.columns, S.dims], tl.float32)
    span = query_span(given, head, first, S)
    for first_pair in range(span.inner_start, span.inner_stop, S.rows):
        sums = _add_to_keys(given, head, block, saved, first_pair, sums, S, False)
    for number in range(span.outer):
        first_pair = outer_block(span, number, S.rows)
        sums = _add_to_keys(given, head, block, saved, first_pair, sums, S, True)
    _store_keys(given, head, block[0], d_keys, sums[0], d_values, sums[1], S)


@triton.jit
def _find_tile(given: Inputs, tiles: Scalar, S: tl.constexpr) -> tl.tuple:
    """The last tile of a head goes first, since under a causal mask it takes longest."""
    head = find_head(given, tl.program_id(0) // tiles, S)
    return head, head.first_pair + (tiles - 1 - tl.program_id(0) % tiles) * S.rows


@triton.jit
def _by_offset(given: Inputs, head: Head, tile: Tile, S: tl.constexpr) -> Block:
    """The relative term for every offset."""
    found = tile.q  # Without a table, this is never read.
    if given.relative is not None:
        found = tl.dot(tile.q, load_table(given, head, S), None, S.precision)
    return found


@triton.jit
def _scores(
    given: Inputs,
    head: Head,
    tile: Tile,
    by_offset: Block,
    key: Vector,
    real: Vector,
    keys: Block,
    S: tl.constexpr,
    MASKED: tl.constexpr,
) -> Block:
    """Queries by keys, in bits."""
    scores, query = tl.dot(tile.q, tl.trans(keys), None, S.precision), tile.position[:, None]
    if given.relative is not None:
        scores += tl.gather(by_offset, offset_column(query, key[None, :], S), 1)
    scores *= S.scale_in_bits
    if MASKED:
        scores = hide(given, head, scores, query, key[None, :], real[None, :], S)
    return scores


@triton.jit
def _add_keys(
    given: Inputs,
    head: Head,
    tile: Tile,
    by_offset: Block,
    first: Scalar,
    sums: tl.tuple,
    S: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    highest, mass, total = sums
    key, real, keys, values = load_keys(given, head, first, S, MASKED)
    scores = _scores(given, head, tile, by_offset, key, real, keys, S, MASKED)
    higher = tl.maximum(highest, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
    kept = dropped(given, weights, tile.noise[:, None], key[None, :], S).to(values.dtype)
    total = tl.dot(kept, values, total * decay[:, None], S.precision)
    return higher, mass * decay + tl.sum(weights, 1), total


@triton.jit
def _weight_cotangents(
    given: Inputs, tile: Tile, d_output: Block, key: Vector, values: Block, S: tl.constexpr
) -> Block:
    d_kept = tl.dot(d_output, tl.trans(values), None, S.precision) * (1 / (1 - S.dropout))
    return dropped(given, d_kept, tile.noise[:, None], key[None, :], S)


@triton.jit
def _add_to_queries(
    given: Inputs,
    head: Head,
    tile: Tile,
    saved: tl.tuple,
    first: Scalar,
    sums: tl.tuple,
    S: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    by_offset, d_output, log_total, mean = saved
    dq, d_by_offset = sums
    key, real, keys, values = load_keys(given, head, first, S, MASKED)
    scores = _scores(given, head, tile, by_offset, key, real, keys, S, MASKED)
    d_weights = _weight_cotangents(given, tile, d_output, key, values, S)
    d_scores = tl.exp2(scores - log_total[:, None]) * (d_weights - mean[:, None])
    if given.relative is not None:
        d_by_offset += _sum_by_offset(d_scores, tile, first, S)
    return tl.dot(d_scores.to(keys.dtype), keys, dq, S.precision), d_by_offset


@triton.jit
def _add_to_keys(
    given: Inputs,
    head: Head,
    block: tl.tuple,
    saved: tl.tuple,
    first_pair: Scalar,
    sums: tl.tuple,
    S: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Scores are keys by queries here, so that they enter the products untransposed."""
    key, real, keys, values = block
    dy, log_mass, means = saved
    tile = load_tile(given, head, first_pair, head.stop_pair, S)
    d_output = load_rows(dy, tile.row, tile.exists, 0, S.head_dim, S.dims)
    scores, query = tl.dot(keys, tl.trans(tile.q), None, S.precision), tile.position[None, :]
    if given.relative is not None:
        by_offset = tl.trans(_by_offset(given, head, tile, S))
        scores += tl.gather(by_offset, offset_column(query, key[:, None], S), 0)
    scores = scores * S.scale_in_bits - tl.load(log_mass + tile.place, tile.exists, 0)[None, :]
    if MASKED:
        scores = hide(given, head, scores, query, key[:, None], real[:, None], S)
    weights, noise = tl.exp2(scores), tile.noise[None, :]
    kept = dropped(given, weights, noise, key[:, None], S)
    dv = tl.dot(kept.to(keys.dtype), d_output, sums[1], S.precision)
    d_kept = tl.dot(values, tl.trans(d_output), None, S.precision) * (1 / (1 - S.dropout))
    mean = tl.load(means + tile.place, tile.exists, 0)[None, :]
    d_scores = weights * (dropped(given, d_kept, noise, key[:, None], S) - mean)
    return tl.dot(d_scores.to(keys.dtype), tile.q, sums[0], S.precision), dv


@triton.jit
def _sum_by_offset(d_scores: Block, tile: Tile, first: Scalar, S: tl.constexpr) -> Block:
    """Each offset's share of a block's cotangents. The two ends take all the keys beyond them."""
    query, column = tile.position[:, None], tl.arange(0, S.offsets)[None, :]
    key = query + column - S.reach - first
    found = tl.gather(d_scores, tl.minimum(tl.maximum(key, 0), S.columns - 1), 1)
    found = tl.where((key >= 0) & (key < S.columns) & (column < 2 * S.reach), found, 0)
    offset = first + tl.arange(0, S.columns)[None, :] - query
    left = tl.sum(tl.where(offset <= -S.reach, d_scores, 0), 1)[:, None]
    right = tl.sum(tl.where(offset >= S.reach, d_scores, 0), 1)[:, None]
    return tl.where(column == 0, left, tl.where(column == 2 * S.reach, right, found))


@triton.jit
def _through_table(
    given: Inputs,
    head: Head,
    tile: Tile,
    d_by_offset: Block,
    dq: Block,
    d_table: Block,
    S: tl.constexpr,
) -> tl.tuple:
    d_by_offset = d_by_offset.to(tile.q.dtype)
    dq = tl.dot(d_by_offset, tl.trans(load_table(given, head, S)), dq, S.precision)
    return dq, tl.dot(tl.trans(tile.q), d_by_offset, d_table, S.precision)


@triton.jit
def _store_keys(
    given: Inputs,
    head: Head,
    key: Vector,
    d_keys: Pointer,
    dk: Block,
    d_values: Pointer,
    dv: Block,
    S: tl.constexpr,
) -> None:
    """For each query head. The caller adds up those that share keys."""
    row = (head.sequence * given.positions + key) * S.heads + head.number
    store_rows(d_keys, dk * S.scale, row, key < given.positions, 0, S.head_dim)
    store_rows(d_values, dv * (1 / (1 - S.dropout)), row, key < given.positions, 0, S.head_dim)


@triton.jit
def _store_table(d_tables: Pointer, d_table: Block, S: tl.constexpr) -> None:
    """Each program has its own, and the caller adds them up."""
    if d_tables is not None:
        row = tl.program_id(0) * S.dims + tl.arange(0, S.dims)
        store_rows(d_tables, d_table * S.scale, row, row >= 0, 0, S.offsets)
