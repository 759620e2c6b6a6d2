"""State that gradients do not train, the average of the weights, and frozen weights."""

import re
import shutil
from collections import defaultdict
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import sut
from sut import parts
from sut.config.files import load_config
from sut.data.batching import Batch
from sut.kernels import select_kernels
from sut.model.norms import LayerNorm, RMSNorm
from sut.model.router import make_router
from sut.model.state import next_state, variable
from sut.model.weights import weights_of, with_weights
from sut.storage.run_folder import RunFolder
from sut.tasks import make_task
from sut.training.footprint import footprint
from sut.training.freezing import frozen_names
from sut.training.resumption import saved_state
from sut.training.step import TrainStep
from sut.training.train_state import averaged
from tests.support import RELEASE, TINY, VOCAB, random_ids, randomised, read_metrics, small_config

pytestmark = pytest.mark.usefixtures("own_registry")
QUICK = ["model.kernels=reference", "model.dropout=0", "model.steps=2", "train.trackers=none"]
QUICK += ["model.attention.positions=none", "model.norm_type=rms", "data.generated_tests=1"]
BATCH = Batch(random_ids([9, 9, 9, 2, 1, 0], 9), random_ids([1] * 5 + [0], 1))
FEED_FORWARD = "encoder.blocks.0.feed_forward"
assert_same = partial(jax.tree.map, np.testing.assert_array_equal)


class Counting(parts.LinearRouter):
    def setup(self, rngs):
        super().setup(rngs)
        self.load = nnx.Variable(jnp.zeros(self.config.experts, int))

    def update_state(self, sums):
        self.load[...] += sums.load.sum(0).astype(int)


class Centred(parts.Activation):
    def setup(self, rngs):
        self.mean = variable(jnp.zeros(self.hidden), ("features",))
        self.tokens = nnx.Variable(jnp.zeros((), int))

    def __call__(self, x):
        return jax.nn.relu(x) - self.mean[...][None] * (self.tokens[...] > 0)

    def state_sums(self, forward):
        stack = forward.stacks["encoder"]
        return jnp.where(stack.mask[..., None], stack.states, 0).sum((0, 1)), stack.mask.sum()

    def update_state(self, sums):
        self.mean[...] += 0.1 * (sums[0] / sums[1] - self.mean[...])
        self.tokens[...] += sums[1]


def step_of(*settings):
    return TrainStep(load_config(TINY, [*QUICK, *settings]), VOCAB)


