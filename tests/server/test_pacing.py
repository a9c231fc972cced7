"""Report intervals, rate limits, and silence that is the server's own doing."""

import math
import time

import msgspec
import pytest

from rankpulse.diagnosis.settings import Settings
from rankpulse.ingest.listening import Listening
from rankpulse.monitor import job_progress, monitor
from rankpulse.monitor.pacing import Drawings, check_pause, fair_share, next_interval
from rankpulse.store import replicas
from rankpulse.store.world import worlds
from rankpulse.threads import DiagnosisLag
from tests.support.processes import wait_for
from tests.support.reports import post, report
from tests.support.server import Server
from tests.support.stage import Stage


@pytest.mark.parametrize(
    ("sizes", "intervals"),
    [
        ([8, 4096], [1, 1]),
        ([8, 16_384], [1, 3]),
        ([64] * 200, [2.5] * 200),
        ([10**6, 512], [30, 1]),
    ],
)
def test_only_the_largest_callers_are_slowed(sizes, intervals):
    share = fair_share(sizes, 6000)

    assert [next_interval(1, size, share, 0, 0, 100) for size in sizes] == intervals


def test_an_interval_grows_once_for_a_round_of_429s_and_falls_back_slowly():
    def following(current, changed_at, rate_limited_at, now):
        return next_interval(current, 8, math.inf, changed_at, rate_limited_at, now)

    assert following(2, 90, 100, 100) == 3
    assert following(4, 100, 103, 103) == following(4, 100, 103, 120) == 4
    assert following(4, 100, 103, 124) == 2.5
    assert (following(30, 0, 100, 100), following(45, 0, 100, 100)) == (45, 60)


@pytest.mark.parametrize(
    ("cost", "interval", "calm", "unexplained"),
    [
        (0.001, 1, 0.016, 0.004),
        (0.001, 3, 2, 0.004),
        (0.3, 1, 4, 1.2),
        (1, 7, 12, 2),
        (4, 30, 30, 2),
    ],
)
def test_checks_hurry_only_while_a_verdict_is_to_come(cost, interval, calm, unexplained):
    assert (check_pause(cost, interval, False), check_pause(cost, interval, True)) == (
        calm,
        unexplained,
    )


def first_drawing(cost, interval, next_check_in=0, unexplained=False, trouble=False):
    """Return the first whole second after a drawing at which the next is due."""

    def is_due(age):
        drawings = Drawings()
        drawings.note(time.monotonic() - age, cost)
        return drawings.is_due(next_check_in, interval, unexplained, trouble)

    return next(filter(is_due, range(100)))


@pytest.mark.parametrize(
    ("about", "seconds"),
    [
        ({"cost": 0.001, "interval": 1}, 1),
        ({"cost": 0.001, "interval": 30}, 8),
        ({"cost": 0.6, "interval": 7}, 12),
        ({"cost": 0.6, "interval": 7, "trouble": True}, 8),
        ({"cost": 3, "interval": 30, "trouble": True}, 12),
        # These would be stale by the next check.
        ({"cost": 0.6, "interval": 7, "next_check_in": 12}, 6),
        ({"cost": 0.6, "interval": 7, "next_check_in": 2, "unexplained": True}, 16),
        ({"cost": 5, "interval": 30, "next_check_in": 30}, 57),
    ],
)
def test_drawing_gives_way_but_a_view_never_grows_stale(about, seconds):
    assert first_drawing(**about) == seconds


def slowed(database, size=2):
    """Return a stage with a healthy world that reports every 30 s, and that world's watch."""
    stage = Stage(database)
    stage.train(size)
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE worlds SET report_interval = 30")
    return stage, stage._watches[1]


def test_a_slowed_world_is_checked_seldom_only_while_nothing_is_amiss(local_database):
    stage, watch = slowed(local_database)
    watch.cost = 0.001
    assert watch.check_pause(30) == 29
    assert watch.check_pause(30, is_amiss=True) < 1

    stage.stall(40)

    assert stage.incidents()[0].culprits == [1]
    assert watch.check_pause(30) <= 4


@pytest.mark.parametrize(("gap", "is_a_break"), [(30, False), (40, True)])
def test_a_break_between_a_slowed_worlds_checks_excuses_its_silence(database, gap, is_a_break):
    stage, _ = slowed(database)
    stage.now += gap
    stage.report([{}, {}], only=0)
    resumed = stage.now
    stage.wait()

    with database.reading() as connection:
        history = msgspec.json.decode(worlds.get(connection, 1).history)
    assert (history["heard_since"] == pytest.approx(resumed, abs=0.01)) == is_a_break


def test_a_rank_that_was_told_to_report_less_often_is_not_lost(local_database):
    stage = Stage(local_database)
    stage.train()
    with local_database.writing() as connection:
        connection.exec_driver_sql("UPDATE worlds SET report_interval = 30")
    stage.wait(40)

    with local_database.reading() as connection:
        assert connection.exec_driver_sql("SELECT state FROM jobs").scalar() == "running"


