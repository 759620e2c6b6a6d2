"""Reading tables as people save them, and the tasks on them up to their examples."""

import csv
import gzip
import io
import json

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sut
from sut.config.files import load_config
from sut.data.provenance import Layout
from sut.data.table_files import read_rows
from sut.data.tables import Table
from sut.tasks import make_task
from sut.tasks.data_checks import prepare_and_check

ROWS = [("a fine, fine film", "good"), ('he said "no"', "bad"), ("café; open", "good")] * 2
HEADED = [("text", "label"), *ROWS]


def spreadsheet(rows, separator=",", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def script(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def pairs(path, content, inputs=(), target=None, **dialect):
    data = content.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return [
        (row.input, row.target)
        for row in Table(path, Layout(inputs=inputs, target=target), **dialect)
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", spreadsheet(HEADED)),
        ("a.csv", spreadsheet(ROWS)),
        ("a.CSV.gz", "\ufeff" + spreadsheet(HEADED, quoting=csv.QUOTE_ALL)),
        ("a.csv", "sep=;\n" + spreadsheet(HEADED, ";")),
        (
            "a.csv",
            spreadsheet([("Reviews", "", ""), (), *((*x, "") for x in HEADED), ("", "", "")]),
        ),
        ("a.csv", spreadsheet([("", *HEADED[0]), *((n, *x) for n, x in enumerate(ROWS))])),
        ("a.csv", spreadsheet(HEADED[:4]) + spreadsheet(HEADED[:4])),
        ("a.tsv", script(HEADED)),
        ("a.tsv", script(ROWS)),
        ("a.tsv", spreadsheet(HEADED, "\t")),
        ("a.txt", spreadsheet(HEADED)),
        (
            "a.jsonl",
            "\r\n\r\n".join(json.dumps({"text": a, "label": b}) for a, b in ROWS),
        ),
        ("a.json", json.dumps([{"text": a, "label": b} for a, b in ROWS], indent=2)),
        ("a[1].csv", spreadsheet(HEADED, lineterminator="\r")),
        ("a.csv", spreadsheet(HEADED[:3]) + spreadsheet(HEADED[3:], lineterminator="\n")),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, content):
    assert pairs(tmp_path / name, content) == ROWS


cells = st.text('ab ,;|"\t\né', min_size=1, max_size=8).map(lambda text: f"x{text}")


@settings(max_examples=15)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6), st.sampled_from(",;"))
def test_quoted_cells_hold_anything(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    found = pairs(path, spreadsheet([("in", "out"), *rows], separator), ["in"], "out")
    assert found == rows


@pytest.mark.parametrize(
    ("name", "separator", "rows"),
    [
        ("a.csv", ",", [("word " * 500_000, "long"), ("short", "cell")]),
        ("a.csv", ",", [("add", "x = 1; y = 2;\n\nx | y;\nz;")] * 3),
        ("a.csv", ";", [("31,9 kg", "light"), ("78,1 kg", "heavy")]),
        ("a.tsv", "\t", [("if x:\n\treturn", "code"), ('say "no"', "talk")]),
        ("a.tsv", "\t", [("  #   # ", " . "), ("NULL", ""), ("#a", "007")]),
    ],
)
def test_a_cell_keeps_every_character(tmp_path, name, separator, rows):
    assert pairs(tmp_path / name, spreadsheet([("in", "out"), *rows], separator), ["in"]) == rows


@pytest.mark.parametrize("targets", [["1", "5", "2.5"], ["good", "bad"] * 3])
def test_a_header_may_be_a_question(tmp_path, targets):
    rows = [(f"film {n}", target) for n, target in enumerate(targets)]
    assert (
        pairs(tmp_path / "a.csv", spreadsheet([("What did you think?", "Rating"), *rows])) == rows
    )


def test_what_is_ambiguous_is_settled_by_a_key(tmp_path):
    weights, code = "31,9 kg;light\n78,1 kg;heavy\n", 'in\tout\n"a\tb\nc"\td\n'
    with pytest.raises(sut.UserError, match=r"either ',' or ';'.*data\.separator"):
        pairs(tmp_path / "a.csv", weights)
    assert pairs(tmp_path / "a.csv", weights, separator=";")[0] == ("31,9 kg", "light")
    with pytest.raises(sut.UserError, match=r"line 2.*data\.quoted"):
        pairs(tmp_path / "a.tsv", code)
    assert pairs(tmp_path / "a.tsv", code, quoted=True) == [("a\tb\nc", "d")]


def test_parquet_is_read_by_its_names(tmp_path):
    path = tmp_path / "a[1].parquet"
    duckdb.sql("SELECT 3 AS stars, [1] AS tags, 'a  film' AS text").write_parquet(str(path))
    assert list(Table(path, Layout(inputs=["text"], target="stars"))) == [(1, "a  film", "3")]
    with pytest.raises(sut.UserError, match="'tags' is neither text nor a number"):
        list(Table(path, Layout(inputs=["text"], target="tags")))


def test_parquet_may_type_its_text_as_binary(tmp_path):
    path, cells = tmp_path / "a.parquet", "encode('café') AS text, 'a' AS label, unhex('ff') AS jpg"
    duckdb.sql(f"SELECT {cells}").write_parquet(str(path))
    assert list(Table(path, Layout(inputs=["text"], target="label"))) == [(1, "café", "a")]
    with pytest.raises(sut.UserError, match="'jpg' is neither text nor a number"):
        list(Table(path, Layout(inputs=["jpg"], target="label")))


def test_numbers_name_the_columns_of_a_file_without_a_header(tmp_path):
    assert pairs(tmp_path / "a.tsv", script(x[::-1] for x in ROWS), ["2"], "1") == ROWS


def test_a_carriage_return_within_a_line_is_text(tmp_path):
    rows = [("one\rtwo", "a"), ("three", "b")]
    assert pairs(tmp_path / "a.tsv", script([("text", "label"), *rows])) == rows


def test_a_scripts_stray_quotation_marks_swallow_no_row(tmp_path):
    rows = [('"so she began', "a"), ("and went on", "b"), ('and ended"', "c")]
    assert pairs(tmp_path / "a.tsv", script([("text", "label"), *rows])) == rows


def test_columns_are_found_by_name_in_any_case_and_a_number_is_text(tmp_path):
    content = script([("Label ", "id", "B", "A"), ("1", "7", "second", "first")])
    assert pairs(tmp_path / "a.tsv", content, ["a", "b"], "label") == [("first\tsecond", "1")]
    assert pairs(tmp_path / "a.jsonl", '{"y": 1, "x": "one"}', ["x"]) == [("one", "1")]


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("a.csv", "text,label\na,b\n", (["txt"],), "line 1: no column is called 'txt'"),
        ("a.csv", 'text,label\n"a\nb",c\nd,e,f\n', (), "line 4: 'd | e | f' has 3 cells"),
        ("a.tsv", "text\tlabel\na\tb\nc\n", (), "line 3: 'c' has 1 cells"),
        ("a.tsv", "text\tlabel\n\tb\n", (), "line 2: this row has no input"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', (), "line 3: this row cannot be read"),
        ("a.tsv", "one\ntwo\n", (), "line 1: 'one' is a single column"),
        ("a.jsonl", '{"a": 1, "b": 2}\n{"a": 1}', (), "line 2: the field 'b' is missing"),
        ("a.json", '[\n{"a": 1, "b": 2},\n3]', (), "line 3: '3' is no JSON object"),
        ("a.jsonl", '{"a": 1, "b": 2, "c": 3}', (), "line 1: there are 3 columns: 'a', 'b', 'c'"),
        ("a.csv", 'text,label\n\n"a\nb",c\n"d"e,f\n', (), "line 5: this row cannot be read"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, fields, message):
    with pytest.raises(sut.UserError) as caught:
        pairs(tmp_path / name, content, *fields)
    assert f"{name}, {message}" in str(caught.value)


@pytest.fixture
def task_of(tmp_path):
    def make(preset, *settings, **files):
        for split, rows in files.items():
            (tmp_path / f"{split}.tsv").write_text(script(rows))
        paths = [f"data.{split}={tmp_path / split}.tsv" for split in files]
        usual = [f"data.cache={tmp_path}", "data.tokenizer=word"]
        return make_task(load_config(preset, [*usual, *paths, *settings]))

    return make


def test_a_share_is_held_out_and_nothing_is_dropped(task_of):
    rows = [(f"n{n}", ["even", "odd"][n % 2] * (n > 0)) for n in range(100)]
    task = task_of("seq2seq-small", train=[("in", "out"), *rows, ("x " * 600, "long")])
    assert task.prepare()["kept"] == 91
    train, valid = list(task.corpus("train")), list(task.corpus("valid"))
    assert len(valid) == 10
    assert len({*train, *valid}) == 101
    assert {target for _, target in valid} >= {"even", "odd"}


def test_a_frequent_symbol_is_one_piece(task_of):
    task = task_of("seq2seq-small", "data.tokenizer=bpe", train=[("go left", "I_TURN_2")] * 20)
    assert task.spell(task.encode_target("I_TURN_2")) == ["▁I_TURN_2", "</s>"]


def test_a_classifier_finds_its_labels_and_names_an_unseen_one(task_of):
    task = task_of("classify-small", train=HEADED, valid=[("text", "label"), ("film", "GOOD")])
    assert task.prepare()["labels"] == ["bad", "good"]
    assert task.held_out("valid").references == ["good"]
    scores = task.score(["good", "good", "good", "bad"], ["good", "good", "bad", "bad"])
    assert scores == pytest.approx({"accuracy": 0.75, "macro_f1": (4 / 5 + 2 / 3) / 2})
    task = task_of("classify-small", train=HEADED, valid=[*HEADED[:2], (), ("film", "fair")])
    with pytest.raises(sut.UserError, match=r"valid\.tsv, line 4: 'fair' is not a label"):
        task.prepare()


def test_a_pair_of_texts_has_a_separator(task_of):
    rows = [("a", "b", "y"), ("it rains", "wet", "yes"), ("it rains", "dry", "no")]
    task = task_of("classify-small", "data.input_field=a,b", train=rows, valid=rows)
    ids = task.encode("it rains\twet")
    assert task.spell(ids) == ["<s>", "it", "rains", "</s>", "wet", "</s>"]
    assert task.examples("train").source.padded(2, 6)[0].tolist() == ids
    with pytest.raises(sut.UserError, match="is not two texts"):
        task.encode("it rains")


def test_other_files_have_the_layout_of_the_first(task_of):
    task = task_of("seq2seq-small", train=HEADED, test=[row[::-1] for row in HEADED])
    assert list(task.read("test")) == ROWS
    alone = [("seven", "siete"), ("six six", "seis seis")]  # Its first row looks like a header.
    assert list(task_of("seq2seq-small", train=ROWS, test=alone).read("test")) == alone
    with pytest.raises(sut.UserError, match="no column is called 'text'"):
        task_of("seq2seq-small", train=HEADED, test=alone).read("test")


def test_only_the_character_tokenizer_tells_runs_of_spaces_apart(task_of):
    rows = [("maze", "path"), ("#  #", "#  #"), ("# #", "# #")]
    assert list(task_of("seq2seq-small", train=rows).read("train")) == [rows[2]] * 2
    task = task_of("seq2seq-small", "data.tokenizer=char", train=rows)
    assert list(task.read("train")) == rows[1:]
    assert task.score(["# #", "# #"], ["#  #", "# #"]) == {"accuracy": 0.5}


def test_a_table_is_parsed_once_and_then_not_at_all(task_of, monkeypatch):
    parsed = []
    monkeypatch.setattr("sut.data.tables.read_rows", lambda *x: parsed.append(x) or read_rows(*x))
    for _ in range(2):
        task = task_of("classify-small", train=HEADED)
        prepare_and_check(task, load_config("classify-small"))
        task.held_out("valid")
        assert len(parsed) == 1


@pytest.mark.parametrize(
    ("words", "advice"),
    [(5000, "at least 5001"), (9000, "Raise data.max_train_length"), (40_000, "Shorten the rows")],
)
def test_an_overlong_row_is_named_with_advice_that_can_be_taken(task_of, words, advice):
    task = task_of("seq2seq-small", train=[*HEADED, (), ("x " * words, "y")], valid=HEADED)
    with pytest.raises(sut.UserError, match=rf"train\.tsv, line 9.*{advice}"):
        task.prepare()


def test_a_folder_gives_the_rows_of_all_its_tables(task_of, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    with pytest.raises(sut.UserError, match="holds or matches no files"):
        task_of("seq2seq-small", f"data.train={folder}").prepare()
    for name in "ba":
        (folder / f"{name}.csv").write_text(f"text,label\n{name} {name},x\n")
    task = task_of(
        "seq2seq-small", f"data.valid={folder}", train=[("text", "label"), ("a", "x")] * 2
    )
    assert task.held_out("valid").inputs == ["a a", "b b"]
