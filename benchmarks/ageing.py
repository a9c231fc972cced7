"""The CPU time of every page and route on an old database, and on one a tenth of its size.

python -m benchmarks.ageing [TEXT]   # With TEXT, only the addresses that contain it.

The old one has 20,000 jobs over 90 days, 100,000 incidents, and a job of 1,000,000 steps. Its rows
are copies of those that one played crash has left. Another job crashes before each load, so that
no page finds the database as it left it.
"""

import itertools
import math
import random
import sys
import tempfile
import time

from fastapi.testclient import TestClient
from sqlalchemy import Connection, Table, func, insert, select, update

from rankpulse.alerts.destination import Destination
from rankpulse.cli.serve import tune_process
from rankpulse.diagnosis.settings import Settings
from rankpulse.goodput import bookkeeper
from rankpulse.server import create_app
from rankpulse.store import alerts
from rankpulse.store.metrics import tiers
from rankpulse.store.sql import schema
from rankpulse.store.sql.database import Database, document
from tests.support.runs import Attempt
from tests.support.stage import Stage

JOBS, INCIDENTS_A_JOB, STEPS, DAYS = 20_000, 5, 1_000_000, 90
NAMES = ["grad_norm", "loss", "lr", "step_time"]
MOST_MILLISECONDS, MOST_GROWTH = 200, 2
OLD = {"changed_at": 0}
OF_THE_LONG_JOB = (
    "",
    "/ranks",
    "/metrics",
    "/time",
    "/incidents",
    "/goodput",
    "/profile",
    "/ranks/1",
)
OF_ITS_API = (
    "view",
    "metrics",
    "metrics?attempts=all",
    "metrics?first_step=5000&last_step=23000",
    "goodput",
    "compare?with=2",
)
ADDRESSES = [
    *("/", "/?q=team%3D7", "/?state=failed", "/?owner=user7", "/hosts", "/goodput", "/alerts"),
    *("/hosts?days=7", "/hosts?days=90", "/goodput?days=1", "/goodput?days=30"),
    *("/incidents", "/incidents?kind=oom", "/incidents?host=gpu0007", "/incidents?owner=user7"),
    *("/incidents?days=1&severity=info", "/incidents/1", "/metrics", "/jobs/1/compare?with=2"),
    *(f"/jobs/1{part}" for part in OF_THE_LONG_JOB),
    *(f"/api/v1/jobs/1/{part}" for part in OF_ITS_API),
    *(f"/api/v1/{part}" for part in ("jobs", "jobs?state=trouble", "incidents?open=true")),
    *(f"/api/v1/{part}" for part in ("alerts", "hosts", "goodput")),
]


def copy(connection: Connection, table: Table, changes: list[dict]) -> None:
    """Insert the table's first row again for each of `changes`."""
    first = dict(connection.execute(select(table).limit(1)).mappings().one())
    connection.execute(insert(table), [first | each for each in changes])


