import math

import pytest

from rankpulse.monitor.pacing import fair_share, next_interval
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


def test_an_interval_doubles_once_for_a_round_of_refusals_and_falls_back_slowly():
    def following(current, changed_at, refused_at, now):
        return next_interval(current, 8, math.inf, changed_at, refused_at, now)

    assert following(2, 90, 100, 100) == 4
    assert following(4, 100, 103, 103) == following(4, 100, 103, 120) == 4
    assert following(4, 100, 103, 124) == 2.5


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
