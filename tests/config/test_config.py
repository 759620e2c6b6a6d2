import re
import runpy
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from sut import UserError
from sut.config import Config
from sut.config.files import PRESETS, dump_config, flatten, load_config, preset_names
from sut.config.suggestions import suggestion


@pytest.mark.parametrize("name", preset_names())
def test_each_preset_loads_and_survives_being_stored(name, tmp_path):
    config = load_config(name)
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_the_reference_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/configuration.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "Run `python docs/configuration.py`."
    assert all(f"| `{key}` |" in page for key in [*flatten(Config()), "model.ponder.prior"])


def test_logic_quick_is_a_real_sut():
    model = load_config("logic-quick").model
    assert (model.tied, model.halting, model.dropout) == (True, True, 0)
    for layer in (model.attention, model.feed_forward):
        assert layer.experts % 2 == 0
        assert 1 < layer.top_k < layer.experts


def test_logic_paper_has_the_settings_of_the_paper():
    model = load_config("logic-paper").model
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
    text = "extends: logic-paper\nmodel:\n  steps: 7\n  width: 24\noptimizer.learning_rate: 1e-3\n"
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
        (f"model.width={10**20}", "model.width cannot be '100000000000000000000'. The maximum is"),
        ("model.prelude=1000000", "The maximum is 1,024"),
        ("decode.length_ratio=1e300", "The maximum is 8,192."),
    ],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(UserError) as error:
        load_config("logic-paper", [override])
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
        ("model: " + "[" * 5000 + "]" * 5000, "line 1: this is nested over 32 deep"),
        ("".join(f"{' ' * n}a:\n" for n in range(500)), "line 32: this is nested over"),
        ("model: &m\n  <<: *m\n", "line 2: '*m' holds itself"),
        ("model:\n  <<: 3\n", "line 2: this is not valid YAML: expected a mapping"),
        ("? [model]\n: 3\n", "line 1: a key must be a single word"),
        ('extends: "\\UFFFFFFFF"', "not valid YAML"),
        ("modle: &unused {width: 8}\n", "line 1: unknown key 'modle'. The keys under model"),
        ("model: &m {width: 8}\nmodle: *m\n", "line 2: unknown key 'modle'"),
        ("data:\n  path: s3://bucket/logic\n", "line 2: data.path: 's3://bucket/logic' is a URL"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_explained_with_its_line(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=r"mine\.yaml") as error:
        load_config(tmp_path / "mine.yaml")
    assert message in str(error.value)


def test_merge_keys_mean_what_yaml_says(tmp_path):
    text = """
shared: &experts {experts: 8, top_k: 2}
model:
  attention:
    top_k: 3
    <<: [{experts: 4, heads: 2}, *experts]
  feed_forward: {<<: *experts, hidden: 9}
"""
    (tmp_path / "merged.yaml").write_text(text)
    (tmp_path / "plain.yaml").write_text(yaml.safe_dump({"model": yaml.safe_load(text)["model"]}))
    config = load_config(tmp_path / "merged.yaml")
    assert config == load_config(tmp_path / "plain.yaml")
    assert (config.model.attention.experts, config.model.attention.top_k) == (4, 3)
    assert config.model.feed_forward.experts == 8


def test_merges_of_merges_do_not_multiply(tmp_path):
    lines = [f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}]}}" for n in range(100)]
    (tmp_path / "mine.yaml").write_text("\n".join(["m0: &m0 {width: 8}", *lines, "model: *m100"]))
    assert load_config(tmp_path / "mine.yaml").model.width == 8


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("seed", "train.seed"),
        ("model.seed", "train.seed"),
        ("data.sed", "data.seed"),
        ("train.steps", "train.updates"),
        ("training.max_steps", "train.updates"),
        ("max-update", "train.updates"),
        ("steps", "train.updates or model.steps"),
        ("train.log_steps", "train.log_every"),
        ("optimizer.lr", "optimizer.learning_rate"),
        ("train.lr", "optimizer.learning_rate"),
        ("learning_rate", "optimizer.learning_rate"),
        ("optimiser.name", "optimizer.name"),
        ("optimizer", "optimizer.name"),
        ("optimizer.warmup_steps", "optimizer.warmup"),
        ("Model.Width", "model.width"),
        ("model.d_model", "model.width"),
        ("model.hidden_size", "model.width"),
        ("model.num_layers", "model.steps"),
        ("model.heads", "model.attention.heads"),
        ("model.experts", "model.attention.experts or model.feed_forward.experts"),
        ("model.feedforward.top_k", "model.feed_forward.top_k"),
        ("num_beams", "decode.beam"),
        ("train.batch_size", None),
        ("train.num_train_epochs", "train.epochs"),
        ("optimizer.min_learning_rate", None),
        ("optimizer.momentum", None),
        ("wandb.project", None),
        ("model.feed_forward.expert", "model.feed_forward.experts"),
        ("model.feed_forward.width", None),
        ("model.max_steps", "model.steps"),
        ("model.name", None),
        ("decode.max_length", None),
        ("decode.experts", None),
        ("eval.steps", None),
        ("train.data", None),
        ("", None),
    ],
)
def test_a_guess_is_right_or_is_not_made(typed, meant):
    with pytest.raises(UserError, match="unknown key") as error:
        load_config("logic", [f"{typed}=1"])
    assert re.findall(r"Did you mean (.*)\?", str(error.value)) == [meant] * bool(meant)


