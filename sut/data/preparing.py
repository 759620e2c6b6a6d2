"""From a training corpus to a vocabulary and memory-mapped token arrays."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from rich.console import Console
from rich.progress import track

from sut.config import DataConfig
from sut.data.cache import cached
from sut.data.examples import Examples, Sequences
from sut.data.parallel import Corpus, TextPair, digest
from sut.data.vocabulary import FILE_NAME, Pieces, Vocabulary
from sut.errors import UserError

CHUNK_PAIRS = 20_000
_SIDES = ("source", "target")
_STORED = np.dtype("<u2")  # Both ids and lengths fit.


class Preparation:
    """Each step is done once for given files and settings, and found in the cache after that."""

    def __init__(self, corpus: Corpus, config: DataConfig) -> None:
        self.corpus, self.config = corpus, config
        self._inputs = {"task": config.task, "files": [digest(path) for path in corpus.files]}
        self._console = Console(stderr=True)

    def vocabulary(self, pieces: Pieces) -> Vocabulary:
        size, most = self.config.vocabulary_size, self.config.vocabulary_pairs

        def build(folder: Path) -> None:
            spaced_out = islice(self.corpus, 0, None, -(-self._count // most))
            self._console.print(f"training a vocabulary of up to {size} pieces", highlight=False)
            vocabulary = Vocabulary.train(chain.from_iterable(spaced_out), size, pieces)
            (folder / FILE_NAME).write_bytes(vocabulary.model)

        inputs = self._inputs | {"size": size, "pairs": most}
        return Vocabulary.read(cached(self.config, "vocabulary", inputs, build))

    def tokens(self, vocabulary: Vocabulary) -> tuple[Examples, dict[str, Any]]:
        """The pairs that are fit to train on, and a report of those that were not."""
        inputs = self._inputs | self.config.model_dump(include={"max_train_length", "max_ratio"})
        inputs["vocabulary"] = hashlib.sha256(vocabulary.model).hexdigest()
        folder = cached(self.config, "tokens", inputs, lambda f: self._write_tokens(f, vocabulary))
        try:
            report = json.loads((folder / "report.json").read_bytes())
            examples = Examples(*(_map_sequences(folder / side, report["kept"]) for side in _SIDES))
        except (OSError, ValueError) as error:
            raise UserError(f"{folder} is damaged. Delete it to prepare it again.") from error
        return examples, {"folder": str(folder), "vocabulary": len(vocabulary), **report}

    @cached_property
    def _count(self) -> int:
        """Also finds any fault in the files before the slow steps begin."""
        has_text = [bool(source.strip() and target.strip()) for source, target in self.corpus]
        if not any(has_text):
            raise UserError(f"{self.corpus.files[0]} has no pairs to train on. Check the files.")
        return len(has_text)

    def _write_tokens(self, folder: Path, vocabulary: Vocabulary) -> None:
        dropped: Counter[str] = Counter()
        chunks = -(-self._count // CHUNK_PAIRS)
        with ExitStack() as stack:
            files = [
                [
                    stack.enter_context((folder / f"{side}.{part}").open("wb"))
                    for part in ("ids", "lengths")
                ]
                for side in _SIDES
            ]
            for chunk in track(_chunks(self.corpus), "tokenising", chunks, console=self._console):
                sides = [vocabulary.encode(lines) for lines in zip(*chunk, strict=True)]
                lengths = np.array([list(map(len, side)) for side in sides])
                keep = np.ones(len(chunk), bool)
                for reason, unfit in self._faults(lengths).items():
                    dropped[reason] += int((keep & unfit).sum())
                    keep &= ~unfit
                for side, counts, (ids_file, lengths_file) in zip(
                    sides, lengths, files, strict=True
                ):
                    ids_file.write(np.fromiter(chain(*compress(side, keep)), _STORED).tobytes())
                    lengths_file.write(counts[keep].astype(_STORED).tobytes())
        report = {"pairs": self._count, "kept": self._count - dropped.total(), "dropped": dropped}
        if not report["kept"]:
            raise UserError(
                "every training pair was dropped. Raise data.max_train_length or data.max_ratio."
            )
        (folder / "report.json").write_text(json.dumps(report), encoding="utf-8")

    def _faults(self, lengths: Int[np.ndarray, "2 pairs"]) -> dict[str, Bool[np.ndarray, " pairs"]]:
        shorter, longer = lengths.min(0), lengths.max(0)
        return {
            "empty": shorter == 1,  # Only the end token.
            "too_long": longer > self.config.max_train_length,
            "unbalanced": longer > (self.config.max_ratio or np.inf) * shorter,
        }


def _chunks(pairs: Iterable[TextPair]) -> Iterator[list[TextPair]]:
    remaining = iter(pairs)
    while chunk := list(islice(remaining, CHUNK_PAIRS)):
        yield chunk


def _map_sequences(prefix: Path, count: int) -> Sequences:
    lengths = np.memmap(prefix.with_suffix(".lengths"), _STORED, "r", shape=count).astype(np.int64)
    ids = np.memmap(prefix.with_suffix(".ids"), _STORED, "r", shape=int(lengths.sum()))
    return Sequences(ids, np.cumsum(lengths) - lengths, lengths)
