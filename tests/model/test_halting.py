"""The halting loop by itself, round step functions that are not the SUT's block."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from sut.model import HaltingHead, HaltingLoop
from tests.support import randomised

STEPS = 6
MASK = np.arange(5) < np.array([[5], [2]])


def random_loop(seed, bias=0.0):
    shapes = nnx.eval_shape(lambda: HaltingHead(2 * STEPS, bias=bias, rngs=nnx.Rngs(0)))
    return HaltingLoop(randomised(shapes, seed))


@jax.jit
def break_stick(loop, x, threshold):
    """Step `n` writes the `n`th unit vector, so the output holds each step's piece of the stick."""

    def mark_step(step, _):
        marks = jnp.broadcast_to(jax.nn.one_hot(step.number, STEPS), (*MASK.shape, STEPS))
        return jnp.concatenate([marks, x[..., STEPS:]], -1), None, jnp.ones(())

    return loop(mark_step, x, MASK, steps=STEPS, threshold=threshold)


def inputs(seed):
    return 3 * np.random.default_rng(seed).normal(size=(*MASK.shape, 2 * STEPS)).astype(np.float32)


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), threshold=st.sampled_from([0.1, 0.5, 0.9, 0.999, 1.0]))
def test_the_stick_sums_to_one(seed, threshold):
    looped = jax.device_get(break_stick(random_loop(seed), inputs(seed), threshold))
    pieces = looped.output[..., :STEPS]
    np.testing.assert_allclose(pieces.sum(-1), MASK, atol=1e-5)
    remaining = np.moveaxis(looped.remaining, 0, -1)
    np.testing.assert_allclose(pieces, -np.diff(remaining, append=0), atol=1e-5)
    assert (remaining[remaining > 0] >= 1 - threshold - 1e-6).all()
    assert not pieces[np.arange(STEPS) >= looped.depth[..., None]].any()


def test_nothing_halts_at_threshold_one():
    looped = break_stick(random_loop(0, bias=200.0), inputs(0), 1.0)
    np.testing.assert_array_equal(looped.depth, STEPS * MASK)


def test_no_step_runs_after_the_last_token_has_halted():
    looped = break_stick(random_loop(0, bias=200.0), inputs(0), 0.999)
    np.testing.assert_array_equal(looped.depth, MASK)
    assert looped.records.tolist() == [1, 0, 0, 0, 0, 0]


class Ponderer(nnx.Module):
    def __init__(self, rngs):
        self.read = nnx.Linear(2, 16, rngs=rngs)
        self.cell = nnx.GRUCell(16, 16, rngs=rngs)
        self.loop = HaltingLoop(HaltingHead(16, rngs=rngs))
        self.answer = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, bits):
        x = self.read(bits)
        mask = jnp.ones(x.shape[:2], bool)
        looped = self.loop(lambda step, _: (self.cell(step.h, x)[0], None, None), x, mask, steps=5)
        return self.answer(looped.output)[..., 0], looped.remaining.sum(0).mean()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_loop_trains_round_a_gru_cell_with_plain_optax():
    bits = jnp.array([[[0.0, 0], [0, 1], [1, 0], [1, 1]]])
    parity = bits.sum(-1) % 2
    graph, weights, rest = nnx.split(Ponderer(nnx.Rngs(0)), nnx.Param, ...)
    optimizer = optax.adam(0.02)

    def loss(weights):
        logits, depth = nnx.merge(graph, weights, rest)(bits)
        error = optax.sigmoid_binary_cross_entropy(logits, parity).mean()
        return error + 0.01 * depth, (error, depth)

    @jax.jit
    def update(weights, state):
        gradients, measures = jax.grad(loss, has_aux=True)(weights)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, changes), state, measures

    state, history = optimizer.init(weights), []
    for _ in range(150):
        weights, state, measures = update(weights, state)
        history.append(measures)
    (first_error, first_depth), (error, depth) = history[0], history[-1]
    assert first_error > 0.5
    assert error < 0.01
    assert depth < first_depth - 0.3  # The gradient reaches the halting head.