def test_untied_steps_have_a_lower_limit():
    assert load_config("copy", ["model.steps=1025"]).model.steps == 1025
    with pytest.raises(UserError, match=r"command line: model\.steps=1025 .* maximum is 1,024"):
        load_config("copy", ["model.steps=1025", "model.tied=false", "model.halting=false"])


def test_a_stray_comma_between_paths_names_no_path(tmp_path):
    config = load_config("translate-small", [f"data.train={tmp_path}/a,,{tmp_path}/b,"])
    assert config.data.train == f"{tmp_path}/a,{tmp_path}/b"
    with pytest.raises(UserError, match="Give at least one path"):
        load_config("translate-small", ["data.train=,"])


def test_a_preset_given_by_its_path_is_still_a_preset(monkeypatch):
    monkeypatch.chdir(PRESETS.parent)
    by_path, by_name = load_config("configs/wmt14-base.yaml"), load_config("wmt14-base")
    assert "max_ratio" not in by_path.data.model_fields_set | by_name.data.model_fields_set


def test_any_key_is_found_without_one_of_its_letters():
    keys = list(flatten(Config()))
    for key in (key for key in keys if len(key.rpartition(".")[2]) > 4):
        if (typed := key[:-2] + key[-1]) not in keys:
            assert key in suggestion(typed, keys), typed


def test_none_is_a_value_where_a_key_offers_it():
    def value(setting):
        return flatten(load_config("translate-small", [setting]))[setting.partition("=")[0]]

    assert value("eval.bleu_tokenizer=none") == "none"
    assert value("eval.bleu_tokenizer=null") is value("optimizer.clip_norm=none") is None


def test_a_config_knows_what_only_a_preset_set(tmp_path):
    def is_chosen(*arguments):
        return "max_train_length" in load_config(*arguments).data.model_fields_set

    (tmp_path / "plain.yaml").write_text("extends: translate-small")
    (tmp_path / "own.yaml").write_text("extends: translate-small\ndata.max_train_length: 48")
    assert not is_chosen("translate-small")
    assert not is_chosen(tmp_path / "plain.yaml")
    assert is_chosen(tmp_path / "own.yaml")
    assert is_chosen("translate-small", ["data.max_train_length=48"])


@pytest.mark.parametrize(
    "key",
    [
        "data.max_length",
        "data.block_size",
        "data.max_train_length",
        "model.attention.pattern_width",
    ],
)
def test_a_row_may_have_32768_tokens(key):
    assert attrgetter(key)(load_config("language-small", [f"{key}=32768"])) == 32768
    with pytest.raises(UserError, match=r"32,?768"):
        load_config("language-small", [f"{key}=32769"])


def test_aliases_that_fan_out_or_nest_deeply_are_refused(tmp_path, refused):
    wide = ["&a0 [x, x]", *(f"&a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(25))]
    deep = ["&a0 [x]", *(f"&a{n + 1} [*a{n}]" for n in range(500))]
    for items, fault in ((wide, "aliases up to here repeat"), (deep, "nested over 32 deep")):
        (path := tmp_path / "a.yaml").write_text("loss:\n  extra:\n  - " + "\n  - ".join(items))
        assert fault in refused("config", path)
        assert "loss.extra cannot be" in refused(
            "config", "copy", f"loss.extra=[{','.join(items)}]"
        )


def test_control_characters_in_a_path_are_spelled_out(tmp_path, command, refused):
    (folder := tmp_path / "\x1b[2J\x9b\n\u202e").mkdir()
    (folder / "bad.yaml").write_text("model: {width: x}")
    (folder / "a.txt").write_text("one two three four five six")
    settings = ["text-small", f"data.train={folder}/a.txt", f"data.cache={folder}"]
    for text in (refused("config", folder / "bad.yaml"), command("prepare", *settings).out):
        assert r"\x1b[2J\x9b\n\u202e" in text
        assert text.rstrip().isprintable()
    for form in ([], ["--json"]):
        assert command("config", *settings, *form).out.replace("\n", "").isprintable()
