"""What the kernels share: masked reads and writes of rows that lie anywhere in an array."""

from typing import TypeAlias

import triton
import triton.language as tl

# What a kernel's arguments are. The comment or docstring beside one gives its shape.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Vector: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor


@triton.jit
def load_rows(
    x: Pointer, rows: Vector, exists: Vector, first: Scalar, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> Block:
    """`x[rows, first : first + SIZE]`, with zeros where a row or a column does not exist."""
    places, mask = _places(rows, exists, first, WIDTH, SIZE)
    return tl.load(x + places, mask, 0)


@triton.jit
def store_rows(
    x: Pointer, value: Block, rows: Vector, exists: Vector, first: Scalar, WIDTH: tl.constexpr
) -> None:
    places, mask = _places(rows, exists, first, WIDTH, value.shape[1])
    tl.store(x + places, value.to(x.dtype.element_ty), mask)


@triton.jit
def items_of(order: Pointer, first: Scalar, stop: Scalar, SIZE: tl.constexpr) -> tl.tuple:
    """`order[first : first + SIZE]`, and which of them come before `stop`."""
    place = first + tl.arange(0, SIZE)
    return tl.load(order + place, place < stop, 0), place < stop


@triton.jit
def _places(
    rows: Vector, exists: Vector, first: Scalar, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    columns = first + tl.arange(0, SIZE)[None, :]
    return rows.to(tl.int64)[:, None] * WIDTH + columns, exists[:, None] & (columns < WIDTH)
