"""What a witness leaves out, when it hurries, and how it gets on with an older server."""

import copy
import os
import queue
import signal
import socket
from collections import Counter
from types import SimpleNamespace

import pytest

from rankpulse.agent.progress import activity
from rankpulse.agent.progress.named_phases import NamedPhases
from rankpulse.agent.transport import uplink
from rankpulse.agent.transport.briefs import Abridger
from rankpulse.agent.transport.outbox import encode
from rankpulse.agent.transport.outcomes import Answer, Receipt
from rankpulse.agent.transport.schedule import Schedule
from rankpulse.agent.witness import stops
from rankpulse.agent.witness.watched import WatchedRank
from tests.support.processes import wait_for
from tests.support.proxy import recording
from tests.support.reports import report
from tests.support.server import Server

CHECKS = [[n, n, n, 0.5, None] for n in range(9)]
STATE = {
    "groups": [{"key": "g", "seq": 1}],
    "gpu": {"temperature": 60, "xids": []},
    "memory": {"used": 10, "limit": 100},
    "host_usage": {"rank": 5},
    "replicas": [{"key": "r", "name": "", "size": 2, "checks": CHECKS[:5]}],
}
WARMER = {"gpu": {"temperature": 61, "xids": []}}
STEPS = """
for step in range(10**6):
    if os.path.exists("stop"):
        until("end")
        break
    rankpulse.step(step, loss=1.0)
    time.sleep(0.05)
"""
# It takes 4 s of further steps in a phase, without reporting, and then stops itself for a while.
FREEZES = """
def train(steps, until_exists):
    for step in steps:
        if os.path.exists(until_exists):
            return
        rankpulse.step(step, loss=1.0)
        time.sleep(0.05)

train(range(10**5), "stop")
with rankpulse.phase("saving", expect=600):
    train(range(10**5, 10**5 + 80), "end")
    os.kill(os.getpid(), signal.SIGSTOP)
train(range(10**6, 10**7), "end")
"""


def with_checks(first):
    return {"replicas": [{**STATE["replicas"][0], "checks": CHECKS[first : first + 5]}]}


@pytest.mark.parametrize(
    ("age", "change", "is_sent"),
    [
        (100, {}, False),
        (7, WARMER, False),
        (21, WARMER, True),
        (21, WARMER | {"still": 3}, False),
        (7, WARMER | {"exit": {"code": 1}}, True),
        (7, {"groups": [{"key": "other", "seq": 1}]}, True),
        (7, {"gpu": {"temperature": 60, "xids": [79]}}, True),
        (7, {"memory": {"used": 79, "limit": 100}}, False),
        (7, {"memory": {"used": 80, "limit": 100}}, True),
        (7, {"host_usage": {"rank": 5, "growth": [{"of": "rank"}]}}, True),
        (7, with_checks(1), False),
        (7, with_checks(2), True),
    ],
)
def test_details_wait_for_their_turn_unless_they_show_trouble(age, change, is_sent):
    abridger = Abridger()
    abridger.take(Answer([], 21))
    abridger.batch([{"process": "p", "clock": 0, "state": copy.deepcopy(STATE)}])
    abridger.take(Answer([Receipt("p", 0, [], None, 7)], 21))

    (brief,) = abridger.batch([{"process": "p", "clock": age, "state": STATE | change}])["briefs"]

    assert ("details" in brief) == is_sent
    assert brief["edition"] == (1000 * age if is_sent else 0)


def turns(host, still_at, stop_interval=4):
    """Return when a rank at an interval of 8 s reports and announces, from 1000 s to 1200 s."""
    schedule, reports, announcements = Schedule(host), [], []
    schedule.follow(8, stop_interval)
    for now in (tick / 4 for tick in range(3900, 4800)):
        if schedule.take_turn(now, still_at(now)) and now >= 1000:
            reports.append(now)
        if schedule.take_announcement() and now >= 1000:
            announcements.append(now)
    return reports, announcements


def test_an_unusual_stop_is_reported_soon_with_no_burst_and_not_for_long():
    hosts = [turns(f"node-{n}", lambda now: max(0, now - 1100))[0] for n in range(400)]

    seconds = Counter(int(at) for reports in hosts for at in reports)
    assert all(any(1101 <= at <= 1107.25 for at in reports) for reports in hosts)
    assert max(seconds.values()) < 1.4 * 400 / 4
    assert sum(seconds[at] for at in range(1136, 1200)) == 400 * 8


def test_a_stop_in_every_step_adds_no_report_and_no_announcement():
    assert turns("node", lambda now: now % 5, 6) == turns("node", lambda now: 0, 6)


@pytest.mark.parametrize(("stop_interval", "announced"), [(0, []), (4, []), (8, [1101])])
def test_a_stop_is_announced_once_and_only_where_reports_would_be_late(stop_interval, announced):
    assert turns("node", lambda now: max(0, now - 1100), stop_interval)[1] == announced


