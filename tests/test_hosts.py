"""Two real processes on loopback."""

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

from sut import UserError
from sut.parallel import hosts
from sut.storage.checkpoints import Checkpoints
from tests.support import TINY, read_metrics

SETTINGS = ["model.dropout=0", "train.log_every=1", "train.updates=60", "train.checkpoint_every=5"]
TIMEOUT = 20


@contextmanager
def two_hosts(run, second_only=()):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "sut", "train", TINY, *SETTINGS, "mesh.expert=2", "--json"]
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
        wait_for_a_save(run, processes, saved)
        processes[1].send_signal(signal.SIGTERM)
        errors = [process.communicate(timeout=120)[1] for process in processes]
    saved = Checkpoints(run / "checkpoints").latest().update
    assert [process.returncode for process in processes] == [128 + signal.SIGTERM] * 2, errors
    assert all(f"saved at update {saved}" in text for text in errors)
    assert saved == read_metrics(run)[-1]["update"] < 60
    assert ["tokens/s" in text for text in errors] == [True, False]

    with two_hosts(run) as processes:
        outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert outputs[1][0] == ""
    alone = command("train", TINY, *SETTINGS, "--out", tmp_path / "one", "--json")
    for ours, theirs in zip(read_metrics(run), read_metrics(tmp_path / "one"), strict=True):
        assert (ours["update"], ours["tokens"]) == (theirs["update"], theirs["tokens"])
        np.testing.assert_allclose(ours["loss"], theirs["loss"], atol=1e-4)
    together, expected = (json.loads(text)["splits"] for text in (outputs[0][0], alone.out))
    assert together["valid"]["accuracy"] == expected["valid"]["accuracy"]

    resumed = command("train", TINY, *SETTINGS, "train.updates=62", "--out", run)
    assert "resuming after update 60" in resumed.err
    assert resumed.status == 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer.learning_rate=1", "optimizer.learning_rate is 1.0 here and 0.005 on host 0"),
        ("optimiser.name=adam", "unknown key"),
    ],
)
def test_a_mistake_on_one_host_stops_all(tmp_path, setting, message):
    with two_hosts(tmp_path, [setting]) as processes:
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
