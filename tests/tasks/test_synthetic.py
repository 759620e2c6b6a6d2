"""The copy, automaton, connectivity and language tasks, and studies, by the ordinary trainer."""

import json
import math

import pytest

import sut
from benchmarks.__main__ import main as benchmarks
from sut.config.files import load_config
from sut.data.batching import TrainingBatches
from sut.errors import UserError
from sut.study.design import Design, trials
from sut.tasks import make_task
from sut.tasks.synthetic.connectivity import parse_question
from tests.support import number_pairs

ANY_ONE = "no no 0\nno yes 1\nyes yes 0\nyes yes 1\nyes\n"
SMALL = (
    "model.width=16 model.attention.heads=2 model.attention.head_dim=8 "
    "model.feed_forward.hidden=16 "
    "model.kernels=reference optimizer.name=adam optimizer.learning_rate=2e-2 optimizer.warmup=5 "
    "train.buckets=1 train.batch_tokens=128 train.curriculum=0 eval.batch_tokens=512"
)


def task(preset, *overrides):
    return make_task(load_config(preset, ["data.generated_pairs=1200", *overrides]))


@pytest.mark.parametrize("preset", ["copy", "a5", "connectivity", "lookup"])
def test_text_and_ids_are_the_same_examples(preset):
    found = task(preset)
    inputs, references, _ = found.held_out("valid")
    examples = found.examples("valid")
    assert [n for x in inputs for n in found.encode(x)] == examples.source.tokens.tolist()
    assert [
        n for x in references for n in found.encode_target(x)
    ] == examples.target.tokens.tolist()
    assert found.score(references, references)["accuracy"] == 1


def test_copying_scores_only_the_hidden_half():
    copy = task("copy", "data.length=2")
    (source, *_), (target, *_), _ = copy.held_out("test2")
    assert (source, target) == (f"{target[: len(target) // 2]} 0 ? ?", target)
    assert copy.score(["9 9 9 9 3 5"], ["0 3 4 0 3 4"]) == {"accuracy": 0.5}


def test_graphs_have_the_answer_that_following_their_edges_gives():
    inputs, references, _ = task("connectivity").held_out("test16")
    for line, reference in zip(inputs, references, strict=True):
        node, goal, edges = parse_question(line, 16)
        while node in dict(edges):
            node = dict(edges)[node]
        assert reference == ("yes" if node == goal else "no")
    assert 450 < references.count("yes") < 550


def test_a_lookup_is_the_composition_of_its_single_lookups():
    lookup = task("lookup")
    single = dict(zip(*lookup.held_out("test1")[:2], strict=True))
    for function in "abcdefghi":
        assert sorted(single[f"{function} {n}"] for n in range(8)) == list("01234567")
    for line, reference in zip(*lookup.held_out("test10")[:2], strict=True):
        *functions, symbol = line.split()
        for function in reversed(functions):
            symbol = single[f"{function} {symbol}"]
        assert (len(functions), symbol) == (10, reference)


def test_lookups_are_validated_deeper_than_they_are_trained():
    lookup = task("lookup")
    sizes = [set(lookup.examples(split).source.lengths - 2) for split in ("train", "valid")]
    assert sizes == [{1, 2, 3, 4, 5}, {6, 7, 8}]
    assert list(lookup.test_splits) == [f"test{n}" for n in range(1, 11)]
    for line, message in (("3", "too short"), ("3 a", "not known"), ("z 3", "not known")):
        with pytest.raises(UserError, match=message):
            lookup.encode(line)
    with pytest.raises(UserError, match="valid_length=8 is not past"):
        task("lookup", "data.length=8")


def test_the_longest_prefix_ends_at_the_first_weak_position():
    scores = task("a5").score(["a b c d"] * 18 + ["a b x d", "a x x d"], ["a b c d"] * 20)
    assert scores == {"accuracy": 77 / 80, "longest_prefix": 2}


def test_the_curriculum_doubles_the_length():
    train = load_config("a5", ["train.curriculum=300"]).train
    batches = TrainingBatches(task("a5").examples("train"), train)
    longest = [
        max((batches[n].source >= 0).sum(1).max() for n in range(start, start + 30))
        for start in (30, 140, 270)
    ]
    assert longest == [1 + 2, 1 + 4, 1 + 8]


