"""From a traced function of rows to a program for the interpreter in `rows.cc`.

Each array is lowered as one row sees it, with 1 in the place of `ROWS`. What follows a sum over
rows is left to XLA, and so is any work on weights alone that the interpreter has no rule for.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from sut.kernels.native.graph import Node, Operation, flatten
from sut.kernels.native.program import Builder, Instruction, Kind
from sut.kernels.row_functions import ROWS

Shape = tuple[int, ...]

# The interpreter works in float32 for either floating type, and takes a truth value as 0 or 1.
HELD_AS = {
    "float32": np.float32,
    "bfloat16": np.float32,
    "int32": np.int32,
    "uint32": np.uint32,
    "bool": np.int32,
}
_SAME = ("copy", "name", "reshape", "reshard", "squeeze", "stop_gradient")
_OF_REALS = {
    *("add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le"),
    *("exp", "tanh", "logistic", "erf", "sqrt", "log", "log1p", "expm1", "sin", "cos"),
}
_OF_INTEGERS = {
    **{name: f"INT_{name.upper()}" for name in ("add", "sub", "mul", "eq")},
    **{name: name.upper() for name in ("and", "or", "xor", "shift_left")},
    "shift_right_logical": "SHIFT_RIGHT",
}


class UnsupportedError(Exception):
    """The function needs something that the interpreter cannot do."""


class Lowered:
    """The kernel reads `reads`, and gives `sums` and then the outputs that have rows."""

    def __init__(self, program: Jaxpr) -> None:
        self.inputs, steps, self.outputs = flatten(program)
        if program.effects:
            raise UnsupportedError
        self.builder = Builder()
        self.reads: list[Node] = []
        self.sums: list[Node] = []
        self._values: dict[Node, int] = {}
        self._after_sums: set[Node] = set()
        for step in steps:
            self._take(step)

    def store(self, output: Node, result: int, dead_rows: int) -> None:
        if output.shape[0] != ROWS:
            raise UnsupportedError
        sizes = (_numbers(output),)
        self.builder.add(Instruction("STORE", (self._full(output),), sizes, 0, result, dead_rows))

    def read(self, node: Node) -> int:
        """Its number among the kernel's inputs, of which the first is the mask."""
        if node not in self.reads:
            self.reads.append(node)
        return self.reads.index(node) + 1

    def _take(self, step: Operation) -> None:
        for node in step.outputs:
            if [size for size in node.shape if size >= ROWS] not in ([], [ROWS]):
                raise UnsupportedError  # Rows were merged with another axis, or with each other.
        by_row = any(has_rows(x) for x in (*step.inputs, *step.outputs))
        if self._after_sums.intersection(step.inputs):
            if by_row:
                raise UnsupportedError
            self._after_sums.update(step.outputs)
        elif by_row and not has_rows(step.outputs[0]):
            self._sum_over_rows(step)
            self._after_sums.update(step.outputs)
        else:
            try:
                self._values.update(zip(step.outputs, self._lower(step), strict=True))
            except UnsupportedError:
                if by_row:
                    raise

    def _value(self, node: Node) -> int:
        if node not in self._values:
            _check(node)
            if (
                node.constant is not None
                and not node.shape
                and isinstance(node.constant, np.ndarray)
            ):
                return self.builder.constant(node.constant, HELD_AS[str(node.dtype)])  # type: ignore[arg-type]
            if has_rows(node) and (node not in self.inputs or node.shape[0] != ROWS):
                raise UnsupportedError
            op, size = "LOAD" if has_rows(node) else "WEIGHT", _numbers(node)
            self._values[node] = self.builder.add(
                Instruction(op, (), (size,), size, self.read(node))
            )
        return self._values[node]

    def _full(self, node: Node) -> int:
        return self.builder.full(self._value(node), _numbers(node))

    def _lower(self, step: Operation) -> list[int]:
        name, params = step.name, step.params
        for node in step.outputs:
            _check(node)
        if not step.outputs:
            raise UnsupportedError
        x, out = [*step.inputs, step.outputs[0]][0], step.outputs[0]
        match name:
            case _ if (name in _SAME and not params.get("dimensions")) or name == "squeeze":
                if has_rows(x) and not x.shape[0] == out.shape[0] == ROWS:
                    raise UnsupportedError
                return [self._value(x)]
            case "transpose":
                moved = [axis for axis in params["permutation"] if _own_shape(x)[axis] > 1]
                if moved != sorted(moved):
                    raise UnsupportedError
                return [self._value(x)]
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], _own_shape(x), strict=True))
                shape = tuple(sizes.get(axis, 1) for axis in range(len(out.shape)))
                return [self._broadcast(self._value(x), shape, _own_shape(out))]
            case "iota":
                outer, size, inner = _around(out, params["dimension"])
                value = self.builder.add(Instruction("IOTA", (), (size,), size))
                value = self._broadcast(value, (1, size, 1), (outer, size, inner))
                return [_converted(self.builder, value, np.dtype(np.int32), out)]
            case "reduce_sum" | "reduce_max" | "reduce_min" if _is_real(x):
                return [self._reduce(name.upper(), self._full(x), _own_shape(x), params["axes"])]
            case "reduce_or" | "reduce_and" if x.dtype == bool:
                op = "REDUCE_MAX" if name == "reduce_or" else "REDUCE_MIN"
                value = self.builder.each("FROM_INT", _numbers(x), self._value(x))
                value = self._reduce(op, value, _own_shape(x), params["axes"])
                return [self.builder.each("TO_INT", _numbers(out), value)]
            case "top_k" if params.get("axis", -1) in (-1, len(x.shape) - 1):
                return self._top_k(x, len(x.shape) - 1, params["k"])
            case "argmax":
                return self._top_k(x, params["axes"][0], 1)[1:]
            case "slice" if set(params["strides"] or ()) <= {1}:
                value, shape = self._full(x), x.shape
                for axis, start in enumerate(params["start_indices"]):
                    value = self._slice(value, shape, axis, start, out.shape[axis])
                    shape = out.shape[: axis + 1] + shape[axis + 1 :]
                return [value]
            case "split":
                axis, sizes = params["axis"], params["sizes"]
                parts = zip(_starts(sizes), sizes, strict=True)
                return [self._slice(self._full(x), x.shape, axis, *part) for part in parts]
            case "concatenate":
                axis = params["dimension"]
                starts = _starts([part.shape[axis] for part in step.inputs])
                return [self._place(self.builder.constant(0), out, axis, step.inputs, starts)]
            case "unstack":
                axis = params["axis"]
                return [
                    self._slice(self._full(x), x.shape, axis, n, 1) for n in range(x.shape[axis])
                ]
            case "stack":
                starts = list(range(len(step.inputs)))
                return [
                    self._place(self.builder.constant(0), out, params["axis"], step.inputs, starts)
                ]
            case "pad":
                padded = [(i, p) for i, p in enumerate(params["padding_config"]) if any(p)]
                axis, (low, high, between) = [*padded, (len(x.shape) - 1, (0, 0, 0))][0]
                if len(padded) > 1 or between or low * high < 0:
                    raise UnsupportedError
                if min(low, high) < 0:
                    return [self._slice(self._full(x), x.shape, axis, -low, out.shape[axis])]
                around = self._broadcast(self._value(step.inputs[1]), (1,), (_numbers(out),))
                return [self._place(around, out, axis, [x], [low])]
            case "dot_general":
                return [self._product(step)]
        return [self._elementwise(step)]

    def _broadcast(self, value: int, shape: Shape, wanted: Shape) -> int:
        if self.builder.kinds[value] == Kind.CONSTANT:
            return value
        sizes = list(shape or (1,) * len(wanted))
        for axis in reversed(range(len(wanted))):
            if sizes[axis] != wanted[axis]:
                repeat = (math.prod(sizes[:axis]), wanted[axis], math.prod(sizes[axis + 1 :]))
                value = self.builder.add(Instruction("REPEAT", (value,), repeat, math.prod(repeat)))
                sizes[axis] = wanted[axis]
        return value

    def _reduce(self, op: str, value: int, shape: Shape, axes: Sequence[int]) -> int:
        sizes = list(shape)
        for axis in sorted(axes):
            if sizes[axis] > 1:
                outer, inner = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
                reduction = Instruction(op, (value,), (outer, sizes[axis], inner), outer * inner)
                value, sizes[axis] = self.builder.add(reduction), 1
        return value

    def _slice(self, value: int, shape: Shape, axis: int, start: int, size: int) -> int:
        if size == shape[axis]:
            return value
        outer, whole, inner = _around(Node(shape, None), axis)
        sizes = (outer, int(size) * inner, whole * inner)
        return self.builder.add(
            Instruction("SLICE", (value,), sizes, outer * sizes[1], start * inner)
        )

    def _place(
        self, around: int, out: Node, axis: int, parts: Sequence[Node], starts: Sequence[int]
    ) -> int:
        (outer, whole, inner), value = _around(out, axis), self.builder.full(around, _numbers(out))
        for part, start in zip(parts, starts, strict=False):
            operands, sizes = (
                (self._full(part), value),
                (outer, _numbers(part) // outer, whole * inner),
            )
            value = self.builder.add(
                Instruction("PLACE", operands, sizes, _numbers(out), start * inner)
            )
        return value

    def _top_k(self, x: Node, axis: int, k: int) -> list[int]:
        outer, size, inner = _around(x, axis)
        if inner > 1 or not _is_real(x):
            raise UnsupportedError
        both = self.builder.add(
            Instruction("TOP_K", (self._full(x),), (outer, size, k), 2 * outer * k)
        )
        return [self._slice(both, (outer, 2 * k), 1, start, k) for start in (0, k)]

    def _product(self, step: Operation) -> int:
        """Of each row with a weight, or of two arrays that share no more than their rows."""
        (x, y), (out,) = step.inputs, step.outputs
        (own, other), (batch, _) = step.params["dimension_numbers"]
        if not (_is_real(x) and _is_real(y)) or any(x.shape[axis] != ROWS for axis in batch):
            raise UnsupportedError
        if not own and _numbers(x) * _numbers(y) == _numbers(out):
            return self._outer(x, y)
        if len(own) != 1 or not has_rows(x) or _around(x, own[0])[2] > 1:
            raise UnsupportedError
        (outer, depth, _), (before, _, after) = _around(x, own[0]), _around(y, other[0])
        if before * after == 1:
            factor = self._broadcast(self._value(y), (1, depth), (outer, depth))
            terms = self.builder.each("MUL", _numbers(x), self._value(x), factor)
            return self._reduce("REDUCE_SUM", terms, (outer, depth), [1])
        if outer > 1 or has_rows(y) or min(before, after) > 1:
            raise UnsupportedError
        sizes = (depth, before * after)
        matrix = Instruction("MATRIX", (), (*sizes, int(before > 1)), 0, self.read(y))
        operands = (self._full(x), self.builder.add(matrix))
        return self.builder.add(Instruction("PRODUCT", operands, sizes, _numbers(out)))

    def _outer(self, x: Node, y: Node) -> int:
        shape = (_numbers(x), _numbers(y))
        left = self._broadcast(self._value(x), (_numbers(x), 1), shape)
        right = self._broadcast(self._value(y), (1, _numbers(y)), shape)
        return self.builder.each("MUL", math.prod(shape), left, right)

    def _sum_over_rows(self, step: Operation) -> None:
        name, params, (out, *_) = step.name, step.params, step.outputs
        x, y = step.inputs[0], step.inputs[-1]
        _check(out)
        if not (_is_real(x) and _is_real(y)):
            raise UnsupportedError
        if name == "reduce_sum":
            operands: Shape = (
                self._reduce("REDUCE_SUM", self._full(x), _own_shape(x), params["axes"]),
            )
        elif name == "dot_general" and _contracts_only_rows(x, params["dimension_numbers"]):
            is_vector = min(_numbers(x), _numbers(y)) == 1
            operands = (self._outer(x, y),) if is_vector else (self._full(x), self._full(y))
        else:
            raise UnsupportedError
        sizes = (_numbers(out),) if len(operands) == 1 else (_numbers(x), _numbers(y))
        op = "SUM" if len(operands) == 1 else "SUM_OUTER"
        self.builder.add(Instruction(op, operands, sizes, 0, len(self.sums)))
        self.sums.append(out)

    def _elementwise(self, step: Operation) -> int:
        name, (out, *_) = step.name, step.outputs
        if not step.inputs or any(x.shape and len(x.shape) != len(out.shape) for x in step.inputs):
            raise UnsupportedError
        if name == "convert_element_type":
            return _converted(self.builder, self._value(step.inputs[0]), step.inputs[0].dtype, out)
        values = [
            self._broadcast(self._value(x), _own_shape(x), _own_shape(out)) for x in step.inputs
        ]
        arithmetic = _Arithmetic(self.builder, _numbers(out), step.inputs[-1].dtype)
        if name == "select_n" and step.inputs[0].dtype != bool:
            return arithmetic.select(*values)
        if name == "integer_pow":
            return arithmetic.power(values[0], step.params["y"])
        return arithmetic.apply(name, *values)


class _Arithmetic:
    """Elementwise operations on values of one type and size, from the few that `rows.cc` has."""

    def __init__(self, builder: Builder, numbers: int, dtype: Any) -> None:
        self.builder, self.numbers, self.dtype = builder, numbers, HELD_AS[str(dtype)]
        self.is_real, self.is_bool = self.dtype == np.float32, dtype == np.bool_

    def apply(self, name: str, *x: int) -> int:
        if self.is_real and name in _OF_REALS:
            return self._each(name.upper(), *x)
        if not self.is_real and name in _OF_INTEGERS:
            return self._each(_OF_INTEGERS[name], *x)
        match name:
            case "add_any":
                return self.apply("add", *x)
            case "select_n" if len(x) == 3:
                which = self.builder.instructions[x[0]]
                if which.op == "XOR" and which.operands[1] == self.builder.constant(1, np.int32):
                    return self._each("SELECT", which.operands[0], x[2], x[1])
                return self._each("SELECT", *x)
            case "gt" | "ge":
                return self.apply({"gt": "lt", "ge": "le"}[name], *x[::-1])
            case "lt":
                return self._each("UINT_LT" if self.dtype == np.uint32 else "INT_LT", *x)
            case "le":
                return self._negated(self.apply("lt", *x[::-1]))
            case "ne":
                return self._negated(self.apply("eq", *x))
            case "not" if self.is_bool:
                return self._negated(*x)
            case "max" | "min":
                return self._each(
                    "SELECT", self.apply("lt", *x), *(x if name == "max" else x[::-1])
                )
            case "square":
                return self.power(x[0], 2)
            case "neg" if self.is_real:
                return self._each("XOR", *x, self._constant(-0.0))
            case "abs" if self.is_real:
                return self._each("AND", *x, self.builder.constant(2**31 - 1, np.int32))
            case "sign" if self.is_real:
                zero, one, minus_one = map(self._constant, (0, 1, -1))
                above = self._each("SELECT", self.apply("lt", zero, *x), *x, one)
                return self._each("SELECT", self.apply("lt", *x, zero), above, minus_one)
            case "rsqrt":
                return self.power(self.apply("sqrt", *x), -1)
            case "one_minus_square":
                one = self._constant(1)
                return self.apply("mul", self.apply("add", one, *x), self.apply("sub", one, *x))
            case "is_finite":
                return self.apply("lt", self.apply("abs", *x), self._constant(np.inf))
        raise UnsupportedError

    def power(self, x: int, exponent: int) -> int:
        if exponent < 0:
            return self.apply("div", self._constant(1), self.power(x, -exponent))
        if exponent < 2:
            return x if exponent else self._constant(1)
        half = exponent // 2
        return self.apply("mul", self.power(x, half), self.power(x, exponent - half))

    def select(self, which: int, result: int, *cases: int) -> int:
        for number, case in enumerate(cases, start=1):
            is_case = self._each("INT_EQ", which, self.builder.constant(number, np.int32))
            result = self._each("SELECT", is_case, result, case)
        return result

    def _negated(self, truth: int) -> int:
        return self._each("XOR", truth, self.builder.constant(1, np.int32))

    def _constant(self, number: float) -> int:
        return self.builder.constant(number, self.dtype)

    def _each(self, op: str, *operands: int) -> int:
        return self.builder.each(op, self.numbers, *operands)


def _converted(builder: Builder, value: int, dtype: Any, out: Node) -> int:
    old, new = HELD_AS[str(dtype)], HELD_AS[str(out.dtype)]
    if out.dtype == bool:
        return _Arithmetic(builder, _numbers(out), dtype).apply("ne", value, builder.constant(0))
    if (old == np.float32) == (new == np.float32):
        return value
    if builder.kinds[value] == Kind.CONSTANT:
        number = np.int32(builder.instructions[value].argument).view(old)
        return builder.constant(number.astype(new).item(), new)
    if np.uint32 in (old, new):
        raise UnsupportedError
    return builder.each("TO_INT" if old == np.float32 else "FROM_INT", _numbers(out), value)


def has_rows(node: Node) -> bool:
    return ROWS in node.shape


def _own_shape(node: Node) -> Shape:
    return tuple(1 if size == ROWS else size for size in node.shape)


def _numbers(node: Node) -> int:
    return math.prod(_own_shape(node))


def _check(node: Node) -> None:
    if str(node.dtype) not in HELD_AS or not _numbers(node):
        raise UnsupportedError


def _is_real(node: Node) -> bool:
    return jnp.issubdtype(node.dtype, jnp.floating)


def _around(node: Node, axis: int) -> tuple[int, int, int]:
    """The sizes before, along and after an axis, which may not be that of the rows."""
    if node.shape[axis] == ROWS:
        raise UnsupportedError
    shape = _own_shape(node)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _starts(sizes: Sequence[int]) -> list[int]:
    return [int(sum(sizes[:i])) for i in range(len(sizes))]


def _contracts_only_rows(x: Node, dimension_numbers: Any) -> bool:
    (own, _), (batch, _) = dimension_numbers
    return not batch and [x.shape[axis] for axis in own] == [ROWS]
