"""One server core under many ranks: the time to a verdict, its memory, and its pages meanwhile.

python -m benchmarks.scale [large] [death] [desync] [huge] [saving] [finish] [many] [flood] [small]

Every simulated host has its own connection, and reports when the server tells it to.
"""

from __future__ import annotations

import asyncio
import gc
import json
import math
import random
import sys
import time
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import msgspec
import uvloop

from benchmarks.load import ON_SERVER_CORE, HttpConnection, cpu_seconds, megabytes, workspace
from benchmarks.pages import MAP_DRAWN, time_loads
from rankpulse.agent.transport.briefs import Abridger
from rankpulse.agent.transport.uplink import backoff, read_reply
from rankpulse.agent.witness.serve import UNDELIVERED_SECONDS
from rankpulse.common.http import TIMEOUT, compressed
from rankpulse.report.limits import ANNOUNCE_WITHIN
from rankpulse.report.payload import Exit
from rankpulse.simulator.hosts import Host, hosts_of
from rankpulse.simulator.job import SimulatedJob
from rankpulse.simulator.layout import Layout
from rankpulse.simulator.scenario import Scenario
from tests.support import browser
from tests.support.processes import RANKPULSE
from tests.support.reports import report
from tests.support.server import Server


class Case(NamedTuple):
    jobs: int
    ranks: int  # In each job.
    fault: str | None = "stall"  # With none, the job finishes then.
    step_seconds: float = 1
    start: float = 10  # Seconds over which the hosts start.
    healthy_at: float = 30  # From then on the healthy job is measured, without pages at first.
    healthy_for: float = 20
    watch_for: float = 25  # Seconds after the fault.
    everywhere: bool = False  # All ranks stop. That is healthy, so no verdict is right.


HUGE = Case(1, 100_000, step_seconds=10, start=60, healthy_at=90, healthy_for=30, watch_for=45)
CASES = {
    "large": Case(1, 16_384),
    "death": Case(1, 16_384, "crash"),
    "desync": Case(1, 16_384, "desync"),
    "huge": HUGE,
    "saving": HUGE._replace(fault="checkpoint", everywhere=True),
    "finish": HUGE._replace(fault=None, watch_for=210),
    "many": Case(200, 64),
    "flood": Case(200, 64),
    "small": Case(3000, 1),
}
BROWSE_BEFORE = 8.0  # Seconds of pages before the fault.
HEAD_START = 100  # Steps that a job has taken before, so that its reports have their full size.
PAGES = [
    "/",
    "/jobs/{job}",
    "/jobs/{job}/ranks/0",
    "/api/v1/jobs",
    "/api/v1/jobs/{job}/incidents",
    "/api/v1/jobs/{job}/metrics",
    "/api/v1/jobs/{job}/map",
    "/api/v1/jobs/{job}/ranks",
]


