"""Writing a traced function as lines of Triton.

This is what lets the equations in `sut/model`, and a user's own, become parts of fused kernels.
Each axis of a block is padded to a power of two, and operations that read along an axis mask its
padding. Arithmetic is done in float32, and rounded to the type of its result.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from sut.kernels.gpu import blocks, functions, jaxprs
from sut.kernels.gpu.launch import jit_source
from sut.kernels.gpu.tuning import power_of_two
from sut.kernels.row_functions import ROWS, is_real

TYPES = {name: f"tl.{name}" for name in ("int32", "uint32", "float32")}
TYPES |= {"bool": "tl.int1", "bfloat16": "functions.bfloat16"}
_OPERATORS = {
    **{"add": "+", "add_any": "+", "sub": "-", "mul": "*"},
    **{"eq": "==", "ne": "!=", "ge": ">=", "gt": ">", "le": "<=", "lt": "<"},
    **{"and": "&", "or": "|", "xor": "^", "shift_left": "<<"},
}
_FORMULAS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "cos", "exp", "exp2", "log", "sin")},
    **{name: f"functions.{name}({{0}})" for name in ("erf", "expm1", "log1p", "tanh")},
    "clamp": "tl.where({1} < {0}, {0}, tl.where({1} > {2}, {2}, {1}))",
    "is_finite": "tl.abs({0}) < float('inf')",
    "logistic": "tl.sigmoid({0})",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "neg": "-{0}",
    "not": "~{0}",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "rsqrt": "tl.rsqrt({0})",
    "shift_right_logical": "{0}.to(tl.uint32) >> {1}.to(tl.uint32)",
    "sqrt": "tl.sqrt({0})",
    "square": "{0} * {0}",
    "stop_gradient": "{0}",
}
_REDUCTIONS = {"argmax": "argmax", "reduce_max": "max", "reduce_or": "sum", "reduce_sum": "sum"}
ELEMENTWISE = {*_FORMULAS, "convert_element_type", "div", "integer_pow", "select_n"}


def can_translate(program: Jaxpr) -> bool:
    """Whether each operation has a translation, and each array is of a plain type."""
    is_plain = (str(x.dtype) in TYPES and x.size for x in jaxprs.arrays(program))
    if program.constvars or not all(is_plain):
        return False
    return all(map(_has_translation, jaxprs.equations(program)))


@cache
def jit_lines(name: str, parameters: tuple[str, ...], lines: tuple[str, ...]) -> triton.JITFunction:
    """Equal functions are one object, which is compiled once."""
    source = f"def {name}({', '.join(parameters)}):\n" + "".join(f"    {x}\n" for x in lines)
    return jit_source(source, {"blocks": blocks, "functions": functions})


class Translator:
    """Gathers `lines`. The padding of a result may hold anything.

    A sum over rows leaves out those from `rows_in_use` on, a name that the caller defines.
    """

    def __init__(self, sizes: Mapping[int, int], starts: Mapping[int, str] | None = None) -> None:
        self.sizes = sizes  # In a block, of an axis of each size. Others take the next power.
        self.starts = starts or {}  # Where a block lies, along an axis that it does not cover.
        self.lines: list[str] = []

    def shape(self, shape: Sequence[int]) -> list[int]:
        return [self.sizes.get(size) or power_of_two(size) for size in shape]

    def iota(self, shape: Sequence[int], axis: int) -> str:
        """The places along one axis, with a size of 1 along the others."""
        return f"tl.arange(0, {self.shape(shape)[axis]})" + expanded([axis], len(shape))

    def run(self, program: Jaxpr, *inputs: str) -> list[str]:
        """From the names of its inputs to those of its results."""
        names: dict[Any, str] = dict(zip(program.invars, inputs, strict=True))

        def read(x: Any) -> str:
            return self._name(_literal(x)) if isinstance(x, Literal) else names[x]

        for equation in program.eqns:
            given = [read(x) for x in equation.invars]
            if inner := jaxprs.callee(equation):
                found = self.run(inner, *given)
            else:
                found = self._translate(equation, given)
            names.update(zip(equation.outvars, found, strict=True))
        return [read(x) for x in program.outvars]

    def _translate(self, equation: JaxprEqn, given: list[str]) -> list[str]:
        inputs, results = jaxprs.types(equation.invars), jaxprs.types(equation.outvars)
        name, values = equation.primitive.name, list(map(_widened, given, inputs))
        if name in ELEMENTWISE:
            found = [_elementwise(equation, values)]
        elif name == "dot_general":
            found = [self._dot(equation, given)]
        elif name == "top_k":
            width, k = inputs[0].shape[1], equation.params["k"]
            sizes = f"{width}, {k}, {self.shape([k])[0]}"
            both = self._name(f"functions.top_k({values[0]}, {_lowest(inputs[0])}, {sizes})")
            found = [f"{both}[0]", f"{both}[1]"]
        elif name in _REDUCTIONS:
            found = [self._reduce(equation, values[0])]
        else:
            found = [self._rearrange(equation, *given)]
        return [
            self._name(f"({x}).to({TYPES[str(result.dtype)]})")
            for x, result in zip(found, results, strict=True)
        ]

    def _rearrange(self, equation: JaxprEqn, x: str = "") -> str:
        (result,), parameters = jaxprs.types(equation.outvars), equation.params
        shape = self.shape(result.shape)
        match equation.primitive.name:
            case "transpose":
                return f"tl.permute({x}, {list(parameters['permutation'])})"
            case "reshape" | "squeeze":
                return f"tl.reshape({x}, {shape})"
            case "iota":
                axis = parameters["dimension"]
                x = f"{self.starts.get(result.shape[axis], 0)} + {self.iota(result.shape, axis)}"
            case _ if axes := parameters["broadcast_dimensions"]:
                x += expanded(axes, len(shape))
        return f"tl.broadcast_to({x}, {shape})" if shape else x

    def _reduce(self, equation: JaxprEqn, x: str) -> str:
        (array,), axes = jaxprs.types(equation.invars), equation.params["axes"]
        function = _REDUCTIONS[equation.primitive.name]
        x = f"{x}.to(tl.int32)" if array.dtype == bool else x
        x = self._masked(x, array, axes, "0" if function == "sum" else _lowest(array))
        for axis in sorted(axes, reverse=True):
            x = f"tl.{function}({x}, {axis})"
        return f"{x} > 0" if array.dtype == bool else x

    def _dot(self, equation: JaxprEqn, given: list[str]) -> str:
        """A float32 cotangent is rounded to meet a bfloat16 factor, as the other factor was."""
        arrays, summed = jaxprs.types(equation.invars), equation.params["dimension_numbers"][0]
        dtype = TYPES[str(min((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize))]
        left, right = (
            f"{self._masked(x, array, axes, '0')}.to({dtype})"
            for x, array, axes in zip(given, arrays, summed, strict=True)
        )
        if arrays[0].ndim == arrays[1].ndim == 2:
            left = left if summed[0][0] == 1 else f"tl.trans({left})"
            right = right if summed[1][0] == 0 else f"tl.trans({right})"
            is_exact = jax.lax.Precision.HIGHEST in jax.tree.leaves(equation.params["precision"])
            return f"tl.dot({left}, {right}, input_precision='{'ieee' if is_exact else 'tf32'}')"
        # Tensor cores take no vectors.
        left, right = f"{left}.to(tl.float32)", f"{right}.to(tl.float32)"
        if not summed[0]:
            return f"{left}[:, None] * {right}[None, :]"
        axis = summed[0][0] if arrays[0].ndim == 2 else summed[1][0]
        left, right = (
            x + expanded([axis], 2) * (array.ndim == 1)
            for x, array in zip((left, right), arrays, strict=True)
        )
        return f"tl.sum({left} * {right}, {axis})"

    def _masked(self, x: str, array: Any, axes: Sequence[int], fill: str) -> str:
        for axis in axes:
            if (size := array.shape[axis]) != self.shape(array.shape)[axis]:
                limit = "rows_in_use" if size == ROWS else size
                x = f"tl.where({self.iota(array.shape, axis)} < {limit}, {x}, {fill})"
        return x

    def _name(self, expression: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"


def expanded(axes: Sequence[int], rank: int) -> str:
    """The subscript that puts an array's axes at these places among `rank`."""
    return f"[{', '.join(':' if axis in axes else 'None' for axis in range(rank))}]"


