"""The C++ kernels other than the products, and the loop round them, each against the reference.

`.ci/native` runs the kernels' tests under clang++ and the sanitizers too.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sut.config import AttentionConfig
from sut.kernels import Experts, ExpertWeights, Pairs
from sut.kernels.arrays import keep_rows
from sut.kernels.attended import Attended, AttentionOptions
from sut.kernels.hashing import survives
from sut.kernels.native import Native, library, rows
from sut.kernels.native.calls import call
from sut.kernels.native.program import OPS
from sut.kernels.reference import Reference
from sut.model.activations import gelu
from sut.model.attention.geometric import nearest_match
from sut.model.attention.positions import Rotary
from sut.model.dropout import dropout
from sut.model.halting.loop import HaltingLoop
from sut.model.halting.rules import StickBreaking
from tests.kernels.test_native import built  # noqa: F401

pytestmark = pytest.mark.usefixtures("built")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def some(*shape):
    return np.random.default_rng(shape).random(shape) < 0.7


def seeds(*shape):
    return np.random.default_rng(shape).integers(2**32, size=shape, dtype=np.uint32)


def both_passes(function, *arrays):
    """The results, and the gradients of a sum in which each of their numbers has its own weight."""

    def total(arrays):
        found = jax.tree.leaves(function(*arrays))
        return sum((x * normal(*x.shape)).sum() for x in found if x.dtype == "float32"), found

    return jax.jit(jax.grad(total, has_aux=True))(arrays)


def assert_close(actual, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * max(1, abs(b).max()), equal_nan=False)


def routes(x, w, seed):
    p = jax.nn.softmax(dropout(jnp.tanh(x), 0.3, seed) @ w)
    chosen = jax.lax.top_k(jax.lax.stop_gradient(p), 3)[1]
    return chosen, (jax.nn.one_hot(chosen, p.shape[1]) * p[:, None]).sum(-1), p.argmax(1)


def rearranges(x, w, _):
    a, b = jnp.split(x[:, 1:].reshape(len(x), 3, 12), [5], axis=2)
    joined = jnp.concatenate([jax.nn.silu(b), jnp.pad(a, ((0, 0), (0, 0), (1, 2)))], axis=2)
    return joined.max(1), joined.min(2), (joined > 2).any(1), x @ w[:, 0]


def calculates(x, w, _):
    y = jax.nn.standardize(x) * w[None, :, 1] ** 2
    curves = gelu(y) + jnp.sin(y) * jnp.cos(x) + jnp.expm1(-abs(y)) + jax.nn.log_sigmoid(y)
    return jax.nn.relu(curves), jax.nn.logsumexp(y, 1), jax.lax.top_k(jax.lax.stop_gradient(y), 4)


# Each with the number of kernels that it runs as. With none, it takes the general route.
ROW_FUNCTIONS = {
    "routes": (routes, 2),
    "rearranges": (rearranges, 2),
    "calculates": (calculates, 2),
    "scatters in its gradient": (lambda x, w, _: jax.lax.top_k(x @ w, 2)[0], 0),
    "sorts": (lambda x, w, _: jnp.cumsum(jnp.sort(x) @ w, axis=1), 0),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_function_of_rows_matches_the_reference(name, monkeypatch):
    (function, lowered), mask, kernels = ROW_FUNCTIONS[name], some(9, 50), []
    monkeypatch.setattr(rows._Kernel, "__call__", counted(rows._Kernel.__call__, kernels))

    def run(back_end, x, w):
        return back_end(mask).map(lambda x, seed: function(x, w, seed), x, seeds(9, 50))

    x = np.where(mask[..., None], normal(9, 50, 37), np.nan)
    ours, expected = (both_passes(partial(run, k), x, normal(37, 7)) for k in (Native, Reference))
    assert_close(ours, expected)
    assert len({kernel.name for kernel in kernels}) == lowered


def counted(method, selves):
    return lambda self, *rest: selves.append(self) or method(self, *rest)


def test_the_elementary_functions_are_accurate_over_their_range():
    x = np.concatenate([np.linspace(-90, 90, 4001), np.geomspace(1e-9, 9, 996), [-np.inf, np.inf]])
    x = np.append(x, np.nan).astype(np.float32)
    for function, floor in (
        (jnp.exp, 1e-37),
        (jnp.tanh, 0),
        (jax.nn.sigmoid, 1e-37),
        (jax.lax.erf, 6e-7),
    ):
        ours = Native(np.ones((1, 50), bool)).map(function, x.reshape(1, 50, 100))
        np.testing.assert_allclose(ours.ravel(), function(x), rtol=2e-6, atol=floor)


def test_a_program_that_leaves_its_arrays_is_refused():
    def run(floats=64, width=4, result=0):
        load, store = (
            [OPS["LOAD"], 0, 1, 0, 0, width, 0, 0],
            [OPS["STORE"], result, 0, -1, 0, 4, 0, 0],
        )
        x = normal(1, 3, 4)
        return np.asarray(
            call("rows", [x[..., 0] < 9, x], [x], [8, 1, 0, floats, 0, *load, *store])[0]
        )

    np.testing.assert_array_equal(run(), normal(1, 3, 4))
    for mistake in ({"floats": 40}, {"width": 5}, {"result": 1}):
        with pytest.raises(Exception, match="stays within its arrays"):
            run(**mistake)


def plain_attention(q, keys, values, table, mask, start, causal, rate, seed):
    (_, length, k, heads, dim), positions = q.shape, mask.shape[1]
    offset = np.arange(positions)[None] - (start + np.arange(length))[:, None]
    scores = jnp.einsum("bikhd,bjhd->bihkj", q, keys)
    if table is not None:
        window = table.shape[2] // 2
        by_pair = table[..., np.clip(offset, -window, window) + window]
        scores += jnp.einsum("bikhd,hdij->bihkj", q, by_pair)
    visible = (mask[:, None] & ((offset <= 0) | (not causal))[None])[:, :, None, None]
    weights = jnp.where(visible, jax.nn.softmax(jnp.where(visible, scores * dim**-0.5, -1e30)), 0)
    if rate:
        counter = np.arange(heads * k * positions).reshape(1, 1, heads, k, positions)
        weights *= survives(seed[..., None, None, None], counter, rate) / (1 - rate)
    return jnp.einsum("bihkj,bjhd->bikhd", weights, values)


@pytest.mark.parametrize(
    ("length", "positions", "dim", "window", "causal", "rate"),
    [(70, 70, 20, 19, True, 0.2), (9, 37, 3, None, False, 0), (18, 18, 16, 0, False, 0.5)],
)
def test_attention_matches_the_equations(length, positions, dim, window, causal, rate):
    live, mask, seed = some(5, length), some(5, positions, 1)[..., 0], seeds(5, length)
    mask[1] = False
    keys, values = normal(2, 5, positions, 2, dim)
    table = None if window is None else normal(2, dim, 2 * window + 1)

    def ours(q, keys, values, table):
        options = AttentionOptions(0, causal, None, rate, seed if rate else None)
        return keep_rows(live, Native(live).attend(q, Attended(keys, values, mask, table), options))

    def expected(*arrays):
        return keep_rows(live, plain_attention(*arrays, mask, 0, causal, rate, seed))

    arrays = (normal(5, length, 3, 2, dim), keys, values, table)
    assert_close(both_passes(ours, *arrays), both_passes(expected, *arrays))


@pytest.mark.parametrize(("length", "causal", "rate"), [(37, False, 0.2), (19, True, 0)])
def test_geometric_attention_matches_the_equations(length, causal, rate):
    live, mask, seed = some(3, length), some(3, length, 1)[..., 0], seeds(3, length)
    mask[1] = False

    def ours(q, keys, values, directions):
        options = AttentionOptions(0, causal, None, rate, seed if rate else None)
        attended = Attended(keys, values, mask, directions=directions)
        return keep_rows(live, Native(live).attend(q, attended, options))

    def expected(q, keys, values, directions):
        offset = (np.arange(length)[None] - np.arange(length)[:, None])[None, None, :, None]
        right, left = directions.transpose(2, 0, 3, 1)[..., None, None]
        scores = jnp.einsum("bikhd,bjhd->bhikj", q, keys) / 2 + jnp.where(offset > 0, right, left)
        visible = mask[:, None, None, None] & (offset < 0 if causal else offset != 0)
        weights = nearest_match(scores, visible, offset).swapaxes(1, 2)
        if rate:
            counter = np.arange(2 * 3 * length).reshape(1, 1, 2, 3, length)
            weights *= survives(seed[..., None, None, None], counter, rate) / (1 - rate)
        return keep_rows(live, jnp.einsum("bihkj,bjhd->bikhd", weights, values))

    arrays = (normal(3, length, 3, 2, 4), *normal(2, 3, length, 2, 4), normal(3, length, 2, 2) - 2)
    assert_close(both_passes(ours, *arrays), both_passes(expected, *arrays))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_takes_grouped_heads_and_documents(causal):
    live, mask = some(3, 61), some(3, 61, 1)[..., 0]
    documents = np.cumsum(seeds(3, 61) % 9 == 0, axis=1, dtype=np.int32)

    def attend(kernels, q, keys, values, table):
        attended = Attended(keys, values, mask, table, documents=documents)
        return keep_rows(live, kernels(live).attend(q, attended, AttentionOptions(0, causal)))

    arrays = (normal(3, 61, 2, 6, 8), *normal(2, 3, 61, 2, 8), normal(6, 8, 5))
    assert_close(*(both_passes(partial(attend, x), *arrays) for x in (Native, Reference)))


@pytest.mark.parametrize(
    ("dtype", "head_dim", "causal", "window", "term"),
    [
        ("float32", 8, True, None, "relative"),
        ("bfloat16", 40, True, 20, "relative"),
        ("float32", 32, False, None, "relative"),
        ("float32", 19, True, None, "directions"),
    ],
)
def test_attention_reads_a_cache_in_place_at_each_rows_own_position(
    dtype, head_dim, causal, window, term
):
    live, start = np.array([[1], [1], [0], [1], [1]], bool), np.array([[0], [16], [3], [49], [31]])
    mask, entries = some(5, 50, 1)[..., 0], (seeds(5, 50) % 30).astype(np.int32)
    terms = {"relative": normal(4, head_dim, 5), "directions": normal(5, 1, 2, 4)}
    cache = jnp.asarray(normal(2, 30, 2, head_dim), dtype)
    attended = Attended(*cache, mask, entries=entries, **{term: terms[term]})
    arguments = (normal(5, 1, 3, 4, head_dim), attended, AttentionOptions(start, causal, window))
    assert Native(live).fuses_attention(*arguments)
    found = [jax.jit(lambda x=x: x(live).attend(*arguments))() for x in (Native, Reference)]
    assert_close(*(keep_rows(live, x) for x in found))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_live_tokens_are_stored_and_only_within_the_cache(dtype):
    live, entries = np.array([[1, 0], [1, 1]], bool), np.array([[4, 1], [0, 6]], np.int32)
    cache, new = (tuple(jnp.asarray(normal(2, *x, 2, 3), dtype)) for x in ([6], [2, 2]))
    found, expected = (x(live).store(cache, entries, new) for x in (Native, Reference))
    np.testing.assert_array_equal(found, expected)
    assert (found[1] != cache[1]).any((1, 2)).tolist() == [True, False, False, False, True, False]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 5, 3), (23, 601, 330), (90, 64, 128)])
def test_packed_weights_give_the_product_whatever_rows_share_it(rows, inputs, outputs, dtype):
    x, kernel = (
        jnp.asarray(y, dtype) for y in (normal(rows, 1, 1, inputs), normal(3, inputs, outputs))
    )
    chosen, gates = (seeds(rows, 1, 2) % 3).astype(np.int32), normal(rows, 1, 2)
    layer = ExpertWeights(kernel.astype(float), normal(3, outputs))

    def product(kernels, live, layer, x):
        return kernels(live).map_experts(Experts([layer]), chosen, Pairs(x.astype(float), gates))

    everyone, first = np.ones((rows, 1), bool), np.arange(rows)[:, None] == 0
    packed = layer._replace(kernel=Native(everyone).pack(layer.kernel, dtype))
    assert packed.kernel.array.dtype == dtype
    found = product(Native, everyone, packed, x)
    np.testing.assert_allclose(found, product(Reference, everyone, layer, x), atol=2e-4)
    np.testing.assert_array_equal(found[0], product(Native, first, packed, x)[0])


def test_rotary_positions_run_in_the_interpreter_and_are_exact_far_along():
    rotary = Rotary(AttentionConfig(head_dim=6, positions="rotary"), rngs=None)
    x, position = normal(2, 3, 2, 6), np.array([[0, 1, 2], [355, 32767, 99999]], np.int32)
    found = rows.map_rows(np.ones((2, 3), bool), rotary.rotate, (x, position))
    expected = rotary.rotate(x.reshape(6, 2, 6), position.ravel())
    np.testing.assert_allclose(found.reshape(6, 2, 6), expected, atol=2e-6)


def looped(kernels, x, layer, table, scale, remat=False):
    """Each kernel in a loop that ends early, with a weight that has two uses."""
    chosen = (seeds(*x.shape[:2], 2) % 3).astype(np.int32)

    def step(now, _):
        live, h = now.live, now.live.map(lambda h: jnp.tanh(h * scale[None]), now.h)
        q = live.map_experts(Experts([layer]), chosen, Pairs(h[:, :, None]))[:, :, :, None]
        memory = (now.s[:, :, None], x[:, :, None], np.ones(x.shape[:2], bool))
        y = live.attend(q, Attended(*memory, table), AttentionOptions())
        y = live.map_experts(Experts([layer]), chosen, Pairs(y[:, :, :, 0], h[..., :2]))
        return y + h, None, live.map_and_sum(lambda y: ((), jnp.sin(y[:, :3])), y)[1]

    loop = HaltingLoop(lambda h, live: 1 + jnp.tanh(h[..., 0]))
    assert isinstance(loop.rule, StickBreaking)
    return loop.run(
        step, x, some(*x.shape[:2]), steps=7, threshold=0.9, kernels=kernels, remat=remat
    )


def loop_inputs(batch, width):
    layer = ExpertWeights(normal(3, width, width) / width**0.5, normal(3, width))
    return normal(batch, 21, width), layer, normal(1, width, 5), normal(width)


@pytest.mark.slow
def test_the_loop_matches_a_scan_with_or_without_remat():
    arrays = loop_inputs(3, 10)
    expected = both_passes(partial(looped, Reference), *arrays)
    assert 1 < expected[1][2].max() < 7  # The depths.
    for remat in (False, True):
        assert_close(both_passes(partial(looped, Native, remat=remat), *arrays), expected)


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_threads():
    def total(arrays):
        narrow = Native(some(80, 21)).linear(arrays[0].astype("bfloat16"), arrays[1].kernel[0])
        return jnp.sin(looped(Native, *arrays).output + narrow).sum()

    run, found = jax.jit(jax.value_and_grad(total)), []
    for threads in (1, 2, 7, 64):
        with library.shared_among(threads):
            found.append(jax.device_get(run(loop_inputs(80, 60))))
        jax.tree.map(np.testing.assert_array_equal, found[-1], found[0])
