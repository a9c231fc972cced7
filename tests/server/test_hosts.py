"""Which faults count against a node, what the list for `--exclude` holds, and clearing a host."""

import time

import pytest
from sqlalchemy import func, update

from rankpulse.access.policy import scope_needed
from rankpulse.store import blame, recent_blames
from rankpulse.store.sql.schema import blames, incidents
from tests.support.fleet import ECC, SEGV, Fleet
from tests.support.reports import report

ASSERT = {"code": 1, "error": "RuntimeError: CUDA error: device-side assert triggered"}
WAITING = {"key": "g", "seq": 12, "still": 400, "pending": {"op": "ALLREDUCE", "seq": 12}}


@pytest.fixture
def fleet(database):
    return Fleet(database)


def test_only_a_fault_that_a_node_can_cause_counts_against_it(fleet):
    def error(text):
        return {"exit": {"code": 1, "error": text}}

    def hangs(**state):
        return {"still": 400, "motionless": 400, "groups": [{"key": "g", "seq": 11}], **state}

    cases = [  # The culprit's state, the reason on the list, and whether a requeue avoids the node.
        ({"exit": SEGV}, "died of SIGSEGV", True),
        ({"exit": {}}, "killed, signal unknown", True),
        ({"exit": ECC}, "uncorrectable ECC error encountered", True),
        ({"exit": SEGV, "gpu": {"lost": True}}, "NVML reported a GPU fault", True),
        ({"exit": ASSERT}, None, False),
        ({"exit": {"signal": "SIGABRT", "output": ASSERT["error"]}}, None, False),
        ({"exit": {"signal": "SIGKILL", "host_oom": True}}, None, False),
        (error("RuntimeError: CUDA error: invalid device ordinal"), None, False),
        (error("torch.OutOfMemoryError: CUDA out of memory"), None, False),
        (error("KeyError: 'label'"), None, False),
        (hangs(frozen={"why": "disk", "seconds": 400}), "froze in uninterruptible I/O", True),
        (hangs(frozen={"why": "stopped", "seconds": 400}), None, True),
        (hangs(thread_in="device"), "a GPU did not finish its work", True),
        (hangs(frozen={"why": "disk", "seconds": 400}, phase="checkpoint save"), None, False),
        (hangs(), None, False),
    ]
    for number, (state, reason, avoided) in enumerate(cases, 1):
        peer = None if "exit" in state else {"still": 400, "groups": [WAITING]}
        fleet.play(state, f"n{number}", peer=peer)

        assert any(each.culprits == [1] for each in fleet.stage.incidents(number)), state
        found = fleet.hosts(min_jobs=1)
        reasons = [r for h in found["items"] if h["name"] == f"n{number}" for r in h["reasons"]]
        assert reasons == ([reason] if reason else []), state
        assert (f"n{number}" in found["exclude"].split(",")) == bool(reason), state
        assert fleet.at_fault(number) == [f"n{number}"] * avoided, state


def test_only_names_that_slurm_knows_are_listed_and_each_host_once(fleet):
    fleet.dies(SEGV, "gpu09")
    fleet.dies(SEGV, "gpu09.cluster.org", "machine", "")
    fleet.dies(SEGV, "gpu10.cluster.org", times=2)
    for name, kind in [("a-0", "container"), ("k1", "kubernetes"), ("laptop", "machine")]:
        fleet.dies(SEGV, name, kind, "", times=2)

    found = fleet.hosts()

    assert found["exclude"] == "gpu09,gpu10.cluster.org"
    assert [(host["name"], host["jobs"]) for host in found["items"]] == [
        (name, 2) for name in ("a-0", "gpu09", "gpu10", "k1", "laptop")
    ]
    assert (fleet.at_fault(3), fleet.at_fault(5)) == (["gpu10.cluster.org"], [])


def test_clusters_are_kept_apart(fleet):
    for host, cluster in [("a", "east"), ("a", "west"), ("b", "west"), ("b", "west")]:
        fleet.dies(SEGV, host, "slurm", cluster)

    assert fleet.hosts()["exclude_by_cluster"] == {"east": "", "west": "b"}
    assert [fleet.hosts(cluster=each)["exclude"] for each in ("", "east", "west")] == ["", "", "b"]
    assert "--exclude=b<" in fleet.client.get("/hosts").text


def test_a_crash_that_follows_its_job_from_node_to_node_is_a_bug(fleet):
    for end, prefix in ((SEGV, "bug"), (ECC, "ecc")):
        for number in (1, 1, 2, 3):
            fleet.dies(end, f"{prefix}{number}", name="llama")
    assert fleet.hosts()["exclude"] == "ecc1"

    fleet.dies(SEGV, "bug1", name="llama")  # Now most of them were on one node.
    assert fleet.hosts()["exclude"] == "bug1,ecc1"


