"""Works out what each rank of a simulated job would report at a given moment."""

from __future__ import annotations

import math
import os
from typing import cast

import msgspec

from rankpulse.diagnosis.kinds import KINDS
from rankpulse.report import schema
from rankpulse.report.limits import STILL_AFTER
from rankpulse.report.payload import Identity, State, Thread
from rankpulse.report.vocabulary import CHECKPOINT_SAVE, DATA_LOADING
from rankpulse.simulator import groups, stacks
from rankpulse.simulator.execution import run_until_stuck
from rankpulse.simulator.health import Health
from rankpulse.simulator.layout import GPUS_PER_HOST, Call
from rankpulse.simulator.scenario import Scenario

# The faults under which steps go on. None is a healthy job.
_KEEPS_TRAINING = (None, *(kind for kind, traits in KINDS.items() if not traits.is_failure))
_VERSIONS = {"python": "3.12.7", "torch": "2.13.0", "cuda": "13.0", "nccl": "2.28.9"}
_SETTINGS = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "GLOO_SOCKET_IFNAME": "ib0",
    "NCCL_DEBUG": "WARN",
    "NCCL_IB_HCA": "mlx5_0,mlx5_1,mlx5_2,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_7",
    "NCCL_SOCKET_IFNAME": "ib0",
    "TORCH_FR_DUMP_TEMP_FILE": "/workspace/dumps/trace_",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
}
# The fields of an identity that an agent sends even though they are empty.
_UNSET: dict[str, object] = dict.fromkeys(
    ["host_kind", "wrapper_pid", "wrapper_script", "actor", "raised"]
)
_UNSET |= {"cluster": "", "pod": "", "thresholds": {}, "gaps": [], "links": {}}
_OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.50 GiB."


