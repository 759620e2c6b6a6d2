"""Which examples are held out of training as `valid`."""

import numpy as np

from sut.data.provenance import Keys, Mask, Provenance, checksum
from sut.errors import UserError


def held_out_examples(keys: Keys, fraction: float, provenance: Provenance, origin: str) -> Mask:
    """Those whose inputs have the lowest hashes, of the inputs that training never had.

    So the order of the rows does not matter, and the copies of an input stay together.
    """
    require_known_split(provenance, origin)
    wanted = min(max(round(fraction * len(keys)), 1), len(keys) - 1)
    if _is_by_position(keys, fraction, provenance):
        # NumPy promises that the stream of this older generator never changes.
        return np.random.RandomState(0).permutation(len(keys)) < wanted
    inputs, input_of_row, copies = np.unique(keys, return_inverse=True, return_counts=True)
    unseen = np.flatnonzero(~provenance.has(inputs))
    if len(inputs) and not len(unseen):
        raise UserError(
            f"the model has trained on every input of {origin}, so none can be held out. "
            "Set data.valid to a file of other examples."
        )
    # An input with more copies than are wanted is the last resort. One is always left to train on.
    order = unseen[np.argsort(copies[unseen] > wanted, kind="stable")]
    fits = np.cumsum(copies[order]) - copies[order] < wanted
    fits[1:] &= copies[order[1:]] <= wanted
    taken = np.zeros(len(inputs), bool)
    taken[order[fits][: len(inputs) - 1]] = True
    return taken[input_of_row]


def every_nth_example(keys: Keys, n: int, provenance: Provenance, origin: str) -> Mask:
    """For data that is shuffled already. It gives way to the above, where it would leak."""
    require_known_split(provenance, origin)
    taken = np.arange(1, len(keys) + 1) % n == 0
    if _is_by_position(keys, 1 / n, provenance):
        return taken
    taken &= ~np.isin(keys, keys[~taken])
    if provenance.has(keys[taken]).any():
        return held_out_examples(keys, 1 / n, provenance.noting(positions=None), origin)
    return taken


def _is_by_position(keys: Keys, fraction: float, provenance: Provenance) -> bool:
    return provenance.notes.positions in ((fraction, None), (fraction, checksum(keys)))


def require_known_split(provenance: Provenance, origin: str) -> None:
    if provenance.notes.is_split_lost:
        raise UserError(
            f"an earlier release held out this model's valid rows by their position, and {origin} "
            "cannot be shown to be the file that it had. Give that file as it was, or score "
            "other data, with data.valid=FILE or --split."
        )
