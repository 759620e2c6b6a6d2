"""The loop that a back end is asked to run, and two ways of running it in plain JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

Number = Int[Array, ""]
Mask = Bool[Array, "batch length"]

# Each unrolled step takes time to compile, which only a large state pays back.
MAX_UNROLLED_STEPS, MIN_UNROLLED_STATE = 16, 2**20
# A scan stores its own copy of each array that it keeps, even of a weight that was only cast.
_CHEAPER_TO_REDO = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}


class Loop(NamedTuple):
    """Up to `steps` steps. Once no token is live, none may become live again."""

    step: Callable[[PyTree, Number, Mask], tuple[PyTree, PyTree]]  # Gives a carry and a record.
    live_mask: Callable[[PyTree, Number], Mask]  # The tokens that take this step.
    steps: int
    remat: bool = False  # The backward pass keeps only each step's carry, and redoes the rest.


def run_while_live(
    loop: Loop, carry: PyTree, anyone: Callable[[Mask], Bool[Array, ""]]
) -> tuple[Any, Any]:
    """Skips the steps that have no live token. A GPU must ask the host before each step."""
    step = jax.jit(loop.step)  # So that finding the shape of a record does not trace it again.

    def step_or_skip(carry: PyTree, number: Number) -> tuple[PyTree, PyTree]:
        inputs = (carry, number, mask := loop.live_mask(carry, number))
        no_record = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, *inputs)[1])
        return jax.lax.cond(anyone(mask), lambda: step(*inputs), lambda: (carry, no_record))

    return _scan(step_or_skip, carry, loop)


def run_every_step(loop: Loop, carry: PyTree) -> tuple[Any, Any]:
    """For kernels that skip halted tokens by themselves, so that the host decides nothing."""

    @jax.jit
    def step(carry: PyTree, number: Number) -> tuple[PyTree, PyTree]:
        mask = loop.live_mask(carry, number)
        carry, record = loop.step(carry, number, mask)
        return carry, (mask, record)

    is_large = max(x.size for x in jax.tree.leaves(carry)) >= MIN_UNROLLED_STATE
    unrolls = is_large and not loop.remat and 0 < loop.steps <= MAX_UNROLLED_STEPS
    carry, (masks, records) = (_unroll if unrolls else _scan)(step, carry, loop)
    taken = masks.any((1, 2))

    def zero_if_skipped(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(taken, range(1, x.ndim)), x, jnp.zeros_like(x))

    return carry, jax.tree.map(zero_if_skipped, records)


def _scan(step: Callable[..., Any], carry: PyTree, loop: Loop) -> tuple[Any, Any]:
    def keep(primitive: Any, *_: Any, **__: Any) -> bool:
        return not loop.remat and primitive.name not in _CHEAPER_TO_REDO

    step = jax.checkpoint(step, policy=keep, prevent_cse=False)
    return jax.lax.scan(step, carry, jnp.arange(loop.steps))


def _unroll(step: Callable[..., Any], carry: PyTree, loop: Loop) -> tuple[Any, Any]:
    """A scan copies what the backward pass needs into a stack and out again. This does not."""
    records = []
    for number in range(loop.steps):
        carry, record = step(carry, jnp.asarray(number, jnp.int32))
        records.append(record)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *records)
