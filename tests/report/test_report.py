"""Traces, and the report's numbers and figures."""

import json
import re
from collections import Counter
from functools import partial
from hashlib import sha256
from unittest import mock
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import sut
from sut import report as drawing
from sut.cli.shading import print_depths
from sut.config.files import load_config
from sut.inference import sweep as sweeping
from sut.inference.recording import NO_EXPERT
from sut.inference.splits import Split
from sut.inference.tracing import StackTrace, Trace
from sut.kernels import select_kernels
from sut.model import Usage
from sut.report import browser_data, tables
from sut.report.history import read_history
from sut.report.model_description import departures
from sut.report.privacy import run_names, shared_settings, without_paths
from sut.report.selection import harder_splits, thinned
from sut.report.statistics import Pool, summarise_router
from sut.report.summary import headline
from sut.system.printable import printable
from sut.tasks import Task, make_task
from sut.training.losses import mim
from tests.reports import export_untrained, report_on
from tests.support import TINY, TINY_TRANSLATION, restored

PAIR = "( a ( and ( not b ) ) )\ta"
OPTIONS = {
    "splits": ["valid", "test2", "test3"],
    "limit": 24,
    "thresholds": [0.3, 0.7],
    "examples": 12,
}


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    """One that needs no training."""
    return restored("logic", tmp_path_factory.mktemp("stored")) / "run"


@pytest.fixture(scope="module")
def model(stored_run):
    return sut.load(stored_run)


@pytest.fixture(scope="module")
def made(stored_run):
    return report_on(stored_run, **OPTIONS)


# Traces


@pytest.mark.slow
def test_a_trace_holds_what_the_model_did(model):
    trace, blank = model.trace([PAIR, " "], threshold=0.6)
    ids = np.array([model.task.encode(PAIR)])
    plain = select_kernels("reference")
    stack = jax.jit(lambda module: module.encode(ids, threshold=0.6, kernels=plain))(model.module)
    found, choices = trace.stacks["encoder"], stack.routing["feed_forward"]
    live = np.asarray(stack.remaining[:, 0] > 0)
    assert found.tokens == ["<start>", "and", "a", "not", "b", "<sep>", "a"]
    assert not live.all()
    np.testing.assert_array_equal(found.depths, live.sum(0))
    np.testing.assert_allclose(found.remaining, stack.remaining[:, 0], atol=1e-5)
    np.testing.assert_allclose(found.gates["feed_forward"], choices.gates[:, 0], atol=1e-5)
    experts = np.where(live[..., None], choices.chosen[:, 0], NO_EXPERT)
    np.testing.assert_array_equal(found.experts["feed_forward"], experts)
    assert (blank.output, blank.stacks) == ("", {})

    lines = [PAIR], model.encode([PAIR])
    usage = model.trace_answers(*lines, model.answer(lines[1], 0.6), 0.6).usage["encoder"]
    pool = Pool.of([trace], "encoder", np.zeros(1))
    summary = summarise_router(pool, "feed_forward", usage["feed_forward"])
    expected = -mim(stack.usage["feed_forward"])
    assert summary["mutual_information"] == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.slow
def test_an_untied_router_serves_its_own_step_alone(tmp_path, refused):
    settings = ["model.halting=false", "model.tied=false", "model.steps=2"]
    (trace,) = sut.load(export_untrained(tmp_path / "run", TINY, *settings)).trace([PAIR])
    ran = {
        r: (x != NO_EXPERT).any((1, 2)).tolist() for r, x in trace.stacks["encoder"].experts.items()
    }
    assert ran == {"0/feed_forward": [True, False], "1/feed_forward": [False, True]}
    assert "model.halting=false" in refused("sweep", tmp_path / "run")


@pytest.mark.slow
def test_predict_writes_each_depth_beneath_its_token(stored_run, model, command):
    (expected,) = model.explain([PAIR])
    result = command("predict", stored_run, "--depths", stdin=PAIR.encode())
    output, tokens, depths, _ = result.out.splitlines()
    assert (output, tokens.split()[1:]) == (expected.output, expected.tokens)
    starts = [word.start() for word in re.finditer(r"\S+", tokens)][1:]
    assert [int(depths[start]) for start in starts] == expected.depths