@pytest.mark.slow
def test_a_study_trains_an_automaton_resumes_and_shares_its_runs(tmp_path, capsys, refused):
    (tmp_path / "any.txt").write_text(ANY_ONE)
    study = tmp_path / "study.yaml"
    study.write_text(f"""
        title: Any one
        config: a5
        settings: {SMALL} data.length=2 data.test_length=4 data.generated_pairs=1000
          train.updates=150
        needs: [data.path]
        arms: {{tied: model.steps=1, again: model.steps=1 model.halting=false}}
        tests: {{again: data.generated_tests=50}}
        splits: [test2, test4]
        measures: [longest_prefix, parameters]
    """)
    words = ["study", str(study), "--runs", str(tmp_path / "runs")]
    with pytest.raises(SystemExit, match="2"):
        benchmarks(words)
    assert "needs data.path" in capsys.readouterr().err
    for trains in (True, False):
        benchmarks([*words, f"data.path={tmp_path}/any.txt"])
        printed = capsys.readouterr()
        assert ("compiling" in printed.err) == trains
        assert "| again                 | 2     |" in printed.out
    row, again = json.loads((tmp_path / "study.json").read_text())
    assert (row["run"], again["splits"]["test4"]["examples"]) == (again["run"], 50)
    assert row["settings"]["data.path"] == "given"
    each = row["splits"]["test2"]["macs"] / row["splits"]["test2"]["examples"]
    assert row["training_macs"] > 150 * each
    assert (tmp_path / "study.png").stat().st_size

    run = tmp_path / "runs" / row["run"]
    assert "data.path was" in refused("eval", run, "data.path=other")
    (tmp_path / "any.txt").write_text(ANY_ONE + "no")
    assert "another automaton" in refused("train", run / "config.yaml", "--out", run)
    (tmp_path / "any.txt").unlink()  # The run has its own copy.
    model = sut.load(run)
    assert model.predict(["1 0", "0,1", "0 0", ""]) == ["yes yes", "no yes", "no no", ""]
    with pytest.raises(sut.UserError, match="line 1: 1 too few tags"):
        model.score(["1 1"], ["yes"])


def test_arms_with_other_data_have_other_runs(tmp_path):
    design = Design(title="", config="a5", arms={"a": "data.path=a", "b": "data.path=b"})
    assert len({trial.identity for trial in trials(design, tmp_path, [])}) == 2


@pytest.mark.slow
def test_training_warns_of_a_pattern_that_cannot_connect(command, refused, tmp_path):
    settings = [*SMALL.split(), "data.length=3", "data.generated_pairs=1000", "train.updates=1"]
    words = ["train", "copy", *settings, "model.attention.pattern_width=1", "--out", tmp_path]
    assert "masks of model.attention.pattern cover 2" in refused(
        *words, "model.attention.pattern=11/11"
    )
    result = command(*words, "model.attention.pattern=local")
    assert "in the encoder's 4 layers: token 0 never hears from token 5" in result.err


@pytest.mark.slow
def test_a_language_model_learns_continues_and_reports(command, tmp_path):
    lines = [f"{english} = {german}" for english, german in number_pairs(300, seed=0)]
    for name, part in (("train", lines), ("valid", lines[:8])):
        (tmp_path / name).write_text("\n\n".join(part), encoding="utf-8")
    data = [f"data.{name}={tmp_path / name}" for name in ("train", "valid", "cache")]
    settings = [*SMALL.split(), "data.vocabulary_size=300", "model.steps=2", "train.updates=60"]
    settings += [f"model.attention.{key}=1" for key in ("experts", "top_k")]
    run = tmp_path / "run"
    result = command("train", "language-small", *data, *settings, "--out", run, "--json")
    perplexity = json.loads(result.out)["splits"]["valid"]["perplexity"]
    assert perplexity < 8

    model = sut.load(run)
    tokens = sum(len(model.task.encode_target(line)) for line in lines[:8])
    log_probability = sum(model.score([""] * 8, lines[:8]))
    assert perplexity == pytest.approx(math.exp(-log_probability / tokens), rel=1e-4)
    (trace,) = model.trace(["one two"])
    assert trace.output
    assert model.task.decode(model.task.encode(f"one two {trace.output}")[1:]).replace(" ", "") == (
        "".join(trace.stacks["decoder"].tokens[1:]).replace("▁", "")
    )
    page = tmp_path / "report.html"
    assert command("report", run, "--thresholds=1", "--examples=2", "--out", page).status == 0
    assert f"{perplexity:.2f}" in page.read_text(encoding="utf-8")
