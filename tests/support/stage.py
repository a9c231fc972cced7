"""Plays jobs through the real ingest, diagnosis and alert delivery, on a clock that tests move."""

import math
import time
from collections import defaultdict

import msgspec

from rankpulse.alerts.delivery import DeliveryWorker
from rankpulse.diagnosis.settings import Settings
from rankpulse.ingest import arrivals, reports
from rankpulse.monitor.watch import MonitorContext, Watch
from rankpulse.report.schema import Batch, Report
from rankpulse.store import alerts, incidents
from rankpulse.store.world import worlds
from rankpulse.threads import DiagnosisLag
from tests.support.reports import report

STACK = [
    {"name": "MainThread", "frames": [{"file": "/job/data.py", "line": 41, "function": "read"}]}
]


class Stage:
    """A server without threads: nothing happens until the test calls `wait`."""

    def __init__(self, database, *destinations, starts_ago=0):
        self.database, self.now = database, time.time() - starts_ago
        self.destinations, self._seq = destinations, 10
        self.restart(listening_for=60)

    def restart(self, listening_for=0):
        """Forget all that a server holds in memory."""
        self._listening_since = self.now - listening_for
        lag = DiagnosisLag()
        context = MonitorContext(self.database, "test", Settings(), self.destinations, lag)
        self._watches = defaultdict(lambda: Watch(context))
        self._couriers = [
            DeliveryWorker(self.database, each, "https://pulse.example")
            for each in self.destinations
        ]

    def report(self, states, run="a", only=None, **about):
        """Store a report for each rank's state, or `only` for one rank."""
        self.now, size = self.now + 0.001, len(states)
        about["world"] = {"size": size, "rendezvous": run, **about.get("world", {})}
        groups = [{"key": "g", "name": "0", "members": [[0, size, 1]], "timeout": 600}]
        sent = [
            report(rank, self.now, run, state, identity={"groups": groups}, stacks=STACK, **about)
            for rank, state in enumerate(states)
            if only in (None, rank)
        ]
        self.store(sent)

    def store(self, sent):
        """Store reports that are given as JSON."""
        batch = Batch([msgspec.convert(each, Report) for each in sent])
        with self.database.writing() as connection:
            reports.store(connection, arrivals.of(batch, self.now, 0))

    def wait(self, seconds=0, only=None):
        """Move the clock, check every watched world or `only` one, and deliver the due alerts."""
        self.now += seconds
        with self.database.reading() as connection:
            rows = [worlds.get(connection, each.id) for each in worlds.watched(connection)]
        for row in (each for each in rows if only in (None, each.id)):
            self._watches[row.id].check(row, self._listening_since, math.inf, self.now)
        for worker in self._couriers:
            while worker.deliver_next(self.now):
                pass

    def train(self, size=2, **about):
        """Play one healthy collective."""
        self.now, self._seq = self.now + 2, self._seq + 1
        self.report([{"groups": [{"key": "g", "seq": self._seq}]}] * size, **about)
        self.wait()

    def stall(self, seconds, since=0, size=2, **about):
        """Play a stall that has lasted `seconds`, of which `since` were played already.

        The last rank has not entered the collective that the others wait in.
        """
        self.now += seconds - since
        still = {"still": seconds, "motionless": seconds}
        pending = {"op": "ALLREDUCE", "seq": self._seq + 1}
        waiting = {"key": "g", "seq": self._seq + 1, "still": seconds, "pending": pending}
        behind = {"key": "g", "seq": self._seq, "still": seconds}
        groups = [waiting] * (size - 1) + [behind]
        self.report([{**still, "groups": [group]} for group in groups], **about)
        self.wait()

    def crash(self, error="ValueError: bad batch", **about):
        """Play a job of one rank that dies of an exception."""
        self.report([{"exit": {"code": 1, "error": error}}], **about)
        self.wait(1)

    def incidents(self, job=1):
        """Return a job's incidents, oldest first."""
        with self.database.reading() as connection:
            return incidents.of_job(connection, job, None, 1000)[::-1]

    def alerts(self):
        """Return all alerts, oldest first."""
        with self.database.reading() as connection:
            return alerts.newest(connection, None, 1000)[::-1]
