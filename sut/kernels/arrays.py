"""Masking and reshaping the leading axes of every array in a tree."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree


def select_rows(mask: Bool[Array, "..."], new: PyTree, old: PyTree) -> Any:
    """`jnp.where` with a mask over the leading axes."""
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b),
        new,
        old,
    )


def keep_rows(mask: Bool[Array, "..."], arrays: PyTree) -> Any:
    """Zero what the mask leaves out. Unlike a product, this stops a NaN."""
    return select_rows(mask, arrays, jax.tree.map(jnp.zeros_like, arrays))


def merge_axes(arrays: PyTree, count: int) -> Any:
    """Flatten the first `count` axes into one."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, count), arrays)


def split_axis(arrays: PyTree, shape: tuple[int, ...]) -> Any:
    """Undo `merge_axes`."""
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), arrays)
