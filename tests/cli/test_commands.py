import io
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sut
from sut.errors import DivergedError
from sut.system.text import stream_lines
from sut.tasks.logic.formulas import LABELS
from tests.support import TINY

ROOT = Path(__file__).parents[2]


def test_help_does_not_import_jax():
    arguments = [sys.executable, "-X", "importtime", "-m", "sut", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "predict" in result.stdout
    assert "jax" not in result.stderr


def test_a_slip_in_a_name_is_reported_before_jax_is_imported():
    program = """
import sys
from sut.cli import main
for words in ["train logic-quik", "info logic lr=1", "eval logic-pretrained seed=1", "sweep nil"]:
    print(main(words.split()))
print("jax" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["2", "2", "2", "2", "False"]
    for advice in ("mean logic-quick?", "optimizer.learning_rate?", "train.seed?", "is not a run"):
        assert advice in result.stderr


@pytest.mark.parametrize("name", ["train", "eval"])
def test_the_root_scripts_are_the_commands(name):
    result = subprocess.check_output([sys.executable, ROOT / f"{name}.py", "--help"], text=True)
    assert result.startswith(f"usage: sut {name}")


def test_eval_agrees_with_predict_and_shows_what_halting_saves(finished_run, command):
    arguments = ("eval", finished_run, "--split", "valid", "model.threshold=0.5", "--json")
    ((name, scores),) = json.loads(command(*arguments).out)["splits"].items()
    model = sut.load(finished_run, ["model.threshold=0.5"])
    pairs = model.task.pairs("valid")
    predictions = model.explain([f"{pair.left.text}\t{pair.right.text}" for pair in pairs])
    right = [p.output == pair.label for p, pair in zip(predictions, pairs, strict=True)]
    assert (name, scores["examples"], scores["accuracy"]) == ("valid", len(pairs), np.mean(right))
    assert scores["mean_depth"] == np.concatenate([p.depths for p in predictions]).mean() < 3
    assert 0 < scores["macs"] < scores["macs_without_halting"]
    assert scores["seconds"] > 0


def test_eval_prints_every_split_and_takes_more_steps(finished_run, command):
    result = command("eval", finished_run, "model.steps=5", "model.threshold=1")
    rows = {line.split()[0]: line.split() for line in result.out.splitlines()[2:]}
    assert list(rows) == ["valid", *(f"test{n}" for n in range(13))]
    assert (rows["test7"][5], rows["test7"][7], rows["test7"][-1]) == ("5.00", "0%", "0")


def test_an_input_given_as_an_argument_is_pointed_to_stdin(refused):
    assert "inputs from stdin" in refused("predict", "sudoku-pretrained", "53..7....")


def test_a_classifier_whose_logits_are_not_finite_gives_no_label(finished_run):
    model = sut.load(finished_run)
    broken = model.with_weights({name: x * np.nan for name, x in model.weights.items()}, [1])
    with pytest.raises(DivergedError, match="not finite"):
        broken.predict(["a\tb"])


def test_predict_answers_each_line_in_order(finished_run, command):
    lines = ["( a ( and b ) )\ta", "", "(A(AND B))\tA", "( not " * 40 + "a" + " )" * 40 + "\tb"]
    text = ("\ufeff" + "\r\n".join(lines)).encode()
    result = command("predict", finished_run, "--json", stdin=text)
    spaced, blank, typed, long = map(json.loads, result.out.splitlines())
    assert spaced == typed
    assert spaced["tokens"] == ["<start>", "and", "a", "b", "<sep>", "a"]
    nothing = {"output": "", "tokens": [], "depths": [], "log_probability": None}
    assert blank == nothing | {"truncated": False}
    assert long["output"] in LABELS
    assert len(long["depths"]) == len(long["tokens"]) == 44
    outputs = [spaced["output"], "", spaced["output"], long["output"]]
    assert command("predict", finished_run, stdin=text).out.split("\n") == [*outputs, ""]
    assert sut.load(finished_run).predict(lines) == outputs


def test_score_gives_the_probability_of_each_label(finished_run):
    model, pair = sut.load(finished_run), "a\t( not a )"
    scores, (prediction,) = model.score([pair] * len(LABELS), LABELS), model.explain([pair])
    assert np.exp(scores).sum() == pytest.approx(1, abs=1e-5)
    assert LABELS[np.argmax(scores)] == prediction.output
    assert max(scores) == pytest.approx(prediction.log_probability, abs=1e-5)


def test_the_trained_module_runs_by_itself(finished_run):
    model = sut.load(finished_run)
    ids = np.array([model.task.encode("a\t( not a )")])
    logits = jax.jit(lambda module: module(ids).logits)(model.module)
    assert [LABELS[logits.argmax()]] == model.predict(["a\t( not a )"])


@pytest.mark.parametrize(
    ("stdin", "message"),
    [
        (b"a\tb\na\t( b ( and\n", "line 2: malformed formula '( b ( and'"),
        (b"a b\n", "line 1: 'a b' is not two formulas"),
        (b"a\tb\n\xff\n", "line 2: this is not UTF-8"),
        (b"a\t" + b"( not " * 200 + b"a" + b" )" * 200, "data.max_length is 512"),
        (b"(" * 3_000_000, "line 1 is too long"),
    ],
    ids=["malformed", "one formula", "encoding", "long", "endless"],
)
def test_a_bad_input_is_named_with_its_line(finished_run, command, stdin, message):
    result = command("predict", finished_run, stdin=stdin)
    assert result.status == 2
    assert message in result.err
    assert len(result.out.split()) == message.startswith("line 2")  # Earlier lines are answered.


def test_mistakes_get_one_clear_message(finished_run, refused, tmp_path):
    missing = tmp_path / "missing"
    assert "logic, logic-dropout, logic-paper, logic-pretrained" in refused("train", "logic-fast")
    assert "cannot find" in refused("train", TINY, f"data.path={missing}", "--out", tmp_path / "r")
    assert "is not a run" in refused("eval", missing)
    assert "no split 'test13'" in refused("eval", finished_run, "--split", "test13")
    assert "model.width was 16" in refused("eval", finished_run, "model.width=8")
    assert "data.notation was prefix" in refused("eval", finished_run, "data.notation=brackets")
    assert "data.split was None" in refused("eval", finished_run, "data.split=C")
    assert "'--jsn'" in refused("info", "logic", "--jsn")


def test_info_counts_what_a_run_really_has(finished_run, command):
    model = sut.load(finished_run)
    info = json.loads(command("info", TINY, "data.path=/no/data", "--json").out)
    assert info["parameters"] == sum(weight.size for weight in model.weights.values())
    assert info["memory_bytes"]["weights"] == 4 * info["parameters"]
    assert f"{info['macs']:,}" in command("info", TINY).out


@pytest.mark.slow
def test_info_counts_the_largest_model_without_overflow(command, refused):
    sizes = [f"model.width={2**20}", f"model.steps={2**16}", "model.kernels=reference"]
    info = json.loads(command("info", TINY, *sizes, "--source-length=1000", "--json").out)
    # The router's and the halting head's square layers dwarf the rest.
    assert info["macs"] == pytest.approx(1000 * 2**16 * 2 * 2**40, rel=1e-3)
    assert "too large to index" in refused("info", TINY, *sizes, f"train.batch_tokens={2**31 - 1}")


@pytest.mark.slow
def test_info_counts_the_memory_of_hints(command):
    def activations(weight):
        info = command("info", TINY, "model.width=40", f"loss.hint_weight={weight}", "--json")
        return json.loads(info.out)["memory_bytes"]["activations"]

    assert activations(1) > activations(0)


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(3)


@given(st.lists(st.text(st.characters(exclude_characters="\r\n\ufeff", codec="utf-8"))))
def test_lines_survive_arriving_in_pieces(lines):
    received = []
    for first, piece in stream_lines(Trickle("".join(f"{x}\n" for x in lines).encode())):
        assert first == len(received) + 1
        received += piece
    assert received == lines
