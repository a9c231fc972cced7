"""Today's server opens what each release stored, and accepts what its agents send.

`released/README.md` says what the files hold and how they are made.
"""

import base64
import html
import json
import time
from pathlib import Path

import pytest
from alembic import command
from fastapi.testclient import TestClient
from sqlalchemy import LargeBinary, MetaData, func, insert, select

from rankpulse.access.policy import Access
from rankpulse.diagnosis.settings import Settings
from rankpulse.server import create_app
from rankpulse.store.cleanup import retention
from rankpulse.store.cleanup.retention import Retention
from rankpulse.store.sql.database import Database, migration_config
from rankpulse.store.sql.locks import NO_JOB
from tests.support.processes import wait_for
from tests.support.reports import items, post, report

DAY = 86400
RELEASES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("released").glob("*.json"))
}
# The first release's file has only tables and replies, and only its jobs are exempt from pruning.
FIRST, *LATER = RELEASES


@pytest.fixture
def stored(release):
    return RELEASES[release]


@pytest.fixture
def upgraded(database_url, release, stored, monkeypatch):
    """The release's database after today's migrations. The clock runs on from the release's."""
    if "now" in stored:
        began = time.monotonic()
        monkeypatch.setattr(time, "time", lambda: stored["now"] + time.monotonic() - began)
    database = Database(database_url)
    with database.writing(NO_JOB) as connection:
        command.upgrade(migration_config(connection), release)
        (tables := MetaData()).reflect(connection)
        for name, rows in stored["tables"].items():
            restore(connection, tables.tables[name], rows)
    database.migrate()
    yield database
    database.close()


@pytest.fixture
def reader(upgraded):
    """A client of a server whose monitor is not started, so that the rows stay as stored."""
    return TestClient(create_app(upgraded, Settings()))


def restore(connection, table, rows):
    binary = [column.name for column in table.c if isinstance(column.type, LargeBinary)]
    rows = [row | {name: base64.b64decode(row[name]) for name in binary} for row in rows]
    connection.execute(insert(table), rows)
    if connection.dialect.name == "postgresql" and "id" in table.c:
        # Rows that bring their own ids do not advance the sequence.
        sequence = func.pg_get_serial_sequence(table.name, "id")
        connection.execute(select(func.setval(sequence, func.max(table.c.id))))


def prune(database, days_later):
    while retention.prune(database, Retention(), time.time() + days_later * DAY):
        pass


