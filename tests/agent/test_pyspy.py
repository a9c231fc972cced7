"""Why py-spy gave no stack, in words for the job's page."""

import json
import os
import signal
import socket
import sys
import time
from types import SimpleNamespace

import pytest

from rankpulse.agent.witness.pyspy import PySpy
from rankpulse.agent.witness.watched import WatchedRank
from rankpulse.report.limits import MAX_GAPS
from tests.support.processes import wait_for


def explained(pid, gaps=()):
    reader = PySpy(pid)
    reader.latest()
    identity = {"gaps": list(gaps)}
    wait_for(lambda: reader.explain(identity) != identity, "py-spy to fail")
    found = reader.explain(identity)["gaps"]
    reader.forget()
    assert reader.explain(identity) == identity
    return found


def test_py_spys_own_reason_is_given_without_its_backtrace(processes, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    no_python = processes.start(["sleep", "600"])

    first, *others = explained(no_python.pid, ["Another gap."] * MAX_GAPS)

    assert first.startswith("A frozen rank's stack cannot be read: py-spy ")
    assert "\n" not in first and len(others) == MAX_GAPS - 1


def test_the_witness_reports_the_reason_for_a_frozen_rank(processes):
    stopped, sent = processes.start(["sleep", "600"]), []
    stopped.send_signal(signal.SIGSTOP)
    uplink = SimpleNamespace(offer=lambda process, report, **how: sent.append(json.loads(report)))
    rank, witness = socket.socketpair()
    watched = WatchedRank(
        witness, stopped.pid, uplink, SimpleNamespace(payload=lambda gpu: None), None
    )
    report = {"clock": time.monotonic(), "state": {}, "identity": {"gaps": []}}
    rank.sendall(b"R%b\n" % json.dumps(report).encode())
    watched.receive()

    wait_for(lambda: watched.check(10) and sent[-1]["identity"]["gaps"], "the reason")

    rank.close()
    watched.close()
    assert sent[-1]["state"]["frozen"] and "py-spy" in sent[-1]["identity"]["gaps"][0]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "py-spy is not installed"),
        ("echo 'Permission Denied: Try running again' >&2; exit 1", "SYS_PTRACE"),
        ("echo 'Error: Unsupported version of Python: 3.99.0' >&2; exit 1", "Python: 3.99.0."),
        ("exit 3", "exit status 3"),
        ("echo words", "not in a known form"),
    ],
)
def test_each_way_of_failing_is_named(tmp_path, monkeypatch, script, words):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "py-spy").chmod(0o755)

    (gap,) = explained(os.getpid())

    assert words in gap
