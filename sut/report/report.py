"""A report on one run or several, and the files that it becomes."""

import html
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Self

from sut.defaults import FIGURE_FORMATS, REPORT_EXAMPLES, REPORT_LIMIT, THRESHOLDS
from sut.errors import UserError, quote
from sut.inference.trained import check_threshold
from sut.report.figures import paper_pictures
from sut.report.page import render_page
from sut.report.study import Findings, Study

Location = str | PathLike[str]


class Report:
    """A notebook shows its page inline."""

    def __init__(self, findings: Sequence[Findings]) -> None:
        self._findings = findings
        self.runs = [found.numbers for found in findings]  # What the plot functions take.

    @classmethod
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
        studies = [
            Study(name, path, overrides, splits, limit, inputs)
            for name, path in zip(_names(runs), runs, strict=True)
        ]
        if len(tasks := {study.model.config.data.task for study in studies}) > 1:
            raise UserError(
                f"runs of {' and '.join(sorted(tasks))} cannot share axes. "
                "Make a report for each task."
            )

        def say(name: str, message: str) -> None:
            progress(f"{name}: {message}")

        return cls([s.run(thresholds, examples, partial(say, s.name)) for s in studies])

    @cached_property
    def html(self) -> str:
        return render_page(self._findings)

    def write_page(self, path: Location) -> None:
        _replace(Path(path), self.html.encode())

    def write_figures(self, folder: Location, formats: Sequence[str] = ("pdf",)) -> list[Path]:
        """Each figure in each format, and `numbers.json`."""
        for name in set(formats) - set(FIGURE_FORMATS):
            raise UserError(f"{quote(name)} is no format. Choose from {', '.join(FIGURE_FORMATS)}.")
        contents = {"numbers.json": json.dumps({"runs": self.runs}).encode()}
        for name, picture in paper_pictures(self._findings).items():
            contents |= {f"{name}.{suffix}": picture.render(suffix) for suffix in formats}
        for name, content in contents.items():
            _replace(Path(folder, name), content)
        return [Path(folder, name) for name in contents]

    def _repr_html_(self) -> str:
        return (
            f'<iframe srcdoc="{html.escape(self.html)}" sandbox="allow-scripts" title="Report" '
            'style="width: 100%; height: 50rem; border: 0"></iframe>'
        )


def check_writable(path: Path) -> None:
    """Fails as writing `path` would, but changes nothing."""
    try:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Give the name of a file.")
        tempfile.TemporaryFile(dir=next(p for p in path.absolute().parents if p.exists())).close()
    except OSError as error:
        raise _unwritable(path, error) from error


def _replace(path: Path, content: bytes) -> None:
    """The file appears whole, or the old one stays."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.write_bytes(content)
            draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot write {path}: {error.strerror}. Choose another place.")


def _names(runs: Sequence[Location]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [Path(run).expanduser().resolve() for run in runs]
    for path, count in Counter(paths).items():
        if count > 1:
            raise UserError(f"{quote(str(path))} is given twice. Name each run once.")
    kept = 1
    while len({path.parts[-kept:] for path in paths}) < len(paths):
        kept += 1
    return [Path(*path.parts[-kept:]).as_posix() for path in paths]