class Fleet:
    """Simulated jobs, of which the first, "target", meets its fault at `fault_at`."""

    def __init__(self, port: int, case: Case) -> None:
        self.port, self.case, self.culprit = port, case, case.ranks * 5 // 9
        past = HEAD_START * case.step_seconds
        # Making the hosts takes a while, which must be over before the first one starts.
        lead = 1 + case.jobs * case.ranks / 8000
        after = case.healthy_at + case.healthy_for + BROWSE_BEFORE
        healthy = Scenario(Layout.of(case.ranks), step_seconds=case.step_seconds)
        fault = {"fault": case.fault, "culprit": self.culprit, "everywhere": case.everywhere}
        scenarios = [replace(healthy, name="target", after=past + after, **fault)]
        scenarios += [replace(healthy, name=f"job-{number}") for number in range(1, case.jobs)]
        simulated = [SimulatedJob(scenario) for scenario in scenarios]
        self.began = time.monotonic() + lead
        self.fault_at = self.began + after
        self.hosts = [h for job in simulated for h in hosts_of(job, self.began - past, HEAD_START)]
        self.statuses: Counter[int] = Counter()
        self.interval, self.late_by, self.finished = 1.0, 0.0, 0

    def is_right(self, incident: dict, job: int) -> bool:
        """Whether an incident is the fault. In a job of one rank, it names no culprit."""
        culprits = [self.culprit] if self.case.ranks > 1 else []
        found = incident["job_id"], incident["kind"], incident["culprits"]
        return found == (job, self.case.fault, culprits)

    def start(self) -> list[asyncio.Task]:
        """Start a task for each host of each job, and return the tasks."""
        return [asyncio.create_task(self._witness(host)) for host in self.hosts]

    async def _witness(self, host: Host) -> None:
        """Report for one host's ranks for ever, when its schedule says so."""
        connection, abridger = HttpConnection(self.port), Abridger()
        due = self.began + random.uniform(0, self.case.start)
        is_unsent, failures, retry_at = False, 0, 0.0
        while True:
            await asyncio.sleep(due - time.monotonic())
            now = max(due, time.monotonic())  # Timers fire up to a millisecond early.
            self.late_by = max(self.late_by, now - due)
            if self.case.fault is None and now >= self.fault_at:
                return await self._finish(host, connection, abridger)
            is_unsent |= host.take_turn(now)
            if is_unsent and now >= retry_at:
                status = await self._report(host, connection, abridger, now)
                is_unsent = status != 200
                if failures := (failures + 1) * is_unsent:
                    pause = backoff(failures, connection.retry_after * (status == 429))
                    retry_at = time.monotonic() + pause
            if (process := host.take_announcement()) and await self._announce(
                host, connection, process
            ):
                retry_at = 0
            due = min(host.due, retry_at) if is_unsent else host.due
            due = min(due, self.fault_at) if self.case.fault is None else due

    async def _finish(self, host: Host, connection: HttpConnection, abridger: Abridger) -> None:
        """Report a clean exit within a second, and try for as long as a witness does."""
        await asyncio.sleep(random.random())
        for failures in count(1):
            now = time.monotonic()
            if now > self.fault_at + UNDELIVERED_SECONDS:
                return
            if (status := await self._report(host, connection, abridger, now, {"code": 0})) == 200:
                self.finished += 1
                return
            await asyncio.sleep(backoff(failures, connection.retry_after * (status == 429)))

    async def _report(
        self,
        host: Host,
        connection: HttpConnection,
        abridger: Abridger,
        now: float,
        end: Exit | None = None,
    ) -> int:
        """Send a host's reports, if it has any, and return the status."""
        if not (reports := host.reports(now, end)):
            return 200
        body = msgspec.json.encode({"clock": now, **abridger.batch(reports)})
        began = time.monotonic()
        status, reply = await connection.ask("/api/v1/reports", body, zipped=compressed(body))
        # A witness would have given up on it.
        self.statuses[status if time.monotonic() - began < TIMEOUT else 0] += 1
        if status == 200:
            answer = read_reply(msgspec.json.decode(reply), sends_briefs=True)
            assert not abridger.take(answer), answer
            host.take(answer.receipts)
            self.interval = host.schedule.interval
        return status

    async def _announce(self, host: Host, connection: HttpConnection, process: str) -> bool:
        """Announce a stop, and return whether the host is hurried."""
        share = random.random() if self.case.everywhere else 1  # A culprit's waits the longest.
        await asyncio.sleep(share * ANNOUNCE_WITHIN)
        _, reply = await connection.ask("/api/v1/stops", msgspec.json.encode({"process": process}))
        if seconds := json.loads(reply).get("stop_interval"):
            host.schedule.hurry(seconds, time.monotonic())
        return bool(seconds)


async def flood(port: int, statuses: Counter[int]) -> None:
    """Send 1,000 steps a report as one rank, as fast as they are answered, ignoring any 429."""
    rank, connection, metrics = (
        statuses["senders"],
        HttpConnection(port),
        '{"a":1,"b":2,"c":3,"d":4}',
    )
    statuses["senders"] += 1
    about = {"job": {"name": "flood"}, "world": {"size": 64, "rendezvous": "flood"}}
    steps = ",".join(f'{{"index":#{n:03},"step":#{n:03},"metrics":{metrics}}}' for n in range(1000))
    text = json.dumps({"reports": [report(rank, "#", "flood", steps="STEPS", **about)]})
    text = text.replace('"STEPS"', f"[{steps}]").replace('"#"', "#")
    for turn in range(1, 10**6):
        status, _ = await connection.ask("/api/v1/reports", text.replace("#", str(turn)).encode())
        statuses[status] += 1


async def browse(port: int, job: int, times: dict[str, list[float]]) -> None:
    """Load the pages in turn for ever, and add the seconds that each took to `times`."""
    connection = HttpConnection(port)
    while True:
        for page in PAGES:
            began = time.monotonic()
            status, _ = await connection.ask(page.format(job=job))
            assert status in (200, 404), (page, status)
            times[page].append(time.monotonic() - began)
            await asyncio.sleep(0.15)


