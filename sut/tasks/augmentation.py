"""Augmentation for tasks whose names, such as variables or entities, are arbitrary."""

from collections.abc import Sequence

import numpy as np

from sut.data.batching import Batch
from sut.model import PADDING


def rename(batch: Batch, names: Sequence[Sequence[int]], rng: np.random.Generator) -> Batch:
    """Each example takes its own permutation of the names, in its source and its target alike.

    A name is the ids of its forms, such as a variable and its negation, which move together.
    """
    forms, rows = np.array(names), len(batch.source)
    highest = max(forms.max(), batch.source.max(), batch.target.max())
    new_ids = np.tile(np.arange(highest + 1, dtype=np.int32), (rows, 1))
    new_ids[:, forms] = forms[rng.permuted(np.tile(np.arange(len(forms)), (rows, 1)), axis=1)]
    source, target = (
        np.where(ids == PADDING, ids, np.take_along_axis(new_ids, ids, axis=1)) for ids in batch
    )
    return Batch(source, target)
