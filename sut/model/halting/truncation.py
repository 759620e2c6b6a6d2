"""Truncated backpropagation: the gradient passes through only the last steps of a loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from sut.kernels import Live
from sut.kernels.loops import Loop
from sut.model.depth import Unrolling


def repeat_truncated(
    live: Live, loop: Loop, start: PyTree, unrolling: Unrolling
) -> tuple[Any, Any]:
    """As `Live.repeat`, but in two loops, so that the first needs no backward pass."""
    assert unrolling.backprop_steps is not None
    skipped = jnp.maximum(unrolling.steps - unrolling.backprop_steps, 0)
    early = Loop(
        loop.step,
        lambda carry, number: loop.live_mask(carry, number) & (number < skipped),
        loop.steps - unrolling.backprop_steps,
        remat=True,  # It then keeps almost nothing for the backward pass that never comes.
    )
    late = Loop(
        lambda carry, number, mask: loop.step(carry, skipped + number, mask),
        lambda carry, number: loop.live_mask(carry, skipped + number),
        unrolling.backprop_steps,
        loop.remat,
    )
    middle, early_records = jax.lax.stop_gradient(live.repeat(early, start))
    # If no step was skipped, the gradient reaches the input.
    middle = jax.tree.map(lambda x, first: jnp.where(skipped > 0, x, first), middle, start)
    end, late_records = live.repeat(late, middle)

    def in_order(early: Array, late: Array) -> Array:
        room = jnp.concatenate([early, jnp.zeros_like(late)])
        return jax.lax.dynamic_update_slice_in_dim(room, late, skipped, axis=0)

    return end, jax.tree.map(in_order, early_records, late_records)
