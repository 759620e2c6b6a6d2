"""The kernel that runs a traced function of rows on blocks of the live tokens.

An array whose first axis is `ROWS` has a row for each token. Any other input is a weight, and any
other result is a sum over the tokens.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jax.extend.core import Jaxpr
from jaxtyping import Array

from sut.kernels.gpu import jaxprs
from sut.kernels.gpu.launch import launch
from sut.kernels.gpu.translation import Translator, can_translate, expanded, jit_lines
from sut.kernels.gpu.tuning import MIN_PRODUCT_SIDE, Tuning, ceil_div, power_of_two
from sut.kernels.grouping import Groups
from sut.kernels.row_functions import ROWS

MAX_ROWS, MAX_ELEMENTS = 128, 2**15  # Of a block. More would not fit in registers.
PARTIAL_SUMS = 2**20  # The numbers that all programs together may write for their parts of sums.
MAX_PROGRAMS_PER_CORE = 8


def fits(tuning: Tuning, program: Jaxpr) -> bool:
    if not can_translate(program):
        return False
    code = _translator(tuning, program)
    shared = sum(math.prod(code.shape(x.shape)) * x.dtype.itemsize for x in jaxprs.factors(program))
    return _largest(jaxprs.arrays(program), code) <= MAX_ELEMENTS and shared <= tuning.shared_bytes


def run_on_rows(
    tuning: Tuning,
    name: str,
    program: Jaxpr,
    live: Groups,
    arrays: list[Array],
    passed: dict[int, int],
) -> list[Array]:
    """`passed` names the input that a result copies at dead tokens. Other results get zeros."""
    code, tokens = _translator(tuning, program), len(live.order)
    outputs, programs = jaxprs.types(program.outvars), ceil_div(tokens, code.sizes[ROWS])
    # One buffer holds each program's part of every sum, so that one reduction finishes them all.
    lengths = (0 if _has_rows(x) else x.size for x in outputs)
    *starts, width = itertools.accumulate(lengths, initial=0)
    if width:
        per_core = min(MAX_PROGRAMS_PER_CORE, max(1, PARTIAL_SUMS // width // tuning.cores))
        programs = min(programs, per_core * tuning.cores)
    inputs = live._asdict() | {f"in{i}": x for i, x in enumerate(arrays)} | {"tokens": tokens}
    results = {
        f"out{i}": jax.ShapeDtypeStruct((tokens, *x.shape[1:]), x.dtype) if _has_rows(x) else None
        for i, x in enumerate(outputs)
    }
    results["sums"] = jax.ShapeDtypeStruct((programs, width), jnp.float32) if width else None
    kernel = _kernel(code, program, (*inputs, *results), passed, starts, width)
    warps = 8 if _largest(jaxprs.arrays(program), code) > 2 * tuning.row_elements else 4
    *by_row, sums = launch(name, kernel, tuning, (programs,), inputs, results, warps=warps)
    if not width:
        return by_row
    totals = jax.lax.optimization_barrier(sums.sum(0))  # Or XLA reduces each slice by itself.
    return [
        rows if _has_rows(x) else totals[start:][: x.size].reshape(x.shape).astype(x.dtype)
        for rows, x, start in zip(by_row, outputs, starts, strict=True)
    ]


def _kernel(
    code: Translator,
    program: Jaxpr,
    parameters: tuple[str, ...],
    passed: dict[int, int],
    starts: list[int],
    width: int,
) -> triton.JITFunction:
    """The programs take turns at the blocks of live tokens, and then at those of the dead."""
    inputs, outputs = jaxprs.types(program.invars), jaxprs.types(program.outvars)
    block = code.sizes[ROWS]
    found = code.run(program, *(f"x{i}" for i in range(len(inputs))))
    before = [f"own, stride = tl.program_id(0), tl.num_programs(0) * {block}"]
    before.append("live = tl.load(sizes)")
    reads: list[str] = []
    writes, after, dead = [], [], []
    for i, x in enumerate(inputs):
        (reads if _has_rows(x) else before).append(f"x{i} = {_load(code, f'in{i}', x)}")
    for i, x in enumerate(outputs):
        if _has_rows(x):
            writes.append(_store(code, f"out{i}", x, found[i]))
            kept = _load(code, f"in{passed[i]}", x) if i in passed else "0"
            dead.append(_store(code, f"out{i}", x, kept))
        else:
            before.append(f"total{i} = tl.full({code.shape(x.shape)}, 0, tl.float32)")
            writes.append(f"total{i} += {found[i]}")
            after.append(_store(code, f"sums + own * {width} + {starts[i]}", x, f"total{i}"))

    def loop(start: str, stop: str, body: list[str]) -> list[str]:
        return [
            f"for first in range({start} + own * {block}, {stop}, stride):",
            f"    token, exists = blocks.items_of(order, first, {stop}, {block})",
            f"    rows_in_use = {stop} - first",
            *(f"    {line}" for line in body),
        ]

    live_loop = loop("0", "live", reads + code.lines + writes)
    lines = (*before, *live_loop, *after, *loop("live", "tokens", dead))
    return jit_lines("rows", parameters, lines)


def _load(code: Translator, pointer: str, array: Any) -> str:
    places, mask = _address(code, pointer, array)
    return f"tl.load({places}, {mask}, 0)" if mask else f"tl.load({places})"


def _store(code: Translator, pointer: str, array: Any, value: str) -> str:
    places, mask = _address(code, pointer, array)
    return f"tl.store({places}, {value}, {mask or None})"


def _address(code: Translator, pointer: str, array: Any) -> tuple[str, str]:
    """Of each element of a block, and the mask of those that exist, if not all do."""
    terms, masks, shape = [pointer], [], array.shape
    for axis, size in enumerate(shape):
        place = code.iota(shape, axis)
        if size == ROWS:
            place = "token.to(tl.int64)" + expanded([0], len(shape))
            masks.append("exists" + expanded([0], len(shape)))
        elif size != code.shape(shape)[axis]:
            masks.append(f"({place} < {size})")
        terms.append(f"{place} * {math.prod(shape[axis + 1 :])}")
    return " + ".join(terms), " & ".join(masks)


def _translator(tuning: Tuning, program: Jaxpr) -> Translator:
    """The axes that tensor cores meet are padded as they need."""
    sides = {size for x in jaxprs.factors(program) for size in x.shape}
    sizes = {size: max(MIN_PRODUCT_SIDE, power_of_two(size)) for size in sides}
    widest = _largest(filter(_has_rows, jaxprs.arrays(program)), Translator(sizes | {ROWS: 1}))
    min_rows = MIN_PRODUCT_SIDE if sizes else 1
    return Translator(sizes | {ROWS: min(MAX_ROWS, max(min_rows, tuning.row_elements // widest))})


def _largest(arrays: Iterable[Any], code: Translator) -> int:
    return max((math.prod(code.shape(x.shape)) for x in arrays), default=1)


def _has_rows(x: Any) -> bool:
    return x.shape[:1] == (ROWS,)
