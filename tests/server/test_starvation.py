"""No job, sender or clock can keep the server from judging the others."""

import math
import re
import socket
import threading
import time

import pytest
import uvicorn
from fastapi.testclient import TestClient

from rankpulse.api import bodies
from rankpulse.diagnosis import members
from rankpulse.diagnosis.engine import diagnose
from rankpulse.diagnosis.settings import Settings
from rankpulse.ingest.listening import Listening
from rankpulse.ingest.writer import Writer
from rankpulse.monitor import monitor, pacing
from rankpulse.monitor.watch import Watch
from rankpulse.report.limits import MAX_GROUPS, MAX_WORLD_SIZE
from rankpulse.report.schema import Group
from rankpulse.server import create_app
from rankpulse.store import replicas
from rankpulse.store.world import views, worlds
from rankpulse.store.world.snapshot_cache import SnapshotCache
from rankpulse.threads import DiagnosisLag
from tests.support.processes import wait_for
from tests.support.reports import post, report
from tests.support.stage import Stage


@pytest.mark.parametrize("stage_of_rank", ["running", "joining"])
def test_work_follows_the_ranks_that_have_reported(local_database, monkeypatch, stage_of_rank):
    keys = [f"g{n}" for n in range(MAX_GROUPS)]
    groups = [{"key": key, "name": key, "members": [[0, MAX_WORLD_SIZE, 1]]} for key in keys]
    waits = [
        {"key": key, "seq": 5, "still": 900, "pending": {"op": "ALLREDUCE", "seq": 5}}
        for key in keys
    ]
    state = {"still": 900, "stage": stage_of_rank, "groups": waits * (stage_of_rank == "running")}
    monkeypatch.setattr(Group, "ranks", property(lambda _: pytest.fail("it lists a whole group")))
    stage = Stage(local_database)
    stage.store([report(state=state, world={"size": MAX_WORLD_SIZE}, identity={"groups": groups})])

    stage.wait(1)

    (incident,) = stage.incidents()
    with local_database.reading() as connection:
        world = SnapshotCache().snapshot(connection, worlds.get(connection, 1))
        table = views.load(connection, 1).table
    listed = sum(len(each.awaited) for each in diagnose(world, stage.now).waits.blocked_ops)
    assert max(listed, len(incident.culprits)) < 2 * members.MAX_UNREPORTED
    assert table.hidden_ranks == MAX_WORLD_SIZE - members.MAX_UNREPORTED - 1


def test_a_world_that_is_costly_again_and_again_gets_no_more_than_its_share():
    assert [pacing.budget_pause(20, before) for before in (0, 20)] == [0, pytest.approx(40)]


@pytest.mark.parametrize(
    ("tiny", "size", "intervals"),
    [(10, 4096, [1, 1]), (1100, 128, [1.5, 1]), (3000, 64, [3, 1]), (3000, 4096, [6, 2])],
)
def test_thousands_of_tiny_jobs_leave_half_of_the_rate_to_the_others(tiny, size, intervals):
    shares = pacing.shares([1] * tiny + [size], 4200)

    assert [pacing.next_interval(1, n, shares.of(n), 0, 0, 100) for n in (1, size)] == intervals


def test_a_world_is_held_to_its_share_before_it_is_checked(database, monkeypatch):
    Stage(database).store([report(world={"size": 40})])
    monkeypatch.setattr(monitor, "_ROUTINE_SECONDS", 0)
    watcher = monitor.Monitor(database, Settings(), Listening(0), DiagnosisLag(), report_rate=10)

    watcher._round({}, large=False)

    with database.reading() as connection:
        assert worlds.get(connection, 1).report_interval == 4


def test_a_job_that_stops_is_checked_before_the_healthy_ones(local_database, monkeypatch):
    stage, checked = Stage(local_database), []
    for run, still in enumerate([0, 0, 9, 0]):
        stage.report([{"still": still}], run=str(run))
    monkeypatch.setattr(Watch, "check", lambda self, row, *_: checked.append(row.id))
    watcher = monitor.Monitor(local_database, Settings(), Listening(0), DiagnosisLag())

    for seconds, expected in ((0, [3]), (math.inf, [3, 1, 2, 4])):
        monkeypatch.setattr(monitor, "_ROUTINE_SECONDS", seconds)
        checked.clear()
        watcher._round({}, large=False)
        assert checked == expected


