"""Patience, epochs, saving in the background, object storage and Weights & Biases."""

import importlib.machinery
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from unittest import mock

import jax
import numpy as np
import pytest

import sut
from sut.config.files import load_config
from sut.data.corpus import plain_or_gzipped
from sut.errors import StoppedError
from sut.storage import checkpoints
from sut.training.logs import MetricsLog
from sut.training.validation import Validated, Validator
from sut.training.weights_and_biases import WeightsAndBiases
from tests.support import TINY, read_metrics


@pytest.mark.parametrize(
    ("settings", "epochs"),
    [
        ("train.epochs=2", 2),
        ("train.updates=5 train.epochs=2", 2),
        ("train.epochs=2 train.updates=5", None),
        ("train.epochs=2 train.updates=5 train.epochs=3", 3),
    ],
)
def test_of_epochs_and_updates_the_later_wins(settings, epochs):
    config = load_config(TINY, settings.split())
    assert config.train.epochs == load_config(config).train.epochs == epochs
    assert load_config(config, ["train.updates=9"]).train.epochs is None


@pytest.mark.slow
def test_patience_survives_a_resume_and_training_goes_on_while_it_saves(tmp_path, monkeypatch):
    scores = iter([1, 2, 2, 1, 0, 9])
    validate = lambda *_: Validated({"loss": 1.0}, [next(scores)])  # noqa: E731
    monkeypatch.setattr(Validator, "__call__", validate)
    went_on, read_back = threading.Event(), checkpoints._read_back

    def slow_disk(path, arrays):
        assert path.name != "8" or went_on.wait(30)
        read_back(path, arrays)

    def watch(event):
        if event.update == 12:
            went_on.set()
            event.stop()

    monkeypatch.setattr(checkpoints, "_read_back", slow_disk)
    settings = {"train": {"validate_every": 4, "patience": 3, "checkpoint_every": 100}}
    sut.train(TINY, settings, out=tmp_path, callbacks=[watch])
    for _ in range(2):
        assert sut.train(TINY, settings, out=tmp_path).updates == [8]
        assert read_metrics(tmp_path)[-1]["update"] == 20


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_and_exports(tmp_path, finished_run, command, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError))  # As in a container.
    bucket = tmp_path / "bucket"
    url = f"file://{bucket}"
    sut.train(TINY, out=f"{url}/run", callbacks=[lambda event: event.update == 20 and event.stop()])
    shutil.copytree(bucket / "run/checkpoints/20", torn := bucket / "run/checkpoints/30")
    (torn / "commit_success.txt").unlink()
    model = sut.train(f"{url}/run/config.yaml", out=f"{url}/run")
    jax.tree.map(np.testing.assert_array_equal, model.weights, sut.load(finished_run).weights)
    assert [x["loss"] for x in read_metrics(bucket / "run")] == [
        x["loss"] for x in read_metrics(finished_run)
    ]
    assert not torn.exists()
    assert len(list(bucket.glob("run/tensorboard/*"))) == 2

    assert command("export", f"{url}/run", "--out", f"{url}/export").status == 0
    jax.tree.map(np.testing.assert_array_equal, sut.load(f"{url}/export").weights, model.weights)
    assert command("export", f"{url}/run", "--out", f"{url}/export").status == 2


def test_remote_data_is_copied_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for content in (b"one", b"other"):
        (tmp_path / "train.en.gz").write_bytes(content)
        copy = plain_or_gzipped(f"file://{tmp_path}/train.en")
        assert copy.is_relative_to(tmp_path / "cache")
        assert copy.read_bytes() == content
    with pytest.raises(sut.UserError, match="cannot find"):
        plain_or_gzipped(f"file://{tmp_path}/valid.en")


@pytest.fixture
def wandb(monkeypatch):
    module = mock.Mock(__spec__=importlib.machinery.ModuleSpec("wandb", None), run=None)
    monkeypatch.setitem(sys.modules, "wandb", module)
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    return module


def test_weights_and_biases_gets_every_number_under_one_id(tmp_path, wandb):
    config = load_config(TINY, ["train.trackers=wandb", "train.wandb.project=loops"])
    for resumed_at in (0, 4):
        (tracker := WeightsAndBiases(config, tmp_path, resumed_at)).open()
        tracker.write({"update": 8, "valid": {"loss": 1.5}})
        tracker.close()
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first == second
    assert (first["project"], first["config"]["model"]["width"]) == ("loops", 16)
    wandb.init().log.assert_called_with({"update": 8, "valid/loss": 1.5})


@pytest.mark.parametrize("sweep", [None, "a-sweep"])
def test_weights_and_biases_leaves_the_users_run_open(tmp_path, wandb, sweep):
    wandb.run = mock.Mock(sweep_id=sweep)
    tracker = WeightsAndBiases(load_config(TINY, ["train.trackers=wandb"]), tmp_path, 0)
    tracker.open()
    tracker.write({"update": 1})
    tracker.close()
    assert [call[0] for call in wandb.run.method_calls] == ["log"] * bool(sweep)
    opened = [(call.kwargs["reinit"], call.kwargs["project"]) for call in wandb.init.call_args_list]
    assert opened == [("create_new", "theirs")] * (not sweep)


def test_weights_and_biases_learns_how_training_ended(tmp_path, wandb):
    def train(work):
        tracker = WeightsAndBiases(load_config(TINY, ["train.trackers=wandb"]), tmp_path, 0)
        with closing(MetricsLog(tmp_path / "metrics.jsonl", {"wandb": tracker}, 0, pytest.fail)):
            work()

    try:
        train(lambda: 1 / 0)
    except ZeroDivisionError:
        train(lambda: None)
    with pytest.raises(StoppedError):
        train(mock.Mock(side_effect=StoppedError("stopped", 15)))
    assert [x.kwargs["exit_code"] for x in wandb.init().finish.call_args_list] == [1, 0, 143]


def test_presets_and_config_need_no_jax():
    script = (
        "import sys; from sut.cli import main; main(['presets']); main(['config', 'lookup']); "
        "main(['config', 'text-small', 'model.prelude=2']); sys.exit('jax' in sys.modules)"
    )
    shown = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "A small language model of running text" in shown.stdout
    assert "  prelude: 2\n" in shown.stdout
