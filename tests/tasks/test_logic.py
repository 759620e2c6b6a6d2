import itertools
from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sut import UserError
from sut.config import Config
from sut.data.batching import Batch
from sut.model import PADDING
from sut.tasks.logic.formulas import IDS, OPERATORS, parse, relation
from sut.tasks.logic.generator import generate_pairs
from sut.tasks.logic.hints import ASSIGNMENTS, HINT_BITS, truth_tables
from sut.tasks.logic.notations import to_prefix
from sut.tasks.logic.task import PATTERNS, LogicTask

NOTATIONS = ("brackets", "prefix", "compact")
# Each formula is drawn in the published spelling, in prefix notation and as Python.
FORMULAS = st.recursive(
    st.sampled_from("abcdef").map(lambda name: (name, name, name)),
    lambda inner: (
        inner.map(lambda x: (f"( not {x[0]} )", f"not {x[1]}", f"(not {x[2]})"))
        | st.builds(
            lambda x, op, y: (
                f"( {x[0]} ( {op} {y[0]} ) )",
                f"{op} {x[1]} {y[1]}",
                f"({x[2]} {op} {y[2]})",
            ),
            inner,
            st.sampled_from(["and", "or"]),
            inner,
        )
    ),
    max_leaves=8,
)


def logic_task(layout="classifier", **data):
    return LogicTask(Config(data={"generated_pairs": 4000} | data, model={"layout": layout}))


@pytest.mark.parametrize(
    ("label", "left", "right"),
    [
        ("=", "a", "( not ( not a ) )"),
        ("=", "( not ( a ( and b ) ) )", "( ( not a ) ( or ( not b ) ) )"),
        ("<", "( a ( and b ) )", "a"),
        (">", "( a ( or b ) )", "b"),
        ("^", "c", "( not c )"),
        ("|", "( a ( and b ) )", "( not a )"),
        ("v", "( a ( or b ) )", "( not a )"),
        ("#", "a", "f"),
    ],
)
def test_the_labeller_on_worked_examples(label, left, right):
    assert relation(parse(left), parse(right)) == label


@pytest.mark.slow
@given(FORMULAS)
def test_a_formula_is_read_as_python_reads_it(formula):
    published, prefix, python = formula
    rows = [
        dict(zip("fedcba", values, strict=True)) for values in itertools.product([0, 1], repeat=6)
    ]
    assert parse(published).table == sum(bool(eval(python, row)) << n for n, row in enumerate(rows))
    assert to_prefix(published) == prefix.split()
    assert parse(published.replace("( ", "(").replace(" )", ")").upper()) == parse(published)


@pytest.mark.parametrize(
    "text", ["", "g", "a b", "( a )", "( not a", "( not a ) )", "( a and b )", "( a ( not b ) )"]
)
def test_a_malformed_formula_is_quoted(text):
    with pytest.raises(UserError, match="malformed formula") as error:
        parse(text)
    assert repr(text) in str(error.value)


def test_deep_nesting_does_not_exhaust_the_stack():
    assert parse("( not " * 5000 + "a" + " )" * 5000).table == parse("a").table


def test_generated_pairs_are_distinct_seeded_and_correctly_labelled():
    pairs = generate_pairs(3000, seed=0)
    assert pairs == generate_pairs(3000, seed=0) != generate_pairs(3000, seed=1)
    assert len(set(pairs)) == len(pairs)
    assert all(p.label == relation(parse(p.left.text), parse(p.right.text)) for p in pairs)
    assert 0.45 < Counter(pair.label for pair in pairs)["#"] / len(pairs) < 0.6


def test_generated_training_data_stops_at_six_operators_and_shares_no_pair_with_the_rest():
    task = logic_task()
    splits = {name: task.pairs(name) for name in ["train", "valid", *task.test_splits]}
    assert max(pair.operators for pair in splits["train"] + splits["valid"]) == 6
    assert {pair.operators for pair in splits["test9"]} == {9}
    assert max(Counter(itertools.chain(*splits.values())).values()) == 1


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize("split", "ABC")
def test_no_renaming_or_swap_brings_a_held_out_pattern_into_training(split, notation):
    task = logic_task(split=split, notation=notation, augment=True)

    def has_pattern(pair):
        return any(pattern in side for side in pair for pattern in PATTERNS[split])

    tested = [read_pair(task, task.encode(line)) for line in task.held_out("test").inputs]
    assert tested
    assert all(map(has_pattern, tested))
    assert min(pair.operators for pair in task.pairs("test")) == 7
    assert not any(has_pattern(pair) for pair, _ in augmented(task))


def read_prefix(tokens):
    token = next(tokens)
    if token.startswith("not"):
        rest = tokens if token == "not" else itertools.chain([token.removeprefix("not-")], tokens)
        return f"( not {read_prefix(rest)} )"
    if token in ("and", "or"):
        return f"( {read_prefix(tokens)} ( {token} {read_prefix(tokens)} ) )"
    return token


def read_pair(task, ids):
    """What the model is shown, in the published spelling."""
    sides = task.decode(ids).removeprefix("<start> ").split(" <sep> ")
    if task.config.notation == "brackets":
        return sides
    return [read_prefix(iter(side.split())) for side in sides]


