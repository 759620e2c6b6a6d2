"""Traces, the report's numbers and figures, and its page in a browser."""

import base64
import json
import re
import shutil
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import sut
from sut import report as drawing
from sut.config import DataConfig
from sut.config_files import load_config
from sut.inference import sweep as sweeping
from sut.inference.tracing import NO_EXPERT, StackTrace, Trace
from sut.kernels import select_kernels
from sut.model import Usage
from sut.model.weights import blueprint, weights_of
from sut.printable import printable
from sut.report import Report, browsing, figures
from sut.report.history import read_history
from sut.report.published import published_scores
from sut.report.statistics import Pool, summarise_router
from sut.shading import print_depths
from sut.storage.export_folder import ExportFolder
from sut.tasks import make_task
from sut.training.losses import mim
from tests.support import TINY, TINY_TRANSLATION, randomised, write_parallel

AWKWARD = ["<", "</script>", "$x$", "&amp;"]
NAME = "_<img src=x> $\\nonsense$ {{ 1 }}"
PAIR = "( a ( and ( not b ) ) )\ta"
OPTIONS = {
    "splits": ["valid", "test2", "test3"],
    "limit": 24,
    "thresholds": [0.3, 0.7],
    "examples": 12,
}


@pytest.fixture(scope="module", autouse=True)
def one_pass():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweeping, "MOST_PASSES", 1)
        yield


def export_untrained(folder, preset, *settings):
    config = load_config(preset, [*settings, "model.kernels=reference"])  # Quick to compile.
    task = make_task(config)
    weights = weights_of(randomised(blueprint(config.model, task.symbols)))
    ExportFolder(folder).write(config, task, weights, [0])
    return folder


@pytest.fixture(scope="module")
def model(finished_run):
    return sut.load(finished_run)


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    """Neither halting nor experts."""
    settings = ["model.halting=false", "model.feed_forward.experts=1", "model.feed_forward.top_k=1"]
    return export_untrained(tmp_path_factory.mktemp("plain") / NAME, TINY, *settings)


@pytest.fixture(scope="module")
def comparison(finished_run, plain_run):
    return Report.of(finished_run, plain_run, **OPTIONS)


@pytest.fixture(scope="module")
def text_report(tmp_path_factory):
    """A translation model whose vocabulary holds each awkward string as one token."""
    folder = tmp_path_factory.mktemp("text")
    lines = [" ".join(np.random.default_rng(n).permutation(AWKWARD)) for n in range(6)]
    files = write_parallel(folder / "pairs", [(line, line) for line in lines])
    settings = [f"data.{split}={files}" for split in ("train", "valid")]
    settings += [f"data.cache={folder}", "model.feed_forward.experts=2", "model.steps=3"]
    settings += ["decode.length_ratio=0", "decode.length_extra=5", "eval.batch_tokens=256"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sut.tasks.translation.TranslationTask.PIECES", "word")
        run = export_untrained(folder / "run", TINY_TRANSLATION, *settings)
    return Report.of(
        run, overrides=["model.threshold=0.6"], thresholds=[], inputs=[lines[0] + " >"]
    )


def svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]


# Traces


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


def test_an_untied_router_serves_its_own_step_alone(tmp_path):
    settings = ["model.halting=false", "model.tied=false", "model.steps=2"]
    (trace,) = sut.load(export_untrained(tmp_path / "run", TINY, *settings)).trace([PAIR])
    ran = {
        r: (x != NO_EXPERT).any((1, 2)).tolist() for r, x in trace.stacks["encoder"].experts.items()
    }
    assert ran == {"0/feed_forward": [True, False], "1/feed_forward": [False, True]}


def test_predict_writes_each_depth_beneath_its_token(finished_run, model, command):
    (expected,) = model.explain([PAIR])
    result = command("predict", finished_run, "--depths", stdin=PAIR.encode())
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


