"""The benchmarks time like for like. How fast anything is, is not tested here."""

import json

import jax
import numpy as np
import pytest

from benchmarks import decode, experts, generate, training
from benchmarks.__main__ import main
from benchmarks.timing import Case, Timer
from benchmarks.workloads import Options, Workload
from tests.data.tokenizer_files import like_gpt, save

TINY_WMT = [
    "model.width=16",
    "model.attention.experts=1",
    "model.attention.top_k=1",
    "model.attention.head_dim=4",
    "model.feed_forward.hidden=8",
    "data.vocabulary_size=300",
]


@pytest.mark.slow
def test_the_sparse_layer_and_its_baseline_compute_the_same():
    cases = experts.cases(tokens=8, dtype="float32")
    ours, baseline = (Timer(1).call(cases[name]) for name in ("sparse", "ragged_dot"))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(baseline), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3)


def test_each_case_gets_ordered_quartiles_and_its_memory():
    timer = Timer(repeats=5)
    timer.compare({"sine": Case(jax.numpy.sin, (np.ones(1000, np.float32),))}, seconds=0)
    times = timer.times["sine"]
    assert 0 < times["q1_ms"] <= times["median_ms"] <= times["q3_ms"]
    assert (times["rounds"], times["peak_memory_mb"]) == (3, 0.008)


@pytest.mark.slow
def test_the_biased_head_halts_half_the_steps_unevenly_within_a_sentence():
    timer, full = Timer(1), Workload.of("wmt14-base", (16, 32), Options(overrides=TINY_WMT))
    half = full.half_halted(Workload.encode, timer)
    assert timer.compiled(half.encode()) is timer.compiled(full.encode())
    assert (timer.call(full.encode())[-1]["encoder"] == 6).all()
    depths = np.asarray(timer.call(half.encode())[-1]["encoder"])
    assert depths.mean() == pytest.approx(3, abs=0.06)
    assert (np.ptp(depths, axis=1) > 0).all()


@pytest.mark.slow
def test_a_benchmark_gives_json_and_a_plot(capsys, tmp_path):
    plot = tmp_path / "decode.svg"
    main(["decode", *TINY_WMT, "--tokens", "64", "--repeats", "1", "--json", "--plot", str(plot)])
    result = json.loads(capsys.readouterr().out)
    none, half = (result["times"][name]["median_ms"] for name in ("none_halted", "half_halted"))
    assert result["ratios"] == {"speedup_from_halting": pytest.approx(none / half)}
    assert result["shapes"]["output_tokens"] == decode.SEARCH.length_extra
    assert "half_halted" in plot.read_text()


@pytest.mark.slow
def test_generation_is_timed_against_the_macs_that_halting_saved(capsys, monkeypatch):
    monkeypatch.setattr(generate, "BATCHES", (16,))
    small = [*TINY_WMT, "model.attention.heads=2", "model.steps=4"]
    main(["generate", *small, "--tokens", "24", "--repeats", "1", "--json"])
    result = json.loads(capsys.readouterr().out)
    saved, depths = result["saved"]["batch_16"], result["tokens_by_depth"]["batch_16"]
    assert saved["steps"] == pytest.approx(0.5, abs=0.02)
    assert sum(depths) == 16 * (generate.PROMPT_TOKENS - 1 + 24)
    assert result["ratios"] == {"realised_batch_16": pytest.approx(saved["time"] / saved["macs"])}


@pytest.mark.slow
def test_the_training_benchmark_counts_tokens_and_arithmetic(monkeypatch):
    monkeypatch.setattr(training, "JOBS", {"tiny": training.Job("wmt14-base", (2, 8), True)})
    monkeypatch.setattr(training, "PEAK_SIDE", 64)
    timer, options = Timer(1), Options(overrides=[*TINY_WMT, "model.steps=1"])
    result = training.run(options, timer)
    speed, seconds = result["speeds"]["tiny"], timer.times["tiny"]["median_ms"] / 1e3
    macs = Workload.of("wmt14-base", (2, 8), options).macs({"encoder": np.ones((2, 8), int)})
    assert speed["tokens_per_second"] * seconds == pytest.approx(16)
    assert speed["gflops"] * seconds == pytest.approx(6 * macs / 1e9)
    assert ("tiny_gain_from_cores" in result["ratios"]) == ("tiny_on_one_core" in timer.times)


def test_tokenising_is_timed_on_the_same_text_as_the_library(capsys, tmp_path):
    (text := tmp_path / "a.txt").write_text("one two\n" * 100)
    data = [f"data.train={text}", f"data.vocabulary={save(tmp_path / 'hub', like_gpt())}"]
    main(["tokenising", *data, "--repeats", "1", "--json"])
    result = json.loads(capsys.readouterr().out)
    theirs, ours = (result["times"][name]["median_ms"] for name in ("tokenizers", "sut"))
    assert result["ratios"]["speed"] == pytest.approx(theirs / ours)
    assert result["shapes"] == {"bytes": 800}
