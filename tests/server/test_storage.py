"""Step records, their rollup, retention and backups."""

import random
import re
import statistics
import sys
import time
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from rankpulse.cli import main
from rankpulse.diagnosis.settings import Settings
from rankpulse.server import create_app
from rankpulse.store.cleanup import retention
from rankpulse.store.cleanup.retention import Retention
from rankpulse.store.metrics import rollup
from rankpulse.store.metrics.statistics import EXACT_MEDIAN_OF, Summary
from rankpulse.store.sql import filesystems
from tests.support.processes import wait_for
from tests.support.reports import csv_rows, items, post, report
from tests.support.server import Server
from tests.support.stage import Stage

DAY = 86400


def steps(*indexes, **metrics):
    return [{"index": n, "step": n, "metrics": metrics or {"loss": n}} for n in indexes]


def prune(database, days_later):
    while retention.prune(database, Retention(), time.time() + days_later * DAY):
        pass


def test_shuffled_and_repeated_reports_store_each_step_once(client):
    chance, size = random.Random(7), 10
    sent = [
        report(rank, first, world={"size": size}, steps=steps(*range(first, first + 6, 2)))
        for rank in range(size)
        for first in range(0, 60, 4)
    ] * 2
    chance.shuffle(sent)
    while sent:
        post(client, *(sent.pop() for _ in range(min(len(sent), chance.randint(1, 30)))))

    for rank in (0, 9):
        assert items(client, f"jobs/1/ranks/{rank}/steps") == steps(*range(0, 62, 2))
    assert {row["finite"] for row in csv_rows(client, "jobs/1/metrics.csv")} == {"10"}


def test_a_summary_is_the_same_however_its_values_arrive():
    chance = random.Random(3)
    for _ in range(300):
        values = [
            chance.choice([chance.gauss(0, 9), 1.0, "NaN"]) for _ in range(chance.randint(1, 9))
        ]
        values.append(chance.random())
        summary, so_far, first = Summary(), [], 0
        while first < len(values):
            part = values[first : first + chance.randint(1, 4)]
            so_far = summary.add(range(first, first + len(part)), part, so_far)
            so_far, first = so_far if len(so_far) > 2 else [], first + len(part)

        finite = [value for value in values if value != "NaN"]
        assert (summary.low, summary.high, summary.count) == (min(finite), max(finite), len(values))
        assert (values[summary.low_rank], values[summary.high_rank]) == (min(finite), max(finite))
        assert summary.median == pytest.approx(statistics.median(finite))
        assert summary.mean == pytest.approx(statistics.mean(finite))


@pytest.mark.parametrize("batch", [1, 8, 500, 16_384])
@pytest.mark.parametrize("order", [sorted, list])
def test_the_median_of_many_ranks_is_close_and_costs_little_to_keep(batch, order):
    values = order(random.Random(5).sample(range(16_384), 16_384))
    summary, so_far = Summary(), []
    for first in range(0, len(values), batch):
        part = values[first : first + batch]
        so_far = summary.add(range(len(part)), part, so_far)
        assert len(so_far) < 1.2 * EXACT_MEDIAN_OF

    assert summary.median == pytest.approx(8192, abs=0.05 * 16_384)


def test_a_new_rank_whose_first_reports_arrive_reordered_is_diagnosed(local_database):
    stage = Stage(local_database)
    stage.report([{}, {}], only=0)
    stage.wait()
    introduction = report(1, 5.0, world={"rendezvous": "a"})
    later = {"process": "a-1", "clock": 6.0, "state": {"exit": {"code": 1, "error": "Error"}}}

    stage.store([later, introduction])
    stage.wait(1)

    assert [each.culprits for each in stage.incidents()] == [[1]]


def test_a_backlog_is_rolled_up_in_short_transactions_and_whole(database):
    stage, client = Stage(database), TestClient(create_app(database, Settings()))
    for first in range(0, 5000, 1000):
        stage.report([{}], steps=steps(*range(first, first + 1000)))

    assert rollup.roll_up(database, 1)
    with database.reading() as connection:
        assert rollup.backlog(connection) == {1: 2}
    assert len(csv_rows(client, "jobs/1/metrics.csv")) == 5000


def overtake(monkeypatch, database, times):
    """Before each of the next writes, roll up world 1's oldest block, as a housekeeper could."""
    writing, overtaken = database.writing, []

    def writing_second(scope):
        if len(overtaken) < times:
            with monkeypatch.context() as patched:
                patched.setattr(database, "writing", writing)
                patched.setattr(rollup, "_MAX_BLOCKS", 1)
                overtaken.append(rollup.roll_up(database, 1))
        return writing()

    monkeypatch.setattr(database, "writing", writing_second)
    return overtaken


