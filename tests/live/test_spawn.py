from tests.support.processes import RANKPULSE, TORCH_PYTHON, free_port, wait_for
from tests.support.server import Server

SCRIPT = """
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def train(rank):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=sys.argv[1])
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100):
        loss = model(torch.randn(4, 8)).square().mean()
        if (rank, step) == (1, 37):
            continue
        loss.backward()
        optimizer.step()

if __name__ == "__main__":
    mp.spawn(train, nprocs=2)
"""


def test_fsdp_under_spawn_is_one_job_whose_desync_names_the_rank_that_skipped(processes):
    server = Server(processes, "--join-warning=100")
    (processes.folder / "fsdp.py").write_text(SCRIPT)
    run = [*RANKPULSE, "run", f"--server={server.url}", "--"]
    processes.start([*run, TORCH_PYTHON, "fsdp.py", free_port()])

    assert server.wait_for_incident(kind="desync", culprits=[1])["step"] == 37
    wait_for(lambda: server.job()["world_size"] == 2, server.jobs)
    assert [(w["attempt"], w["size"]) for w in server.get("jobs/1/view")["worlds"]] == [(1, 2)]
