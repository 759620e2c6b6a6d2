"""The GPU back end under the model's own layers. A CPU interprets its kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sut.config import DecodeConfig
from sut.config.files import load_config
from sut.doctor.checks import CHECKS
from sut.doctor.comparing import examine
from sut.inference.search import search
from sut.kernels import Experts, Pairs, gpu, loops
from sut.kernels.attended import Attended
from sut.kernels.gpu import attention
from sut.kernels.gpu.sorting import sort_pairs, sort_tokens
from sut.kernels.gpu.tuning import Tuning
from sut.kernels.reference import Reference
from sut.model import HaltingLoop, VocabSpec
from sut.model.activations import gelu
from sut.model.weights import abstract_model
from tests.kernels.test_kernels import BACK_ENDS, SMALL_BLOCKS, assert_same, random_case
from tests.support import random_ids, randomised, small_config, small_model

GPU = BACK_ENDS["gpu"]
# No size is a power of two, and the keys take two blocks.
AWKWARD = small_config(
    width=20,
    dropout=0.2,
    attention={"experts": 5, "top_k": 3, "heads": 2, "head_dim": 6, "window": 3},
    feed_forward={"experts": 4, "top_k": 2, "hidden": 24, "sample_last": True},
)


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_the_triton_kernels_match_the_reference(check):
    (finding,) = examine(AWKWARD, GPU, [check], shape=(2, 19))
    assert finding.problem is None
    assert max(finding.output_error, finding.gradient_error or 0) < 1e-5


@pytest.mark.slow
@settings(max_examples=6)
@given(seed=st.integers(0, 10**6), live_share=st.sampled_from([0, 0.5, 1]))
def test_the_counting_sort_is_stable_and_puts_dead_pairs_last(seed, live_share):
    rng = np.random.default_rng(seed)
    live, chosen = rng.random(101) < live_share, rng.integers(5, size=(101, 3))
    order, sizes = sort_pairs(SMALL_BLOCKS, live, chosen, 6)
    group = np.where(live[:, None], chosen, 6).ravel()
    np.testing.assert_array_equal(order, np.argsort(group, kind="stable"))
    np.testing.assert_array_equal(sizes, np.bincount(group, minlength=7))
    np.testing.assert_array_equal(sort_tokens(SMALL_BLOCKS, live).before, [0, *np.cumsum(live)])


def test_a_function_that_no_kernel_can_run_is_left_to_xla():
    mask, x = np.array([[True, False, True]]), np.arange(12.0).reshape(1, 3, 4)
    found = GPU(mask).map(lambda x: jnp.cumsum(x[:, ::-1], 1), x)
    np.testing.assert_array_equal(found, [[[3, 5, 6, 6], [0, 0, 0, 0], [11, 21, 30, 38]]])


def test_top_k_in_a_kernel_never_repeats_a_place():
    x = np.array([[[-np.inf, 1, -np.inf, -np.inf, -np.inf]]], np.float32)
    found = GPU(np.ones((1, 1), bool)).map(lambda x: jax.lax.top_k(x, 3)[1], x)
    assert found.tolist() == [[[1, 0, 2]]]


def test_a_choice_past_the_cases_takes_the_nearest():
    def choose(x):
        return jax.lax.select_n(x.astype(int), x, 2 * x, 3 * x)

    x = np.array([[[-1, 0.5, 1, 2, 4]]], np.float32)
    in_kernel = partial(GPU(np.ones((1, 1), bool)).map, choose)
    assert "rows_choose" in str(jax.make_jaxpr(in_kernel)(x))
    assert in_kernel(x).tolist() == [[[-1, 0.5, 2, 6, 12]]]
    # Past the cases, the gradient is JAX's to define, and its releases differ.
    found, expected = (jax.grad(lambda x, f=f: f(x).sum())(x) for f in (in_kernel, choose))
    assert found.tolist() == expected.tolist()
    assert found[0, 0, 1:4].tolist() == [1, 2, 3]


@pytest.mark.slow
def test_an_activation_that_mixes_columns_gets_a_row_for_each_pair():
    floats, mask, chosen, _ = random_case(0)
    experts = Experts([floats["up"], floats["down"]], lambda x, _: jax.nn.softmax(x, axis=1))
    pairs = Pairs(floats["x"][:, :, None], floats["gates"])
    found, expected = (
        jax.jit(lambda mask, kernels=kernels: kernels(mask).map_experts(experts, chosen, pairs))(
            mask
        )
        for kernels in (GPU, Reference)
    )
    assert_same(found, expected)


def test_per_example_gradients_go_through_the_kernels():
    rng = np.random.default_rng(0)
    masks, x, kernel = rng.random((2, 1, 5)) < 0.6, rng.random((2, 1, 5, 4)), rng.random((4, 3))

    def gradients(kernels):
        def loss(kernel, mask, x):
            return kernels(mask).map(jnp.tanh, kernels(mask).linear(x, kernel)).sum()

        return jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(kernel, masks, x)

    assert_same(gradients(GPU), gradients(Reference))


ELEMENTWISE = {
    "tanh": jnp.tanh,
    "gelu": gelu,
    "expm1": jnp.expm1,
    "log1p": lambda x: jnp.log1p(abs(x)),
    "silu": jax.nn.silu,
    "powers": lambda x: x**3 + (1 + x * x) ** -2,
    "clip": lambda x: jax.lax.clamp(-0.5, x, 2.0) + jnp.minimum(x, 0),
    "integers": lambda x: jax.lax.div((10 * x).astype(int), 3) * x,
    "finite": lambda x: jnp.where(jnp.isfinite(jnp.exp(30 * x)), x, 0),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_translated_function_keeps_its_precision_near_zero_and_far_from_it(name):
    sizes = np.array([1e-6, 1e-3, 0.049, 0.051, 0.099, 0.101, 0.7, 4, 20], np.float32)
    x, function = np.stack([sizes, -sizes])[None], ELEMENTWISE[name]
    in_kernel = partial(GPU(np.ones((1, 2), bool)).map, function)
    assert "rows_" in str(jax.make_jaxpr(in_kernel)(x))
    tolerance = {"rtol": 1e-5, "atol": 1e-6 * (name == "gelu")}
    np.testing.assert_allclose(in_kernel(x), function(jnp.asarray(x)), **tolerance)


@pytest.mark.parametrize(("capability", "is_fused"), [(90, True), (89, False)])
def test_what_shared_memory_cannot_hold_is_left_to_xla(capability, is_fused):
    tuning = Tuning(capability=capability, interpret=True)
    queries, keys = jnp.zeros((1, 64, 4, 1, 128)), jnp.zeros((1, 64, 1, 128))
    attended = Attended(keys, keys, jnp.ones((1, 64), bool), jnp.zeros((1, 128, 127)))
    assert attention.fits(tuning, queries, attended) == is_fused

    def project(x, kernel):
        return gpu.Fused(jnp.ones((1, 64), bool), tuning).map(lambda x: jnp.tanh(x @ kernel), x)

    traced = jax.make_jaxpr(project)(jnp.zeros((1, 64, 512)), jnp.zeros((512, 24)))
    assert ("rows_lambda" in str(traced)) == is_fused


@pytest.mark.slow
def test_no_layer_of_the_papers_model_is_left_to_xla(monkeypatch):
    monkeypatch.setattr(gpu, "Reference", None)
    config = load_config("wmt14-big", ["model.steps=1", "model.kernels=gpu"]).model
    model, ids = abstract_model(config, VocabSpec(100)), np.zeros((8, 32), np.int32)
    traced = jax.make_jaxpr(lambda model: model(ids, ids, key=jax.random.key(0)).logits)(model)
    assert traced.out_avals[0].shape == (8, 32, 100)


class OnDevice(Reference):
    """Takes the loops that a GPU takes, without the time that its kernels need to compile."""

    skips_on_device = True

    def repeat(self, loop, carry):
        return loops.run_every_step(loop, carry)


@pytest.mark.slow
def test_an_unrolled_loop_gives_what_the_loop_with_decisions_gives(monkeypatch):
    monkeypatch.setattr(loops, "MIN_UNROLLED_STATE", 0)
    model, ids = small_model(layout="classifier", threshold=0.5), random_ids([7, 3], 7)

    def run(kernels):
        stack = jax.jit(lambda model: model.encode(ids, key=jax.random.key(0), kernels=kernels))(
            model
        )
        return stack.states, stack.remaining, stack.usage, stack.routing

    found = run(OnDevice)
    assert not found[1][-1].any()  # The last step has nothing to do.
    assert_same(found, run(Reference))


def test_a_step_function_of_ones_own_never_runs_with_no_token_live():
    def mean_over_live(scale):
        def step(now, _):
            return now.h * scale / now.live.mask.sum(), None, None

        x, mask = jnp.ones((1, 2, 1)), jnp.ones((1, 2), bool)
        return HaltingLoop(None)(step, x, mask, steps=2, kernels=OnDevice, limits=1).output.sum()

    assert jax.jit(jax.grad(mean_over_live))(3.0) == 1


@pytest.mark.slow
def test_deciding_only_every_few_tokens_finds_the_same_answers():
    one = {"experts": 1, "top_k": 1}
    config = small_config(
        steps=6, halting_bias=0, attention=one | {"heads": 1, "head_dim": 4}, feed_forward=one
    )
    model, source = (
        randomised(abstract_model(config, VocabSpec(6, end=1))),
        random_ids([4, 1, 0], 4),
    )
    decode, allowed = DecodeConfig(beam=2, length_ratio=2, length_extra=3), np.arange(6) > 1

    def run(kernels):
        options = {"config": decode, "allowed": allowed, "threshold": 0.9, "kernels": kernels}
        return jax.jit(partial(search, **options, slots=1))(model, source)

    found = run(OnDevice)
    assert len(np.unique(found.best.depths)) > 2
    assert (found.best.tokens >= 0).sum(1).tolist() == [11, 5, 0]
    assert_same(found, run(Reference))
