"""The real training step, for hardware that is not here."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from sut import UserError
from sut.config_files import load_config
from sut.kernels import resolve_kernels, select_kernels
from sut.parallel.layout import EVERYWHERE, ROWS
from sut.parallel.mesh import AXES
from sut.training.update import Updater
from tests.support import SYMBOLS, TINY

SETTINGS = ["mesh.expert=2", "model.dropout=0", "model.dtype=bfloat16"]


def planned(*arguments):
    """In a new process, because it chooses JAX's devices."""
    command = [sys.executable, "-m", "sut", "info", TINY, *SETTINGS, *arguments, "--json"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DEFAULT_MATMUL_PRECISION": "default"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_plan_for_cpu_devices_gives_each_one_its_share():
    info = planned("--devices", "4")
    plan, experts = info["plan"], 4 * 4 * 2 * (16 * 16 + 16)
    assert plan["mesh"] == {"data": 2, "fsdp": 1, "expert": 2}
    assert plan["batch"] == [28, 10, 1]  # 25 rows, and 3 empty ones.
    assert plan["memory_bytes"]["weights"] == 4 * info["parameters"] - experts / 2
    assert plan["memory_bytes"]["gradients_and_activations"] > 0
    # A ring of n devices sends 2 (n - 1) / n of an array to add it up.
    shared = 4 * info["parameters"] - experts
    assert plan["sent_bytes"]["gradients"] == 1.5 * shared + experts / 2
    # 88 of a device's 140 pairs fit a round. Each goes there and back, 2.5 times in 3 steps.
    assert plan["sent_bytes"]["expert_rows"] == 88 * (2 * 16 * 2) * 2.5 * 3


@pytest.mark.skipif(find_spec("libtpu") is None, reason="needs the tpu extra")
def test_the_step_compiles_for_a_tpu_slice_with_the_sparse_kernel():
    plan = planned("--topology", "v5e-8", "mesh.fsdp=2")["plan"]
    assert (plan["kernels"], plan["fits"]) == ("megablox", True)
    assert plan["mesh"] == {"data": 2, "fsdp": 2, "expert": 2}
    assert plan["sparse_kernel_calls"] >= 6  # Two layers, each with two gradients.


def test_an_unknown_topology_is_refused(refused):
    assert "Give v5e-N" in refused("info", TINY, "--topology", "v5e-7")


def device(platform, capability=""):
    return SimpleNamespace(platform=platform, compute_capability=capability, device_kind="Some")


def test_each_platform_gets_a_sparse_back_end_and_no_other_platforms():
    devices = [device("tpu"), device("gpu", "9.0"), device("gpu", "7.5"), device("gpu", "gfx90a")]
    chosen = [resolve_kernels("auto", d) for d in devices]
    assert chosen == ["megablox", "pallas", "tiled", "tiled"]
    with pytest.raises(UserError, match="megablox cannot run on Some"):
        resolve_kernels("megablox", device("gpu", "9.0"))


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_the_gpu_step_lowers_for_cuda():
    updater = Updater(load_config(TINY, ["model.dtype=bfloat16", "mesh.data=1"]), SYMBOLS)
    layout, h100 = updater.layout, AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")
    layout.kernels = select_kernels("pallas", device("gpu", "9.0"))
    layout.mesh = AbstractMesh((2, 2, 1), AXES, abstract_device=h100)
    layout.rows, layout.everywhere = (NamedSharding(layout.mesh, s) for s in (ROWS, EVERYWHERE))
    program = updater.trace(((8, 9), (8, 1))).lower(lowering_platforms=("cuda",)).as_text()
    assert "grouped_matmul" in program
    assert "grouped_weight_gradients" in program
