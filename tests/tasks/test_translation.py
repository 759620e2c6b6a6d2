"""A tiny translation model, from parallel files to scores and an export."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import sut
from sut.cli import main
from sut.config.files import load_config
from sut.data.provenance import PROVENANCE_FILES
from sut.storage.migrations import FORMAT_VERSION
from sut.storage.run_folder import RunFolder
from sut.tasks import make_task
from tests.support import TINY_TRANSLATION, number_pairs, read_metrics, write_parallel

TEST = [*number_pairs(30, seed=2), ("", ""), ("one " * 40, "eins " * 40)]
# Answers of up to three words. With no reward for length, ending early can beat being made to end.
SHORT = [f"decode.{x}" for x in ("length_ratio=0", "length_extra=4", "length_penalty=0", "beam=8")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, compilation_cache):
    """The training files and the prepared data are gone afterwards: a run must not need them."""
    folder = tmp_path_factory.mktemp("translation")
    splits = {"train": number_pairs(500, seed=0), "valid": number_pairs(30, seed=1), "test": TEST}
    settings = [f"data.{s}={write_parallel(folder / s, pairs)}" for s, pairs in splits.items()]
    settings += [f"data.cache={folder / 'cache'}", "--out", str(folder / "run")]
    assert main(["train", TINY_TRANSLATION, *settings]) == 0
    shutil.rmtree(folder / "cache")
    (folder / "train.en").unlink()
    return folder / "run"


@pytest.fixture(scope="module")
def model(trained):
    return sut.load(trained)


def test_it_learns_and_its_hypotheses_score_the_same_from_a_file(trained, command, tmp_path):
    file, evaluate = tmp_path / "hypotheses", ("eval", trained, "--split", "test", "--json")
    scores = json.loads(command(*evaluate, "--write-hypotheses", file).out)["splits"]["test"]
    outputs = file.read_text(encoding="utf-8").split("\n")[:-1]
    assert scores["examples"] == len(outputs) == len(TEST)
    assert np.mean([out == german for out, (_, german) in zip(outputs, TEST, strict=True)]) > 0.8
    assert "tok:13a" in scores["signature"]
    again = json.loads(command(*evaluate, "--hypotheses", file).out)["splits"]["test"]
    assert again.items() < scores.items()
    assert again["bleu"] > 30


def test_score_agrees_with_the_decoder(model, trained, command, tmp_path):
    sources = [english for english, _ in number_pairs(20, seed=3)]
    predictions = model.explain(sources)
    write_parallel(
        tmp_path / "out", [(s, p.output) for s, p in zip(sources, predictions, strict=True)]
    )
    printed = command("score", trained, tmp_path / "out.en", tmp_path / "out.de").out
    expected = [prediction.log_probability for prediction in predictions]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-4)


def test_odd_lines_keep_their_places(model):
    lines = ["one two", "", "one\u2028two", "one\ttwo", "\x85", "two 雪 one", "three one"]
    outputs = model.predict(lines)
    assert outputs[:5] == ["eins zwei", "", "eins zwei", "eins zwei", ""]
    assert outputs[6] == model.predict(lines[6:])[0] == "drei eins"


def test_an_answer_cut_by_the_length_limit_is_flagged_and_counted(trained, command):
    result = command(
        "predict", trained, *SHORT, "--json", stdin=b"two one\n\none two three five one\n"
    )
    whole, blank, cut = map(json.loads, result.out.splitlines())
    assert (whole["output"], whole["truncated"], blank["truncated"]) == ("zwei eins", False, False)
    assert cut["truncated"] is True
    assert "warning: the length limit truncated the answer to line 3. Raise decode." in result.err

    result = command("eval", trained, *SHORT, "--split", "valid", "--json")
    too_long = sum(len(german.split()) >= 3 for _, german in number_pairs(30, seed=1))
    assert json.loads(result.out)["splits"]["valid"]["truncated"] == too_long
    assert f"truncated {too_long} of 30 answers in valid" in result.err


def test_a_short_answer_that_wins_only_because_of_the_limit_is_truncated(trained):
    sources = [english for english, _ in number_pairs(60, seed=4) if len(english.split()) == 5]
    predictions = sut.load(trained, SHORT).explain(sources)
    assert any(len(prediction.output.split()) < 3 for prediction in predictions)
    assert all(prediction.truncated for prediction in predictions)


def test_the_beam_is_paid_for_and_whole_answers_raise_no_warning(model, capsys):
    scores = model.evaluate(["valid"])["valid"].scores
    assert scores["macs"] < scores["macs_with_beam"] < 2 * 2 * scores["macs"]
    assert (scores["truncated"], capsys.readouterr().err) == (0, "")
    (prediction,) = model.explain(["two one"])
    assert (prediction.output, prediction.truncated) == ("zwei eins", False)


def test_the_report_judges_decomposed_accents_as_composed_ones(model):
    assert model.task.judge("f\u00fcnf", "fu\u0308nf") == (False, "chrF 100")


def test_a_long_line_is_reported_by_number(model):
    with pytest.raises(sut.UserError, match=r"line 2: .* 601 tokens, and data.max_length is 512"):
        model.predict(["one", "one " * 600])


def test_the_best_checkpoints_by_loss_are_kept_and_averaged(trained, model):
    losses = {r["update"]: r["valid"]["loss"] for r in read_metrics(trained) if "valid" in r}
    best = sorted(sorted(losses, key=losses.get)[:2])
    checkpoints = RunFolder(trained).checkpoints
    assert {int(path.name) for path in checkpoints.folder.iterdir()} == {*best, 400}
    averaged = sut.load(trained, ["eval.average=2"])
    a, b = (checkpoints.load(update, weights=model.weights)["weights"] for update in best)
    assert averaged.updates == best
    for name, weight in averaged.weights.items():
        np.testing.assert_allclose(weight, np.add(a[name], b[name]) / 2, atol=1e-7)


def test_an_export_stands_in_for_its_run(trained, model, command, refused, tmp_path):
    export = tmp_path / "export"
    assert command("export", trained, "--out", export).status == 0
    names = {path.name for path in export.iterdir()}
    assert names - set(PROVENANCE_FILES) == {
        "export.json",
        "config.yaml",
        "weights.safetensors",
        "vocabulary.model",
    }
    assert json.loads((export / "export.json").read_text())["format_version"] == FORMAT_VERSION
    for name, weight in load_file(export / "weights.safetensors").items():
        np.testing.assert_array_equal(weight, model.weights[name])
    assert command("predict", export, stdin=b"two one\n").out == "zwei eins\n"

    assert "Choose a new folder" in refused("export", trained, "--out", export)
    assert "would overwrite" in refused("train", TINY_TRANSLATION, "--out", export)
    assert "eval.average was 1" in refused("predict", export, "eval.average=2")
    (export / "weights.safetensors").write_bytes(b"cut short")
    assert "Export the run again" in refused("predict", export)
    (export / "vocabulary.model").write_bytes(b"")
    assert "vocabulary.model is missing or damaged" in refused("predict", export)


def test_files_of_unequal_length_are_refused(trained, refused, tmp_path):
    (tmp_path / "three").write_text("a\nb\nc\n")
    (tmp_path / "two").write_text("a\nb\n")
    message = refused("score", trained, tmp_path / "three", tmp_path / "two")
    assert "three has 3 lines but" in message
    assert "two has 2." in message
    message = refused("eval", trained, "--split", "test", "--hypotheses", tmp_path / "two")
    assert "2 lines and the test split has 32" in message


def test_the_two_kinds_of_bleu_are_told_apart(command, tmp_path):
    write_parallel(tmp_path / "test", [("", "Die EU-Kommission tagt heute in der Stadt.")])
    (tmp_path / "output").write_text("Die EU-Kommission tagt heute in der Nacht.\n")
    arguments = ["eval", "translate-small", f"data.test={tmp_path / 'test'}", "--split", "test"]
    arguments += ["--hypotheses", tmp_path / "output"]
    scores = json.loads(command(*arguments, "--json").out)["splits"]["test"]
    # One token of 8 is wrong, the last but one. Splitting the compound makes it one of 10.
    assert scores["bleu"] == pytest.approx(100 * (7 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25)
    paper = 100 * (9 / 10 * 7 / 9 * 6 / 8 * 5 / 7) ** 0.25
    assert scores["tokenised_compound_split_bleu"] == pytest.approx(paper)
    assert "Never compare it with sacreBLEU" in command(*arguments).out


def test_missing_data_settings_are_named():
    with pytest.raises(sut.UserError, match=r"data\.\w+ is not set. Set it to PREFIX"):
        make_task(load_config("translate-small")).prepare()
