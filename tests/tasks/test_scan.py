"""SCAN's files, and the split by length that is cut from its training data."""

import gzip

import pytest

from sut.config.files import load_config
from sut.errors import UserError
from sut.tasks import make_task

COUNTS = {"train": (1, 3, 2, 4), "valid": (2,), "test": (6,)}


@pytest.fixture
def scan(tmp_path):
    for split, counts in COUNTS.items():
        rows = "".join(f"jump {'again ' * n}\t{' '.join(['JUMP'] * n)}\n" for n in counts)
        (tmp_path / f"{split}.tsv.gz").write_bytes(
            gzip.compress(f"command\tactions\n{rows}".encode())
        )
    places = [f"data.path={tmp_path}", f"data.cache={tmp_path}/cache"]
    return lambda *words: make_task(load_config("scan", [*places, *words]))


def actions(task):
    """In each example of each split."""
    task.prepare()
    held_out = [[len(x.split()) for x in task.held_out(s).references] for s in ("valid", "test")]
    return [(task.examples("train").target.lengths - 1).tolist(), *held_out]


def test_a_cutoff_moves_the_long_examples_from_training_to_validation(scan):
    assert actions(scan()) == [[1, 3, 2, 4], [2], [6]]
    assert actions(scan("data.scan.cutoff=2")) == [[1, 2], [3, 4], [6]]


def test_missing_examples_are_refused(scan):
    with pytest.raises(UserError, match="cutoff=4 leaves the valid split empty"):
        scan("data.scan.cutoff=4").prepare()
    with pytest.raises(UserError, match="path is not set"):
        scan("data.path=null").prepare()
