"""Each built-in part against its paper's equations, in NumPy, on the sparse back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, log_softmax, softmax

from sut.config import AttentionConfig, FeedForwardConfig, LossConfig, registry
from sut.kernels import select_kernels
from sut.model import PADDING, Attention, FeedForward, HaltingLoop
from sut.model.cost import macs_by_component
from sut.model.norms import make_norm
from sut.model.weights import weights_of
from sut.training.losses import total_loss
from tests.support import VOCAB, random_ids, randomised, small_config, small_model

MASK = np.arange(6) < np.array([[6], [3]])
X = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)
STEPS = 5


def built(build):
    module = randomised(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    return module, jax.tree.map(np.asarray, weights_of(module))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("router", "activation"), [("linear", "relu"), ("sigmoid", "swiglu")])
def test_routers_and_activations(router, activation):
    config = FeedForwardConfig(experts=4, top_k=2, hidden=8, router=router, activation=activation)
    layer, w = built(lambda rngs: FeedForward(16, config, rngs=rngs))
    y, routing = jax.jit(lambda layer: layer(X, select_kernels()(jnp.asarray(MASK))))(layer)

    logits = X[MASK] @ w["router.out.kernel"]
    top = np.argsort(-logits)[:, :2]
    gates = np.take_along_axis(logits, top, 1)
    gates = softmax(gates, 1) if router == "linear" else expit(gates)
    up = np.einsum("ri,rkih->rkh", X[MASK], w["up.kernel"][top]) + w["up.bias"][top]
    hidden = up.clip(0) if activation == "relu" else up[..., :8] * expit(up[..., :8]) * up[..., 8:]
    down = np.einsum("rkh,rkho->rko", hidden, w["down.kernel"][top]) + w["down.bias"][top]
    assert_close(y[MASK], (gates[..., None] * down).sum(1))
    assert_close(routing.usage.probability, softmax(logits, 1).sum(0))


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norms(kind):
    norm, w = built(lambda rngs: make_norm(small_config(norm_type=kind), rngs))
    x = X - X.mean(-1, keepdims=True) if kind == "layer" else X
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w["scale"] + w.get("bias", 0)
    assert_close(jax.jit(lambda norm: norm(X))(norm), expected)
    assert ("bias" in w) == (kind == "layer")


@pytest.mark.parametrize("positions", ["rotary", "none"])
def test_position_schemes(positions):
    own = {"rotary": {"base": 100}} if positions == "rotary" else {}
    config = AttentionConfig(heads=2, head_dim=4, positions=positions, **own)
    layer, w = built(lambda rngs: Attention(16, config, rngs=rngs))

    @jax.jit
    def attend(layer):
        live = select_kernels()(jnp.asarray(MASK))
        return layer(X, layer.project_kv(X, live), live)[0]

    def as_complex(kernel):  # RoFormer's form: each pair of features is a number, turned by m θ.
        z = (X[0] @ kernel).reshape(6, 2, 2, 2) @ [1, 1j]
        angle = np.arange(6)[:, None, None] * 100.0 ** (-np.arange(2) / 2) * bool(own)
        return z * np.exp(1j * angle)

    q, k = as_complex(w["query.kernel"][0]), as_complex(w["key.kernel"])
    weights = softmax(np.einsum("ihd,jhd->hij", q, k.conj()).real / 2, -1)
    heads = np.einsum("hij,jhd->ihd", weights, (X[0] @ w["value.kernel"]).reshape(6, 2, 4))
    assert_close(attend(layer)[0], heads.reshape(6, 8) @ w["out.kernel"][0])
    assert "relative" not in w


def run_rule(name, threshold):
    """The loop's result, its cost, and each real token's state and logit at every step."""
    loop, _ = built(lambda rngs: HaltingLoop.of(small_config(halting_rule=name), rngs))

    def step(h):  # A contraction, at a rate of each token's own.
        return jnp.tanh(jax.nn.sigmoid(X[..., :1]) * jnp.roll(h, 1, -1) + X)

    @jax.jit
    def run(loop):
        looped = loop(
            lambda at, _: (step(at.h), None, None), X, MASK, steps=STEPS, threshold=threshold
        )
        states = jax.lax.scan(lambda h, _: (step(h), step(h)), X, length=STEPS)[1]
        plain = select_kernels("reference")(MASK)
        logits = jax.vmap(lambda h: loop.head(h, plain) if loop.head else h[..., 0])(states)
        return looped, loop.rule.cost(looped.remaining, looped.depth), states, logits

    looped, cost, states, logits = jax.device_get(run(loop))
    assert len(np.unique(looped.depth[MASK])) > 1
    assert not cost[~MASK].any()
    by_token = (x.swapaxes(0, 1) for x in (states[:, MASK], logits[:, MASK]))
    return zip(looped.output[MASK], looped.depth[MASK], cost[MASK], *by_token, strict=True)


def test_adaptive_computation_time():
    for output, depth, cost, states, logits in run_rule("act", 0.99):
        halting = expit(logits)
        n = min(STEPS, 1 + np.searchsorted(halting.cumsum(), 0.99))
        remainder = 1 - halting[: n - 1].sum()
        assert depth == n
        assert_close(output, np.append(halting[: n - 1], remainder) @ states[:n])
        assert_close(cost, n + remainder)


@pytest.mark.slow
def test_pondernet_gives_its_likeliest_step_and_costs_a_divergence():
    prior = np.append(0.2 * 0.8 ** np.arange(STEPS - 1), 0.8 ** (STEPS - 1))
    for output, depth, cost, states, logits in run_rule("ponder", 0.95):
        halting = np.append(expit(logits[: depth - 1]), 1)
        p = halting * np.append(1, np.cumprod(1 - halting[:-1]))
        assert_close(output, states[p.argmax()])
        assert_close(cost, p @ np.log(p / prior[:depth]))


def test_convergence():
    for x, (output, depth, _, states, _) in zip(X[MASK], run_rule("convergence", 0.9), strict=True):
        moves = np.linalg.norm(np.diff(states, axis=0, prepend=x[None]), axis=1)
        is_still = np.append(moves[:-1] < 0.1 * np.linalg.norm(states[:-1], axis=1), True)
        assert depth == 1 + is_still.argmax()
        assert_close(output, states[depth - 1])


@pytest.mark.slow
def test_pondernet_takes_the_expectation_of_each_steps_loss():
    model = small_model(layout="tagger", halting_rule="ponder", norm="pre", kernels="reference")
    source, target = random_ids([6, 3], 6), random_ids([6, 3], 6, seed=1)

    @jax.jit
    def run(model):
        output = model(source, target)
        stack = output.stacks["encoder"]
        logits = model.classifier(model.encoder.final_norm(stack.hidden_states))
        return total_loss(output, target, LossConfig(), 0)[1], logits, stack.remaining

    terms, logits, remaining = jax.device_get(run(model))
    losses = -np.take_along_axis(log_softmax(logits, -1), target[None, ..., None], -1)[..., 0]
    p = -np.diff(remaining, axis=0, append=0)
    assert_close(terms["cross_entropy"], (p * losses).sum(0)[target != PADDING].mean())


def test_each_part_counts_its_own_macs():
    depths = {"encoder": np.array([[2, 2, 2]])}
    layers = {"experts": 4, "top_k": 2, "router": "linear"}
    config = small_config(
        layout="classifier",
        halting_rule="convergence",
        attention={"heads": 2, "head_dim": 4, "positions": "rotary", **layers},
        feed_forward={"hidden": 12, "activation": "swiglu", **layers},
    )
    macs = macs_by_component(config, VOCAB, depths)
    assert macs["routers"] == 6 * 2 * 16 * 4
    assert macs["feed_forward_experts"] == 6 * 2 * 3 * 16 * 12
    assert macs["attention_scores"] == 6 * 2 * 2 * 3 * 8
    assert macs["halting_head"] == 0


def test_the_settings_that_a_config_reads_are_each_parts_own():
    for kind, names in registry.BUILT_IN.items():
        for name in names:
            assert registry.settings(kind, name) is registry.find(kind, name).Settings
