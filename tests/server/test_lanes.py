"""Which requests get through to a writer that has fallen behind, and what the others are told."""

import asyncio
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager

import msgspec
import pytest

from rankpulse.agent.transport.outbox import encode
from rankpulse.agent.transport.uplink import MAX_BACKOFF
from rankpulse.diagnosis.snapshot import RETURN_SECONDS
from rankpulse.ingest import arrivals, lanes, senders, writer
from rankpulse.ingest.listening import Listening
from rankpulse.report.schema import Batch
from rankpulse.store.world import worlds
from tests.support.reports import report
from tests.support.stage import Stage

FROZEN = {"frozen": {"why": "gil", "seconds": 3}}


@pytest.fixture
def listening():
    return Listening(since=0)


@pytest.fixture
def ingest(database, listening, monkeypatch):
    monkeypatch.setattr(senders, "_LEARNING_SECONDS", 0)
    started = writer.Writer(database, listening)
    started.start()
    yield started
    started.stop()


def send(ingest, *reports):
    async def submit():
        found = arrivals.of(msgspec.convert({"reports": reports}, Batch), time.time(), 0)
        return await ingest.submit(reports[0]["process"], lambda: found, 0)

    return asyncio.run(submit())


def alone(run, size=1, rank=0, clock=1, state=None):
    world = {"size": size, "rendezvous": run}
    return report(rank, clock, run, state, world=world, identity={"groups": []})


def offer(ingest, process, size=1, decode=list):
    """Queue a request, and return its refusal, or None."""

    async def submit():
        ingest.submit(process, decode, size)

    try:
        return asyncio.run(submit())
    except writer.RateLimited as refusal:
        return refusal


@contextmanager
def lane_full(ingest, process):
    """Hold the writer up, and fill the lane of a process."""
    began, may_end = threading.Event(), threading.Event()
    offer(ingest, "", decode=lambda: [began.set(), may_end.wait()][:0])
    began.wait()
    try:
        assert offer(ingest, process, lanes.MAX_LANE_BYTES) is None
        yield
    finally:
        may_end.set()


def test_a_host_with_two_worlds_keeps_the_shorter_interval(database, ingest):
    send(ingest, alone("a"), alone("b"))
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE worlds SET report_interval = 2 * id")

    assert send(ingest, alone("a"), alone("b")).interval == 2


@pytest.mark.parametrize(("sender", "excused"), [("b-0", [1, 2]), ("stranger", [4])])
def test_a_429_excuses_only_those_that_it_may_have_silenced(
    database, ingest, listening, sender, excused
):
    send(ingest, alone("a"), alone("b"))
    send(ingest, alone("whole"), alone("forming", size=2))

    with lane_full(ingest, sender):
        assert offer(ingest, sender)
    send(ingest, alone("whole"))

    with database.reading() as connection:
        rows = [worlds.get(connection, each.id) for each in worlds.watched(connection)]
    assert [row.id for row in rows if row.refused_at] == excused
    assert listening.since == 0


def test_only_a_sender_that_ignores_retry_after_waits_for_its_next_429(ingest):
    with lane_full(ingest, "new"):
        first, second, third, other = (
            offer(ingest, sender).early_by for sender in ("rude", "rude", "rude", "polite")
        )

    assert first == other == 0 < second <= third <= lanes.RETRY_AFTER


def test_what_a_verdict_needs_gets_past_a_full_lane(database, ingest):
    for rank in range(4):
        send(ingest, alone("a", 4, rank))
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE worlds SET report_interval = 30")
    suspect = send(ingest, alone("a", 4, 1, 2, {"still": 3, "thread_in": "other"}))
    waiter = send(ingest, alone("a", 4, 3, 2, {"still": 3, "thread_in": "device"}))
    assert (suspect.stop_interval, waiter.stop_interval) == (1, 30)
    assert ingest.may_hurry("a-2")

    with lane_full(ingest, "a-0"):
        admitted = [offer(ingest, f"a-{rank}") is None for rank in range(4)]

    assert admitted == [False, True, True, False]


