"""Measures `rankpulse analyze` on large logs, and on many dumps beside `torchfrtrace`.

python -m benchmarks.analyze
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.postmortem.recorder import Recorder
from tests.support.processes import RANKPULSE, ROOT

LOG_BYTES, LEAST_MB_PER_SECOND, MOST_MB = 10**9, 100, 200
RANKS, ENTRIES, CULPRIT = 1024, 2000, 777
FAILURE = (ROOT / "tests/postmortem/logs/one-rank-behind.log").read_text().partition("\n")[2]
STEP = "[rank0]: 2031-03-04 10:00:00,123 INFO step 1234/50000 | loss: {} | lr: 3.0e-4 | 812 ms\n"
FILLERS = {
    "Training steps": STEP.format(2.345),
    "One endless line": "Epoch 3:  41%|████      | 412/1000 [06:52<09:48, 1.00it/s] ",
    "A NaN on every line": STEP.format("nan"),
    "Nothing but errors": FAILURE,
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str


def measure(command: list[str | Path]) -> Cost:
    with tempfile.TemporaryFile("w+") as output:
        began = time.monotonic()
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - began
        assert status == 0, f"{command} ended with status {status}"
        output.seek(0)
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Cost(seconds, cpu_seconds, usage.ru_maxrss / 1e3, output.read())


def analyze(path: Path, culprit: int) -> Cost:
    cost = measure([*RANKPULSE, "analyze", "--json", path])
    assert json.loads(cost.output)["verdicts"][0]["culprits"] == [culprit], cost.output
    return cost


def logs(folder: Path) -> bool:
    print("| 1 GB log | MB/s | MB/s of CPU time | Memory, MB |\n|---|---|---|---|")
    met = True
    for name, filler in FILLERS.items():
        block = filler.encode() * (10**6 // len(filler))
        with (folder / "job.log").open("wb") as log:
            while log.tell() < LOG_BYTES:
                log.write(block)
            log.write(FAILURE.encode())
        cost = analyze(folder / "job.log", culprit=2)
        wall, cpu = (LOG_BYTES / 1e6 / each for each in (cost.seconds, cost.cpu_seconds))
        print(f"| {name} | {wall:.0f} | {cpu:.0f} | {cost.megabytes:.0f} |", flush=True)
        met &= cpu >= LEAST_MB_PER_SECOND and cost.megabytes < MOST_MB
    return met


def dumps(folder: Path) -> bool:
    groups = {"0": range(RANKS)} | {str(1 + n // 8): range(n, n + 8) for n in range(0, RANKS, 8)}
    for rank in range(RANKS):
        recorder = Recorder(rank, groups)
        for _ in range(ENTRIES // 10 - 1):
            recorder.issue(str(1 + rank // 8), times=9).issue()
        recorder.issue(str(1 + rank // 8), times=9).issue(done=False, times=int(rank != CULPRIT))
        recorder.write(folder)
    print(f"\n| {RANKS:,} dumps | Seconds | CPU seconds | Memory, MB |\n|---|---|---|---|")
    ours = analyze(folder, CULPRIT)
    torchs = measure([Path(sys.executable).with_name("torchfrtrace"), folder])
    for name, cost in (("rankpulse analyze", ours), ("torchfrtrace", torchs)):
        print(f"| `{name}` | {cost.seconds:.1f} | {cost.cpu_seconds:.1f} | {cost.megabytes:,.0f} |")
    return ours.cpu_seconds < torchs.cpu_seconds


def main() -> int:
    met = True
    for benchmark in (logs, dumps):
        with tempfile.TemporaryDirectory() as folder:
            met &= benchmark(Path(folder))
    print("\nEvery target is met." if met else "\nA target is missed.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
