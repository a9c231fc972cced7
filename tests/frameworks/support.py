"""Where the jobs are, and what the tests expect of their verdicts."""

import sys
from pathlib import Path

from tests.support.processes import wait_for

JOBS = Path(__file__).with_name("jobs")
GPU_ONLY = str(Path(sys.prefix, "gpu-only"))
SOURCE_ONLY = str(Path(sys.prefix, "source-only"))


def verdict(processes, server, kind, culprits, *mentions):
    """Wait for the job's one open failure. No other rank may be named once the fault is in."""
    struck = processes.folder / "struck"
    wait_for(lambda: struck.exists() or processes.any_failed(), processes.logs, 240)
    assert struck.exists(), processes.logs()[-8000:]

    def found():
        failures = [each for each in server.failures() if each["resolved_at"] is None]
        for failure in failures:
            if failure["opened_at"] > struck.stat().st_mtime:
                assert set(failure["culprits"]) <= set(culprits), failure["summary"]
            text = str([failure["summary"], failure["evidence"]])
            right = (failure["kind"], failure["culprits"]) == (kind, culprits)
            if right and len(failures) == 1 and all(words in text for words in mentions):
                return failure
        return None

    return wait_for(found, lambda: f"{server.incidents()}\n{processes.logs()[-4000:]}", 60)


def view(server, **query):
    return server.get(f"jobs/{server.job()['id']}/view", **query)


def world_of(server, role):
    return next(each for each in view(server)["worlds"] if each["role"] == role)


def metrics(server, rank=0, **query):
    """A rank's metrics by step."""
    found = {}
    path = f"jobs/{server.job()['id']}/ranks/{rank}/steps"
    for record in server.get(path, limit=1000, **query)["items"]:
        found.setdefault(record["step"], {}).update(record["metrics"])
    return found


def group_labels(server, **query):
    return " ".join(group["label"] for group in view(server, **query)["view"]["groups"])
