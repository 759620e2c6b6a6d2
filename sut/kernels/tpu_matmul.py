"""A grouped matmul for TPUs, on the megablox kernels that come with JAX."""

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jaxtyping import Array, Float, Int

from sut.kernels.interface import ExpertWeights, keep_rows

LANES = 128  # Each side of a tile is a multiple of this.
LARGEST_TILE = 512


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    layer: ExpertWeights,
    sizes: Int[Array, " experts"],
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    """A `GroupedMatmul`. Megablox visits only the tiles that hold rows of a group."""
    rows = len(x)
    padded = jnp.pad(x, ((0, -rows % _tile(rows // len(sizes))), (0, 0)))
    tiling = (_tile(rows // len(sizes)), *map(_tile, layer.kernel.shape[1:]))
    kernel = layer.kernel.astype(x.dtype)
    y = gmm(padded, kernel, sizes, x.dtype, tiling, None, None, False, interpret)[:rows]
    if layer.bias is None:
        return y
    # A product, because the gradient of a gather is a scatter, which a TPU does slowly.
    row, ends = jnp.arange(rows)[:, None], jnp.cumsum(sizes)[None]
    member = (ends - sizes[None] <= row) & (row < ends)
    bias = keep_rows(sizes > 0, layer.bias).astype(x.dtype)
    return keep_rows(member.any(1), y + member.astype(x.dtype) @ bias)


def _tile(size: int) -> int:
    return min(LARGEST_TILE, max(1, size // LANES) * LANES)
