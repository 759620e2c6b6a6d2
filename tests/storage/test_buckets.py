"""gs:// through gcsfs itself, against a local mock. Orbax, which seeks credentials, never runs."""

from threading import Thread
from unittest import mock

import pytest
from etils.epath import backend, gpath
from gcsfs.core import GCSFileSystem

from sut.errors import ResourceError, UserError
from sut.storage import checkpoints
from sut.storage.checkpoints import Progress
from sut.storage.run_folder import RunFolder
from sut.system.remote import local_copy
from sut.training.saver import Saver
from tests.cloud_storage import Bucket

URL = "gs://bucket/run"


@pytest.fixture
def no_real_bucket(monkeypatch, tmp_path):
    """In this file, every gs:// URL leads to the mock."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # Etils' other route, through TensorFlow, would pass the mock by.
    monkeypatch.setattr(backend, "tf_backend", None)
    monkeypatch.setattr(gpath, "_is_zonal_gcs_bucket", pytest.fail, raising=False)
    monkeypatch.delenv("EPATH_USE_TF", raising=False)
    gpath._is_tf_installed.cache_clear()
    gpath._is_tf_installed()  # As after any use of Orbax.
    with Bucket() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        client = GCSFileSystem("none", token="anon", endpoint_url=address, skip_instance_cache=True)
        monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: client)
        yield server
        server.shutdown()


@pytest.fixture
def bucket(no_real_bucket):
    """With the empty objects that the Cloud console makes for folders."""
    for name in ("run/", "run/checkpoints/", "run/checkpoints/10/", "run/config.yaml"):
        no_real_bucket.put(name)
    for update in (10, 20):
        no_real_bucket.put(f"run/checkpoints/{update}/commit_success.txt")
    return no_real_bucket


def test_a_second_host_reads_what_the_first_has_since_written(bucket):
    run = RunFolder(URL)
    assert run.checkpoints.updates() == [10, 20]
    bucket.put("run/config.yaml", longer := b"train: {updates: 1000}")
    bucket.put("run/checkpoints/30/commit_success.txt")
    run.download()
    assert (run.config.read_bytes(), run.checkpoints.updates()) == (longer, [10, 20, 30])
    assert [path.name for path in run.path.iterdir()] == ["config.yaml"]


def test_a_copy_of_a_folder_follows_it(bucket):
    for name in ("data/", "data/empty/", "data/a", "data/b"):
        bucket.put(name, b"" if name.endswith("/") else b"old")
    assert (local_copy("gs://bucket/data/") / "b").read_bytes() == b"old"
    bucket.put("data/a", b"new")  # Of the same size, and within a second.
    del bucket.objects["data/b"]
    files = (x for x in local_copy("gs://bucket/data/").rglob("*") if x.is_file())
    assert {x.name: x.read_bytes() for x in files} == {"a": b"new"}


def test_training_outlives_a_failed_upload_or_deletion(bucket):
    run, notes = RunFolder(URL), []
    saver = Saver(run, 20, notes.append)
    run.metrics.write_text("{}\n")
    for bucket.failing in ({"DELETE", "POST"}, {"GET", "POST"}, set()):
        assert "run/metrics.jsonl" not in bucket.objects
        saver.upload_logs()
        run.checkpoints.tidy(Progress("", 20))
    assert [note.endswith("Training goes on.") for note in notes] == [True, True]
    assert (bucket.objects["run/metrics.jsonl"], run.checkpoints.updates()) == (b"{}\n", [20])


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_failed_checkpoint_gives_one_message(bucket, monkeypatch, hosts):
    def save(path, *_, **__):
        bucket.failing = {"GET", "POST"}
        (path / "weights").write_bytes(b"0")

    stored = RunFolder(URL).checkpoints
    monkeypatch.setattr(checkpoints, "ocp", mock.Mock(save_checkpointables_async=save))
    monkeypatch.setattr("jax.process_count", lambda: hosts)
    with pytest.raises(ResourceError, match=r"Not now, 409\. That of update 20 is kept"):
        stored.start_saving(Progress("", 30))
    with pytest.raises(UserError, match="Not now"):
        stored.latest()


def test_a_run_is_not_named_by_a_pattern(bucket):
    with pytest.raises(UserError, match="would take it for a pattern"):
        RunFolder("gs://bucket/ru[n]")
