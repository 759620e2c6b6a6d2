"""Each kind of report page, in a browser."""

import base64
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sut.config import registry
from sut.model.halting.rules import PonderNet
from sut.parts import Description, Difficulty, StickBreaking, WordTask, register
from sut.report import Report, figures
from tests.reports import export_untrained, report_on
from tests.support import TINY, TINY_TRANSLATION, write_parallel

pytestmark = pytest.mark.slow

AWKWARD = ["<", "</script>", "$x$", "&amp;"]
NAME = "_<img src=x> $\\nonsense$ {{ 1 }}"
TEXT = "To be, or <not> to be:\nthat is the question.\n"
SMALL = ["model.width=16", "model.steps=3", "model.attention.heads=2", "eval.batch_tokens=256"]
FEW = {"limit": 8, "thresholds": [0.3], "examples": 3}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True}

# Those that stick out of the screen, or hold more than they show.
CUT_OFF = """() => [...document.body.querySelectorAll("*")].filter((x) => {
  const { left, right } = x.getBoundingClientRect();
  const clips = getComputedStyle(x).overflowX !== "visible" && x.scrollWidth > x.clientWidth + 1;
  return x.checkVisibility() && (left < 0 || right > 390 || clips);
}).map((x) => x.outerHTML.slice(0, 80))"""


# Whether the top of what has the focus, or of its chosen cell, is on the screen and uncovered.
IN_SIGHT = """() => {
  const own = document.activeElement.querySelector(".chosen") ?? document.activeElement;
  const { left, top, width } = own.getClientRects()[0];
  return own.contains(document.elementFromPoint(left + width / 2, top + 3));
}"""


class Reverse(WordTask):
    """A tagger with a metric that should be low, and markup in all that it says."""

    metric, points_per_unit = "slips", -1

    def pairs(self, split):
        lengths = range(1, 9) if split == "test" else range(1, 4)
        words = [list(np.random.default_rng(n).choice(AWKWARD, n)) for n in lengths]
        return [(" ".join(x), " ".join(x[::-1])) for x in [*words, AWKWARD]]

    def score(self, outputs, references):
        slips = [a != b for a, b in zip(outputs, references, strict=True)]
        return {"slips": sum(slips), NAME: 0.25}

    def describe(self):
        scale = Difficulty(NAME, lambda line: len(line) / 7)
        return Description(
            summary=NAME, labels={"<": NAME}, token_types={NAME: "<"}, difficulty=scale
        )


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """The shipped model, and one with neither halting nor experts."""
    settings = ["model.halting=false", "model.feed_forward.experts=1", "model.feed_forward.top_k=1"]
    plain = export_untrained(tmp_path_factory.mktemp("plain") / NAME, TINY, *settings)
    fewer = ["data.generated_pairs=4000", "eval.batch_tokens=512"]
    options = {"limit": 10, "thresholds": [0.1, 0.5], "examples": 30}
    return report_on("logic-pretrained", plain, overrides=fewer, **options)


@pytest.fixture(scope="module")
def logic(comparison):
    return Report(comparison._findings[:1])


@pytest.fixture(scope="module")
def dead(tmp_path_factory):
    """Its last expert is never chosen."""
    run = export_untrained(tmp_path_factory.mktemp("dead") / "run", TINY, "model.threshold=0.6")
    weights = load_file(path := run / "weights.safetensors")
    (kernel,) = (x for name, x in weights.items() if "router" in name and x.shape[-1] == 4)
    kernel[:, 1:] = 0  # The earlier experts win a tie.
    save_file(weights, path)
    return report_on(run, splits=["valid"], **FEW)


