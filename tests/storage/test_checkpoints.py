"""Checkpoints in awkward places, on failing disks, damaged, and read while they are replaced."""

import shutil
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import sut
from sut.config import EvalConfig
from sut.config.files import load_config
from sut.storage import checkpoints as storing
from sut.storage.checkpoints import Checkpoints, Progress
from sut.storage.export_folder import ExportFolder
from sut.storage.run_folder import RunFolder
from sut.training import resumption
from sut.training.assembly import claimed_trainer
from tests.support import TINY, contents, files_limited_to

LATEST = EvalConfig(checkpoint="latest")


def weights_at(update):
    numbers = np.random.default_rng(update).random((64, 64), np.float32)  # They do not compress.
    return {"w": jax.device_put(numbers)}


SHAPES = {"w": jax.ShapeDtypeStruct((64, 64), np.float32, sharding=weights_at(0)["w"].sharding)}


def save(checkpoints, update, best=()):
    """As the trainer does."""
    progress = Progress("", update, {str(n): [0.0] for n in best})
    checkpoints.start_saving(progress, weights=weights_at(update))()
    checkpoints.tidy(progress)


def assert_holds(run, update):
    weights, updates = run.read_weights(SHAPES, LATEST)
    assert updates == [update]
    np.testing.assert_array_equal(weights["w"], weights_at(update)["w"])


def damage(checkpoint):
    for path in checkpoint.glob("weights/**/manifest.ocdbt"):
        path.write_bytes(b"")


@pytest.mark.parametrize(
    "name", ["[2026] thesis", "a*b?/**", "lr=1e-3, 100% #1: {é} '七' |", "logs:", "back\\slash"]
)
def test_any_ordinary_path_works(tmp_path, name):
    run = RunFolder(tmp_path / name / "run")
    for update in (1, 2):
        save(run.checkpoints, update)
    assert run.checkpoints.updates() == [2]
    assert_holds(run, 2)


