"""Outputs that would do harm, and a machine that runs out of room."""

import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboardX.proto.event_pb2 import Event

import sut
from benchmarks.__main__ import main as benchmarks
from sut.cli import main
from sut.config import DataConfig, TrainConfig
from sut.config.files import load_config
from sut.report import Report
from sut.storage.inputs import Inputs, data_files
from sut.storage.run_folder import RunFolder
from sut.study.summary import Grid, table
from sut.system import compile_cache
from sut.system.exit_status import run_command
from sut.system.files import write_output
from sut.training.display import describe
from sut.training.logs import MetricsLog
from sut.training.profiling import Profiler
from sut.training.trackers import TensorBoard
from tests.support import TINY, contents, files_limited_to, read_metrics, restored

needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="Linux has /dev/full")

# Outputs and inputs


@pytest.mark.slow
def test_hypotheses_replace_no_input(tmp_path, refused, monkeypatch):
    monkeypatch.chdir(restored("translation", tmp_path))
    Path("link").symlink_to("valid.de")
    Path("hard").hardlink_to("valid.de")
    Path("other.de.gz").touch()  # A plain file would be read in its place.
    names = ["valid.de", "valid.en", "train.de", "run/../valid.de", "link", "hard", "other.de"]
    names += ["run/config.yaml", "run/vocabulary.model", "run/metrics.jsonl"]
    names += ["run/checkpoints/300/_CHECKPOINT_METADATA", *Path().glob("prepared/*/source.ids")]
    before = contents(tmp_path)
    for name in names:
        words = ["data.test=other", "--split=test", f"--write-hypotheses={name}"]
        assert "which is an input" in refused("eval", "run", *words)
    words = ["--split=valid", "--write-hypotheses=export/weights.safetensors"]
    assert "which is an input" in refused("eval", "export", *words)
    assert "which is an input" in refused("export", "run", "--out=run/checkpoints/900")
    assert contents(tmp_path) == before
    for harmless in ("valid.out", "run/valid.de", "prepared/valid.de"):
        Inputs.of_models(["run"]).refuse_replacing(Path(harmless))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"path": "."}, "test7"),
        ({"task": "cfq", "path": "."}, "mcd1/test.tsv"),
        ({"task": "automaton", "path": "mine.txt"}, "mine.txt"),
        ({"task": "language", "train": "a.txt,b.txt"}, "b.txt"),
    ],
)
def test_the_data_of_each_task_is_an_input(tmp_path, monkeypatch, settings, name):
    monkeypatch.chdir(tmp_path)
    inputs = Inputs(list(data_files(DataConfig(**settings))))
    inputs.refuse_replacing(Path("output.txt"))
    with pytest.raises(sut.UserError, match="which is an input"):
        inputs.refuse_replacing(Path(name))