@pytest.mark.slow
def test_state_the_average_and_frozen_weights_resume_exactly(tmp_path, command, monkeypatch):
    monkeypatch.setattr("sut.training.assembly.check_independence", lambda _: None)  # It is slow.
    parts.register("counting")(Counting)
    parts.register("centred")(Centred)
    settings = [*QUICK, "model.feed_forward.router=counting", "loss.balance=bias", "train.ema=0.5"]
    settings += ["model.feed_forward.activation=centred", "train.microbatch_tokens=128"]
    settings += ["train.freeze=*.self_attention", "optimizer.weight_decay=0.1", "train.updates=6"]
    settings += ["model.halting=false"]
    settings += ["train.log_every=1", "eval.checkpoint=latest", "train.keep_best=2"]
    seen = []

    def watch(event):
        seen.append(jax.device_get(event.model().weights))
        if event.update == 3:
            event.stop()

    def saved(update):
        shapes = TrainStep(model.config, model.task.symbols).state_shapes().stored()
        return jax.device_get(RunFolder(tmp_path).checkpoints.load(update, **shapes))

    for _ in range(2):
        model = sut.train(TINY, settings, out=tmp_path, callbacks=[watch])
    resumed, records = saved(6), read_metrics(tmp_path)
    shutil.rmtree(tmp_path)
    sut.train(TINY, [*settings, "train.validate_every=3"], out=tmp_path)
    assert_same(saved(6), resumed)
    assert_same(seen[-1], resumed["weights"])
    assert_same(dict(model.weights), resumed["weights"])

    weights, raw = resumed["weights"], resumed["unaveraged"]
    up = f"{FEED_FORWARD}.up.kernel"
    share = 0.5 / (1 - 0.5**6)
    np.testing.assert_allclose(weights[up], seen[4][up] + share * (raw[up] - seen[4][up]), 0, 1e-6)
    assert abs(weights[up] - raw[up]).max() > 1e-4

    assert weights[f"{FEED_FORWARD}.activation.tokens"] == sum(x["tokens"] for x in records)
    passes = sum(x["tokens"] * x["mean_depth"] for x in records)
    assert weights[f"{FEED_FORWARD}.router.load"].sum() == round(2 * passes)
    signs = [np.sign(0.25 - np.array(x["expert_load"]["encoder/feed_forward"])) for x in records]
    bias = weights[f"{FEED_FORWARD}.router.selection_bias"]
    np.testing.assert_allclose(bias, 0.01 * sum(signs), atol=1e-6)
    assert records[0]["loss"] == pytest.approx(
        records[0]["cross_entropy"] + records[0]["act"] / 1e3
    )

    frozen = {name for name in weights if ".self_attention." in name}
    assert_same(*({name: x[name] for name in frozen} for x in (seen[0], weights)))
    state = {name for name in weights if re.search(r"\.(load|mean|tokens|selection_bias)$", name)}
    assert set(resumed["optimizer"][1].mu) == set(raw) == set(weights) - frozen - state
    assert model.parameters == sum(x.size for name, x in weights.items() if name not in state)

    assert command("export", tmp_path, "--out", tmp_path / "export").status == 0
    assert_same(dict(sut.load(tmp_path / "export").weights), weights)
    mean = sut.load(tmp_path, ["eval.checkpoint=best", "eval.average=2"]).weights
    assert mean[f"{FEED_FORWARD}.router.load"].dtype == np.int32


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("self.count[...] += 1", r"activation\.count in the forward pass.*update_state"),
        ("self.last = 1", "an attribute.*update_state"),
    ],
)
def test_assigning_in_the_forward_pass_names_the_hook(statement, message):
    @parts.register("eager")
    class Eager(parts.Activation):
        def setup(self, rngs):
            self.count = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            exec(statement, {"self": self})
            return x

    with pytest.raises(sut.UserError, match=message):
        footprint(load_config(TINY, [*QUICK, "model.feed_forward.activation=eager"]), 4, 1)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("self.load.set_value(self.load[:1])", "another shape"),
        ("self.out.kernel[...] *= 2", "Make it an nnx.Variable"),
    ],
)
def test_a_faulty_hook_is_named(statement, message):
    @parts.register("faulty")
    class Faulty(Counting):
        def update_state(self, sums):
            exec(statement, {"self": self})

    step = step_of("model.feed_forward.router=faulty")
    weights, sums = weights_of(randomised(step.model)), defaultdict(lambda: {"own": None})
    with pytest.raises(sut.UserError, match=message):
        next_state(step.model, weights, sums, step.config.loss)


def test_the_bias_sways_the_choice_and_not_the_gates():
    config = small_config(feed_forward={"experts": 4, "router": "sigmoid", "selection_bias": True})
    router = randomised(
        nnx.eval_shape(lambda: make_router(16, config.feed_forward, rngs=nnx.Rngs(0)))
    )
    weights = weights_of(router) | {"selection_bias": np.float32([0, 0, 50, 0])}
    x = np.random.default_rng(0).normal(size=(2, 5, 16)).astype("f")
    live = select_kernels("reference")(np.ones((2, 5), bool))
    routing = jax.jit(lambda weights: with_weights(router, weights)(x, live))(weights)
    assert (routing.chosen == 2).all()
    expected = 1 / (1 + np.exp(-x @ np.asarray(weights["out.kernel"])[:, 2:3]))
    np.testing.assert_allclose(routing.gates, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["prelude=1 group=2", "tied=false halting=false"])
