"""The models that come with the package."""

import json

import pytest

import sut
from sut.config.files import load_config
from sut.storage.models import SHIPPED
from sut.tasks.logic.generator import generate_pairs
from sut.tasks.sudoku.grids import read_grids, read_solutions
from tests.support import TINY

NAME = "logic-pretrained"
UNAIDED = "logic-unaided"
SUDOKU = "sudoku-pretrained"
FEW_PAIRS = "data.generated_pairs=2000"


def test_it_is_a_small_real_sut_made_by_its_preset():
    config = sut.load(NAME).config
    assert config == load_config(NAME)
    assert config.model.halting
    assert 1 < config.model.attention.top_k < config.model.attention.experts
    assert 1 < config.model.feed_forward.top_k < config.model.feed_forward.experts
    assert sum(file.stat().st_size for file in SHIPPED[NAME].iterdir()) < 3e6


def test_the_unaided_one_is_made_by_its_preset_from_labels_alone():
    config = sut.load(UNAIDED).config
    assert config == load_config(UNAIDED)
    assert config.loss.hint_weight == 0
    assert sum(file.stat().st_size for file in SHIPPED[UNAIDED].iterdir()) < 2e6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernels", "accuracy", "depth"),
    [
        (NAME, "auto", 0.973, 11.85),
        (NAME, "reference", 0.973, 11.85),
        (UNAIDED, "auto", 0.986, 7.29),
    ],
)
def test_they_keep_their_scores_on_newly_generated_pairs(name, kernels, accuracy, depth):
    pairs = [pair for pair in generate_pairs(2000, seed=7) if 5 <= pair.operators <= 9]
    model = sut.load(name, [f"model.kernels={kernels}"])
    found = model.explain([f"{pair.left.text}\t{pair.right.text}" for pair in pairs])
    right = [answer.output == pair.label for answer, pair in zip(found, pairs, strict=True)]
    depths = [depth for answer in found for depth in answer.depths]
    # The margins allow for rounding, which differs between machines.
    assert sum(right) / len(right) == pytest.approx(accuracy, abs=0.005)
    assert sum(depths) / len(depths) == pytest.approx(depth, abs=0.02)


@pytest.mark.slow
def test_commands_take_its_name(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("predict", NAME, stdin=b"(a (and b))\ta\nc\t(not c)\n").out == "<\n^\n"
    scores = json.loads(command("eval", NAME, FEW_PAIRS, "--split", "valid", "--json").out)
    assert scores["splits"]["valid"]["accuracy"] > 0.97
    assert command("export", NAME, "model.threshold=0.5", "--out", "copy").status == 0
    assert sut.load("copy").config.model.threshold == 0.5


@pytest.mark.slow
def test_the_sudoku_model_is_made_by_its_preset_and_solves_a_typed_puzzle(command, refused):
    exported = ["model.steps=256", "model.dtype=float32", "train.trackers=none"]
    assert sut.load(SUDOKU).config == load_config("sudoku", exported)
    assert sum(file.stat().st_size for file in SHIPPED[SUDOKU].iterdir()) < 1e6

    puzzle = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"
    found = json.loads(command("predict", SUDOKU, "--json", stdin=puzzle.encode()).out)
    read_solutions([found["output"]], read_grids([puzzle]))
    assert 4 < max(found["depths"]) < 32
    assert "has 80 cells" in refused("predict", SUDOKU, stdin=puzzle[1:].encode())
    assert "more than once" in refused("predict", SUDOKU, stdin=b"3" + puzzle[1:].encode())


def test_only_a_model_of_the_same_name_hides_it(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    (run.parent / NAME).mkdir()
    assert sut.load(NAME).config == load_config(NAME)
    run.replace(run.parent / NAME)
    assert sut.load(NAME).config == load_config(TINY)
