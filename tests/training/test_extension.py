"""The `wsd` schedule, and raising `train.updates` once a rate has decayed."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sut
from sut.config import OptimizerConfig
from sut.config.files import load_config
from sut.storage.run_folder import RunFolder
from sut.training.assembly import claimed_trainer
from sut.training.extension import warmup_delay
from sut.training.optimizer import decay_start, share_of_peak
from tests.support import TIMED, TINY, read_metrics


def shares(config, updates, delay=0):
    return np.asarray(share_of_peak(config, updates, np.arange(100), delay))[:updates]


@given(st.integers(1, 50), st.integers(0, 50), st.integers(0, 20), st.floats(0.01, 0.99))
def test_up_to_its_decay_a_run_is_the_start_of_any_longer_one(updates, more, warmup, share):
    config = OptimizerConfig(schedule="wsd", warmup=warmup, decay_share=share)
    start, short = decay_start(config, updates), shares(config, updates)
    np.testing.assert_array_equal(short[:start], shares(config, updates + more)[:start])
    assert 0 < short[-1] <= 1 / (updates - start + 1) + 1e-6


def test_wsd_warms_up_stays_and_decays():
    found = shares(OptimizerConfig(schedule="wsd", warmup=2, decay_share=0.3), 10)
    np.testing.assert_allclose(found, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


@pytest.mark.parametrize("schedule", ["linear", "cosine", "wsd"])
def test_a_decayed_rate_climbs_back_no_faster_than_it_warmed_up(tmp_path, schedule):
    run, config = RunFolder(tmp_path), load_config(TINY, [f"optimizer.schedule={schedule}"])
    run.write_config(config)
    assert [warmup_delay(run, config, done) for done in (2, 20, 40)] == [(0, [])] * 3
    longer = load_config(config, ["train.updates=100"])
    delay, notes = warmup_delay(run, longer, 40)
    assert "warms up again" in notes[0]
    rates = [*shares(config.optimizer, 40), *shares(longer.optimizer, 100, delay)[40:]]
    assert np.diff(rates).max() == pytest.approx(1 / config.optimizer.warmup, abs=1e-5)
    np.testing.assert_array_equal(rates[45:], shares(longer.optimizer, 100)[45:])
    run.write_config(longer, warmup_delay=delay)  # So any later resume has the same schedule.
    assert [warmup_delay(run, longer, done) for done in (40, 42, 70)] == [(delay, [])] * 3


@pytest.mark.slow
def test_an_extended_run_is_one_that_was_that_long_and_loses_nothing(
    tmp_path, finished_run, capsys
):
    def train(folder, updates):
        settings = ["optimizer.schedule=wsd", "optimizer.decay_share=0.5", "train.validate_every=2"]
        config = load_config(TINY, [*settings, "train.trackers=none", f"train.updates={updates}"])
        with claimed_trainer(config, RunFolder(folder)) as trainer:
            trainer.train()

    def outcome(folder):
        log = [{k: x for k, x in y.items() if k not in TIMED} for y in read_metrics(folder)]
        model = sut.load(folder, ["eval.checkpoint=latest"])
        return log, model.weights, RunFolder(folder).checkpoints.latest().best

    extended, whole = f"file://{tmp_path}/extended", tmp_path / "whole"
    train(extended, 4)
    short = outcome(tmp_path / "extended")
    train(extended, 5)
    assert "going back to update 2, from before" in capsys.readouterr().err
    train(whole, 5)
    jax.tree.map(np.testing.assert_array_equal, outcome(tmp_path / "extended"), outcome(whole))
    jax.tree.map(np.testing.assert_array_equal, outcome(tmp_path / "extended/at-4"), short)
    assert RunFolder(extended).checkpoints.updates() == RunFolder(whole).checkpoints.updates()
