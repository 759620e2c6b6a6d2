"""Training tables, parsed once and then read from the cache."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from sut.config import DataConfig
from sut.data.cache import cache_folder, cached
from sut.data.corpus import Place, TextPair
from sut.data.digests import digest
from sut.data.provenance import Keys, Layout, text_keys
from sut.data.tables import Example, Table
from sut.data.vocabulary import spaced

MAX_LABELS = 10_000
_CHUNK_ROWS = 20_000


class Summary(BaseModel):
    layout: Layout  # As the first file settled it.
    rows: list[int] = []  # Of each file.
    descriptions: list[str] = []
    targets: dict[str, int] = {}  # Counted only until there are too many to be labels.


def examples_of(table: Table, keeps_spacing: bool) -> Iterator[Example]:
    if keeps_spacing:
        return iter(table)
    between = "\t" if len(table.layout.inputs) > 1 else None  # The texts of a pair.
    return (
        Example(
            line,
            "\t".join(map(spaced, text.split("\t"))) if between else spaced(text),
            spaced(target),
        )
        for line, text, target in table
    )


class CachedTables:
    """`asked` is the layout that the config gives, and `layout` adds what a run has settled."""

    def __init__(
        self,
        files: Sequence[Path],
        config: DataConfig,
        asked: Layout,
        layout: Layout,
        keeps_spacing: bool,
    ) -> None:
        self.files, self.digests = files, list(map(digest, files))
        self._config, self._keeps_spacing = config, keeps_spacing
        # What was parsed when the run began still serves, if it came to the same layout.
        if cache_folder(config, "rows", self._inputs(asked)).is_dir():
            self._open(asked)
            if layout in (asked, self.summary.layout):
                return
        self._open(layout)

    def __iter__(self) -> Iterator[TextPair]:
        with (self._folder / "rows.jsonl").open(encoding="utf-8") as file:
            for chunk in file:
                yield from zip(*json.loads(chunk), strict=True)

    def places(self, side: int) -> Iterator[Place]:
        lines = iter(np.fromfile(self._folder / "lines", "<i8").tolist())
        for path, count in zip(self.files, self.summary.rows, strict=True):
            yield from zip(repeat(path), islice(lines, count))

    @property
    def keys(self) -> Keys:
        return np.fromfile(self._folder / "keys", "<u8")

    @property
    def reading(self) -> dict[str, object]:
        """All but their bytes that decides which pairs the files give."""
        return self._inputs(self.summary.layout)

    def _inputs(self, layout: Layout) -> dict[str, object]:
        return self._config.model_dump(include={"separator", "quoted"}) | {
            "names": [path.name for path in self.files],
            "digests": self.digests,
            "layout": layout.model_dump(),
            "keeps_spacing": self._keeps_spacing,
        }

    def _open(self, layout: Layout) -> None:
        inputs = self._inputs(layout)
        self._folder = cached(self._config, "rows", inputs, lambda x: self._write(x, layout))
        self.summary = Summary.model_validate_json((self._folder / "summary.json").read_bytes())

    def _write(self, folder: Path, layout: Layout) -> None:
        summary, targets = Summary(layout=layout), Counter[str]()
        with (
            (folder / "rows.jsonl").open("w", encoding="utf-8") as texts,
            (folder / "lines").open("wb") as lines,
            (folder / "keys").open("wb") as keys,
        ):
            for path in self.files:
                table = Table(path, summary.layout, self._config.separator, self._config.quoted)
                rows, count = examples_of(table, self._keeps_spacing), 0
                while chunk := list(islice(rows, _CHUNK_ROWS)):
                    numbers, inputs, outputs = zip(*chunk, strict=True)
                    texts.write(json.dumps([inputs, outputs], ensure_ascii=False) + "\n")
                    lines.write(np.array(numbers, "<i8").tobytes())
                    keys.write(text_keys(inputs, self._keeps_spacing).tobytes())
                    if len(targets) <= MAX_LABELS:
                        targets.update(outputs)
                    count += len(chunk)
                if not any(summary.rows):
                    summary.layout = table.layout
                summary.rows.append(count)
                summary.descriptions.append(table.describe())
        summary.targets = targets
        (folder / "summary.json").write_text(summary.model_dump_json(), encoding="utf-8")