def test_the_numbers_drawn_are_those_of_eval_and_sweep(comparison, model):
    run = comparison.runs[0]
    evaluated = {name: e.scores for name, e in model.evaluate(OPTIONS["splits"], 24).items()}
    for name, scores in evaluated.items():
        assert all(run["splits"][name][key] == scores[key] for key in scores.keys() - {"seconds"})

    swept = sweeping.sweep(model, [0.3, 0.7, 0.999], limit=24).splits["valid"]
    trade_off, scores = Figure().subplots(2)
    drawing.plot_trade_off(trade_off, comparison.runs)
    line, level = trade_off.lines
    assert level.get_ydata()[0] == comparison.runs[1]["splits"]["valid"]["accuracy"]
    assert line.get_xydata().tolist() == [[p["macs_saved"], p["accuracy"]] for p in swept]
    drawing.plot_scores(scores, comparison.runs)
    expected = [[n, evaluated[f"test{n}"]["accuracy"]] for n in (2, 3)]
    assert scores.lines[0].get_xydata().tolist() == expected


def test_the_command_writes_a_page_figures_and_numbers(finished_run, command, tmp_path):
    page, folder = tmp_path / "new" / "page.html", tmp_path / "figures"
    options = ["model.threshold=0.6", "--split=test3", "--limit=8", "--json"]
    scores = json.loads(command("eval", finished_run, *options).out)["splits"]["test3"]
    options += ["--thresholds=1", f"--out={page}", f"--figures={folder}", f"--input={PAIR}"]
    result = command("report", finished_run, *options)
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
    assert f"8 of {run['splits']['test3']['size']}" in html


def test_traces_of_a_decoder_repeat_the_search(text_report):
    (run,) = text_report.runs
    stacks = run["depth"].values()
    mean = sum(s["mean"] * s["tokens"] for s in stacks) / sum(s["tokens"] for s in stacks)
    assert list(run["depth"]) == ["encoder", "decoder"]
    assert mean == pytest.approx(run["splits"]["valid"]["mean_depth"])
    assert 1 < run["depth"]["decoder"]["mean"] < 3


def test_load_dead_experts_and_particular_tokens():
    chosen = np.array([[0, 1, 1], [0, NO_EXPERT, 0]])[..., None]
    stack = StackTrace(["x", "y", "y"], np.array([2, 1, 2]), np.ones((2, 3)), {"r": chosen}, {})
    pool = Pool.of([Trace("", "", 1, {"encoder": stack})], "encoder", np.array([7]))
    usage = Usage(np.ones(1), np.array([[0.5, 0.5, 0]]), np.zeros(1), np.zeros((1, 3)))
    found = summarise_router(pool, "r", usage)
    assert found["load_by_step"] == [[1 / 3, 2 / 3, 0], [1, 0, 0]]
    assert (found["difficulties"], found["load_by_difficulty"]) == ([7], [[0.6, 0.4, 0]])
    assert found["dead"] == [2]
    assert found["mutual_information"] == pytest.approx(np.log(2))
    particular = [[(x["token"], x["share"]) for x in row] for row in found["particular_tokens"]]
    assert particular == [[("x", 1)], [("y", 2 / 3)], []]


def test_the_paper_is_quoted_only_for_its_own_test_sets():
    published, wmt = (
        DataConfig(path="logic"),
        {"task": "translation", "dataset": "wmt14_translate/de-en"},
    )
    assert published_scores(published, "test12", 853)["scores"]["SUT"] == 0.81
    assert published_scores(published, "test12", 500) is None
    assert published_scores(DataConfig(), "test12", 853) is None
    assert published_scores(DataConfig(path="logic", split="B"), "test12", 853) is None
    assert (
        published_scores(DataConfig(task="cfq", path="mcd2"), "test", 11_968)["scores"]["UT"]
        == 0.486
    )
    assert "compound" in published_scores(DataConfig(**wmt), "test", 3003)["metric"]
    assert (
        published_scores(DataConfig(**wmt, source_lang="de", target_lang="en"), "test", 3003)
        is None
    )


