import gzip
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sut import UserError
from sut.config.files import load_config
from sut.data.batching import Batch
from sut.model import PADDING
from sut.tasks import make_task
from sut.tasks.cfq.queries import group, spell_query, spell_question, ungroup, with_commas
from tests.archives import write_cfq_archive

NAMES, PREDICATES = st.sampled_from(["?x0", "M0", "M1"]), st.sampled_from(["a", "p.q|ns:r", "^s"])
CLAUSES = st.builds("{} {} {}".format, NAMES, PREDICATES, NAMES) | st.builds(
    "FILTER ( {} != {} )".format, NAMES, NAMES
)
TYPED_CLAUSES = (
    st.builds(
        "{} {} {}".format, NAMES, st.sampled_from(["p.q|ns:r", "^s"]), NAMES | st.just("m_0z")
    )
    | st.builds("{} a {}".format, NAMES, st.sampled_from(["film.film", "people.person"]))
    | st.builds("FILTER ( {} != {} )".format, NAMES, NAMES)
)
RAW = ("Did M0's son win", "SELECT count(*) WHERE {\n?x0 ns:son.of M0 .\n?x0 ns:won ns:m.02z\n}")
SPELLED = ("Did M0 ' s son win", "SELECT count ( * ) WHERE { ?x0 son.of M0 . ?x0 won m_02z }")


def query(*clauses):
    return f"SELECT count ( * ) WHERE {{ {' . '.join(clauses)} }}"


def cfq_task(tmp_path, *settings):
    return make_task(load_config("cfq-small", [f"data.cache={tmp_path / 'cache'}", *settings]))


def test_the_usual_spelling():
    assert (spell_question(RAW[0]), spell_query(RAW[1])) == SPELLED
    assert (spell_question(SPELLED[0]), spell_query(SPELLED[1])) == SPELLED


def test_objects_then_subjects_then_predicates_are_merged():
    triples = [
        f"{s} {p} {o}" for s in ("M0", "M1") for p in ("edit", "write") for o in ("M2", "M3")
    ]
    plain = query("FILTER ( M0 != M1 )", *triples, "M1 write M4")
    assert group(query(*triples)) == query("M0 , M1 edit , write M2 , M3")
    assert group(plain) == query(
        "FILTER ( M0 != M1 )", "M0 , M1 edit M2 , M3", "M0 write M2 , M3", "M1 write M2 , M3 , M4"
    )


@given(st.lists(CLAUSES, min_size=1, max_size=12))
def test_grouping_is_undone_exactly_with_repeated_clauses(clauses):
    assert ungroup(group(query(*clauses))) == query(*sorted(clauses))


@pytest.mark.parametrize("text", ["", "SELECT {", "SELECT { M0 , }", "} . , {"])
def test_a_malformed_answer_is_left_as_it_is(text):
    assert ungroup(text) == with_commas(text) == text


@given(st.lists(TYPED_CLAUSES, min_size=1, max_size=12))
def test_the_commas_of_a_grouped_query_are_restored_exactly(clauses):
    grouped = group(query(*clauses))
    assert with_commas(grouped.replace(" , ", " ")) == grouped


def test_queries_with_and_without_commas_are_prepared_apart_and_read_alike(tmp_path):
    plain = query("M0 edit M1", "M0 edit M2", "M0 write M1", "M0 write M2")
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.tsv").write_text(f"Did M0 edit and write M1 , M2\t{plain}")
    for commas, clause in ((True, "M0 edit , write M1 , M2"), (False, "M0 edit write M1 M2")):
        task = cfq_task(tmp_path, f"data.path={tmp_path}", f"data.cfq.commas={commas}")
        for split in ("train", "valid"):
            target = task.examples(split).target.tokens.tolist()
            assert task.vocabulary.decode(target) == query(clause)
            assert task.decode(target) == plain


def test_exact_match_ignores_the_order_of_clauses_but_not_their_number(tmp_path):
    a, b = "M0 p M1", "M1 q M2"
    outputs = [query(b, a), query(a, a, b), query(a), "nonsense"]
    assert cfq_task(tmp_path).score(outputs, [query(a, b)] * 4) == {"accuracy": 0.25}


