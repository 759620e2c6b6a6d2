import io
import os
import shutil
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple

import pytest

# Never look for a TPU or a cluster. Set JAX_PLATFORMS=cuda,cpu to test on a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tests spend their time compiling, not running.
XLA_FLAGS = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):  # Later ones reject this flag.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**31)  # With a limit, JAX locks its cache.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"

with suppress(ModuleNotFoundError):  # test_reference.py must run with pytest alone.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


TRAINED_MODELS = {"finished_run", "trained"}  # A test with such a fixture is slow.
LONGEST_FILES = {f"test_{name}.py" for name in ("hosts", "report_page", "guides", "examples")}


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Tests train the same tiny model many times, and in other processes too."""
    from jax.experimental.compilation_cache import compilation_cache

    # The parent is this run's own folder, which its workers share.
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = str(base / "compiled")
    compilation_cache.set_cache_dir(folder)
    compilation_cache.reset_cache()


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """An unbroken run of `tiny.yaml`. To change it, ask for `run`."""
    from sut.cli import main
    from tests.support import TINY

    folder = tmp_path_factory.mktemp("finished") / "run"
    assert main(["train", TINY, "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def puzzles(tmp_path):
    """A folder in the layout of Sudoku-Extreme."""
    from tests.sudokus import write_puzzles

    return write_puzzles(tmp_path / "puzzles")


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `sut` in this process."""
    from sut.cli import main

    def call(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return call


@pytest.fixture
def refused(command):
    """Runs a command that must end with status 2 and one message, and returns the message."""

    def call(*arguments, **options):
        result = command(*arguments, **options)
        assert (result.status, result.out) == (2, "")
        assert result.err.count("sut: error: ") == 1
        return result.err.partition("sut: error: ")[2]

    return call


@pytest.fixture
def own_registry(monkeypatch):
    """What a test registers is forgotten after it."""
    from sut.config import registry

    monkeypatch.setattr(registry, "_registered", {kind: {} for kind in registry.BUILT_IN})


@pytest.fixture(autouse=True)
def no_real_bucket(monkeypatch):
    """A gs:// URL would send Google's libraries to the network, and to a cloud's metadata."""
    from sut.system import remote

    def local_only(url, remote_path=remote.remote_path):
        assert url.startswith("file://"), f"a test may not reach {url}"
        return remote_path(url)

    monkeypatch.setattr(remote, "remote_path", local_only)


def pytest_configure(config):
    config.option.loadscopereorder = False  # Or xdist sorts the files by their number of tests.


def pytest_collection_modifyitems(items):
    # The longest files start first, so that no worker is left with one of them at the end.
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)
    for item in items:
        if TRAINED_MODELS & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