def test_a_reply_has_the_newest_steps_though_the_housekeeper_overtakes_it(database, monkeypatch):
    stage, client = Stage(database), TestClient(create_app(database, Settings()))
    for step in range(4):
        stage.report([{}], steps=steps(step))
    overtaken = overtake(monkeypatch, database, times=2)

    rows = csv_rows(client, "jobs/1/metrics.csv")

    assert len(overtaken) == 2
    assert [(int(row["step"]), row["finite"]) for row in rows] == [(n, "1") for n in range(4)]


def test_a_request_that_is_always_overtaken_answers_with_what_there_is(database, monkeypatch):
    stage, client = Stage(database), TestClient(create_app(database, Settings()))
    for step in range(10):
        stage.report([{}], steps=steps(step))
    overtaken = overtake(monkeypatch, database, times=10)

    (loss,) = items(client, "jobs/1/metrics")

    assert (len(overtaken), loss["step"]) == (3, [0, 1, 2])


def test_old_steps_keep_their_summary_and_those_near_an_incident_stay_whole(database):
    stage, client = Stage(database), TestClient(create_app(database, Settings()))
    for rank, loss in enumerate([3, 1, 50, 2, 4]):
        stage.report([{}] * 5, run="calm", only=rank, steps=steps(0, loss=loss))
        rollup.roll_up(database, 1)
    stage.crash(run="broken", steps=steps(0))
    rollup.roll_up(database, 2)

    prune(database, 0.9)
    assert len(items(client, "jobs/1/ranks/2/steps")) == 1

    prune(database, 1.1)
    assert items(client, "jobs/1/ranks/2/steps") == []
    (row,) = csv_rows(client, "jobs/1/metrics.csv")
    assert [row[name] for name in ("low", "median", "high", "high_rank")] == [
        "1.0",
        "3.0",
        "50.0",
        "2",
    ]
    assert items(client, "jobs/2/ranks/0/steps") == steps(0)

    prune(database, 91)
    assert [job["state"] for job in items(client, "jobs")] == ["running"]
    assert "bad batch" in client.get("/incidents/1").text


def test_the_server_prunes_by_itself_as_its_flag_says(processes):
    server = Server(processes, "--keep-detail=0.0001")
    post(server.http, report(steps=steps(1)))

    assert csv_rows(server.http, "jobs/1/metrics.csv")[0]["median"] == "1.0"
    wait_for(lambda: server.steps(0) == [], "the pruning")


def test_a_world_has_a_bounded_number_of_metric_names(client):
    for n in range(6):
        post(client, report(steps=steps(n, **{f"{n}-{m}": 1 for m in range(64)})))

    assert len(csv_rows(client, "jobs/1/metrics.csv")) == rollup.MAX_NAMES


def test_a_backup_of_a_running_server_restores(processes, server, tmp_path, capsys):
    post(server.http, report(steps=steps(1, 2)))
    backup = ["backup", f"--db={tmp_path / 'rankpulse.db'}", str(tmp_path / "copy.db")]

    assert [main(backup), main(backup)] == [0, 1]
    assert main(["backup", f"--db={tmp_path / 'typo.db'}", str(tmp_path / "other.db")]) == 1

    assert "exists already" in capsys.readouterr().err and not (tmp_path / "typo.db").exists()
    assert Server(processes, "--db=copy.db").steps(0) == steps(1, 2)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/home/me/a.db", "nfs4"),
        ("/home/local/a.db", None),
        ("/homely/a.db", None),
        ("/a b/c", "lustre"),
    ],
)
def test_network_filesystems_are_recognised(tmp_path, path, kind):
    (tmp_path / "mounts").write_text(
        "/dev/sda / ext4 rw 0 0\nauto /home autofs rw 0 0\nfiler:/h /home nfs4 rw 0 0\n"
        "/dev/sdb /home/local xfs rw 0 0\nmds:/x /a\\040b lustre rw 0 0\n"
    )

    assert filesystems.network_type(Path(path), tmp_path / "mounts") == kind


def test_sqlite_on_a_network_filesystem_gets_a_warning_with_the_cure(processes):
    script = (
        "import sys, rankpulse.cli, rankpulse.store.sql.filesystems as f;"
        "f.network_type = lambda path: 'nfs4'; sys.exit(rankpulse.cli.main())"
    )
    server = Server(processes, command=[sys.executable, "-c", script])

    assert re.search(r"\(nfs4\).*local disk.*Postgres", server.process.log.read_text())