def _has_translation(equation: JaxprEqn) -> bool:
    arrays = jaxprs.types([*equation.invars, *equation.outvars])
    if any(isinstance(x, Literal) and jaxprs.types([x])[0].shape for x in equation.invars):
        return False
    match equation.primitive.name:
        case "reshape" | "squeeze":
            before, after = ([size for size in x.shape if size > 1] for x in arrays)
            permutes = equation.primitive.name == "reshape" and equation.params["dimensions"]
            return before == after != [] and not permutes
        case "dot_general":
            summed, batch = equation.params["dimension_numbers"]
            are_plain = all(is_real(x) and x.ndim in (1, 2) and min(x.shape) > 1 for x in arrays)
            return are_plain and not batch[0] and len(summed[0]) <= 1
        case "top_k":
            return arrays[0].ndim == 2 and equation.params.get("axis", 1) == 1
        case "argmax" | "reduce_max":
            return arrays[0].dtype != bool
        case name:
            return name in {*ELEMENTWISE, *_REDUCTIONS, "broadcast_in_dim", "iota", "transpose"}


def _elementwise(equation: JaxprEqn, x: list[str]) -> str:
    first, result = jaxprs.types([equation.invars[0], equation.outvars[0]])
    match equation.primitive.name:
        case "convert_element_type":
            return f"{x[0]} != 0" if result.dtype == bool else x[0]
        case "div":
            return f"{x[0]} {'/' if is_real(result) else '//'} {x[1]}"
        case "integer_pow":
            power = " * ".join(x * abs(equation.params["y"])) or f"tl.zeros_like({x[0]}) + 1"
            return power if equation.params["y"] >= 0 else f"1 / ({power})"
        case "select_n":
            chosen = x[1]
            for number, case in enumerate(x[2:], start=1):
                is_case = x[0] if first.dtype == bool else f"{x[0]} >= {number}"
                chosen = f"tl.where({is_case}, {case}, {chosen})"
            return chosen
        case name:
            return _FORMULAS[name].format(*x)


def _literal(x: Literal) -> str:
    (array,) = jaxprs.types([x])
    value = float(x.val) if is_real(array) else int(x.val)
    number = repr(value) if math.isfinite(value) else f"float('{value}')"
    return f"tl.full([], {number}, {TYPES[str(array.dtype)]})"


def _widened(name: str, array: Any) -> str:
    return f"{name}.to(tl.float32)" if array.dtype == jnp.bfloat16 else name


def _lowest(array: Any) -> str:
    return "float('-inf')" if is_real(array) else str(jnp.iinfo(array.dtype).min)
