"""The loss in chunks against the loss of all the logits at once."""

import jax
import numpy as np
import optax
import pytest

from sut.training import output_loss as chunked
from tests.kernels.test_kernels import BACK_ENDS, assert_same
from tests.support import VOCAB, random_ids, small_model


@pytest.mark.parametrize("name", sorted({"reference", "gpu", "native"} & set(BACK_ENDS)))
def test_uneven_chunks_give_the_same_loss_count_and_gradients(name, monkeypatch):
    monkeypatch.setattr(chunked, "LOGIT_BYTES_AT_ONCE", 400)  # 30 tokens in four chunks.
    model, target = small_model(), random_ids([6, 2, 0, 5, 1], 6)
    states, real = np.random.default_rng(0).normal(size=(5, 6, 16)).astype(np.float32), target >= 0

    def in_chunks(model, states):
        loss, correct = chunked.output_loss(model, states, target, 0.1, BACK_ENDS[name])
        return loss.value, correct

    def at_once(model, states):
        logits = states @ model.embedding.embedding[...].T
        labels = optax.smooth_labels(jax.nn.one_hot(target, VOCAB.size), 0.1)
        correct = (real & (logits.argmax(-1) == target)).sum()
        return optax.softmax_cross_entropy(logits, labels).mean(where=real), correct

    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True))(model, states)
        for f in (in_chunks, at_once)
    )
    assert_same(found, expected)
    assert_same(jax.jit(in_chunks)(model, states), expected[0])


def test_the_gpus_kernel_takes_a_vocabulary_of_several_blocks():
    rng, mask = np.random.default_rng(0), np.array([[True, False, True]])
    x, kernel = rng.standard_normal((1, 3, 4), np.float32), 3 * rng.standard_normal((4, 9000))
    x[0, 1], kernel[:, 8950:] = np.nan, 99
    target = np.array([[8949, 0, (x[0, 2] @ kernel[:, :8950]).argmax()]])

    def run(name):
        def score(x, kernel):
            loss, correct = BACK_ENDS[name](mask).cross_entropy(x, kernel, target, 8950, 0.1)
            return 3 * loss, correct

        return jax.jit(jax.value_and_grad(score, (0, 1), has_aux=True))(x, kernel)

    found = run("gpu")
    assert found[0][1] == 1
    assert_same(found, run("reference"))
