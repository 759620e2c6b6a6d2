"""Calling a Triton kernel from JAX, with its arguments by name."""

import hashlib
import linecache
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl
from jax.custom_batching import sequential_vmap
from jax.interpreters.partial_eval import dce_rules
from jaxtyping import Array

from sut.kernels.gpu.interpreter import interpret
from sut.kernels.gpu.tuning import Tuning

# XLA assembles the kernels. Left alone, Triton writes PTX that only the newest CUDA can read.
PTX_VERSION = 88  # That of CUDA 12.9.


class _Call(NamedTuple):
    entry: triton.JITFunction  # Of the arrays, then the sizes, then the results.
    sizes: tuple[int, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    grid: tuple[int, ...]
    warps: int
    stages: int
    registers: int | None


@dataclass(frozen=True)
class _Fields:
    """A dataclass whose fields are constants. Triton 3.6 does not take them so by itself."""

    of: Any

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_"):
            raise AttributeError(name)
        return tl.constexpr(getattr(self.of, name))


def launch(
    name: str,
    kernel: triton.JITFunction,
    tuning: Tuning,
    grid: tuple[int, ...],
    inputs: Mapping[str, Any],
    results: Mapping[str, jax.ShapeDtypeStruct | None],
    *,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
    **constants: Any,
) -> list[Any]:
    """The results, in order. An input or a result that is None is None in the kernel too.

    An input may be a named tuple of others. A kernel is compiled once for all values of its
    integer inputs, but anew for its constants.
    """
    leaves: dict[str, Any] = {}
    arguments = tuple(f"{key}={_bind(key, x, leaves)}" for key, x in {**inputs, **results}.items())
    sizes = {key: x for key, x in leaves.items() if isinstance(x, int)}
    shapes = {key: x for key, x in results.items() if x is not None}
    arrays = {key: x for key, x in leaves.items() if key not in sizes | shapes}
    constants |= {f"{key}_type": type(x) for key, x in inputs.items() if isinstance(x, tuple)}
    if not tuning.interpret:
        constants = {key: _Fields(x) if is_dataclass(x) else x for key, x in constants.items()}
    entry = _entry(name, kernel, (*arrays, *sizes, *shapes), arguments, tuple(constants.items()))
    call = _Call(entry, (*sizes.values(),), (*shapes.values(),), grid, warps, stages, registers)
    found = dict(zip(shapes, _jitted(call, tuning)(*arrays.values()), strict=True))
    return [found.get(key) for key in results]


def jit_source(source: str, scope: Mapping[str, Any]) -> triton.JITFunction:
    """The Triton function that `source` defines."""
    file = f"<kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton reads a function's source as `inspect` does, from this cache.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), {"__name__": __name__, "tl": tl, **scope}, defined)
    return triton.jit(*defined.values())


def precision() -> str:
    """Of products in float32. As in XLA, they are rounded to TF32 unless JAX is told otherwise."""
    wanted = jax.config.values["jax_default_matmul_precision"]
    return "ieee" if wanted in ("highest", "float32", "F32_F32_F32") else "tf32"


def _bind(name: str, value: Any, leaves: dict[str, Any]) -> str:
    """The expression that rebuilds an argument from the flat `leaves`, which this adds to."""
    if value is None:
        return "None"
    if hasattr(value, "_asdict"):
        members = (_bind(f"{name}_{key}", x, leaves) for key, x in value._asdict().items())
        return f"{name}_type({', '.join(members)})"
    leaves[name] = value
    return name


@cache
def _entry(
    name: str,
    kernel: triton.JITFunction,
    parameters: tuple[str, ...],
    arguments: tuple[str, ...],
    constants: tuple[tuple[str, Any], ...],
) -> triton.JITFunction:
    """`kernel` with flat parameters and its constants bound, under the name that profiles show."""
    scope = {key: x if callable(x) else tl.constexpr(x) for key, x in constants}
    arguments += tuple(f"{key}={key}" for key in scope if key in kernel.arg_names)
    source = f"def {name}({', '.join(parameters)}):\n    _kernel({', '.join(arguments)})\n"
    # The interpreter takes over the modules of Triton that it finds in this scope.
    return jit_source(source, {"_kernel": kernel, "_core": tl.core, **scope})


@cache
def _jitted(call: _Call, tuning: Tuning) -> Callable[..., tuple[Array, ...]]:
    """Equal calls share one trace and one lowering. Under `vmap`, they run one after another."""
    return jax.jit(sequential_vmap(partial(_run, call, tuning)))


def _run(call: _Call, tuning: Tuning, *arrays: Array) -> tuple[Array, ...]:
    if tuning.interpret:
        run = partial(interpret, call.entry, call.grid, call.sizes, call.results)
        return jax.pure_callback(run, call.results, *arrays)
    import jax_triton  # Its older releases need JAX's CUDA plugin, which the interpreter does not.

    options: dict[str, Any] = {"out_shape": call.results}
    if jax_triton.__version_info__ >= (0, 4):
        backend = {"ptx_version": PTX_VERSION, "maxnreg": call.registers, "enable_fp_fusion": True}
        options = {"out_type": call.results, "backend_options": backend}
    if jax.__version_info__ >= (0, 12):
        # jax-triton 0.4.1 has its own rule for unused calls, in a form that JAX no longer takes.
        dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)
    return jax_triton.triton_call(
        *arrays,
        *call.sizes,
        kernel=call.entry,
        name=call.entry.__name__,
        grid=call.grid,
        num_warps=call.warps,
        num_stages=call.stages,
        compute_capability=tuning.capability,
        **options,
    )
