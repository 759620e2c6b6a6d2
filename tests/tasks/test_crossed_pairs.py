"""The loss on the formulas of a logic batch, paired anew."""

import itertools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import sut
from sut import UserError
from sut.config.files import load_config
from sut.model import PADDING
from sut.model.extra_loss import ForwardPass
from sut.model.weights import abstract_model
from sut.tasks import make_task
from sut.tasks.logic.crossed_pairs import CrossedPairs, choose_partners, relations
from sut.tasks.logic.formulas import IDS, parse, relation
from sut.tasks.logic.generator import generate_pairs
from tests.support import TINY, randomised, read_metrics

CROSSED = [
    "loss.extra=crossed-pairs",
    "model.pair_encoder=siamese",
    "model.segment_embedding=false",
    "model.dropout=0",
    "model.kernels=reference",  # Quick to compile.
]


def words_of(formulas):
    return np.array([divmod(formula.table, 2**32) for formula in formulas], np.uint32)


def test_relations_are_those_of_the_labeller():
    formulas = [pair.left for pair in generate_pairs(300, seed=1)]
    tables = words_of(formulas)
    expected = [[IDS[relation(x, y)] for y in formulas] for x in formulas]
    assert len(np.unique(expected)) == 7
    np.testing.assert_array_equal(relations(tables[:, None], tables[None]), expected)


def test_half_of_the_places_go_first_to_related_formulas_and_none_to_empty_rows():
    tables = words_of(map(parse, ["a", "b", "a", "c", "d", "( not a )", "a", "a"]))
    real = np.arange(8) != 2
    assert choose_partners(tables, real, 4)[0].tolist() == [5, 6, 1, 3]


def test_empty_rows_change_no_formulas_partners():
    tables = words_of(pair.left for pair in generate_pairs(100, seed=1))[:24]
    choose = jax.jit(choose_partners, static_argnums=2)
    real = np.arange(64) % 32 < 12  # After the left formulas, and after the right ones.
    padded = np.zeros((64, 2), np.uint32)
    padded[real] = tables
    expected = np.flatnonzero(real)[choose(tables, np.ones(24, bool), 2)]
    np.testing.assert_array_equal(choose(padded, real, 2)[real], expected)


@pytest.mark.slow
def test_it_is_the_cross_entropy_of_running_the_model_on_the_new_pairs():
    config = load_config(TINY, CROSSED)
    task = make_task(config)
    model = randomised(abstract_model(config.model, task.symbols))
    formulas = ["( a ( and b ) )", "a", "( not a )", "( b ( or ( not c ) ) )"]

    def batch(pairs, rows):
        source = np.full((rows, 16), PADDING, np.int32)
        for row, pair in enumerate(pairs):
            ids = task.encode("\t".join(pair))
            source[row, : len(ids)] = ids
        return source

    @nnx.jit
    def crossed(model, source):
        forward = ForwardPass(model(source).stacks, source, source[:, :1], model)
        return CrossedPairs(config.loss).sums(forward)

    found = crossed(model, batch([formulas[:2], formulas[2:]], rows=3))
    pairs = list(itertools.permutations(formulas, 2))
    logits = jax.jit(lambda source: model(source).logits[:, 0])(batch(pairs, len(pairs)))
    labels = np.array([IDS[relation(*map(parse, pair))] for pair in pairs])
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    assert found.tokens == len(pairs)
    assert found.value == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.slow
def test_a_run_logs_it_and_lowers_it(tmp_path):
    sut.train(TINY, [*CROSSED, "train.microbatch_tokens=128"], out=tmp_path / "run")
    logged = [row["crossed-pairs"] for row in read_metrics(tmp_path / "run") if "loss" in row]
    assert logged[-1] < logged[0]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.notation=brackets", "crossed-pairs needs logic with data.notation=prefix"),
        ("model.pair_encoder=joint", "Set model.pair_encoder=siamese"),
    ],
)
def test_it_is_refused_where_it_cannot_work(setting, message):
    with pytest.raises(UserError, match=message):
        load_config(TINY, [*CROSSED, setting])
