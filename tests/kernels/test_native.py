"""The C++ products at sizes that cross each of their blocks, and life without a compiler.

`.ci/native` runs the tests with `compiled` in their names under clang++ and the sanitizers.
"""

import os
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from sut import UserError
from sut.config import FeedForwardConfig
from sut.kernels import Experts, ExpertWeights, Pairs, resolve_kernels
from sut.kernels.native import Native, library
from sut.kernels.native.calls import call
from sut.kernels.native.linear import Settings, multiply
from sut.kernels.reference import Reference
from sut.model.feed_forward import FeedForward
from sut.model.weights import abstract_model
from tests.support import VOCAB, small_config


@pytest.fixture
def built():
    """Where there is a compiler, a failure to build is a failure of the test."""
    if not (os.environ.get("CXX") or shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    assert library.why_unavailable() is None
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.slow
@pytest.mark.usefixtures("built")
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "k", "inputs", "outputs"),
    [(1, 2, 1, 1, 1), (700, 3, 2, 531, 135), (900, 1, 1, 7, 600), (2000, 5, 3, 100, 100)],
)
def test_compiled_products_match_the_reference(tokens, experts, k, inputs, outputs, gated):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    layer = ExpertWeights(normal(experts, inputs, outputs) / inputs**0.5, normal(experts, outputs))
    pairs = Pairs(normal(1, tokens, 1, inputs), normal(1, tokens, k) if gated else None)
    chosen = rng.random((1, tokens, experts)).argsort(-1)[..., :k].astype(np.int32)
    mask = (rng.random((1, tokens)) < 0.7) | (tokens == 1)

    def both_passes(kernels, layer, pairs, mask, chosen):
        def total(layer, pairs):
            live = kernels(mask)
            y = Reference(mask).map(
                jax.numpy.sin, live.map_experts(Experts([layer]), chosen, pairs)
            )
            return y.sum(), y

        return jax.grad(total, (0, 1), has_aux=True)(layer, pairs)

    run = jax.jit(both_passes, static_argnums=0)
    ours, expected = (run(kernels, layer, pairs, mask, chosen) for kernels in (Native, Reference))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3, rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 1, 1), (900, 531, 275)])
def test_compiled_bfloat16_products_add_in_float32(built, tokens, inputs, outputs):
    """Small whole numbers are exact in either type, and so are all their sums."""
    rng = np.random.default_rng(0)
    x, kernel, dy = (
        rng.integers(-4, 5, shape).astype(np.float32)
        for shape in ((tokens, inputs), (inputs, outputs), (tokens, outputs))
    )
    settings, mask = Settings(True, True, True), np.ones((1, tokens), bool)

    def product(x, kernel):
        layer = ExpertWeights(kernel[None], dy[:1])
        return multiply(settings, mask, None, layer, x[None, :, None], None)[0, :, 0]

    y, pull_back = jax.vjp(jax.jit(product), x, kernel)
    for a, b in zip(
        (y, *pull_back(dy)), (x @ kernel + dy[:1], dy @ kernel.T, x.T @ dy), strict=True
    ):
        np.testing.assert_array_equal(a, b)


def test_compiled_products_round_to_bfloat16_where_the_cpu_has_it(built):
    live, kernel = Native(np.ones((1, 1), bool)), ones(1, 1) + 2**-10
    y = live.linear(jnp.ones((1, 1, 1), "bfloat16"), kernel)
    features = Path("/proc/cpuinfo")
    assert (y.item() == 1) == (features.exists() and "avx512_bf16" in features.read_text())


def test_an_activation_may_change_the_width(built):
    rng = np.random.default_rng(0)
    up, down, x, gates = (
        rng.normal(size=shape).astype(np.float32)
        for shape in ((3, 5, 8), (3, 4, 5), (1, 6, 1, 5), (1, 6, 2))
    )
    mask, chosen = np.arange(6)[None] != 2, rng.integers(3, size=(1, 6, 2))

    def gated(x, _):
        return jnp.tanh(x[..., :4]) * x[..., 4:]

    def total(kernels, up, down, x):
        experts = Experts([ExpertWeights(up), ExpertWeights(down)], gated)
        return jnp.sin(kernels(mask).map_experts(experts, chosen, Pairs(x, gates))).sum()

    run = jax.jit(jax.value_and_grad(total, (1, 2, 3)), static_argnums=0)
    ours, expected = (jax.tree.leaves(run(kernels, up, down, x)) for kernels in (Native, Reference))
    for a, b in zip(ours, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4, equal_nan=False)


