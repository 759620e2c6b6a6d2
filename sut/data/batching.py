"""Batches by token count, in a few shapes so that little is compiled."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from sut.config import TrainConfig
from sut.data.blocks import Blocks
from sut.data.examples import Examples, Indices
from sut.data.mapped_arrays import release
from sut.errors import UserError
from sut.model import PADDING

MIN_INFERENCE_LENGTH = 16
CURRICULUM_START = 0.05  # The share of the examples, shortest first, that a curriculum opens with.
_EPOCH_STREAM, _CURRICULUM_STREAM, _AUGMENT_STREAM = range(3)


class Batch(NamedTuple):
    source: Int[np.ndarray, "batch source_length"]
    target: Int[np.ndarray, "batch target_length"]

    def padded_to(self, rows: int) -> "Batch":
        """Filled up with empty rows."""
        if rows == len(self.source):
            return self
        spare = ((0, rows - len(self.source)), (0, 0))
        return Batch(*(np.pad(side, spare, constant_values=PADDING) for side in self))


class _Bucket(NamedTuple):
    members: Indices  # Shortest first.
    rows: int
    source_length: int
    target_length: int


class TrainingBatches:
    """The batch of each update is a function of the seed and the update's number alone."""

    def __init__(self, examples: Examples, config: TrainConfig) -> None:
        self.examples = examples
        self.config = config
        check_batch_size(examples, config)
        self._has_many = isinstance(examples, Blocks) and examples.are_many
        if self._has_many:
            size = int(examples.lengths[0])
            self.buckets = [_Bucket(np.zeros(0, int), config.batch_tokens // size, 1, size)]
            self.per_epoch = -(-len(examples) // self.buckets[0].rows)
        else:
            self.buckets = _buckets(examples, config)
            self.per_epoch = sum(-(-len(x.members) // x.rows) for x in self.buckets)
        self._epoch = lru_cache(maxsize=1)(self._shuffle_epoch)

    def __getitem__(self, update: int) -> Batch:
        """The batch that follows `update` finished updates."""
        return self.share(update, lambda rows: np.ones(rows, bool))

    def share(self, update: int, wanted: Callable[[int], Bool[np.ndarray, " rows"]]) -> Batch:
        """The same with only the rows that `wanted(rows)` marks. No other token is read."""
        if self._has_many:
            bucket, members = self.buckets[0], self._draw_from_many(update)
        elif update < self.config.curriculum:
            bucket, members = self._draw_short(update)
        else:
            epoch, place = divmod(update - self.config.curriculum, self.per_epoch)
            bucket, members = self._epoch(epoch)[place]
        chosen, keep = self.examples.select(members), wanted(bucket.rows)[: len(members)]
        batch = Batch(
            chosen.source.masked(keep).padded(bucket.rows, bucket.source_length),
            chosen.target.masked(keep).padded(bucket.rows, bucket.target_length),
        )
        release(self.examples.target.tokens, self.examples.target.starts)
        return batch

    def augmentation_rng(self, update: int) -> np.random.Generator:
        return self._rng(_AUGMENT_STREAM, update)

    def _rng(self, stream: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, stream, number])

    def _shuffle_epoch(self, epoch: int) -> list[tuple[_Bucket, Indices]]:
        rng = self._rng(_EPOCH_STREAM, epoch)
        batches = []
        for bucket in self.buckets:
            # Equal parts, because a last batch of one or two examples would jolt the weights.
            parts = -(-len(bucket.members) // bucket.rows)
            batches += [
                (bucket, part) for part in np.array_split(rng.permutation(bucket.members), parts)
            ]
        return [batches[i] for i in rng.permutation(len(batches))]

    def _draw_from_many(self, update: int) -> Indices:
        epoch, place = divmod(update, self.per_epoch)
        count = len(self.examples)
        places = np.arange(*(n * count // self.per_epoch for n in (place, place + 1)))
        return shuffled(places, count, self._rng(_EPOCH_STREAM, epoch))

    def _draw_short(self, update: int) -> tuple[_Bucket, Indices]:
        """Sample from the shortest examples, whose share grows linearly to all of them."""
        rng = self._rng(_CURRICULUM_STREAM, update)
        share = CURRICULUM_START + (1 - CURRICULUM_START) * update / self.config.curriculum
        sizes = np.array([len(bucket.members) for bucket in self.buckets])
        allowed = np.clip(int(np.ceil(share * sizes.sum())) - (sizes.cumsum() - sizes), 0, sizes)
        batches = allowed / np.array([bucket.rows for bucket in self.buckets])
        which = rng.choice(len(sizes), p=batches / batches.sum())
        bucket, count = self.buckets[which], allowed[which]
        return bucket, bucket.members[rng.choice(count, min(bucket.rows, count), replace=False)]


def _buckets(examples: Examples, config: TrainConfig) -> list[_Bucket]:
    lengths = examples.lengths
    # Ties are shuffled, so that a curriculum does not follow the order of the files.
    order = np.lexsort((np.random.default_rng(0).random(len(lengths)), lengths))
    limits = bucket_limits(lengths, config.buckets)
    ends = np.searchsorted(lengths[order], limits, side="right")
    return [
        _Bucket(
            members,
            config.batch_tokens // limit,
            int(examples.source.lengths[members].max()),
            int(examples.target.lengths[members].max()),
        )
        for members, limit in zip(np.split(order, ends[:-1]), limits, strict=True)
    ]


def shuffled(places: Indices, count: int, rng: np.random.Generator) -> Indices:
    """What stands at these places of a random permutation of `count`, which is never written out.

    A Feistel network permutes the numbers of some width, and is applied until one is in range.
    """
    half = ((count - 1).bit_length() + 1) // 2 or 1
    keys = rng.integers(2**64, size=(6, 2), dtype=np.uint64) | np.uint64(1)
    found, is_open = places.astype(np.uint64), np.ones(len(places), bool)
    while is_open.any():
        left, right = np.divmod(found[is_open], 2**half)
        for first, second in keys:
            mixed = (right + first) * second
            left, right = right, left ^ ((mixed ^ (mixed >> 32)) * first >> (64 - half))
        found[is_open] = left << half | right
        is_open = found >= count
    return found.astype(np.int64)


def check_batch_size(examples: Examples, config: TrainConfig) -> None:
    if (longest := examples.lengths.max()) > config.batch_tokens:
        raise UserError(
            f"train.batch_tokens={config.batch_tokens} cannot hold the longest training "
            f"example. Raise it to at least {longest}."
        )


def bucket_limits(lengths: Int[np.ndarray, " examples"], buckets: int) -> list[int]:
    """Up to `buckets` longest lengths, each placed in turn where it saves the most padding."""
    distinct, counts = np.unique(lengths, return_counts=True)
    limits = [int(distinct[-1])]

    shorter = np.concatenate([[0], counts.cumsum()])
    while len(limits) < min(buckets, len(distinct)):
        # A new limit takes, from the bucket that it cuts, the examples that are no longer than it.
        ends = np.searchsorted(distinct, sorted(limits))
        bucket = np.searchsorted(distinct[ends], distinct)
        taken = shorter[1:] - np.concatenate([[0], shorter[ends + 1]])[bucket]
        limits.append(int(distinct[np.argmax(taken * (distinct[ends][bucket] - distinct))]))
    return sorted(limits)


def inference_batches(
    lengths: Int[np.ndarray, " examples"], batch_tokens: int, new_tokens: int = 0, shared: int = 0
) -> Iterator[tuple[Indices, int, int]]:
    """The members, rows and length of each batch. Lengths are powers of two, or `shared`.

    All that fit within `shared` are padded to it.
    With `new_tokens`, a KV cache grows by that many for every row, so spare rows are kept few.
    """
    padded = 2 ** np.ceil(np.log2(np.maximum(lengths, MIN_INFERENCE_LENGTH))).astype(int)
    padded = np.where(lengths <= shared, shared or padded, padded)
    order = np.argsort(lengths, kind="stable")  # Inputs of like length finish decoding together.
    for length in np.unique(padded).tolist():
        members = order[padded[order] == length]
        rows = max(1, batch_tokens // max(length, new_tokens // 4))
        if new_tokens:
            rows = min(rows, 4 ** int(np.ceil(np.log2(len(members)) / 2)))
        for start in range(0, len(members), rows):
            yield members[start : start + rows], rows, length
