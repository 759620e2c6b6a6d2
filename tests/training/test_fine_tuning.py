"""Starting from a part of a model. The origins are exports that the first release stored."""

import json
import re

import jax
import numpy as np
import pytest

import sut
from sut.config.files import load_config
from sut.model.weights import abstract_model, weights_of, with_weights
from sut.storage.export_folder import ExportFolder
from sut.storage.run_folder import RunFolder
from sut.tasks import make_task
from sut.training.fine_tuning import Origin, as_it_began
from sut.training.resumption import check_same_run
from sut.training.step import TrainStep
from sut.training.transfer import Transfer
from tests.support import RELEASE, VOCAB, random_ids, randomised, small_config

TEXT = {"layout": "decoder", "norm": "pre", "halting": False, "steps": 2, "kernels": "reference"}


def tuning(origin, *settings):
    config = load_config(origin / "config.yaml", [f"train.init_from={origin}", *settings])
    return Origin(config, str(origin))


def started(origin):
    """The first weights and the notes, with random fresh weights that need no compiling."""

    class Step(TrainStep):
        def initial_state(self, adapt, trained):
            return jax.device_get(adapt(weights_of(randomised(self.model)), trained))

    weights, notes = origin.starting_state(Step(origin.config, origin.task().symbols))
    return weights, "\n".join(notes)


@pytest.mark.slow
def test_what_is_added_leaves_the_answers_as_they_were():
    origin = tuning(RELEASE / "text/export", "data.valid_fraction=0.1")
    experts = {"experts": 4, "top_k": 2, "hidden": 12, "shared_experts": 1, "selection_bias": True}
    more = {"halting": True, "halting_bias": -9, "adapter_rank": 2, "tie_embeddings": False}
    more |= {"coda": 1, "feed_forward": experts, "step_embedding": "learned"}
    old = randomised(abstract_model(small_config(**TEXT), VOCAB))
    config = origin.config.model_copy(update={"model": small_config(**TEXT | more)})
    step = TrainStep(config, VOCAB)
    transfer = Transfer(old, step.model, None, None)
    new = with_weights(step.model, step.initial_state(transfer, weights_of(old)).weights)
    logits = jax.jit(lambda model: model(random_ids([1], 1), random_ids([6], 6)).logits)
    np.testing.assert_allclose(logits(new), logits(old), atol=1e-3)
    said = "\n".join(transfer.details())
    assert "copied: embedding to output_embedding" in said
    assert re.search(r"made new: decoder.adapters, .*shared, decoder.coda, decoder.loop", said)


def test_a_new_halting_head_starts_late_and_a_resume_knows_that(tmp_path):
    stored = sut.load(RELEASE / "text/export")
    plain = load_config(stored.config, ["model.halting=false"])
    weights = {name: x for name, x in stored.weights.items() if ".loop." not in name}
    ExportFolder(tmp_path / "plain").write(plain, stored.task, weights, [])
    origin = tuning(tmp_path / "plain", "model.halting=true")
    assert origin.config.model.halting_bias == -4.61
    weights, said = started(origin)
    assert not weights["decoder.loop.head.out.kernel"].any()
    assert "made new: decoder.loop\n  changed: model.halting=true model.halting_bias=-4.61" in said
    (run := ExportFolder(tmp_path)).write_config(origin.config)
    given = load_config(plain, ["model.halting=true"])
    assert as_it_began(run, given).model == origin.config.model
    chosen = tuning(tmp_path / "plain", "model.halting=true", "model.halting_bias=-1")
    assert chosen.config.model.halting_bias == -1
    assert (
        "left out: decoder.loop" in started(tuning(RELEASE / "text/export", "model.halting=0"))[1]
    )


@pytest.mark.parametrize(
    "setting",
    [
        "model.width=24",
        "model.attention.heads=1",
        "model.feed_forward.hidden=3",
        "model.norm=post",
        "model.feed_forward.activation=relu",
        "model.scale_embeddings=false",
        "data.tokenizer=word",
    ],
)
def test_a_likely_mistake_is_refused(setting):
    key = setting.partition("=")[0]
    with pytest.raises(sut.UserError, match=rf"does not fit: its {key} is .*Set {key}="):
        tuning(RELEASE / "text/export", setting)