def augmented(task):
    examples = task.examples("train")
    rows = len(examples) + 1
    batch = Batch(examples.source.padded(rows, 70), examples.target.padded(rows, 1))
    source, target = task.augment(batch, np.random.default_rng(0))
    assert (source[-1] == PADDING).all()
    assert source.max() < task.symbols.size
    assert (source != batch.source).any(1).mean() > 0.9
    return [
        (read_pair(task, ids[ids != PADDING]), task.decode(label))
        for ids, label in zip(source[:-1], target[:-1], strict=True)
    ]


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize("layout", ["classifier", "encoder-decoder"])
def test_augmented_pairs_keep_true_labels(layout, notation):
    for pair, label in augmented(logic_task(layout, notation=notation, augment=True)):
        assert relation(*map(parse, pair)) == label


def test_inputs_are_spelled_in_the_notation_of_the_run():
    def spelled(task):
        return task.decode(task.encode("(A(AND(NOT b)))\tc"))

    assert spelled(logic_task("encoder-decoder")) == "( a ( and ( not b ) ) ) <sep> c"
    assert spelled(logic_task(notation="prefix")) == "<start> and a not b <sep> c"


@pytest.mark.parametrize(
    ("split", "line", "tokens"),
    [
        (None, "(not (f (and (not a))))\t(a (or c))", "not-and a not-b <sep> or b c"),
        (None, "(not (not e))\t(not (not (not e)))", "a <sep> not-a"),
        ("A", "(f (or a))\t(not c)", "or b a <sep> not-c"),
        ("A", "(f (or e))\t(d (or c))", "or b c <sep> or d e"),
    ],
)
def test_compact_notation_joins_negations_and_names_variables_in_order(split, line, tokens):
    task = logic_task(notation="compact", split=split)
    assert task.decode(task.encode(line)) == f"<start> {tokens}"


def test_compact_notation_refuses_a_variable_that_training_never_had(tmp_path):
    task, line = (
        logic_task(notation="compact", path=str(tmp_path)),
        "(a (and b))\t(c (or (d (or e))))",
    )
    with pytest.raises(UserError, match="has 5 variables"):
        task.encode(line)
    (tmp_path / "test0").write_text(f"#\ta\tb\n#\t{line}")
    with pytest.raises(UserError, match=r"test0, line 2: .* has 5 variables"):
        task.prepare()


@pytest.mark.parametrize(("notation", "seen"), [("prefix", 1), ("compact", 2)])
def test_a_pair_with_the_tokens_of_a_training_pair_counts_as_seen(tmp_path, notation, seen):
    for n in range(7):
        (tmp_path / f"train{n}").write_text("#\ta\t( not b )" * (n == 1))
    task = logic_task(notation=notation, path=str(tmp_path))
    task.provenance = task.provenance_after(None)
    assert task.seen_in_training(["a\t( not b )", "f\t( not c )", "a\t( not a )"]) == seen


def test_only_compact_notation_adds_to_the_vocabulary_of_stored_runs():
    assert [logic_task(notation=name).symbols.size for name in NOTATIONS] == [20, 20, 28]


CLEAN = "<\t( a ( and b ) )\ta\nv\t( a ( or b ) )\t( not a )\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", ";") + ";;\n",
        "\n" + CLEAN.upper().replace("\n", "\n\n"),
        CLEAN.replace("( ", "(").replace(" )", ")").rstrip(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "test1").write_text(CLEAN)
    (tmp_path / "test2").write_bytes(text.encode())
    task = logic_task(path=str(tmp_path))
    assert task.pairs("test2") == task.pairs("test1")
    assert [pair.label for pair in task.pairs("test1")] == ["<", "v"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"label\tlhs\trhs\n", "line 1: 'label.*header"),
        (b"#\ta\tb\n#\ta\t( b\n", "line 2: malformed formula '\\( b'"),
        (b"#\ta\tb\n\n#\t\xe9\tb\n", "line 3: this is not UTF-8"),
        (b"=\ta\t" + b"( not " * 200 + b"a" + b" )" * 200, "line 1: .* 603 tokens"),
    ],
)
def test_a_fault_in_a_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "test1").write_bytes(content)
    with pytest.raises(UserError, match=f"test1, {message}"):
        logic_task(path=str(tmp_path)).examples("test1")


def test_training_reads_train0_to_train6_alone_and_keeps_every_tenth_pair(tmp_path):
    pairs = generate_pairs(1000, seed=0)[:70]
    for n in range(13):
        lines = [f"{p.label}\t{p.left.text}\t{p.right.text}\n" for p in pairs[10 * n : 10 * n + 10]]
        (tmp_path / f"train{n}").write_text("".join(lines) or "must not be read")
    task = logic_task(path=str(tmp_path))
    assert task.pairs("valid") == pairs[9::10]
    assert task.pairs("train") == [pair for pair in pairs if pair not in pairs[9::10]]


@pytest.mark.slow
@given(FORMULAS, FORMULAS)
def test_a_hint_is_the_truth_table_of_the_subformula_at_its_operator(left, right):
    tokens = ["<start>", *left[1].split(), "<sep>", *right[1].split()]
    source = np.full((1, 128), PADDING)
    source[0, : len(tokens)] = [IDS[token] for token in tokens]

    expected = np.full((source.shape[1], len(ASSIGNMENTS)), PADDING)
    for place, token in enumerate(tokens):
        if token in OPERATORS:
            table = parse(read_prefix(iter(tokens[place:]))).table
            expected[place] = [table >> row & 1 for row in ASSIGNMENTS]
    np.testing.assert_array_equal(jax.jit(truth_tables)(source)[0], expected)


def test_the_assignments_of_a_hint_cover_any_five_variables():
    for left_out in range(6):
        assert len({row & ~(1 << left_out) for row in ASSIGNMENTS}) == 32
    assert len(ASSIGNMENTS) == HINT_BITS
