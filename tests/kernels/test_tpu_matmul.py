"""Megablox, interpreted unless there is a TPU."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from sut.kernels import ExpertWeights, tpu_matmul
from sut.kernels.tpu_matmul import grouped_matmul

INTERPRET = jax.default_backend() != "tpu"
SIZES = np.array([150, 0, 90], np.int32)


def test_weight_gradients_keep_float32_precision_when_products_are_in_bfloat16():
    rng = np.random.default_rng(0)
    x, dy = (rng.normal(size=(250, width)).astype(jnp.bfloat16) for width in (20, 12))
    x[240:] = dy[240:] = np.nan  # These rows are in no group.
    layer = ExpertWeights(np.ones((3, 20, 12), np.float32), np.ones((3, 12), np.float32))

    @jax.jit
    def gradients(layer):
        return jax.vjp(lambda w: grouped_matmul(x, w, SIZES, INTERPRET), layer)[1](dy)[0]

    found = jax.device_get(gradients(layer))
    for expert, rows in enumerate(np.split(np.arange(240), SIZES.cumsum()[:-1])):
        left, right = x[rows].astype(float), dy[rows].astype(float)
        # Rounding these to bfloat16 would miss by up to 0.1.
        np.testing.assert_allclose(found.kernel[expert], left.T @ right, atol=1e-4)
        np.testing.assert_allclose(found.bias[expert], right.sum(0), atol=1e-4)


def test_each_product_is_tiled_along_its_own_axes(monkeypatch):
    for name in ("gmm", "tgmm"):
        monkeypatch.setattr(tpu_matmul, name, mock.Mock(wraps=getattr(tpu_matmul, name)))
    x, layer = jnp.zeros((768, 128)), ExpertWeights(jnp.zeros((3, 128, 1024)))
    jax.eval_shape(jax.grad(lambda *x: grouped_matmul(*x, SIZES, INTERPRET).sum()), x, layer)

    # Megablox takes tiles of (m, k, n). `gmm` is [m, k] by [k, n], and `tgmm` [k, m] by [m, n].
    by_left = {call.args[0].shape: call.args[4] for call in tpu_matmul.gmm.call_args_list}
    assert by_left == {(768, 128): (256, 128, 512), (768, 1024): (256, 512, 128)}
    left, right, _, _, tiling = tpu_matmul.tgmm.call_args.args
    assert (left.shape, right.shape, tiling) == ((128, 768), (768, 1024), (256, 128, 512))
