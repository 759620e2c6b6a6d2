"""The weights of geometric attention (Csordás, Irie and Schmidhuber, 2022)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Scores = Float[Array, "groups heads queries k keys"]


def nearest_match(
    logits: Scores,
    visible: Bool[Array, "#groups #heads queries 1 keys"],
    offset: Int[Array, "groups 1 queries 1 keys"],
) -> Scores:
    """`p_j · Π (1 − p_k)` over the keys `k` that are nearer than `j`. The right wins a tie."""
    log_miss = jnp.where(visible, jax.nn.log_sigmoid(-logits), 0)
    # The nearer keys lie between `j` and its mirror image in the query, so two sums cover them.
    total = jnp.cumsum(log_miss, axis=-1)
    mirror = jnp.arange(logits.shape[-1]).reshape(1, 1, 1, 1, -1) - 2 * offset
    to_mirror = jnp.where(mirror < 0, 0, jnp.take_along_axis(total, mirror, -1, mode="clip"))
    # With log p = logit + log(1 − p).
    log_weight = logits + jnp.where(offset > 0, total - to_mirror, to_mirror - total + log_miss)
    return jnp.exp(jnp.where(visible, log_weight, -jnp.inf))
