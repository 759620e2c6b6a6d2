"""What the first release stored and offered still works. `release/record.py` recorded it."""

import importlib
import json
import shlex
import shutil
from operator import attrgetter
from pkgutil import resolve_name

import jax
import numpy as np
import pytest
from matplotlib import pyplot

import sut
from benchmarks.__main__ import _build_parser as benchmarks_parser
from sut.cli import arguments as command_line
from sut.config.files import load_config, preset_names
from sut.storage.run_folder import RunFolder
from sut.training.assembly import claimed_trainer
from tests.release import surface
from tests.support import RELEASE, contents, read_metrics, restored

RESULTS = json.loads((RELEASE / "results.json").read_text())
SURFACE = json.loads((RELEASE / "surface.json").read_text())
TASKS = pytest.mark.parametrize("task", RESULTS)


# Stored runs, exports and prepared data


@pytest.mark.slow
@TASKS
def test_a_run_and_its_export_predict_the_same(task, tmp_path):
    expected, before = RESULTS[task], contents(restored(task, tmp_path))
    model, exported = sut.load(tmp_path / "run"), sut.load(tmp_path / "export")
    jax.tree.map(np.testing.assert_array_equal, exported.weights, model.weights)
    assert exported.config == model.config
    assert exported.updates == model.updates == expected["updates"]

    sources, targets = zip(*expected["pairs"], strict=True)
    assert exported.encode(sources) == model.encode(sources)
    for found, old in zip(exported.explain(sources), expected["predictions"], strict=True):
        assert found[:3] == (old["output"], old["tokens"], old["depths"])
        assert found.log_probability == pytest.approx(old["log_probability"], abs=1e-3)
    assert model.score(sources, targets) == pytest.approx(expected["log_probabilities"], abs=1e-3)

    scores = exported.evaluate(["valid"])["valid"].scores
    assert scores.keys() >= expected["valid"].keys()
    for name in expected["valid"].keys() - {"seconds", "signature"}:
        assert scores[name] == pytest.approx(expected["valid"][name]), name
    assert contents(tmp_path) == before


@pytest.mark.slow
@TASKS
def test_a_run_resumes(task, tmp_path):
    run, expected = restored(task, tmp_path) / "run", RESULTS[task]["resumed"]
    before = read_metrics(run)
    quick = ["model.kernels=reference"] * (task != "logic")  # Other tests compile logic's program.
    config = load_config(run / "config.yaml", [f"train.updates={expected['update']}", *quick])
    with claimed_trainer(config, RunFolder(run)) as trainer:
        trainer.train()
    *kept, last = read_metrics(run)
    assert kept == before
    assert last.keys() >= expected.keys()
    for name in ("update", "tokens", "learning_rate"):
        assert last[name] == pytest.approx(expected[name]), name
    # Dropout may draw other masks. Without it, a lost optimiser state would show here.
    tolerance = 0.1 if config.model.dropout else 0.01
    assert last["valid"]["loss"] == pytest.approx(expected["valid"]["loss"], rel=tolerance)
    assert sut.load(run, ["eval.checkpoint=latest"]).updates == [expected["update"]]
    assert len(list(tmp_path.glob("prepared/tokens-*/"))) == (task == "translation")


@TASKS
def test_prepared_data_is_used_as_it_is(task, tmp_path, command):
    before = contents(restored(task, tmp_path))
    report = json.loads(command("prepare", tmp_path / "run/config.yaml", "--json").out)
    expected = dict(RESULTS[task]["prepared"])
    if "folder" in expected:
        expected["folder"] = str(tmp_path / "prepared" / expected["folder"])
    assert {name: report[name] for name in expected} == expected
    assert contents(tmp_path).items() >= before.items()


# Names


def assert_takes_the_same_calls(old, new, name):
    def positional(parameters):
        return [p[0] for p in parameters if "POSITIONAL" in p[1]]

    assert positional(new)[: len(positional(old))] == positional(old), name
    defaults = {parameter: default for parameter, _, default in old}
    assert defaults.keys() <= {parameter for parameter, _, _ in new}, name
    for parameter, kind, default in new:
        if parameter not in defaults:
            assert default != "required" or kind.startswith("VAR_"), (name, parameter)
        elif defaults[parameter] == "optional":
            assert default != "required", (name, parameter)
        elif defaults[parameter] != "required":
            assert default == defaults[parameter], (name, parameter)


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_python_name_keeps_its_arguments_fields_and_methods(name):
    old, thing = SURFACE["names"][name], resolve_name(name)
    if name in SURFACE["exported"]:
        package, _, exported = name.partition(":")
        assert exported in importlib.import_module(package).__all__
    if "parameters" in old:
        assert_takes_the_same_calls(old["parameters"], surface.parameters(thing), name)
    if fields := old.get("fields"):
        now = surface.fields(thing)
        if issubclass(thing, tuple):
            assert now[: len(fields)] == fields
            assert set(now[len(fields) :]) <= thing._field_defaults.keys()
        assert all(field in now or hasattr(thing, field) for field in fields)
    for member, parameters in old.get("members", {}).items():
        found = getattr(thing, member)
        if parameters is not None:
            assert_takes_the_same_calls(parameters, surface.parameters(found), member)


def test_every_config_key_keeps_its_default_and_its_values(tmp_path):
    (empty := tmp_path / "empty.yaml").touch()
    spelled = [f"{key}={'null' if x is None else x}" for key, x in SURFACE["defaults"].items()]
    for config in (load_config(empty), load_config(empty, spelled)):
        assert {key: attrgetter(key)(config) for key in SURFACE["defaults"]} == SURFACE["defaults"]
    for key, values in SURFACE["choices"].items():
        for value in values:
            try:
                found = attrgetter(key)(load_config(empty, [f"{key}={value}"]))
                assert found == ("gpu" if value == "pallas" else value)
            except sut.UserError as error:  # It may not suit the other keys' defaults.
                assert "cannot be" not in str(error)
    assert set(SURFACE["presets"]) <= set(preset_names())


def test_every_command_keeps_its_arguments():
    now = surface.options(command_line.build_parser()) | surface.options(benchmarks_parser())
    for command, old in SURFACE["commands"].items():
        assert set(old["options"]) <= set(now[command]["options"]), command
        assert now[command]["positionals"] == old["positionals"], command


# The examples in the docs


def test_the_command_lines_are_accepted():
    for line in SURFACE["command_lines"]:
        # One is quoted within another command, and one stands for any seed.
        words = shlex.split(line.replace("tpu'", "tpu").replace("=SEED", "=1"))
        arguments = command_line.parse(words)
        if "config" in arguments:
            load_config(arguments.config, arguments.overrides)


@pytest.mark.slow
@pytest.mark.parametrize("page", SURFACE["programs"])
def test_the_programs_run(page, tmp_path, monkeypatch):
    run = shutil.copytree(RELEASE / "logic/run", tmp_path / "runs/logic-quick")
    config = run / "config.yaml"  # With one test pair of each size, there is less to compile.
    config.write_text(config.read_text().replace("generated_tests: null", "generated_tests: 1"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sut.inference.sweep.MOST_PASSES", 1)
    exec("\n".join(SURFACE["programs"][page]), names := {})
    pyplot.close("all")
    if page == "docs/commands.md":
        assert names["model"].config.model.threshold == 0.9
    elif page == "docs/model.md":
        assert names["y"].shape == names["looped"].output.shape == (2, 7, 32)
    else:
        assert (tmp_path / "report.html").is_file()
        assert list(tmp_path.glob("figures/*.svg"))
