"""Reports a second that one core stores and diagnoses, beside Pushgateway and MLflow.

python -m benchmarks.ingest [--postgres] [--mlflow PATH]

A report has three groups and four metrics. A peer that is not installed is left out.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import csv
import json
import shutil
import sqlite3
import time
from collections.abc import Callable

import httpx2
import uvloop

from benchmarks.load import (
    LOAD_CORE,
    ON_SERVER_CORE,
    SERVER_CORE,
    HttpConnection,
    cpu_seconds,
    workspace,
)
from tests.support import postgres
from tests.support.processes import RANKPULSE, Processes, free_port, wait_for
from tests.support.reports import post, report
from tests.support.server import Server

SECONDS, JOBS, RANKS, PER_REQUEST = 20, 8, 64, 8
SENDERS = JOBS * RANKS // PER_REQUEST
# A rank's brief. Each # becomes the sender's turn.
BRIEF = (
    '{"process":"%d-%d","clock":#,"state":{"step":#,"step_time":0.5,"still":0.1},'
    '"positions":[[#,#,#],[0.1,0.1,0.1],[null,null,null]],"edition":0,'
    '"records":[[["loss","grad_norm","lr","step_time"],#,[#],[[2.%d#],[0.%d#],[0.0003],[0.5#]]]]}'
)
GROUPS = "world", "tensor", "data"
Request = Callable[[int, int], tuple]  # From a sender's number and its turn.


def drive(ports: list[int], request: Request, senders: int = SENDERS) -> tuple[int, float]:
    """Have each sender ask again once it is answered. Return the successes and the seconds.

    The senders are divided among the `ports` in order, so that each job has one.
    """

    async def send(number: int) -> int:
        connection, turn = HttpConnection(ports[number * len(ports) // senders]), 0
        while time.monotonic() < began + SECONDS:
            status, _ = await connection.ask(*request(number, turn + 1))
            turn += status in (200, 202)
        connection.close()
        return turn

    async def all_send() -> int:
        return sum(await asyncio.gather(*map(send, range(senders))))

    began = time.monotonic()
    return uvloop.run(all_send()), time.monotonic() - began


def rankpulse(processes: Processes, database: str, replicas: int = 1) -> float:
    """Return the reports a second that rankpulse stores and rolls up on a database."""
    servers = [
        Server(processes, f"--db={database}", command=["taskset", "-c", str(core), *RANKPULSE])
        for core in (SERVER_CORE, LOAD_CORE)[:replicas]
    ]
    server = servers[0]
    groups = [{"key": key, "name": key, "members": [[0, RANKS, 1]]} for key in GROUPS]
    for job in range(JOBS):
        about = {"world": {"size": RANKS, "rendezvous": str(job)}, "identity": {"groups": groups}}
        first = [
            report(rank, 0, str(job), details={"keys": GROUPS}, **about) for rank in range(RANKS)
        ]
        post(server.http, briefs=first).raise_for_status()
    bodies = [
        ",".join(BRIEF % (job, rank, rank, rank) for rank in range(first, first + PER_REQUEST))
        for job in range(JOBS)
        for first in range(0, RANKS, PER_REQUEST)
    ]

    def request(sender: int, turn: int) -> tuple:
        reports = bodies[sender].replace("#", str(turn))
        return "/api/v1/reports", f'{{"clock":{turn},"reports":[],"briefs":[{reports}]}}'.encode()

    def rolled_up() -> int:
        tables = (server.http.get(f"/api/v1/jobs/{n + 1}/metrics.csv?name=lr") for n in range(JOBS))
        return sum(int(row["finite"]) for t in tables for row in csv.DictReader(t.iter_lines()))

    def cpu() -> float:
        return sum(cpu_seconds(each.process.pid) for each in servers)

    spent = cpu()
    requests, seconds = drive([each.port for each in servers], request)
    reports, ended = requests * PER_REQUEST, time.monotonic()
    lag = time.time() - min(server.get(f"jobs/{n + 1}")["heard_at"] for n in range(JOBS))
    wait_for(lambda: rolled_up() == reports, "every acknowledged step in the charts")
    seconds += time.monotonic() - ended
    each = (cpu() - spent) / reports
    print(f"  {each * 1e6:.0f} µs of the server's CPU a report; diagnosis {lag:.1f} s behind")
    if "://" not in database:
        with contextlib.closing(sqlite3.connect(database)) as opened:
            sizes = dict(opened.execute("SELECT name, sum(pgsize) FROM dbstat GROUP BY name"))
            (summaries,) = opened.execute("SELECT count(*) FROM metrics").fetchone()
        detail = sum(size for name, size in sizes.items() if "step_blocks" in name) / reports
        print(f"  {detail:.0f} bytes a step record; {sizes['metrics'] / summaries:.0f} a summary")
    for one in servers:
        one.kill()
    return reports / seconds


def started(processes: Processes, command: list[str], port: int, path: str) -> httpx2.Client:
    """Start a server on the server's core, and return a client once `path` answers."""
    processes.start([*ON_SERVER_CORE, *command], {"MLFLOW_DISABLE_TELEMETRY": "true"})
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def answers() -> bool:
        with contextlib.suppress(httpx2.TransportError):
            return client.get(path).is_success

    wait_for(answers, processes.logs, 300)
    return client


