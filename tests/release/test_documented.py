"""What the README and the docs of commit 93aace8 show still works. `record.py` copied it out."""

import argparse
import inspect
import json
import math
import shlex
from pkgutil import resolve_name

import numpy as np
import pytest
import yaml
from matplotlib import pyplot

import sut
from benchmarks.__main__ import _build_parser as benchmarks_parser
from sut.cli import arguments as command_line
from sut.config import Config, registry
from sut.config.files import flatten, load_config, preset_names
from sut.config.keys import look_up
from tests.support import RELEASE, TINY, read_metrics, restored

DOCUMENTED = json.loads((RELEASE / "documented.json").read_text())
NAMES = {
    "sut": "train load UserError ResourceError",
    "sut.allocator": "keep_freed_memory",
    "sut.config": "Config ModelConfig FeedForwardConfig LossConfig",
    "sut.inference.sweep": "sweep",
    "sut.kernels": "select_kernels Live",
    "sut.model": """
        Transformer Stack Block Attention FeedForward Router HaltingLoop HaltingHead VocabSpec
        PADDING
    """,
    "sut.parallel": "Partitioner",
    "sut.parts": """
        register Section parameter linear pick scalars PADDING VocabSpec Batch Mean ForwardPass
        Halting TopKRouter Router LinearRouter HaltingRule StickBreaking Norm Activation
        PositionScheme Injection StepEmbedding Gate PairEncoder DepthSampler Task WordTask ExtraLoss
        Optimizer Tracker
    """,
    "sut.report": """
        Report show plot_halting_map plot_depth_by_difficulty plot_depth_by_token_type
        plot_live_share plot_trade_off plot_savings plot_scores plot_expert_load
        plot_particular_tokens plot_training
    """,
    "sut.tasks": "make_task choose_splits Task",
    "sut.training.losses": "total_loss",
}
MEMBERS = {
    "sut.kernels:Live": "map run_rows run_experts",
    "sut.parts:Event": "log stop model",
    "sut.parts:Halting": "h s log_remaining memory",
    "sut.parts:ForwardPass": "stacks source target model",
    "sut.parts:TopKRouter": "setup logits gates features macs check",
    "sut.parts:HaltingRule": "start update output cost has_head make_head scores_every_step",
    "sut.parts:Activation": "inputs_per_unit",
    "sut.parts:PositionScheme": "rotate bias weigh features attach",
    "sut.parts:Gate": "setup logits",
    "sut.parts:DepthSampler": "draw",
    "sut.parts:WordTask": """
        pairs test_splits layouts score metric points_per_unit metrics losses augment data_keys
        free_settings examples held_out encode encode_target spell
    """,
    "sut.parts:ExtraLoss": "sums value weight needs_hidden_states",
    "sut.parts:Optimizer": "direction",
    "sut.parts:Tracker": "open write close",
}
# The arguments that the docs name, in their order.
ARGUMENTS = {
    "sut:train": "config overrides out callbacks",
    "sut:load": "run overrides",
    "sut.inference.sweep:sweep": "model limit max_loss",
    "sut.parts:parameter": "value axes role",
    "sut.parts:linear": "inputs outputs role rngs",
    "sut.report:plot_halting_map": "trace stack tokens",
    "sut.report:plot_trade_off": "runs split",
    "sut.report:plot_training": "runs curve",
}
MODEL_ARGUMENTS = {
    "predict": "lines",
    "explain": "lines",
    "generate": "prompts",
    "score": "sources targets",
    "evaluate": "splits limit references",
    "trace": "lines threshold hidden_states",
}


def takes(function, names):
    return [x for x in inspect.signature(function).parameters if x in names] == names


@pytest.mark.parametrize(("owner", "names"), (NAMES | MEMBERS).items(), ids=[*NAMES, *MEMBERS])
def test_a_module_or_a_class_keeps_its_names(owner, names):
    assert [name for name in names.split() if not hasattr(resolve_name(owner), name)] == []


@pytest.mark.parametrize("function", ARGUMENTS)
def test_a_function_keeps_its_arguments(function):
    assert takes(resolve_name(function), ARGUMENTS[function].split())


def test_a_trained_model_keeps_its_members():
    model = sut.load(RELEASE / "logic/export")
    for method, names in MODEL_ARGUMENTS.items():
        assert takes(getattr(model, method), names.split()), method
    for name in ("config", "task", "weights", "updates", "module"):
        assert hasattr(model, name), name


def test_every_config_key_keeps_its_default():
    defaults = flatten(Config())
    for key, text in DOCUMENTED["defaults"].items():
        if key not in defaults:  # It is a setting of a part.
            section, _, name = key.rpartition(".")
            defaults[key] = getattr(look_up(section).section(), name)
        assert json.loads(json.dumps(defaults[key])) == yaml.safe_load(text), key


