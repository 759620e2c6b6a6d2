"""From a query's term for each clipped offset to its term for each key, and back."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sut.kernels.derivatives import with_all_derivatives

Position = Int[Array, "groups rows"]
ByOffset = Float[Array, "groups heads rows k offsets"]
ByPosition = Float[Array, "groups heads rows k positions"]


def _offsets(position: Position, positions: int) -> Int[Array, "groups 1 rows 1 positions"]:
    return (jnp.arange(positions)[None, None] - position[..., None])[:, None, :, None]


def spread(reach: int, positions: int, by_offset: ByOffset, position: Position) -> ByPosition:
    """For queries at `position`, and keys at the first so many `positions`."""
    fast, plain = (partial(f, reach, positions) for f in (_spread, _spread.fun))
    return with_all_derivatives(fast, plain, by_offset, position)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _spread(reach: int, positions: int, by_offset: ByOffset, position: Position) -> ByPosition:
    return pick(by_offset, _offsets(position, positions), reach)


def pick(
    by_offset: ByOffset, offset: Int[Array, "groups 1 rows 1 positions"], reach: int
) -> ByPosition:
    column = jnp.clip(offset, -reach, reach) + reach
    return jnp.take_along_axis(by_offset, column, axis=-1, mode="promise_in_bounds")


def _collect(
    reach: int, positions: int, position: Position, grad: ByPosition
) -> tuple[ByOffset, None]:
    """The gradient of `spread` as a gather. Left to itself, JAX would make it a slow scatter."""
    if reach == 0:
        return grad.sum(-1, keepdims=True), None
    offset = _offsets(position, positions)
    before = jnp.where(offset <= -reach, grad, 0).sum(-1, keepdims=True)
    after = jnp.where(offset >= reach, grad, 0).sum(-1, keepdims=True)
    key = (position[..., None] + jnp.arange(1 - reach, reach)[None, None])[:, None, :, None]
    inside = jnp.take_along_axis(
        grad, jnp.clip(key, 0, positions - 1), axis=-1, mode="promise_in_bounds"
    )
    inside = jnp.where((key >= 0) & (key < positions), inside, 0)
    return jnp.concatenate([before, inside, after], axis=-1), None


_spread.defvjp(lambda *arguments: (_spread(*arguments), arguments[-1]), _collect)
