"""The GPU's attention kernels against the formula, over several blocks of queries and of keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sut.kernels.arrays import keep_rows
from sut.kernels.attended import Attended, AttentionOptions
from sut.model.dropout import dropout
from tests.kernels.test_kernels import BACK_ENDS, assert_same

K, HEADS, HEAD_DIM, RATE = 2, 2, 6, 0.25


def plain(q, attended, live, causal, window, seeds):
    keys, values = (jnp.repeat(x, HEADS // x.shape[2], 2) for x in attended[:2])
    place = np.arange(q.shape[1])
    offset, visible = (place[None] - place[:, None])[None], attended.mask[:, None]
    visible = visible & ((offset <= 0) | (not causal)) & (abs(offset) <= (window or len(place)))
    if (documents := attended.documents) is not None:
        visible &= documents[:, None] == documents[:, :, None]
    q = keep_rows(live, q) * HEAD_DIM**-0.5
    scores = jnp.einsum("bikhd,bjhd->bihkj", q, keys)
    if (table := attended.relative) is not None:
        scores += jnp.einsum("bikhd,hdij->bihkj", q, table[..., offset[0].clip(-2, 2) + 2])
    weights = dropout(jax.nn.softmax(scores, where=visible[:, :, None, None]), RATE, seeds)
    return jnp.einsum("bihkj,bjhd->bikhd", weights, values)


def fused(q, attended, live, causal, window, seeds):
    kernels, options = BACK_ENDS["gpu"](live), AttentionOptions(0, causal, window, RATE, seeds)
    assert kernels.fuses_attention(q, attended, options)
    return kernels.attend(q, attended, options)


def both_passes(attend, floats, live, real, documents=None, causal=False, window=None, seeds=None):
    def run(q, keys, values, table):
        attended = Attended(keys, values, real, table, documents=documents)
        return keep_rows(live, attend(q, attended, live, causal, window, seeds))

    def both(*floats):
        output, pull_back = jax.vjp(run, *floats)
        dq, *others = pull_back(jnp.cos(3 * output))
        return output, keep_rows(live, dq), others

    return jax.jit(both)(*floats)


def random_floats(rng, batch, length, kv_heads=HEADS, relative=False):
    shapes = [(batch, length, K, HEADS, HEAD_DIM), *[(batch, length, kv_heads, HEAD_DIM)] * 2]
    table = rng.standard_normal((HEADS, HEAD_DIM, 5), np.float32) if relative else None
    return [*(rng.standard_normal(shape, np.float32) for shape in shapes), table]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "causal", "window", "packed", "kv_heads", "relative"),
    [
        (53, True, None, False, 1, False),
        (70, False, 37, False, 2, True),
        (70, True, 40, True, 2, False),
        (53, False, None, True, 1, True),
        (13, True, 3, True, 1, True),
    ],
)
def test_outputs_and_gradients_match_the_formula(
    length, causal, window, packed, kv_heads, relative
):
    rng = np.random.default_rng(length)
    floats, place = random_floats(rng, 2, length, kv_heads, relative), np.arange(length)[None]
    real = place < [[length], [length - 9]]
    live = real & (rng.random(real.shape) < [[0.6], [0.3]])
    floats[0][~live] = np.nan
    documents = (place >= [[3], [1]]).astype(np.int32) + (place >= length - 4) if packed else None
    seeds = rng.integers(2**32, size=real.shape, dtype=np.uint32) if relative else None
    case = (floats, live, real, documents, causal, window, seeds)
    assert_same(both_passes(fused, *case), both_passes(plain, *case))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "unread"),
    [
        ({"causal": True}, np.r_[32:64]),
        ({"window": 4}, np.r_[0:16, 32:64]),
        ({"documents": np.arange(64, dtype=np.int32)[None] // 16}, np.r_[0:16, 32:64]),
    ],
)
def test_a_block_that_no_query_sees_is_never_read(options, unread):
    """A weight of zero would not stop a NaN."""
    floats, real = random_floats(np.random.default_rng(0), 1, 64), np.ones((1, 64), bool)
    live = np.isin(np.arange(64), range(20, 28))[None]
    expected = both_passes(plain, floats, live, real, **options)
    floats = random_floats(np.random.default_rng(0), 1, 64)
    floats[1][:, unread] = floats[2][:, unread] = np.nan
    assert_same(both_passes(fused, floats, live, real, **options), expected)
