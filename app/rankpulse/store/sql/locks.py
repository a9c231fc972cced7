"""The locks by which the writers of several replicas on Postgres keep out of each other's way.

Nearly every write is within known jobs, and locks only those jobs' rows, in the order of their ids.
Replicas therefore commit different jobs at the same time. The few writes that may touch any job,
such as placing a new process, lock the table of jobs. That waits for all others and excludes them,
so that no rank or world moves to another job under a writer. SQLite has one writer in any case.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection

_MIGRATIONS, _ALERTS = 0x72616E6B, 0x616C7274  # Keys of advisory locks: "rank" and "alrt" in ASCII.
# A replica that freezes, or whose host dies, must not keep its locks from the others.
_TIMEOUTS = """
SELECT set_config('idle_in_transaction_session_timeout', '4s', true),
    set_config('lock_timeout', '10s', true)
"""
_JOBS = """
SELECT id FROM jobs WHERE id IN (
    SELECT unnest(%b::int8[])
    UNION SELECT job_id FROM worlds WHERE id = ANY(%b::int8[])
    UNION SELECT job_id FROM worlds JOIN ranks ON world_id = worlds.id
        WHERE process = ANY(%b::text[])
) ORDER BY id FOR NO KEY UPDATE
"""


class Scope(NamedTuple):
    """The jobs that a transaction writes in: by id, and as those of some worlds and processes."""

    jobs: Collection[int] = ()
    worlds: Collection[int] = ()
    processes: Collection[str] = ()


NO_JOB = Scope()  # For rows of no job, and for statements that skip locked rows.


def take(connection: Connection, scope: Scope | None) -> None:
    """Lock a scope's jobs until the transaction ends, or with no scope all jobs."""
    connection.exec_driver_sql(_TIMEOUTS)
    if scope is None:
        connection.exec_driver_sql("LOCK TABLE jobs IN EXCLUSIVE MODE")
    elif any(scope):
        connection.exec_driver_sql(_JOBS, tuple(map(list, scope)))


def take_for_migration(connection: Connection) -> None:
    """Wait for any other replica's migration, however long it takes."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATIONS})")


def take_for_alerts(connection: Connection) -> None:
    """Lock the queue of alerts, in which one job's can be folded into another's. Take it last."""
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ALERTS})")
