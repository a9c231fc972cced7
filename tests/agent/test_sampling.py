import random
from collections import Counter
from statistics import fmean, pstdev

import pytest

from rankpulse.agent.collectives.wait_share import StepOffset, WaitShare
from rankpulse.agent.transport.schedule import Schedule


def test_a_hosts_ranks_share_turns_whenever_they_started():
    first, second = Schedule("node-1"), Schedule("node-1")
    first.take_turn(100.0)
    second.take_turn(100.37)

    assert (second.due - first.due) % 1 == pytest.approx(0, abs=1e-9)
    assert not first.take_turn(first.due - 0.01)


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 6), (6, 4), (1.5, 1)])
def test_a_new_interval_brings_no_burst_and_no_long_silence(before, after):
    hosts, seconds = 3000, Counter()
    for host in range(hosts):
        schedule = Schedule(f"node-{host}")
        schedule.follow(before)
        schedule.take_turn(1000)
        schedule.take_turn(last := schedule.due)
        schedule.follow(after)
        for _ in range(3):
            assert after / 2 <= schedule.due - last <= 1.5 * after
            schedule.take_turn(last := schedule.due)
            seconds[int(last)] += 1

    assert max(seconds.values()) < 1.4 * hosts / after


def sampled(share, chance):
    """A rank that waits for the first `share` of each 2 s step, two minutes in."""
    waiting, now = WaitShare(), 0.0
    while now < 120:
        waiting.sample(now, int(now / 2), now % 2 < 2 * share, "status")
        now += waiting.spacing * chance.uniform(0.5, 1.5)
    return fmean(waiting.payload()["shares"]), 1 / waiting.spacing


@pytest.mark.parametrize(
    ("share", "most_a_second"), [(0, 4), (0.05, 4), (0.2, 7), (0.5, 8), (1, 4)]
)
def test_fewer_samples_are_taken_only_where_they_are_as_good(share, most_a_second):
    chance = random.Random(1)

    found, rates = zip(*(sampled(share, chance) for _ in range(60)), strict=True)

    assert fmean(found) == pytest.approx(share, abs=0.01)
    assert pstdev(found) < 0.03  # A fifth of the gap at which a straggler is named.
    assert fmean(rates) <= most_a_second


@pytest.mark.parametrize(
    ("host_until", "host_from", "operations_on_host", "overlap"),
    [
        (0.4, 1, 0, 0.4),  # It logs, and then reads the loss.
        (0, 0.6, 0, 0),  # It reads the loss, and then loads data.
        (0.4, 1, -1, 0),  # It loads data, calls a collective, and reads the loss before the step.
    ],
)
def test_host_work_overlaps_the_gpu_if_a_wait_follows_with_nothing_enqueued_between(
    host_until, host_from, operations_on_host, overlap
):
    waiting, chance, now = WaitShare(), random.Random(2), 0.0
    while now < 120:
        waits = host_until <= now % 1 < host_from
        offset = StepOffset(1 + (0 if waits else operations_on_host), now % 1)
        waiting.sample(now, int(now), waits, "thread", offset)
        now += waiting.spacing * chance.uniform(0.5, 1.5)

    assert fmean(waiting.payload()["overlaps"]) == pytest.approx(overlap, abs=0.04)
