"""Augmentation for tasks whose names, such as variables or entities, are arbitrary."""

from collections.abc import Sequence

import numpy as np

from sut.data.batching import Batch
from sut.model import PADDING


def rename(batch: Batch, names: Sequence[int], rng: np.random.Generator) -> Batch:
    """Each example takes its own permutation of these ids, in its source and its target alike."""
    highest = max(*names, batch.source.max(), batch.target.max())
    new_ids = np.tile(np.arange(highest + 1, dtype=np.int32), (len(batch.source), 1))
    new_ids[:, names] = rng.permuted(new_ids[:, names], axis=1)
    source, target = (
        np.where(ids == PADDING, ids, np.take_along_axis(new_ids, ids, axis=1)) for ids in batch
    )
    return Batch(source, target)
