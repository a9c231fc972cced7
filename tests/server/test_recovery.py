"""What the server tells `rankpulse run` to end, and what `run` decides about a requeue."""

import msgspec
import pytest

from rankpulse.api import aborts
from rankpulse.api.check_ins import CheckIn, _answer
from rankpulse.run import requeue, submissions
from rankpulse.run.slurm import Node
from rankpulse.store import hosts, incidents, jobs
from tests.support.reports import report
from tests.support.stage import Stage

KILLED, NAN = {"exit": {"signal": "SIGKILL"}}, "NaN"
RESTART = {"run": "b", "job": {"launch": "a"}, "world": {"restarts_job": True}}


@pytest.fixture
def stage(local_database):
    return Stage(local_database)


def ask(stage, kinds, **more):
    question = {"launch": "a", "host": "node", "abort_on": kinds, **more}
    return _answer(stage.database, msgspec.convert(question, CheckIn), stage.now)


def stall(stage):
    stage.train()
    stage.stall(40)
    go_on_stalling(stage, 40, 60)


def go_on_stalling(stage, since, until):
    for seconds in range(since, until, 4):
        stage.stall(seconds + 4, since=seconds)


def test_no_job_is_ended_on_a_check_that_is_out_of_date(stage):
    stall(stage)
    stage.now += 31

    assert ask(stage, ["stall"]).abort is None


def test_after_an_outage_a_job_is_ended_only_once_its_ranks_have_had_time_to_report(stage):
    stall(stage)
    stage.now += 120
    stage.restart()
    stage.wait(1)
    assert ask(stage, ["stall"]).abort is None
    stage.stall(182, since=181)
    go_on_stalling(stage, 182, 190)
    assert ask(stage, ["stall"]).abort is None

    go_on_stalling(stage, 190, 202)

    assert ask(stage, ["stall"]).abort


@pytest.mark.parametrize(
    ("end", "kind"), [({"signal": "SIGSEGV"}, "crash"), ({"error": "MemoryError"}, "oom")]
)
def test_a_death_ends_the_survivors_once_a_later_check_has_confirmed_it(stage, end, kind):
    stage.train()
    stage.train()
    stage.now += 1
    stage.report([{"exit": end}, {}])
    stage.wait(1)
    for _ in range(2):
        stage.now += 2.5
        stage.report([{}, {}], only=1)
    assert ask(stage, [kind]).abort is None

    stage.wait()

    assert ask(stage, [kind]).abort.kind == kind


def test_a_job_that_recovers_during_a_check_in_is_not_ended(stage):
    stall(stage)
    (as_read,) = stage.incidents()
    assert aborts.is_due(stage.database, as_read, stage.now)

    stage.train()

    assert not aborts.is_due(stage.database, as_read, stage.now)


def test_each_host_gets_its_own_ranks_until_the_launcher_has_replaced_them(stage):
    stall(stage)

    assert [each.pid for each in ask(stage, ["stall"], scope="ranks").abort.ranks] == [100, 101]
    assert ask(stage, ["stall"], scope="ranks", host="other").abort.ranks == []
    stage.report([KILLED, {}], only=0)
    assert [each.pid for each in ask(stage, ["stall"], scope="ranks").abort.ranks] == [101]
    stage.train(**RESTART)
    assert ask(stage, ["stall"], scope="ranks").abort is None

    with stage.database.reading() as connection:
        record = incidents.get(connection, 1)
    assert (record.kind, record.culprits, record.abort.ended) == ("stall", [1], "ranks")
    assert sum("ended the ranks" in event.text for event in record.timeline) == 1


def test_ranks_that_died_with_no_witness_count_as_replaced_once_silent(stage):
    stall(stage)
    assert ask(stage, ["stall"], scope="ranks").abort
    stage.now += 5
    stage.train(**RESTART)

    assert ask(stage, ["stall"], scope="ranks").abort is None


def test_a_crash_does_not_end_the_attempt_that_has_replaced_it(stage):
    stage.train()
    stage.report([{"exit": {"signal": "SIGSEGV"}}, {}])
    stage.wait(1)
    stage.now += 3
    stage.report([{}, {}], only=1)  # This one is slow to die.
    stage.train(**RESTART)

    (crash,) = stage.incidents()
    assert (crash.kind, crash.ended_at) == ("crash", None)
    assert ask(stage, ["crash"]).abort is None


def test_a_launch_that_began_after_an_abort_is_left_alone(stage):
    stall(stage)
    assert ask(stage, ["stall"], running_for=100).abort
    stage.now += 5

    assert ask(stage, ["stall"], running_for=105).abort
    assert ask(stage, ["stall"], running_for=2).abort is None


def play_losses(stage, *by_rank):
    """Report each rank's metrics, one entry a step, and let the advisory gather its evidence."""
    for first in (True, False):
        sent = []
        for rank, metrics in enumerate(by_rank):
            bad = next((n for n, each in enumerate(metrics) if each["loss"] == NAN), None)
            finite = {"loss": {"through": len(metrics), "first_bad": bad}}
            steps = [{"index": n, "step": n, "metrics": m} for n, m in enumerate(metrics) if first]
            sent.append(report(rank, stage.now, state={"finite": finite}, steps=steps))
        stage.store(sent)
        stage.wait(1)
        stage.now += 3 * first
    stage.now += 1


GOOD, BAD = [{"loss": 1.0}], [{"loss": NAN}]
STAYS = GOOD * 5 + BAD * aborts.BAD_LOSSES