class SimulatedJob:
    """The ranks of a scenario. Their states depend only on the seconds since the job began."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.run = scenario, os.urandom(12).hex()
        self.health = Health(scenario)
        self.stops_after = math.inf if scenario.fault in _KEEPS_TRAINING else scenario.after
        layout, culprit = scenario.layout, scenario.culprit
        self._groups = [layout.groups(rank) for rank in range(layout.size)]
        self._programs = [layout.step(rank) for rank in range(layout.size)]
        # The ranks that the fault itself holds up.
        self.stopped = set(range(layout.size)) if scenario.everywhere else {culprit}
        if scenario.fault == "lost":
            host = culprit - culprit % GPUS_PER_HOST
            self.stopped = set(range(host, min(host + GPUS_PER_HOST, layout.size)))
        self._position = self._fault_position()
        if scenario.fault == "desync":
            program = self._programs[culprit]
            program[self._position] = program[self._position]._replace(op="BROADCAST")
        # A stuck device lets the others finish the operation, and only then holds them up.
        stop = self._position + 1 if scenario.fault == "device" else self._position
        self._finished = run_until_stuck(
            self._programs,
            self._groups,
            lambda rank, at: scenario.fault == "desync" or rank not in self.stopped or at < stop,
        )
        if scenario.fault == "device":
            self._finished[culprit] = self._position
        self._keys = [{kind: group.key for kind, group in its.items()} for its in self._groups]
        alike: dict[tuple[Call, ...], tuple[Call, ...]] = {}
        relative = (_counted_from(rank, program) for rank, program in enumerate(self._programs))
        self._calls = [alike.setdefault(calls, calls) for calls in relative]
        self._described: dict[str, object] = {}  # Each group as an identity lists it, by its key.

    def identity(self, rank: int) -> schema.Identity:
        """Return `describe(rank)` as the server decodes it."""
        return msgspec.convert(self.describe(rank), schema.Identity)

    def state(
        self, rank: int, elapsed: float, asked: bool
    ) -> tuple[schema.State, list[schema.Thread]] | None:
        """Return what `sample` does, as the server decodes it."""
        seen = self.sample(rank, elapsed, asked)
        return seen and (
            msgspec.convert(seen[0], schema.State),
            msgspec.convert(seen[1], list[schema.Thread]),
        )

    def describe(self, rank: int) -> Identity:
        """Return a rank's identity, with as many fields as an agent sends."""
        scenario, local = self.scenario, rank % GPUS_PER_HOST
        job = schema.JobIdentity(scenario.name, self.run, "simulator", simulated=True)
        for group in self._groups[rank].values():
            if group.key not in self._described:
                self._described[group.key] = msgspec.to_builtins(group)
        identity = {
            "job": msgspec.structs.asdict(job),
            "world": msgspec.structs.asdict(schema.WorldIdentity(self.run, scenario.layout.size)),
            "rank": rank,
            "host": f"sim-{rank // GPUS_PER_HOST:04d}",
            "pid": 4000 + local,
            "device": f"cuda:{local}",
            "gpu": f"GPU-{rank:08x}-5151-4151-a151-{self.run[:12]}",
            "versions": _VERSIONS,
            "settings": _SETTINGS,
            "witnessed": True,
            "groups": [self._described[key] for key in self._keys[rank].values()],
        }
        return cast("Identity", _UNSET | identity)

    def step_at(self, elapsed: float) -> int:
        """Return the step after `elapsed` seconds. It stays the same once a fault halts the job."""
        return self.health.step_at(min(elapsed, self.stops_after))

    def sample(self, rank: int, elapsed: float, asked: bool) -> tuple[State, list[Thread]] | None:
        """Return a rank's state and stacks after `elapsed` seconds, or None if it is silent.

        `asked` is whether the server has asked the rank to read its operations.
        """
        scenario, step = self.scenario, self.step_at(elapsed)
        has_stopped, still = elapsed >= self.stops_after, 0.0
        absent = rank in self.stopped and scenario.fault not in ("desync", "comm_hang", "device")
        finished = issued = 0
        if has_stopped:
            if scenario.fault == "lost" and absent:
                return None
            ahead = 0 if absent else 1 if scenario.blocking_wait else 1 + scenario.run_ahead
            finished, still = self._finished[rank], round(elapsed - self.stops_after, 2)
            issued = min(finished + ahead, len(self._calls[rank]))
        is_still = still >= STILL_AFTER
        has_read = asked and is_still and issued > finished
        moment = groups.Moment(step, finished, issued, is_still, has_read, scenario.blocking_wait)
        about = self._keys[rank], rank, self._calls[rank], moment, still, round(elapsed, 2)
        state: State = {
            "stage": "running",
            "still": still,
            "motionless": still,
            "groups": groups.states(*about),
            "unplaced_work": False,
            "new_groups": len(self._keys[rank]) * scenario.layout.data,
            "pipeline_stage": str(rank * scenario.layout.pipeline // scenario.layout.size),
            **self.health.readings(rank, step, elapsed),
        }
        if not has_stopped:
            return state, []
        if absent:
            return state, self._describe_culprit(state, still)
        state |= {"activity": "busy", "thread_in": "device"}  # A rank that waits for NCCL spins.
        if scenario.blocking_wait:
            state["in_collective"] = True
        if scenario.fault == "desync" and rank == scenario.culprit:
            return state, stacks.STRAY
        return state, stacks.BLOCKING if scenario.blocking_wait else stacks.RUNNING_AHEAD

    def _fault_position(self) -> int:
        """Return the index of the culprit's call at which the fault happens.

        A fault inside a collective needs one that has other members.
        """
        scenario = self.scenario
        program, groups = self._programs[scenario.culprit], self._groups[scenario.culprit]
        shared = [
            position
            for position, call in enumerate(program)
            if call.peer is None and call.op != "COALESCED" and groups[call.group].size > 1
        ]
        if scenario.fault == "device":  # The step's last call would leave nobody waiting.
            shared = shared[:-1] or shared
        if scenario.fault in ("desync", "comm_hang", "device") and shared:
            return shared[scenario.position % len(shared)]
        return scenario.position % len(program)

    def _describe_culprit(self, state: State, still: float) -> list[Thread]:
        """Put the fault into the state of a rank that is before its call. Return its stacks."""
        fault = self.scenario.fault
        state |= {"activity": "blocked", "thread_in": "other"}
        if fault == "gil":
            state["frozen"] = {
                "why": "gil",
                "seconds": still,
                "stack_taken": True,
                "worked_ago": None,
            }
            state["still"] = state["motionless"] = 0
        elif fault == "crash":
            state["exit"] = {"signal": "SIGBUS", "stack_taken": True}
        elif fault == "oom":
            state["exit"] = {"error": _OUT_OF_MEMORY, "stack_taken": True}
        if fault in ("gil", "oom"):
            return stacks.COMPUTING
        state["phase"] = DATA_LOADING if fault == "stall" else CHECKPOINT_SAVE
        state["phase_for"] = still
        return stacks.LOADING if fault == "stall" else stacks.SAVING


def _counted_from(rank: int, program: list[Call]) -> tuple[Call, ...]:
    """Return a rank's calls with their peers counted from it, so that a stage's are equal."""
    return tuple(
        call
        if call.peer is None
        else call._replace(source=call.peer - rank)
        if call.to is None
        else call._replace(to=call.peer - rank)
        for call in program
    )
