import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sut import UserError
from sut.config import TrainConfig
from sut.data.batching import TrainingBatches, bucket_limits, inference_batches
from sut.data.examples import Examples, Sequences
from sut.model import PADDING

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=80)


def batches_of(lengths, **settings):
    """Example `n` repeats the id `n`, so a batch shows which examples it holds."""
    source = Sequences.of([[n] * length for n, length in enumerate(lengths)])
    target = Sequences.of([[n] for n in range(len(lengths))])
    return TrainingBatches(Examples(source, target), TrainConfig(batch_tokens=100, **settings))


@settings(max_examples=30)
@given(LENGTHS, st.integers(1, 4))
def test_an_epoch_holds_each_example_once_and_whole_in_a_few_shapes(lengths, buckets):
    batches = batches_of(lengths, buckets=buckets)
    epoch = [batches[update] for update in range(batches.per_epoch)]
    tokens = np.concatenate([batch.source[batch.source != PADDING] for batch in epoch])
    assert np.bincount(tokens).tolist() == lengths
    assert len({batch.source.shape for batch in epoch}) <= buckets
    for source, target in epoch:
        assert source.size <= 100
        assert (source[:, :1] == target).all()


@settings(max_examples=20)
@given(LENGTHS, st.permutations(range(20)))
def test_a_batch_depends_on_the_number_of_its_update_alone(lengths, order):
    in_order, shuffled = batches_of(lengths, curriculum=5), batches_of(lengths, curriculum=5)
    expected = [in_order[update].source for update in range(20)]
    for update in order:
        np.testing.assert_array_equal(shuffled[update].source, expected[update])


def test_seeds_and_epochs_shuffle_differently():
    batches, other_seed = batches_of([5] * 100), batches_of([5] * 100, seed=1)
    firsts = [batches[0], batches[batches.per_epoch], other_seed[0]]
    assert len({frozenset(batch.target.ravel()) for batch in firsts}) == 3


def test_a_curriculum_opens_with_the_shortest_examples():
    batches = batches_of(list(range(1, 41)) * 10, curriculum=100)
    longest = [(batches[update].source != PADDING).sum(1).max() for update in range(100)]
    assert longest[0] <= 2
    assert max(longest[:50]) <= 22 < 35 < max(longest)


def test_bucket_limits_fall_where_they_save_most_padding():
    assert bucket_limits(np.array([3] * 50 + [4, 20] + [9] * 50), 3) == [3, 9, 20]


def test_a_batch_too_small_for_an_example_is_refused():
    with pytest.raises(UserError, match="at least 101"):
        batches_of([101])


@given(st.lists(st.integers(1, 300), max_size=50))
def test_inference_batches_hold_each_input_once(lengths):
    lengths, seen = np.array(lengths, int), []
    for members, rows, length in inference_batches(lengths, 256):
        assert len(members) <= rows
        assert lengths[members].max() <= length
        seen += members.tolist()
    assert sorted(seen) == list(range(len(lengths)))


@settings(max_examples=10)
@given(LENGTHS, st.integers(0, 20))
def test_each_host_reads_only_its_own_rows_of_the_same_batch(lengths, update):
    batches = batches_of(lengths)
    whole = batches[update].source
    for host in range(2):
        own = np.arange(len(whole)) % 2 == host
        share = batches.share(update, lambda rows, own=own: own).source
        np.testing.assert_array_equal(share, np.where(own[:, None], whole, PADDING))