def p95(values: list[float]) -> int:
    """Return the 95th percentile of some seconds, in milliseconds."""
    return round(sorted(values)[math.ceil(0.95 * len(values)) - 1] * 1000)


def page_loads(server: Server, job: int) -> str:
    with browser.opened(server.url) as page:
        return time_loads(page, f"/jobs/{job}", MAP_DRAWN)


def refused(statuses: Counter[int]) -> str:
    return f"{1 - statuses[200] / statuses.total():.2%} of {statuses.total():,}"


async def play(server: Server, name: str) -> None:
    """Run one case, and print its figures."""
    case, connection, pid = CASES[name], HttpConnection(server.port), server.process.pid
    fleet = Fleet(server.port, case)
    gc.disable()  # A collection would hold up all hosts for seconds.
    tasks = fleet.start()

    async def cores_until(moment: float) -> str:
        began, spent, own = time.monotonic(), cpu_seconds(pid), time.process_time()
        await asyncio.sleep(moment - began)
        seconds = time.monotonic() - began
        load = (time.process_time() - own) / seconds
        return f"{(cpu_seconds(pid) - spent) / seconds:.0%} of its core (the load {load:.0%})"

    await asyncio.sleep(fleet.began + case.healthy_at - time.monotonic())
    at_start, fleet.statuses, fleet.late_by = fleet.statuses, Counter(), 0
    healthy = await cores_until(fleet.fault_at - BROWSE_BEFORE)
    job = json.loads((await connection.ask("/api/v1/jobs?name=target"))[1])["items"][0]["id"]
    times: dict[str, list[float]] = defaultdict(list)
    flooded: Counter[int] = Counter()
    tasks.append(browsing := asyncio.create_task(browse(server.port, job, times)))
    tasks += [
        asyncio.create_task(flood(server.port, flooded)) for _ in range(32 * (name == "flood"))
    ]
    await asyncio.sleep(fleet.fault_at - time.monotonic())
    in_the_stop = asyncio.create_task(cores_until(fleet.fault_at + case.watch_for))
    named, others = None, {}
    while not in_the_stop.done():
        await asyncio.sleep(0.1)
        for each in json.loads((await connection.ask("/api/v1/incidents"))[1])["items"]:
            seconds = f"{time.monotonic() - fleet.fault_at:.1f} s"
            if fleet.is_right(each, job):
                named = named or seconds
            else:
                others.setdefault((each["kind"], *each["culprits"]), (seconds, each["summary"]))
    if not browsing.done():
        tasks.remove(browsing)
        browsing.cancel()
    loads = await asyncio.to_thread(page_loads, server, job) if name == "huge" else ""
    state = json.loads((await connection.ask(f"/api/v1/jobs/{job}"))[1])["state"]
    series = (await connection.ask("/metrics"))[1].decode()
    for task in tasks:
        if task.done():
            task.result()
        task.cancel()
    lag = float(series.partition("\nrankpulse_diagnosis_lag_seconds ")[2].split()[0])
    slowest = max(times, key=lambda page: p95(times[page]))
    print(
        f"{name}: {case.fault} named after {named}; other verdicts: {[*others.values()][:3]}\n"
        f"  server: {healthy} while healthy, {in_the_stop.result()} in the stop\n"
        f"  peak memory {megabytes(pid, 'VmHWM'):.0f} MB; diagnosis {lag:.1f} s late at the end\n"
        f"  pages and API at p95 {p95([t for each in times.values() for t in each])} ms; "
        f"the slowest, {slowest}, {p95(times[slowest])} ms\n"
        f"  reports every {fleet.interval} s, sent at most {fleet.late_by:.1f} s late; refused "
        f"{refused(at_start)} requests at the start, and then {refused(fleet.statuses)}"
        + (f"\n  {state}, with the exits of {fleet.finished:,} hosts" if not case.fault else "")
        + (f"; to the flood {dict(flooded)}" if flooded else "")
        + (f"\n  its page in Chromium, with the map drawn: {loads}" if loads else ""),
        flush=True,
    )


def main() -> None:
    for case in sys.argv[1:] or CASES:
        with workspace() as processes:
            # Nobody waits for a job's only rank, so by default its stall is shown after a minute.
            flags = ["--idle-warning=5"] * (case == "small")
            server = Server(processes, *flags, command=[*ON_SERVER_CORE, *RANKPULSE])
            uvloop.run(play(server, case))
        gc.enable()
        gc.collect()


if __name__ == "__main__":
    main()
