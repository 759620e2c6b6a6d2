import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sut.config import LossConfig, OptimizerConfig
from sut.model import PADDING, ModelOutput, StackOutput, Usage
from sut.tasks.logic.hints import HINT_GAIN, bit_cross_entropy
from sut.training.losses import cross_entropy, mim, switch, total_loss
from sut.training.optimizer import learning_rate
from tests.support import random_ids, small_model

SHARP_AND_BALANCED, UNIFORM, COLLAPSED = np.eye(4), np.full((4, 4), 0.25), np.eye(4)[[0, 0, 0, 0]]


def usage_of(p):
    """For tokens with these distributions, each taking its likeliest expert."""
    entropy = -(p * np.log(np.maximum(p, 1e-30))).sum()
    load = np.eye(p.shape[1])[p.argmax(1)].sum(0)
    return Usage(*(jnp.asarray(x, float) for x in (len(p), p.sum(0), entropy, load)))


@pytest.mark.parametrize(
    ("p", "expected"), [(SHARP_AND_BALANCED, -np.log(4)), (UNIFORM, 0), (COLLAPSED, 0)]
)
def test_the_extremes_of_mim(p, expected):
    value, gradient = jax.value_and_grad(mim)(usage_of(p))
    assert value == pytest.approx(expected, abs=1e-6)
    assert all(np.isfinite(x).all() for x in gradient)


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_mim_pools_the_steps_and_stays_within_its_bounds(seed):
    p = np.random.default_rng(seed).dirichlet([0.3] * 4, size=12)
    by_step = jax.tree.map(lambda *x: jnp.stack(x), usage_of(p[:9]), usage_of(p[9:]))
    assert mim(by_step) == pytest.approx(float(mim(usage_of(p))), abs=1e-5)
    assert -np.log(4) <= mim(by_step) <= 0


def test_the_switch_loss_is_one_when_balanced_and_e_when_collapsed():
    assert switch(usage_of(SHARP_AND_BALANCED)) == pytest.approx(1)
    assert switch(usage_of(COLLAPSED)) == pytest.approx(4)


@pytest.mark.slow
def test_smoothed_cross_entropy_is_a_mean_over_real_targets():
    logits = np.random.default_rng(0).normal(size=(1, 3, 5)).astype(np.float32)
    labels = optax.smooth_labels(jax.nn.one_hot(np.array([[2, 4]]), 5), 0.1)
    expected = float(optax.softmax_cross_entropy(logits[:, :2], labels).mean())
    assert cross_entropy(logits, np.array([[2, 4, PADDING]]), 0.1).value == pytest.approx(expected)


def test_the_terms_are_added_over_routers_and_stacks_with_their_weights():
    remaining = jnp.array([[[1, 1, 0]], [[0.5, 0, 0]]])
    routers = {"a": usage_of(SHARP_AND_BALANCED), "b": usage_of(COLLAPSED)}
    stack = StackOutput(None, jnp.array([[True, True, False]]), remaining, None, routers, {})
    output = ModelOutput(jnp.zeros((1, 1, 5)), {"encoder": stack, "decoder": stack})
    config = LossConfig(mim_weight=0.1, switch_weight=0.01, act_weight=0.4, act_warmup=4)
    loss, terms = total_loss(output, jnp.array([[0]]), config, update=0)
    assert terms["act"] == 2 * 1.25
    assert loss == pytest.approx(np.log(5) - 0.1 * 2 * np.log(4) + 0.01 * 10 + 0.1 * 2.5)


def test_padding_adds_nothing_to_the_halting_cost_whatever_a_rule_charges():
    mask, cost = jnp.array([[True, True], [False, False]]), jnp.array([[1.0, 2], [7, 7]])
    stack = StackOutput(None, mask, None, None, {}, {}, cost)
    output = ModelOutput(jnp.zeros((2, 1, 5)), {"encoder": stack})
    assert total_loss(output, jnp.array([[0], [PADDING]]), LossConfig(), 0)[1]["act"] == 1.5


def test_a_target_for_the_halting_cost_pulls_from_both_sides():
    def act(cost):
        stack = StackOutput(None, jnp.ones((1, 2), bool), None, None, {}, {}, cost)
        output = ModelOutput(jnp.zeros((1, 1, 5)), {"encoder": stack})
        return total_loss(output, jnp.array([[0]]), LossConfig(act_target=3), 0)[1]["act"]

    found = [float(act(jnp.array([costs]))) for costs in ([1.0, 1], [1.0, 5], [5.0, 6])]
    assert found == [4, 0, 6.25]


def test_the_hint_loss_is_a_mean_over_the_bits_given():
    states = jnp.array([[[0.0, np.log(3) / HINT_GAIN, 9], [5, 5, 5]]])
    total, count = bit_cross_entropy(states, jnp.array([[[1, 0], [PADDING, PADDING]]]))
    assert (total, count) == (pytest.approx(np.log(2) + np.log(4)), 2)


@pytest.mark.slow
def test_routers_count_live_tokens_and_never_padding():
    model = small_model(layout="classifier")
    stack = jax.jit(lambda ids: model(ids).stacks["encoder"])(random_ids([9, 2, 0], 12))
    live = (stack.remaining > 0).sum((1, 2))
    assert live[0] == 11 > live[-1]
    for usage in stack.usage.values():
        np.testing.assert_array_equal(usage.tokens, live)
        np.testing.assert_array_equal(usage.load.sum(1), 2 * live)
        np.testing.assert_allclose(usage.probability.sum(1), live, rtol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "later"),
    [("inverse-sqrt", 0.5), ("linear", 0.5), ("cosine", 0.5), ("constant", 1)],
)
def test_schedules_warm_up_then_decay(schedule, later):
    config = OptimizerConfig(learning_rate=2, warmup=10, schedule=schedule)
    rates = [float(learning_rate(config, 69, done)) for done in (0, 9, 39)]
    assert rates == pytest.approx([0.2, 2, 2 * later], abs=1e-6)
