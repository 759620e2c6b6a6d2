import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

import sut
from sut.data.tensorflow_datasets import KEYS_FILE, WMT, read_split
from sut.errors import UserError
from tests.archives import WMT14_CORPORA, write_cfq_archive, write_wmt14_archives

tfds = pytest.importorskip("tensorflow_datasets")
pytest.importorskip("tensorflow")


def numbered(word, count):
    return [(f"{word} {number}", f"{word} Nr. {number} für") for number in range(count)]


ODD = [("a\x85b", "c\u2028d"), ("tab\there", "Q&amp;A")]
TRAIN = [*ODD, ("carriage\rreturn", "x"), *numbered("train", 20)]
VALID = [*ODD, *numbered("valid", 20)]
TEST = [*ODD, ('"R&D" <b>', "&amp;lt; cut&copy"), *numbered("test", 20)]
CFQ = {
    split: [
        (f"Did M{n}'s {split} win", f"SELECT count(*) WHERE {{\nM{n} a ns:{split} .\nM0 b M1\n}}")
        for n in range(5)
    ]
    for split in ("train", "valid", "test")
}


def read(split, folder, archives=None):
    return [(pair["en"], pair["de"]) for pair in read_split(WMT, split, folder, archives)]


def version_folder(folder):
    return next(folder.glob("*/*/*/dataset_info.json")).parent


@pytest.fixture(scope="module", autouse=True)
def offline():
    from tensorflow_datasets.core.download.downloader import _Downloader
    from tensorflow_datasets.core.utils import gcs_utils

    with (
        patch.object(_Downloader, "download", side_effect=ConnectionError("no route")) as download,
        patch.object(gcs_utils, "exists", Mock(return_value=False)) as look_up,
    ):
        yield download
    look_up.assert_not_called()


@pytest.fixture
def download(offline):
    offline.reset_mock()
    return offline


@pytest.fixture(scope="module")
def built(tmp_path_factory, offline):
    """Its archives are gone. The builder drops the half-empty pairs, so the keys have gaps."""
    archives, folder = tmp_path_factory.mktemp("archives"), tmp_path_factory.mktemp("built")
    write_wmt14_archives(archives, [("", "leer"), *TRAIN], [("x", ""), *VALID], [("", "y"), *TEST])
    read_split(WMT, "train", folder, archives)
    shutil.rmtree(archives)
    return folder


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(version_folder(built), tmp_path / "copy")


def test_training_pairs_stay_aligned_at_unusual_line_separators(built, download):
    assert sorted(read("train", built)) == sorted(TRAIN)
    download.assert_not_called()


def test_news_sets_come_in_order_and_only_sgml_is_unescaped_once(built):
    assert read("valid", built) == VALID
    assert read("test", built) == TEST


def test_a_version_folder_is_read_without_its_archives(copy, tmp_path):
    assert read("test", copy, tmp_path / "absent") == TEST


def test_a_full_size_folder_built_elsewhere_comes_in_order(tmp_path):
    valid, test = numbered("valid", 3000), numbered("test", 3003)
    write_wmt14_archives(tmp_path, TRAIN, valid, test)
    read_split(WMT, "train", tmp_path / "built", tmp_path)
    (version_folder(tmp_path / "built") / KEYS_FILE).unlink()
    assert read("valid", tmp_path / "built") == valid
    assert read("test", tmp_path / "built") == test


def test_an_order_that_cannot_be_restored_is_refused(copy):
    (copy / KEYS_FILE).unlink()
    with pytest.raises(UserError, match="cannot restore the order of newstest2014"):
        read("test", copy)


def test_a_folder_of_another_dataset_is_refused(copy):
    with pytest.raises(UserError, match=f"holds {WMT}/.*, not cfq/mcd1"):
        read_split("cfq/mcd1", "test", copy, None)


def test_damaged_records_are_reported(copy):
    shard = next(copy.glob("*-train.*"))
    shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(UserError, match="intact TFRecord files"):
        read("train", copy)


