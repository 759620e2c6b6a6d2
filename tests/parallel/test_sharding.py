"""Meshes of 8 virtual CPU devices against one device.

JAX fixes its devices when it starts, so the functions that need 8 run in a process of their own.
"""

import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache, partial
from io import StringIO
from unittest import mock

import jax
import numpy as np
import pytest

from sut import UserError
from sut.cli import main
from sut.config.files import load_config
from sut.data.batching import Batch
from sut.inference.programs import Programs
from sut.inference.search import search
from sut.model.weights import abstract_model, weights_of, with_weights
from sut.parallel import Partitioner
from sut.parallel.mesh import mesh_shape
from sut.tasks import make_task
from sut.training.step import TrainStep
from sut.training.train_state import TrainState
from tests.support import TINY, VOCAB, random_ids, randomised, read_metrics
from tests.training.test_segments import carries

SETTINGS = [
    "model.dropout=0",
    "model.norm=post",
    "model.threshold=0.8",
    "model.attention.experts=4",
    "model.attention.top_k=2",
    "model.feed_forward.experts=8",
    "loss.mim_weight=0.5",
    "loss.switch_weight=0.1",
    "loss.act_weight=0.1",
    "optimizer.epsilon=1e-4",  # Adam would blow up the rounding of a gradient that should be 0.
]
ONE_DEVICE = "mesh.data=1"
MIXED = "mesh.fsdp=2 mesh.expert=2"
FEED_FORWARD = "encoder.blocks.0.feed_forward"
# The shard of a bank of experts (8, 16, 16), of its router (16, 8) and of the embedding (11, 16).
SHARDS = {
    "mesh.data=8": [(8, 16, 16), (16, 8), (11, 16)],
    "mesh.fsdp=8": [(8, 2, 16), (2, 8), (11, 2)],
    "mesh.data=1 mesh.expert=4": [(2, 16, 16), (16, 8), (11, 16)],
    f"{MIXED} train.microbatch_tokens=16 model.remat=true": [(4, 8, 16), (8, 8), (11, 8)],
}
assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0, equal_nan=False)


@pytest.fixture(scope="module")
def on_8_devices():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8"):
            assert pool.submit(count_devices).result() == 8
        yield lambda *call: pool.submit(*call).result()


def count_devices():
    return jax.device_count()


@cache
def three_updates(mesh):
    step = TrainStep(load_config(TINY, SETTINGS + mesh.split()), VOCAB)
    partitioner, weights = step.partitioner, weights_of(randomised(step.model))
    state = TrainState(weights, step.optimizer.init(weights))
    state = jax.device_put(state, partitioner.shardings(state))
    rows, history = step.fitted_rows(13), []
    program = step.trace(((rows, 9), (rows, 1))).lower().compile()
    for done in range(3):
        # Some devices get long rows, some short ones and some none.
        lengths = [9, 9, 9, 9, 1, 2, 7, 4, 5, 9, 3, 1, 8]
        batch = Batch(random_ids(lengths, 9, done), random_ids([1] * 13, 1, done)).padded_to(rows)
        signals = partitioner.put_rows(np.arange(partitioner.mesh.size, dtype=np.int32))
        old, batch = state, jax.tree.map(partitioner.put_rows, batch)
        state, metrics = program(state, batch, np.int32(done), signals)
        assert all(x.is_deleted() for x in old.weights.values())  # Donated.
        assert metrics.pop("signal") == partitioner.mesh.size - 1
        history.append(metrics)
    names = [
        f"{FEED_FORWARD}.up.kernel",
        f"{FEED_FORWARD}.router.out.kernel",
        "embedding.embedding",
    ]
    shards = [
        [part[name].addressable_shards[0].data.shape for name in names]
        for part in (state.weights, state.optimizer[1].nu)
    ]
    return *jax.device_get((history, state.weights)), shards, program.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("mesh", SHARDS)
