"""Blockwise attention in plain XLA, and splash, which is interpreted unless there is a TPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from sut.config import AttentionConfig
from sut.kernels import blockwise, select_kernels, tiled, tpu_attention
from sut.kernels.arrays import keep_rows
from sut.kernels.attended import Attended, AttentionOptions
from sut.kernels.grouped import ACCELERATOR_TILES, Grouped, ragged_dot
from sut.kernels.spans import needed_blocks, visible_spans
from sut.kernels.tiled import Tiled
from sut.model import Attention
from tests.support import randomised

INTERPRET = jax.default_backend() != "tpu"
KERNELS = {
    "blockwise": partial(blockwise.attend, block=128),
    "splash": partial(tpu_attention.attend, block=128, interpret=INTERPRET),
}
assert_close = partial(np.testing.assert_allclose, atol=2e-4, rtol=1e-4, equal_nan=False)


def whole(live, q, attended, options):
    start, causal, window = options[:3]
    i, j = start + np.arange(q.shape[1])[:, None], np.arange(attended.mask.shape[1])[None]
    near = ((j <= i) | (not causal)) & (abs(j - i) <= (window or np.inf))
    visible = attended.mask[:, None] & near[None] & live[..., None]
    if attended.documents is not None:
        visible &= attended.documents[:, i] == attended.documents[:, None]
    keys, values = (jnp.repeat(x, q.shape[3] // x.shape[2], axis=2) for x in attended[:2])
    scores = jnp.einsum("bikhd,bjhd->bikhj", q, keys) / q.shape[4] ** 0.5
    weights = jax.nn.softmax(scores, where=visible[:, :, None, None])
    return jnp.einsum("bikhj,bjhd->bikhd", weights, values)


def with_gradients(attend, live, mask, documents, **options):
    def run(live, mask, documents, q, keys, values, dy):
        def call(q, keys, values):
            attended = Attended(keys, values, mask, documents=documents)
            return attend(live, q, attended, AttentionOptions(**options))

        y, pull_back = jax.vjp(call, q, keys, values)
        return y, *pull_back(dy)

    return partial(jax.jit(run), live, mask, documents)


def random_arrays(batch, length, positions):
    """Queries in two slots of four heads, two heads of keys and of values, and a cotangent."""
    rng = np.random.default_rng(0)
    queries, keys = (batch, length, 2, 4, 8), (batch, positions, 2, 8)
    return [rng.normal(size=x).astype(np.float32) for x in (queries, keys, keys, queries)]


def spoiled(arrays, live, read):
    masks = (live, read, read, live)
    return [np.where(m.T, x.T, np.nan).T for m, x in zip(masks, arrays, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "start", "causal", "window", "packed"),
    [(600, 0, True, None, True), (470, 130, False, 70, False)],
)
def test_both_equal_attention_to_whole_rows(length, start, causal, window, packed):
    rng, arrays = np.random.default_rng(0), random_arrays(3, length, 600)
    mask = (np.arange(600) < np.array([600, 333, 0])[:, None]) & (rng.random((3, 600)) < 0.9)
    live = rng.random((3, length)) < 0.7
    live[0, 128:256] = False
    documents = (rng.random((3, 600)) < 0.005).cumsum(1) - 1 if packed else None
    options = {"start": start, "causal": causal, "window": window}
    expected = with_gradients(whole, live, mask, documents, **options)(*arrays)
    for kernel in KERNELS.values():
        run = with_gradients(kernel, live, mask, documents, **options)
        jax.tree.map(assert_close, run(*spoiled(arrays, live, mask)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_blocks_that_are_ruled_out_are_never_read(kernel):
    """A weight of zero would not stop a NaN. In each row, only the fourth block asks."""
    block = np.broadcast_to(np.arange(640) // 128, (2, 640))
    documents = np.stack([0 * block[0], block[0] >= 3]).astype(int)
    live, mask, read = block == 3, block >= 0, (block == 3) | (block == [[2], [3]])
    options = {"start": 0, "causal": True, "window": 128}
    run = with_gradients(KERNELS[kernel], live, mask, documents, **options)
    arrays = random_arrays(2, 640, 640)
    jax.tree.map(assert_close, run(*spoiled(arrays, live, read)), run(*arrays))


@pytest.mark.parametrize(
    ("causal", "window", "document", "blocks"),
    [(True, None, 32768, 64 * 65 // 2), (False, 512, 32768, 3 * 64 - 2), (False, None, 1024, 128)],
)
def test_only_the_blocks_that_hold_a_visible_key_are_listed(causal, window, document, blocks):
    @jax.jit
    def count(mask, documents):
        spans = visible_spans(
            mask, Attended(None, None, mask, documents=documents), 0, causal, window
        )
        return needed_blocks(spans, 32768, 512, 512).sum()

    assert count(np.ones((1, 32768), bool), np.arange(32768)[None] // document) == blocks


def layer_of(causal, dropout=0.0, **settings):
    config = AttentionConfig(**{"heads": 2, "head_dim": 4, "window": 3} | settings)
    new = partial(Attention, 8, config, causal=causal, dropout=dropout)
    return randomised(nnx.eval_shape(lambda: new(rngs=nnx.Rngs(0))))


def gradients(kernels, layer, x, real, live):
    def run(layer, x):
        memory = layer.project_kv(x, kernels(real))
        y = keep_rows(live, layer(x, memory, kernels(live), jax.random.key(0))[0])
        return jnp.sin(y).sum(), y

    return jax.grad(run, (0, 1), has_aux=True)(layer, x)


@pytest.mark.slow
def test_the_relative_term_and_dropout_are_those_of_the_reference(monkeypatch):
    layer = layer_of(False, 0.3, experts=3, top_k=2, pattern="local", pattern_width=9)
    monkeypatch.setattr(tiled, "MIN_WINDOW", 0)
    monkeypatch.setattr(Grouped, "update_by_sequence", None)  # The plain route must not serve.
    sizes = ACCELERATOR_TILES._replace(short=8, attention_block=16)
    in_blocks = partial(Grouped, matmul=ragged_dot, sizes=sizes, attention=tpu_attention.attend)
    rng = np.random.default_rng(0)
    real = np.arange(45) < np.array([45, 20, 0])[:, None]
    x, live = rng.normal(size=(3, 45, 8)).astype(np.float32), real & (rng.random((3, 45)) < 0.7)
    found, expected = (
        jax.jit(partial(gradients, kernels))(layer, x, real, live)
        for kernels in (in_blocks, select_kernels("reference"))
    )
    jax.tree.map(assert_close, found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "limit"), [({}, 2**26), ({"normaliser": "hardmax"}, 2**31)])
def test_the_longest_row_needs_no_array_of_all_its_scores(settings, limit):
    """In blocks, and on the plain route. The scores alone would take 2**33 bytes."""
    x, mask = np.zeros((1, 32768, 8), np.float32), np.ones((1, 32768), bool)
    step = jax.jit(partial(gradients, partial(Grouped, matmul=ragged_dot)))
    program = step.lower(layer_of(True, 0.1, **settings), x, mask, mask).compile()
    assert program.memory_analysis().temp_size_in_bytes < limit


def test_short_rows_narrow_windows_and_caches_are_left_to_the_model():
    def serves(length, window=None, **more):
        (q, keys), mask = random_arrays(1, length, length)[:2], np.ones((1, length), bool)
        options = AttentionOptions(causal=True, window=window)
        return Tiled(mask).fuses_attention(q, Attended(keys, keys, mask, **more), options)

    assert serves(1025, window=128)
    assert not serves(1024)
    assert not serves(1025, window=127)
    assert not serves(1025, entries=np.zeros((1, 1025), int))


@pytest.mark.parametrize(
    ("kind", "causal", "window"), [("TPU v5 lite", True, 4096), ("TPU v6 lite", False, None)]
)
def test_the_tpu_back_end_lowers_to_splash_at_the_longest_length(kind, causal, window):
    class Tpu:
        platform = "tpu"

    def loss(q, keys, mask, documents):
        live = select_kernels("megablox", Tpu())(mask)
        attended = Attended(keys, keys, mask, documents=documents)
        y = live.attend(q, attended, AttentionOptions(causal=causal, window=window))
        return y.sum(dtype=float)

    shapes = [((2, 4, 64), jnp.bfloat16), ((2, 64), jnp.bfloat16), ((), bool), ((), jnp.int32)]
    arrays = [jax.ShapeDtypeStruct((2, 32768, *shape), dtype) for shape, dtype in shapes]
    device = AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(*arrays)
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert program.count("@tpu_custom_call") == 3  # Forward, and the gradients of each side.
    assert len(program) < 10**6  # No mask is stored in it.
