"""A step count that follows the logarithm of the length."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from sut.config import ModelConfig


def log_steps(tokens: Int[Array | np.ndarray, "*places"] | int, maximum: int) -> Any:
    """`⌈log₂ tokens⌉` from 1 to `maximum`, in whole numbers, so that no rounding can add a step."""
    return sum((tokens > 2**power for power in range(1, min(maximum, 30))), tokens * 0 + 1)


def step_limits(
    config: ModelConfig,
    mask: Bool[Array | np.ndarray, "batch length"],
    causal: bool,
    documents: Int[Array, "batch length"] | None = None,
) -> Any:
    """Each token's maximum depth. Under a causal mask, only the tokens up to it count."""
    if not config.log_steps:
        return config.steps
    if documents is None:
        return log_steps(mask.cumsum(1) if causal else mask.sum(1, keepdims=True), config.steps)

    def tokens_of_own_document(mask: Array, documents: Array) -> Array:
        before = jnp.cumulative_sum(mask, include_initial=True)
        begin, end = (jnp.searchsorted(documents, documents, side) for side in ("left", "right"))
        return (before[1:] if causal else before[end]) - before[begin]

    return log_steps(jax.vmap(tokens_of_own_document)(jnp.asarray(mask), documents), config.steps)