def test_a_folder_and_the_official_archive_give_the_same_examples(tmp_path):
    rows = "\ufeff" + "\t".join(SPELLED) + "\r\n\r\n"
    (tmp_path / "train.tsv.gz").write_bytes(gzip.compress(rows.encode()))
    for name in ("dev", "test"):
        (tmp_path / f"{name}.tsv").write_bytes(rows.encode())
    archive = write_cfq_archive(tmp_path, {split: [RAW] for split in ("train", "valid", "test")})
    for settings in ([f"data.path={tmp_path}"], [f"data.path={archive}", "data.split=mcd2"]):
        task = cfq_task(tmp_path, *settings)
        assert task.prepare()["kept"] == 1
        assert task.vocabulary.decode(task.encode("Did M0 zorble")) == "Did M0 zorble"
        for examples in (task.examples("train"), task.examples("valid")):
            assert task.vocabulary.decode(examples.source.tokens.tolist()) == SPELLED[0]
            assert task.decode(examples.target.tokens.tolist()) == SPELLED[1]
            assert len(examples.target.tokens) == len(SPELLED[1].split()) + 1
    with pytest.raises(UserError, match=r"data\.split is mcd3, but"):
        cfq_task(tmp_path, f"data.path={tmp_path}", "data.split=mcd3").prepare()


@pytest.mark.parametrize(
    ("row", "message"),
    [("My CFQ data", "line 1: 'My CFQ data' is not two texts"), ("question\tquery", "header")],
)
@pytest.mark.parametrize("faulty", ["train", "test"])
def test_a_title_or_a_header_is_named(tmp_path, faulty, row, message):
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.tsv").write_text(f"{row}\n" * (name == faulty) + "\t".join(SPELLED))
    with pytest.raises(UserError, match=f"{faulty}.tsv.*{message}"):
        cfq_task(tmp_path, f"data.path={tmp_path}").prepare()


def test_a_query_that_needs_its_commas_is_refused_without_them(tmp_path):
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.tsv").write_text("Who\t" + query("?who edit M1", "?who write M1"))
    with pytest.raises(UserError, match=r"pair 1: .* Set data\.cfq\.commas=true"):
        cfq_task(tmp_path, f"data.path={tmp_path}").prepare()


def test_a_damaged_archive_is_refused(tmp_path):
    archive = write_cfq_archive(tmp_path, {split: [RAW] for split in ("train", "valid", "test")})
    archive.write_bytes(archive.read_bytes()[:200])
    with pytest.raises(UserError, match="not a whole CFQ archive"):
        cfq_task(tmp_path, f"data.path={archive}").prepare()


def test_augmentation_renames_entities_alike_in_question_and_query(tmp_path):
    row = "Did M0 edit M1 and write M2\t" + query("M0 edit M1", "M0 write M2")
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.tsv").write_text(row)
    task = cfq_task(tmp_path, f"data.path={tmp_path}", "data.augment=true")
    task.prepare()
    examples = task.examples("train")
    sides = (np.tile(side.padded(1, 30), (60, 1)) for side in (examples.source, examples.target))
    drawn = set()
    for source, target in zip(*task.augment(Batch(*sides), np.random.default_rng(0)), strict=True):
        _, x, _, y, _, _, z = task.vocabulary.decode(source[source != PADDING].tolist()).split()
        clauses = sorted([f"{x} edit {y}", f"{x} write {z}"])
        assert task.decode(target[target != PADDING].tolist()) == query(*clauses)
        drawn.add((x, y, z))
    assert drawn == set(itertools.permutations(["M0", "M1", "M2"]))


def test_augmentation_is_refused_when_entities_are_not_single_tokens(tmp_path):
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.tsv").write_text("Did M0 edit M1\t" + query("M0 edit M1"))
    settings = [f"data.path={tmp_path}", "data.augment=true", "data.tokenizer=char"]
    with pytest.raises(UserError, match="M0 to M9, which are not single tokens"):
        cfq_task(tmp_path, *settings).prepare()
