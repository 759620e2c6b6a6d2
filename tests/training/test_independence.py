"""A user's part may not see another row, nor the future."""

import runpy

import jax.numpy as jnp
import pytest

import sut
from sut import parts
from sut.config.files import load_config
from sut.config.plugins import load_plugin
from sut.storage.run_folder import RunFolder
from sut.training.independence import check_independence
from tests.support import TINY

pytestmark = pytest.mark.usefixtures("own_registry")
SMALL = ["model.steps=1", "model.halting=false", "model.dropout=0", "model.feed_forward.top_k=1"]


def register_router(mix):
    @parts.register("mixing")
    class Mixing(parts.LinearRouter):
        def features(self, x, live, key):
            return x + 0.05 * mix(x)

    return ["model.feed_forward.router=mixing"]


@pytest.mark.slow
def test_training_is_refused_by_the_name_of_a_part_that_sees_the_future(tmp_path, refused):
    @parts.register("harmless")
    class Harmless(parts.Activation):
        def __call__(self, x):
            return jnp.tanh(x)

    chosen = register_router(lambda x: jnp.roll(x, -1, 1))
    chosen += ["model.layout=decoder", "model.feed_forward.activation=harmless"]
    message = refused("train", TINY, *SMALL, *chosen, "--out", tmp_path)
    assert message.startswith("the router mixing (model.feed_forward.router) lets a token see late")
    assert not (tmp_path / "config.yaml").exists()


@pytest.mark.slow
def test_only_a_decoder_may_not_mix_earlier_positions():
    chosen = SMALL + register_router(lambda x: x.cumsum(1))
    check_independence(load_config(TINY, chosen))
    with pytest.raises(sut.UserError, match="reads earlier positions"):
        check_independence(load_config(TINY, [*chosen, "model.layout=decoder"]))


def test_no_part_may_mix_rows():
    @parts.register("centred")
    class Centred(parts.PairEncoder):
        def __call__(self, u, v):
            return u - v.mean(0, keepdims=True)

    chosen = ["model.pair_encoder=centred", "model.segment_embedding=false"]
    with pytest.raises(sut.UserError, match=r"pair encoder centred .* one row of a batch"):
        check_independence(load_config(TINY, chosen))


def test_a_run_says_when_the_source_of_a_part_has_changed(tmp_path, capsys):
    source = "from sut import parts\n@parts.register('mine')\nclass Mine(parts.Activation):\n"
    source += "    def __call__(self, x):\n        return x\n"
    (plugin := tmp_path / "mine.py").write_text(source)
    load_plugin(str(plugin))
    RunFolder(tmp_path).write_config(load_config(TINY, ["model.feed_forward.activation=mine"]))
    for text, warnings in ((source.replace("\n", "\r\n"), 0), (source.replace("n x", "n -x"), 1)):
        plugin.write_bytes(text.encode())
        load_plugin(str(plugin))
        for _ in range(2):
            RunFolder(tmp_path).read_config()
        assert capsys.readouterr().err.count("activation mine has changed") == warnings


def test_a_script_and_the_same_file_as_a_plugin_are_one_source(tmp_path, capsys):
    source = "from sut import parts\nGAIN = 2\n@parts.register('mine')\n"
    source += "class Mine(parts.Activation):\n    def __call__(self, x):\n        return GAIN * x\n"
    source += "if __name__ == '__main__':\n    seed = 0\n\n    updates = 10\n"
    (script := tmp_path / "script.py").write_text(source)
    runpy.run_path(str(script), run_name="__main__")
    RunFolder(tmp_path).write_config(load_config(TINY, ["model.feed_forward.activation=mine"]))
    for old, new, warnings in (("", "", 0), ("= 10", "= 200", 0), ("GAIN = 2", "GAIN = 30", 1)):
        (plugin := tmp_path / "plugin.py").write_text(source.replace(old, new))
        load_plugin(str(plugin))
        RunFolder(tmp_path).read_config()
        assert capsys.readouterr().err.count("activation mine has changed") == warnings
