"""Measures what the agent costs a rank that has 13 groups and takes ten steps a second.

python -m benchmarks.agent_cost
"""

import tempfile

from tests.live.cases import torchrun
from tests.support.processes import RANKPULSE, Processes
from tests.support.server import Server

RANK = """
import threading, time, timeit
import rankpulse, torch, torch.distributed as dist

dist.init_process_group("gloo")
groups = [dist.new_group() for _ in range(12)]
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)

def agent_seconds():
    threads = [t for t in threading.enumerate() if t.name.startswith("rankpulse")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in threads)

began, used = time.monotonic(), agent_seconds()
for step in range(200):
    time.sleep(0.1)
    for group in groups[:4]:
        dist.all_reduce(torch.ones(1), group=group)
    optimizer.step()
print(f"agent's threads: {(agent_seconds() - used) / (time.monotonic() - began):.2%} of a core")
steps = iter(range(10**6))
call = lambda: rankpulse.step(next(steps), loss=1.0, lr=0.1, tokens=2.0)
print(f"step() with three metrics: {min(timeit.repeat(call, number=500, repeat=5)) * 2000:.1f} µs")
dist.destroy_process_group()
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(folder)
        try:
            script = processes.folder / "rank.py"
            script.write_text(RANK)
            run = [*RANKPULSE, "run", f"--server={Server(processes).url}", "--"]
            job = processes.start([*run, *torchrun(1), script])
            job.wait(300)
            print(job.log.read_text())
        finally:
            processes.end_all()


if __name__ == "__main__":
    main()
