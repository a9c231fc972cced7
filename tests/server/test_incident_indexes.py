"""The indexes that keep pages from reading every incident of an old database."""

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import event, update

from rankpulse.diagnosis.settings import Settings
from rankpulse.server import create_app
from rankpulse.store.sql.schema import incidents
from tests.support.reports import items
from tests.support.runs import Attempt
from tests.support.stage import Stage


def test_incidents_are_listed_by_severity(database):
    stage, client = Stage(database), TestClient(create_app(database, Settings()))
    for number in range(4):
        Attempt(stage, f"run{number}", run=f"run{number}").train(2).crash()
    with database.writing() as connection:
        for number, severity in enumerate(("warning", "info", "critical", "warning"), 1):
            its = update(incidents).where(incidents.c.id == number)
            connection.execute(its.values(severity=severity))

    def ids(severity, **query):
        return [each["id"] for each in items(client, "incidents", severity=severity, **query)]

    assert [ids(each) for each in ("info", "warning", "critical")] == [[2], [4, 1], [3]]
    assert ids("warning", kind="crash") == [4, 1]


@pytest.mark.parametrize(
    ("path", "index"),
    [
        ("hosts", "COVERING INDEX ix_incidents_by_time"),
        ("goodput", "COVERING INDEX ix_incidents_by_time"),
        ("incidents?severity=info&since=1", "ix_incidents_mild"),
        ("incidents?severity=info&kind=oom", "ix_incidents_kind"),
        ("incidents?severity=critical&owner=ada", "ix_incidents_owner"),
    ],
)
def test_sqlite_chooses_the_index_that_is_meant(local_database, path, index):
    client, plans = TestClient(create_app(local_database, Settings())), []

    def explain(_connection, cursor, statement, parameters, *_):
        plans.extend(cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters))

    event.listen(local_database._readers, "before_cursor_execute", explain)
    client.get(f"/api/v1/{path}").raise_for_status()

    assert index in str(plans)
