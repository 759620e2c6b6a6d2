"""A back end's outputs and gradients against the reference's in full float32."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from sut.config import ModelConfig
from sut.doctor.checks import CHECKS, Check, Chosen, Mask
from sut.errors import first_line
from sut.kernels import Kernels
from sut.kernels.reference import Reference
from sut.model.block import States
from sut.model.weights import Weights, parameters_of, weights_of, with_weights

SHAPE = (6, 80)  # An even number of sequences, long enough for attention's largest kernels.
LIVE_SHARES = (1, 0.5, 0)
# Relative errors. Even in float32, accelerators multiply with only 8 to 11 bits.
EXACT, ROUNDED = 1e-3, 5e-2
MIN_ROUTED_ALIKE = 0.25


class Finding(NamedTuple):
    """Each error is the largest of any array's, relative to its norm. None if there is none."""

    check: str
    output_error: float | None
    gradient_error: float | None
    problem: str | None


class _Passes(NamedTuple):
    outputs: PyTree
    gradients: PyTree
    chosen: Chosen


def examine(
    config: ModelConfig,
    kernels: Kernels,
    names: Sequence[str] = (),
    shape: tuple[int, int] = SHAPE,
    gradients: bool = True,
) -> list[Finding]:
    """The named checks, or all, at the config's sizes: with no token halted, half, and all.

    One expert gets no tokens, and the states of halted tokens are NaN.
    """
    shape = (shape[0], min(shape[1], config.attention.max_tokens or shape[1]))

    def finding(name: str) -> Finding:
        try:
            return _compare(name, config, kernels, shape, gradients)
        except Exception as error:  # Compilers and drivers fail in many ways, and all count.
            return Finding(name, None, None, f"{type(error).__name__}: {first_line(error)}")

    with ThreadPoolExecutor() as pool:  # Compiling takes nearly all the time.
        return list(pool.map(finding, names or CHECKS))


def _compare(
    name: str, config: ModelConfig, kernels: Kernels, shape: tuple[int, int], backward: bool
) -> Finding:
    check, rng = CHECKS[name], np.random.default_rng(0)
    check = check._replace(differentiable=check.differentiable and backward)
    module = nnx.eval_shape(lambda: check.build(config))
    wide = nnx.eval_shape(lambda: check.build(config.model_copy(update={"dtype": "float32"})))
    states = rng.standard_normal((2, *shape, config.width), np.float32)
    inputs = jax.device_put((_drawn(weights_of(module), rng), *states))
    ours = partial(jax.jit(partial(_both_passes, check, module, kernels)), *inputs)
    reference = partial(jax.jit(_exactly(partial(_both_passes, check, wide, Reference))), *inputs)
    outputs: list[float] = []
    gradients: list[float] = []
    for share in LIVE_SHARES:
        live = rng.random(shape) < share
        found, expected = jax.device_get((ours(live), reference(live)))
        alike = live if found.chosen is None else live & (found.chosen == expected.chosen).all(-1)
        if alike.sum() < MIN_ROUTED_ALIKE * live.sum():
            return Finding(name, None, None, "its router chooses other experts")
        if (alike != live).any():  # Rounding rerouted these, and halting them changes no other.
            found, expected = jax.device_get((ours(alike), reference(alike)))
        outputs += _errors(found.outputs, expected.outputs)
        gradients += _errors(found.gradients, expected.gradients)
    if not np.isfinite(outputs + gradients).all():
        return Finding(name, None, None, "it gives numbers that are not finite")
    allowed = EXACT if config.dtype == "float32" and jax.default_backend() == "cpu" else ROUNDED
    worst = max(outputs + gradients)
    problem = f"it is off by {worst:.2g}, where {allowed} is allowed" if worst > allowed else None
    return Finding(name, max(outputs), max(gradients, default=None), problem)


def _exactly(function: Callable[..., _Passes]) -> Callable[..., _Passes]:
    def with_full_precision(*arguments: Any) -> _Passes:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return with_full_precision


def _both_passes(
    check: Check,
    module: nnx.Module,
    kernels: Kernels,
    weights: Weights,
    x: States,
    other: States,
    live: Mask,
) -> _Passes:
    trained = {name: weights[name] for name in parameters_of(module)}

    def run(trained: Weights, x: States, other: States) -> tuple[PyTree, Chosen]:
        x += jnp.where(live[..., None], 0, jnp.nan)
        return check.run(with_weights(module, weights | trained), kernels, x, other, live)

    if not check.differentiable:
        outputs, chosen = run(trained, x, other)
        return _Passes(outputs, None, chosen)
    outputs, pull_back, chosen = jax.vjp(run, trained, x, other, has_aux=True)
    cotangents = jax.tree.map(lambda y: jax.random.normal(jax.random.key(0), y.shape), outputs)
    return _Passes(outputs, pull_back(cotangents), chosen)


def _drawn(shapes: Weights, rng: np.random.Generator) -> dict[str, np.ndarray]:
    weights = {}
    for name, x in shapes.items():
        scale = x.shape[-2] ** -0.5 if name.endswith(("kernel", "down", "up")) else 0.3
        weights[name] = name.endswith("scale") + scale * rng.standard_normal(x.shape, np.float32)
        weights[name] = weights[name].astype(x.dtype)  # State may be of any type.
    for router in (n.removesuffix("out.kernel") for n in shapes if n.endswith("router.out.kernel")):
        # In the paper's router, a few constant hidden units keep tokens from the first expert.
        if router + "hidden.bias" in weights:
            weights[router + "hidden.bias"][:4], weights[router + "out.kernel"][:4, 0] = 10, -5
    return weights


def _errors(found: PyTree, expected: PyTree) -> list[float]:
    """An array that should be next to zero is held to a small part of the largest."""
    ours, theirs = ([np.asarray(x, float) for x in jax.tree.leaves(t)] for t in (found, expected))
    norms = [float(np.linalg.norm(y)) for y in theirs]
    least = max(1e-3 * max(norms, default=0), 1e-20)
    return [
        float(np.linalg.norm(x - y)) / max(norm, least)
        for x, y, norm in zip(ours, theirs, norms, strict=True)
    ]
