import re
from pathlib import Path

import pytest
import yaml

from sut import UserError
from sut.config import Config
from sut.config_files import dump_config, flatten, load_config, preset_names


@pytest.mark.parametrize("name", preset_names())
def test_each_preset_loads_and_survives_being_stored(name, tmp_path):
    config = load_config(name)
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_the_docs_give_every_key_with_its_default():
    page = (Path(__file__).parent.parent / "docs/configuration.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w.]+)` \| `(.+?)` \|", page, re.MULTILINE)
    assert {key: yaml.safe_load(default) for key, default in rows} == flatten(Config())


def test_logic_quick_is_a_real_sut():
    model = load_config("logic-quick").model
    assert (model.tied, model.halting, model.dropout) == (True, True, 0)
    for layer in (model.attention, model.feed_forward):
        assert layer.experts % 2 == 0
        assert 1 < layer.top_k < layer.experts


def test_logic_has_the_settings_of_the_paper():
    model = load_config("logic").model
    attention, feed_forward = model.attention, model.feed_forward
    assert (model.layout, model.steps, model.threshold) == ("encoder-decoder", 12, 0.999)
    assert (
        (attention.experts, attention.top_k)
        == (feed_forward.experts, feed_forward.top_k)
        == (12, 4)
    )
    assert (attention.heads, attention.head_dim, attention.window, feed_forward.hidden) == (
        2,
        32,
        1,
        128,
    )


def test_overrides_beat_a_file_which_beats_what_it_extends(tmp_path):
    text = "extends: logic\nmodel:\n  steps: 7\n  width: 24\noptimizer.learning_rate: 1e-3\n"
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = load_config(tmp_path / "mine.yaml", ["model.width=32", "optimizer.clip_norm=null"])
    assert (config.model.steps, config.model.width, config.model.attention.experts) == (7, 32, 12)
    assert (config.optimizer.learning_rate, config.optimizer.clip_norm) == (1e-3, None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.stpes=3", "unknown key 'model.stpes'. Did you mean model.steps?"),
        ("threshold=0.5", "Did you mean model.threshold?"),
        ("model.attention.top_k=13", "model.attention.top_k=13 is more than experts=12"),
        ("model.steps=many", "model.steps cannot be 'many'"),
        ("model.threshold=1.5", "model.threshold cannot be '1.5'"),
        ("model.threshold=nan", "model.threshold cannot be 'nan'"),
        ("model.tied=false", "Set model.halting=false"),
        (
            "data.test=/mine",
            "data.test=/mine means nothing to logic. Its data keys are: max_length",
        ),
        ("loss.hint_weight=1", "loss.hint_weight needs logic with data.notation=prefix"),
        ("data.split=mcd1", "Choose from A, B, C"),
        ("eval.average=2", "more than the 1 best checkpoints"),
        ("model.steps", "Write it as KEY=VALUE"),
    ],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(UserError) as error:
        load_config("logic", [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  widht: 8\n", "line 2: unknown key 'model.widht'. Did you mean model.width?"),
        ("model:\n  attention:\n    top_k: 2\n", "line 3: model.attention.top_k=2 is more than"),
        ("model:\n  steps: 2\n  steps: 3\n", "line 3: model.steps is set twice"),
        ("model:\n  steps: [2]\n", "line 2: model.steps takes a single value"),
        ("model:\n\tsteps: 2\n", "line 2: this is not valid YAML"),
        ("- model\n", "line 1: expected `key: value` lines"),
        ("extends: mine.yaml\n", "extends itself"),
    ],
)
def test_a_bad_file_is_explained_with_its_line(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=r"mine\.yaml") as error:
        load_config(tmp_path / "mine.yaml")
    assert message in str(error.value)
