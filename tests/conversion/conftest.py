import shutil

import pytest

from sut.cli import main
from tests.conversion.support import TINY_MODELS


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """The folder that has the exports `llama` and `mistral`."""
    folder = tmp_path_factory.mktemp("imported")
    for kind in ("llama", "mistral"):
        assert main(["import", str(TINY_MODELS / kind), "--out", str(folder / kind)]) == 0
    return folder


@pytest.fixture
def llama(tmp_path):
    """The tiny Llama in the format of `transformers`, to change."""
    return shutil.copytree(TINY_MODELS / "llama", tmp_path / "llama")
