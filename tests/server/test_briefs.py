"""Briefs: what the server makes of them, and what happens when it lacks what they leave out."""

import copy
import time

import msgspec
import pytest

from rankpulse.agent.transport.briefs import Abridger
from rankpulse.agent.transport.uplink import read_reply
from rankpulse.ingest import cadence
from rankpulse.report.schema import Freeze, State
from rankpulse.simulator.hosts import hosts_of
from rankpulse.simulator.job import SimulatedJob
from rankpulse.simulator.layout import Layout
from rankpulse.simulator.scenario import Scenario
from rankpulse.store.world import shared_parts
from tests.support.reports import items, post, report

NAME = "0123456789abcdef01234567"
WAITS = {"key": "g", "seq": 7, "still": 9, "pending": {"op": "ALLREDUCE", "seq": 7}}


class Witness:
    """Sends reports as a witness does, and keeps the last batch."""

    def __init__(self, client):
        self._client, self._abridger = client, Abridger()
        self.send()

    def send(self, *reports):
        """Post once, and return the processes whose reports must go again."""
        self.batch = self._abridger.batch(copy.deepcopy(reports))
        reply = self._client.post("/api/v1/reports", json=self.batch).raise_for_status()
        return self._abridger.take(read_reply(reply.json(), sends_briefs=True))


def stored(client, rank=0):
    return client.get(f"/api/v1/jobs/1/ranks/{rank}").json()["rank"]


def with_times_as_order(state):
    """Return a state as the API gives it, with each time of issue replaced by its place."""
    state = msgspec.json.decode(msgspec.json.encode(msgspec.convert(state, State)))
    entries = [e for g in state["groups"] for e in (g.get("pending"), *g.get("recent", ())) if e]
    times = sorted({each["issued"] for each in entries})
    for each in entries:
        each["issued"] = times.index(each["issued"])
    return state


@pytest.mark.parametrize(
    ("fault", "blocking_wait"), [("stall", False), ("desync", False), ("gil", True)]
)
def test_briefs_lose_nothing_of_a_state(client, fault, blocking_wait):
    job = SimulatedJob(Scenario(Layout(2, 2, 2), "a", fault, 3, 40, blocking_wait))
    (host,), witness = hosts_of(job, time.monotonic(), skipped=40), Witness(client)

    for elapsed, asked in ((39, False), (42, False), (45, True), (46, True)):
        samples = [job.sample(number, elapsed, asked) for number in range(8)]
        reports = [
            rank.outbox.report(state, job.describe(number), threads)
            for number, (rank, (state, threads)) in enumerate(zip(host.ranks.values(), samples))  # noqa: B905
        ]
        assert not witness.send(*reports)
        assert len(witness.batch["briefs"]) == 8

        for number, sent in enumerate(reports):
            found = stored(client, number)
            assert with_times_as_order(found["state"]) == with_times_as_order(sent["state"])
            assert found["stacks"] == sent["stacks"]
    assert witness.batch["operations"] == {}


def test_equal_stacks_and_operations_travel_once(client):
    witness, stacks = Witness(client), [{"name": "MainThread", "frames": []}]

    def waiting(rank):
        pending = {**WAITS["pending"], "issued": 1000.5 + rank}
        return report(rank, state={"groups": [{**WAITS, "pending": pending}]}, stacks=stacks)

    witness.send(waiting(0), waiting(1))

    assert [len(witness.batch[name]) for name in ("briefs", "stacks", "operations")] == [2, 1, 1]
    assert stored(client, 1)["stacks"] == stacks


@pytest.mark.parametrize("loss", ["DELETE FROM operations", "UPDATE ranks SET edition = 5"])
def test_a_server_that_has_lost_a_piece_wants_the_brief_whole(client, database, loss):
    witness, step = Witness(client), {"index": 0, "step": 1, "metrics": {"loss": "NaN"}}
    witness.send(report(clock=1, state={"groups": [WAITS]}))
    with database.writing() as connection:
        connection.exec_driver_sql(loss)
    later = report(clock=2, state={"step": 1, "groups": [WAITS]}, steps=[step])

    assert witness.send(later) == {"a-0"}
    assert "step" not in stored(client)["state"]
    assert witness.send(later) == set()

    assert stored(client)["state"] == later["state"]
    assert items(client, "jobs/1/ranks/0/steps") == [step]


def test_plain_reports_and_briefs_replace_each_other_in_the_order_of_their_clocks(client):
    witness = Witness(client)
    witness.send(report(clock=1, state={"groups": [WAITS]}))
    post(client, report(clock=3, state={"step": 3}))
    assert not witness.send(report(clock=2, state={"groups": [WAITS]}))
    assert stored(client)["state"] == {"step": 3}

    again = report(clock=4, state={"groups": [WAITS]})
    assert [witness.send(again), witness.send(again)] == [{"a-0"}, set()]
    assert stored(client)["state"] == again["state"]


