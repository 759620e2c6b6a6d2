"""The real training step, for hardware that is not here."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from sut import UserError
from sut.kernels import resolve_kernels
from sut.parallel.launches import count_launches
from tests.support import TINY

SETTINGS = ["mesh.expert=2", "model.dropout=0", "model.dtype=bfloat16"]


def planned(*arguments, **variables):
    """In a new process, because it chooses JAX's devices."""
    command = [sys.executable, "-m", "sut", "info", TINY, *SETTINGS, *arguments, "--json"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DEFAULT_MATMUL_PRECISION": "default"}
    environment |= variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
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
    assert "h100-N" in refused("info", TINY, "--topology", "h100-12")


def device(platform, capability=""):
    return SimpleNamespace(platform=platform, compute_capability=capability, device_kind="Some")


def test_each_platform_gets_a_sparse_back_end_and_no_other_platforms():
    devices = [device("tpu"), device("gpu", "9.0"), device("gpu", "7.5"), device("gpu", "gfx90a")]
    chosen = [resolve_kernels("auto", d) for d in devices]
    assert chosen == ["megablox", "gpu", "tiled", "tiled"]
    with pytest.raises(UserError, match="megablox cannot run, because it is not made for the Some"):
        resolve_kernels("megablox", device("gpu", "9.0"))


def test_without_triton_a_gpu_gets_plain_xla_and_is_told_why(monkeypatch):
    monkeypatch.setattr("sut.kernels.find_spec", lambda _: None)
    assert resolve_kernels("auto", device("gpu", "9.0")) == "tiled"
    with pytest.raises(UserError, match=r"jax-triton is missing, which sut's `cuda`"):
        resolve_kernels("gpu", device("gpu", "9.0"))


needs_gpu_compiler = pytest.mark.skipif(
    find_spec("jax_cuda13_plugin") is None, reason="needs the gpu-compiler extra"
)


@pytest.mark.slow
@needs_gpu_compiler
def test_the_step_compiles_for_h100s_and_never_waits_for_the_host(tmp_path):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=jit_update"
    settings = ["mesh.expert=1", "mesh.fsdp=2", "model.dropout=0.1", "model.steps=2"]
    settings += ["--source-length", "80"]  # More keys than one block holds.
    plan = planned("--topology", "h100-4", *settings, XLA_FLAGS=flags)["plan"]
    assert (plan["kernels"], plan["fits"]) == ("gpu", True)
    assert plan["mesh"] == {"data": 2, "fsdp": 2, "expert": 1}
    assert plan["host_decisions"] == 0
    assert 50 < plan["sparse_kernel_calls"] < plan["kernel_launches"] < 700
    assert plan["moved_bytes"]["written"] > plan["memory_bytes"]["weights"]
    assert plan["estimated_seconds"] > 0
    assert list(tmp_path.glob("*jit_update*"))  # The user's own flags were kept.


HLO = """
%set_row (stack: f32[6,8], row: f32[1,8], i: s32[]) -> f32[6,8] {
  %stack = f32[6,8]{1,0} parameter(0)
  %row = f32[1,8]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %new = f32[6,8]{1,0} dynamic-update-slice(%stack, %row, %i, %i)
}

%idle (a: f32[1,8]) -> f32[1,8] {
  ROOT %a = f32[1,8]{1,0} parameter(0)
}

%busy (b: f32[1,8]) -> f32[1,8] {
  %b = f32[1,8]{1,0} parameter(0)
  %both = (f32[1,8]{1,0}, f32[99]{0}) tuple(%b, %b)
  ROOT %kernel = (bf16[4]{0}, /*index=1*/pred[2]{0}) custom-call(%both#0), custom_call_target="k"
}

%body (stack: f32[6,8], x: f32[1,8], i: s32[]) -> f32[6,8] {
  %stack = f32[6,8]{1,0} parameter(0)
  %x = f32[1,8]{1,0} parameter(1)
  %i = s32[] parameter(2)
  %y = f32[1,8]{1,0} conditional(%i, %x, %x), branch_computations={%idle, %busy}
  ROOT %fusion = f32[6,8]{1,0} fusion(%stack, %y, %i), kind=kLoop, calls=%set_row
}

ENTRY %main (state: f32[6,8]) -> f32[6,8] {
  %state = f32[6,8]{1,0} parameter(0)
  %known = f32[6,8]{1,0} while(%state), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %unknown = f32[6,8]{1,0} while(%known), body=%body
}
"""


def test_loops_count_in_full_with_the_busier_branch_and_only_the_slices_written():
    # Each of 3 + 2 turns has two kernels. They write 10 and 32 bytes, and read 32 and 36.
    assert count_launches(HLO, turns=2) == (10, 5 + 2, 5 * 42, 5 * 68)
