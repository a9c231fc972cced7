"""Sends a simulated job's reports to a server, as its witnesses would but over one connection."""

from __future__ import annotations

import time
from collections.abc import Callable
from http.client import HTTPException
from typing import Any

import msgspec

from rankpulse.agent.transport.briefs import Abridger
from rankpulse.agent.transport.uplink import read_reply
from rankpulse.common.http import Connection, Refused
from rankpulse.report.payload import Exit, Report
from rankpulse.simulator.hosts import Host, hosts_of
from rankpulse.simulator.job import SimulatedJob

_HOSTS_PER_POST = 16  # Hosts that are due together share requests.
_SHORTEST_PAUSE = 0.1  # Seconds between two rounds.
_GIVE_UP_SECONDS = 60  # How long a server that once answered may stay unreachable.


class Unreachable(Exception):
    """The server did not answer, or it rejected the reports."""


class Player:
    """Reports for all hosts of a job."""

    def __init__(self, job: SimulatedJob, server: str) -> None:
        self._job, self._connection, self._abridger = job, Connection(server), Abridger()
        self.began = time.monotonic() - job.scenario.head_start
        self._hosts = hosts_of(job, self.began)

    def play(self, duration: float | None, after_round: Callable[[], object] = bool) -> None:
        """Play for `duration` seconds, or until interrupted, and then end the job.

        Raises `Unreachable` if the first round or the last fails, or if the server stays away for
        too long.
        """
        heard_at = 0.0
        try:
            while duration is None or time.monotonic() - self.began < duration:
                now = time.monotonic()
                due = [host for host in self._hosts if host.due <= now and host.take_turn(now)]
                try:
                    self._send(due, None)
                    self._announce_stops()
                    heard_at = now if due else heard_at
                    after_round()
                except Unreachable:
                    if not heard_at or now - heard_at > _GIVE_UP_SECONDS:
                        raise
                time.sleep(max(0, now + _SHORTEST_PAUSE - time.monotonic()))
        except KeyboardInterrupt:
            self.send_round({"signal": "SIGINT"})
            raise
        is_healthy = duration < self._job.stops_after
        self.send_round({"code": 0} if is_healthy else {"signal": "SIGTERM"})

    def send_round(self, end: Exit | None = None) -> None:
        """Post one report for every rank, due or not. With `end`, the ranks report that exit."""
        self._send(self._hosts, end)

    def _send(self, hosts: list[Host], end: Exit | None) -> None:
        for first in range(0, len(hosts), _HOSTS_PER_POST):
            some, now = hosts[first : first + _HOSTS_PER_POST], time.monotonic()
            reports = [report for host in some for report in host.reports(now, end)]
            while reports:
                reports = self._post(reports, some)

    def _announce_stops(self) -> None:
        for host in self._hosts:
            if process := host.take_announcement():
                reply = self._request("/api/v1/stops", {"process": process})
                if seconds := reply.get("stop_interval"):
                    host.schedule.hurry(seconds, time.monotonic())

    def _request(self, path: str, body: object) -> dict[str, Any]:
        try:
            return self._connection.request("POST", path, msgspec.json.encode(body), 30)
        except (OSError, HTTPException, Refused) as error:
            raise Unreachable(str(error)) from None

    def _post(self, reports: list[Report], hosts: list[Host]) -> list[Report]:
        """Post some hosts' reports, and return those that must go again."""
        batch = {"clock": time.monotonic(), **self._abridger.batch(reports)}
        try:
            answer = read_reply(self._request("/api/v1/reports", batch), sends_briefs=True)
        except Refused as error:
            raise Unreachable(str(error)) from None
        if problem := next((each.error for each in answer.receipts if each.error), None):
            raise Unreachable(problem)
        again = self._abridger.take(answer)
        for host in hosts:
            host.take(each for each in answer.receipts if each.process not in again)
        return [report for report in reports if report["process"] in again]
