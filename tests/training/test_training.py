"""Whole runs of a tiny model, in this process."""

import itertools
import json
import shutil

import jax
import numpy as np
import pytest

import sut
from sut.config.files import load_config
from sut.storage.run_folder import RunFolder
from sut.tasks import make_task
from sut.training.assembly import claimed_trainer
from sut.training.health import find_problems
from sut.training.optimizer import make_optimizer
from sut.training.step import TrainStep
from tests.support import TINY, contents, read_metrics, small_config


def test_a_run_learns_and_logs(finished_run):
    records = read_metrics(finished_run)
    assert [record["update"] for record in records] == list(range(4, 41, 4))
    assert records[-1]["loss"] < records[0]["loss"] - 0.2
    assert [record["update"] for record in records if "valid" in record] == [20, 40]
    assert sum(records[-1]["expert_load"]["encoder/feed_forward"]) == pytest.approx(1, abs=1e-4)
    depths = records[-1]["halting_depth"]["encoder"]
    assert np.dot(depths, [1, 2, 3]) == pytest.approx(records[-1]["mean_depth"], abs=1e-4)
    for record in records:
        flops = 6 * record["macs"] / record["tokens"] * record["tokens_per_second"]
        assert record["model_flops_per_second"] == pytest.approx(flops)
        assert record["model_flop_utilisation"] > 0
    (events,) = (finished_run / "tensorboard").iterdir()
    assert b"expert_load/encoder/feed_forward/3" in events.read_bytes()
    assert load_config(finished_run / "config.yaml") == load_config(TINY)


@pytest.mark.slow
def test_a_run_learns_its_hints(tmp_path, finished_run):
    settings = ["model.width=40", "loss.hint_weight=10", "train.microbatch_tokens=128"]
    settings += ["model.dropout=0", "optimizer.schedule=constant", "train.updates=120"]
    settings += ["model.kernels=reference"]  # Quick to compile.
    rarely = [f"train.{name}_every=40" for name in ("log", "validate", "checkpoint")]
    with claimed_trainer(load_config(TINY, settings + rarely), RunFolder(tmp_path)) as trainer:
        trainer.train()
    assert read_metrics(tmp_path)[-1]["hint"] < 0.9 * np.log(2)  # Guessing costs log 2.
    assert "hint" not in read_metrics(finished_run)[0]


def test_the_latest_and_the_best_checkpoint_are_kept(finished_run):
    scores = {r["update"]: r["valid"] for r in read_metrics(finished_run) if "valid" in r}
    best = max(scores, key=lambda update: (scores[update]["accuracy"], -scores[update]["loss"]))
    assert {int(path.name) for path in (finished_run / "checkpoints").iterdir()} == {best, 40}
    assert sut.load(finished_run).updates == [best]
    assert sut.load(finished_run, ["eval.checkpoint=latest"]).updates == [40]


def test_raising_the_updates_continues_the_run(run, command):
    before = read_metrics(run)
    backup = shutil.copytree(run / "checkpoints/40", run / "checkpoints/40-backup")
    settings = ["train.updates=48", "train.profile_after=42", "train.profile_updates=2"]
    result = command("train", TINY, *settings, "--out", run, "--json")
    assert result.status == 0
    assert len(list(run.glob("profile/**/*.xplane.pb"))) == 1
    assert " kernels on 1 × " in result.err
    assert "resuming after update 40" in result.err
    assert "tokens/s" in result.err
    assert len(json.loads(result.out)["splits"]) == 14
    assert read_metrics(run)[:-2] == before
    assert backup.is_dir()
    assert [record["update"] for record in read_metrics(run)[-2:]] == [44, 48]


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(run, command):
    before = sut.load(run, ["eval.checkpoint=latest"]).weights
    settings = ["train.updates=60", "optimizer.learning_rate=1e30", "train.checkpoint_every=1"]
    result = command("train", TINY, *settings, "--out", run)
    assert result.status == 1
    assert "non-finite" in result.err
    assert "last good checkpoint, of update 40" in result.err
    after = sut.load(run, ["eval.checkpoint=latest"]).weights
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_validation_by_answers_leaves_a_non_finite_loss_for_the_trainer_to_report(
    finished_run, tmp_path
):
    broken = {name: x * np.nan for name, x in sut.load(finished_run).weights.items()}
    config = load_config(TINY, ["train.best_metric=accuracy"])
    with claimed_trainer(config, RunFolder(tmp_path / "run")) as trainer:
        assert np.isnan(trainer.validator(broken).scores["loss"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.width=32", "its model.width is 16, not 32"),
        ("train.seed=1", "its train.seed is 0, not 1"),
        ("train.validation_examples=2", "validated on different data"),
        ("train.updates=30", "already had 40 updates"),
    ],
)
def test_a_different_run_is_refused_and_nothing_is_lost(run, refused, setting, message):
    before = contents(run)
    assert message in refused("train", TINY, setting, "--out", run)
    assert contents(run) == before


