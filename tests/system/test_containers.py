"""The limits of a container or a Slurm job, and a user whom the system does not know."""

import os
import pwd
from unittest import mock

import pytest

from sut import UserError
from sut.system.cgroups import cores_in_quota, memory_limit
from sut.system.remote import local_copy
from sut.system.user_cache import user_cache

V1 = "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n2:cpuset:/other\n0::/"
NESTED = "30 25 0:26 /slurm /sys/fs/cgroup/{0} rw shared:9 - cgroup cgroup rw,{0}"


def quota(group, microseconds):
    return {f"{group}/cpu.cfs_quota_us": microseconds, f"{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("own", "mounts", "files", "limits"),
    [
        ("", "", {}, (None, None)),
        ("0::/", "", {"cpu.max": "max 100000", "memory.max": "max"}, (None, None)),
        (
            "0::/a/b",
            "",
            {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000", "a/memory.max": 7},
            (3, 7),
        ),
        (
            "0::/docker/x/inner",
            "29 23 0:26 /docker/x /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
            {"cpu.max": "800000 100000", "inner/cpu.max": "200000 100000", "memory.max": 9},
            (2, 9),
        ),
        (V1, "", quota("cpu", 50000), (1, None)),
        (
            V1,
            "",
            quota("cpu", -1)
            | quota("cpu/slurm/job", 400000)
            | quota("cpu/other", 100000)
            | {"memory/slurm/job/memory.limit_in_bytes": 5},
            (4, 5),
        ),
        (
            V1,
            "\n".join(map(NESTED.format, ("cpu,cpuacct", "memory"))),
            quota("cpu,cpuacct/job/step", 200000) | {"memory/job/memory.limit_in_bytes": 6},
            (2, 6),
        ),
    ],
)
def test_the_tightest_group_sets_each_limit(own, mounts, files, limits, tmp_path):
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": own, "proc/self/mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cores_in_quota(tmp_path), memory_limit(tmp_path)) == limits


def test_a_user_with_no_passwd_entry_has_a_private_cache_and_reads_a_url(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "data.txt").write_text("words")
    copy, cache = local_copy(f"file://{tmp_path}/data.txt"), tmp_path / f"sut-cache-{os.getuid()}"
    assert (copy.read_text(), copy.is_relative_to(cache)) == ("words", True)
    cache.chmod(0o777)
    with pytest.raises(UserError, match="Set XDG_CACHE_HOME"):
        user_cache()
