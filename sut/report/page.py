"""Filling in `assets/report.html`, which makes one file that asks for no other."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sut import __version__
from sut.report import summary, tables
from sut.report.about import score_title
from sut.report.analysis import Findings
from sut.report.browser_data import browser_data
from sut.report.figures import page_charts
from sut.report.model_description import departures
from sut.report.style import HEX_SHADES, line_style, router_title
from sut.system.printable import printable, si_count

_SCRIPTS = ("data.js", "address.js", "maps.js", "controls.js")  # Each may use those before it.
_STYLES = ("page.css", "figures.css", "browser.css")


def render_page(findings: Sequence[Findings]) -> str:
    runs = [found.numbers for found in findings]
    charts: dict[str, list[dict[str, str]]] = {}
    for name, (section, picture, title) in page_charts(runs).items():
        source = f"data:image/svg+xml;base64,{_base64(picture.render('svg'))}"
        charts.setdefault(section, []).append({"name": name, "title": title, "source": source})
    halting = any(run["halting"] for run in runs)
    sections = {
        "steps": "steps" in charts and "Step by step",
        "maps": "Halting maps" if halting else "Examples",
        "depth": halting and "Depth",
        "trade-off": halting and "Trade-off",
        "cost": "Cost",
        "experts": any(run["routers"] for run in runs) and "Experts",
        "scores": "Scores",
        "training": "training" in charts and "Training",
        "config": "Config",
    }
    splits = [split for run in runs for split in run["splits"].values()]
    script = _joined("scripts", _SCRIPTS)
    template = _environment().get_template("report.html")
    return template.render(
        runs=runs,
        first=runs[0],
        several=len(runs) > 1,
        halting=halting,
        sections={name: title for name, title in sections.items() if title},
        charts=charts,
        colours=[line_style(number)["color"] for number in range(len(runs))],
        shades=HEX_SHADES[::10],
        published=next((split["paper"] for split in splits if split["paper"]), None),
        sampled=next((s["examples"] for s in splits if s["examples"] < s["size"]), None),
        browser=browser_data(findings),
        version=__version__,
        style=_joined("styles", _STYLES),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("sut.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_without_controls,
        lstrip_blocks=True,
    )
    environment.globals.update(
        departures=departures,
        headline=summary.headline,
        percent=summary.percent,
        router_title=router_title,
        score_title=score_title,
        shade=lambda share: HEX_SHADES[round(share * (len(HEX_SHADES) - 1))],
        si_count=si_count,
        split_title=summary.split_title,
        swept=summary.swept,
        tables=tables,
        task_scores=summary.task_scores,
    )
    return environment


def _joined(folder: str, names: Sequence[str]) -> Markup:
    assets = files("sut.report") / "assets" / folder
    return Markup("\n".join((assets / name).read_text(encoding="utf-8") for name in names))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _without_controls(value: Any) -> Any:
    return printable(value) if type(value) is str and not value.isprintable() else value
