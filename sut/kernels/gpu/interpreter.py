"""Running a kernel on the CPU, in Triton's interpreter. It works in float32 throughout."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import (
    InterpretedFunction,
    InterpreterOptions,
    TensorHandle,
    interpreter_builder,
)

from sut.kernels.gpu import functions

_TYPES = {"bool": tl.int1, "int32": tl.int32, "uint32": tl.uint32, "float32": tl.float32}
_ONE_AT_A_TIME = threading.Lock()  # The interpreter replaces Triton's functions while it runs.


def interpret(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    sizes: Sequence[int],
    shapes: Sequence[jax.ShapeDtypeStruct],
    *inputs: Any,
) -> tuple[np.ndarray, ...]:
    """What the kernel leaves unwritten is NaN, or −1, so that reading it shows."""
    arrays = [np.ascontiguousarray(x, _widened(x.dtype)) for x in map(np.asarray, inputs)]
    results = [_unwritten(x.shape, _widened(x.dtype)) for x in shapes]
    with (
        _ONE_AT_A_TIME,
        np.errstate(all="ignore"),
        # TRITON_INTERPRET=1 would do this for the whole process, which then compiles nothing.
        patch.object(triton.JITFunction, "__call__", _call),
        patch.object(functions, "bfloat16", tl.float32),  # It cannot multiply in bfloat16.
        # Looking for overflows takes most of the time, and hashes overflow on purpose.
        patch.object(interpreter_builder, "options", InterpreterOptions(sanitize_overflow=False)),
    ):
        _interpreted(kernel.fn)[grid](*map(_pointer, arrays), *sizes, *map(_pointer, results))
        return tuple(x.astype(shape.dtype) for x, shape in zip(results, shapes, strict=True))


_interpreted = cache(InterpretedFunction)


def _call(function: triton.JITFunction, *arguments: Any, **options: Any) -> Any:
    options = {key: _plain(x) for key, x in options.items()}
    return _interpreted(function.fn).rewrite()(*map(_plain, arguments), **options)


def _plain(x: Any) -> Any:
    return x.value if isinstance(x, tl.constexpr) else x


def _pointer(x: np.ndarray) -> tl.tensor:
    kind = tl.pointer_type(_TYPES[x.dtype.name])
    return tl.tensor(TensorHandle(np.array([x.ctypes.data], np.uint64), kind), kind)


def _widened(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == jnp.bfloat16 else dtype


def _unwritten(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, np.nan if dtype == np.float32 else -1).astype(dtype)