def holds(new, old):
    """Whether a reply still has all that it had."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def changed_replies(client, replies):
    """Return the new reply of each path whose old reply no longer holds."""
    changed = {}
    for path, old in replies.items():
        response = client.get(f"/api/v1/{path}").raise_for_status()
        new = response.text if isinstance(old, str) else response.json()
        if path.endswith("/markdown"):  # It may gain lines.
            new = "".join(line for line in new.splitlines(True) if line in old.splitlines(True))
            new, old = new.strip(), old.strip()
        if not holds(new, old):
            changed[path] = new
    return changed


def add_steps_to_the_first_job(client):
    """Send steps that overlap the stored 0, 2 and 4. Return the indexes that the rank then has."""
    steps = [{"index": n, "step": n, "metrics": {"loss": n}} for n in (2, 3, 4, 5)]
    post(client, report(clock=200, steps=steps)).raise_for_status()
    return [each["index"] for each in items(client, "jobs/1/ranks/0/steps")]


@pytest.mark.parametrize("release", [FIRST])
def test_what_the_first_release_stored_opens_whole_and_is_never_pruned(upgraded, stored):
    prune(upgraded, 100_000)

    with TestClient(create_app(upgraded, Settings())) as client:
        assert changed_replies(client, stored["replies"]) == {}
        assert add_steps_to_the_first_job(client) == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("release", LATER)
def test_what_a_later_release_stored_opens_whole(upgraded, reader, stored, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: stored["now"])
    prune(upgraded, 0)

    assert changed_replies(reader, stored["replies"]) == {}


@pytest.mark.parametrize("release", LATER)
def test_a_later_releases_ended_jobs_are_pruned_and_their_incidents_stay(upgraded, reader, stored):
    prune(upgraded, 100_000)

    running = {job["id"] for job in stored["tables"]["jobs"] if job["state"] == "running"}
    assert {job["id"] for job in items(reader, "jobs")} == running
    for incident in stored["tables"]["incidents"]:
        picture = reader.get(f"/api/v1/incidents/{incident['id']}").json()["picture"]
        assert holds(picture, json.loads(incident["picture"]))


@pytest.mark.parametrize("release", RELEASES)
def test_every_job_rank_and_incident_of_a_release_has_its_page(reader, stored):
    def page(path, **query):
        return reader.get(path, params=query).raise_for_status().text

    tables = stored["tables"]
    names = {job["id"]: job["name"] for job in tables["jobs"]}
    job_of = {world["id"]: world["job_id"] for world in tables["worlds"]}

    for world, job in job_of.items():
        assert names[job] in page("/")
        assert names[job] in page(f"/jobs/{job}", world=world)
    for rank in tables["ranks"]:
        world, number = rank["world_id"], rank["rank"]
        assert f"Rank {number}" in page(f"/jobs/{job_of[world]}/ranks/{number}", world=world)
    for incident in tables["incidents"]:
        shown = html.unescape(page(f"/incidents/{incident['id']}"))
        assert json.loads(incident["verdict"])["summary"] in shown
        assert all(output in shown for output in json.loads(incident.get("outputs", "{}")).values())


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_jobs_and_incidents_are_found_by_the_later_filters(reader, stored):
    def ids(path, **query):
        return [each["id"] for each in items(reader, path, **query)]

    jobs = {job["id"]: job for job in stored["tables"]["jobs"]}
    for job in jobs.values():
        assert job["id"] in ids("jobs", q=f"{job['name'].upper()} {job['owner']}")
    for incident in stored["tables"]["incidents"]:
        assert incident["id"] in ids("incidents", owner=jobs[incident["job_id"]]["owner"])
        for culprit in json.loads(incident["picture"])["culprits"]:
            assert not culprit["host"] or incident["id"] in ids("incidents", host=culprit["host"])


@pytest.mark.parametrize("release", LATER)
def test_a_job_that_was_stalled_during_the_upgrade_goes_on(upgraded, stored):
    """The monitor reads the stored ranks, history and view, and closes the stored incident."""
    recovery = stored["recovery"]

    with TestClient(create_app(upgraded, Settings())) as client:

        def has_recovered():
            reply = post(client, *recovery["reports"]).raise_for_status().json()
            assert not any("identity" in each.get("wants", ()) for each in reply["receipts"])
            return client.get(f"/api/v1/incidents/{recovery['incident']}").json()["recovered"]

        wait_for(has_recovered, "the recovery")
        assert add_steps_to_the_first_job(client) == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("release", LATER)
def test_a_releases_tokens_and_sessions_keep_their_rights(upgraded, stored):
    client = TestClient(create_app(upgraded, Settings(), access=Access(tokens=True)))
    secrets = stored["credentials"]

    def status(method="GET", **headers):
        return client.request(method, "/api/v1/jobs/1", headers=headers).status_code

    assert status() == 401
    assert status(authorization=f"Bearer {secrets['token']}") == 200
    assert status("DELETE", authorization=f"Bearer {secrets['token']}") == 403
    assert status(authorization=f"Bearer {secrets['revoked']}") == 401
    assert status(cookie=f"rankpulse_session={secrets['session']}") == 200


@pytest.mark.parametrize("release", LATER)
def test_the_reports_of_a_releases_agent_are_accepted_and_diagnosed(client, stored):
    def send(bodies):
        for body in bodies:
            reply = client.post("/api/v1/reports", json=body).raise_for_status().json()
            assert len(reply["receipts"]) == len(body["reports"])
            assert not any("error" in each for each in reply["receipts"])

    send(stored["agent"]["until_the_stall"])
    (incident,) = wait_for(lambda: items(client, "jobs/1/incidents"), "the stall")
    assert (incident["kind"], incident["culprits"], incident["op"]) == ("stall", [1], "ALLREDUCE")
    assert "load_batch" in incident["summary"]

    send(stored["agent"]["after_the_stall"])
    wait_for(lambda: items(client, "jobs", state="finished"), "the job's end")
    assert [each["step"] for each in items(client, "jobs/1/ranks/1/steps")] == [0, 1, 2, 3, 4]
