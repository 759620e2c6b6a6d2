import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.conversion.support import (
    TEXT,
    TINY_MODELS,
    exported,
    logits_of,
    opened,
    seeded_model,
    stored_outputs,
)
from tests.support import files_limited_to

TRANSFORMERS = ("--format", "transformers", "--out")


def tensors(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_an_imported_model_goes_back_as_it_came(imported, command, tmp_path, kind):
    out, again, original = tmp_path / "out", tmp_path / "again", TINY_MODELS / kind
    assert command("export", imported / kind, *TRANSFORMERS, out).status == 0
    np.testing.assert_equal(tensors(out), {k: x.astype("f") for k, x in tensors(original).items()})
    written, given = (json.loads((x / "config.json").read_text()) for x in (out, original))
    assert {key for key in given if written.get(key, given[key]) != given[key]} == {"dtype"}

    assert command("import", out, "--out", again).status == 0
    for name in ("config.yaml", "weights.safetensors"):
        assert (again / name).read_bytes() == (imported / kind / name).read_bytes()


@pytest.mark.slow
def test_a_loop_is_unrolled_with_its_adapters(command, tmp_path):
    shape = {"prelude": 1, "group": 2, "coda": 1, "adapter_rank": 2, "attention.kv_heads": 1}
    model, ids = seeded_model({"model": shape}), stored_outputs("llama")["ids"]
    command("export", exported(model, tmp_path / "run"), *TRANSFORMERS, tmp_path / "out")
    command("import", tmp_path / "out", "--out", tmp_path / "again")
    again = opened(tmp_path / "again")
    assert (again.config.model.steps, again.config.model.tie_embeddings) == (6, True)
    assert again.task.encode(TEXT[:40]) == model.task.encode(TEXT[:40])
    np.testing.assert_allclose(logits_of(again, ids), logits_of(model, ids), atol=1e-4)


def test_each_key_that_a_llama_cannot_hold_is_named(refused, tmp_path):
    settings = {
        "model.halting": "true",
        "model.norm": "sandwich",
        "model.norm_type": "layer",
        "model.absolute_positions": "true",
        "model.injection": "add",
        "model.step_embedding": "learned",
        "model.gate": "copy-gate",
        "model.log_steps": "true",
        "model.attention.experts": 2,
        "model.attention.positions": "relative",
        "model.attention.pattern": "strided",
        "model.attention.normaliser": "sparsemax",
        "model.feed_forward.experts": 2,
        "model.feed_forward.shared_experts": 1,
        "model.feed_forward.activation": "gelu",
    }
    run = exported(seeded_model(settings), tmp_path / "run")
    message = refused("export", run, *TRANSFORMERS, tmp_path / "out")
    assert [key for key, value in settings.items() if f"{key}={value} " not in message] == []
    assert message.count("=") == len(settings)
    assert "data.task=logic" in refused(
        "export", "logic-pretrained", *TRANSFORMERS, tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def test_a_window_needs_a_mistral_which_has_no_biases(refused, tmp_path):
    run = exported(seeded_model({"model.attention.pattern": "local"}), tmp_path / "run")
    message = refused("export", run, *TRANSFORMERS, tmp_path / "out")
    assert "Mistral" in message and "model.bias=true" in message


def test_the_folder_appears_whole_or_not_at_all(imported, command, refused, tmp_path):
    with files_limited_to(20_000):
        assert command("export", imported / "llama", *TRANSFORMERS, tmp_path / "out").status == 3
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "notes.txt").write_text("mine")
    assert "Choose a new folder" in refused("export", imported / "llama", *TRANSFORMERS, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
