"""An RL loop on Ray: an actor world, a critic world, and a generator with no process group."""

import os
import signal
import socket
import sys
from datetime import timedelta

import faults
import ray


class Trainer:
    def join(self, rank, port, timeout):
        import torch
        import torch.distributed as dist

        address = f"tcp://127.0.0.1:{port}"
        dist.init_process_group("gloo", address, rank=rank, world_size=2)
        group = dist.new_group(timeout=timedelta(seconds=timeout)) if timeout else None
        layer = torch.nn.Linear(4, 4)
        self.model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def update(self, fault=None):
        self.score_batch(fault)
        self.model(self.model.module.weight.detach()).sum().backward()
        self.optimizer.step()

    def score_batch(self, fault):
        if fault == "hang":
            faults.hang()
        elif fault == "segfault":
            faults.segfault()
        elif fault == "kill":
            faults.strike()
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "raise":
            faults.strike()
            raise ValueError("reward 7 is out of range")


@ray.remote(num_cpus=0)
class Actor(Trainer):
    async def ready(self):
        """With a coroutine, Ray runs every method on an event loop."""


@ray.remote(num_cpus=0, max_concurrency=2)
class Critic(Trainer):
    pass


@ray.remote(num_cpus=0)
class Generator:
    def play(self, until=None):
        if until:
            faults.wait_for_file(until)

    def grade(self):
        faults.hang()


def start_world(kind, timeout=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = [kind.remote() for _ in range(2)]
    ray.get([each.join.remote(rank, port, timeout) for rank, each in enumerate(ranks)])
    return ranks


def update(world, fault=None):
    return [world[0].update.remote(), world[1].update.remote(fault)]


def rollout(generator):
    ray.get(generator.play.remote("generated"))


def main(scenario):
    ray.init(os.environ.get("RAY_ADDRESS"), runtime_env={"env_vars": {"MINE": "kept"}})
    assert ray.get(ray.remote(num_cpus=0)(lambda: os.environ["MINE"]).remote()) == "kept"
    actor, generator = start_world(Actor), Generator.remote()
    critic = start_world(Critic, 15 if scenario == "unheard" else None)
    for _ in range(5):
        ray.get(generator.play.remote())
        ray.get(update(actor) + update(critic))
    if scenario == "healthy":
        rollout(generator)
        try:
            ray.get(critic[1].score_batch.remote("raise"))
        except ValueError:
            ray.get(update(critic))
        for each in critic:
            ray.kill(each)
        faults.wait_for_file("release")
        ray.get(update(actor))
    elif scenario == "grader":
        ray.get(generator.grade.remote())
    elif scenario == "unheard":
        ray.get(update(critic, "raise")[0])
    elif scenario == "raise":
        done, _ = ray.wait(update(actor, "raise"))
        ray.get(done)
    else:
        try:
            ray.get(update(critic, scenario))
        finally:
            ray.shutdown()


main(sys.argv[1])