def feed_forward():
    config = FeedForwardConfig(experts=4, top_k=2, hidden=8)
    return nnx.eval_shape(lambda: FeedForward(32, config, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("width", [16, 4096])
def test_an_input_of_another_width_is_refused(width):
    def run(layer):
        return layer(ones(2, 3, width), Native(np.ones((2, 3), bool)))

    with pytest.raises(ValueError, match=rf"x has shape \(2, 3, 1, {width}\)"):
        jax.eval_shape(run, feed_forward())


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("kernel", (4, 5)),
        ("bias", (2, 4)),
        ("gates", (1, 3, 3)),
        ("x", (1, 2, 1, 4)),
        ("chosen", (1, 1, 2)),
    ],
)
def test_each_array_of_another_shape_is_named(name, shape):
    shapes = {"kernel": (2, 4, 5), "bias": (2, 5), "x": (1, 3, 1, 4), "gates": (1, 3, 2)}
    kernel, bias, x, gates, chosen = (
        ones(*s) for s in (shapes | {"chosen": (1, 3, 2), name: shape}).values()
    )
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        Native(np.ones((1, 3), bool)).map_experts(
            Experts([ExpertWeights(kernel, bias)]), chosen.astype(int), Pairs(x, gates)
        )


ARGUMENTS = {
    "mask": (1, 3),
    "chosen": (1, 3, 2),
    "x": (1, 3, 2, 4),
    "kernel": (2, 4, 5),
    "bias": (2, 5),
    "gates": (1, 3, 2),
}
GRADIENTS = {f"d_{name}": ARGUMENTS[name] for name in ("x", "kernel", "bias", "gates")}


def linear(backward, expert=1, **changes):
    """Straight to the C++, past the checks in Python."""
    shapes = ARGUMENTS | GRADIENTS | {"y": (1, 3, 1, 5)} | changes
    given = {name: ones(*shapes[name]) for name in [*ARGUMENTS, *["y"] * backward]}
    given |= {"mask": given["mask"] > 0, "chosen": np.full(shapes["chosen"], expert, np.int32)}
    results = [ones(*shapes[name]) for name in (GRADIENTS if backward else "y")]
    kernel = "linear_gradient" if backward else "linear"
    return jax.device_get(call(kernel, [*given.values()], results, [1, 0]))


def test_the_compiled_code_checks_shapes_itself(built):
    assert (linear(False)[0] == 2 * (4 + 1)).all()
    wrong = {
        "mask": [(3,)],
        "x": [(1, 3, 2, 9), (1, 2, 2, 4), (1, 3, 1, 4), (24,)],
        "kernel": [(2, 4), (2, 0, 5)],
        "bias": [(1, 5)],
        "gates": [(1, 3, 1)],
        "chosen": [(6,), (1, 3, 0)],
        "y": [(1, 3, 1, 4), (1, 3, 2, 5)],
    }
    for name, shapes in wrong.items():
        for number, shape in enumerate(shapes):
            with pytest.raises(Exception, match=f"need {name} to be"):
                linear(bool(number % 2), **{name: shape})
    for name, shape in GRADIENTS.items():
        with pytest.raises(Exception, match="need each gradient"):
            linear(True, **{name: (*shape[:-1], 1)})


def test_the_compiled_code_gives_zeros_for_no_tokens_and_for_no_such_expert(built):
    empty = {n: (0, *s[1:]) for n, s in (ARGUMENTS | GRADIENTS).items() if s[0] == 1}
    empty["y"] = (0, 3, 1, 5)
    assert linear(False, **empty)[0].shape == empty["y"]
    for results in (linear(True, **empty), linear(True, expert=2), linear(False, expert=-1)):
        assert not any(result.any() for result in results)


@pytest.mark.slow
def test_a_layer_and_a_model_take_zero_tokens(built):
    layer = jax.tree.map(lambda x: ones(*x.shape), feed_forward())

    def total(layer, x):
        return layer(x, Native(np.ones(x.shape[:2], bool)))[0].sum()

    gradients = jax.jit(jax.grad(total))(layer, ones(2, 0, 32))
    assert not any(np.asarray(gradient).any() for gradient in jax.tree.leaves(gradients))
    ids, model = np.zeros((0, 3), np.int32), abstract_model(small_config(), VOCAB)
    output = jax.eval_shape(lambda model: model(ids, ids, kernels=Native), model)
    assert output.logits.shape == (0, 3, VOCAB.size)


@pytest.mark.parametrize("damage", [lambda whole: whole[:5], lambda whole: bytes(len(whole))])
def test_a_damaged_library_is_built_again(damage, tmp_path, monkeypatch, capsys):
    builds = []

    def compiler(command, **_):
        if "-shared" in command:
            builds.append(command)
            (tmp_path / command[-1].removeprefix("-o")).write_bytes(b"a whole library")
        return subprocess.CompletedProcess(command, 0, "")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "[cache]"))
    monkeypatch.setattr(subprocess, "run", compiler)
    path = library._built()
    assert (library._built(), len(builds)) == (path, 1)
    path.write_bytes(damage(path.read_bytes()))
    assert (library._built().read_bytes(), len(builds)) == (b"a whole library", 2)
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_tiled_back_end_takes_over(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(library, "why_unavailable", library.why_unavailable.__wrapped__)
    cpu = jax.devices("cpu")[0]
    assert resolve_kernels("auto", cpu) == "tiled"
    with pytest.raises(UserError, match="native cannot run, because"):
        resolve_kernels("native", cpu)