def test_each_router_is_given_its_own_usage(layout):
    step = step_of("loss.balance=bias", *(f"model.{x}" for x in layout.split()))
    key = jax.random.key(0)
    tally = jax.jit(lambda weights: step.forward(weights, BATCH, key)[1]())
    counts, sums, _ = jax.device_get(tally(weights_of(randomised(step.model))))
    sums = {path: found for path, found in sums.items() if path.endswith(".router")}
    assert len(sums) == 2 + step.config.model.tied
    for path, found in sums.items():
        _, part, number, *_ = path.split(".")
        prefix = part.replace("blocks", "group") * step.config.model.tied
        expected = counts[f"load/encoder/{prefix}{number}/feed_forward"]
        np.testing.assert_array_equal(found["usage"].load.sum(0), expected)


@cache
def lowered(*settings):
    step = step_of(*settings)
    weights = weights_of(randomised(step.model))
    return jax.jit(step.gradients).lower(weights, BATCH, 0), weights


def products(*settings):
    return lowered(*settings)[0].compile().as_text().count(" dot(")


@pytest.mark.slow
def test_with_a_bias_microbatches_take_one_forward_pass_and_give_the_whole_gradient():
    whole, split = ("loss.balance=bias",), ("loss.balance=bias", "train.microbatch_tokens=100")
    assert products(*split) == products(*whole) > 0
    found = (x.compile()(weights, BATCH, 0) for x, weights in (lowered(*split), lowered(*whole)))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), *found)


@pytest.mark.slow
def test_frozen_weights_take_no_gradient_and_no_memory():
    settings = ("loss.balance=bias", "train.freeze=!classifier")
    program, _ = lowered(*settings)
    assert set(program.out_info[0]) == {"classifier.bias", "classifier.kernel"}
    assert products(*settings) < products("loss.balance=bias") / 2
    memory = footprint(load_config(TINY, [*QUICK, *settings, "train.ema=0.9"]), 9, 1)[
        "memory_bytes"
    ]
    assert memory["gradients"] == memory["average"] < memory["weights"] / 10
    assert memory["optimizer"] == 2 * memory["gradients"] + 8


def test_patterns_apply_in_order():
    names = ["embedding.table", "decoder.blocks.1.up", "decoder.blocks.10.up", "decoder.adapters.0"]
    assert frozen_names(["embedding", "*.blocks.1"], names) == set(names[:2])
    assert frozen_names(["!*.adapters"], names) == set(names[:3])
    assert frozen_names(["decoder", "!*.up", "*.10.*"], names) == set(names[2:])


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("embeding", "'embeding' matches no weight. The nearest are embedding, "),
        ("feed_forward", "The nearest are *.feed_forward, "),
        ("*", "leaves nothing to train"),
    ],
)
def test_a_useless_pattern_is_refused(patterns, message):
    with pytest.raises(sut.UserError, match=re.escape(message)):
        step_of(f"train.freeze={patterns}")


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=6), st.sampled_from([0.5, 0.9, 0.99999]))
def test_the_average_owes_nothing_to_where_it_starts(values, decay):
    average = 9.0
    for update, value in enumerate(values, start=1):
        average = averaged(average, value, decay, update)
    expected = np.average(values, weights=decay ** np.arange(len(values))[::-1])
    assert float(average) == pytest.approx(expected, abs=1e-5)


def test_a_run_whose_variable_was_trained_resumes(monkeypatch):
    """Its layer norms stand in for a user's, whose `bias` was no `nnx.Param`."""

    def setup(self, rngs):
        RMSNorm.setup(self, rngs)
        self.bias = nnx.Variable(jnp.zeros(self.width))

    def moments():
        step = TrainStep(config, make_task(config).symbols)
        return saved_state(run.checkpoints, 40, step, notes.append).optimizer[1].mu

    run, notes = RunFolder(RELEASE / "logic/run"), []
    config = run.trained_config()
    before = moments()
    monkeypatch.setattr(LayerNorm, "setup", setup)
    monkeypatch.setattr("sut.model.weights.generation", lambda: -1)
    assert_same(moments(), {name: x for name, x in before.items() if "norm.bias" not in name})
    assert re.match(r"warning: gradients no longer train encoder\.blocks\.0\.residuals", *notes)
