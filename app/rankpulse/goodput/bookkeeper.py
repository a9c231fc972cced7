"""Keeps the stored account of a job up to date."""

from __future__ import annotations

import math
from collections import defaultdict

from rankpulse.goodput import timeline
from rankpulse.store import accounts, jobs, run_history
from rankpulse.store.metrics import rollup
from rankpulse.store.sql.database import Database
from rankpulse.store.sql.locks import Scope
from rankpulse.store.world import worlds


def roll_up_step_times(database: Database, job_id: int) -> None:
    """Roll up a job's newest steps, because its periods rest on their times."""
    with database.reading() as connection:
        waiting = rollup.waiting_in_job(connection, job_id)
        rows = [row for row in worlds.of_job(connection, job_id) if row.id in waiting]
    for row in rows:
        rollup.catch_up(database, row.id, row.size)


def draw_up(database: Database, job_id: int, now: float) -> None:
    """Work a job's periods out again, and store those from the first that has changed."""
    roll_up_step_times(database, job_id)
    with database.reading() as connection:
        if (job := jobs.get(connection, job_id)) is None:
            return
        attempts = run_history.attempts(connection, job_id)
        periods = timeline.periods(connection, job, attempts)
        stored = accounts.periods_of(connection, job_id)
    same = 0
    while same < min(len(stored), len(periods)) and stored[same] == periods[same]:
        same += 1
    kept_until = periods[same - 1].ended_at if same else -math.inf
    hosts = {attempt.number: dict(attempt.devices) for attempt in attempts}
    costs: dict[int, float] = defaultdict(float)
    for period in periods:
        if period.incident_id:
            costs[period.incident_id] += period.gpu_hours
    with database.writing(Scope(jobs=[job_id])) as connection:
        accounts.save(connection, job, hosts, kept_until, periods[same:], now)
        accounts.save_costs(connection, job_id, costs)
