import numpy as np
import pytest

from sut.config_files import load_config
from sut.inference.cost import count_macs, without_halting
from sut.model.weights import blueprint, weights_of
from sut.tasks import make_task
from tests.support import SYMBOLS, small_config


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
    weights = weights_of(blueprint(config.model, symbols))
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
    assert count_macs(config, SYMBOLS, depths) == 7 * step + 8 * key_and_value + classifier
    every_step = count_macs(config, SYMBOLS, without_halting(config, depths))
    assert every_step == 12 * (step + key_and_value) + classifier
