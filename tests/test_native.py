"""The C++ products at sizes that cross each of their blocks, and life without a compiler."""

import jax
import numpy as np
import pytest

from sut import UserError
from sut.kernels import Experts, ExpertWeights, Pairs, resolve_kernels
from sut.kernels.native import Native, library
from sut.kernels.reference import Reference


@pytest.mark.skipif(resolve_kernels("auto") != "native", reason="needs a CPU and a C++ compiler")
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "k", "inputs", "outputs"),
    [(1, 2, 1, 1, 1), (700, 3, 2, 531, 135), (900, 1, 1, 7, 600), (2000, 5, 3, 64, 33)],
)
def test_products_match_the_reference(tokens, experts, k, inputs, outputs, gated):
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


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_tiled_back_end_takes_over(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr("sut.kernels.why_unavailable", library.why_unavailable.__wrapped__)
    cpu = jax.devices("cpu")[0]
    assert resolve_kernels("auto", cpu) == "tiled"
    with pytest.raises(UserError, match="native cannot run, because"):
        resolve_kernels("native", cpu)
