"""Deciding when so many training pairs, or tokens, are lost that the user must hear of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from sut.config import DataConfig
from sut.config.limits import MAX_LENGTH
from sut.errors import UserError
from sut.system.printable import warn

NOTABLE_SHARE = 0.05
_KEYS = {"too_long": "max_train_length", "unbalanced": "max_ratio"}

# The `pairs` that were read, those `kept`, and those `dropped` for each reason. The `longest`
# is the file, line and tokens of that pair, unless the data was prepared before that was noted.
Report = Mapping[str, Any]


def refuse_total_loss(config: DataConfig, report: Report) -> None:
    if not report["kept"]:
        advice = _advice(report) if _dropped_by_key(report) else "Check the files"
        raise UserError(f"every training pair was dropped: {_causes(config, report)}. {advice}.")


def refuse_unasked_loss(config: DataConfig, report: Report, most: float) -> None:
    """A default or a preset may not drop over this share of the text, though the user may."""
    lost = _dropped_by_key(report)
    unasked = {key: count for key, count in lost.items() if key not in config.model_fields_set}
    if sum(unasked.values()) > most * (report["kept"] + sum(lost.values())):
        accept = " ".join(f"data.{key}={getattr(config, key)}" for key in unasked)
        raise UserError(
            f"{_summary(config, report)}. {_advice(report)}, or set {accept} yourself to train on "
            "the rest."
        )


def warn_of_loss(config: DataConfig, report: Report) -> None:
    notable = NOTABLE_SHARE * report["pairs"]
    if sum(_dropped_by_key(report).values()) >= notable:
        warn(f"{_summary(config, report)}. {_advice(report)} to keep more.")
    elif report["dropped"]["empty"] >= notable:
        warn(f"{_summary(config, report)}. Check that the files are aligned line by line.")


def warn_of_unknown(tokens: Int[np.ndarray, " tokens"], unknown: int | None, split: str) -> None:
    sample = tokens[:1_000_000]
    if len(sample) and (share := np.mean(sample == unknown)) >= NOTABLE_SHARE:
        warn(
            f"{share:.0%} of the tokens in {split} are not in the vocabulary, and become <unk>. "
            "A new model can take a larger data.vocabulary_size, or data.tokenizer=bpe."
        )


def _dropped_by_key(report: Report) -> dict[str, int]:
    return {key: count for reason, key in _KEYS.items() if (count := report["dropped"][reason])}


def _summary(config: DataConfig, report: Report) -> str:
    pairs, lost = report["pairs"], report["pairs"] - report["kept"]
    return (
        f"{lost:,} of {pairs:,} training pairs ({lost / pairs:.0%}) are dropped: "
        f"{_causes(config, report)}"
    )


def _causes(config: DataConfig, report: Report) -> str:
    causes = [
        f"{count:,} over data.{key}={getattr(config, key)}"
        for key, count in _dropped_by_key(report).items()
    ]
    if empty := report["dropped"]["empty"]:
        causes.append(f"{empty:,} with an empty side")
    if report["dropped"]["too_long"] and "longest" in report:
        path, line, tokens = report["longest"]
        return f"{', '.join(causes)}. The longest has {tokens:,} tokens: {path}, line {line}"
    return ", ".join(causes)


def _advice(report: Report) -> str:
    if "longest" in report and report["longest"][-1] > MAX_LENGTH:
        return f"Shorten the rows that have over {MAX_LENGTH:,} tokens, the most that any can have"
    return "Raise " + " and ".join(f"data.{key}" for key in _dropped_by_key(report))