def test_a_job_with_a_quiet_rank_is_checked_however_busy_the_server(local_database, monkeypatch):
    # Checks that are far apart cannot tell a lost rank from one that is slow to end an outage.
    stage, watches, checked = Stage(local_database, starts_ago=20), {}, []
    for run in ("quiet", "healthy"):
        stage.store(report(n, 1, run, job={"name": run}) for n in (0, 1))
    stage.now += 20
    stage.store([report(0, 21, "quiet"), report(0, 21, "healthy"), report(1, 21, "healthy")])
    watcher = monitor.Monitor(local_database, Settings(), Listening(0), DiagnosisLag())
    monkeypatch.setattr(monitor, "_ROUTINE_SECONDS", math.inf)
    watcher._round(watches, large=False)
    assert (len(watches), stage.incidents()) == (2, [])

    monkeypatch.setattr(monitor, "_ROUTINE_SECONDS", 0)
    monkeypatch.setattr(Watch, "check", lambda self, row, *_: checked.append(row.id))
    for watch in watches.values():
        watch.due = 0
    watcher._round(watches, large=False)

    assert checked == [1]


@pytest.fixture
def impatient(local_database, monkeypatch):
    """The port of a real server in this process, which waits 0.1 s for more of a body."""
    monkeypatch.setattr(bodies, "LONGEST_PAUSE", 0.1)
    running = uvicorn.Server(
        uvicorn.Config(create_app(local_database, Settings()), log_config=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=running.run, args=[[listener]])
        thread.start()
        yield listener.getsockname()[1]
        running.should_exit = True
        thread.join()


@pytest.mark.parametrize("path", ["/api/v1/reports", "/api/v1/uploads", "/upload/is-read"])
@pytest.mark.parametrize("trickles", [False, True])
def test_a_body_that_stalls_is_timed_out_and_frees_its_place(impatient, path, trickles):
    def answer(connection):
        try:
            connection.sendall(b" " * trickles)
            return connection.recv(1000)
        except TimeoutError:
            return None

    for _ in range(3):  # More than the uploads that are read at once.
        with socket.create_connection(("127.0.0.1", impatient), timeout=0.05) as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\n{{"
            connection.sendall(head.encode())
            assert wait_for(lambda: answer(connection), "the reply").startswith(b"HTTP/1.1 408")
    assert bodies._arriving == 0


@pytest.mark.parametrize("forward", [3600, 0])
def test_silence_and_recovery_are_seen_after_the_clock_is_set_back(database, forward):
    stage, sent = Stage(database), iter(range(1, 1000))

    def play(seconds, ranks=(0, 1)):
        for _ in range(seconds // 2):
            stage.now, clock = stage.now + 2, next(sent)
            stage.store(
                report(n, clock, state={"groups": [{"key": "g", "seq": clock}]}) for n in ranks
            )
            stage.wait()
        return [(each.kind, each.state) for each in stage.incidents()]

    play(4)
    stage.now += forward
    stage.restart()  # The server takes a step forward for an outage.
    assert play(4) == []

    stage.now -= 3600
    stage.restart()
    assert play(10) == []
    assert play(30, ranks=[0]) == [("lost", "ongoing")]

    stage.now -= 3600
    stage.restart()
    assert play(10) == [("lost", "recovered")]
    assert play(40, ranks=[])[-1] == ("lost", "silent")


def test_a_running_server_follows_its_clock(local_database, monkeypatch):
    real, offset = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real() + offset[0])
    with TestClient(create_app(local_database, Settings(job_silence=1))) as client:
        for offset[0] in (0, 3600):
            post(client, report(0, time.monotonic()), report(1, time.monotonic()))
            wait_for(
                lambda: client.get("/api/v1/jobs/1").json()["heard_at"] > real() + offset[0] - 600,
                "a check",
            )
        with local_database.writing() as connection:
            replicas.heartbeat(connection, "one that has died since", time.time())
        post(client, report(0, time.monotonic()), report(1, time.monotonic()))

        offset[0] = 0

        wait_for(
            lambda: client.get("/api/v1/jobs/1").json()["heard_at"] < real() + 600, "its times"
        )
        wait_for(lambda: client.get("/api/v1/jobs/1").json()["state"] == "lost", "the silence")


def test_a_stall_is_seen_though_reports_come_through_a_replica_whose_clock_is_ahead(local_database):
    stage = Stage(local_database)
    stage.train()
    for seconds in range(2, 60, 2):
        waiting = {"seq": 12, "pending": {"op": "ALLREDUCE", "seq": 12}}
        still = {"still": seconds, "motionless": seconds}
        stage.now += 2 + 6
        stage.report(
            [
                {**still, "groups": [{"key": "g", "still": seconds, **own}]}
                for own in (waiting, {"seq": 11})
            ]
        )
        stage.now -= 6
        stage.wait()

    assert [(each.kind, each.culprits) for each in stage.incidents()] == [("stall", [1])]


def test_no_rank_is_blamed_for_reporting_through_a_replica_whose_clock_is_right(local_database):
    stage = Stage(local_database)
    for clock in range(2, 90, 2):
        state = {"groups": [{"key": "g", "seq": clock}]}
        stage.now += 2 + 20
        stage.store([report(0, clock, state=state)])
        stage.now -= 20
        stage.store([report(1, clock, state=state)])
        stage.wait()

    assert stage.incidents() == []


def test_a_replica_whose_clock_is_ahead_excuses_no_later_silence(local_database, monkeypatch):
    now = time.time()
    monkeypatch.setattr(replicas, "clock", lambda _: now - 1800)

    with local_database.writing() as connection:
        replicas.heartbeat(connection, "ahead", now - 60)

        assert replicas.live(connection).listening_since == pytest.approx(now - 1860, abs=10, rel=0)


def statuses(client):
    return [
        client.get(f"/healthz{query}").status_code for query in ("", "?ready=true", "?live=true")
    ]


def test_healthz_fails_when_the_writer_has_died(local_database, monkeypatch):
    monkeypatch.setattr(Writer, "_run", lambda self: None)

    with TestClient(create_app(local_database, Settings())) as client:
        wait_for(lambda: statuses(client) == [503] * 3, "the failure")
        assert client.get("/healthz").json() == {"error": "reports are not being stored"}


def test_healthz_fails_while_diagnosis_is_late_but_the_server_stays_in_service(
    local_database, monkeypatch
):
    client = TestClient(create_app(local_database, Settings()))
    assert statuses(client) == [200] * 3

    Stage(local_database).report([{}])
    monkeypatch.setattr(monitor, "_ROUTINE_SECONDS", 0)  # No round has time for the healthy job.
    watcher, watches = client.app.state.monitor, {}
    watcher._round(watches, large=False)
    watches[1].due -= 50
    watcher._round(watches, large=False)

    assert statuses(client) == [503, 200, 200]
    assert re.fullmatch(r"diagnosis is 5\d s late", client.get("/healthz").json()["error"])


def test_a_death_that_was_too_new_for_a_verdict_does_not_wait_for_routine_checks(
    local_database, monkeypatch
):
    stage, checked = Stage(local_database), []
    stage.report([{"exit": {"signal": "SIGSEGV"}}])
    stage.wait(0.1)
    assert stage.incidents() == []
    monkeypatch.setattr(monitor, "_ROUTINE_SECONDS", 0)
    monkeypatch.setattr(Watch, "check", lambda self, row, *_: checked.append(row.id))
    watcher = monitor.Monitor(local_database, Settings(), Listening(0), DiagnosisLag())

    watcher._round(dict(stage._watches), large=False)

    assert checked == [1]
