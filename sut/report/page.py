"""Filling in `assets/report.html`, which makes one file that asks for no other."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sut import __version__
from sut.printable import printable
from sut.report.browsing import browser_data
from sut.report.figures import page_charts
from sut.report.study import Findings
from sut.report.style import METRICS, line_style, router_title
from sut.report.subjects import LEAST_CHRF


def render_page(findings: Sequence[Findings]) -> str:
    runs = [found.numbers for found in findings]
    sections: dict[str, list[dict[str, str]]] = {}
    for name, (section, picture, title) in page_charts(runs).items():
        source = f"data:image/svg+xml;base64,{_base64(picture.render('svg'))}"
        sections.setdefault(section, []).append({"name": name, "title": title, "source": source})

    environment = Environment(
        loader=PackageLoader("sut.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_without_controls,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"router_title": router_title, "si": _with_prefix}
    script = _asset("report.js")
    splits = [split for run in runs for split in run["splits"].values()]
    costs = [next(iter(run["splits"].values())) for run in runs]
    return environment.get_template("report.html").render(
        runs=runs,
        colours=[line_style(number)["color"] for number in range(len(runs))],
        charts=sections,
        costs=costs,
        components={part: None for c in costs for part, n in c["macs_by_component"].items() if n},
        compared=any(split["paper"] for split in splits),
        sampled=next((s["examples"] for s in splits if s["examples"] < s["size"]), None),
        differing=[key for key in runs[0]["config"] if len({r["config"][key] for r in runs}) > 1],
        browser=browser_data(findings),
        metrics=METRICS,
        least_chrf=LEAST_CHRF,
        version=__version__,
        style=_asset("report.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _asset(name: str) -> Markup:
    return Markup(files("sut.report").joinpath("assets", name).read_text(encoding="utf-8"))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _without_controls(value: Any) -> Any:
    return printable(value) if type(value) is str and not value.isprintable() else value


def _with_prefix(number: float) -> str:
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * size:
            return f"{number / size:#.3g}".rstrip(".") + prefix
    return f"{number:.0f}"
