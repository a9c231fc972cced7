"""When the whole server pages, what it lets `--abort-on` end, and what it keeps afterwards."""

import pytest

from rankpulse.alerts.destination import Destination
from rankpulse.api import aborts
from rankpulse.api.check_ins import _abort
from rankpulse.store import hosts, incidents
from tests.support.stage import Stage


@pytest.fixture
def stage(local_database, receiver):
    return Stage(local_database, Destination(name="slack", type="slack", url=receiver.url))


@pytest.mark.parametrize(("other_job", "titles"), [(False, []), (True, ["Critical: lost in job"])])
def test_a_silent_job_pages_only_while_others_report(stage, receiver, other_job, titles):
    stage.train()
    for _ in range(20):
        stage.train(run="b") if other_job else stage.wait(2)

    assert [each.kind for each in stage.incidents()] == ["lost"]
    assert receiver.titles == titles
    stage.report([{}, {}], only=0)  # It was only cut off, and its ranks come back one by one.
    stage.wait()
    assert _abort(stage.database, stage.incidents(), ["lost"], stage.now) is None


@pytest.mark.parametrize(("motionless", "kind"), [(0, "lost"), (8, "stall")])
def test_an_open_warning_does_not_keep_a_lost_job_from_paging(stage, receiver, motionless, kind):
    stage.train()
    stage.now += 8
    pending = {"key": "g", "seq": 12, "still": 8, "pending": {"op": "ALLREDUCE", "seq": 12}}
    late = {"still": 8, "motionless": motionless, "groups": [{"key": "g", "seq": 11}]}
    stage.report([{"still": 8, "groups": [pending]}, late])
    for _ in range(20):
        stage.train(run="b")

    assert receiver.titles == [f"Critical: {kind} in job"]


def frozen_stall(stage, why, **more):
    pending = {"key": "g", "seq": 12, "still": 40, "pending": {"op": "ALLREDUCE", "seq": 12}}
    frozen = {"why": why, "seconds": 40, "stack_taken": True, **more}
    states = [
        {"still": 40, "groups": [pending]},
        {"groups": [{"key": "g", "seq": 11}], "frozen": frozen},
    ]
    stage.train()
    stage.now += 40
    stage.report(states)
    stage.wait()
    return states


@pytest.mark.parametrize("end", [{"signal": "SIGKILL"}, {"signal": "SIGTERM"}])
def test_a_job_that_has_ended_has_no_countdown_and_no_process_to_signal(stage, end):
    states = frozen_stall(stage, "stopped")
    (before,) = stage.incidents()
    assert "aborts in" in before.summary and "kill -CONT" in before.advice

    stage.report([{**state, "exit": end} for state in states])
    stage.wait(20)

    (after,) = stage.incidents()
    assert after.summary.endswith("1 rank waited.") and "kill" not in after.advice
    assert (after.kind, after.culprits, after.since) == ("stall", [1], before.since)


def test_a_kill_keeps_the_picture_of_the_chain(stage):
    stage.train()
    stage.stall(6)
    stage.stall(12, since=6)
    stage.report([{"exit": {"signal": "SIGKILL"}}] * 2, only=0)
    stage.wait(2)

    with stage.database.reading() as connection:
        record = incidents.get(connection, 1)
    assert (record.kind, record.severity, record.picture.rank_map) == ("stall", "critical", "wc")
    assert record.picture.chain and record.lasted(stage.now) >= 12


@pytest.mark.parametrize(("worked_ago", "is_ended"), [(0, False), (None, True)])
def test_abort_on_spares_a_rank_that_works(stage, monkeypatch, worked_ago, is_ended):
    frozen_stall(stage, "gil", worked_ago=worked_ago)
    monkeypatch.setattr(aborts, "_is_confirmed", lambda *_: True)

    abort = _abort(stage.database, stage.incidents(), ["stall"], stage.now + 60)

    assert bool(abort) == is_ended


@pytest.mark.parametrize(("seconds", "counted"), [(40, 0), (400, 1)])
def test_a_short_wait_that_recovered_is_not_held_against_its_host(stage, seconds, counted):
    stage.train()
    stage.stall(seconds)
    stage.train()
    stage.train()

    (incident,) = stage.incidents()
    assert incident.recovered and "aborts" not in incident.summary
    with stage.database.reading() as connection:
        assert len(hosts.culprits(connection, 0).hosts) == counted
