"""Users' own parts: how they are found, configured, trained, stored and missed."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import sut
from sut.config import plugins, registry
from sut.config.files import dump_config, load_config
from sut.parts import HaltingRule, Section, TopKRouter, register
from tests.support import TINY, read_metrics

OWN_PARTS = Path(__file__).parents[1] / "own_parts.py"
CHOICES = [
    "model.norm_type=whitened",
    "model.feed_forward.activation=leaky",
    "model.feed_forward.leaky.slope=0.3",
    "model.attention.positions=alibi",
    "model.feed_forward.router=plain",
    "optimizer.name=sign",
    "loss.extra=size",
    "loss.size.weight=0.25",
    "train.trackers=broken",
]
pytestmark = pytest.mark.usefixtures("own_registry")


@pytest.mark.slow
def test_every_command_works_with_own_parts_and_names_one_that_is_missing(
    tmp_path, command, refused, monkeypatch
):
    run, plugin = tmp_path / "run", ("--plugin", OWN_PARTS)
    short = ["data.generated_tests=1", "train.updates=8", "model.steps=2"]
    plugins.load_plugin(str(OWN_PARTS))
    model = sut.train(TINY, CHOICES + short, out=run)
    record = read_metrics(run)[-1]
    terms = record["cross_entropy"] + 0.01 * record["mim"] + 0.001 * record["act"]
    assert record["loss"] == pytest.approx(terms + 0.25 * record["size"], rel=1e-4)
    weights = {name.partition("blocks.0.")[2]: x for name, x in model.weights.items()}
    assert 0 < abs(weights["feed_forward.activation.slope"] - 0.3) < 0.1  # It is trained.
    assert weights["self_attention.positions.slopes"][0] != 1

    few = ("--limit", 4, "--thresholds", 0.5, "--json")
    monkeypatch.setattr("sut.inference.sweep.MAX_PASSES", 1)
    swept = json.loads(command("sweep", run, *few, *plugin).out)["splits"]["valid"][-1]
    macs = swept["macs_by_component"]
    assert macs["routers"] * (16 + 2) == macs["halting_head"] * 4
    assert macs["norms"] > 0
    assert command("export", run, "--out", tmp_path / "export", *plugin).status == 0

    monkeypatch.setattr(registry, "_registered", {kind: {} for kind in registry.BUILT_IN})
    for folder in (run, tmp_path / "export"):
        message = refused("predict", folder)
        assert "'whitened'" in message
        assert "--plugin" in message


def test_a_run_records_every_setting_of_its_parts(tmp_path):
    plugins.load_plugin(str(OWN_PARTS))
    config = load_config(TINY, CHOICES)
    assert config.train.broken.address == "https://example.invalid"
    (stored := tmp_path / "config.yaml").write_text(dump_config(config))
    assert "address: https://example.invalid" in stored.read_text()
    assert load_config(stored) == load_config(config) == config
    # Another choice leaves the settings of the first behind.
    assert "leaky" not in dump_config(load_config(stored, ["model.feed_forward.activation=relu"]))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("model.norm_type=rsm", ["No norm of that name", "Did you mean rms?"]),
        ("model.ponder.prior=0.5", ["not chosen", "model.halting_rule=ponder"]),
        ("model.halting_rule=ponder model.ponder.prior=2", ["model.ponder.prior cannot be '2'"]),
        ("model.halting_rule=ponder model.ponder.prio=0.5", ["unknown key", "model.ponder.prior"]),
        ("model.attention.positions=rotary model.attention.head_dim=7", ["head_dim=7 is odd"]),
        ("loss.extra=nothing", ["No extra loss", "--plugin"]),
    ],
)
def test_the_settings_of_a_part_are_checked_like_the_rest(refused, settings, words):
    message = refused("prepare", TINY, *settings.split())
    assert all(word in message for word in words), message


def test_none_is_a_value_and_null_unsets():
    chosen = load_config(TINY, {"model.attention.positions": "none", "train.trackers": []})
    assert (chosen.model.attention.positions, chosen.train.trackers) == ("none", ())
    unset = load_config(chosen, {"model.attention.positions": None})
    assert unset.model.attention.positions == "relative"


def test_an_installed_package_registers_through_its_entry_point(tmp_path, monkeypatch):
    shutil.copy(OWN_PARTS, tmp_path / "their_parts.py")
    (record := tmp_path / "their_parts-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: their-parts\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[sut.parts]\ntheirs = their_parts\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_entry_points.cache_clear()
    assert load_config(TINY, CHOICES).model.part("norm_type").__module__ == "their_parts"
    del sys.modules["their_parts"]


def test_a_config_never_imports_what_it_names(tmp_path, monkeypatch, refused):
    (tmp_path / "surprise.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("surprise", "surprise.py", "surprise:Router"):
        assert "No router" in refused("prepare", TINY, f"model.feed_forward.router={name}")
    assert not Path("ran").exists()


def test_a_plugin_that_fails_is_named_with_its_line(tmp_path, refused):
    (plugin := tmp_path / "mine.py").write_text("x = 1\nimport no_such_module\n")
    assert "mine.py, line 2 (ModuleNotFoundError" in refused("info", TINY, "--plugin", plugin)
    assert "no such Python file" in refused("info", TINY, "--plugin", tmp_path / "other.py")


def test_a_forgotten_method_or_a_wrong_shape_is_named(refused):
    with pytest.raises(sut.UserError, match="halting rule lazy has no method update"):
        register("lazy")(type("Lazy", (HaltingRule,), {}))

    @register("wide")
    class Wide(HaltingRule):
        def update(self, old, h, logit):
            return old._replace(log_remaining=logit[:, None])

    message = refused("info", TINY, "model.halting_rule=wide", "model.kernels=reference")
    assert "Wide.update gives the shapes" in message


def test_a_name_is_taken_once_but_a_notebook_may_define_its_class_again():
    def define(name):
        @register(name)
        class Mine(TopKRouter):
            class Settings(Section):
                size: int = 1

            def logits(self, x):
                return x

        return Mine

    define("mine")
    assert define("mine") is registry.find("router", "mine")
    with pytest.raises(sut.UserError, match="already a router called linear"):
        define("linear")
    with pytest.raises(sut.UserError, match="is no part"):
        register("other")(dict)
