"""A report on one run or several, and the files that it becomes."""

import gc
import html
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from sut.defaults import FIGURE_FORMATS, REPORT_EXAMPLES, REPORT_LIMIT, THRESHOLDS
from sut.errors import UserError, quote
from sut.inference.trained import check_threshold
from sut.report.analysis import Analysis, Findings
from sut.report.figures import paper_pictures
from sut.report.page import render_page
from sut.report.privacy import run_names
from sut.report.progress import Progress
from sut.storage.inputs import Inputs
from sut.system.files import Location, local_path, write_output


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Data and traces are very many small objects, which the collector would search in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Report:
    """A notebook shows its page inline."""

    def __init__(self, findings: Sequence[Findings], sources: Inputs | None = None) -> None:
        self._findings, self._sources = findings, sources or Inputs()
        self.runs = [found.numbers for found in findings]  # What the plot functions take.

    @classmethod
    @_without_collecting()
    def of(
        cls,
        *runs: Location,
        overrides: Sequence[str] = (),
        splits: Sequence[str] = (),
        limit: int | None = REPORT_LIMIT,
        thresholds: Sequence[float] = THRESHOLDS,
        examples: int = REPORT_EXAMPLES,
        inputs: Sequence[str] = (),
        progress: Callable[[str], None] = lambda message: None,
    ) -> Self:
        """The options are those of `sut report`. Every run is checked before any is studied."""
        if not runs or examples < 1:
            raise UserError("a report needs at least one run and one example. Give them.")
        thresholds = list(map(check_threshold, thresholds))
        analyses = []
        for name, path in zip(run_names(runs), runs, strict=True):
            progress(f"{name}: reading the model and its data")
            analyses.append(Analysis(name, path, overrides, splits, limit, inputs))
        _require_one_task(analyses)
        stages = Progress(progress, sum(analysis.stages for analysis in analyses))
        findings = [analysis.run(thresholds, examples, stages) for analysis in analyses]
        return cls(findings, Inputs.of_models(runs, overrides))

    @cached_property
    def html(self) -> str:
        with _without_collecting():
            return render_page(self._findings)

    def write_page(self, path: Location) -> None:
        self._sources.refuse_replacing(page := local_path(path))
        write_output(page, self.html.encode())

    def write_figures(self, folder: Location, formats: Sequence[str] = ("pdf",)) -> list[Path]:
        """Each figure in each format, and `numbers.json`."""
        folder = local_path(folder)
        for name in set(formats) - set(FIGURE_FORMATS):
            raise UserError(f"{quote(name)} is no format. Choose from {', '.join(FIGURE_FORMATS)}.")
        contents = {"numbers.json": json.dumps({"runs": self.runs}).encode()}
        for name, picture in paper_pictures(self._findings).items():
            contents |= {f"{name}.{suffix}": picture.render(suffix) for suffix in formats}
        for name in contents:
            self._sources.refuse_replacing(folder / name)
        for name, content in contents.items():
            write_output(folder / name, content)
        return [folder / name for name in contents]

    def _repr_html_(self) -> str:
        return (
            f'<iframe srcdoc="{html.escape(self.html)}" sandbox="allow-scripts" title="Report" '
            'style="width: 100%; height: 50rem; border: 0"></iframe>'
        )


def _require_one_task(analyses: Sequence[Analysis]) -> None:
    tasks = {analysis.model.config.data.task for analysis in analyses}
    metrics = {analysis.model.task.metric for analysis in analyses}
    for kinds, word in ((tasks, "task"), (metrics, "metric")):
        if len(kinds) > 1:
            raise UserError(
                f"runs of {' and '.join(sorted(kinds))} cannot share axes. "
                f"Make a report for each {word}."
            )