@pytest.fixture
def watched():
    """Yield a rank's socket, and the witness's view of it after a report at an interval of 30 s."""
    rank, connection = socket.socketpair()
    relay = SimpleNamespace(offer=lambda process, report, **how: None)
    seen = WatchedRank(connection, os.getpid(), relay, SimpleNamespace(payload=bool), None)
    seen.take(Receipt("", 4, [], None, 30))
    rank.sendall(b'R{"clock": 5, "state": {}}\n')
    seen.receive()
    with rank:
        yield rank, seen
    seen.close()


def test_a_rank_that_hangs_up_late_in_a_long_interval_is_watched_until_it_dies(watched):
    rank, seen = watched
    seen.check(40)
    rank.close()
    seen.receive()

    assert seen.check(1)


def test_a_rank_is_frozen_soon_after_its_last_sign_of_life_however_seldom_it_reports(
    watched, monkeypatch
):
    rank, seen = watched
    freezes = []
    monkeypatch.setattr(seen, "_report_freeze", lambda: freezes.append(True))

    for _ in range(20):
        seen.check(2)
        rank.sendall(b'A{"still": 0.1}\n')
        seen.receive()
    assert not freezes
    seen.check(3)
    assert freezes


def test_a_sign_of_life_keeps_a_recognised_phase_until_the_job_names_another(monkeypatch):
    monkeypatch.setattr(activity, "_phase_of", lambda *_: "checkpoint save")
    named = NamedPhases()
    named.are_reported, seen = True, activity.Activity(named)
    seen.sample(0, training=True)

    before = seen.sign_of_life(1, 0)["phase"]
    with named.within("tokenizing"):
        during = seen.sign_of_life(2, 0)["phase"]
        seen.sample(2, training=True)

    assert (before, during) == ("checkpoint save", "tokenizing")
    assert seen.sign_of_life(3, 0)["phase"] is None


def slow_down(server, proxy):
    """Wait until the only rank has been told to report every 30 s."""
    wait_for(
        lambda: server.jobs() and server.get("jobs/1/view")["world"]["report_interval"] == 30,
        "30 s",
    )
    known = len(proxy.bodies)
    wait_for(lambda: len(proxy.bodies) > known, "a report whose reply slows it")


def states_sent(proxy):
    return [brief["state"] for body in list(proxy.bodies) for brief in body.get("briefs", ())]


def test_a_real_stop_in_a_slowed_world_is_announced_and_then_reported_often(processes, start_rank):
    server = Server(processes, "--report-rate=1")
    with recording(server) as proxy:
        start_rank(proxy.url, STEPS, size=30)
        slow_down(server, proxy)
        (processes.folder / "stop").touch()

        def stills():
            return [state["still"] for state in states_sent(proxy) if state["still"] >= 1]

        wait_for(lambda: len(stills()) >= 3, stills)

    assert stills()[2] < 30
    assert any(body.keys() == {"process"} for body in proxy.bodies)


def test_so_is_a_real_freeze_and_its_end_but_not_the_steps_before_it(processes, start_rank):
    server = Server(processes, "--report-rate=1")
    with recording(server) as proxy:
        rank = start_rank(proxy.url, FREEZES, size=30)
        slow_down(server, proxy)
        (processes.folder / "stop").touch()

        def frozen():
            return [state for state in states_sent(proxy) if state.get("frozen")]

        wait_for(lambda: len(frozen()) >= 3, frozen)
        rank.send_signal(signal.SIGCONT)
        wait_for(lambda: not states_sent(proxy)[-1].get("frozen"), "the thaw")

    assert {(each["frozen"]["why"], each["phase"]) for each in frozen()} == {("stopped", "saving")}
    assert frozen()[2]["frozen"]["seconds"] < 30
    assert 500 < frozen()[0]["expected_for"] < 600
    assert states_sent(proxy)[-1]["step"] < 10**6 + 40  # It has not waited for its turn.


def test_a_hurried_host_does_not_wait_out_its_backoff(server, monkeypatch):
    monkeypatch.setattr(uplink, "backoff", lambda *_: 3600)
    monkeypatch.setattr(stops, "ANNOUNCE_WITHIN", 0)
    outcomes = queue.SimpleQueue()
    sender = uplink.Uplink(server.url, outcomes.put)
    sender.offer("a-0", b"not JSON")
    assert outcomes.get(timeout=60).status == 422
    sender.offer("a-0", encode(report()))

    stops.StopAnnouncer(sender, lambda hurry: None).announce("a-0")

    assert isinstance(outcomes.get(timeout=60), Receipt)
    sender.close()


def test_a_witness_falls_back_when_its_server_turns_out_older(processes, server, start_rank):
    with recording(server) as proxy:
        rank = start_rank(proxy.url, STEPS)
        wait_for(lambda: any("briefs" in body for body in proxy.bodies), "a brief")
        proxy.is_old = True
        (processes.folder / "stop").touch()
        (processes.folder / "end").touch()
        assert rank.wait(60) == 0
        server.wait_for_state("finished")

    assert "briefs" not in proxy.bodies[-1]
    assert {each["step"] for each in server.steps(0)} == set(range(server.job()["step"] + 1))
    assert "cannot report" not in processes.logs()