@pytest.mark.parametrize("name", ["cfq/mcd1", "cfq/mcd2", "cfq/mcd3"])
def test_cfq_is_built_with_a_checksum_warning_and_no_output(
    name, tmp_path, monkeypatch, capfd, caplog, download
):
    monkeypatch.chdir(tmp_path)
    archives = write_cfq_archive("archives", CFQ).parent
    for split, pairs in CFQ.items():
        examples = read_split(name, split, Path("built"), archives)
        assert sorted(examples, key=lambda example: example["question"]) == [
            {"question": question, "query": query} for question, query in pairs
        ]
    assert capfd.readouterr().out == ""
    [warning] = caplog.messages
    assert "cfq.tar.gz in archives is not the official one" in warning
    download.assert_not_called()


def test_local_archives_leave_the_checksums_for_downloads_alone(tmp_path):
    from tensorflow_datasets.core.download import checksums

    official = dict(tfds.builder_cls("cfq").url_infos)
    read_split("cfq/mcd1", "test", tmp_path / "built", write_cfq_archive(tmp_path, CFQ).parent)
    assert tfds.builder_cls("cfq").url_infos == official
    assert {url: checksums.get_all_url_infos()[url] for url in official} == official


def test_missing_archives_are_named_at_once(tmp_path, download):
    write_wmt14_archives(tmp_path, TRAIN, VALID, TEST)
    (tmp_path / "dev.tgz").unlink()
    (tmp_path / "training-parallel-nc-v9.tgz").unlink()
    with pytest.raises(UserError, match=r"lacks training-parallel-nc-v9\.tgz, dev\.tgz\. "):
        read_split(WMT, "train", tmp_path / "built", tmp_path)
    download.assert_not_called()


def test_a_bad_archive_is_reported_and_can_be_replaced(tmp_path):
    write_wmt14_archives(tmp_path, [("one\nline too many", "x"), *TRAIN], VALID, TEST)
    with pytest.raises(UserError, match=r"cannot build .*Sizes do not match"):
        read("valid", tmp_path / "built", tmp_path)
    write_wmt14_archives(tmp_path, TRAIN, VALID, TEST)
    assert read("valid", tmp_path / "built", tmp_path) == VALID


@pytest.mark.parametrize(
    ("name", "files"), [(WMT, [*WMT14_CORPORA, "dev.tgz"]), ("cfq/mcd1", ["cfq.tar.gz"])]
)
def test_a_failed_download_says_how_to_use_local_archives(name, files, tmp_path, download):
    with pytest.raises(UserError, match=r"cannot download .*no route") as error:
        read_split(name, "train", tmp_path, None)
    assert f"official {', '.join(files)} in a folder and set data.archives" in str(error.value)
    download.assert_called()


@pytest.mark.parametrize("package", ["tensorflow", "tensorflow_datasets"])
def test_a_missing_package_names_the_extra(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=r'pip install "\.\[tfds\]"'):
        read_split(WMT, "train", tmp_path, None)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "metric"), [("wmt14-base", "bleu"), ("cfq", "accuracy")])
@pytest.mark.usefixtures("compilation_cache")
def test_from_the_archives_to_training_and_scores(tmp_path, command, monkeypatch, preset, metric):
    write_wmt14_archives(tmp_path / "archives", TRAIN, VALID, TEST)
    write_cfq_archive(tmp_path / "archives", CFQ)
    layers = [
        f"model.{layer}.{n}=1"
        for layer in ("attention", "feed_forward")
        for n in ("experts", "top_k")
    ]
    small = [
        "model.width=8",
        "model.steps=1",
        "model.dropout=0",
        "data.vocabulary_size=400",
        *layers,
    ]
    small += [
        "train.updates=2",
        "train.buckets=1",
        "train.batch_tokens=64",
        "eval.batch_tokens=256",
    ]
    places = [f"data.archives={tmp_path / 'archives'}", f"data.cache={tmp_path / 'cache'}"]
    result = command("train", preset, *small, *places, "--out", tmp_path / "run", "--json")
    scores = json.loads(result.out)["splits"]["test"]
    assert scores["examples"] == (len(TEST) if metric == "bleu" else len(CFQ["test"]))
    assert 0 <= scores[metric] < 1

    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)  # Only the data step needs it.
    task = sut.load(tmp_path / "run").task
    references = task.held_out("test").references
    assert task.score(references, references)[metric] == pytest.approx(
        100 if metric == "bleu" else 1
    )
    if metric == "bleu":
        assert references == [german for _, german in TEST]