def test_steps_with_gaps_and_other_metrics_are_stored_once(client):
    metrics = [{"a": 1.0}, {"a": 2.0}, {"a": 3.0, "b": 4.0}, {}, {"a": 5.0}, {"a": 6.0}]
    indexes = 0, 1, 2, 3, 4, 9
    steps = [{"index": n, "step": n, "metrics": m} for n, m in zip(indexes, metrics, strict=True)]
    witness = Witness(client)

    for clock, some in enumerate((steps[:1], steps[4:], steps, steps), 1):
        witness.send(report(clock=clock, steps=some))

    assert items(client, "jobs/1/ranks/0/steps") == steps


def test_a_death_is_sent_again_to_a_server_that_has_forgotten_its_rank(client, database):
    witness = Witness(client)
    witness.send(report(clock=1))
    with database.writing() as connection:
        connection.exec_driver_sql("DELETE FROM ranks")
    death = report(clock=2, state={"exit": {"signal": "SIGKILL"}})

    assert [witness.send(death), witness.send(death)] == [{"a-0"}, set()]
    assert stored(client)["state"] == death["state"]


def test_a_rank_is_not_known_until_a_brief_with_its_identity_is_complete(client):
    first, second = report(clock=1, operations=NAME, details={}), report(clock=2, details={})
    del second["identity"]

    replies = [post(client, briefs=[each]).json() for each in (first, second)]

    assert [reply["receipts"][0]["wants"] for reply in replies] == [["whole"], ["identity"]]


@pytest.mark.parametrize(
    ("fields", "parts", "words"),
    [
        ({"positions": [[1, 2], [0], [None]]}, {}, "differ in length - at `$.briefs[0]"),
        ({"records": [[["a"], 0, [1, 2], [[1.0]]]]}, {}, "needs a value for each"),
        ({"records": [[["a", "a"], 0, [1], [[1.0]]]]}, {}, "repeats"),
        ({"records": [[["a\0"], 0, [1], [[1.0]]]]}, {}, "NUL"),
        ({"records": [[[], 0, [1] * 600, []]] * 2}, {}, "at most 1000 steps"),
        ({"stacks": '"],1,["'}, {}, "`$.briefs[0].stacks`"),
        ({"stacks": NAME}, {"stacks": {NAME: [{"name": 1}]}}, f"`$.stacks[{NAME}]"),
        ({"operations": NAME}, {"operations": {NAME: [[]]}}, f"`$.operations[{NAME}]"),
    ],
)
def test_a_bad_brief_is_told_why_and_costs_only_itself(client, fields, parts, words):
    briefs = [report(0, details={}, **fields), report(1, state={"step": 4}, details={})]

    reply = post(client, briefs=briefs, **parts)

    assert reply.status_code == 422
    assert words in reply.json()["error"]
    assert stored(client, 1)["state"] == {"step": 4}


def test_a_sweep_keeps_the_operations_that_a_rank_names(client, database):
    witness = Witness(client)
    for seq in (7, 8):
        group = {**WAITS, "seq": seq, "pending": {"seq": seq}}
        witness.send(report(clock=seq, state={"groups": [group]}))

    with database.writing() as connection:
        shared_parts.operations.forget_unused(connection, 1)
        assert connection.exec_driver_sql("SELECT count(*) FROM operations").scalar() == 1
    assert stored(client)["state"]["groups"] == [group]


@pytest.fixture
def one_second(monkeypatch):
    monkeypatch.setattr(cadence, "time", type("Clock", (), {"monotonic": staticmethod(float)}))


@pytest.mark.parametrize(
    ("interval", "state", "seconds"),
    [
        (1, State(), 1),
        (7, State(still=0.5), 3.5),
        (7, State(still=2, thread_in="device"), 3.5),
        (30, State(still=2, in_collective=True), 30),
        (30, State(still=2, thread_in="other"), 1),
        (30, State(frozen=Freeze("gil", 50)), 1),
    ],
)
def test_only_a_suspects_host_reports_every_second(interval, state, seconds):
    assert cadence.stop_interval(interval, cadence.is_suspect(state)) == seconds


def test_few_hosts_are_hurried_at_once_and_no_world_takes_all_turns(one_second):
    pacer = cadence.StopPacer()

    granted = [sum(pacer.may_hurry(world) for _ in range(100)) for world in range(6)]

    assert granted == [16, 16, 16, 16, 0, 0]


def test_an_announcement_is_answered_and_checked(client, one_second):
    replies = [client.post("/api/v1/stops", json={"process": "a-0"}).json() for _ in range(17)]
    bad = client.post("/api/v1/stops", json={"process": ""})

    assert replies == [{"stop_interval": 1}] * 16 + [{}]
    assert (bad.status_code, "`$.process`" in bad.json()["error"]) == (422, True)
