"""How long a job goes undiagnosed when the replica that diagnoses it is killed.

python -m benchmarks.takeover
"""

import time

from benchmarks.load import workspace
from tests.support import postgres
from tests.support.processes import RANKPULSE, wait_for
from tests.support.server import Server


def main() -> None:
    with workspace() as processes, postgres.cluster(postgres.find_programs()) as cluster:
        doomed, survivor = (Server(processes, f"--db={cluster.url}/postgres") for _ in range(2))
        for _ in range(2):  # Consecutive jobs go to different replicas.
            processes.start([*RANKPULSE, "simulate", f"--server={survivor.url}", "--ranks=8"])

        def diagnosed_through() -> float:
            jobs = survivor.jobs()
            return min(job["heard_at"] for job in jobs) if len(jobs) == 2 else 0

        for _ in range(3):
            began = time.time()
            wait_for(lambda: diagnosed_through() > began + 3, "both jobs")  # noqa: B023
            doomed.kill()
            killed_at = time.time()
            wait_for(lambda: diagnosed_through() > killed_at, "the takeover", 60, 0.05)  # noqa: B023
            print(f"taken over after {time.time() - killed_at:.1f} s; {survivor.failures()}")
            doomed.start()
        doomed.kill()
        survivor.kill()


if __name__ == "__main__":
    main()