def fill(database: Database, scale: float) -> None:
    stage, chance, now = Stage(database, starts_ago=60), random.Random(1), time.time()
    Attempt(stage, "long").train(3).crash()
    bookkeeper.draw_up(database, 1, now)
    jobs, steps = range(2, int(JOBS * scale) + 1), int(STEPS * scale)
    began = {n: now - DAYS * 86400 * (1 - n / (jobs.stop + 2)) for n in jobs}
    about = {n: {"owner": f"user{n % 50}", "labels": document({"team": str(n % 12)})} for n in jobs}
    faults = [
        (n, (n - 2) * INCIDENTS_A_JOB + k + 2, k) for n in jobs for k in range(INCIDENTS_A_JOB)
    ]
    with database.writing() as connection:
        alerts.queue(
            connection, now, destination="slack", incident_id=1, job_id=1, event="critical"
        )
        copy(
            connection,
            schema.jobs,
            [
                {
                    "id": n,
                    "name": f"job{n % 900}",
                    "words": f"job{n % 900} team={n % 12}",
                    **about[n],
                }
                | {
                    "started_at": began[n],
                    "heard_at": began[n] + 300,
                    "state": "failed" if n % 4 else "finished",
                }
                for n in jobs
            ],
        )
        copy(connection, schema.worlds, [{"id": n, "job_id": n, "watched": False} for n in jobs])
        copy(connection, schema.accounts, [{"id": n, **about[n], **OLD} for n in jobs])
        copy(
            connection,
            schema.incidents,
            [
                {"id": i, "job_id": n, "world_id": n, "job_name": f"job{n % 900}", **about[n]}
                | {"opened_at": began[n] + 60 * k, "ended_at": began[n] + 60 * k + 9, **OLD}
                | {"resolved_at": began[n] + 60 * k + 20 if k < INCIDENTS_A_JOB - 1 else None}
                for n, i, k in faults
            ],
        )
        copy(
            connection,
            schema.blames,
            [{"incident_id": i, "host": f"gpu{chance.randrange(500):04}"} for _, i, _ in faults],
        )
        copy(
            connection,
            schema.alerts,
            [
                {"id": i, "incident_id": i, "job_id": n, "status": "sent", "tried_at": began[n]}
                for n, i, _ in faults
            ],
        )
        copy(
            connection,
            schema.periods,
            [
                {"account_id": n, "activity": activity, "incident_id": i if half else None}
                | {"began_at": (at := began[n] + 60 * k + 30 * half), "ended_at": at + 30}
                for n, i, k in faults
                for half, activity in enumerate(("training", "down"))
            ],
        )
        connection.execute(schema.metrics.delete())
        for name in NAMES:
            connection.execute(insert(schema.metrics), [summary(name, n) for n in range(steps)])
        long = {"step": steps - 1, "metric_names": document(NAMES), "watched": False}
        connection.execute(update(schema.worlds).where(schema.worlds.c.id == 1).values(long))
        while tiers.extend(connection, 1):
            pass


def summary(name: str, step: int) -> dict:
    """Return a row of `metrics`. One step in a hundred has an outlier."""
    mean = 2 + math.sin(step) / 10
    low = dict.fromkeys(("low", "second_low", "band_low"), mean - 0.1)
    high = dict.fromkeys(("second_high", "band_high"), mean + 0.1)
    high["high"] = mean + (0.1 if step % 100 else 5)
    counts = {"finite": 8, "nan": 0, "infinite": 0, "low_rank": 0, "high_rank": 1}
    return {"world_id": 1, "name": name, "step": step, "mean": mean, **low, **high, **counts}


def measure(scale: float, addresses: list[str]) -> dict[str, tuple[float, float]]:
    """Return the milliseconds of CPU of each address's first load, and the least of three more."""
    with tempfile.TemporaryDirectory() as folder:
        database = Database(f"{folder}/old.db")
        database.migrate()
        fill(database, scale)
        slack = Destination(name="slack", type="slack", url="http://127.0.0.1:1")
        client = TestClient(create_app(database, Settings(), destinations=[slack]))

        tune_process()
        stage, names = Stage(database, starts_ago=1000), map(str, itertools.count())

        def load(address: str) -> float:
            Attempt(stage, name := next(names), run=name).train(1).crash()
            with database.reading() as connection:
                newest = connection.scalar(select(func.max(schema.jobs.c.id)))
            bookkeeper.draw_up(database, newest, stage.now)
            began = time.process_time()
            client.get(address).raise_for_status()
            return 1000 * (time.process_time() - began)

        found = {each: (load(each), min(load(each) for _ in range(3))) for each in addresses}
        rows = int(STEPS * scale)
        exported = load("/api/v1/jobs/1/metrics.csv?name=loss")
        print(f"metrics.csv?name=loss, {rows:,} rows: {1000 * exported / rows:.1f} us a row")
        return found


def main() -> int:
    addresses = [each for each in ADDRESSES if "".join(sys.argv[1:]) in each]
    small, large = measure(0.1, addresses), measure(1, addresses)
    missed = False
    print(f"{'a tenth':>8} {'whole':>8} {'at first':>8}")
    for address in addresses:
        (_, tenth), (first, whole) = small[address], large[address]
        misses = max(first, whole) > MOST_MILLISECONDS or whole > MOST_GROWTH * tenth
        print(f"{tenth:5.0f} ms {whole:5.0f} ms {first:5.0f} ms  {address}{'  MISSED' * misses}")
        missed |= misses
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