@pytest.fixture(scope="module")
def translation(tmp_path_factory):
    """Its vocabulary holds each awkward string as one token."""
    folder = tmp_path_factory.mktemp("translation")
    lines = [" ".join(np.random.default_rng(n).permutation(AWKWARD)) for n in range(6)]
    files = write_parallel(folder / "pairs", [(line, line) for line in lines])
    settings = [f"data.{split}={files}" for split in ("train", "valid")]
    settings += [f"data.cache={folder}", "data.tokenizer=word", "model.feed_forward.experts=2"]
    settings += ["decode.length_ratio=0", "decode.length_extra=5"]
    run = export_untrained(folder / "run", TINY_TRANSLATION, *settings, *SMALL)
    options = {"thresholds": [], "inputs": [lines[0]]}
    return report_on(run, overrides=["model.threshold=0.6"], **options)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "text.txt").write_text(TEXT * 20)
    settings = [f"data.train={folder}/text.txt", f"data.cache={folder}", "model.threshold=0.6"]
    settings += [f"data.block_size={len(TEXT)}", "model.halting_rule=act"]
    return report_on(export_untrained(folder / "run", "text-small", *settings, *SMALL), **FEW)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A user's task, under the convergence rule and under a user's rule with its own settings."""
    folder = tmp_path_factory.mktemp("own")
    (config := folder / "config.yaml").write_text(
        "{data: {task: reverse}, model: {layout: tagger}}"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registered", {kind: {} for kind in registry.BUILT_IN})
        register("reverse")(Reverse)
        register("mine")(type("Mine", (StickBreaking,), {"Settings": PonderNet.Settings}))
        runs = [
            export_untrained(folder / rule, config, f"model.halting_rule={rule}", *SMALL)
            for rule in ("convergence", "mine")
        ]
        return report_on(*runs, **FEW)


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
    """Fails the test if a page reports an error or asks for anything."""
    path, pages, faults = tmp_path / "page.html", [], []
    own = ("data:", "blob:", path.as_uri())

    def open_(html, address="", **device):
        page = browser.new_page(**device or {"viewport": {"width": 1280, "height": 800}})
        pages.append(page)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri() + address)
        page.frames[-1].wait_for_selector(".token")
        return page

    yield open_
    for page in pages:
        page.close()
    assert faults == []


def drawn_depths(page):
    count = "columns => columns.map(column => column.querySelectorAll('.live').length)"
    return page.locator(".token").evaluate_all(count)


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.innerText")


def view(page):
    values = [page.input_value(f"#{name}") for name in ("run", "example", "threshold", "order")]
    return [*values, page.is_checked("#errors"), page.inner_text("#facts"), drawn_depths(page)]


def chart_texts(report, name):
    source = re.search(f'id="{name}".*?base64,(.*?)"', report.html, re.DOTALL)[1]
    return svg_texts(base64.b64decode(source))


def svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_the_first_screen_says_what_it_shows_and_holds_a_whole_map(open_page, logic):
    page, (run,) = open_page(logic.html), logic.runs
    header = " ".join(page.inner_text("header").split())
    for words in ("Sparse Universal Transformer", "multiply-accumulates", "propositional logic"):
        assert words in header
    assert f"accuracy on test12 12+ operators {run['splits']['test12']['accuracy']:.1%}" in header
    assert "Unlike the paper's, this model has hints in training and no ACT loss." in header
    assert page.locator(".labels dt").all_inner_texts() == list("=<>^|v#")
    assert "prefix notation" in page.inner_text("#token-note")
    assert page.locator(".token").first.locator(".cell").count() == 16
    assert page.evaluate("document.querySelector('#stacks').getBoundingClientRect().bottom") < 800


@pytest.mark.parametrize("kind", ["logic", "translation"])
def test_saved_by_halting_is_one_number(open_page, kind, request):
    report = request.getfixturevalue(kind)
    page, (run,) = open_page(report.html), report.runs
    point = run["sweep"]["points"][run["thresholds"].index(run["threshold"])]
    saved = f"{point['macs_saved']:z.0%}".replace("-", "−")
    assert page.inner_text(".headline div:has-text('saved by halting') dd") == saved
    assert page.inner_text("#effect").endswith(f", {saved} of MACs saved by halting")
    assert any(x.endswith(f", {saved} saved by halting") for x in chart_texts(report, "savings"))


def test_the_trade_off_shows_harder_splits(logic, comparison):
    assert {"test9 (9 operators)", "test12 (12+ operators)"} < {
        *chart_texts(logic, "trade-off-macs")
    }
    assert "Score against MACs saved on test12" in comparison.html
    assert NAME in chart_texts(comparison, "trade-off-macs-3")


def test_the_controls_show_what_the_model_did(open_page, comparison):
    page, (run, examples, _) = open_page(comparison.html), comparison._findings[0]
    assert page.inner_text("h1").startswith(f"logic-pretrained, {NAME}")
    page.click("#next")
    assert page.inner_text("#position") == "2 of 30"
    for position, point in enumerate(run["sweep"]["points"]):
        page.fill("#threshold", str(position))
        assert page.inner_text("#threshold-value") == f"{point['threshold']:g}"
        assert f"accuracy {point['accuracy']:.1%}" in page.inner_text("#effect")
        assert drawn_depths(page) == examples[1].traces[position].first_stack.depths.tolist()

    page.select_option("#run", index=1)
    assert page.is_hidden("#threshold")
    assert drawn_depths(page) == [3] * len(examples[1].traces[0].first_stack.tokens)
    page.select_option("#run", index=0)
    for order, sign in [("deepest", -1), ("shallowest", 1)]:
        page.select_option("#order", order)
        options = page.locator("#example option").all_inner_texts()
        depths = [sign * float(re.search(r"depth (\S+)", x)[1]) for x in options]
        assert depths == sorted(depths) != sorted(depths, reverse=True)
    page.select_option("#order", "longest")
    assert page.input_value("#example") == "1"


def test_an_error_stays_when_the_threshold_puts_it_right(open_page, logic):
    page, examples = open_page(logic.html), logic._findings[0].examples
    wrong = [n for n, example in enumerate(examples) if example.verdicts[0].wrong]
    cured = next(n for n in wrong if not examples[n].verdicts[2].wrong)
    page.fill("#threshold", "0")
    page.check("#errors")
    assert page.locator("#example option").count() == len(wrong) < len(examples)
    page.select_option("#example", str(cured))
    before = view(page)
    page.fill("#threshold", "2")
    assert (page.input_value("#example"), page.inner_text(".verdict")) == (str(cured), "right")
    page.fill("#threshold", "0")
    assert view(page) == before


def test_back_and_a_shared_link_restore_the_view(open_page, comparison):
    page = open_page(comparison.html)
    start = view(page)
    page.select_option("#order", "deepest")
    page.fill("#threshold", "0")
    page.check("#errors")
    page.click("#next")
    chosen = view(page)
    page.click("nav >> text=Cost")
    shared = open_page(comparison.html, "#" + page.url.partition("#")[2])
    assert view(shared) == chosen != start
    assert 0 <= shared.locator("#cost").bounding_box()["y"] < 100
    page.select_option("#run", index=1)
    page.go_back()
    assert view(page) == chosen
    for _ in range(5):
        page.go_back()
    assert view(page) == start
    nonsense = "#run=9&example=-1&threshold=x&order=constructor&section=data"
    assert view(open_page(comparison.html, nonsense)) == start


def test_the_keyboard_reads_a_cell_and_keeps_its_place(open_page, logic):
    page, (_, examples, _) = open_page(logic.html), logic._findings[0]
    stack = examples[0].traces[2].first_stack
    page.focus("#threshold")
    for key in ("Tab", "ArrowRight", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    name, step, *routers = page.inner_text("#reading").split("\n")
    assert name == f"{stack.tokens[1]} (token 2)"
    assert step == f"step 3 of {stack.depths[1]}, remaining mass {stack.remaining[2, 1]:.3g}"
    expert, gate = stack.experts["feed_forward"][2, 1, 0], stack.gates["feed_forward"][2, 1, 0]
    assert routers[-1].startswith(f"feed-forward experts: {expert} ({gate:.0%})")
    page.keyboard.press("Escape")
    assert page.locator(".chosen, #reading.filled").count() == 0
    page.keyboard.press("Tab")  # The whole map was one stop.
    assert focused(page).startswith("The numbers on valid")

    page.press("nav >> text=Experts", "Enter")
    assert focused(page) == "Experts"
    page.keyboard.press("Tab")
    assert focused(page).startswith("encoder self-attention")
    page.select_option("#example", index=28)
    page.focus("#next")
    for _ in range(2):
        page.keyboard.press("Enter")
    assert (page.inner_text("#position"), focused(page)) == ("30 of 30", "next")


@pytest.mark.parametrize(("kind", "width"), [("comparison", 1280), ("text", 800), ("dead", 390)])
def test_nothing_covers_what_has_the_focus(open_page, kind, width, request):
    page = open_page(request.getfixturevalue(kind).html, viewport={"width": width, "height": 500})
    page.locator("summary").last.focus()
    while page.evaluate("!document.activeElement.closest('nav')"):
        assert page.evaluate(IN_SIGHT), focused(page)
        # The next one back is already on the screen, but beneath the bar.
        page.evaluate("scrollBy(0, document.activeElement.getBoundingClientRect().top - 40)")
        page.keyboard.press("Shift+Tab")


@pytest.mark.parametrize("kind", ["comparison", "text", "dead"])
def test_the_slider_keeps_the_chosen_cell(open_page, kind, request):
    report = request.getfixturevalue(kind)
    page, traces = open_page(report.html), report._findings[0].examples[0].traces
    page.locator(".token").nth(2).locator(".cell").nth(2).click()
    for position, trace in enumerate(traces):
        page.fill("#threshold", str(position))
        depth = trace.first_stack.depths[2]
        words = f"step 3 of {depth}" if depth >= 3 else f"step 3: halted after step {depth}"
        assert f"(token 3)\n{words}" in page.inner_text("#reading")
        assert page.locator(".token:nth-child(3) .cell.chosen").count() == 1
    page.click("#next")
    assert page.locator(".chosen").count() == 0


@pytest.mark.parametrize("kind", ["comparison", "text", "dead"])
def test_on_a_phone_a_legend_comes_before_its_map(open_page, kind, request):
    page = open_page(request.getfixturevalue(kind).html, **PHONE)
    for pair in (("#map-legend", ".map"), ("figure .legend", ".load")):
        legend, drawn = (page.locator(x).first.bounding_box() for x in pair)
        assert legend["y"] + legend["height"] <= drawn["y"]


def test_a_dead_expert_is_named_and_has_no_tokens(open_page, dead):
    page = open_page(dead.html)
    assert re.search(r"dead: [\d, ]*3 ·", page.inner_text(".router summary"))
    assert page.inner_text(".tokens tr:last-child:has(td)").split() == ["3", "0.0%"]


def test_a_tapped_cell_stays_readable_and_in_its_panel(open_page, logic):
    page = open_page(logic.html, **PHONE)
    page.locator(".token").nth(1).locator(".cell").nth(4).tap()
    page.dispatch_event(".map", "pointerleave")
    assert "(token 2)\nstep 5 of" in page.inner_text("#reading")
    cell, reading = (page.locator(x).bounding_box() for x in (".chosen", "#reading"))
    assert 0 < cell["y"] + cell["height"] <= reading["y"] <= 844 - reading["height"]
    page.tap("nav >> text=Scores")
    assert page.locator("#reading").bounding_box()["y"] < 0


@pytest.mark.parametrize("kind", ["logic", "comparison", "translation", "text", "own"])
def test_nothing_is_cut_off_on_a_phone(open_page, kind, request):
    page = open_page(request.getfixturevalue(kind).html, **PHONE)
    page.evaluate("document.querySelectorAll('details').forEach((x) => (x.open = true))")
    assert page.evaluate(CUT_OFF) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert len(page.inner_text("#example option:checked")) < 35


def test_a_model_without_halting_or_experts_has_a_shorter_page(open_page, comparison):
    page = open_page(Report(comparison._findings[1:]).html)
    assert page.locator("nav a").all_inner_texts() == ["Examples", "Cost", "Scores", "Config"]
    assert "no experts and no halting" in page.inner_text("header")


def test_a_language_model_shows_a_passage_shaded_by_depth(open_page, text):
    page, (run, examples, _) = open_page(text.html), text._findings[0]
    trace = examples[0].traces[run["thresholds"].index(0.6)]
    words = page.locator(".passage span")
    assert "".join(words.all_text_contents()).replace("↵", "") == f"<s>{trace.input[:-1]}"
    shades = words.evaluate_all("words => words.map((word) => word.style.background)")
    depths = trace.first_stack.depths.tolist()
    assert len({*zip(depths, shades, strict=True)}) == len({*depths}) == len({*shades}) > 1
    words.nth(3).click()
    assert f"(token 4)\nstep {depths[3]} of {depths[3]}" in page.inner_text("#reading")
    assert "adaptive computation time" in page.inner_text("#explanation")
    assert "bits per character on valid" in page.inner_text(".headline")
    assert page.is_hidden("#errors")


def test_a_users_task_and_rules_are_shown_in_their_own_words(open_page, own):
    page = open_page(own.html)
    assert f"The task: reverse. {NAME} A lower score is better." in page.inner_text("header")
    assert page.inner_text(".labels dd") == NAME
    assert page.locator("#scores thead").first.inner_text().split("\t")[3] == "slips"
    assert {NAME, "other"} < set(chart_texts(own, "depth-by-token-type"))
    assert NAME in chart_texts(own, "depth-by-difficulty")
    assert page.inner_text("#quantity") == "relative movement"
    assert "relative movement" in svg_texts(
        figures.paper_pictures(own._findings)["run1-halting-map-1"].render("svg")
    )
    page.select_option("#run", index=1)
    assert "The halting rule, mine," in page.inner_text("#explanation")
    assert "prior" in page.inner_text("#config details[open]")


def test_a_notebook_shows_a_decoder_with_tokens_as_typed(open_page, translation):
    frame = open_page(f"<meta charset=utf-8>{translation._repr_html_()}").frames[-1]
    encoder, decoder = frame.locator(".map").all()
    assert set(AWKWARD) < set(encoder.locator("code").all_inner_texts())
    assert set(AWKWARD) & set(frame.locator(".chip code").all_text_contents())
    assert set(frame.locator("#facts dd").first.inner_text().split()) == set(AWKWARD)
    assert decoder.locator("code").last.inner_text() == "</s>"
    frame.click("#next")
    assert frame.inner_text(".verdict").startswith("chrF")
    frame.click("nav >> text=Scores")
    assert focused(frame) == "Scores"


def test_a_decoders_traces_repeat_its_search_and_are_drawn_as_typed(translation):
    (run,) = translation.runs
    stacks = run["depth"].values()
    mean = sum(s["mean"] * s["tokens"] for s in stacks) / sum(s["tokens"] for s in stacks)
    assert list(run["depth"]) == ["encoder", "decoder"]
    assert mean == pytest.approx(run["splits"]["valid"]["mean_depth"])
    assert 1 < run["depth"]["decoder"]["mean"] < 3
    pictures = figures.paper_pictures(translation._findings)
    assert set(AWKWARD) <= set(svg_texts(pictures["halting-map-1"]._repr_svg_()))
    assert set(AWKWARD) & set(svg_texts(pictures["tokens-encoder-feed-forward"].render("svg")))
    assert pictures["halting-map-1"].render("png").startswith(b"\x89PNG")