def test_shading_colours_by_depth_and_obeys_no_token(monkeypatch, capsys):
    stack = StackTrace(["[red]", "\x1b[2J"], np.array([1, 2]), np.ones((2, 2)), {}, {})
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    print_depths(Trace("", "\x1b]0;title\a", 1, {"encoder": stack}))
    out = capsys.readouterr().out
    assert len(set(re.findall(r"48;5;(\d+)m", out))) == 2
    plain = re.sub(r"\x1b\[[\d;]*m", "", out)
    assert plain.splitlines()[:2] == ["\\x1b]0;title\\x07", "encoder  [red] \\x1b[2J"]


@given(st.text(st.characters()))
def test_printable_text_is_safe_in_xml_and_otherwise_unchanged(text):
    node = ElementTree.Element("text")
    node.text = shown = printable(text)
    assert (ElementTree.fromstring(ElementTree.tostring(node)).text or "") == shown
    assert shown == text or not text.isprintable()


# Numbers and figures


@pytest.mark.slow
def test_the_numbers_drawn_are_those_of_eval_and_sweep(made, model, monkeypatch):
    (run,) = made.runs
    evaluated = {name: e.scores for name, e in model.evaluate(OPTIONS["splits"], 24).items()}
    for name, scores in evaluated.items():
        assert all(run["splits"][name][key] == scores[key] for key in scores.keys() - {"seconds"})

    monkeypatch.setattr(sweeping, "MAX_PASSES", 1)
    swept = sweeping.sweep(model, [0.3, 0.7, 0.999], OPTIONS["splits"], 24).splits
    trade_off, scores = Figure().subplots(2)
    drawing.plot_trade_off(trade_off, made.runs)
    curves = [[[p["macs_saved"], p["accuracy"]] for p in points] for points in swept.values()]
    assert [line.get_xydata().tolist() for line in trade_off.lines] == curves
    drawing.plot_scores(scores, made.runs)
    expected = [[n, evaluated[f"test{n}"]["accuracy"]] for n in (2, 3)]
    assert scores.lines[0].get_xydata().tolist() == expected


@pytest.mark.slow
def test_one_program_answers_and_traces_as_two_do(made, model):
    (run,), (found,) = made.runs, made._findings
    lines = [example.traces[0].input for example in found.examples]
    for example, expected in zip(found.examples, model.trace(lines, 0.7), strict=True):
        trace = example.traces[run["thresholds"].index(0.7)]
        assert (trace.output, trace.first_stack.tokens) == (
            expected.output,
            expected.first_stack.tokens,
        )
        ours, theirs = (x.first_stack._replace(tokens=[]) for x in (trace, expected))
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), ours, theirs)


@pytest.mark.slow
def test_labels_name_the_bend_and_touch_no_curve_or_label(made):
    bent = [(0.1, 0.62, 0.91), (0.2, 0.57, 0.94), (0.3, 0.53, 0.99), (0.4, 0.51, 0.997)]
    bent += [(0.5, 0.49, 0.998), (0.6, 0.47, 0.998), (0.999, 0.28, 0.998), (1, 0, 0.998)]
    points = [{"threshold": t, "macs_saved": x, "accuracy": y} for t, x, y in bent]
    run = made.runs[0] | {"sweep": {"split": "valid", "points": points}}
    del run["about"]  # As in the numbers of the first release.
    ax = Figure((4.2, 3), layout="constrained").subplots()
    drawing.plot_trade_off(ax, [run])
    FigureCanvasAgg(ax.figure).draw()
    boxes = {x.get_text(): x.get_window_extent() for x in ax.texts if x.get_visible()}
    assert boxes.keys() >= {"0.1", "0.3", "0.4", "0.999", "1"}
    curve = ax.transData.transform(ax.lines[0].get_path().interpolated(200).vertices)
    anchors = ax.transData.transform([(x, y) for _, x, y in bent])
    for text, box in boxes.items():
        assert bent[np.linalg.norm(anchors - box.corners().mean(0), axis=1).argmin()][0] == float(
            text
        )
        assert (box.count_contains(curve), box.count_overlaps(list(boxes.values()))) == (0, 1)


