"""Refusing a user's part that lets a token see what it must not: another row, or the future.

Such a model trains to a fine loss, and then gives other answers in another batch, or in decoding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from sut.config import Config, ModelConfig, Section
from sut.config.choices import Choice
from sut.config.own_parts import own_parts
from sut.errors import UserError
from sut.kernels import REFERENCE
from sut.model.pairs import PairEncoder
from sut.model.stack import Stack
from sut.model.weights import refusing_assignments, weights_of, with_weights

_ROWS, _LENGTH, _TRIALS = 2, 8, 2
_TOLERANCE = 1e-4  # A part may subtract the batch's maximum, which changes only the rounding.
_OTHER_ROW = "lets one row of a batch change another"
_LATER = "lets a token see later ones, so training would give away the answers"
_EARLIER = "reads earlier positions, which it is not given when tokens are decoded one at a time"

# These programs are run for less time than they take to compile.
_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

SectionT = TypeVar("SectionT", bound=Section)
ModuleT = TypeVar("ModuleT", bound=nnx.Module)
States = Float[Array, "batch length width"]


def check_independence(config: Config) -> None:
    """Perturbs the inputs of a small copy of the model. Built-in parts are not checked."""
    parts = list(own_parts(config.model))
    if not parts or not (fault := _fault(config.model, parts)):
        return
    for part in parts if len(parts) > 1 else ():
        if own := _fault(_with_only(config.model, parts, part), [part]):
            parts, fault = [part], own
            break
    names = " with ".join(f"the {part} (model.{part.key})" for part in parts)
    raise UserError(
        f"{names} {fault}. Make it treat each token by itself, with no shift, sum or mean along "
        "the batch or the length."
    )


def _fault(config: ModelConfig, parts: Sequence[Choice]) -> str | None:
    kinds = {part.kind for part in parts}
    config = _small(config, "activation" in kinds)
    with jax.default_matmul_precision("highest"), refusing_assignments():
        if "pair encoder" in kinds and _pairs_mix(config):
            return _OTHER_ROW
        return _stack_fault(config) if kinds - {"pair encoder"} else None


def _stack_fault(config: ModelConfig) -> str | None:
    causal = any(config.stacks.values())
    stack = _disturbed(lambda: Stack(config, causal=causal, rngs=nnx.Rngs(0)))
    together = np.zeros((_ROWS, _LENGTH), np.int32)
    apart = together + np.arange(_LENGTH, dtype=np.int32)  # Attention then joins no two tokens.

    @_jit
    def run(weights: PyTree, x: States, documents: Int[Array, "batch length"]) -> PyTree:
        found = with_weights(stack, weights)(
            x, documents >= 0, threshold=1.0, key=jax.random.key(0), documents=documents
        )
        by_step = (found.remaining, found.routing)
        return found.states, jax.tree.map(lambda y: jnp.moveaxis(y, 0, 2), by_step)

    def spreads(changed: Any, documents: Int[np.ndarray, "batch length"]) -> bool:
        shape = (_ROWS, _LENGTH, config.width)
        return _spreads(lambda x: run(weights_of(stack), x, documents), shape, changed)

    if any(spreads(row, together) for row in range(_ROWS)):
        return _OTHER_ROW
    if causal and any(spreads(np.s_[:, n:], together) for n in range(1, _LENGTH)):
        return _LATER
    if "decoder" in config.stacks and any(spreads(np.s_[:, n], apart) for n in range(_LENGTH)):
        return _EARLIER
    return None


def _pairs_mix(config: ModelConfig) -> bool:
    join = _disturbed(lambda: PairEncoder.chosen(config, "pair_encoder", nnx.Rngs(0)))
    run = _jit(lambda x: join(x[:, 0], x[:, 1]))
    return any(_spreads(run, (_ROWS, 2, config.width), row) for row in range(_ROWS))


def _spreads(run: Callable[[Any], PyTree], shape: tuple[int, ...], changed: Any) -> bool:
    """Whether new inputs at the index `changed` give new outputs anywhere else."""
    before, *others = np.random.default_rng(0).normal(size=(1 + _TRIALS, *shape))
    usual = jax.tree.leaves(run(before))
    for other in others:
        x = before.copy()
        x[changed] = 3 * other[changed] + 1
        for old, new in zip(usual, jax.tree.leaves(run(x)), strict=True):
            differs = ~np.isclose(old, new, _TOLERANCE, _TOLERANCE, equal_nan=True)
            differs[changed] = False
            if differs.any():
                return True
    return False


def _disturbed(make: Callable[[], ModuleT]) -> ModuleT:
    """A weight that starts at zero would hide whatever passes through it."""
    weights, rng = _jit(lambda: weights_of(make()))(), np.random.default_rng(0)

    def disturb(x: np.ndarray) -> np.ndarray:
        if not np.issubdtype(x.dtype, np.floating):
            return x
        return (x + rng.normal(0, 0.3 * max(x.shape, default=1) ** -0.5, x.shape)).astype(x.dtype)

    weights = jax.tree.map(disturb, jax.device_get(weights))
    return with_weights(nnx.eval_shape(make), jax.device_put(weights))


def _small(config: ModelConfig, keeps_hidden: bool) -> ModelConfig:
    """Sizes that a part may depend on stay. With two experts chosen, the gates show the logits."""
    changes: dict[str, Any] = {"steps": min(config.steps, 3 if config.tied else 1), "group": 1}
    changes |= {"prelude": 0, "coda": 0, "log_steps": False, "remat": False}
    changes |= {"kernels": REFERENCE, "dtype": "float32", "attention.pattern": "dense"}
    changes |= {} if keeps_hidden else {"feed_forward.hidden": 16}
    for name in ("attention", "feed_forward"):
        layer = getattr(config, name)
        changes[f"{name}.top_k"] = max(layer.top_k, min(layer.experts, 2))
    return _changed(config, changes)


def _with_only(config: ModelConfig, parts: Sequence[Choice], kept: Choice) -> ModelConfig:
    others = [part.key for part in parts if part != kept]
    return _changed(config, {key: attrgetter(key)(ModelConfig()) for key in others})


def _changed(section: SectionT, changes: dict[str, Any]) -> SectionT:
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        new = _changed(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: new})
    return section