def test_a_path_may_climb_out_of_a_link(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a/b")
    save(RunFolder(tmp_path / "link/../run").checkpoints, 1)
    assert_holds(RunFolder(tmp_path / "a/run"), 1)


@pytest.mark.parametrize("fault", ["unreadable", "different"])
def test_a_checkpoint_that_does_not_read_back_replaces_nothing(tmp_path, monkeypatch, fault):
    save((run := RunFolder(tmp_path)).checkpoints, 1)
    really_save = ocp.save_checkpointables

    def save_badly(path, arrays, **options):
        really_save(path, {"weights": weights_at(0)} if fault == "different" else arrays, **options)
        if fault == "unreadable":
            damage(path)
        return mock.Mock()

    monkeypatch.setattr(ocp, "save_checkpointables_async", save_badly)
    with pytest.raises(sut.ResourceError, match="That of update 1 is kept"):
        save(run.checkpoints, 2)
    assert [path.name for path in run.checkpoints.folder.iterdir()] == ["1"]
    assert_holds(run, 1)


def test_a_disk_that_refuses_a_checkpoint_is_named_and_nothing_is_left(tmp_path, caplog):
    save((run := RunFolder(tmp_path)).checkpoints, 1)
    with pytest.raises(sut.ResourceError, match="File too large") as error, files_limited_to(8000):
        save(run.checkpoints, 2)
    assert len(str(error.value)) < 300
    assert not caplog.records
    assert [path.name for path in run.checkpoints.folder.iterdir()] == ["1"]
    save(run.checkpoints, 2)
    assert_holds(run, 2)


@pytest.mark.parametrize("call", ["checkpointables_metadata", "load_checkpointables"])
def test_a_reader_moves_on_when_its_checkpoint_is_replaced(tmp_path, monkeypatch, call):
    save((run := RunFolder(tmp_path)).checkpoints, 1)
    really_read = getattr(ocp, call)

    def read_too_late(*arguments):
        monkeypatch.undo()
        save(run.checkpoints, 2)
        return really_read(*arguments)

    monkeypatch.setattr(ocp, call, read_too_late)
    assert_holds(run, 2)


@pytest.mark.slow
def test_a_run_is_read_while_it_trains(tmp_path):
    """The trainer is a thread, and moves in checkpoints that were saved beforehand."""
    for update in (1, 2):
        save(Checkpoints(tmp_path / "ready"), update, best=[1])
    run, done = RunFolder(tmp_path), threading.Event()

    def train():
        for update in range(3, 10_000):
            draft = shutil.copytree(tmp_path / f"ready/{1 + update % 2}", tmp_path / "draft")
            metadata = draft / "_CHECKPOINT_METADATA"
            old = f'"update": {1 + update % 2}'
            metadata.write_text(metadata.read_text().replace(old, f'"update": {update}'))
            draft.rename(run.checkpoints.folder / str(update))
            run.checkpoints.tidy(Progress("", update))
            if done.wait(0.002 * update):  # From faster than any reader, to slower.
                return

    save(run.checkpoints, 1)
    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(8):
            weights, (update,) = run.read_weights(SHAPES, LATEST)
            saved_as = 1 if update == 1 else 1 + update % 2
            np.testing.assert_array_equal(weights["w"], weights_at(saved_as)["w"])
    finally:
        done.set()
        trainer.join()
    assert update > 3


def test_a_checkpoint_loses_its_name_before_its_files(tmp_path, monkeypatch):
    save(checkpoints := Checkpoints(tmp_path), 1)
    monkeypatch.setattr(storing.shutil, "rmtree", lambda path: None)  # As if killed there.
    save(checkpoints, 2)
    assert checkpoints.updates() == [2]
    monkeypatch.undo()
    save(checkpoints, 3)
    assert [path.name for path in tmp_path.iterdir()] == ["3"]


def test_the_advice_for_a_damaged_checkpoint_works(tmp_path):
    run = RunFolder(tmp_path / "run")
    for update in (1, 2):
        save(run.checkpoints, update, best=[1])
    other = RunFolder(shutil.copytree(run.path, tmp_path / "other"))

    def advice(run, config):
        with pytest.raises(sut.UserError) as error:
            run.read_weights(SHAPES, config)
        return str(error.value).rpartition(". Restore it from a copy, or ")[2]

    damage(run.checkpoints.folder / "1")
    assert advice(run, EvalConfig()) == "set eval.checkpoint=latest to use that of update 2."
    assert_holds(run, 2)
    shutil.rmtree(run.checkpoints.folder / "1")
    assert "eval.checkpoint=latest" in advice(run, EvalConfig())
    progress = run.checkpoints.latest()
    assert "update 1, one of the best, is gone" in resumption.forget_missing_best(run, progress)[0]
    assert progress.best == {}
    damage(run.checkpoints.folder / "2")
    assert advice(run, LATEST) == "train with a new --out."

    (other.checkpoints.folder / "2/_CHECKPOINT_METADATA").write_text("{}")
    assert advice(other, EvalConfig()) == "move it away to go back to update 1."
    (other.checkpoints.folder / "2").rename(tmp_path / "away")
    assert_holds(other, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width: 16", "width: 24", "has the shape"),
        ("segment_embedding: true", "segment_embedding: false", "only the checkpoint has"),
    ],
)
def test_a_config_that_does_not_fit_is_blamed_and_not_the_checkpoint(
    run, refused, old, new, message
):
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(old, new))
    said = refused("predict", run)
    assert said.startswith(f"{config} does not fit")
    assert message in said
    assert "move" not in said
    config.unlink()
    assert "config.yaml is missing" in refused("predict", run)


def test_resuming_from_a_damaged_checkpoint_loses_nothing(run, refused):
    for path in run.glob("checkpoints/*"):
        if path.name != "40":
            shutil.rmtree(path)
    shutil.copytree(run / "checkpoints/40", run / "checkpoints/30")  # A kill left it.
    damage(run / "checkpoints/40")
    before = contents(run)
    assert "go back to update 30" in refused("train", TINY, "--out", run)
    assert contents(run) == before


def test_a_run_whose_checkpoints_are_gone_does_not_start_again(run, refused):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "had reached update 40, but its checkpoints" in refused("train", TINY, "--out", run)
    assert contents(run) == before


def test_a_run_that_was_never_saved_starts_again_aloud_and_keeps_its_metrics(run, capsys):
    shutil.rmtree(run / "checkpoints")
    early = "".join((run / "metrics.jsonl").read_text().splitlines(keepends=True)[:2])
    (run / "metrics.jsonl").write_text(early)
    with claimed_trainer(load_config(TINY), RunFolder(run)):
        assert "training starts again" in capsys.readouterr().err
    assert (run / "metrics.old-1.jsonl").read_text() == early


@pytest.mark.parametrize("lay_out", [np.asfortranarray, lambda x: np.repeat(x, 2, -1)[..., ::2]])
def test_an_export_keeps_weights_that_are_not_in_c_order(finished_run, tmp_path, lay_out):
    model = sut.load(finished_run)
    weights = {name: lay_out(np.asarray(x)) for name, x in model.weights.items()}
    assert not all(x.flags.c_contiguous for x in weights.values())
    ExportFolder(tmp_path).write(model.config, model.task, weights, model.updates)
    jax.tree.map(np.testing.assert_array_equal, sut.load(tmp_path).weights, model.weights)
