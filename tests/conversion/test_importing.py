"""The tiny Llama is one file of bfloat16 with biases. The Mistral is tied, in shards of float16."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file, save_file

import sut
from sut.config.files import load_config
from sut.conversion import checkpoint
from sut.tasks.data_checks import prepare_and_check
from sut.training.fine_tuning import Origin
from tests.conversion.support import (
    PROMPTS,
    TEXT,
    TINY_MODELS,
    edit_json,
    logits_of,
    opened,
    stored_logits,
    stored_outputs,
)


@pytest.fixture
def hub(monkeypatch, llama, tmp_path):
    """Serves `llama` as `tiny/llama`. Gives the folder of what has been fetched."""
    (fetched := tmp_path / "fetched").mkdir()

    def download(name, allow_patterns):
        if name != "tiny/llama":
            raise LocalEntryNotFoundError("no connection")
        for file in (llama / x for x in allow_patterns if (llama / x).exists()):
            shutil.copy(file, fetched)
        return str(fetched)

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    return fetched


@pytest.fixture
def refused_import(refused, tmp_path):
    def call(name):
        message = refused("import", name, "--out", tmp_path / "out")
        assert not (tmp_path / "out").exists()
        return message

    return call


def is_same_export(one, other):
    files = ("config.yaml", "weights.safetensors")
    return all((one / name).read_bytes() == (other / name).read_bytes() for name in files)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_ids_and_logits_are_those_of_transformers(imported, kind):
    model, ids = opened(imported / kind), stored_outputs(kind)["ids"]
    assert model.task.encode(TEXT[:40])[:10] == ids[:10]
    np.testing.assert_allclose(logits_of(model, ids), stored_logits(kind), atol=1e-4)


@pytest.mark.slow
def test_predict_gives_the_greedy_text(imported, command):
    stdin = "".join(f"{prompt}\n" for prompt in PROMPTS).encode()
    settings = ("decode.max_new_tokens=12", "model.kernels=reference")
    lines = command("predict", imported / "mistral", *settings, "--json", stdin=stdin).out
    outputs = [json.loads(line)["output"] for line in lines.splitlines()]
    assert outputs == stored_outputs("mistral")["greedy"]


def test_its_own_config_suits_a_fine_tune(imported, tmp_path):
    origin, words = imported / "mistral", np.random.default_rng(0).choice(TEXT.split(), 3000)
    (tmp_path / "train.txt").write_text(" ".join(words))
    settings = {"data.train": tmp_path / "train.txt", "data.cache": tmp_path / "cache"}
    config = load_config(origin / "config.yaml", settings | {"train.init_from": origin})
    start = Origin(config, str(origin))
    assert prepare_and_check(task := start.task(), start.config)["tokens"] > 3000
    assert task.encode(TEXT[:40]) == sut.load(origin).task.encode(TEXT[:40])


def test_a_long_context_is_kept_but_not_trained_on(llama, command, tmp_path):
    edit_json(llama / "config.json", max_position_embeddings=8192)
    found = json.loads(command("import", llama, "--out", tmp_path / "out", "--json").out)
    model = sut.load(found["folder"])
    assert (found["parameters"], found["layers"]) == (model.parameters, 4)
    assert (model.config.data.block_size, model.config.data.max_length) == (512, 8192)
    assert model.module.config.attention.reach == 8191


def test_other_spellings_give_the_same_model(llama, imported, command, tmp_path):
    """As version 4 of `transformers` saved it, and then an editor on Windows."""
    edit_json(llama / "config.json", rope_parameters=..., rope_theta=50, rope_scaling=None)
    edit_json(llama / "tokenizer_config.json", bos_token={"content": "<|start|>"}, eos_token=...)
    text = json.dumps(json.loads((llama / "config.json").read_text()), indent=2)
    (llama / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    tensors = load_file(llama / "model.safetensors") | {"rotary_emb.inv_freq": np.ones(3)}
    save_file({k: x.astype(np.float32) for k, x in tensors.items()}, llama / "model.safetensors")
    assert command("import", llama, "--out", tmp_path / "out").status == 0
    assert is_same_export(tmp_path / "out", imported / "llama")


def test_a_name_on_the_hub(hub, imported, command, refused, tmp_path):
    assert "Choose a new folder" in refused("import", "tiny/llama", "--out", imported)
    assert not any(hub.iterdir())
    assert "'tiny/lama' is no folder" in refused("import", "tiny/lama", "--out", tmp_path / "out")
    assert command("import", "tiny/llama", "--out", tmp_path / "out").status == 0
    assert is_same_export(tmp_path / "out", imported / "llama")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen2"}, "model_type is 'qwen2'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling is 'linear'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters is 'llama3'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"sliding_window": 8}, "sliding_window is 8"),
        ({"model_type": "mistral", "architectures": None, "layer_types": ["x"]}, "layer_types"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"hidden_size": "wide"}, "hidden_size cannot be 'wide'"),
        ({"num_key_value_heads": 3}, "kv_heads=3 does not divide heads=4"),
        ({"vocab_size": 50}, "50"),
    ],
)
def test_what_we_lack_is_named_before_any_weight_is_fetched(
    hub, llama, refused_import, changes, named
):
    edit_json(llama / "config.json", **changes)
    assert named in refused_import("tiny/llama")
    assert not list(hub.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 5}, "model.layers.4.input_layernorm.weight is missing"),
        ({"mlp_bias": False}, "no 'model.layers.0.mlp.down_proj.bias'"),
        ({"intermediate_size": 20}, "has the shape (24, 16), and not (20, 16)"),
        ({"tie_word_embeddings": True}, "lm_head.weight is not the embedding"),
    ],
)
def test_weights_that_do_not_fit_their_config(llama, refused_import, changes, named):
    edit_json(llama / "config.json", **changes)
    assert named in refused_import(llama)


def test_missing_and_damaged_files(llama, refused_import):
    weights = llama / "model.safetensors"
    assert "is a file. Give the folder" in refused_import(weights)
    save_file({"packed": np.zeros(4, np.int8)}, weights)
    assert "'packed' has the type I8" in refused_import(llama)
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in refused_import(llama)
    weights.rename(llama / "pytorch_model.bin")
    assert "Pickles" in refused_import(llama)
    index = shutil.copy(TINY_MODELS / "mistral" / checkpoint.INDEX, llama)
    assert "has no model-00001-of-00002.safetensors" in refused_import(llama)
    edit_json(llama / index, weight_map={"x": "../other.safetensors"})
    assert "'../other.safetensors'" in refused_import(llama)
    (llama / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refused_import(llama)
    (llama / "config.json").write_text('{\n"model_type": llama}')
    assert "line 2" in refused_import(llama)