def test_a_mesh_trains_as_one_device_does(on_8_devices, mesh):
    expected_history, expected_weights, _, _ = on_8_devices(three_updates, ONE_DEVICE)
    history, weights, shards, program = on_8_devices(three_updates, mesh)
    assert np.count_nonzero(expected_history[0]["depths/encoder"]) > 1
    assert expected_history[0]["mim"] < -0.05
    jax.tree.map(assert_close, history, expected_history)
    jax.tree.map(assert_close, weights, expected_weights)
    assert shards == [SHARDS[mesh]] * 2
    assert ("all-to-all" in program) == ("expert" in mesh)
    assert ("all-gather" in program) == ("fsdp" in mesh)
    sorted_sizes = [int(n) for n in re.findall(r"= s32\[(\d+)\]\S* sort\(", program)]
    assert sorted_sizes or "expert" not in mesh
    assert all(size < 13 * 9 for size in sorted_sizes)  # Fewer pairs than the batch has tokens.


@pytest.mark.slow
def test_the_carried_state_does_not_depend_on_how_the_batch_is_split(on_8_devices):
    *_, expected = on_8_devices(carries, ONE_DEVICE)
    *_, found = on_8_devices(carries, "mesh.data=1 mesh.fsdp=2 train.microbatch_tokens=54")
    assert expected[-1][1].loop.goes_on.any()
    jax.tree.map(assert_close, found, expected)


@cache
def crossed_gradients(split):
    """With every loss of the logic task. Two partners make a formula look past only 16 others."""
    settings = ["model.pair_encoder=siamese", "model.segment_embedding=false", "model.width=40"]
    settings += ["loss.extra=crossed-pairs", "loss.crossed-pairs.partners=2", "loss.hint_weight=1"]
    # The rest is chosen to compile quickly.
    settings += ["model.tied=false", "model.halting=false", "model.steps=1", "model.dropout=0"]
    settings += ["model.feed_forward.experts=1", "model.feed_forward.top_k=1"]
    settings += ["model.attention.positions=none", "model.kernels=reference"]
    config = load_config(TINY, settings + split.split())
    task = make_task(config)
    step = TrainStep(config, task.symbols, losses=task.losses())
    examples = task.examples("train").select(np.arange(13))
    batch = Batch(examples.source.padded(13, 32), examples.target.padded(13, 1))
    batch = batch.padded_to(step.fitted_rows(13))
    weights = weights_of(randomised(step.model))
    return jax.device_get(jax.jit(step.gradients)(weights, batch, 0))


@pytest.mark.slow
def test_a_loss_that_compares_rows_does_not_depend_on_how_the_batch_is_split(on_8_devices):
    expected = on_8_devices(crossed_gradients, ONE_DEVICE)
    found = on_8_devices(crossed_gradients, "mesh.data=2 mesh.fsdp=2 train.microbatch_tokens=32")
    assert expected[1]["crossed-pairs"] > 1
    jax.tree.map(partial(assert_close, rtol=1e-4), found, expected)


@pytest.mark.slow
def test_microbatches_give_the_gradient_of_the_whole_batch():
    batch = Batch(random_ids([9, 9, 9, 2, 1, 0], 9), random_ids([1] * 5 + [0], 1))

    def gradients(*settings):
        config = load_config(
            TINY,
            [
                *SETTINGS,
                "model.attention.experts=1",
                *settings,
                ONE_DEVICE,
                "model.attention.top_k=1",
            ],
        )
        step = TrainStep(config, VOCAB)
        weights = weights_of(randomised(step.model))
        return step.microbatches, jax.jit(step.gradients)(weights, batch, 0)

    (one, whole), (three, added) = gradients(), gradients("train.microbatch_tokens=100")
    assert (one, three) == (1, 3)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), added, whole)


