"""A grouped matmul for TPUs, on the megablox kernels that come with JAX."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array, Bool, Float, Int

from sut.kernels.arrays import keep_rows
from sut.kernels.interface import ExpertWeights

LANES = 128  # Each side of a tile is a multiple of this.
LARGEST_TILE = 512
_Tiling = tuple[int, int, int]  # Of one product: its rows, its inputs and its outputs.


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    layer: ExpertWeights,
    sizes: Int[Array, " experts"],
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    """A `GroupedMatmul`. Megablox visits only the tiles that hold rows of a group."""
    return _linear(interpret, x, layer, sizes)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(
    interpret: bool,
    x: Float[Array, "rows inputs"],
    layer: ExpertWeights,
    sizes: Int[Array, " experts"],
) -> Float[Array, "rows outputs"]:
    tiling, kernel = _tiling(len(x), layer), layer.kernel.astype(x.dtype)
    y = gmm(_padded(x, tiling), kernel, sizes, x.dtype, tiling, interpret=interpret)[: len(x)]
    if layer.bias is None:
        return y
    member = _members(len(x), sizes)
    bias = keep_rows(sizes > 0, layer.bias).astype(x.dtype)
    return keep_rows(member.any(1), y + member.astype(x.dtype) @ bias)


def _backward(
    interpret: bool,
    saved: tuple[Float[Array, "rows inputs"], ExpertWeights, Int[Array, " experts"]],
    dy: Float[Array, "rows outputs"],
) -> tuple[Float[Array, "rows inputs"], ExpertWeights, None]:
    """Megablox's own rule would round the weights' gradients to the type of `x`."""
    x, layer, sizes = saved
    tiling, kernel = _tiling(len(x), layer), layer.kernel.astype(x.dtype)
    left, right = _padded(x, tiling), _padded(dy, tiling)
    # The first product sums over the layer's outputs. `tgmm` names its axes as the layer does.
    swapped = (tiling[0], tiling[2], tiling[1])
    dx = gmm(right, kernel, sizes, x.dtype, swapped, transpose_rhs=True, interpret=interpret)
    d_kernel = tgmm(left.T, right, sizes, layer.kernel.dtype, tiling, interpret=interpret)
    d_bias = None
    if layer.bias is not None:
        member = _members(len(x), sizes)
        used = keep_rows(member.any(1), dy)
        d_bias = jnp.dot(member.T.astype(dy.dtype), used, preferred_element_type=layer.bias.dtype)
    return dx[: len(x)], ExpertWeights(d_kernel, d_bias), None


_linear.defvjp(lambda interpret, *inputs: (_linear(interpret, *inputs), inputs), _backward)


def _members(rows: int, sizes: Int[Array, " experts"]) -> Bool[Array, "rows experts"]:
    """To pick biases by a product: the gradient of a gather is a scatter, slow on a TPU."""
    row, ends = jnp.arange(rows)[:, None], jnp.cumsum(sizes)[None]
    return (ends - sizes[None] <= row) & (row < ends)


def _padded(x: Float[Array, "rows width"], tiling: _Tiling) -> Float[Array, "padded width"]:
    return jnp.pad(x, ((0, -len(x) % tiling[0]), (0, 0)))


def _tiling(rows: int, layer: ExpertWeights) -> _Tiling:
    experts, inputs, outputs = layer.kernel.shape
    return _tile(rows // experts), _tile(inputs), _tile(outputs)


def _tile(size: int) -> int:
    return min(LARGEST_TILE, max(1, size // LANES) * LANES)
