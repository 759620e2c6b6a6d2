"""The scores in Tan et al. (2023), for the test sets on which they were measured."""

from pathlib import Path
from typing import Any, NamedTuple

from sut.config import DataConfig


class _Row(NamedTuple):
    size: int  # Of the published test set. A split of another size is some other data.
    scores: dict[str, float]  # By model.


def _logic(size: int, sut: float, lstm: float, transformer: float) -> _Row:
    return _Row(size, {"SUT": sut, "LSTM": lstm, "Transformer": transformer})


def _cfq(halting: float, plain: float, transformer: float) -> _Row:
    return _Row(11_968, {"UT with halting": halting, "UT": plain, "Transformer": transformer})


# By the name of the data and the split.
_ROWS = {
    ("logic", "test7"): _logic(4707, 0.98, 0.88, 0.51),
    ("logic", "test8"): _logic(3347, 0.97, 0.84, 0.52),
    ("logic", "test9"): _logic(2230, 0.94, 0.80, 0.51),
    ("logic", "test10"): _logic(1444, 0.90, 0.78, 0.51),
    ("logic", "test11"): _logic(864, 0.88, 0.71, 0.51),
    ("logic", "test12"): _logic(853, 0.81, 0.69, 0.48),
    ("A", "test"): _logic(1369, 0.97, 0.80, 0.53),
    ("B", "test"): _logic(9257, 0.94, 0.60, 0.51),
    ("C", "test"): _logic(12_757, 0.52, 0.59, 0.51),
    ("mcd1", "test"): _cfq(0.724, 0.710, 0.425),
    ("mcd2", "test"): _cfq(0.511, 0.486, 0.112),
    ("mcd3", "test"): _cfq(0.517, 0.513, 0.106),
    ("wmt14", "test"): _Row(
        3003, {"SUT base": 29.2, "SUT big": 29.4, "UT base": 29.3, "Transformer base": 27.3}
    ),
}


def published_scores(data: DataConfig, split: str, size: int) -> dict[str, Any] | None:
    """The paper's `scores` by model and the `metric` of ours that they match, if there are any."""
    row = _ROWS.get((_data_name(data), split))
    if row is None or row.size != size:
        return None
    metric = "tokenised_compound_split_bleu" if data.task == "translation" else "accuracy"
    return {"metric": metric, "scores": row.scores}


def _data_name(data: DataConfig) -> str:
    if data.task == "logic":
        return (data.split or "logic") if data.path else "generated"
    if data.task == "cfq":
        path = Path(data.path or "mcd1")
        return data.split or ("mcd1" if path.is_file() or (path / "mcd1").is_dir() else path.name)
    own_files = data.train or data.test
    return "wmt14" if data.dataset and not own_files and data.source_lang == "en" else "own"