def test_a_run_is_one_job_and_only_its_latest_failure_says_what_to_avoid(fleet):
    for host in ("a", "a", "b"):
        fleet.dies(SEGV, host, launch="one")
    assert (fleet.hosts()["items"][0]["incidents"], fleet.hosts()["exclude"]) == (2, "")
    assert fleet.at_fault() == ["b"]

    fleet.dies(ASSERT, "c", launch="one")
    assert fleet.at_fault() == []


def test_rows_of_the_last_release_are_judged_by_what_they_hold(fleet):
    for name in ("gpu09", "gpu09", "algo-1", "algo-1", "x-worker-3", "x-worker-3"):
        fleet.dies(SEGV, name, None, "")
    fleet.dies(SEGV, "sweep-0", None, "", times=2, scheduler_id="ml/sweep")
    fleet.dies(SEGV, "hpc-worker-1", None, "", times=2, scheduler_id="81")
    fleet.dies(ECC, "healthy", None, "", times=2)
    with fleet.stage.database.writing() as connection:
        connection.execute(update(blames).values(reason=None))
        connection.execute(update(blames).where(blames.c.incident_id == 1).values(host="gpu09.org"))
        errors = "uncorrectable ECC error encountered", "invalid device ordinal"
        connection.execute(
            update(incidents).values(verdict=func.replace(incidents.c.verdict, *errors))
        )

    assert fleet.hosts()["exclude"] == "gpu09,hpc-worker-1"


def test_a_cleared_host_counts_only_its_later_faults(fleet):
    fleet.dies(SEGV, times=2)
    fleet.dies(SEGV, "gpu09", "slurm", "west", times=2)
    path = "/api/v1/hosts/gpu09.cluster.org/cleared?cluster=east"

    fleet.client.put(f"{path}&note=<new GPU>").raise_for_status()
    assert fleet.hosts()["exclude_by_cluster"] == {"west": "gpu09"}
    assert "&lt;new GPU&gt;" in fleet.client.get("/hosts").text

    fleet.stage.now = time.time()
    fleet.dies(SEGV)
    assert [host["jobs"] for host in fleet.hosts(cluster="east")["items"]] == [1]

    assert [fleet.client.delete(path).status_code for _ in range(2)] == [204, 404]
    assert fleet.hosts(cluster="east")["exclude"] == "gpu09"
    assert fleet.client.put("/api/v1/hosts/gpu9/cleared").status_code == 404
    assert scope_needed("PUT", path) == "admin"


def test_a_ranks_page_shows_its_node_pod_and_memory(fleet):
    place = {"host": "node-7", "host_kind": "kubernetes", "pod": "llama-worker-3"}
    memory = {"used": 3 << 30, "limit": 4 << 30}
    fleet.stage.store([report(identity=place, state={"memory": memory})])

    page = fleet.client.get("/jobs/1/ranks/0").text

    assert all(words in page for words in ("node-7", "llama-worker-3", "75% of its limit"))


def test_a_period_with_more_blames_than_are_counted_says_so(fleet, monkeypatch):
    monkeypatch.setattr(recent_blames, "MAX_BLAMES", 2)
    fleet.dies(SEGV, times=2)
    assert fleet.hosts()["counted_since"] is None
    assert "too many incidents" not in fleet.client.get("/hosts").text

    fleet.dies(SEGV)

    second = fleet.client.get("/api/v1/incidents/2").json()
    assert fleet.hosts()["counted_since"] == second["opened_at"]
    assert fleet.hosts()["items"][0]["latest"] == [3, 2]
    assert "too many incidents" in fleet.client.get("/hosts").text


def test_each_node_is_spelled_as_its_agent_did_however_many_there_are(fleet, monkeypatch):
    monkeypatch.setattr(blame, "_IDS_AT_ONCE", 2)
    monkeypatch.setattr(recent_blames, "_ROWS_AT_ONCE", 2)
    for host in ("a.old", "a.new", "b.org", "c", "d.org", "e.net"):
        fleet.dies(SEGV, host)

    assert fleet.hosts(min_jobs=1)["exclude"] == "a.new,b.org,c,d.org,e.net"


def test_half_of_a_jobs_faults_on_one_node_still_follow_the_job(fleet):
    held = recent_blames.RecentBlames()

    def at_fault():
        with fleet.stage.database.reading() as connection:
            held.update(connection, 0, 0)
        return {number: found for number in range(9) if (found := held.at_fault(number))}

    for host in "aab":
        fleet.dies(SEGV, host, name="llama")
    assert at_fault() == {1: {"a"}, 2: {"a"}, 3: {"b"}}

    fleet.dies(SEGV, "c", name="llama")
    assert at_fault() == {}

    fleet.dies(SEGV, "a", name="llama")
    assert at_fault() == {1: {"a"}, 2: {"a"}, 5: {"a"}}
