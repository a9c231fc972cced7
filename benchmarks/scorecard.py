"""Runs each real torch job of `tests/live` at the default settings, and scores its verdict.

python -m benchmarks.scorecard [NAME...]
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import Popen

from tests.live.cases import FAULTS, HEALTHY, Case, is_right, launch
from tests.support.processes import Processes, wait_for
from tests.support.server import Server

TARGETS = {"crash": 3, "oom": 3, "desync": 5, "stall": 10, "init_hang": 10, "straggler": 60}
ALL_FAULTS = {**FAULTS, "straggler": Case(3, "straggler", [1])}
ALL_HEALTHY = {**HEALTHY, "healthy_minute": 4}


@contextmanager
def running(name: str, ranks: int) -> Iterator[tuple[Processes, Server, Popen[bytes]]]:
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(folder)
        try:
            server = Server(processes)
            yield processes, server, launch(processes, server, name, ranks)
        finally:
            processes.end_all()


def score_fault(name: str, case: Case) -> bool:
    target, blamed = TARGETS[case.kind], set()
    with running(name, case.ranks) as (processes, server, _):
        mark = processes.folder / "struck"
        began = float(wait_for(lambda: mark.exists() and mark.read_text(), "the fault"))
        right = None
        while right is None and time.time() - began < 2 * target + 10:
            time.sleep(0.1)
            incidents = server.incidents()
            blamed |= {rank for incident in incidents for rank in incident["culprits"]}
            right = next((each for each in incidents if is_right(each, case)), None)
        seconds = time.time() - began
    innocent = sorted(blamed - set(case.culprits))
    named = "missed" if right is None else "right" if right["culprits"] else "nobody named"
    named = f"BLAMED {innocent}" if innocent else named
    print(f"| `{name}` | {case.kind} | {named} | {seconds:.1f} | {target} |", flush=True)
    return right is not None and not innocent and seconds <= target


def score_healthy(name: str, ranks: int) -> bool:
    with running(name, ranks) as (_, server, job):
        job.wait(300)
        server.wait_for_state("finished")
        alarms = [incident["summary"] for incident in server.incidents()]
    print(f"| `{name}` | none | {len(alarms)} false alarms | | |", *alarms, flush=True)
    return not alarms


def main(names: list[str]) -> int:
    print("| Job | Fault | Culprit | Seconds | Target |\n|---|---|---|---|---|")
    met = [
        score_fault(name, ALL_FAULTS[name])
        if name in ALL_FAULTS
        else score_healthy(name, ALL_HEALTHY[name])
        for name in names or [*ALL_FAULTS, *ALL_HEALTHY]
    ]
    print(f"\n{sum(met)} of {len(met)} met their target")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
