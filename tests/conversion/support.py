"""What the tests share with the script that stores the outputs of `transformers`."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np

import sut
from sut.config import Config
from sut.config.files import load_config
from sut.inference.trained import TrainedModel
from sut.model.weights import abstract_model, weights_of, with_weights
from sut.storage.export_folder import ExportFolder
from sut.tasks import make_task
from tests.support import randomised

TINY_MODELS = Path(__file__).with_name("tiny")
TEXT = (
    "The ferry left at six, and by seven the town was out of sight.\n"
    "Nobody on deck spoke of the weather, though all of them watched the sky. "
)
PROMPTS = ["The ferry left", "Nobody on deck", "by seven the"]
PAIRS = [
    ("The ferry", " left at six"),
    ("The ferry ", "left"),  # The space goes with the continuation.
    ("The fer", "ry left"),
    ("", "Nobody spoke"),
    (TEXT, "The town"),  # Longer than a tiny model's context.
]
GENERATIONS = [
    (TEXT[:62], {"until": ["e"], "max_gen_toks": 8}),
    (TEXT.strip(), {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False}),
]


def requests(arguments):
    return [SimpleNamespace(args=x) for x in arguments]


def likelihoods_of(back_end):
    """Of the harness, for a few requests of both kinds."""
    return {
        "likelihood": back_end.loglikelihood(requests(PAIRS)),
        "rolling": back_end.loglikelihood_rolling(requests([(TEXT,), ("The sky",)])),
    }


def answers_of(back_end):
    return likelihoods_of(back_end) | {"generated": back_end.generate_until(requests(GENERATIONS))}


def opened(folder, settings=()):
    """With the kernels that compile fastest."""
    return sut.load(folder, {"model.kernels": "reference", **dict(settings)})


def logits_of(model, ids):
    """After each of `ids`."""
    module, row = model.module, np.array([[*ids, 0]])
    forward = jax.jit(lambda weights, *sides: with_weights(module, weights)(*sides).logits)
    return np.asarray(forward(model.weights, row[:, :1], row[:, 1:]))[0]


def stored_outputs(kind):
    return json.loads((TINY_MODELS / kind / "outputs.json").read_bytes())


def stored_logits(kind):
    return np.load(TINY_MODELS / kind / "logits.npy")


def edit_json(path, **changes):
    """`...` removes a key."""
    content = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: x for key, x in content.items() if x is not ...}))


def seeded_model(settings):
    """A small language model with a Llama's blocks, unless `settings` say otherwise."""
    vocabulary = TINY_MODELS / "llama" / "tokenizer.json"
    data = {"task": "language", "block_size": 32, "vocabulary": vocabulary}
    model = {
        "layout": "decoder",
        "width": 16,
        "steps": 2,
        "halting": False,
        "norm": "pre",
        "norm_type": "rms",
        "absolute_positions": False,
        "attention": {"heads": 2, "head_dim": 4, "positions": "rotary"},
        "feed_forward": {"hidden": 12, "activation": "swiglu"},
        "kernels": "reference",
    }
    config = load_config(load_config(Config(), {"data": data, "model": model}), settings)
    task = make_task(config)
    weights = weights_of(randomised(abstract_model(config.model, task.symbols)))
    return TrainedModel(config, task, weights, [1])


def exported(model, folder):
    ExportFolder(folder).write(model.config, model.task, model.weights, model.updates)
    return folder
