"""Two real processes on loopback, and what is asked of JAX on a cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
import numpy as np
import pytest

import sut
from sut import UserError
from sut.parallel import hosts, slurm
from sut.storage.checkpoints import Checkpoints
from tests.support import RELEASE, TINY, read_metrics

# Each start compiles afresh on both hosts, so these are chosen to compile quickly.
SETTINGS = ["model.dropout=0", "model.kernels=reference", "data.generated_tests=1"]
SETTINGS += ["train.updates=1000", "train.log_every=1", "train.checkpoint_every=2"]
SETTINGS += ["train.validate_every=9", "eval.checkpoint=latest"]
TIMEOUT = 20


@contextmanager
def two_hosts(run, both=(), second_only=()):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "sut", "train", TINY, *SETTINGS, *both]
    command += ["mesh.expert=2", "--json"]
    command += ["--out", run, "--coordinator", address, "--hosts", 2, "--host-timeout", TIMEOUT]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = []
        for words in (["--host-id", 0], ["--host-id", 1, *second_only]):
            arguments = [str(word) for word in command + words]
            environment = os.environ | {"JAX_PLATFORMS": "cpu"}
            processes.append(
                stack.enter_context(subprocess.Popen(arguments, env=environment, **options))
            )
            stack.callback(processes[-1].kill)
        yield processes


def wait_for_a_save(run, processes, after):
    deadline = time.monotonic() + 200
    while time.monotonic() < deadline and all(process.poll() is None for process in processes):
        saved = [int(p.name) for p in run.glob("checkpoints/*") if p.name.isdecimal()]
        if max(saved, default=0) > after:
            return max(saved)
        time.sleep(0.005)
    for process in processes:
        process.kill()
    pytest.fail("\n".join(process.communicate()[1] for process in processes))


@pytest.mark.slow
def test_two_hosts_survive_kills_and_a_sigterm_and_end_as_one_does(tmp_path, command):
    run, saved = tmp_path / "two", 0
    for victim in (0, 1):
        with two_hosts(run) as processes:
            saved = wait_for_a_save(run, processes, saved)
            processes[victim].kill()
            survivor = processes[1 - victim]
            survivor.communicate(timeout=4 * TIMEOUT)  # It must not hang.
            assert survivor.returncode != 0
        saved = Checkpoints(run / "checkpoints").latest().update

    with two_hosts(run) as processes:
        wait_for_a_save(run, processes, max(saved, 9))  # So they have validated too.
        processes[1].send_signal(signal.SIGTERM)
        errors = [process.communicate(timeout=120)[1] for process in processes]
    saved = Checkpoints(run / "checkpoints").latest().update
    assert [process.returncode for process in processes] == [128 + signal.SIGTERM] * 2, errors
    assert all(f"saved at update {saved}" in text for text in errors)
    assert saved == read_metrics(run)[-1]["update"] < 1000
    assert ["tokens/s" in text for text in errors] == [True, False]

    finished = f"train.updates={saved}"
    with two_hosts(run, [finished]) as processes:
        outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert outputs[1][0] == ""
    alone = command("train", TINY, *SETTINGS, finished, "--out", tmp_path / "one", "--json")
    for ours, theirs in zip(read_metrics(run), read_metrics(tmp_path / "one"), strict=True):
        assert (ours["update"], ours["tokens"]) == (theirs["update"], theirs["tokens"])
        np.testing.assert_allclose(ours["loss"], theirs["loss"], atol=1e-4)
    together, expected = (json.loads(text)["splits"] for text in (outputs[0][0], alone.out))
    assert together["valid"]["accuracy"] == expected["valid"]["accuracy"]

    resumed = command("train", TINY, *SETTINGS, f"train.updates={saved + 2}", "--out", run)
    assert f"resuming after update {saved}" in resumed.err
    assert resumed.status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer.learning_rate=1", "optimizer.learning_rate is 1.0 here and 0.005 on host 0"),
        ("optimiser.name=adam", "unknown key"),
    ],
)
def test_a_mistake_on_one_host_stops_all(tmp_path, setting, message):
    with two_hosts(tmp_path, second_only=[setting]) as processes:
        errors = [process.communicate(timeout=120)[1] for process in processes]
    assert [process.returncode for process in processes] == [2, 2], errors
    assert "another host refused" in errors[0]
    assert message in errors[1]


@pytest.mark.parametrize(
    ("cluster", "detection", "bound"),
    [
        (hosts.Cluster("slurm"), "slurm", None),
        (hosts.Cluster("tpu"), None, None),
        (hosts.Cluster(None, "node0:1", 2, 1), "deactivate", None),
        (hosts.Cluster(None, "127.0.0.1:1", 2, 0), "deactivate", "127.0.0.1:1"),
    ],
)
def test_a_cluster_is_looked_for_only_when_asked(monkeypatch, cluster, detection, bound):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    with hosts.joined(hosts.Cluster()):
        initialize.assert_not_called()
    with hosts.joined(cluster):
        assert initialize.call_args.kwargs["cluster_detection_method"] == detection
        assert initialize.call_args.kwargs["coordinator_bind_address"] == bound


def test_incomplete_whereabouts_are_refused(refused, monkeypatch):
    assert "go together" in refused("train", TINY, "--hosts", 2)
    assert "HOST:PORT" in refused("train", TINY, "--coordinator", "127.0.0.1")
    address = ["--coordinator", "127.0.0.1:1", "--hosts", 2]
    assert "below --hosts 2" in refused("train", TINY, *address, "--host-id", 2)
    monkeypatch.delenv("SLURM_PROCID", raising=False)
    with pytest.raises(UserError, match="srun"), hosts.joined(hosts.Cluster("slurm")):
        pass


@pytest.mark.parametrize(
    ("tasks", "visible", "others", "expected"),
    [
        ("1(x4)", "0,1,2,3", {"SLURM_LOCALID": "0"}, []),  # All of them.
        ("1(x4)", "0,1", {"SLURM_LOCALID": "0", "SLURM_GPUS_PER_TASK": "h100:2"}, []),
        ("1(x4)", "0,1", {"SLURM_LOCALID": "0", "JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ("4(x2)", "0,1,2,3", {"SLURM_GPUS_ON_NODE": "4"}, [1]),
        ("2(x2)", "4,5,6,7", {}, [2, 3]),
        ("1,2,4(x2)", "0,1,2,3", {}, [2, 3]),
        ("4(x2)", "0,1,2,3", {"SLURM_GPUS_PER_TASK": "1"}, [1]),  # And --gpu-bind=none.
        ("1(x2)", "", {"SLURM_LOCALID": "0"}, []),
        ("4(x2)", "", {}, [1]),
        ("2(x2)", "0,1,2,3", {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_slurm_tasks_share_out_the_gpus_of_a_node(monkeypatch, tasks, visible, others, expected):
    variables = {"SLURM_STEP_TASKS_PER_NODE": tasks, "CUDA_VISIBLE_DEVICES": visible}
    variables |= {"SLURM_PROCID": "1", "SLURM_NODEID": "1", "SLURM_LOCALID": "1"} | others
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    with mock.patch.dict(os.environ, variables, clear=True), hosts.joined(hosts.Cluster("slurm")):
        assert initialize.call_args.kwargs["local_device_ids"] == expected


@pytest.mark.parametrize(
    ("visible", "others", "message"),
    [
        ("0", {"SLURM_GPUS_ON_NODE": "1"}, "2 tasks for 1 GPUs.*--ntasks-per-node=1"),
        ("0", {"SLURM_GPUS_PER_TASK": "1"}, "sees 1 of the 2 GPUs.*NCCL.*--gpu-bind=none"),
        ("0,1", {"SLURM_GPUS_PER_TASK": "h100:1,a100:1"}, "sees 2 of the 4 GPUs"),
        ("2,3", {"SLURM_GPUS_ON_NODE": "4"}, "sees 2 of the 4 GPUs"),  # --gpu-bind=closest
        ("0,1", {"JAX_LOCAL_DEVICE_IDS": "0"}, r"which are \[1\].*Unset it"),
    ],
)
def test_slurm_tasks_that_could_share_a_gpu_or_not_reach_one_are_refused(visible, others, message):
    variables = {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_LOCALID": "1"}
    with pytest.raises(UserError, match=message):
        slurm.own_gpus(variables | {"CUDA_VISIBLE_DEVICES": visible} | others)


@pytest.fixture
def one_of_two_hosts(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts.multihost_utils, "process_allgather", lambda x: np.array([x, x]))


@pytest.mark.parametrize("backend", ["cpu", "gpu", "tpu"])
def test_several_hosts_keep_no_compiled_programs(one_of_two_hosts, monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    monkeypatch.setattr(jax.config, "update", update := mock.Mock())
    monkeypatch.setattr(hosts, "reserve_stdout", mock.Mock())
    with hosts.joined(hosts.Cluster(None, "127.0.0.1:1", 2, 0)):
        update.assert_any_call("jax_enable_compilation_cache", False)


def test_a_slice_without_a_coordinator_is_refused_at_once(one_of_two_hosts, refused, tmp_path):
    assert "--cluster tpu" in refused("train", TINY, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="--cluster tpu"):
        sut.load(RELEASE / "logic/run")