def searched(mesh):
    dense = ["model.attention.experts=1", "model.attention.top_k=1", "model.layout=encoder-decoder"]
    config = load_config(TINY, [*SETTINGS, *dense, "decode.beam=2", *mesh.split()])
    partitioner, model = Partitioner(config), abstract_model(config.model, VOCAB._replace(end=4))

    def best(weights, threshold, source):
        module, allowed = with_weights(model, weights), np.ones(VOCAB.size, bool)
        return search(module, source, config.decode, allowed, threshold, partitioner.kernels).best

    weights = weights_of(randomised(model))
    weights = jax.device_put(weights, partitioner.shardings(weights))
    return Programs(best, partitioner)(weights, 0.8, random_ids([6, 1, 3, 6, 2], 6))[0]


@pytest.mark.slow
def test_decoding_on_a_mesh_gives_the_answers_of_one_device(on_8_devices):
    expected = on_8_devices(searched, ONE_DEVICE)
    assert len({tuple(row) for row in expected.tokens}) > 1
    jax.tree.map(assert_close, on_8_devices(searched, "mesh.expert=8"), expected)


def printed(*arguments):
    with redirect_stdout(StringIO()) as output:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(output.getvalue())


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_and_evaluates_on_one_device(on_8_devices, tmp_path):
    quick = ["model.kernels=reference", "data.generated_tests=1"]  # Less to compile.
    train = [
        "train",
        TINY,
        *quick,
        "model.dropout=0",
        "train.log_every=1",
        "train.updates=12",
        "--out",
    ]
    expected = printed(*train, tmp_path / "unbroken")
    printed(*train, tmp_path / "moved", "train.updates=4")
    on_mesh = on_8_devices(printed, *train, tmp_path / "moved", *MIXED.split())
    for ours, theirs in zip(*map(read_metrics, sorted(tmp_path.iterdir())), strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert_close(ours["loss"], theirs["loss"])
    assert load_config(tmp_path / "moved/config.yaml").mesh.expert == 2
    on_one = printed("eval", tmp_path / "moved")
    for scores in (*on_mesh["splits"].values(), *on_one["splits"].values()):
        del scores["seconds"]
    assert on_one == on_mesh
    assert on_one["splits"].keys() == expected["splits"].keys()


def initial_shards(mesh):
    state = TrainStep(load_config(TINY, mesh.split()), VOCAB).initial_state()
    name = f"{FEED_FORWARD}.up.kernel"
    parts = (state.weights[name], state.optimizer[1].mu[name])
    return [x.addressable_shards[0].data.shape for x in parts], np.asarray(parts[0])


@pytest.mark.slow
def test_the_first_state_is_made_sharded_and_is_the_same_on_any_mesh(on_8_devices):
    shapes, weight = on_8_devices(initial_shards, MIXED)
    assert shapes == [(2, 8, 16)] * 2
    np.testing.assert_allclose(weight, initial_shards(ONE_DEVICE)[1], atol=1e-6)


@pytest.mark.parametrize(
    ("mesh", "outcome"),
    [
        ("", (8, 1, 1)),
        ("mesh.fsdp=2 mesh.expert=4", (1, 2, 4)),
        ("mesh.data=2", (2, 1, 1)),
        ("mesh.expert=8", r"the experts \(4\)\. Sizes of mesh.expert that work: 1, 2, 4\."),
        ("mesh.expert=2 mesh.fsdp=3", r"Sizes of mesh.fsdp that work: 1, 2, 4\."),
        ("mesh.data=3", r"the devices \(8\)\. Sizes of mesh.data that work: 1, 2, 4, 8\."),
        ("mesh.data=8 mesh.fsdp=2", r"Sizes of mesh.data that work: 1, 2, 4\."),
    ],
)
def test_a_mesh_must_divide_the_devices_and_the_experts(mesh, outcome):
    config = load_config(TINY, mesh.split())
    if isinstance(outcome, tuple):
        assert mesh_shape(config, 8) == outcome
    else:
        with pytest.raises(UserError, match=outcome):
            mesh_shape(config, 8)


def test_a_bad_mesh_is_refused_before_anything_is_written(refused, tmp_path):
    assert "that work" in refused("train", TINY, "mesh.fsdp=7", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