def test_selection_biases_outlast_their_balancing_and_a_resume_cannot_add_them(tmp_path):
    def config(*settings):
        return load_config("text-small", settings)

    (run := RunFolder(tmp_path)).write_config(config("loss.balance=bias"))
    assert Origin(config(), str(tmp_path)).config.model == run.trained_config().model
    dropped = Origin(config("model.feed_forward.selection_bias=false"), str(tmp_path))
    assert not dropped.config.model.feed_forward.selection_bias
    run.write_config(config())
    with pytest.raises(sut.UserError, match=r"its loss\.balance is mim, not bias"):
        check_same_run(run, config("loss.balance=bias"))


def test_a_lower_rank_is_refused_and_a_higher_one_keeps_the_old():
    def model(rank):
        return randomised(abstract_model(small_config(**TEXT, adapter_rank=rank), VOCAB))

    (low, high), name = map(model, (2, 3)), "decoder.adapters.0.feed_forward.up.kernel.down"
    with pytest.raises(sut.UserError, match="has the shape"):
        Transfer(high, low, None, None)
    found = Transfer(low, high, None, None)._fitted(
        name, *(weights_of(x)[name] for x in (low, high))
    )
    np.testing.assert_array_equal(found[..., :2], weights_of(low)[name])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("ZWEI acht", "drei eins fünf zwei acht"),
        ("eins zwei", "drei eins fünf zwei"),
        ("yes no", "no yes"),
    ],
)
def test_labels_keep_their_rows(tmp_path, labels, expected):
    rows = "".join(f"one two,{label}\n" for label in labels.split())
    (tmp_path / "new.csv").write_text(f"text,label\n{rows}")
    data = [f"data.train={tmp_path}/new.csv", f"data.cache={tmp_path}"]
    origin = tuning(RELEASE / "table/export", *data)
    assert origin.task().labels == expected.split()
    weights, said = started(origin)
    old, new = sut.load(RELEASE / "table/export").weights, weights["classifier.kernel"]
    if "no" in labels:
        assert "made new: classifier" in said
    else:
        np.testing.assert_array_equal(new[:, :4], old["classifier.kernel"])
        assert ("resized: classifier" in said) == ("acht" in labels)


def test_added_tokens_keep_the_old_rows_and_another_vocabulary_is_refused(tmp_path):
    def tokenizer(name, *words):
        (path := tmp_path / name / "tokenizer.json").parent.mkdir()
        ids = {word: number for number, word in enumerate(["?", "</s>", *words])}
        model = {"type": "WordLevel", "vocab": ids, "unk_token": "?"}
        path.write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}))
        return f"data.vocabulary={path}"

    settings = [tokenizer("old", "a", "b"), "data.end_token=</s>", "model.width=8"]
    config = load_config("language-small", settings)
    task = make_task(config)
    old = weights_of(randomised(abstract_model(config.model, task.symbols)))
    ExportFolder(export := tmp_path / "export").write(config, task, old, [1])
    assert tuning(export).task().symbols.size == 4

    origin = tuning(export, tokenizer("more", "a", "b", "c"), "data.end_token=null")
    assert origin.task().encode("c") == [1, 4]
    table, before = started(origin)[0]["embedding.embedding"], old["embedding.embedding"]
    np.testing.assert_allclose(table, [*before, before.mean(0)])
    with pytest.raises(sut.UserError, match="its token 2 is '▁a'"):
        tuning(export, tokenizer("other", "b", "a")).task()


def test_a_language_model_gives_a_classifier_its_blocks_and_its_vocabulary(tmp_path):
    settings = ["data.task=classification", "model.layout=classifier", "data.block_size=null"]
    settings += [f"data.train={RELEASE}/table/train.csv", f"data.cache={tmp_path}"]
    origin, old = tuning(RELEASE / "text/export", *settings), sut.load(RELEASE / "text/export")
    weights, said = started(origin)
    assert "copied: decoder to encoder\n  made new: classifier" in said
    for name, x in old.weights.items():
        np.testing.assert_array_equal(weights[name.replace("decoder", "encoder")], x)
    assert origin.task().encode("one two")[:-1] == old.task.encode("one two")
