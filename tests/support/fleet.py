"""Plays failed jobs on chosen hosts, and asks the server about those hosts."""

from fastapi.testclient import TestClient

from rankpulse.diagnosis.settings import Settings
from rankpulse.server import create_app
from rankpulse.store import hosts
from tests.support.reports import report
from tests.support.stage import Stage

SEGV = {"signal": "SIGSEGV"}
ECC = {"code": 1, "error": "RuntimeError: CUDA error: uncorrectable ECC error encountered"}


class Fleet:
    """Plays jobs of two ranks, of which the second has a fault."""

    def __init__(self, database):
        self.stage, self.client = Stage(database), TestClient(create_app(database, Settings()))
        self.stage.now -= 3600
        self.launches = 0

    def play(self, state, host="gpu09", kind="slurm", cluster="east", peer=None, **job):
        self.launches += 1
        self.stage.now += 20
        run, now = f"run{self.launches}", self.stage.now
        about = {"job": {"name": run, **job}, "world": {"rendezvous": run, "restarts_job": True}}
        place = {"host": host, "host_kind": kind, "cluster": cluster}
        self.stage.store(
            [
                report(0, now, run, peer, **about),
                report(1, now, run, state, identity=place, **about),
            ]
        )
        self.stage.wait(2)

    def dies(self, end, *place, times=1, **job):
        for _ in range(times):
            self.play({"exit": end}, *place, **job)

    def hosts(self, **query):
        return self.client.get("/api/v1/hosts", params=query).raise_for_status().json()

    def at_fault(self, job=1):
        with self.stage.database.reading() as connection:
            return hosts.nodes_at_fault(connection, job)
