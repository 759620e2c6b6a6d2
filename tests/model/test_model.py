import re
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from sut.config import ExpertsConfig, ModelConfig
from sut.kernels.reference import Reference
from sut.model import PADDING, Router, Stack
from sut.model.weights import abstract_model, weights_of, with_weights
from tests.support import VOCAB, random_ids, randomised, small_config, small_model

assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4)


@jax.jit
def forward(model, source, target):
    return model(source, target)


@cache
def encoder_decoder():
    return small_model(halting_bias=-2)


@pytest.mark.parametrize(("decoder", "expected"), [(False, 20_009_728), (True, 26_839_296)])
def test_wmt_base_has_the_published_parameter_count(decoder, expected):
    def parameters(window):
        config = ModelConfig(
            width=512,
            attention={"experts": 24, "top_k": 4, "heads": 4, "head_dim": 64, "window": window},
            feed_forward={"experts": 24, "top_k": 4, "hidden": 512},
        )
        stack = nnx.eval_shape(
            lambda: Stack(config, causal=decoder, cross=decoder, rngs=nnx.Rngs(0))
        )
        return sum(weight.size for weight in weights_of(stack).values())

    # The authors' table has offsets up to 64, but they clip at 63 and never read the outer two.
    assert parameters(window=64) == expected
    assert parameters(window=63) == expected - 2 * 4 * 64


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 5)), min_size=3, max_size=3))
def test_results_depend_on_neither_padding_nor_the_rest_of_the_batch(lengths):
    source_lengths, target_lengths = zip(*lengths, (0, 0), strict=True)
    source, target = random_ids(source_lengths, 19), random_ids(target_lengths, 9, seed=1)
    together = forward(encoder_decoder(), source, target)
    assert np.isfinite(together.logits).all()
    for row, (_, length) in enumerate(lengths):
        alone = forward(encoder_decoder(), source[row : row + 1, :7], target[row : row + 1, :5])
        assert_close(alone.logits[0, :length], together.logits[row, :length])
        assert (alone.stacks["encoder"].depth[0] == together.stacks["encoder"].depth[row, :7]).all()


def test_the_decoder_sees_only_earlier_target_tokens():
    source, target = random_ids([19, 4, 9, 1], 19), random_ids([9] * 4, 9)
    before = forward(encoder_decoder(), source, target)
    assert len(np.unique(before.stacks["decoder"].depth)) > 1
    for place in range(8):
        changed = target.copy()
        changed[:, place] += 1
        after = forward(encoder_decoder(), source, changed).logits
        assert_close(after[:, : place + 1], before.logits[:, : place + 1])
        assert np.abs(after[:, place + 1] - before.logits[:, place + 1]).max() > 1e-3


@pytest.mark.slow
def test_each_step_has_its_own_dropout_mask():
    config = small_config(width=256, norm="pre", halting=False, dropout=0.5)
    shapes = nnx.eval_shape(lambda: Stack(config, rngs=nnx.Rngs(0)))
    # The block now only adds a vector of ones, so each feature counts the steps that kept it.
    ones = ("feed_forward.down.bias", "final_norm.scale")
    weights = {n: jnp.full(x.shape, float(n.endswith(ones))) for n, x in weights_of(shapes).items()}
    run = jax.jit(lambda stack, key: stack(jnp.zeros((1, 2, 256)), jnp.ones((1, 2), bool), key=key))
    first, second = run(with_weights(shapes, weights), jax.random.key(0)).states[0]
    assert len(np.unique(first.round(3))) == config.steps + 1  # One shared mask would give 2.
    assert not np.allclose(first, second)


