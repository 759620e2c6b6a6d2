"""The truth tables of formulas in prefix notation, worked out on the device."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from sut.tasks.logic.formulas import IDS

Stack = Shaped[Array, "length table"]  # The top comes first.


def evaluate(
    source: Int[Array, "batch length"], variables: Shaped[np.ndarray, "tokens table"]
) -> Shaped[Array, "batch length table"]:
    """At each token, the table of the subformula that it heads. A table is booleans or bits."""

    def read(stack: Stack, token: Int[Array, ""]) -> tuple[Stack, Shaped[Array, " table"]]:
        """Replace the token's operands by its value. Markers and padding push an unread one."""
        kinds = [token == IDS[name] for name in ("not", "and", "or")]
        results = [~stack[0], stack[0] & stack[1], stack[0] | stack[1]]
        value = jnp.select(kinds, results, jnp.asarray(variables)[token])
        operands = jnp.select(kinds, [1, 2, 2], 0)
        return jnp.roll(stack, 1 - operands, axis=0).at[0].set(value), value

    empty = jnp.zeros((source.shape[1], variables.shape[1]), variables.dtype)
    return jax.vmap(lambda ids: jax.lax.scan(read, empty, ids, reverse=True)[1])(source)
