import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sut
from sut.inference import sweep as sweeping
from sut.inference.sweep import choose_threshold, sweep
from sut.tasks import Task


@pytest.fixture(scope="module")
def model(finished_run):
    return sut.load(finished_run)


@pytest.fixture(autouse=True)
def one_pass(monkeypatch):
    monkeypatch.setattr(sweeping, "MAX_PASSES", 1)


def test_each_point_is_what_eval_gives_at_that_threshold(finished_run, command):
    options = ("--split", "valid", "--limit", 20, "--json")
    found = json.loads(command("sweep", finished_run, *options).out)
    points = {point["threshold"]: point for point in found["splits"]["valid"]}
    assert list(points) == [*(n / 10 for n in range(1, 10)), 0.99, 0.999, 1]
    result = command("eval", finished_run, "model.threshold=0.3", *options)
    scores, point = json.loads(result.out)["splits"]["valid"], points[0.3]
    assert scores.pop("seconds") > 0
    assert scores == {key: point[key] for key in scores}
    assert scores["examples"] == 20 < found["sizes"]["valid"]

    assert point["steps_skipped"] == 1 - scores["mean_depth"] / 3 > 0
    assert point["macs_saved"] == 1 - scores["macs"] / scores["macs_without_halting"] > 0
    assert point["time_saved"] == 1 - point["seconds"] / points[1]["seconds"]
    computed = scores["macs"] / scores["macs_without_sparsity"]
    assert computed + point["saved_by_sparsity"] + point["saved_by_halting"] == pytest.approx(1)
    assert points[1]["saved_by_halting"] == 0 < points[1]["saved_by_sparsity"]


def test_new_thresholds_compile_nothing_and_encode_nothing_again(model, monkeypatch):
    model.evaluate(["valid"], limit=8)
    events, encoded, encode = [], [], model.task.encode
    monkeypatch.setattr(model.task, "encode", lambda line: encoded.append(line) or encode(line))

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        found = sweep(model, [0.15, 0.55, 0.95], limit=8)
        during_sweep = list(events)
        jax.jit(lambda x: x + 1).lower(0)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert during_sweep == [] != events
    assert len(encoded) == found.splits["valid"][0]["examples"] < found.sizes["valid"]


def test_timing_is_interleaved_and_takes_the_median_of_short_passes(model, monkeypatch):
    order, answer = [], model.answer
    batches = len(list(answer(model.read_splits(["valid"], 20)["valid"].ids)))

    def clocked(ids, threshold, **options):
        for batch in answer(ids, threshold, **options):
            order.append(threshold)
            yield batch._replace(seconds=0.6 / batches * threshold + 9 * (len(order) == 5))

    monkeypatch.setattr(model, "answer", clocked)
    monkeypatch.setattr(sweeping, "MAX_PASSES", 9)
    half, full = sweep(model, [0.5], limit=20).splits["valid"]
    assert order == [0.5, 1] * batches * 5
    assert (half["seconds"], full["seconds"], half["time_saved"]) == pytest.approx((0.3, 0.6, 0.5))


def test_the_choice_is_made_on_valid_and_then_tested(model, finished_run, command):
    found = sweep(model, [0.1, 0.9], ["test2"], limit=16, max_loss=100)
    assert found.chosen == 0.1
    tried = {name: [p["threshold"] for p in points] for name, points in found.splits.items()}
    assert tried == {"valid": [0.1, 0.9, 1], "test2": [0.1, 1]}
    result = command("sweep", finished_run, "--thresholds=0.1", "--max-loss=100", "--limit=16")
    assert result.out.startswith(f"valid, 16 of {found.sizes['valid']} examples")
    assert f"{found.splits['valid'][0]['macs_saved']:.0%}" in result.out.partition("0.1 <")[2]
    assert result.out.endswith("model.threshold=0.1\n")


@given(
    st.lists(st.tuples(st.integers(0, 100), st.integers(1, 100)), min_size=1, max_size=8),
    st.integers(0, 20),
    st.floats(0.01, 1),
)
def test_no_allowed_threshold_beats_the_chosen_one(rows, loss, budget):
    points = [{"threshold": n, "accuracy": a / 100, "macs": m} for n, (a, m) in enumerate(rows)]
    right, macs = np.array(rows).T
    good, cheap = right >= right[-1] - loss, macs / macs[-1] <= budget
    chosen = choose_threshold(points, Task(), loss, None)
    assert good[chosen]
    assert macs[chosen] == macs[good].min()
    chosen = choose_threshold(points, Task(), None, budget)
    assert (chosen is None) == (not cheap.any())
    assert chosen is None or (cheap[chosen] and right[chosen] == right[cheap].max())


def test_a_budget_out_of_reach_still_shows_the_sweep(finished_run, command):
    result = command("sweep", finished_run, "--budget=0.01", "--limit=4", "--json")
    assert result.status == 2
    assert "no threshold is within a budget of 0.01" in result.err
    assert json.loads(result.out)["chosen"] is None


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--thresholds=0.5,50", "50.0 is no threshold"),
        ("--thresholds=nan", "nan is no threshold"),
        ("--thresholds=half", "'half' is not numbers"),
        ("--budget=60", "such as 0.6"),
        ("--max-loss=-1", "0 or more points"),
        ("--split=dev", "no split 'dev'"),
    ],
)
def test_mistakes_are_refused(finished_run, refused, option, message):
    assert message in refused("sweep", finished_run, option)
