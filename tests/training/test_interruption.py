"""Real training processes, stopped by real signals."""

import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from sut.config.files import load_config
from sut.storage.checkpoints import Checkpoints
from sut.storage.run_folder import RunFolder
from sut.training.assembly import claimed_trainer
from tests.support import TIMED, TINY, read_metrics

pytestmark = pytest.mark.skipif(
    os.environ["JAX_PLATFORMS"] != "cpu", reason="only a CPU adds in a fixed order"
)


def signal_when(ready, number, run, *settings):
    """Train in another process, send it a signal as soon as `ready()`, and wait for its end."""
    arguments = [sys.executable, "-m", "sut", "train", TINY, *settings, "--out", str(run)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 300
        while not ready() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)
        process.send_signal(number)
        return process.communicate(timeout=120)[1], process.returncode


def has_logged(run, update):
    metrics = run / "metrics.jsonl"
    return lambda: metrics.exists() and f'"update": {update},' in metrics.read_text()


def assert_resumes_to_the_same_ending(run, unbroken):
    with claimed_trainer(load_config(TINY), RunFolder(run)) as trainer:
        trainer.train()
    shapes = trainer.step.state_shapes().stored()

    def ending(folder):
        checkpoints = Checkpoints(folder / "checkpoints")
        records = [record | dict.fromkeys(TIMED) for record in read_metrics(folder)]
        kept = sorted(path.name for path in checkpoints.folder.iterdir())
        return checkpoints.load(40, **shapes), (records, checkpoints.latest(), kept)

    (arrays, history), (expected_arrays, expected_history) = ending(run), ending(unbroken)
    jax.tree.map(np.testing.assert_array_equal, arrays, expected_arrays)
    assert history == expected_history


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(tmp_path, finished_run):
    def is_saving(update):
        return lambda: any((tmp_path / "checkpoints").glob(f"{update}.*"))

    # During the first save, then between saves, then during a later save.
    for ready in (is_saving(10), has_logged(tmp_path, 16), is_saving(30)):
        errors, status = signal_when(ready, signal.SIGKILL, tmp_path)
        assert status == -signal.SIGKILL, errors
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"update": 32, "lo')
    assert_resumes_to_the_same_ending(tmp_path, finished_run)


@pytest.mark.slow
def test_ctrl_c_and_sigterm_save_first(tmp_path, finished_run):
    saved = 0
    for number in (signal.SIGINT, signal.SIGTERM):
        logged = saved // 4 * 4 + 4
        ready = has_logged(tmp_path, logged)
        errors, status = signal_when(ready, number, tmp_path, "train.checkpoint_every=1000")
        saved = Checkpoints(tmp_path / "checkpoints").latest().update
        assert status == 128 + number, errors
        assert logged <= saved
        assert f"saved at update {saved}" in errors
        assert "Traceback" not in errors
    assert_resumes_to_the_same_ending(tmp_path, finished_run)