def test_different_data_is_refused(run, refused, tmp_path):
    pairs = list(itertools.permutations("abcdef", 2))  # Thirty, so every tenth is never trained on.
    for name in (f"{part}{n}" for part in ("train", "test") for n in range(13)):
        (tmp_path / name).write_text("".join(f"#\t{x}\t{y}\n" for x, y in pairs))
    assert "different data" in refused("train", TINY, f"data.path={tmp_path}", "--out", run)


def test_a_second_trainer_is_refused(run, refused):
    with RunFolder(run).claim():
        assert "another trainer" in refused("train", TINY, "--out", run)


def test_a_folder_of_other_work_is_not_overwritten(tmp_path, refused):
    (tmp_path / "config.yaml").write_text("mine")
    assert "would overwrite" in refused("train", TINY, "--out", tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_damaged_checkpoint_and_a_later_format_are_named(run, refused):
    for path in run.glob("checkpoints/*/weights/**/manifest.ocdbt"):
        path.write_bytes(b"")
    assert "cannot read the checkpoint" in refused("predict", run)
    (run / "run.json").write_text('{"format_version": 99}')
    assert "format version 99" in refused("predict", run)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_the_stored_names_and_shapes_of_format_1(optimizer, request):
    """If this fails, stored runs no longer open: raise the format version and migrate them."""
    config = load_config(
        "logic-paper", ["model.segment_embedding=true", f"optimizer.name={optimizer}"]
    )
    state = TrainStep(config, make_task(config).symbols).state_shapes()
    expected = json.loads(request.path.with_name("format_1.json").read_text())
    assert {name: list(x.shape) for name, x in state.weights.items()} == expected["weights"]
    paths = [path for path, _ in jax.tree.leaves_with_path(state.optimizer)]
    names = {jax.tree_util.keystr(path, simple=True, separator="/") for path in paths}
    parts = {name.rpartition("/")[0] if "." in name else name for name in names}
    assert sorted(parts) == expected[optimizer]
    assert make_task(config).spell(range(20)) == expected["tokens"].split()


def test_muon_orthogonalises_each_expert_by_itself():
    config = load_config("logic-quick", ["optimizer.weight_decay=0"]).optimizer
    optimizer = make_optimizer(config, updates=10, roles={"up.kernel": "hidden"})
    sizes = np.array([1, 1e-3], np.float32)[:, None, None]
    gradient = {"up.kernel": sizes * np.random.default_rng(0).normal(size=(2, 8, 32)).astype("f")}
    changes, _ = jax.jit(optimizer.update)(gradient, optimizer.init(gradient), gradient)
    singular_values = np.linalg.svd(changes["up.kernel"], compute_uv=False)
    assert singular_values.max() < 2 * singular_values.min()


@pytest.mark.parametrize(
    ("load", "depths", "expected"),
    [
        ([0.3, 0.2, 0.3, 0.2], [0.1, 0.2, 0.3, 0.4], []),
        ([0.3, 0.2, 0.3, 0.2], [0, 0, 0, 1], []),
        ([0.5, 0.01, 0.49, 0], [0.1, 0.2, 0.3, 0.4], ["routing has collapsed"]),
        ([0.3, 0.2, 0.3, 0.2], [0.99, 0.01, 0, 0], ["tokens halt all at once"]),
    ],
)
def test_collapse_is_spotted(load, depths, expected):
    record = {"expert_load": {"encoder/feed_forward": load}, "halting_depth": {"encoder": depths}}
    problems = find_problems(record, small_config())
    assert [problem.partition(" in ")[0] for problem in problems.values()] == expected


@pytest.mark.slow
def test_an_encoder_decoder_trains_and_warns_once_when_all_tokens_halt(tmp_path, command):
    settings = ["model.layout=encoder-decoder", "model.halting_bias=30", "model.dropout=0"]
    settings += ["model.feed_forward.experts=1", "model.feed_forward.top_k=1", "train.updates=8"]
    settings += ["model.kernels=reference", "data.generated_tests=1"]  # Quick to compile.
    result = command("train", TINY, *settings, "--out", tmp_path, "--json")
    assert result.err.count("warning: tokens halt all at once in the decoder") == 1
    assert json.loads(result.out)["splits"]["valid"]["mean_depth"] == 1
