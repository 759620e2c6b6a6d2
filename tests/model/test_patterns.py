"""Sparse attention in the model: its masks, the work that it skips, and its normalisers."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from sut import UserError
from sut.config import AttentionConfig
from sut.config.files import dump_config, load_config
from sut.config.masks import read_pattern
from sut.kernels import select_kernels
from sut.model import Attention
from sut.model.attention.connectivity import draw_masks
from sut.model.attention.key_values import CacheView
from sut.model.attention.normalisers import hardmax, sparsemax
from sut.training.health import pattern_warnings
from tests.support import randomised, small_config


def attention(causal=False, **settings):
    config = AttentionConfig(experts=3, top_k=2, heads=2, head_dim=4, window=3, **settings)
    return randomised(nnx.eval_shape(lambda: Attention(8, config, causal=causal, rngs=nnx.Rngs(0))))


def rows(pattern, length, width, causal=False):
    masks = draw_masks(AttentionConfig(pattern=pattern, pattern_width=width), length, causal)
    return [" ".join("".join(row) for row in np.where(mask, "1", "0")) for mask in masks]


def test_the_masks_of_each_pattern():
    assert rows("local", 4, 1) == ["1100 1110 0111 0011"]
    assert rows("strided", 5, 3) == [
        "11000 11100 11110 01111 00111",
        "10010 01001 00100 10010 01001",
    ]
    assert rows("fixed", 5, 2) == ["11000 11000 00110 00110 00001", "11011 01011 01111 01011 01011"]
    assert rows("star", 6, 1) == ["110011 111001 011101 001111 100111 111111"]
    assert rows("star", 4, 1, causal=True) == ["1000 1100 0110 0011"]


def test_a_random_pattern_has_the_density_of_a_local_one_and_follows_its_seed():
    first, second = (
        draw_masks(AttentionConfig(pattern="random", pattern_width=4, pattern_seed=seed), 400)[0]
        for seed in (0, 1)
    )
    assert first.diagonal().all()
    assert first.sum(1).mean() == pytest.approx(9, abs=0.4)
    assert (first & second).sum() < 1.3 * 400


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "causal", "kernels"), [("star", False, "auto"), ("local", True, "reference")]
)
def test_skipping_equals_masking_forward_and_backward(pattern, causal, kernels):
    layer, rng = attention(causal, pattern=pattern, pattern_width=3), np.random.default_rng(0)
    x = rng.normal(size=(7, 45, 8)).astype(np.float32)
    real = np.arange(45) < np.array([45, 33, 17, 5, 2, 1, 0])[:, None]
    is_live, kernels = real & (rng.random(real.shape) < 0.7), select_kernels(kernels)

    def run(layer, x, masked):
        memory = layer.project_kv(x, kernels(jnp.asarray(real)))
        memory = CacheView(memory, lambda memory: memory) if masked else memory
        y = layer(x, memory, kernels(jnp.asarray(is_live)))[0]
        return jnp.sin(y).sum(), y

    skipped, masked = (
        jax.jit(jax.grad(partial(run, masked=masked), (0, 1), has_aux=True))(layer, x)
        for masked in (False, True)
    )
    for a, b in zip(jax.tree.leaves(skipped), jax.tree.leaves(masked), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize(("width", "warnings"), [(8191, 1), (8192, 0)])
def test_a_local_pattern_is_judged_at_the_longest_length_without_its_mask(width, warnings):
    config = small_config(layout="tagger", attention={"pattern": "local", "pattern_width": width})
    side = SimpleNamespace(lengths=np.array([32768]))
    found = list(pattern_warnings(config, SimpleNamespace(source=side, target=side)))
    assert sum("token 0 never hears from token 32765" in text for text in found) == warnings
    assert len(found) == warnings


def test_a_star_makes_no_array_that_grows_faster_than_the_length():
    layer = attention(pattern="star", pattern_width=3)

    def work(length):
        def run(layer, x):
            live = select_kernels("reference")(jnp.ones((1, length), bool))
            return layer(x, layer.project_kv(x, live), live)[0]

        program = jax.make_jaxpr(run)(layer, np.zeros((1, length, 8), np.float32))
        return max(v.aval.size for equation in program.eqns for v in equation.outvars)

    assert work(4096) == 4 * work(1024)


@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        ("turns", ["100 010 000", "010 001 100"]),
        ("union", ["110 011 100", "110 011 100"]),
        ("heads", ["110 011 100", "110 011 100"]),
    ],
)
def test_who_hears_whom_under_a_users_own_masks(combine, expected):
    layer = attention(pattern="100/010/000/010/001/100", combine=combine)
    live = select_kernels("reference")(np.ones((1, 3), bool))
    x = np.random.default_rng(0).normal(size=(1, 3, 8)).astype(np.float32)

    @jax.jit
    def heard(number):
        jacobian = jax.jacfwd(lambda s: layer(x, layer.project_kv(s, live), live, layer=number)[0])(
            x
        )
        return abs(jacobian).sum((0, 2, 3, 5)) > 0

    for number in range(3):
        found = " ".join("".join(row) for row in np.where(heard(number), "1", "0"))
        assert found == expected[number % 2]


@pytest.mark.parametrize(
    "text",
    [
        "11\n01\n\n11\n10\n",
        "\ufeff1,1\r\n0,1\r\n,\r\n1,1\r\n1,0",
        "1;1\n0;1\n1\t1\n1\t0",
        "TRUE,TRUE\nFALSE,TRUE\ntrue,true\ntrue,false",
        "1.000e+00 1.000e+00\n0.000e+00 1.000e+00\n1.0 1.0\n1.0 0.0",
        "[[[1, 1], [0, 1]], [[1, 1], [1, 0]]]",
    ],
)
def test_masks_as_people_save_them_are_kept_in_the_config(text, tmp_path):
    path = tmp_path / "masks.txt"
    path.write_bytes(text.encode())
    config = load_config("copy", [f"model.attention.pattern={path}"])
    path.write_text(dump_config(config))
    assert load_config(path).model.attention.pattern == "11/01/11/10"


@pytest.mark.parametrize(
    ("text", "message"),
    [("my masks\n11\n01", "line 1.*title"), ("11\n011", "line 2"), ("11\n01\n11", "square")],
)
def test_bad_masks_are_refused(text, message, tmp_path):
    (tmp_path / "masks").write_text(text)
    with pytest.raises(UserError, match=message):
        read_pattern(str(tmp_path / "masks"))


@given(st.lists(st.floats(-3, 3) | st.just(-1e30), min_size=1, max_size=8))
def test_sparsemax_is_the_projection_on_the_simplex(scores):
    z = np.array([0.0, *scores])
    p = sparsemax(z)
    cut = (z - p)[p > 0]
    assert p.sum() == pytest.approx(1)
    assert np.ptp(cut) < 1e-9
    assert (z[p == 0] <= cut[0] + 1e-9).all()


def test_the_gradient_of_sparsemax_and_the_ties_of_hardmax():
    jacobian = jax.jit(jax.jacrev(sparsemax))(np.array([0.5, 0.2, -4], np.float32))
    np.testing.assert_allclose(jacobian, [[0.5, -0.5, 0], [-0.5, 0.5, 0], [0, 0, 0]], atol=1e-6)
    assert hardmax(np.array([2.0, 1, 2])).tolist() == [0.5, 0, 0.5]
