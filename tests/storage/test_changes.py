"""Which keys may differ from their trained values."""

from typing import get_args

import pytest

import sut
from sut.config.files import load_config
from sut.config.section import Use
from sut.storage.changes import forbidden_changes
from tests.support import RELEASE

UNTIED = "copy model.tied=false model.halting=false"


@pytest.mark.parametrize(
    ("trained", "change", "allowed"),
    [
        ("logic-paper", "model.width=8", ""),
        ("logic-paper", "model.dtype=bfloat16", "resume eval fine_tune"),
        ("logic-paper", "model.remat=true", "resume fine_tune"),
        ("logic-paper", "model.threshold=0.5", "eval fine_tune"),
        ("logic-paper", "model.feed_forward.top_k=1", "fine_tune"),
        ("logic-paper", "model.steps=3", "eval fine_tune"),
        (UNTIED, "model.steps=5", "fine_tune"),
        ("logic model.adapter_rank=2", "model.steps=3", "fine_tune"),
        ("logic-paper", "model.halting_rule=convergence", "eval fine_tune"),
        ("logic model.halting=false", "model.halting_rule=convergence", "eval fine_tune"),
        ("logic-paper", "model.halting_rule=act", "fine_tune"),
        ("logic-paper", "model.halting=false", "fine_tune"),
        ("logic model.halting_rule=ponder", "model.ponder.prior=0.5", "fine_tune"),
        ("logic-paper", "optimizer.learning_rate=1", "resume fine_tune"),
        ("logic optimizer.name=adam", "optimizer.name=muon", "fine_tune"),
        ("logic-paper", "train.seed=5", "fine_tune"),
        ("logic train.depth=uniform", "train.uniform.least=2", "resume fine_tune"),
        ("logic-paper", "decode.beam=9", "resume eval fine_tune"),
        ("logic-paper", "data.path=/moved", "resume eval fine_tune"),
        ("a5", "data.path=/moved", "resume"),
        ("logic-paper", "data.split=A", "fine_tune"),
        ("copy", "data.seed=5", "eval fine_tune"),
        ("lookup", "data.seed=5", ""),
        ("copy", "data.symbols=5", ""),
        ("lookup", "data.lookup.functions=3", ""),
        ("lookup", "data.lookup.valid_length=7", "resume eval fine_tune"),
        ("translate-small", "data.target_lang=fr", "fine_tune"),
        ("translate-small", "data.vocabulary_size=555", ""),
        ("text-small", "data.block_size=24", "fine_tune"),
        ("text-small", "data.block_size=null", ""),
    ],
)
def test_a_key_may_change_only_where_the_weights_still_fit(trained, change, allowed):
    preset, *settings = trained.split()
    old = load_config(preset, settings)
    new = load_config(old, [change])
    assert old != new
    assert [x for x in get_args(Use) if not forbidden_changes(x, old, new)] == allowed.split()


def test_an_export_has_only_its_own_checkpoint_and_the_message_lists_what_may_change():
    assert sut.load(RELEASE / "logic/run", ["eval.checkpoint=latest"]).updates
    with pytest.raises(sut.UserError, match=r"eval\.checkpoint was best.*model\.threshold, "):
        sut.load(RELEASE / "logic/export", ["eval.checkpoint=latest"])
