"""A container that goes silent at its memory limit, through ingest, diagnosis and alerts."""

import pytest

from rankpulse.alerts.destination import Destination
from rankpulse.store import hosts
from tests.support.reports import report
from tests.support.stage import Stage

FULL = {"memory": {"used": 63 << 30, "limit": 64 << 30}}
HALF = {"memory": {"used": 32 << 30, "limit": 64 << 30}}
PEER = {"exit": {"code": 1, "error": "RuntimeError: Connection closed by peer [10.0.0.2]:1"}}


@pytest.fixture
def stage(local_database, receiver):
    return Stage(local_database, Destination(name="slack", type="slack", url=receiver.url))


def found(stage, job=1):
    return [(each.kind, each.severity, each.culprits) for each in stage.incidents(job)]


def send(stage, rank, state, kind="kubernetes"):
    """Report as a rank that has a pod of its own, on a node that it shares."""
    stage.now += 0.001
    place = {"host_kind": kind, "pod": f"pod{rank}", "witnessed": True}
    stage.store([report(rank, stage.now, state=state, identity=place)])


def pass_time(stage, seconds):
    for _ in range(seconds // 4):
        stage.wait(4)


def test_silence_at_the_limit_pages_as_a_probable_oom(stage, receiver):
    stage.report([FULL, FULL])
    pass_time(stage, 60)

    (incident,) = stage.incidents()
    assert found(stage) == [("oom", "critical", [0, 1])]
    assert "probably" in incident.summary and "98%" in incident.summary
    assert receiver.titles == ["Critical: oom in job"]


@pytest.mark.parametrize("state", [HALF, FULL | {"stage": "left"}])
def test_lower_use_or_a_job_at_its_end_is_only_cited(stage, state):
    stage.report([state, state])
    pass_time(stage, 60)

    assert found(stage) == [("lost", "warning", [])]
    assert sum("64.0 GiB" in each.text for each in stage.incidents()[0].evidence) == 1


def test_jobs_that_fall_silent_together_are_an_outage(stage):
    stage.report([HALF], run="other")
    stage.wait(3)
    stage.report([FULL])
    for _ in range(40):  # The other job is lost first, and is then no longer watched.
        stage.wait(1)

    assert found(stage, 2) == [("lost", "warning", [])]


def test_a_report_from_before_the_server_was_away_proves_nothing(stage):
    stage.now -= 600
    stage.report([FULL])
    stage.wait(600)

    assert found(stage) == [("lost", "warning", [])]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("slurm", ("oom", "critical", [1])), ("kubernetes", ("lost", "warning", []))],
)
def test_only_slurm_kills_a_job_on_every_host_at_once(stage, kind, expected):
    send(stage, 0, HALF, kind)
    send(stage, 1, FULL, kind)
    pass_time(stage, 60)

    assert found(stage) == [expected]


def test_a_job_that_is_cancelled_at_its_limit_has_no_incident(stage):
    stage.report([FULL] * 3)
    for rank in (0, 1):  # The third is killed before it can report.
        stage.report([FULL | {"exit": {"signal": "SIGTERM"}}] * 3, only=rank)
    pass_time(stage, 60)

    assert found(stage) == []


@pytest.mark.parametrize("later", [{}, {"exit": {"signal": "SIGTERM"}}])
def test_it_is_taken_back_if_the_ranks_were_only_cut_off(stage, later):
    stage.report([FULL])
    pass_time(stage, 40)
    stage.report([FULL | later])
    stage.wait(1)

    assert [(each.kind, each.recovered) for each in stage.incidents()] == [("oom", True)]


def test_it_pages_even_if_the_container_is_back_before_the_verdict(stage, receiver):
    stage.report([FULL], job={"launch": "one"})
    stage.wait(10)
    for _ in range(15):
        stage.train(1, run="b", job={"launch": "one"}, world={"restarts_job": True})

    assert found(stage) == [("oom", "critical", [0])] and stage.incidents()[0].resolved_at
    assert receiver.titles == ["Critical: oom in job"]


@pytest.mark.parametrize(("memory", "kind", "blamed"), [(FULL, "oom", 0), (HALF, "lost", 1)])
@pytest.mark.parametrize(
    ("waits", "ending"), [(0, PEER), (20, PEER), (20, {"exit": {"signal": "SIGKILL"}})]
)
def test_one_pods_oom_outlasts_its_fallout_and_spares_its_node(
    stage, memory, kind, blamed, waits, ending
):
    for rank, state in enumerate([HALF, memory]):
        send(stage, rank, state | {"groups": [{"key": "g", "seq": 11}]})
    pending = {"key": "g", "seq": 12, "pending": {"op": "ALLREDUCE", "seq": 12}}
    for seconds in range(2, 2 * waits + 1, 2):
        stage.now += 2
        send(stage, 0, {"still": seconds, "groups": [pending | {"still": seconds}]})
        stage.wait()
    stage.now += 1
    send(stage, 0, ending)
    pass_time(stage, 20)

    assert found(stage) == [(kind, "critical", [1])]
    assert sum("64.0 GiB" in each.text for each in stage.incidents()[0].evidence) == 1
    with stage.database.reading() as connection:
        assert len(hosts.culprits(connection, 0).hosts) == blamed
