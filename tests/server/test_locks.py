"""Two replicas on Postgres: which of their writes wait for each other."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from rankpulse.diagnosis.settings import Settings
from rankpulse.server import create_app
from rankpulse.store.sql import locks
from rankpulse.store.sql.database import Database
from tests.support.processes import wait_for
from tests.support.reports import csv_rows, post, report
from tests.support.stage import Stage

pytestmark = pytest.mark.parametrize("database_url", ["postgres"], indirect=True)


def step_of(run, step, **fields):
    world, steps = (
        {"size": 1, "rendezvous": run},
        [{"index": step, "step": step, "metrics": {"a": 1}}],
    )
    return report(
        0, step, run, {"step": step}, world=world, identity={"groups": []}, steps=steps, **fields
    )


@pytest.fixture
def other(database, database_url, monkeypatch):
    """Yield the database as another replica opens it. It may hold its locks for any time."""
    monkeypatch.setattr(locks, "_TIMEOUTS", "SELECT 1")
    opened = Database(database_url)
    yield opened
    opened.close()


@pytest.fixture
def replica(database):
    """Yield a client of a replica with two jobs, "a" and "b", that stores but does not diagnose."""
    app = create_app(database, Settings())
    app.state.writer.start()
    client = TestClient(app)
    for run in "ab":
        post(client, step_of(run, 1)).raise_for_status()
    yield client
    app.state.writer.stop()


def is_waiting(database):
    with database.reading() as connection:
        own = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        return connection.exec_driver_sql(f"{own} AND wait_event_type = 'Lock'").scalar()


def test_one_job_is_stored_and_rolled_up_while_another_is_being_written(replica, other):
    with other.writing(locks.Scope(processes=["a-0"])) as connection:
        connection.exec_driver_sql("UPDATE worlds SET revision = revision + 1 WHERE job_id = 1")
        launcher = step_of("b", 2, job={"name": "launcher"}) | {"process": "launcher"}
        launcher["identity"]["world"]["standby"] = "helper"

        assert post(replica, step_of("b", 2), launcher).status_code == 200
        assert [row["step"] for row in csv_rows(replica, "jobs/2/metrics.csv")] == ["1", "2"]


@pytest.mark.parametrize(
    ("scope", "run"),
    [
        (locks.Scope(jobs=[1]), "a"),
        (locks.Scope(worlds=[1]), "a"),
        (locks.Scope(jobs=[1]), "new"),
        (None, "b"),
    ],
)
def test_the_same_job_and_a_new_one_wait_for_their_turn(replica, other, scope, run):
    with ThreadPoolExecutor() as pool:
        with other.writing(scope):
            reply = pool.submit(post, replica, step_of(run, 2))
            wait_for(lambda: is_waiting(other), "the replica to wait for a lock")
            assert not reply.done()

        assert reply.result().status_code == 200


def test_one_job_is_diagnosed_while_another_is_being_written(replica, database, other):
    stage = Stage(database)
    stage.store([step_of("b", 2) | {"state": {"exit": {"code": 1, "error": "ValueError"}}}])

    with other.writing(locks.Scope(jobs=[1])):
        stage.wait(1, only=2)

        assert [each.kind for each in stage.incidents(job=2)] == ["crash"]
