"""Several documents in one row."""

import jax
import numpy as np
import pytest
from flax import nnx

from sut.kernels import select_kernels
from sut.model import PADDING, Stack, VocabSpec
from sut.model.halting.step_count import step_limits
from sut.model.weights import abstract_model
from tests.support import randomised, small_config

LENGTHS = [3, 20, 1, 13]
DOCUMENTS = np.repeat([2, 5, 6, 9, 9], [*LENGTHS, 3])[None]  # The last three are padding.
MASK = np.arange(40)[None] < sum(LENGTHS)
IN_OWN_ROWS = np.arange(40) < np.array(LENGTHS)[:, None]


@pytest.mark.parametrize(
    ("kernels", "causal", "attention"),
    [
        ("reference", True, {"positions": "rotary"}),
        ("reference", False, {"positions": "geometric"}),
        ("reference", False, {"positions": "relative", "pattern": "local", "pattern_width": 4}),
        pytest.param("tiled", False, {"positions": "none"}, marks=pytest.mark.slow),
        pytest.param("auto", True, {"positions": "relative"}, marks=pytest.mark.slow),
    ],
)
def test_a_packed_row_gives_what_its_documents_give_apart(kernels, causal, attention):
    attention = {"heads": 2, "head_dim": 4, "window": 2} | attention
    config = small_config(steps=2, attention=attention, feed_forward={"hidden": 8})
    stack = randomised(nnx.eval_shape(lambda: Stack(config, causal=causal, rngs=nnx.Rngs(0))))
    x = np.random.default_rng(0).normal(size=(5, 40, 16)).astype(np.float32)
    x[:1][MASK] = x[1:][IN_OWN_ROWS]
    # One call serves both: the packed row, and then each document in a row of its own.
    mask, documents = np.vstack([MASK, IN_OWN_ROWS]), np.vstack([DOCUMENTS, 0 * IN_OWN_ROWS])

    @jax.jit
    def run(stack, x, mask, documents):
        return stack(x, mask, kernels=select_kernels(kernels), documents=documents).states

    states = np.asarray(run(stack, x, mask, documents))
    np.testing.assert_allclose(states[:1][MASK], states[1:][IN_OWN_ROWS], atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_logarithmic_steps_follow_the_length_of_a_tokens_document(causal):
    config = small_config(log_steps=True, steps=8)
    packed = jax.jit(lambda *x: step_limits(config, x[0], causal, x[1]))(MASK, DOCUMENTS)
    apart = np.broadcast_to(step_limits(config, IN_OWN_ROWS, causal), IN_OWN_ROWS.shape)
    np.testing.assert_array_equal(packed[MASK], apart[IN_OWN_ROWS])


def test_a_packed_target_gives_the_states_of_its_documents_alone():
    start, end = 1, 2
    config = small_config(layout="decoder", steps=2, kernels="reference")
    model = randomised(abstract_model(config, VocabSpec(9, start, end=end)))
    target = np.array(
        [[3, 4, end, 5, 6, 7], [3, 4, end, *[PADDING] * 3], [5, 6, 7, *[PADDING] * 3]]
    )
    read = jax.jit(lambda model: model.read_out(np.full((3, 1), start), target, packed=True)[0])
    packed, first, second = np.asarray(read(model))
    np.testing.assert_allclose(packed, np.vstack([first[:3], second[:3]]), atol=1e-5)