def test_the_harder_splits_are_the_middle_and_the_hardest():
    levels = {"valid": np.array([1, 3, 5])} | {f"test{n}": np.array([n]) for n in range(12, 0, -1)}
    assert harder_splits(levels, most_in_training=6) == ["test9", "test12"]
    assert harder_splits(levels, None) == ["test8", "test12"]
    assert harder_splits({"valid": np.array([10, 20]), "test": np.array([16])}, None) == []


def test_a_thinned_split_keeps_its_share_of_errors():
    wrong = np.random.default_rng(0).permutation(500) < 132
    stack = StackTrace(["x"], np.array([1]), np.ones((1, 1)), {}, {})
    traces = [Trace("", "yes", 1, {"encoder": stack})] * 500
    split = Split("test", 900, [""] * 500, ["no" if x else "yes" for x in wrong], [[1]] * 500)
    assert Counter(thinned(split, traces, Task()).references) == {"no": 33, "yes": 92}


@pytest.mark.parametrize("preset", ["logic-quick", "connectivity", "a5", "copy"])
def test_a_generated_task_places_its_inputs_and_judges_its_answers(preset):
    task = make_task(load_config(preset, ["data.generated_pairs=1000", "data.generated_tests=2"]))
    described = task.describe()
    assert described.title and described.summary and described.splits["valid"]
    split, level = list(described.difficulty.of_splits.items())[:4][-1]
    inputs, references, _ = task.held_out(split)
    assert set(map(described.difficulty.of, inputs)) == {level}
    assert not task.judge(references[0], references[0]).wrong
    assert task.judge("", references[0]).wrong


def test_a_passage_joins_bytes_into_characters_and_keeps_its_lines():
    tokens = ["▁caf", "<0xC3>", "<0xA9>", "<0x0A>", "↵", "\x1b"]
    assert browser_data.as_passage(tokens) == [" caf", "", "é", "↵\n", "↵\n", "\\x1b"]


@pytest.mark.slow
def test_the_command_writes_a_page_figures_and_numbers(stored_run, command, tmp_path):
    page, folder = tmp_path / "new" / "page.html", tmp_path / "figures"
    options = ["model.threshold=0.6", "--split=test3", "--limit=8", "--json"]
    scores = json.loads(command("eval", stored_run, *options).out)["splits"]["test3"]
    options += ["--thresholds=1", f"--out={page}", f"--figures={folder}", f"--input={PAIR}"]
    result = command("report", stored_run, *options)
    assert re.findall(r"\[(\d)/3\] run: ", result.err) == ["1", "2", "3"]
    (run,) = json.loads(result.out)["runs"]
    assert json.loads((folder / "numbers.json").read_text()) == {"runs": [run]}
    depth = run["depth"]["encoder"]
    assert [(x["difficulty"], x["mean"]) for x in depth["by_difficulty"]] == [
        (3, scores["mean_depth"])
    ]
    assert sum(depth["live_share"]) == pytest.approx(scores["mean_depth"])
    assert [trace["input"] for trace in run["traces"]] == [PAIR]
    for name in ("halting-map-1", "trade-off-time", "tokens-encoder-feed-forward", "training-loss"):
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    html = page.read_text(encoding="utf-8")
    assert "Large splits are sampled: 8 evenly" in html
    written = b"".join(path.read_bytes() for path in [page, *folder.iterdir()])
    assert bytes(stored_run.parent) not in written
    assert f"8 of {run['splits']['test3']['size']}" in html


def routed(tokens, chosen, gates):
    """The summary of a router with three experts."""
    depths = (chosen != NO_EXPERT).any(2).sum(0)
    stack = StackTrace(list(tokens), depths, np.ones(chosen.shape[:2]), {"r": chosen}, {"r": gates})
    pool = Pool.of([Trace("", "", 1, {"encoder": stack})], "encoder", np.array([7]))
    usage = Usage(np.ones(1), np.array([[0.5, 0.5, 0]]), np.zeros(1), np.zeros((1, 3)))
    return summarise_router(pool, "r", usage)