def test_pages_plots_and_studies_replace_no_input(run, tmp_path, refused, capsys):
    (page := tmp_path / "page.html").symlink_to(run / "config.yaml")
    (masks := tmp_path / "masks.svg").write_text("10\n11\n")
    (study := tmp_path / "study.json").write_text('{title: a, config: logic, arms: {a: ""}}')
    before = contents(tmp_path)
    assert "which is an input" in refused("report", run, "--out", page)
    with pytest.raises(sut.UserError, match="which is an input"):
        Report([], Inputs.of_models([run])).write_page(page)
    assert "which is an input" in refused("theory", "pattern", masks, "--plot", masks)
    with pytest.raises(SystemExit, match="2"):
        benchmarks(["study", str(study)])
    assert "which is an input" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "line",
    [
        "train logic --out s3://bucket/run",
        "train https://example.invalid/config.yaml",
        "prepare translate-small data.cache=s3://bucket/cache",
        "prepare translate-small data.train=corpus,hf://datasets/corpus",
        "predict s3://bucket/run",
        "eval logic-pretrained --split valid --write-hypotheses az://bucket/out",
        "eval logic-pretrained --split valid --hypotheses file:///out",
        "export logic-pretrained --out GS://bucket/export",
        "report logic-pretrained s3://bucket/run",
        "report logic-pretrained --out gs://bucket/page.html",
        "report logic-pretrained --figures simplecache::s3://bucket/figures",
        "score logic-pretrained gs://bucket/a b",
        "theory pattern local --plot gs://bucket/masks.png",
        "theory automaton gs://bucket/automaton",
    ],
)
def test_a_url_is_refused(line, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "is a URL" in refused(*line.split())
    assert not list(tmp_path.iterdir())


def test_a_url_is_refused_from_python():
    for name in ("s3://bucket/run", Path("gs://bucket/run")):
        for call in (sut.load, RunFolder, Report([]).write_page, Report([]).write_figures):
            with pytest.raises(sut.UserError, match="is a URL"):
                call(name)


def test_a_bucket_that_cannot_be_reached_gives_one_message(refused, tmp_path, monkeypatch):
    bucket = mock.Mock(**{"exists.side_effect": ConnectionError("no route")})
    monkeypatch.setattr("sut.system.remote.remote_path", lambda url: bucket)
    monkeypatch.chdir(tmp_path)
    assert "gs://bucket/run (no route)" in refused("train", TINY, "--out", "gs://bucket/run")
    assert "(no route)" in refused("predict", "gs://bucket/run")
    assert not list(tmp_path.iterdir())


def test_an_output_that_fails_leaves_the_old_one(tmp_path):
    write_output(path := tmp_path / "new/out.txt", b"old")
    with pytest.raises(sut.UserError, match="File too large"), files_limited_to(100):
        write_output(path, b"new" * 100)
    assert contents(tmp_path) == {path: b"old"}


# Logs


def record(update):
    return {"update": update, "loss": 1 / update, "load": {"router": [0.25] * 20}}


def events(path):
    """TFRecords: a length, its checksum, the event, and its checksum."""
    stream = io.BytesIO(path.read_bytes())
    while header := stream.read(12):
        yield Event.FromString(stream.read(int.from_bytes(header[:8], "little")))
        stream.read(4)


def opened_log(run, resumed_at, note):
    trackers = {"tensorboard": TensorBoard(load_config(TINY), run.path, resumed_at)}
    return MetricsLog(run.metrics, trackers, resumed_at, note)


def test_a_log_that_fails_warns_once_and_catches_up(tmp_path):
    log = opened_log(RunFolder(tmp_path), 0, (notes := []).append)
    with files_limited_to(1000):
        for update in range(1, 51):
            log.write(record(update))
    assert 0 < len(read_metrics(tmp_path)) < 50  # Whole lines alone.
    log.write(record(51))
    log.close()
    assert read_metrics(tmp_path) == [record(update) for update in range(1, 52)]
    assert sorted(notes) == [
        f"warning: cannot write {name}: File too large. Training goes on."
        for name in (tmp_path / "metrics.jsonl", "to the tracker tensorboard")
    ]


@pytest.mark.parametrize("ending", ["", "\r\n\r\n", '\n{"update": 3}\n{"upd'])
def test_a_resumed_log_drops_only_what_will_run_again(tmp_path, ending):
    run = RunFolder(tmp_path)
    run.metrics.write_bytes(f'\ufeff{{"update": 1}}\r\n{{"update": 2}}{ending}'.encode())
    log = opened_log(run, 2, pytest.fail)
    log.write(record(4))
    log.close()
    lines = run.metrics.read_text("utf-8-sig").splitlines()
    assert list(map(json.loads, lines)) == [{"update": 1}, {"update": 2}, record(4)]
    _, restart, logged = events(*run.tensorboard.iterdir())
    assert (restart.step, restart.session_log.status) == (3, restart.session_log.START)
    values = {value.tag: value.simple_value for value in logged.summary.value}
    assert (logged.step, values["loss"], values["load/router/19"]) == (4, 0.25, 0.25)


@pytest.mark.parametrize(
    "line", [b"\xff", b"[" * 5000, b'{"update": "4"}'], ids=["byte", "deep", "text"]
)
def test_a_damaged_line_of_metrics_is_named(run, refused, line):
    lines = (run / "metrics.jsonl").read_bytes().split(b"\n")
    (run / "metrics.jsonl").write_bytes(b"\n".join([lines[0], line, *lines[1:]]))
    before = contents(run)
    assert "metrics.jsonl is damaged, line 2" in refused("train", TINY, "--out", run)
    assert contents(run) == before


@pytest.mark.parametrize("text", ["{}", "[" * 5000, '{"format_version": 1, "updates": 3}'], ids=len)
def test_a_damaged_marker_is_named(tmp_path, refused, text):
    (restored("logic", tmp_path) / "export/export.json").write_text(text)
    assert "export.json is damaged" in refused("predict", tmp_path / "export")


def test_a_profile_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(jax.profiler, "start_trace", mock.Mock())
    monkeypatch.setattr(jax.profiler, "stop_trace", mock.Mock(side_effect=RuntimeError("full")))
    profiler = Profiler(TrainConfig(profile_after=0), tmp_path, (notes := []).append)
    profiler.switch()
    profiler.close()
    assert notes == [f"warning: cannot write {tmp_path}: full. Training goes on."]


def test_a_bad_compiled_program_is_reported_once_and_forgotten(tmp_path, monkeypatch, capsys):
    from jax.experimental.compilation_cache import compilation_cache

    def doubled():
        with compile_cache.keeping_compiled_programs():
            assert jax.jit(lambda x: 2 * x)(np.float32(1)) == 2
        return capsys.readouterr().err

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ours = {"jax_compilation_cache_dir": None, "jax_persistent_cache_min_compile_time_secs": 0}
    usual = {name: jax.config.values[name] for name in ours}
    try:
        for name, value in ours.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        assert doubled() == ""
        (entry,) = tmp_path.glob("sut/compiled/*lambda*-cache")
        entry.write_bytes(entry.read_bytes()[:100])
        assert doubled().count("\n") == 1
        assert doubled() == ""
    finally:
        for name, value in usual.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


# Exit statuses


@pytest.mark.slow
def test_training_on_a_full_disk_ends_with_one_message(run):
    before = contents(run / "checkpoints")
    settings = ["train.updates=60", "train.log_every=1", "train.checkpoint_every=50"]
    command = [sys.executable, "-m", "sut", "train", TINY, *settings, "--out", str(run)]
    limited = ["bash", "-c", 'ulimit -f 4 && exec "$@"', "bash", *command]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(limited, capture_output=True, text=True, timeout=200, env=environment)
    *progress, message = result.stderr.splitlines()
    assert result.returncode == 3, result.stderr
    assert message.startswith(f"sut: error: cannot save the checkpoint {run}/checkpoints/50: File")
    assert any(line.startswith("50/60") for line in progress)
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Training goes on") == 2
    assert contents(run / "checkpoints") == before


@needs_dev_full
@pytest.mark.parametrize("buffering", [1, -1])
@pytest.mark.parametrize("line", ["--help", "theory pattern local", "theory pattern local --json"])
def test_a_full_stdout_gets_one_message(line, buffering, capsys, monkeypatch):
    with Path("/dev/full").open("w", buffering) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(line.split()) == 3
    (message,) = capsys.readouterr().err.splitlines()
    assert "cannot write the results to stdout: No space left" in message


@needs_dev_full
def test_a_full_stderr_stops_nothing(capsys, monkeypatch):
    def work():
        print("progress", file=sys.stderr)
        print("result")

    with Path("/dev/full").open("w", 1) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full)
        assert run_command("sut", work) == 0
    assert capsys.readouterr().out == "result\n"