def pushgateway(processes: Processes, program: str) -> float:
    """Return the pushes a second that Pushgateway takes, each with one report's values."""
    port = free_port()
    flags = ["--push.disable-consistency-check", "--persistence.file=", "--log.level=error"]
    started(
        processes, [program, f"--web.listen-address=127.0.0.1:{port}", *flags], port, "/-/ready"
    )
    lines = [f'seq{{group="{name}"}} #' for name in GROUPS]
    text = "\n".join([*lines, "loss 2.#", "grad_norm 0.#", "lr 0.0003", "step_time 0.5#", ""])

    def request(sender: int, turn: int) -> tuple:
        path = f"/metrics/job/{sender}/rank/{turn % PER_REQUEST}"
        return path, text.replace("#", str(turn)).encode(), "text/plain"

    requests, seconds = drive([port], request)
    return requests / seconds


def mlflow(processes: Processes, program: str) -> float:
    """Return the batches a second that MLflow logs, each with one report's values."""
    port, api = free_port(), "/api/2.0/mlflow/runs"
    command = [program, "server", "--backend-store-uri=sqlite:///mlflow.db", "--workers=1"]
    quiet = ["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false"]
    client = started(processes, [*quiet, *command, f"--port={port}"], port, "/health")
    created = (client.post(f"{api}/create", json={"experiment_id": "0"}) for _ in range(8))
    runs = [each.json()["run"]["info"]["run_id"] for each in created]
    names = *GROUPS, "loss", "grad_norm", "lr", "step_time"

    def request(sender: int, turn: int) -> tuple:
        metrics = [{"key": name, "value": turn, "step": turn, "timestamp": turn} for name in names]
        return f"{api}/log-batch", json.dumps({"run_id": runs[sender], "metrics": metrics}).encode()

    requests, seconds = drive([port], request, senders=len(runs))
    return requests / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="also measure on Postgres")
    parser.add_argument("--mlflow", default=shutil.which("mlflow"), help="its program")
    options = parser.parse_args()
    with workspace() as processes:
        rate = rankpulse(processes, str(processes.folder / "ingest.db"))
        print(f"rankpulse on SQLite: {rate:,.0f} reports a second")
    for replicas in (1, 2) if options.postgres else ():
        with workspace() as processes, postgres.cluster(postgres.find_programs()) as cluster:
            shared = rankpulse(processes, f"{cluster.url}/postgres", replicas)
            print(f"rankpulse on Postgres, {replicas} replicas: {shared:,.0f}")
    for peer, program in (
        (pushgateway, shutil.which("prometheus-pushgateway")),
        (mlflow, options.mlflow),
    ):
        with workspace() as processes:
            theirs = program and peer(processes, program)
            found = f"{theirs:,.0f}; we do {rate / theirs:.2f} times that" if theirs else "absent"
            print(f"{peer.__name__}: {found}")


if __name__ == "__main__":
    main()
