"""Attention for TPUs, on the splash kernels that come with JAX.

The kernels visit the blocks that a table lists. JAX's own table is made on the host, from every
entry of a mask that must be known by then. Ours is made on the device from each row's spans, so it
also leaves out what documents, padding and halting do.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import BlockSizes, SegmentIds
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import (
    DEFAULT_MASK_VALUE,
    SplashAttentionKernel,
)
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Int, Shaped

from sut.kernels.arrays import keep_rows
from sut.kernels.attended import Attended, AttentionOptions, Queries
from sut.kernels.spans import in_blocks, needed_blocks, visible_spans, visiting_order

_PADDING = -1  # A segment that no query is in.


@dataclass(frozen=True)
class _Band:
    """The mask within a block, which the kernel works out from positions."""

    causal: bool
    window: int | None

    def __call__(self, i: Int[Array, "rows keys"], j: Int[Array, "rows keys"]) -> Array:
        if self.window is None:
            return j <= i
        return (i - self.window <= j) & (j <= (i if self.causal else i + self.window))


def attend(
    live: Bool[Array, "batch length"],
    queries: Queries,
    attended: Attended,
    options: AttentionOptions,
    block: int,
    interpret: bool = False,
) -> Queries:
    """With no relative term and no dropout. `block` is a multiple of 128. Dead tokens get zeros."""
    start, causal, window = options.start, options.causal, options.window
    attended.check(queries.shape, live.shape)
    batch, length, k, heads, head_dim = queries.shape
    spans = visible_spans(live, attended, start, causal, window)
    needed = needed_blocks(spans, attended.mask.shape[1], block, block)
    band = _Band(causal, window) if causal or window is not None else None
    sizes = BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=block,
        block_kv_dq=block,
    )
    position = start + jnp.arange(needed.shape[1] * block)
    # The maximum number of blocks that a window lets one block meet, however `start` shifts them.
    max_blocks = None if window is None else -(-window * (1 if causal else 2) // block) + 2

    def whole_blocks(x: Shaped[Array, "batch length *rest"], fill: int = 0) -> Array:
        return in_blocks(x, block, fill).reshape(batch, -1, *x.shape[2:])

    def table(needed: Bool[Array, "lists blocks"], transposed: bool) -> MaskInfo:
        order, is_real = (x[None, :, :max_blocks].astype(int) for x in visiting_order(needed))
        if transposed:
            order, is_real = order.mT, is_real.mT
        return MaskInfo(order, None, is_real, None, position if band else None)  # type: ignore[arg-type]

    def one_row(row: tuple[Array, Array, Array, SegmentIds, Array]) -> Array:
        *arrays, segments, needed = row
        by_query = table(needed, transposed=False)
        kernel = SplashAttentionKernel(
            by_query,
            by_query,
            table(needed.T, transposed=True),
            block_sizes=sizes,
            is_mqa=False,
            save_residuals=False,
            mask_value=DEFAULT_MASK_VALUE,
            attn_logits_soft_cap=None,
            residual_checkpoint_name=None,
            mask_function=band,
            interpret=interpret,
        )
        return kernel(*arrays, segments)  # type: ignore[return-value]

    # The slots of a head become heads of their own, side by side, so they share its key head.
    q = (keep_rows(spans.nonempty, queries) * head_dim**-0.5).swapaxes(2, 3)
    arrays = (q.reshape(batch, length, -1, head_dim), *keep_rows(attended.mask, attended[:2]))
    documents = jnp.zeros(attended.mask.shape, int)
    if attended.documents is not None:
        documents = attended.documents - attended.documents[:, :1]
    segments = SegmentIds(
        jnp.take(documents, position, axis=1, mode="clip"),
        whole_blocks(jnp.where(attended.mask, documents, _PADDING), _PADDING),
    )
    y = jax.lax.map(one_row, (*(whole_blocks(x).swapaxes(1, 2) for x in arrays), segments, needed))
    y = y.reshape(batch, heads, k, -1, head_dim).transpose(0, 3, 2, 1, 4)[:, :length]
    return keep_rows(spans.nonempty, y)  # A block of queries that met no keys holds NaN.
