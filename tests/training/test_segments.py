"""Updates that each take a segment of the loop, and truncated backpropagation with halting."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sut
from sut.config.files import load_config
from sut.data.batching import Batch
from sut.errors import UserError
from sut.model.depth import Unrolling
from sut.model.weights import abstract_model, weights_of, with_weights
from sut.training.losses import Correctness, ForwardPass
from sut.training.step import TrainStep
from tests.support import TINY, VOCAB, random_ids, randomised, read_metrics, small_model

SMALL = (
    "model.width=8 model.steps=6 model.dtype=float32 model.attention.heads=1 "
    "model.attention.head_dim=8 model.feed_forward.hidden=8 optimizer.name=adam "
    "train.segment_steps=2 train.segments=4 train.batch_tokens=324"
)
LENGTHS = [9, 7, 5, 0]
BATCHES = [Batch(random_ids(LENGTHS, 9, n), random_ids(LENGTHS, 9, 9 + n)) for n in range(3)]
assert_close = partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-4)


def carries(settings):
    """The model, and the gradients and the carry after each of three batches, at fixed weights."""
    config = load_config("sudoku", [*SMALL.split(), *settings.split()])
    step, model = TrainStep(config, VOCAB), randomised(abstract_model(config.model, VOCAB))
    rows, found = step.fitted_rows(len(LENGTHS)), []
    carry = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), step.carry_shapes(((rows, 9),) * 2))
    take = jax.jit(step.gradients)
    for done, batch in enumerate(BATCHES):
        gradients, _, (_, carry) = take(weights_of(model), batch.padded_to(rows), done, carry)
        carry = jax.device_get(carry)
        found.append((jax.device_get(gradients), jax.tree.map(lambda x: x[: len(LENGTHS)], carry)))
    return config, weights_of(model), found


@pytest.mark.slow
def test_segments_add_up_to_the_whole_loop_and_rows_take_turns():
    settings = "model.halting_rule=stick-breaking model.threshold=0.95 train.microbatch_tokens=162"
    config, weights, found = carries(settings)
    model = with_weights(abstract_model(config.model, VOCAB), weights)
    whole = jax.jit(lambda model: model.encode(BATCHES[0].source))(model)
    assert whole.depth[0].min() < whole.depth[0].max()
    assert whole.depth[0].max() > 4

    last = found[-1][1]
    jax.tree.map(lambda a, b: assert_close(a[0], b[0]), last.loop.halting, whole.end)
    # The time of row 2 was up after two updates, and row 3 never has a token.
    assert [x.loop.goes_on[2:].tolist() for _, x in found[:2]] == [[True, False], [False, False]]
    for side, first, third in zip(last.batch, BATCHES[0], BATCHES[2], strict=True):
        np.testing.assert_array_equal(side[[0, 2]], [first[0], third[2]])


@pytest.mark.slow
def test_a_resumed_run_goes_on_from_the_carried_state(tmp_path, puzzles):
    settings = [*SMALL.split(), f"data.path={puzzles}", "train.log_every=1", "train.trackers=none"]
    settings += ["train.updates=6", "optimizer.warmup=1", "eval.batch_tokens=128"]

    def stop(event):
        if event.update == 2:
            event.stop()

    sut.train("sudoku", settings, out=tmp_path / "whole")
    sut.train("sudoku", settings, out=tmp_path / "broken", callbacks=[stop])
    sut.train("sudoku", settings, out=tmp_path / "broken")
    logs = [[x["loss"] for x in read_metrics(tmp_path / run)] for run in ("whole", "broken")]
    assert len(logs[0]) == 6
    assert logs[0] == logs[1]


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("model.tied=false model.halting=false", "model.tied=true"),
        ("train.buckets=2", "train.buckets=1"),
        ("model.step_embedding=learned", "model.step_embedding=none"),
        ("model.adapter_rank=2", "model.adapter_rank=0"),
        ("model.attention.pattern=strided", "model.attention.combine=union"),
        ("model.log_steps=true", "model.log_steps=false"),
        ("model.halting_rule=ponder", "another model.halting_rule"),
        ("loss.extra=none", "loss.extra=correctness"),
    ],
)
def test_what_cannot_be_carried_or_trained_is_refused(setting, advice):
    with pytest.raises(UserError, match=advice):
        TrainStep(load_config("sudoku", setting.split()), VOCAB)


def test_a_decoder_has_no_segments():
    config = load_config(TINY, ["model.layout=encoder-decoder", "train.segment_steps=2"])
    with pytest.raises(UserError, match="an encoder alone"):
        TrainStep(config, VOCAB)


@pytest.mark.slow
def test_with_halting_the_gradient_passes_through_only_the_last_steps():
    dense = {"attention": {"heads": 1, "head_dim": 4}, "feed_forward": {"hidden": 8}}
    loop = small_model(layout="tagger", **dense).encoder.loop
    x, mask = np.random.default_rng(0).normal(size=(2, 6, 16)), np.ones((2, 6), bool)

    def output(scales, unrolling):
        def scaled(step, carry):
            return step.h * scales[step.number], carry, None

        found = loop.run(scaled, jnp.float32(x), mask, steps=4, threshold=0.8, unrolling=unrolling)
        return found.output.sum(), found.depth

    both = jax.value_and_grad(output, has_aux=True)
    ((whole, depth), by_step), (cut, by_last_steps) = jax.jit(
        lambda scales: (both(scales, None), both(scales, Unrolling(jnp.array(4), 2)))
    )(jnp.array([1.1, 0.9, 1.2, 0.8]))
    assert depth.min() <= 2 < depth.max()
    jax.tree.map(assert_close, cut, (whole, depth))
    assert np.all(by_step[:3])
    assert_close(by_last_steps, by_step * np.array([0, 0, 1, 1]))
    settings = ["train.backprop_steps=1", "model.injection=add", "train.depth=uniform"]
    assert TrainStep(load_config(TINY, settings), VOCAB).config.model.halting


@pytest.mark.slow
def test_a_confident_token_halts_and_its_head_learns_whether_it_is_right():
    dense = {"attention": {"heads": 1, "head_dim": 4}, "feed_forward": {"hidden": 8}}
    model = small_model(layout="tagger", halting_rule="confidence", threshold=0.75, **dense)
    source, target = BATCHES[0]

    @jax.jit
    def run(model):
        logits, stacks, _ = model(source)
        loss = Correctness(load_config("sudoku").loss)
        return logits, stacks["encoder"], loss.sums(ForwardPass(stacks, source, target, model))

    logits, stack, loss = jax.device_get(run(model))
    real, p = source >= 0, 1 - np.exp(stack.end.log_remaining)
    early = real & (stack.depth < 4)
    assert 0 < early.sum() < real.sum()
    assert p[early].min() > 0.75
    assert_close(loss.value, -np.log(np.where(logits.argmax(-1) == target, p, 1 - p)[real]).mean())