@pytest.mark.parametrize("is_announced", [True, False])
def test_an_announced_stop_is_checked_first_though_steps_are_long(database, ingest, is_announced):
    send(ingest, alone("a"))
    if is_announced:
        ingest.may_hurry("a-0")

    send(ingest, alone("a", clock=2, state={"still": 3, "step_time": 60}))

    with database.reading() as connection:
        assert bool(worlds.watched(connection)[0].amiss_at) == is_announced


@pytest.mark.parametrize(
    ("state", "status"),
    [({"exit": {"code": 1}}, 200), ({"exit": {"code": 0}}, 429), ({"exit": None}, 429)],
)
def test_a_death_as_an_agent_encodes_it_gets_past_a_full_lane(client, monkeypatch, state, status):
    monkeypatch.setattr(lanes.Lanes, "has_room", lambda self, key, *_: key.is_urgent)

    reply = client.post("/api/v1/reports", content=encode({"reports": [alone("a", state=state)]}))

    assert reply.status_code == status


@pytest.mark.parametrize(("is_urgent", "longest"), [(False, 10), (True, 5)])
def test_the_more_are_refused_the_further_their_retries_are_spread(is_urgent, longest):
    queues, crowded, other = lanes.Lanes(), lanes.Key(1, is_urgent), lanes.Key(2)
    for key in (crowded, other):
        queues.add(key, 1, 0, None)
    random.seed(1)

    waits = [queues.retry_after(crowded, now=100) for _ in range(12_500)]

    assert Counter(waits[:590]).keys() == {2, 3, 4}
    assert max(Counter(waits).values()) < 1.2 * len(waits) / (longest - 1)
    assert max(waits) == longest < RETURN_SECONDS - MAX_BACKOFF / 2
    assert queues.retry_after(other, now=100) == queues.retry_after(crowded, now=120) == 2


def play_ending(database, exit_at, silent_at, refused_at, last_state=None, saves_until=0):
    """Rank 0 exits cleanly, rank 1 falls silent, and rank 2 exits with rank 0 or once it has saved.

    Return the world's state in the end, and the kinds of its incidents.
    """
    stage = Stage(database, starts_ago=1000)
    began, ends = stage.now, [exit_at, None, max(exit_at, saves_until)]
    for second in range(0, 200, 2):
        stage.now = began + second
        states = [{"exit": {"code": 0}} if second == end else {} for end in ends]
        states[1] = last_state if last_state and second == silent_at else {}
        for rank, last in enumerate([exit_at, silent_at, ends[2]]):
            if second <= last:
                stage.report(states, only=rank)
        if second == refused_at - 1:
            with database.writing() as connection:
                worlds.mark_rate_limited(connection, {1: began + refused_at})
        stage.wait()
    with database.reading() as connection:
        return worlds.get(connection, 1).state, [each.kind for each in stage.incidents()]


@pytest.mark.parametrize("saves_until", [0, 120])
def test_a_job_whose_last_reports_were_refused_has_finished(local_database, saves_until):
    assert play_ending(local_database, 80, 78, 83, saves_until=saves_until) == ("finished", [])


@pytest.mark.parametrize(
    "ending",
    [
        {"exit_at": 80, "silent_at": 76, "refused_at": 79},
        {"exit_at": 80, "silent_at": 90, "refused_at": 83},
        {"exit_at": 80, "silent_at": 10, "refused_at": 83},
        {"exit_at": 2, "silent_at": 80, "refused_at": 83},
        {"exit_at": 80, "silent_at": 78, "refused_at": 83, "last_state": FROZEN},
    ],
)
def test_a_429_excuses_no_other_silence(local_database, ending):
    assert play_ending(local_database, **ending) == ("lost", ["lost"])
