"""Hosts and GPU-hours read only what has changed, and still give what counting afresh gives."""

import itertools
import random
from functools import partial
from types import SimpleNamespace

import pytest

from rankpulse.goodput import fleet as hours
from rankpulse.ingest import attempts
from rankpulse.store import accounts, blame, hosts, incidents, jobs, kept, recent_blames
from rankpulse.store.cleanup.deletion import delete_job
from rankpulse.store.kept import Kept
from tests.support.fleet import ECC, SEGV, Fleet

ENDED = {"exit": {"signal": "SIGTERM"}}


@pytest.fixture
def fleet(database, monkeypatch):
    """Its commits take no time, so that a change which leaves no stamp is never read."""
    monkeypatch.setattr(kept, "_LONGEST_COMMIT", 0)
    return Fleet(database)


def ask(tally, database, method, *period):
    with database.reading() as connection, tally.borrow() as (held, changed_since):
        return getattr(held, method)(connection, *period, changed_since)


def spend(fleet, job_id, host, before, after):
    """Store that a job loses the time around now to its first incident."""
    now = fleet.stage.now
    with fleet.stage.database.writing() as connection:
        if job := jobs.get(connection, job_id):
            cause = fleet.stage.incidents(job_id)[0].id
            lost = accounts.Period(now - before, now + after, "stalled", 1, 8, cause)
            accounts.save(connection, job, {1: {host: 2, "e": 1}}, 0, [lost], now)


def change_something(fleet, chance):
    database, now = fleet.stage.database, fleet.stage.now
    some, host = chance.randint(1, max(1, fleet.launches)), chance.choice("abcd")
    action = chance.choice(["fail"] * 5 + ["account"] * 3 + list(range(6)))
    if action == "fail":
        about = {"name": chance.choice(["llama"] * 3 + ["bert"]), "owner": chance.choice("xy")}
        place = host, "slurm", chance.choice("ew")
        fleet.dies(chance.choice([SEGV, SEGV, ECC]), *place, peer=ENDED, **about)
        spend(fleet, fleet.launches, host, 15, chance.choice([0, 99]))
        return
    if action == "account":
        spend(fleet, some, host, chance.uniform(1, 200), 50)
        return
    if action == 0:
        delete_job(database, some, now)
        return
    with database.writing() as connection:
        if action == 1:
            blame.clear(connection, host, chance.choice(["", "e"]), "", now)
        elif action == 2:
            blame.undo_clearing(connection, host, "")
        elif action == 3:
            blame.record(connection, some, "crash", [])
        elif action == 4:
            incidents.resolve(connection, some, now, recovered=True)
        elif some != fleet.launches and jobs.get(connection, fleet.launches):
            attempts._merge(connection, some, into=fleet.launches)


@pytest.mark.parametrize(("seed", "limit"), [(1, 1000), (3, 5)])
def test_kept_totals_equal_fresh_ones_after_any_change(fleet, monkeypatch, seed, limit):
    monkeypatch.setattr(recent_blames, "MAX_BLAMES", limit)
    monkeypatch.setattr(hours, "_MOST_OUTDATED", limit)
    monkeypatch.setattr(hours, "_BLAMES_BEFORE", 60)
    database, chance = fleet.stage.database, random.Random(seed)
    counts, ledger = Kept(hosts.HostCounts), Kept(partial(hours.Ledger, False))
    seen = set()
    for _ in range(60):
        change_something(fleet, chance)
        until = fleet.stage.now - chance.choice([0] * 9 + [70])
        since = until - chance.choice([300] * 8 + [100, 900])
        with database.reading() as connection:
            culprits = hosts.culprits(connection, since)
            totals = hours.between(connection, since, until, False)

        assert ask(counts, database, "culprits", since) == culprits
        assert ask(ledger, database, "between", since, until) == totals
        seen |= {"excused" for host in culprits.hosts if host.suspect_jobs < host.jobs}
        seen |= {"costly host" for host in totals.by["host"] if host.lost}
    assert seen == {"excused", "costly host"}


def test_a_later_request_reads_only_the_blames_and_accounts_that_changed(fleet, monkeypatch):
    read = []

    def fail(host):
        fleet.dies(SEGV, host, peer=ENDED)
        spend(fleet, fleet.launches, host, 10, 0)
        fleet.stage.wait(100)  # Its incident has settled.
        assert len(fleet.hosts()["items"]) == fleet.launches
        assert len(fleet.client.get("/api/v1/goodput").json()["by"]["job"]) == fleet.launches

    def noting(function):
        return lambda *given: read.append(len(found := function(*given))) or found

    for host in "abc":
        fail(host)
    monkeypatch.setattr(recent_blames, "_load", noting(recent_blames._load))
    monkeypatch.setattr(accounts, "active", noting(accounts.active))

    fail("d")

    assert read == [1, 1, 1]
    spend(fleet, 1, "a", 450, 0)
    assert fleet.client.get("/api/v1/goodput").json()["by"]["job"][0]["lost"] == 1
    assert read[3:] == [0, 1]


def test_a_tally_is_made_anew_after_an_error_a_clock_step_or_a_day_and_if_it_is_large(monkeypatch):
    clocks = {"time": 1e9, "monotonic": 5.0}
    monkeypatch.setattr(
        kept, "time", SimpleNamespace(**{n: partial(clocks.get, n) for n in clocks})
    )
    tally = Kept(map(str, itertools.count()).__next__)

    def borrowed(wall=0, monotonic=0):
        clocks["time"] += wall
        clocks["monotonic"] += monotonic
        with tally.borrow() as lent:
            return lent

    # A row may be committed a minute after it was stamped.
    assert [borrowed(), borrowed(9, 9), borrowed(9, 9)] == [("0", 1e9 - n) for n in (60, 60, 51)]
    with pytest.raises(OSError), tally.borrow():
        raise OSError
    assert [borrowed()[0], borrowed(-3600)[0], borrowed(9e4, 9e4)[0]] == ["1", "2", "3"]
    monkeypatch.setattr(kept, "_MOST_ROWS", 0)
    assert [borrowed()[0], borrowed()[0]] == ["3", "4"]


def test_the_periods_that_the_page_offers_do_not_push_each_other_out():
    of = kept.by_period(list)
    first = [of(days) for days in (7, 1, 30, 90)]

    assert [of(days) for days in (7, 1, 30, 90)] == first
    assert of(2) not in first
    assert of(7) not in first
