"""The parts that help a looped model to generalise, each against its paper's equations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit

import sut
from sut.config import AttentionConfig
from sut.config.files import load_config
from sut.errors import UserError
from sut.kernels import select_kernels
from sut.model import PADDING, Attention, Block
from sut.model.activations import gelu
from sut.model.cost import by_sequence, macs_by_component
from sut.model.depth import Unrolling
from sut.model.stack import Stack
from sut.model.weights import weights_of, with_weights
from tests.support import TINY, VOCAB, randomised, read_metrics, small_config, small_model

MASK = np.arange(6) < np.array([[6], [3]])
X = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)
DENSE = {"attention": {"heads": 2, "head_dim": 4}, "feed_forward": {"hidden": 12}, "halting": False}
REFERENCE = select_kernels("reference")
assert_close = partial(np.testing.assert_allclose, atol=5e-5, rtol=1e-4)


def built(build):
    module = randomised(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    return module, jax.tree.map(np.asarray, weights_of(module))


def stack_of(**changes):
    return built(lambda rngs: Stack(small_config(**DENSE | changes), rngs=rngs))


@jax.jit
def one_block(block, h):
    live = REFERENCE(jnp.asarray(MASK))
    return block(h, block.project_kv(h, live), None, live)[0]


@pytest.mark.parametrize(("tied", "embedding"), [(True, "sinusoidal"), (False, "learned")])
def test_each_step_is_given_the_input_and_its_number(tied, embedding):
    own = {"learned": {"size": 2}} if embedding == "learned" else {}
    stack, w = stack_of(steps=3, tied=tied, injection="add", step_embedding=embedding, **own)
    h = 0
    for step in range(3):
        angle = (step + 1) / 10_000 ** (np.arange(16) // 2 / 8)
        vector = np.where(np.arange(16) % 2, np.cos(angle), np.sin(angle))
        if own:
            vector = 4 * w["step_embedding.table"][min(step, 1)]
        h = one_block(stack.blocks[0 if tied else step], np.asarray(h) + X + vector)
    assert_close(jax.jit(lambda stack: stack(X, MASK).states)(stack)[MASK], h[MASK])


def test_the_copy_gate():
    config = small_config(**DENSE, gate="copy-gate")
    block, w = built(lambda rngs: Block(config, rngs=rngs))

    @jax.jit
    def sublayers(block):
        live = select_kernels()(jnp.asarray(MASK))
        own = block.project_kv(X, live)
        return block.self_attention(X, own, live)[0], block(X, own, None, live)[0]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"residuals.{name}.norm.scale"] + w[f"residuals.{name}.norm.bias"]

    def perceptron(x, name, activation):
        x = activation(x @ w[f"{name}.up.kernel"].squeeze() + w[f"{name}.up.bias"].reshape(1, -1))
        return np.asarray(x) @ w[f"{name}.down.kernel"].squeeze() + w[f"{name}.down.bias"]

    attended, found = (np.asarray(x)[MASK] for x in sublayers(block))
    a = norm(attended + X[MASK], "self_attention")
    u = norm(perceptron(a, "feed_forward", gelu), "feed_forward")
    g = expit(perceptron(a, "gate", lambda x: x.clip(0)))
    assert_close(found, g * u + (1 - g) * X[MASK])
    assert (config.part("gate")(config, rngs=nnx.Rngs(0)).down.bias[...] == -3).all()


def test_a_closed_gate_keeps_the_state_without_what_was_added_to_it():
    stack, w = stack_of(gate="copy-gate", injection="add", step_embedding="sinusoidal")
    closed = with_weights(stack, w | {"blocks.0.gate.down.bias": np.full(16, -1e3, np.float32)})
    assert_close(jax.jit(lambda stack: stack(X, MASK).states)(closed)[MASK], X[MASK])


@pytest.mark.parametrize("causal", [False, True])
def test_geometric_attention(causal):
    config = AttentionConfig(heads=2, head_dim=4, positions="geometric")
    layer, w = built(lambda rngs: Attention(16, config, causal=causal, rngs=rngs))

    @jax.jit
    def attend(layer):
        live = select_kernels()(jnp.asarray(MASK))
        return layer(X, layer.project_kv(X, live), live)[0]

    alpha, beta, gamma = (w[f"positions.{name}"] for name in ("alpha", "beta", "gamma"))
    for x, length, found in zip(X, MASK.sum(1), np.asarray(attend(layer)), strict=True):
        names = ("query", "key", "value")
        q, k, v = ((x @ w[f"{name}.kernel"]).reshape(6, 2, 4) for name in names)
        directions = x @ w["positions.direction.kernel"] + w["positions.direction.bias"]
        heads = np.zeros((length, 2, 4))
        for i in range(length):
            others, unmatched = set(range(i if causal else length)) - {i}, np.ones(2)
            for j in sorted(others, key=lambda j, i=i: (abs(j - i), -j)):
                direction = directions[i, :2] if j > i else directions[i, 2:]
                p = expit(alpha * (q[i] * k[j]).sum(1) / 2 + beta * direction + gamma)
                heads[i] += (p * unmatched)[:, None] * v[j]
                unmatched *= 1 - p
        assert_close(found[:length], heads.reshape(length, 8) @ w["out.kernel"][0])


@pytest.mark.slow
def test_truncated_backpropagation_passes_through_the_last_steps_alone():
    stack, _ = stack_of(steps=5, injection="add")

    @jax.jit
    @partial(jax.grad, argnums=(0, 1), has_aux=True)
    def gradients(stack, x, steps):
        output = stack(x, MASK, unrolling=Unrolling(steps, 2), hidden_states=True)
        return (output.states * X).sum(where=MASK[..., None]), output

    pull_back = jax.jit(lambda block, h, given: jax.vjp(one_block, block, h)[1](given))
    block, states = stack.blocks[0], [np.zeros_like(X)]
    for _ in range(5):
        states.append(one_block(block, states[-1] + X))
    for steps in (1, 2, 4):
        (found, found_x), output = gradients(stack, X, steps)
        d_h, d_x, d_key = X * MASK[..., None], 0, 0
        for h in reversed(states[:steps][-2:]):
            d_block, d_h = pull_back(block, h + X, d_h)
            d_x, d_key = d_x + d_h, d_key + d_block.self_attention.key.kernel[...]
        assert_close(found_x[MASK], d_x[MASK])
        assert_close(found.blocks[0].self_attention.key.kernel[...], d_key)
        np.testing.assert_array_equal(output.depth, steps * MASK)
        np.testing.assert_array_equal(output.remaining[:, 0, 0], np.arange(5) < steps)
        for step in range(5):
            assert_close(output.hidden_states[step][MASK], states[min(step + 1, steps)][MASK])


def test_random_depths_have_their_distributions():
    def depths(*words):
        config = load_config(TINY, ["model.steps=100", *words])
        draw = jax.vmap(lambda key: config.train.part("depth")(config)(key).steps)
        return np.asarray(jax.jit(draw)(jax.random.split(jax.random.key(0), 4000)))

    uniform = depths("train.depth=uniform", "train.uniform.least=3", "train.uniform.most=6")
    np.testing.assert_allclose(np.bincount(uniform) / 4000, [0] * 3 + [0.25] * 4, atol=0.03)
    poisson = depths("train.depth=poisson", "train.poisson.mean=8")
    assert poisson.mean() == pytest.approx(1 + 8, rel=0.03)
    assert poisson.var() == pytest.approx(8 + 8**2 * np.expm1(0.5**2), rel=0.15)


@pytest.mark.slow
def test_one_encoder_reads_each_input_of_a_pair_by_itself():
    model = small_model(layout="classifier", pair_encoder="siamese", siamese={"hidden": 8})
    w, _ = jax.tree.map(np.asarray, weights_of(model)), PADDING
    source = np.array([[0, 5, 6, 7, 1, 8, _], [0, 9, 1, 5, 6, 7, 1], [_] * 7])
    apart = np.array([[0, 5, 6, 7], [0, 9, _, _], [0, 8, _, _], [0, 5, 6, 7]])
    output, alone = jax.jit(lambda model: (model(source), model.encode(apart)))(model)

    u, v = np.split(np.asarray(alone.states[:, 0]), 2)
    x = np.hstack([u, v, u * v, abs(u - v)]) @ w["pair_encoder.up.kernel"]
    x = np.asarray(gelu(x + w["pair_encoder.up.bias"])) @ w["pair_encoder.down.kernel"]
    logits = (x + w["pair_encoder.down.bias"]) @ w["classifier.kernel"] + w["classifier.bias"]
    assert_close(output.logits[:2, 0], logits)
    found, depth = output.stacks["encoder"], np.asarray(alone.depth)
    in_place = [[*depth[0], *depth[2, :2], 0], [*depth[1, :2], *depth[3], 0], [0] * 7]
    np.testing.assert_array_equal(found.depth, in_place)
    assert_close(found.remaining[:, 1, 2:6], alone.remaining[:, 3])

    depths = by_sequence(model.config, VOCAB, {"encoder": np.array(in_place)}, source)
    macs = macs_by_component(model.config, VOCAB, depths)
    joint = macs_by_component(small_config(layout="classifier"), VOCAB, {"encoder": depth})
    assert macs == joint | {"pair_encoder": 2 * (64 + 16) * 8, "output_layer": 2 * 16 * 5}


def test_the_gate_and_the_directions_count_their_macs():
    def macs(**changes):
        config = small_config(layout="classifier", **changes)
        return macs_by_component(config, VOCAB, {"encoder": np.array([[1, 3, 3, 0]])})

    plain = macs(attention={"heads": 2, "positions": "none"})
    found = macs(
        attention={"heads": 2, "positions": "geometric"}, gate="copy-gate", injection="add"
    )
    scores = plain["attention_scores"] + 7 * 16 * 2 * 2
    assert found == plain | {"gates": 7 * 2 * 16 * 16, "attention_scores": scores}


def test_on_a_grid_a_score_depends_on_the_offset_along_each_axis():
    config = AttentionConfig(heads=1, head_dim=12, positions="grid", grid={"shape": [3, 4, 5]})
    scheme = config.part("positions")(config, rngs=nnx.Rngs(0))
    turned = np.asarray(scheme.rotate(jnp.ones((60, 1, 12)), jnp.arange(60)))[:, 0]
    places = np.indices((3, 4, 5)).reshape(3, 60).T / [3, 4, 5]
    angles = 2 * np.pi * (places[:, None] - places[None])
    assert_close(turned @ turned.T, 2 * (np.cos(angles) + np.cos(2 * angles)).sum(-1))


@pytest.mark.parametrize(
    ("preset", "words", "message"),
    [
        ("a5", "train.depth=uniform", "an untied model has none"),
        ("a5", "train.backprop_steps=1", "an untied model has none"),
        (TINY, "train.backprop_steps=1 model.injection=add", "tokens that stop early"),
        (TINY, "train.backprop_steps=1 model.halting=false", "Set model.injection=add"),
        (TINY, "train.depth=uniform train.uniform.least=3 train.uniform.most=2", "Lower it"),
        (TINY, "train.depth=uniform train.uniform.least=4", "more than model.steps=3"),
        (TINY, "model.pair_encoder=siamese", "model.segment_embedding=false"),
        ("sudoku", "model.attention.head_dim=6", "Raise it to 8"),
        (TINY, "loss.extra=correctness", "model.layout=tagger"),
        ("logic-paper", "model.pair_encoder=siamese", "model.layout=classifier"),
        ("lookup", "model.pair_encoder=siamese", "inputs in two parts"),
        ("lookup", "model.attention.pattern=local", "cannot go with geometric attention"),
    ],
)
def test_parts_that_cannot_work_together_are_refused(preset, words, message):
    def start():
        config = load_config(preset, words.split())
        config.train.part("depth")(config)

    with pytest.raises(UserError, match=message):
        start()


@pytest.mark.slow
def test_all_of_them_train_resume_and_export(command, tmp_path):
    settings = (
        "model.injection=add model.step_embedding=learned model.gate=copy-gate "
        "model.attention.positions=geometric model.pair_encoder=siamese "
        "model.segment_embedding=false model.feed_forward.experts=1 model.feed_forward.top_k=1 "
        "train.depth=uniform train.log_every=1 optimizer.schedule=constant train.trackers=none "
        "data.generated_tests=2 train.validation_examples=4"
    )
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    for run, updates in ((whole, 12), (broken, 5), (broken, 12)):
        trained = sut.train(TINY, [*settings.split(), f"train.updates={updates}"], out=run)
    logs = [[(x["loss"], x["mean_depth"]) for x in read_metrics(run)] for run in (whole, broken)]
    assert logs[0] == logs[1]
    assert {round(depth) for _, depth in logs[0]} == {1, 2, 3}

    assert command("export", broken, "--out", tmp_path / "export").status == 0
    exported = sut.load(tmp_path / "export")
    scores = [x.evaluate(["test1"])["test1"].scores for x in (trained, exported)]
    assert scores[0]["macs"] == scores[1]["macs"]
    assert scores[0]["macs_by_component"]["pair_encoder"] == 2 * (64 + 16) * 256
