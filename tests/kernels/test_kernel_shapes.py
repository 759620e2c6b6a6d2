"""Every back end takes zero tokens, and refuses an input of the wrong width."""

import jax
import numpy as np
import pytest

from sut.kernels import Experts, ExpertWeights, Pairs
from sut.model.weights import abstract_model
from tests.kernels.test_kernels import BACK_ENDS
from tests.support import VOCAB, small_config


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_model_takes_an_empty_batch(name):
    ids, model = (
        np.zeros((0, 3), np.int32),
        abstract_model(small_config(layout="classifier"), VOCAB),
    )
    output = jax.eval_shape(lambda model: model(ids, ids[:, :1], kernels=BACK_ENDS[name]), model)
    assert len(output.logits) == 0


@pytest.mark.parametrize("name", BACK_ENDS)
def test_experts_refuse_an_input_of_another_width(name):
    def run(kernel, x):
        live, chosen = BACK_ENDS[name](np.ones((2, 3), bool)), np.zeros((2, 3, 2), np.int32)
        return live.map_experts(Experts([ExpertWeights(kernel)]), chosen, Pairs(x))

    with pytest.raises((TypeError, ValueError), match="16"):
        jax.eval_shape(run, np.ones((2, 32, 5), np.float32), np.ones((2, 3, 1, 16), np.float32))
