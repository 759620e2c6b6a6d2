import numpy as np
import pytest

from sut.config import ModelConfig
from sut.inference.cost import count_macs, without_halting
from sut.model import Symbols
from tests.support import SYMBOLS, small_config


def test_wmt_base_costs_what_the_paper_says():
    config = ModelConfig(
        width=512,
        attention={"experts": 24, "top_k": 4, "heads": 4, "head_dim": 64, "window": 63},
        feed_forward={"experts": 24, "top_k": 4, "hidden": 512},
    )
    depths = {"encoder": np.full((1, 10), 6), "decoder": np.full((1, 10), 6)}
    assert count_macs(config, Symbols(37_000), depths) == pytest.approx(787e6, rel=0.02)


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
