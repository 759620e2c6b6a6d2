"""From a training corpus to a vocabulary and memory-mapped token arrays."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from sut.data.cache import cache_folder, cached
from sut.data.corpus import Corpus, Place, TextPair
from sut.data.digests import digest
from sut.data.dropped_pairs import refuse_total_loss
from sut.data.examples import Examples, Sequences
from sut.data.subword_vocabulary import is_learnt_whole
from sut.data.tokenizers import Tokenizer
from sut.data.vocabulary import END, Vocabulary
from sut.errors import UserError
from sut.system.text import composed, read_lines

CHUNK_PAIRS = 20_000
_SIDES = ("source", "target")
_LENGTH = np.dtype("<u2")
# From sources and targets to the ids of both.
Encode = Callable[[Sequence[str], Sequence[str]], Sequence[list[list[int]]]]
# From a side and the number of a pair to where that text stands.
Locate = Callable[[int, int], Place]


class Preparation:
    """Each step is done once for given files and settings, and found in the cache after that."""

    def __init__(
        self,
        corpus: Corpus,
        config: DataConfig,
        known_digests: Sequence[str] = (),
        **reading: object,
    ) -> None:
        """`reading` is whatever else decides which pairs the files give."""
        self.corpus, self.config = corpus, config
        self._inputs: dict[str, Any] = {
            "task": config.task,
            "files": list(known_digests or map(digest, corpus.files)),
        }
        self._inputs |= {name: value for name, value in reading.items() if value is not None}
        self._console = Console(stderr=True)

    def vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        size, most = self.config.vocabulary_size, self.config.vocabulary_pairs

        def build(folder: Path) -> None:
            every = -(-self._count // most) if tokenizer.has_fixed_size else 1
            self._console.print(f"training a vocabulary of up to {size} pieces", highlight=False)
            tokenizer.train(chain.from_iterable(islice(self.corpus, 0, None, every))).store(folder)

        inputs, read = self._inputs | {"size": size, "pairs": most}, tokenizer.kind.read
        inputs |= tokenizer.cache_inputs
        return read(
            self._cached("vocabulary", inputs, True, build, lambda f: bool(read(f)))
        ).composing()

    def tokens(
        self, vocabulary: Vocabulary, locate: Locate, encode: Encode | None = None
    ) -> tuple[Examples, dict[str, Any]]:
        """The pairs that are fit to train on, and a report of those that were not.

        A task that gives its own `encode` has checked its pairs, so none counts as empty.
        """
        inputs = self._inputs | self.config.model_dump(include={"max_train_length", "max_ratio"})
        inputs["vocabulary"] = hashlib.sha256(vocabulary.as_trained).hexdigest()
        folder = self._cached(
            "tokens",
            inputs,
            vocabulary.composes,
            lambda folder: self._write_tokens(folder, vocabulary, locate, encode),
            lambda folder: _holds_tokens(folder, vocabulary),
        )
        examples, report = _read_tokens(folder, vocabulary)
        return examples, {
            "folder": str(folder),
            "vocabulary": len(vocabulary),
            **_located(report, locate),
        }

    def held_out(self, vocabulary: Vocabulary, encode: Callable[[], Examples]) -> Examples:
        """The share of the same files that is held out of them."""

        def build(folder: Path) -> None:
            examples = encode()
            for name, side in zip(_SIDES, (examples.source, examples.target), strict=True):
                np.savez(
                    folder / name, tokens=side.tokens, starts=side.starts, lengths=side.lengths
                )

        inputs = self._inputs | {
            "max_length": self.config.max_length,
            "vocabulary": hashlib.sha256(vocabulary.model).hexdigest(),
        }
        folder = cached(self.config, "valid", inputs, build)
        return Examples(*(Sequences(**np.load(folder / f"{name}.npz")) for name in _SIDES))

    def _cached(
        self,
        kind: str,
        inputs: dict[str, Any],
        composes: bool,
        build: Callable[[Path], None],
        is_well_formed: Callable[[Path], bool],
    ) -> Path:
        """What release 0.1.0 prepared still serves, unless it read this text in another way."""
        if composes and not (cache_folder(self.config, kind, inputs).is_dir() and self._is_plain):
            inputs = inputs | {"normalisation": "NFC"}
        return cached(self.config, kind, inputs, build, is_well_formed)

    @cached_property
    def _is_plain(self) -> bool:
        lines = chain.from_iterable(map(read_lines, self.corpus.files))
        return all(line == composed(line) and is_learnt_whole(line) for line in lines)

    @cached_property
    def _count(self) -> int:
        """Also finds any fault in the files before the slow steps begin."""
        has_text = Counter(bool(a.strip() and b.strip()) for a, b in self.corpus)
        if not has_text[True]:
            raise UserError(f"{self.corpus.files[0]} has no pairs to train on. Check the files.")
        return has_text.total()

    def _write_tokens(
        self, folder: Path, vocabulary: Vocabulary, locate: Locate, encode: Encode | None
    ) -> None:
        dropped: Counter[str] = Counter()
        chunks, done = -(-self._count // CHUNK_PAIRS), 0
        longest = longest_kept = (0, 0, 0)
        with ExitStack() as stack:
            files = [
                [
                    stack.enter_context((folder / f"{side}.{part}").open("wb"))
                    for part in ("ids", "lengths")
                ]
                for side in _SIDES
            ]
            for chunk in track(_chunks(self.corpus), "tokenising", chunks, console=self._console):
                texts = list(zip(*chunk, strict=True))
                sides = encode(*texts) if encode else list(map(vocabulary.encode, texts))
                lengths = np.array([list(map(len, side)) for side in sides])
                keep = np.ones(len(chunk), bool)
                for reason, unfit in self._faults(lengths, encode is None).items():
                    dropped[reason] += int((keep & unfit).sum())
                    keep &= ~unfit
                longest = _longer(longest, lengths, done)
                longest_kept = _longer(longest_kept, lengths * keep[None], done)
                done += len(chunk)
                for side, counts, (ids_file, lengths_file) in zip(
                    sides, lengths, files, strict=True
                ):
                    kept = chain.from_iterable(compress(side, keep))
                    ids_file.write(np.fromiter(kept, vocabulary.stored_type).tobytes())
                    lengths_file.write(counts[keep].astype(_LENGTH).tobytes())
        report = {
            "pairs": self._count,
            "kept": self._count - dropped.total(),
            "dropped": dropped,
            "longest_pair": longest,
            "longest_kept": longest_kept,
        }
        refuse_total_loss(self.config, _located(report, locate))
        (folder / "report.json").write_text(json.dumps(report), encoding="utf-8")

    def _faults(
        self, lengths: Int[np.ndarray, "2 pairs"], drops_empty: bool
    ) -> dict[str, Bool[np.ndarray, " pairs"]]:
        shorter, longer = lengths.min(0), lengths.max(0)
        return {
            "empty": (shorter == 1) & drops_empty,  # Only the end token.
            "too_long": longer > self.config.max_train_length,
            "unbalanced": longer > (self.config.max_ratio or np.inf) * shorter,
        }


def _longer(
    longest: tuple[int, int, int], lengths: Int[np.ndarray, "2 pairs"], first: int
) -> tuple[int, int, int]:
    """The side, number and tokens of the longest text so far."""
    side, number = divmod(int(lengths.argmax()), lengths.shape[1])
    return max(longest, (side, first + number, int(lengths.max())), key=lambda x: x[-1])


def _located(report: dict[str, Any], locate: Locate) -> dict[str, Any]:
    """Finding the line of the longest pair takes a pass, so it is done only if that was dropped."""
    report = dict(report)
    if (longest := report.pop("longest_pair", None)) and report["dropped"]["too_long"]:
        path, line = locate(*longest[:2])
        report["longest"] = [str(path), line, longest[-1]]
    return report


def _chunks(pairs: Iterable[TextPair]) -> Iterator[list[TextPair]]:
    remaining = iter(pairs)
    while chunk := list(islice(remaining, CHUNK_PAIRS)):
        yield chunk


def _read_tokens(folder: Path, vocabulary: Vocabulary) -> tuple[Examples, dict[str, Any]]:
    report = json.loads((folder / "report.json").read_bytes())
    sides = (_map_sequences(folder / x, report["kept"], vocabulary.stored_type) for x in _SIDES)
    return Examples(*sides), report


def _holds_tokens(folder: Path, vocabulary: Vocabulary) -> bool:
    """Whether the counts add up, and each sequence is pieces of text and then one end token."""
    examples, report = _read_tokens(folder, vocabulary)
    dropped = sum(report["dropped"][reason] for reason in ("empty", "too_long", "unbalanced"))
    return report["kept"] + dropped == report["pairs"] and all(
        side.lengths.min() > 1
        and side.tokens.max() < len(vocabulary)
        and np.array_equal(np.flatnonzero(side.tokens <= END), side.starts + side.lengths - 1)
        and (side.tokens[side.starts + side.lengths - 1] == END).all()
        for side in (examples.source, examples.target)
    )


def _map_sequences(prefix: Path, count: int, ids_type: np.dtype) -> Sequences:
    lengths = np.memmap(prefix.with_suffix(".lengths"), _LENGTH, "r", shape=count).astype(np.int64)
    ids = np.memmap(prefix.with_suffix(".ids"), ids_type, "r", shape=int(lengths.sum()))
    return Sequences(ids, np.cumsum(lengths) - lengths, lengths)