def test_a_token_counts_for_an_expert_by_its_gate():
    found = routed("xy", np.array([[[0, 1], [1, 2]]]), np.array([[[0.99, 0.01], [0.7, 0.3]]]))
    particular = [[(x["token"], x["share"]) for x in row] for row in found["particular_tokens"]]
    assert particular == [[("x", 0.99)], [("y", 0.7)], [("y", 0.3)]]


def test_tokens_that_tie_with_the_fifth_are_listed_or_counted():
    chosen = np.repeat([0, 1], [7, 23])[None, :, None]
    gates = np.where(np.arange(30) == 6, 0.9, 1)[None, :, None]
    found = routed(map(str, range(30)), chosen, gates)
    assert list(map(len, found["particular_tokens"])) == [6, 20, 0]
    assert found["unlisted_ties"] == [0, 3, 0]
    drawing.plot_particular_tokens(ax := Figure().subplots(), {"routers": {"r": found}}, "r")
    assert [x.get_text() for x in ax.texts if "tied" in x.get_text()] == ["+1 tied", "+18 tied"]


@pytest.mark.parametrize(
    ("preset", "words"),
    [
        ("logic-paper", ""),
        ("logic", "a compact notation"),
        ("logic-pretrained", "hints in training and no ACT loss"),
        ("logic-unaided", "crossed pairs in training, a siamese encoder and geometric attention"),
    ],
)
def test_departures_from_the_paper_are_named(preset, words):
    run = {"config": shared_settings(load_config(preset)), "routers": ["one"], "halting": True}
    assert departures(run) == words


@pytest.mark.slow
def test_time_saved_has_its_range_over_the_passes(made, model, monkeypatch):
    split = model.read_splits(["valid"], 24)["valid"]
    answers, seconds = next(model.answer_split(split)), iter([5, 10, 8, 10, 12, 20])
    monkeypatch.setattr(
        type(model), "answer_split", lambda *_: [answers._replace(seconds=next(seconds))]
    )
    monkeypatch.setattr(type(model), "score_answers", score_with_time(made.runs[0]))
    points = sweeping.sweep_split(model, split, [0.5, 1], print, min_passes=3)
    assert [row[-2] for row in tables.sweep(made.runs[0], points).rows] == [
        "20% (20% to 50%)",
        "0%",
    ]
    run = made.runs[0] | {"threshold": 1, "sweep": {"split": "valid", "points": points}}
    drawing.plot_trade_off(ax := Figure().subplots(), [run], "time")
    assert ax.collections[0].get_segments()[0][:, 0] == pytest.approx([0.2, 0.5])


def score_with_time(run):
    scores = run["splits"]["valid"]
    return lambda _, split, answers: mock.Mock(scores=scores | {"seconds": answers[0].seconds})


@pytest.mark.slow
def test_scores_say_how_many_inputs_training_had(made):
    valid = made.runs[0]["splits"]["valid"]
    counts = {"valid": 3, "test2": 0, "test3": None}
    splits = {name: valid | {"seen_in_training": n} for name, n in counts.items()}
    table = tables.scores(run := made.runs[0] | {"splits": splits})
    (column,) = (n for n, heading in enumerate(table.headings) if heading == "seen in training")
    assert [row[column] for row in table.rows] == ["3", "0", "unknown"]
    assert headline(run)[0].note.endswith("3 of 24 seen in training")


