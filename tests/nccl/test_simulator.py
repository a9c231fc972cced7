"""Holds the simulator's reports against those of the same job on torch's real NCCL backend."""

import json
import time

import pytest

from rankpulse.agent.transport.briefs import Abridger
from rankpulse.agent.transport.outcomes import Answer
from rankpulse.simulator.hosts import hosts_of
from rankpulse.simulator.job import SimulatedJob
from rankpulse.simulator.layout import Layout
from rankpulse.simulator.scenario import Scenario
from tests.nccl import versions
from tests.support.processes import wait_for
from tests.support.proxy import recording

RANK = 5  # It waits for the culprit, rank 0, through other ranks.
# The stand-in has no NVML, and computes no finite values. Windows of waiting take 40 s to fill.
ONLY_SIMULATED = {"gpu", "memory", "waiting", "workers", "simulated", "caller"}
# What depends on this machine, on the backend or on chance.
ONLY_REAL = {"first_bad", "value", "over", "in_a_row", "peak", "pool", "growth", "exact", "blind"}
ONLY_REAL |= {"expected", "phase", "phase_for", "unblocked_for", "pending", "in_collective"}


def size(part):
    return len(json.dumps(part, separators=(",", ":")))


def fields(value, ignored, path=""):
    """Return the path of every key in some JSON, apart from names that the job chooses."""
    if isinstance(value, list | tuple):
        return set().union(*(fields(each, ignored, path) for each in value))
    if not isinstance(value, dict) or path.endswith(("settings", "metrics")):
        return set()
    kept = {f"{path}.{key}": each for key, each in value.items() if key not in ignored}
    return set(kept).union(*(fields(each, ignored, at) for at, each in kept.items()))


def has_read(report):
    return any(group.get("recent") for group in report["state"].get("groups", ()))


def brief_of(report):
    abridger = Abridger()
    abridger.take(Answer([], details_interval=0))
    return abridger.batch([{key: report[key] for key in ("process", "clock", "started", "state")}])


def parts_of(healthy, stopped, **others):
    states = {"healthy": healthy["state"], "stopped": stopped["state"]}
    return states | {"brief": brief_of(healthy), "brief in a stop": brief_of(stopped), **others}


def real_parts(processes, rig, server):
    with recording(server, is_old=True) as proxy:  # So that the witness sends whole reports.
        job = rig.launch(proxy, "megatron.train", 8)

        def latest(fits):
            assert job.poll() is None, processes.logs()
            reports = [report for body in list(proxy.bodies) for report in body["reports"]]
            own = {r["process"] for r in reports if r.get("identity", {}).get("rank") == RANK}
            return next((r for r in reversed(reports) if r["process"] in own and fits(r)), None)

        def wait(fits):
            return wait_for(lambda: latest(fits), processes.logs, 300)

        def trains(report):
            state = report["state"]
            is_checked = len(state.get("replicas", [{"checks": ()}])[0]["checks"]) > 2
            return is_checked and state["still"] < 1 and not has_read(report)

        profile, healthy = wait(lambda report: "profile" in report)["profile"], wait(trains)
        (processes.folder / "stall").touch()
        server.wait_for_incident(kind="stall", culprits=[0])
        stopped = wait(lambda report: has_read(report) and report["state"]["still"] > 5)
        others = {name: latest(lambda r, n=name: n in r)[name] for name in ("identity", "stacks")}
        return parts_of(healthy, stopped, profile=profile, **others)


def simulated_parts():
    job, began = SimulatedJob(Scenario(Layout(2, 2, 2), fault="stall", after=300)), time.monotonic()
    rank = list(hosts_of(job, began, skipped=200)[0].ranks.values())[RANK]
    healthy = rank.report(began + 299, None)
    state, stacks = job.sample(RANK, 308, asked=True)
    stopped = {**healthy, "state": rank.outbox.report(state, healthy["identity"])["state"]}
    others = {name: healthy[name] for name in ("identity", "profile")}
    return parts_of(healthy, stopped, stacks=stacks, **others)


@pytest.mark.parametrize("torch_version", versions.chosen()[:1], indirect=True)
def test_simulated_reports_have_the_fields_and_sizes_of_real_ones(processes, rig, server):
    real, simulated = real_parts(processes, rig, server), simulated_parts()

    for name in ("healthy", "stopped", "identity", "stacks", "profile"):
        ignored = (ONLY_REAL - ({"pending"} if name == "stopped" else set())) | ONLY_SIMULATED
        ignored -= {"gpu"} if name == "identity" else set()
        assert fields(simulated[name], ignored) == fields(real[name], ignored), name
    sizes = {name: (size(simulated[name]), size(part)) for name, part in real.items()}
    print(sizes)
    # These depend on the length of this machine's paths, and on what the samples happen to meet.
    leeway = {"stacks": (0.7, 1.5), "profile": (0.3, 4)}
    for name, (ours, theirs) in sizes.items():
        low, high = leeway.get(name, (0.85, 1.35))
        assert low < ours / theirs < high, (name, sizes)