def test_a_model_too_large_for_the_machine_is_refused_at_once(tmp_path, command):
    result = command("train", TINY, "model.width=1000000", "--out", tmp_path)
    _preparing, message = result.err.splitlines()
    assert result.status == 3
    assert "out of memory: the weights, their gradients and the optimiser need 32TB" in message


def wrapped_full_disk():
    raise sut.UserError("cannot prepare") from OSError(errno.EDQUOT, "over quota")


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: np.empty(2**60, np.uint8), "out of memory"),
        (lambda: jax.numpy.zeros((2**24, 2**24)).block_until_ready(), "out of memory"),
        (wrapped_full_disk, "cannot prepare"),
    ],
)
def test_running_out_has_a_status_of_its_own(work, message, capsys):
    assert run_command("sut", work) == 3
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"sut: error: {message}")


def test_a_fault_in_the_code_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        run_command("sut", lambda: 1 / 0)


# What is shown


def progress_line(updates, speed, seconds, width):
    numbers = {"loss": 10.5, "accuracy": 0.651, "mean_depth": 5.5, "model_flop_utilisation": 0.45}
    numbers |= {"update": 1, "tokens_per_second": speed, "seconds_per_update": seconds}
    return describe(numbers, updates, width)


@pytest.mark.slow
@given(st.integers(1, 2**31), st.floats(0, 1e10), st.floats(0, 1e3), st.integers(1, 120))
def test_the_progress_line_never_wraps(updates, speed, seconds, width):
    assert len(progress_line(updates, speed, seconds, width)) <= width


def test_80_columns_hold_all_of_a_long_run():
    assert progress_line(50_000, 1_234_567, 2, 80).split() == (
        "1/50000 loss 10.500 acc 65.1% depth 5.5 1.23M tokens/s MFU 45% 27h46m left".split()  # noqa: SIM905
    )


def test_a_study_shows_the_macs_of_a_tiny_model():
    grid = Grid("macs_each", ["tiny", "large"], ["valid"], np.array([[[4210.0]], [[2.5e9]]]))
    assert [line.split()[3] for line in table(grid).splitlines()[2:]] == ["4.21k", "2.5G"]
