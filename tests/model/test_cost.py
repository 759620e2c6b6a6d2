import jax
import jax.extend
import numpy as np
import pytest

from sut.config.files import load_config
from sut.model.cost import count_macs, macs_by_component, without_halting, without_sparsity
from sut.model.weights import abstract_model, weights_of
from sut.tasks import make_task
from tests.support import VOCAB, random_ids, small_config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "parameters", "macs", "tolerance"),
    [
        ("wmt14-base", 66e6, 787e6, 0.02),
        ("wmt14-big", 110e6, 787e6, 0.02),
        ("wmt14-ut-base", 64e6, 1998e6, 0.06),
        ("wmt14-ut-big", 105e6, 3707e6, 0.06),
        ("wmt14-transformer-base", 65e6, 604e6, 0.06),
        ("wmt14-transformer-big", 210e6, 2090e6, 0.06),
    ],
)
def test_the_wmt_presets_have_the_sizes_in_the_paper(preset, parameters, macs, tolerance):
    config = load_config(preset)
    symbols = make_task(config).symbols
    weights = weights_of(abstract_model(config.model, symbols))
    assert sum(x.size for x in weights.values()) == pytest.approx(parameters, rel=tolerance)
    depths = {"encoder": np.full((1, 10), 6), "decoder": np.full((1, 10), 6)}
    assert count_macs(config.model, symbols, depths) == pytest.approx(macs, rel=tolerance)


def test_a_count_by_hand_with_halting_and_padding():
    config = small_config(layout="classifier")
    depths = {"encoder": np.array([[1, 3, 3, 0], [0, 0, 0, 0]])}
    routers = 16 * (16 + 3) + 16 * (16 + 4)
    attention = 2 * 8 * (16 + 3 + 5 + 3 + 16)  # Query, scores, offsets, values and output.
    step = routers + attention + 2 * 2 * 16 * 12 + 16 * (16 + 2)
    key_and_value, classifier = 2 * 16 * 8, 16 * 5
    # The token that halts first has its key and value made once more.
    assert count_macs(config, VOCAB, depths) == 7 * step + 8 * key_and_value + classifier
    every_step = count_macs(config, VOCAB, without_halting(config, depths))
    assert every_step == 12 * (step + key_and_value) + classifier
    assert macs_by_component(config, VOCAB, depths) == {
        "attention_experts": 7 * 2 * 8 * 2 * 16,
        "feed_forward_experts": 7 * 2 * 2 * 16 * 12,
        "keys_and_values": 8 * key_and_value,
        "attention_scores": 7 * 2 * 8 * (3 + 5 + 3),
        "routers": 7 * routers,
        "halting_head": 7 * 16 * (16 + 2),
        "output_layer": classifier,
    }


def xla_macs(function, *arguments):
    """XLA's count for each of the function's matrix products, added up."""
    jaxpr, macs = jax.make_jaxpr(function)(*arguments).jaxpr, 0
    for equation in equations(jaxpr):
        if equation.primitive.name == "dot_general":
            product = jax.jit(lambda *x, e=equation: e.primitive.bind(*x, **e.params))
            shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
            macs += product.lower(*shapes).cost_analysis()["flops"] / 2
    return macs


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"tied": False, "halting": False, "steps": 3},
        {"steps": 1},  # XLA counts a loop's body once.
        {
            "steps": 1,
            "adapter_rank": 8,
            "attention": {"heads": 4, "kv_heads": 2, "head_dim": 64},
            "feed_forward": {"hidden": 512, "shared_experts": 1},
        },
    ],
)
def test_the_count_is_xlas_own_for_an_unrolled_dense_model(changes):
    layers = {"attention": {"heads": 4, "head_dim": 64}, "feed_forward": {"hidden": 1024}}
    config = small_config(width=512, kernels="reference", **layers | changes)
    model, source, target = (
        abstract_model(config, VOCAB),
        random_ids([12] * 2, 12),
        random_ids([7] * 2, 7),
    )
    depths = {"encoder": np.full((2, 12), config.steps), "decoder": np.full((2, 7), config.steps)}
    ours = count_macs(config, VOCAB, depths)

    def forward(model):
        return model(source, target)

    assert ours == xla_macs(forward, model)
    # The whole program also has norms, softmaxes and activations.
    whole = jax.jit(forward).lower(model).cost_analysis()["flops"] / 2
    assert ours < whole < 1.03 * ours


def test_without_sparsity_every_token_takes_every_expert():
    depths = {"encoder": np.array([[4, 4]])}
    config = small_config(layout="classifier")
    sparse, dense = (
        macs_by_component(c, VOCAB, depths) for c in (config, without_sparsity(config))
    )
    assert dense["feed_forward_experts"] == sparse["feed_forward_experts"] * 4 / 2
    assert dense["attention_experts"] == sparse["attention_experts"] * 3 / 2
    assert dense["routers"] == sparse["routers"]


def test_a_beam_pays_for_each_hypothesis_but_for_its_source_once():
    config, source, answer = small_config(), np.array([[2, 4, 0]]), np.array([[4, 1, 3, 0]])

    def macs(decoder):
        return count_macs(config, VOCAB, {"encoder": source, "decoder": decoder})

    unanswered = macs(0 * answer)
    assert macs(np.stack([answer, 0 * answer], axis=1)) == macs(answer)
    assert macs(np.stack([answer] * 3, axis=1)) == unanswered + 3 * (macs(answer) - unanswered)
