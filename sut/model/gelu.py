"""The exact GELU."""

import jax
from jaxtyping import Array, Float


def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    # `jax.nn.gelu` gets the same values from erfc, which costs XLA several times more than erf.
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))