@pytest.mark.parametrize(
    "by_rank",
    [
        [STAYS[:-1]] * 2,
        [STAYS + GOOD] * 2,
        [(BAD * 9 + GOOD) * 9 + BAD] * 2,
        [STAYS, GOOD * len(STAYS)],
        [[{"loss": NAN, "grad_norm": 0.5}] * 99] * 2,
    ],
    ids=["not for long", "over", "now and then", "one rank", "still learning"],
)
def test_a_loss_that_may_recover_ends_nothing(stage, by_rank):
    play_losses(stage, *by_rank)

    assert [each.kind for each in stage.incidents()] == ["nonfinite"]
    assert ask(stage, ["nonfinite"]).abort is None


def test_a_loss_that_stays_bad_is_the_failure_and_the_kills_blame_nobody(stage):
    play_losses(stage, STAYS, STAYS)
    assert ask(stage, ["stall"]).abort is None

    assert ask(stage, ["nonfinite"], scope="ranks").abort.kind == "nonfinite"
    finite = {"finite": {"loss": {"through": 35, "first_bad": 5}}}
    peer = {"exit": {"code": 1, "error": "RuntimeError: Connection closed by peer"}}
    stage.report([KILLED | finite, peer | finite])
    stage.wait(2)
    stage.wait(60)

    (incident,) = stage.incidents()
    assert (incident.kind, incident.severity, incident.resolved_at) == (
        "nonfinite",
        "critical",
        None,
    )
    with stage.database.reading() as connection:
        assert (jobs.get(connection, 1).state, hosts.culprits(connection, 0).hosts) == (
            "failed",
            [],
        )


def test_a_requeue_is_recorded_once_and_the_next_failure_learns_of_it(stage):
    scheduled = {"launch": "a", "scheduler_id": "7"}
    stage.report([{"step": 9, "exit": {"signal": "SIGSEGV"}}], job=scheduled)
    stage.wait(1)
    outside = {"launch": "of the batch script", "slurm_job": "7", "running_for": 50}
    assert ask(stage, [], **outside).setback.state == "running"  # The verdict may yet change.
    stage.wait(5)
    record = {"slurm_job": "7", "outcome": "requeued", "number": 1, "limit": 3, "excluded": ["n1"]}

    for _ in range(2):
        setback = ask(stage, [], **outside, requeue=record).setback

    assert (setback.state, setback.progress.step, setback.last_requeue.number) == ("failed", 9, 1)
    assert ask(stage, [], **outside | {"running_for": 1}).started is False
    with stage.database.reading() as connection:
        timeline = incidents.get(connection, 1).timeline
    assert sum("requeue job 7 without n1 (try 1 of 3)" in each.text for each in timeline) == 1


def known(attempt, step, saved, last=None):
    if last:
        number, fruitless = last
        last = {"number": number, "fruitless": fruitless, "progress": {"step": 50, "saved": 40}}
    progress = {"step": step, "saved": saved}
    return {"incident": 1, "attempt": attempt, "progress": progress, "last_requeue": last}


@pytest.mark.parametrize(
    ("setback", "restarts", "expected"),
    [
        (known(1, 50, 40), 0, ("requeued", 1, 0)),
        (known(2, 50, 40, last=(1, 0)), 1, ("requeued", 2, 1)),
        (known(3, 50, 40, last=(2, 1)), 2, ("no_progress", 3, 2)),
        (known(3, 50, 45, last=(2, 1)), 2, ("requeued", 3, 0)),
        (known(3, 51, 40, last=(2, 1)), 2, ("requeued", 3, 0)),
        (known(4, 99, 80, last=(3, 0)), 3, ("limit", 4, 0)),
        (known(10, 99, 80), 9, ("requeued", 1, 0)),  # Preemptions use up no try.
        (known(1, 99, 80), 3, ("limit", 4, 0)),  # The server has missed the earlier starts.
        ({}, 2, ("requeued", 3, 0)),  # It is away.
        ({}, 3, ("limit", 4, 0)),
    ],
)
def test_requeues_stop_at_the_limit_or_without_progress(setback, restarts, expected):
    record = requeue.decide(setback, 3, restarts)

    assert (record["outcome"], record["number"], record["fruitless"]) == expected


def node(name, **other):
    return Node(name, "allocated", "64", "500000", "gpu:8(S:0-1)", "ib")._replace(**other)


@pytest.mark.parametrize(
    ("spares", "required", "expected"),
    [
        ([node("c"), node("d", state="idle~", gres="gpu:8(S:0)", memory="499000")], [], ["a", "b"]),
        ([node("c")], [], ["a"]),
        ([node("c")], ["a"], ["b"]),
        ([node("c", state="drained"), node("d", state="idle*"), node("e", gres="")], [], []),
        ([node("c", cpus="8"), node("d", memory="1000"), node("e", features="")], [], []),
    ],
)
def test_a_node_is_excluded_only_if_another_can_replace_it(spares, required, expected):
    free = [node("a"), node("b"), *spares]

    assert requeue.can_do_without(["a", "b", "pod"], ["a", "b"], required, free) == expected


@pytest.mark.parametrize(
    ("script", "name", "expected"),
    [
        ("rankpulse run --job llama -- torchrun train.py", "llama", True),
        ("export RANKPULSE_JOB='llama'\nsrun python train.py", "llama", True),
        ("rankpulse run --job=llama-2 -- torchrun train.py", "llama", False),
        ("rankpulse run --job=llama -- torchrun train.py", "train.py", False),
        ("srun python /home/me/train.py --lr 1", "train.py", True),
        ("# after train.py\nrankpulse wait train.py && python evaluate.py", "train.py", False),
    ],
)
def test_a_batch_script_is_recognised_by_the_job_that_it_starts(script, name, expected):
    assert submissions.starts(script, name) == expected
