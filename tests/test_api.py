"""`sut.train`, its callbacks, and what `sut.load` adds to the commands."""

import asyncio
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import sut
from tests.support import TINY, read_metrics

LINES = ["( a ( and b ) )\ta"]
pytestmark = pytest.mark.slow


def test_a_callback_logs_and_stops_and_the_run_then_resumes_exactly(tmp_path, finished_run):
    seen = []

    def watch(event):
        seen.append(event.model())
        event.log(twice=2 * event.record["loss"])
        if event.update == 12:
            event.stop()

    async def notebook_cell():  # A notebook's cells run within an event loop.
        return sut.train(TINY, out=tmp_path, callbacks=[watch])

    model = asyncio.run(notebook_cell())
    records = read_metrics(tmp_path)
    assert [record["update"] for record in records] == [4, 8, 12]
    assert all(record["twice"] == 2 * record["loss"] for record in records)
    assert "valid" in records[-1]
    assert model.updates == [12]
    jax.tree.map(np.testing.assert_array_equal, seen[-1].weights, model.weights)
    name = "embedding.embedding"  # An earlier event's weights are still there, and its own.
    assert (seen[0].weights[name] != model.weights[name]).any()

    sut.train(TINY, out=tmp_path)
    resumed, whole = (
        sut.load(run, {"eval.checkpoint": "latest"}) for run in (tmp_path, finished_run)
    )
    jax.tree.map(np.testing.assert_array_equal, resumed.weights, whole.weights)


def test_a_failed_callback_or_ctrl_c_loses_no_update(tmp_path):
    with pytest.raises(sut.UserError, match="already has a field called loss"):
        sut.train(TINY, out=tmp_path, callbacks=[lambda event: event.log(loss=0)])
    assert sut.load(tmp_path).updates == [4]
    with pytest.raises(KeyboardInterrupt, match="saved at update 8"):
        sut.train(TINY, out=tmp_path, callbacks=[lambda _: signal.raise_signal(signal.SIGINT)])


def test_hidden_states_are_each_steps_own(finished_run):
    model = sut.load(finished_run, {"model": {"threshold": 0.7}})
    stack = model.trace(LINES, hidden_states=True)[0].first_stack
    assert stack.hidden_states.shape == (3, len(stack.tokens), 16)
    moved = (np.diff(stack.hidden_states, axis=0) != 0).any(-1)
    np.testing.assert_array_equal(moved, np.arange(1, 3)[:, None] < stack.depths)
    assert 0 < moved.sum() < moved.size


def test_convergence_can_be_switched_on_in_a_trained_model(finished_run):
    model = sut.load(finished_run, {"model.halting_rule": "convergence"})
    assert not any(".head." in name for name in model.weights)
    ids = model.encode(LINES)
    loose, strict = (
        next(model.answer(ids, x)).depths["encoder"][0, : len(ids[0])] for x in (0.01, 1)
    )
    assert loose.mean() < 3 == strict.min()
    with pytest.raises(sut.UserError, match="halting_rule was stick-breaking"):
        sut.load(finished_run, {"model.halting_rule": "act"})


def test_python_gets_the_compile_cache_of_the_commands(tmp_path):
    script = (
        "import jax, sys, sut; jax.jit(abs)(1); sut.load(sys.argv[1]); jax.jit(lambda x: -x)(1)"
    )
    own = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    own |= {
        "CXX": "false",
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", script, "logic-pretrained"], env=own, check=True)
    assert list((tmp_path / "sut/compiled").glob("jit__lambda*"))