DENSE = {"attention": {"heads": 2, "head_dim": 8}, "feed_forward": {"hidden": 12}}
VARIANTS = {
    "SUT with dropout": {"dropout": 0.2, "norm": "pre", "segment_embedding": True},
    "fixed-depth UT": {**DENSE, "halting": False, "layout": "encoder-decoder"},
    "Transformer": {**DENSE, "halting": False, "tied": False, "steps": 2, "remat": True},
    "one head per expert": {
        "attention": {"experts": 4, "top_k": 3, "heads": 1, "head_dim": 4, "sample_last": True},
        "feed_forward": {"experts": 2, "top_k": 1, "hidden": 12},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_trains_alike_on_the_fast_and_the_plain_path(name):
    source, target = random_ids([7, 3, 0], 7), random_ids([2, 4, 0], 4)

    def loss(model):
        logits = model(source, target, key=jax.random.key(1)).logits
        real = target[:, : logits.shape[1], None] != PADDING
        return jnp.where(real, jnp.sin(logits), 0).sum()

    def value_and_gradients(kernels):
        model = small_model(**{"layout": "classifier", "kernels": kernels} | VARIANTS[name])
        value, gradients = jax.jit(jax.value_and_grad(loss))(model)
        return value, weights_of(gradients)

    fast = value_and_gradients("auto")
    jax.tree.map(assert_close, fast, value_and_gradients("reference"))
    assert np.abs(fast[1]["encoder.blocks.0.feed_forward.up.kernel"]).max() > 1e-3


def test_untied_steps_have_their_own_weights():
    def parameters(**changes):
        stack = nnx.eval_shape(
            lambda: Stack(small_config(halting=False, **changes), rngs=nnx.Rngs(0))
        )
        return sum(weight.size for weight in weights_of(stack).values())

    assert parameters(tied=False, steps=3) == 3 * parameters(steps=3) == 3 * parameters(steps=9)


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_number_of_tied_steps():
    def program_lines(steps):
        model = abstract_model(small_config(layout="classifier", steps=steps), VOCAB)
        gradient = jax.grad(lambda model, ids: model(ids).logits.sum())
        return str(jax.make_jaxpr(gradient)(model, random_ids([5], 5))).count(" = ")

    assert program_lines(3) == program_lines(48)


def test_inference_memory_does_not_grow_with_the_number_of_steps():
    def scratch_bytes(steps):
        model = abstract_model(small_config(layout="classifier", steps=steps), VOCAB)
        run = jax.jit(lambda model, ids: model(ids).logits)
        return (
            run.lower(model, random_ids([64] * 8, 64))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert scratch_bytes(48) < 1.01 * scratch_bytes(3)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "tiled"])
def test_bfloat16_keeps_weights_routing_and_halting_in_float32(kernels):
    def gradients(dtype):
        def loss(model):
            output = model(random_ids([7, 3, 0], 7))
            return jnp.sin(output.logits).sum(), output.stacks["encoder"]

        model = small_model(layout="classifier", threshold=1, steps=2, dtype=dtype, kernels=kernels)
        found, stack = jax.jit(jax.grad(loss, has_aux=True))(model)
        kept = (
            found,
            stack.states,
            stack.remaining,
            stack.usage,
            stack.routing["feed_forward"].gates,
        )
        assert {x.dtype for x in jax.tree.leaves(kept)} == {np.dtype("float32")}
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(found)])

    exact, rounded = gradients("float32"), gradients("bfloat16")
    least = 1e-4 if kernels == "tiled" else 0  # A CPU without bfloat16 stays in float32.
    assert least <= np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.1


def test_a_new_threshold_compiles_nothing():
    model, traces = small_model(layout="classifier"), []

    @jax.jit
    def mean_depth(threshold):
        traces.append(threshold)
        return model(random_ids([9, 9], 9), threshold=threshold).stacks["encoder"].depth.mean()

    depths = [float(mean_depth(threshold)) for threshold in (0.1, 0.7, 1.0)]
    assert depths[0] < depths[1] < depths[2] == model.config.steps
    assert len(traces) == 1


def routed(config, x, key):
    router = randomised(nnx.eval_shape(lambda: Router(8, config, rngs=nnx.Rngs(0))))
    routing = jax.jit(lambda x: router(x, Reference(jnp.ones(x.shape[:2], bool)), key))(x)
    return routing, np.asarray(routing.usage.probability / routing.usage.tokens)


def test_the_gates_are_the_largest_probabilities_rescaled():
    routing, p = routed(ExpertsConfig(experts=5, top_k=2), np.ones((1, 1, 8), np.float32), None)
    best = np.argsort(-p)[:2]
    assert routing.chosen[0, 0].tolist() == best.tolist()
    assert_close(routing.gates[0, 0], p[best] / p[best].sum())


def test_a_sampled_last_expert_is_drawn_from_the_others_in_proportion():
    config = ExpertsConfig(experts=5, top_k=2, sample_last=True)
    routing, p = routed(config, np.ones((1, 20_000, 8), np.float32), jax.random.key(0))
    assert (routing.chosen[..., 0] == p.argmax()).all()
    others = np.where(p == p.max(), 0, p) / (1 - p.max())
    shares = np.bincount(routing.chosen[0, :, 1], minlength=5) / 20_000
    np.testing.assert_allclose(shares, others, atol=0.015)


@pytest.mark.slow
def test_the_examples_in_the_docs_run():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    modules = page.partition("## The modules in your own code")[2]
    exec("".join(re.findall(r"```python\n(.*?)```", modules, re.DOTALL)), names := {})
    assert weights_of(names["gradients"])["classifier.bias"][2] < 0
    assert names["looped"].output.shape == names["y"].shape == (2, 7, 32)