def test_the_reply_carries_the_interval(processes):
    server = Server(processes, "--report-rate=10")

    def interval():
        return post(server.http, report(world={"size": 40})).json()["interval"]

    wait_for(lambda: interval() == 4, "a longer interval")


@pytest.mark.parametrize(("ago", "living", "break_ago"), [(1, 1, 100), (3, 1, 0), (9, 0, 4)])
def test_reports_sent_to_a_replica_that_stopped_are_not_silence(
    local_database, monkeypatch, ago, living, break_ago
):
    with local_database.writing() as connection:
        monkeypatch.setattr(time, "time", lambda: 1000 - ago)
        replicas.heartbeat(connection, "other", 900)
        monkeypatch.setattr(time, "time", lambda: 1000)
        live = replicas.live(connection)

    assert (len(live.living), 1000 - live.listening_since) == (living, break_ago)


def test_a_large_calm_world_is_read_between_its_checks(local_database, monkeypatch):
    stage, watch = slowed(local_database)
    monkeypatch.setattr(monitor, "_LARGE", 2)
    watcher = monitor.Monitor(local_database, Settings(), Listening(0), DiagnosisLag())
    stage.report([{"step": 77}] * 2)

    def step_read():
        watch.due, watch.read_at = math.inf, -math.inf
        watcher._round({1: watch}, large=True)
        return watch._snapshots._reader.ranks[0].state.step

    watch.is_in_trouble = True
    assert step_read() is None
    watch.is_in_trouble = False
    assert step_read() == 77


@pytest.mark.parametrize(("refused_ago", "is_in_trouble"), [(5, False), (16, True)])
def test_ranks_that_are_quiet_after_429s_bring_no_more_checks(
    local_database, refused_ago, is_in_trouble
):
    stage, watch = slowed(local_database)
    stage.now += 100
    stage.report([{}] * 2, only=0)
    with local_database.writing() as connection:
        worlds.mark_rate_limited(connection, {1: stage.now - refused_ago})

    stage.wait()

    assert stage.incidents() == []
    assert watch.is_in_trouble == is_in_trouble


@pytest.mark.parametrize(("state", "is_drawn"), [({}, True), ({"exit": {"code": 1}}, False)])
def test_a_costly_drawing_gives_way_to_a_death_that_came_during_its_check(
    local_database, monkeypatch, state, is_drawn
):
    stage, watch = slowed(local_database)
    watch._drawings.note(time.monotonic() - 20, 0.5)
    drawn = []
    monkeypatch.setattr(watch, "_draw", lambda *_: drawn.append(True))
    monkeypatch.setattr(job_progress, "furthest_rank", lambda _: stage.report([state] * 2, only=1))

    stage.wait(1)

    assert bool(drawn) == is_drawn


@pytest.mark.parametrize(("ago", "is_checked"), [(1, False), (61, True)])
def test_only_fresh_news_waits_for_other_hosts(local_database, monkeypatch, ago, is_checked):
    _, watch = slowed(local_database)
    checked_at = watch.checked_at
    monkeypatch.setattr(monitor, "_NEWS_PAUSE", 60)
    with local_database.writing() as connection:
        connection.exec_driver_sql(f"UPDATE worlds SET amiss_at = {time.time() - ago}")
    monkeypatch.setattr(monitor, "_ROUTINE_SECONDS", math.inf)
    monkeypatch.setattr(watch, "check", lambda *_: setattr(watch, "checked_at", 0))
    watch.due = math.inf

    monitor.Monitor(local_database, Settings(), Listening(0), DiagnosisLag())._round(
        {1: watch}, False
    )

    assert (watch.checked_at != checked_at) == is_checked


def test_the_pause_after_news_is_long_enough_for_a_death_to_be_named(local_database):
    stage, _ = slowed(local_database)
    stage.report([{"exit": {"signal": "SIGBUS"}}, {}])

    stage.wait(monitor._NEWS_PAUSE)

    assert stage.incidents()[0].culprits == [0]


@pytest.mark.parametrize(("end", "pause"), [({"signal": "SIGBUS"}, 0), ({"code": 0}, 2)])
def test_a_death_that_was_too_new_for_a_verdict_is_checked_again_at_once(
    local_database, end, pause
):
    stage, watch = slowed(local_database)
    stage.report([{"exit": end}, {}])

    stage.wait(0.1)

    watch.cost = 0.5
    assert (stage.incidents(), watch.check_pause(30)) == ([], pause)


def test_only_the_first_news_after_a_calm_waits_for_nothing_but_the_budget(
    local_database, monkeypatch
):
    _, watch = slowed(local_database)
    monkeypatch.setattr(watch, "check_pause", lambda *_, **__: 1000)
    watcher = monitor.Monitor(local_database, Settings(), Listening(0), DiagnosisLag())
    monkeypatch.setattr(monitor, "_ROUTINE_SECONDS", math.inf)

    def waits_after(known_amiss_at):
        watch.due, watch.amiss_at = 0, known_amiss_at
        watcher._round({1: watch}, large=False)
        return watch.due_if_amiss > time.monotonic() + 500

    assert [waits_after(0), waits_after(7)] == [False, True]
