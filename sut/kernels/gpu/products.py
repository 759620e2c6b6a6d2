"""Grouped matmuls that gather their own rows, finish their own results, and scatter them.

Arrays stay in the order of tokens. One may have a row for each pair of token and expert, or one
for each token, which its pairs share.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from sut.kernels.gpu.blocks import Block, Pointer, Scalar, Vector, items_of, load_rows, store_rows
from sut.kernels.gpu.sorting import find_group, find_tile


@dataclass(frozen=True)
class Product:
    """`[pairs, inputs]` by `[experts, inputs, outputs]`, in blocks of `rows` by `columns`."""

    experts: int
    inputs: int
    outputs: int
    rows: int
    columns: int
    depth: int  # The terms that are added at a time.
    precision: str
    sharing: int = 1  # The pairs that share a row of the left factor.
    transposed: bool = False  # Whether the weights have their inputs last.

    @property
    def parts(self) -> int:
        """The blocks that cover a row."""
        return -(-self.outputs // self.columns)

    @property
    def quarter(self) -> int:
        """An activation takes these columns at a time. On a whole block it spills registers."""
        return self.columns // 4


@triton.jit
def apply_layer(
    order: Pointer,
    sizes: Pointer,
    x: Pointer,
    kernel: Pointer,
    bias: Pointer,
    gates: Pointer,
    seeds: Pointer,
    y: Pointer,
    activated: Pointer,
    P: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CLEARS: tl.constexpr,
) -> None:
    """`y = gate · (x kernel + bias)`, and its activation. It `CLEARS` dead pairs, or skips them."""
    expert, pairs, exists, first = _find_block(order, sizes, P)
    if expert < P.experts:
        total = _multiply(x, kernel, expert, pairs, exists, first, P)
        if bias is not None:
            total += _load_bias(bias, expert, first, P.outputs, P.columns)
        store_rows(y, _gated(total, gates, pairs, exists), pairs, exists, first, P.outputs)
        if activated is not None:
            quarters, own_seeds = _quarters(total), _of_pairs(seeds, pairs, exists)
            for i in tl.static_range(4):
                hidden = ACTIVATION(quarters[i], own_seeds, first + i * P.quarter)
                store_rows(activated, hidden, pairs, exists, first + i * P.quarter, P.outputs)
    elif CLEARS:
        store_rows(y, tl.zeros([P.rows, P.columns], tl.float32), pairs, exists, first, P.outputs)


@triton.jit
def through_layer(
    order: Pointer,
    sizes: Pointer,
    dy: Pointer,
    kernel: Pointer,
    bias: Pointer,
    gates: Pointer,
    seeds: Pointer,
    hidden: Pointer,
    dx: Pointer,
    gated: Pointer,
    d_gates: Pointer,
    P: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SHARING: tl.constexpr,
    CLEARS: tl.constexpr,
) -> None:
    """Back through `gate · (activation(hidden) kernel + bias)`, with the activation redone.

    `gated` is what the weights' gradient needs. `d_gates` has a term for each block of a row.
    """
    expert, pairs, exists, first = _find_block(order, sizes, P)
    own_terms = d_gates
    if d_gates is not None:
        own_terms = d_gates + pairs * P.parts + first // P.columns
    if expert < P.experts:
        d_inputs = _quarters(_multiply(dy, kernel, expert, pairs, exists, first, P))
        own_seeds, terms = (
            _of_pairs(seeds, pairs, exists),
            tl.zeros([P.rows, P.quarter], tl.float32),
        )
        gate = _gated(tl.full([P.rows, 1], 1, tl.float32), gates, pairs, exists)
        for i in tl.static_range(4):
            column, d_hidden = first + i * P.quarter, gate * d_inputs[i]
            x = load_rows(hidden, pairs // SHARING, exists, column, P.outputs, P.quarter)
            x = x.to(tl.float32)
            if ACTIVATION is not None:
                x, d_hidden = ACTIVATION(x, own_seeds, d_hidden, column)
            store_rows(dx, d_hidden, pairs, exists, column, P.outputs)
            store_rows(gated, gate * x, pairs, exists, column, P.outputs)
            if P.outputs % P.columns != 0:
                x = tl.where(column + tl.arange(0, P.quarter)[None, :] < P.outputs, x, 0)
            terms += d_inputs[i] * x
        if d_gates is not None:
            d_gate = tl.sum(terms, 1)
            if bias is not None:
                d_gate += _bias_term(dy, bias, expert, pairs, exists, first, P)
            tl.store(own_terms, d_gate, exists)
    else:
        if d_gates is not None:
            tl.store(own_terms, 0.0, exists)
        if CLEARS:
            zeros = tl.zeros([P.rows, P.columns], tl.float32)
            store_rows(dx, zeros, pairs, exists, first, P.outputs)


@triton.jit
def weight_gradients(
    order: Pointer,
    sizes: Pointer,
    x: Pointer,
    dy: Pointer,
    gates: Pointer,
    d_kernel: Pointer,
    d_bias: Pointer,
    P: tl.constexpr,
    DY_SHARING: tl.constexpr,
) -> None:
    """`xᵀ dy` and `gates · dy` over a share of an expert's pairs. Results lead with the share."""
    share, expert = tl.program_id(2), tl.program_id(1)
    start, end = find_group(sizes, expert, P.experts + 1)
    each = tl.cdiv(end - start, tl.num_programs(2))
    start += share * each
    stop, own = tl.minimum(start + each, end), share * P.experts + expert
    first_row = tl.program_id(0) // P.parts * P.rows
    first = tl.program_id(0) % P.parts * P.columns
    if first_row < P.inputs:
        total = tl.zeros([P.rows, P.columns], tl.float32)
        for place in range(start, stop, P.depth):
            pairs, exists = items_of(order, place, stop, P.depth)
            left = load_rows(x, pairs // P.sharing, exists, first_row, P.inputs, P.rows)
            right = load_rows(dy, pairs // DY_SHARING, exists, first, P.outputs, P.columns)
            total = tl.dot(tl.trans(left), right, total, P.precision)
        rows = first_row + tl.arange(0, P.rows)
        store_rows(d_kernel, total, own * P.inputs + rows, rows < P.inputs, first, P.outputs)
    elif d_bias is not None:  # It has programs of its own: a sum would stall the products.
        terms = tl.zeros([P.depth, P.columns], tl.float32)
        for place in tl.range(start, stop, P.depth, num_stages=3):
            pairs, exists = items_of(order, place, stop, P.depth)
            right = load_rows(dy, pairs // DY_SHARING, exists, first, P.outputs, P.columns)
            terms += _gated(right.to(tl.float32), gates, pairs, exists)
        columns = first + tl.arange(0, P.columns)
        tl.store(d_bias + own * P.outputs + columns, tl.sum(terms, 0), columns < P.outputs)


@triton.jit
def add_pairs(
    order: Pointer,
    sizes: Pointer,
    y: Pointer,
    tokens: Scalar,
    sums: Pointer,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each live token's pairs added up, and zeros for the others."""
    start, first = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    token, exists = items_of(order, start, tokens, ROWS)
    is_live = start + tl.arange(0, ROWS) < tl.load(sizes)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for slot in tl.static_range(K):
        total += load_rows(y, token * K + slot, is_live, first, WIDTH, COLUMNS).to(tl.float32)
    store_rows(sums, total, token, exists, first, WIDTH)


@triton.jit
def _find_block(order: Pointer, sizes: Pointer, P: tl.constexpr) -> tl.tuple:
    """This program's expert, its pairs and which of them exist, and its first column."""
    expert, start, stop = find_tile(sizes, tl.program_id(0) // P.parts, P.experts + 1, P.rows)
    pairs, exists = items_of(order, start, stop, P.rows)
    return expert, pairs, exists, tl.program_id(0) % P.parts * P.columns


@triton.jit
def _multiply(
    x: Pointer,
    kernel: Pointer,
    expert: Scalar,
    pairs: Vector,
    exists: Vector,
    first: Scalar,
    P: tl.constexpr,
) -> Block:
    kernel += expert.to(tl.int64) * (P.inputs * P.outputs)
    total = tl.zeros([P.rows, P.columns], tl.float32)
    for term in range(0, P.inputs, P.depth):
        left = load_rows(x, pairs // P.sharing, exists, term, P.inputs, P.depth)
        if P.transposed:
            right = tl.trans(
                _load_weights(kernel, first, term, P.outputs, P.inputs, P.columns, P.depth)
            )
        else:
            right = _load_weights(kernel, term, first, P.inputs, P.outputs, P.depth, P.columns)
        total = tl.dot(left, right, total, P.precision)
    return total


@triton.jit
def _quarters(x: Block) -> tl.tuple:
    left, right = _halves(x)
    first, second = _halves(left)
    third, fourth = _halves(right)
    return first, second, third, fourth


@triton.jit
def _halves(x: Block) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def _load_weights(
    matrix: Pointer,
    first_row: Scalar,
    first: Scalar,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Block:
    rows = first_row + tl.arange(0, ROWS)
    return load_rows(matrix, rows, (rows < HEIGHT) | (HEIGHT % ROWS == 0), first, WIDTH, COLUMNS)


@triton.jit
def _load_bias(
    bias: Pointer, expert: Scalar, first: Scalar, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> Block:
    columns = first + tl.arange(0, SIZE)
    return tl.load(bias + expert * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)[None, :]


@triton.jit
def _bias_term(
    dy: Pointer,
    bias: Pointer,
    expert: Scalar,
    pairs: Vector,
    exists: Vector,
    first: Scalar,
    P: tl.constexpr,
) -> Vector:
    """This block's share of `dy · bias`, which a gate scales too."""
    total = tl.zeros([P.rows], tl.float32)
    for column in range(first, P.inputs, P.parts * P.columns):
        part = load_rows(dy, pairs // P.sharing, exists, column, P.inputs, P.columns)
        total += tl.sum(part * _load_bias(bias, expert, column, P.inputs, P.columns), 1)
    return total


@triton.jit
def _gated(x: Block, gates: Pointer, pairs: Vector, exists: Vector) -> Block:
    if gates is not None:
        x *= tl.load(gates + pairs, exists, 0).to(tl.float32)[:, None]
    return x


@triton.jit
def _of_pairs(seeds: Pointer, pairs: Vector, exists: Vector) -> Vector:
    found = pairs  # An activation without seeds ignores this.
    if seeds is not None:
        found = tl.load(seeds + pairs, exists, 0)
    return found
