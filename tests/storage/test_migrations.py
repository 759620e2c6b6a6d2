"""What earlier releases stored still opens. `release/record.py` recorded it."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import sut
from sut.config.files import load_config
from sut.storage.migrations import FORMAT_VERSION
from sut.storage.run_folder import RunFolder
from sut.study.design import Design, trials
from sut.training.assembly import claimed_trainer
from tests.support import RELEASE, contents, read_metrics, restored

RESULTS = json.loads((RELEASE / "results.json").read_text())
each_stored_run = pytest.mark.parametrize("name", RESULTS)


@pytest.mark.slow
@each_stored_run
def test_a_run_and_its_export_predict_the_same(name, tmp_path):
    expected, before = RESULTS[name], contents(restored(name, tmp_path))
    quick = ["model.kernels=reference"] * (name != "logic")  # It compiles soonest.
    model, exported = sut.load(tmp_path / "run", quick), sut.load(tmp_path / "export", quick)
    jax.tree.map(np.testing.assert_array_equal, exported.weights, model.weights)
    assert exported.config == model.config
    assert exported.updates == model.updates == expected["updates"]

    sources, targets = zip(*expected["pairs"], strict=True)
    for found, old in zip(exported.explain(sources), expected["predictions"], strict=True):
        assert found[:3] == (old["output"], old["tokens"], old["depths"])
        assert found.log_probability == pytest.approx(old["log_probability"], abs=1e-3)
    assert model.score(sources, targets) == pytest.approx(expected["log_probabilities"], abs=1e-3)

    scores = exported.evaluate(["valid"])["valid"].scores
    assert scores.keys() >= expected["valid"].keys()
    for field in expected["valid"].keys() - {"seconds", "signature"}:
        assert rounded(scores[field]) == rounded(expected["valid"][field]), field
    assert contents(tmp_path).items() >= before.items()  # Only the cache may have grown.


def rounded(scores):
    return jax.tree.map(lambda x: pytest.approx(x, rel=1e-4) if type(x) is float else x, scores)


@pytest.mark.slow
@each_stored_run
def test_a_run_resumes(name, tmp_path):
    run, expected = restored(name, tmp_path) / "run", RESULTS[name]["resumed"]
    before, best = read_metrics(run), sut.load(run).weights
    was_validated = "valid" in before[-1]
    quick = ["model.kernels=reference"] * (name != "logic")  # Other tests compile logic's program.
    longer = [f"train.updates={expected['update']}", "train.keep_best=2"]
    config = load_config(run / "config.yaml", [*longer, *quick])
    with claimed_trainer(config, RunFolder(run)) as trainer:
        trainer.train()
    *kept, last = read_metrics(run)
    assert kept == before
    assert last.keys() >= expected.keys()
    for field in ("update", "tokens", "learning_rate"):
        assert last[field] == pytest.approx(expected[field]), field
    # Dropout may draw other masks. Without it, a lost optimiser state would show here.
    tolerance = 0.1 if config.model.dropout else 0.002
    assert last["valid"]["loss"] == pytest.approx(expected["valid"]["loss"], rel=tolerance)
    if config.model.prelude:  # These loads include updates that only the checkpoint had counted.
        for router, load in expected["expert_load"].items():
            renamed = router.replace("opening", "prelude").replace("closing", "coda")
            assert last["expert_load"][renamed] == pytest.approx(load, abs=1e-3), router

    assert json.loads((run / "run.json").read_text())["format_version"] == FORMAT_VERSION
    latest = sut.load(run, ["eval.checkpoint=latest"])
    assert latest.updates == [expected["update"]]
    if was_validated:  # Then its best checkpoints are now of both formats.
        for key, mean in sut.load(run, ["eval.average=2"]).weights.items():
            np.testing.assert_allclose(mean, np.add(best[key], latest.weights[key]) / 2)


@each_stored_run
def test_prepared_data_is_kept_and_gives_the_same_report(name, tmp_path, command):
    before = contents(restored(name, tmp_path))
    report = json.loads(command("prepare", tmp_path / "run/config.yaml", "--json").out)
    expected = dict(RESULTS[name]["prepared"])
    folder = expected.pop("folder", None)
    if name == "translation":  # A new run of the others holds out rows by content, not position.
        assert report["folder"] == str(tmp_path / "prepared" / folder)
    assert {field: report[field] for field in expected} == expected
    assert contents(tmp_path).items() >= before.items()


def test_a_stored_config_may_say_opening_and_closing(tmp_path):
    stored = (RELEASE / "logic/run/config.yaml").read_text()
    stored = stored.replace("opening: 0", "opening: 1").replace("closing: 0", "closing: 2")
    (tmp_path / "config.yaml").write_text(stored)
    (tmp_path / "mine.yaml").write_text("extends: config.yaml")
    for name in ("config.yaml", "mine.yaml"):
        model = load_config(tmp_path / name).model
        assert (model.prelude, model.coda) == (1, 2)
    with pytest.raises(sut.UserError, match=r"Did you mean model\.prelude\?"):
        load_config("logic", ["model.opening=1"])


def test_a_trial_keeps_the_name_that_stored_studies_know_it_by():
    design = Design(title="", config="copy", arms={"a": "model.prelude=1 model.coda=2"})
    (trial,) = trials(design, Path(), [])
    assert trial.identity == "copy-3bf3c4e867"
    assert (trial.changes["model.prelude"], trial.changes["model.coda"]) == (1, 2)


def test_a_checkpoint_without_its_index_is_recovered(tmp_path):
    run = shutil.copytree(RELEASE / "logic/run", tmp_path / "[2026] thesis")
    for manifest in run.glob("checkpoints/*/*/manifest.ocdbt"):  # 4830d77 wrote neither there.
        manifest.unlink()
        shutil.rmtree(manifest.with_name("d"))
    expected = sut.load(RELEASE / "logic/export").weights
    jax.tree.map(np.testing.assert_array_equal, sut.load(run).weights, expected)


def test_an_old_checkpoint_that_does_not_fit_is_described_by_todays_names(tmp_path):
    config = restored("table", tmp_path) / "run/config.yaml"
    config.write_text(config.read_text().replace("prelude: 1", "prelude: 0"))
    with pytest.raises(sut.UserError, match=r"only the checkpoint has weights/encoder\.prelude\.0"):
        sut.load(tmp_path / "run")


def test_a_later_format_is_refused(tmp_path):
    marker = restored("logic", tmp_path) / "run/run.json"
    marker.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(sut.UserError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade sut"):
        sut.load(tmp_path / "run")
