"""A user's block and sublayers, with adapters: on each back end, in decoding, and in MACs."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from sut import parts
from sut.config import LossConfig
from sut.doctor.comparing import examine
from sut.kernels import select_kernels
from sut.model import PADDING, VocabSpec
from sut.model.cost import count_macs
from sut.model.weights import abstract_model, weights_of
from sut.training.losses import total_loss
from tests.inference.test_decoding import teacher_forced, token_by_token
from tests.model.test_cost import xla_macs
from tests.support import random_ids, randomised, small_config

EXAMPLE = Path(__file__).parents[2] / "examples/own_block.py"
SYMBOLS = VocabSpec(6, start=0, end=1)
SOURCE, TARGET = random_ids([5, 2], 5), random_ids([6, 4], 6, seed=1)


@pytest.fixture(autouse=True)
def example(own_registry):
    runpy.run_path(str(EXAMPLE))


def own_config(**changes):
    own = {
        "block": "parallel",
        "norm": "pre",
        "steps": 3,
        "adapter_rank": 2,
        "attention": {"sublayer": "qk-norm", "heads": 2, "kv_heads": 1, "head_dim": 4},
        "feed_forward": {"sublayer": "bilinear", "hidden": 8},
    }
    return small_config(**own | changes)


@pytest.mark.slow
def test_decoding_matches_teacher_forcing_while_tokens_halt():
    model, real = (
        randomised(abstract_model(own_config(halting_bias=-1), SYMBOLS)),
        TARGET != PADDING,
    )
    expected, depths = teacher_forced(model, SOURCE, TARGET, 0.9)
    found, cached_depths = token_by_token(model, SOURCE, TARGET, 0.9)
    assert len(np.unique(depths[real])) > 1
    np.testing.assert_array_equal(cached_depths, depths)
    np.testing.assert_allclose(found[real], expected[real], atol=1e-4)


@pytest.mark.slow
def test_the_cpus_back_end_gives_the_gradients_of_the_reference():
    model = randomised(abstract_model(own_config(layout="decoder", steps=2), SYMBOLS))

    def gradients(name):
        def loss(model):
            output = model(SOURCE, TARGET, kernels=select_kernels(name))
            return total_loss(output, TARGET, LossConfig(), 0)[0]

        return weights_of(jax.jit(jax.grad(loss))(model))

    found, expected = gradients("auto"), gradients("reference")
    for name, gradient in expected.items():
        assert np.any(gradient), name
        np.testing.assert_allclose(found[name], gradient, atol=1e-4, err_msg=name)


def test_the_doctor_takes_a_sublayer_with_no_router():
    (finding,) = examine(own_config(), select_kernels("reference"), ["feed_forward"], (2, 4))
    assert finding.problem is None


def test_their_macs_are_xlas_own():
    config = own_config(layout="tagger", steps=1, kernels="reference")
    source, depths = random_ids([5, 5], 5), {"encoder": np.ones((2, 5), int)}
    expected = xla_macs(lambda model: model(source), abstract_model(config, SYMBOLS))
    assert count_macs(config, SYMBOLS, depths) == expected


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda x: x, "must give a pair"), (lambda x: (x[..., :1], None), "Faulty.__call__ gives")],
)
def test_a_wrong_result_is_refused_by_the_parts_name(result, message):
    @parts.register("faulty")
    class Faulty(parts.FeedForwardSublayer):
        def __call__(self, x, live, key=None):
            return result(x)

    config = own_config(layout="tagger", feed_forward={"sublayer": "faulty"}, kernels="reference")
    with pytest.raises(parts.UserError, match=message):
        jax.eval_shape(lambda model: model(SOURCE), abstract_model(config, SYMBOLS))