def test_a_long_history_is_thinned_and_keeps_its_last_whole_line(tmp_path):
    lines = [json.dumps({"update": n, "loss": 1 / n}) for n in range(1, 1201)]
    (path := tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"upda']))
    assert read_history(path)["loss"]["updates"] == list(range(3, 1201, 3))


def test_figures_show_text_as_typed(text_report, comparison):
    pictures = figures.paper_pictures(text_report._findings)
    typed = {f"▁{token}" for token in AWKWARD}
    assert typed | {">"} <= set(svg_texts(pictures["halting-map-1"]._repr_svg_()))
    assert typed & set(svg_texts(pictures["tokens-encoder-feed-forward"].render("svg")))
    assert pictures["halting-map-1"].render("png").startswith(b"\x89PNG")
    for name in ("live-share", "savings"):
        source = re.search(f'id="{name}".*?base64,(.*?)"', comparison.html, re.DOTALL)[1]
        assert NAME in svg_texts(base64.b64decode(source))


def test_examples_give_way_to_the_size_of_the_page(text_report, monkeypatch):
    (everything,) = browsing.browser_data(text_report._findings)["runs"]
    monkeypatch.setattr(browsing, "MOST_BYTES", len("".join(everything["examples"][:3])))
    (cut,) = browsing.browser_data(text_report._findings)["runs"]
    assert cut["examples"] == everything["examples"][:3] != everything["examples"]


def test_a_model_without_halting_or_experts_has_a_page_but_no_sweep(comparison, plain_run, refused):
    page = Report(comparison._findings[1:]).html
    assert re.findall('<section id="(.*?)"', page) == ["maps", "cost", "scores", "config"]
    assert "Halting is off" in page
    assert "model.halting=false" in refused("sweep", plain_run)


def test_mistakes_are_refused_before_anything_is_run_or_written(run, refused, tmp_path):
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


# The page


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


@pytest.fixture
def open_page(browser, tmp_path):
    """Fails the test if the page reports an error or asks for anything."""
    page, path, faults = browser.new_page(), tmp_path / "page.html", []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    own = ("data:", "blob:", path.as_uri())
    page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))

    def open_(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_
    page.close()
    assert faults == []


def drawn_depths(page):
    count = "columns => columns.map(column => column.querySelectorAll('.live').length)"
    return page.locator(".token").evaluate_all(count)


def test_every_control_works(open_page, comparison, model):
    page = open_page(comparison.html)
    page.wait_for_selector(".token")
    assert page.locator("h1").inner_text() == f"run, {NAME}"
    options = page.locator("#example option")

    page.click("#next")
    assert page.inner_text("#position") == "2 of 12"
    page.click("#previous")
    assert page.is_disabled("#previous")
    page.select_option("#example", index=1)
    line = page.locator("#facts dd").first.inner_text().replace("\n", "\t")
    for position, threshold in [(3, 1), (2, 0.999), (1, 0.7), (0, 0.3)]:
        page.fill("#threshold", str(position))
        stack = model.trace([line], threshold)[0].stacks["encoder"]
        assert page.inner_text("#threshold-value") == str(threshold)
        assert drawn_depths(page) == stack.depths.tolist()

    page.locator(".cell.live").first.hover()
    expert, gate = stack.experts["feed_forward"][0, 0, 0], stack.gates["feed_forward"][0, 0, 0]
    assert f"mass 1\nfeed-forward experts: {expert} ({gate:.0%})" in page.inner_text("#tooltip")

    page.select_option("#run", index=1)
    assert page.is_hidden("#threshold")
    assert drawn_depths(page) == [3] * len(stack.tokens)
    page.select_option("#run", index=0)
    page.fill("#threshold", "1")

    for order, sign in [("deepest", -1), ("shallowest", 1)]:
        page.select_option("#order", order)
        depths = [sign * float(re.search(r"depth (\S+)", x)[1]) for x in options.all_inner_texts()]
        assert depths == sorted(depths) != sorted(depths, reverse=True)
    page.select_option("#order", "longest")
    assert len(drawn_depths(page)) >= len(stack.tokens)

    wrong = [text for text in options.all_inner_texts() if text.startswith("✗")]
    page.check("#errors")
    assert options.all_inner_texts() == wrong != []
    assert page.inner_text(".verdict") == "wrong"

    for summary in page.locator("details:not([open]) summary").element_handles():
        summary.click()
    assert page.locator("details:not([open])").count() == 0
    page.click("nav [data-section=cost]")
    assert 0 <= page.locator("#cost").bounding_box()["y"] < 100
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_notebook_shows_the_page_with_tokens_as_typed(open_page, text_report):
    frame = open_page(f"<meta charset=utf-8>{text_report._repr_html_()}").frame_locator("iframe")
    frame.locator(".token").first.wait_for()
    encoder, decoder = frame.locator(".map").all()
    typed = {f"▁{token}" for token in AWKWARD}
    assert typed < set(encoder.locator("code").all_inner_texts())
    assert typed & set(frame.locator(".chip code").all_text_contents())
    assert set(frame.locator("#facts dd").first.inner_text().split()) == {*AWKWARD, ">"}
    assert decoder.locator("code").last.inner_text() == "</s>"
