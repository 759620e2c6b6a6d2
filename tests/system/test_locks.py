"""The lock on a run, where the file system has no `flock`."""

import errno
import fcntl
import socket

import pytest

from sut.errors import UserError
from sut.storage.run_folder import RunFolder


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_lock_is_held_only_while_its_holder_lives(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, "no flock")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("sut.system.locks.LEASE_SECONDS", 0.4)
    run, lease = RunFolder(tmp_path), tmp_path / ".lock.lease"
    with run.claim():
        left = lease.read_text()
        with pytest.raises(UserError, match="another trainer"), RunFolder(tmp_path).claim():
            pass
    assert socket.gethostname() in left
    lease.write_text(left.replace(socket.gethostname(), "a-node-that-died"))
    with run.claim():
        assert "a-node-that-died" not in lease.read_text()
