"""What a study's rows and runs are known by, and how its workers end."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sut.config.plugins import load_plugin
from sut.study.design import Design, trials
from sut.study.runner import _recipe
from sut.system.locks import locked

STUDY = """
import sys, time
from pathlib import Path
from sut.errors import StoppedError
from sut.study.workers import Workers
from sut.system.exit_status import run_command
from sut.system.locks import locked
from sut.training.interrupts import Interrupts

def train(name):
    with locked(Path(f"{name}.lock")), Interrupts(True) as interrupts:
        Path(f"{name}.begun").touch()
        deadline = time.time() + 60
        while not interrupts.received and time.time() < deadline:
            time.sleep(0.01)
        time.sleep(0.4 * name)
        Path(f"{name}.saved").touch()
    raise StoppedError("saved", interrupts.received)

if __name__ == "__main__":
    sys.exit(run_command("sut", lambda: list(Workers(2).run(train, [(0,), (1,), (2,)]))))
"""


def recipe(config, *words, tests=""):
    design = Design(title="", config=config, arms={"a": ""}, tests={"a": tests})
    return _recipe(design, trials(design, Path(), words)[0])


@pytest.mark.parametrize(
    ("config", "setting", "file"),
    [
        ("text-small", "data.train={}/a.txt", "a.txt"),
        ("classify-small", "data.test={}/a.tsv", "a.tsv.gz"),
        ("translate-small", "data.train={}/a", "a.de"),
        ("logic", "data.path={}", "train3"),
        ("a5", "data.path={}/a.automaton", "a.automaton"),
    ],
)
def test_a_row_follows_the_content_of_its_data_and_not_its_place(tmp_path, config, setting, file):
    (here := tmp_path / "here").mkdir()
    (here / file).write_text("one")
    first = recipe(config, setting.format(here))
    there = here.rename(tmp_path / "there")
    assert recipe(config, setting.format(there)) == first
    (there / file).write_text("other")
    assert recipe(config, setting.format(there))["run"] != first["run"]


def test_other_data_for_scoring_gives_another_row_of_the_same_run(tmp_path):
    found = []
    for text in ("one", "other"):
        (tmp_path / "test.txt").write_text(text)
        found.append(recipe("text-small", tests=f"data.test={tmp_path}/test.txt"))
    assert found[0] != found[1]
    assert found[0]["run"] == found[1]["run"]


def test_other_weights_to_start_from_give_another_run(tmp_path):
    (tmp_path / "export.json").write_text("{}")
    found = set()
    for weights in (b"one", b"other", b"one"):
        (tmp_path / "weights.safetensors").write_bytes(weights)
        found.add(recipe("copy", f"train.init_from={tmp_path}")["run"])
    assert len(found) == 2


def test_an_edited_plugin_gives_another_run(tmp_path, own_registry):
    source, found = (Path(__file__).parents[1] / "own_parts.py").read_text(), set()
    for text in (source, source.replace("jnp.tanh", "jnp.sin"), source):
        (tmp_path / "mine.py").write_text(text)
        load_plugin(str(tmp_path / "mine.py"))
        found.add(recipe("copy", "model.norm_type=whitened")["run"])
    assert len(found) == 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_save_and_end_with_their_study(tmp_path, monkeypatch, number):
    (tmp_path / "study.py").write_text(STUDY)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    study = subprocess.Popen([sys.executable, "study.py"], cwd=tmp_path, stdout=subprocess.PIPE)
    while len(list(tmp_path.glob("*.begun"))) < 2 and study.poll() is None:
        time.sleep(0.05)
    study.send_signal(number)
    study.communicate(timeout=30)  # Each worker holds the pipe for as long as it lives.
    assert study.returncode == (128 + number if number == signal.SIGTERM else -number)
    assert sorted(path.name for path in tmp_path.glob("*.saved")) == ["0.saved", "1.saved"]
    with locked(tmp_path / "1.lock", wait=False):
        assert not (tmp_path / "2.begun").exists()
