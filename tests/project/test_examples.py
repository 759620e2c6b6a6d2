"""Each example is short, uses public names alone, and trains from any folder."""

import ast
import runpy
from pathlib import Path

import pytest

import sut
import sut.parts
from tests.support import read_metrics

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.usefixtures("own_registry")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_public_names(path):
    assert len(path.read_text().splitlines()) <= 60
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sut"):
            assert node.module == "sut.parts"
            assert {name.name for name in node.names} <= set(sut.parts.__all__)


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(f"{EXAMPLES}/own_{name}.py", run_name="__main__")


@pytest.mark.slow
def test_own_router(run_example, capsys):
    model = run_example("router")["model"]
    assert "0 1 4 2 0 1 4 2" in capsys.readouterr().out
    assert model.weights["encoder.blocks.0.feed_forward.router.prototypes"].shape == (32, 4)
    assert model.config.model.feed_forward.cosine.temperature == 0.2


@pytest.mark.slow
def test_own_halting_rule(run_example, capsys):
    run_example("halting_rule")
    assert min(ast.literal_eval(capsys.readouterr().out)) == 2


@pytest.mark.slow
def test_own_loss(run_example):
    run_example("loss")
    first, *_, last = read_metrics(Path("runs/own-loss"))
    assert last["movement"] < first["movement"]
    terms = last["cross_entropy"] + 0.001 * last["act"] + 0.5 * last["movement"]
    assert last["loss"] == pytest.approx(terms, rel=1e-4)


@pytest.mark.slow
def test_own_task(run_example, capsys, command):
    run_example("task")
    assert "['even', 'odd']" in capsys.readouterr().out
    assert command("export", "runs/own-task", "--out", "export").status == 0
    assert sut.load("export").predict(["1 0 1", "1 1 1"]) == ["even", "odd"]
    with pytest.raises(sut.UserError, match=r"data\.parity\.bits was 4"):
        sut.load("export", {"data.parity.bits": 5})
    with pytest.raises(sut.UserError, match="line 2: '2' is not among the words"):
        sut.load("export").predict(["1", "1 2"])


@pytest.mark.slow
def test_own_tracker(run_example):
    (update,) = run_example("tracker")["model"].updates
    assert update < 500
    rows = Path("runs/own-tracker/metrics.csv").read_text()
    assert f"{update},error," in rows
    assert f"{update},valid/loss," in rows
    assert not Path("runs/own-tracker/tensorboard").exists()
