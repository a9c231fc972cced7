"""A cgroup's memory, read from files laid out as the kernel's documentation gives them."""

import json
import os
import socket
from types import SimpleNamespace

import pytest

from rankpulse.agent.memory import cgroup as memory
from rankpulse.agent.witness.watched import WatchedRank
from rankpulse.common import procfs

V2 = {
    "proc/1/cgroup": "0::/job/step/task\n",
    "sys/fs/cgroup/job/memory.max": "1000\n",
    "sys/fs/cgroup/job/memory.current": "900\n",
    "sys/fs/cgroup/job/memory.stat": "file 500\nshmem 200\nactive_file 100\ninactive_file 200\n",
    "sys/fs/cgroup/job/step/memory.max": "2000\n",
    "sys/fs/cgroup/job/step/task/memory.max": "max\n",
}
V1_CONTAINER = {
    "proc/1/cgroup": "4:memory:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300\n",
}


def gauge(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return memory.MemoryGauge(procfs.memory_cgroups(1, str(root)))


@pytest.mark.parametrize("files", [V2, V1_CONTAINER])
def test_the_use_less_cache_is_given_against_the_tightest_limit(tmp_path, files):
    assert gauge(tmp_path, files).read() == {"used": 600, "limit": 1000}


@pytest.mark.parametrize(
    "files",
    [
        {},
        V2 | {"sys/fs/cgroup/job/memory.max": "max\n", "sys/fs/cgroup/job/step/memory.max": "max"},
        V1_CONTAINER | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n"},
    ],
)
def test_nothing_is_given_without_a_limit(tmp_path, files):
    assert gauge(tmp_path, files).read() is None


def test_the_witness_does_not_wait_for_a_report_when_memory_runs_out(tmp_path, monkeypatch):
    own, sent = gauge(tmp_path, V2), []
    monkeypatch.setattr(memory, "_FRESH", 0)
    monkeypatch.setattr(memory, "gauge_of", lambda pid: own)
    uplink = SimpleNamespace(offer=lambda process, report, **how: sent.append(json.loads(report)))
    rank, connection = socket.socketpair()
    with rank:
        watched = WatchedRank(connection, os.getpid(), uplink, SimpleNamespace(payload=bool), None)
        rank.sendall(b'R{"clock": 5, "state": {}}\n')
        watched.receive()
        for current in (1000, 1250, 1255):
            (tmp_path / "sys/fs/cgroup/job/memory.current").write_text(str(current))
            watched.check(0)
        watched.close()

    assert [(each["clock"], each["state"]["memory"]["used"]) for each in sent] == [
        (5, 600),
        (5.001, 950),
    ]