def test_a_path_becomes_a_name_and_a_hash_of_the_content(tmp_path):
    for name in ("a.en", "a.de", "b.en.gz", "b.de", "pieces.model"):
        (tmp_path / name).write_text(name)
    paths = [f"data.train={tmp_path}/a,file://{tmp_path}/b", f"data.valid={tmp_path}/gone"]
    paths += [f"data.vocabulary={tmp_path}/pieces.model", f"data.cache={tmp_path}"]
    config = load_config(TINY_TRANSLATION, [*paths, f"train.init_from={tmp_path}"])
    with mock.patch.dict("os.environ", XDG_CACHE_HOME=str(tmp_path.parent / "cache")):
        found = shared_settings(config)

    def hashed(*names):
        return ", ".join(f"{x} (sha256 {sha256(x.encode()).hexdigest()[:16]})" for x in names)

    assert found["data.train"] == hashed("a.en", "a.de", "b.en.gz", "b.de")
    assert found["data.vocabulary"] == hashed("pieces.model")
    assert (found["data.valid"], found["data.cache"]) == ("gone", tmp_path.name)
    assert re.fullmatch(rf"{tmp_path.name} \(sha256 \w{{16}}\)", found["train.init_from"])
    assert without_paths({"x": [f"from {tmp_path}/gone"]}, config) == {"x": ["from gone"]}


def test_runs_are_told_apart_by_at_most_one_folder():
    assert run_names(["/home/ann/a", "gs://bucket/b"]) == ["a", "b"]
    assert run_names(["/home/ann/x/a", "/home/ann/y/a"]) == ["x/a", "y/a"]
    assert run_names(["/home/ann/x/a", "/x/a"]) == ["a (1)", "a (2)"]


def test_load_dead_experts_and_particular_tokens():
    chosen = np.array([[0, 1, 1], [0, NO_EXPERT, 0]])[..., None]
    found = routed("xyy", chosen, 1.0 * (chosen != NO_EXPERT))
    assert found["load_by_step"] == [[1 / 3, 2 / 3, 0], [1, 0, 0]]
    assert (found["difficulties"], found["load_by_difficulty"]) == ([7], [[0.6, 0.4, 0]])
    assert found["dead"] == [2]
    assert found["mutual_information"] == pytest.approx(np.log(2))
    particular = [[(x["token"], x["share"]) for x in row] for row in found["particular_tokens"]]
    assert particular == [[("x", 1)], [("y", 2 / 3)], []]


def test_the_paper_is_quoted_only_for_its_own_test_sets():
    def published(split, preset, *settings):
        return make_task(load_config(preset, settings)).published(split)

    found = published("test12", "logic", "data.path=logic")
    assert (found.size, found.scores["SUT"]) == (853, 0.81)
    assert published("test12", "logic") is None
    assert published("test12", "logic", "data.path=logic", "data.split=B") is None
    assert published("test", "cfq-small", "data.path=mcd2").scores["UT"] == 0.486
    assert "compound" in published("test", "wmt14-base").metric
    assert published("test", "wmt14-base", "data.source_lang=de", "data.target_lang=en") is None


def test_a_long_history_is_thinned_and_keeps_its_last_whole_line(tmp_path):
    lines = [json.dumps({"update": n, "loss": 1 / n}) for n in range(1, 1201)]
    (path := tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"upda']))
    assert read_history(path)["loss"]["updates"] == list(range(3, 1201, 3))


@pytest.mark.slow
def test_examples_give_way_to_the_size_of_the_page(made, monkeypatch):
    (everything,) = browser_data.browser_data(made._findings)["runs"]
    monkeypatch.setattr(browser_data, "MAX_BYTES", len("".join(everything["examples"][:3])))
    (cut,) = browser_data.browser_data(made._findings)["runs"]
    assert cut["examples"] == everything["examples"][:3] != everything["examples"]


def test_mistakes_are_refused_before_anything_is_run_or_written(refused, tmp_path):
    run = restored("logic", tmp_path / "stored") / "run"
    (page := tmp_path / "page.html").write_text("kept")

    def message(*arguments):
        return refused("report", run, f"--out={page}", *arguments)

    assert "End it with .html" in message(f"--out={run / 'config.yaml'}")
    assert "cannot write" in message(f"--figures={page}")
    assert "Add --figures" in message("--format=png")
    assert "given twice" in message(run)
    assert "is not a run" in message(tmp_path / "missing")
    assert "--input, line 1: 'a' is not two formulas" in message("--input=a")
    assert "is blank" in message("--input= ")
    (run / "metrics.jsonl").write_text("[]\n")
    assert "metrics.jsonl is damaged" in message()
    assert page.read_text() == "kept"