def test_every_choice_part_and_preset_is_still_there():
    for key, values in DOCUMENTED["choices"].items():
        base = "translate-small" if key in ("data.dataset", "data.tokenizer") else "logic"
        base = "copy" if key == "model.layout" else base
        for value in values:
            try:
                found = flatten(load_config(base, [f"{key}={value}"]))[key]
            except sut.UserError as error:
                assert "cannot do" in str(error)  # The task does not suit every layout.
            else:
                assert found == ("gpu" if value in ("pallas", "mosaic") else value)
    for kind, names in DOCUMENTED["parts"].items():
        assert all(registry.exists(kind, name) for name in names), kind
    assert set(DOCUMENTED["presets"]) <= set(preset_names())


def flags(parser):
    found = {parser.prog: {flag for action in parser._actions for flag in action.option_strings}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                found |= flags(subparser)
    return found


def test_every_command_keeps_its_flags():
    now = flags(command_line.build_parser()) | flags(benchmarks_parser())
    for command, old in DOCUMENTED["flags"].items():
        assert set(old) <= now[command], command


def test_the_command_lines_are_accepted():
    """None is run, so no host or bucket that they name is reached."""
    for line in DOCUMENTED["command_lines"]:
        if "[CONFIG]" in line or "--plugin" in line:  # A synopsis, and the plugin of a later test.
            continue
        # One is quoted within another command, and one stands for any seed.
        words = shlex.split(line.replace("tpu'", "tpu").replace("=SEED", "=1").partition("<")[0])
        arguments = command_line.parse(words)
        if getattr(arguments, "config", None):
            config = flatten(load_config(arguments.config, arguments.overrides))
            assert {word.partition("=")[0] for word in arguments.overrides} <= config.keys(), line


def run_program(page, **names):
    exec("\n".join(DOCUMENTED["programs"][page]), names)
    return names


def test_the_program_of_a_part(own_registry):
    capped = run_program("docs/extending.md", __name__=__name__)["CappedRelu"]
    settings = ["model.feed_forward.activation=capped", "model.feed_forward.capped.cap=2"]
    feed_forward = load_config("copy", settings).model.feed_forward
    assert feed_forward.part("activation") is capped
    assert feed_forward.capped.cap == 2


@pytest.mark.slow
def test_the_programs_of_the_model():
    names = run_program("docs/model.md")
    assert names["y"].shape == names["looped"].output.shape == (2, 7, 32)
    assert names["looped"].depth.shape == (2, 7)
    assert np.any(names["gradients"].embedding.embedding[...])


@pytest.mark.slow
def test_the_programs_of_training(tmp_path, monkeypatch):
    (tmp_path / "logic-quick.yaml").write_text(
        f"extends: {TINY}\ntrain: {{validate_every: 500, checkpoint_every: 500, log_every: 500}}"
    )
    monkeypatch.setattr("sut.config.files.PRESETS", tmp_path)  # So that the preset is tiny.
    monkeypatch.chdir(tmp_path)
    names = run_program("docs/api.md", math=math)
    assert (names["model"].updates, names["model"].config.model.threshold) == ([500], 0.9)
    sut.train("logic-quick", {"train.updates": 501}, out="runs/a", callbacks=[names["watch"]])
    record = read_metrics(tmp_path / "runs/a")[-1]
    assert record["perplexity"] == pytest.approx(math.exp(record["cross_entropy"]))


@pytest.mark.slow
def test_the_program_of_generating(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(restored("text", tmp_path / "runs").parent)
    run = (tmp_path / "runs/run").rename(tmp_path / "runs/book")
    use_reference_kernels(run)
    run_program("docs/text.md")
    printed = capsys.readouterr().out
    assert printed.startswith("ROMEO:")
    assert len(printed) == len("ROMEO:\n") + 20


@pytest.mark.slow
def test_the_program_of_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(restored("logic", tmp_path / "runs").parent)
    run = (tmp_path / "runs/run").rename(tmp_path / "runs/logic-quick")
    use_reference_kernels(run)
    config = run / "config.yaml"  # With one test pair of each size, there is less to compile.
    config.write_text(config.read_text().replace("generated_tests: null", "generated_tests: 1"))
    names = run_program("docs/report.md")
    pyplot.close("all")
    assert names["trace"].stacks["encoder"].remaining.shape == (3, 6)
    assert (tmp_path / "report.html").is_file()
    assert list(tmp_path.glob("figures/*.svg"))


def use_reference_kernels(run):
    """They compile soonest."""
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("kernels: auto", "kernels: reference"))
