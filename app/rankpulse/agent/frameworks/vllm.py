"""vLLM: each replica is a world. Its own all-reduce is unseen, so forward passes are progress."""

from __future__ import annotations

from typing import Any

from rankpulse.agent import actors, boot, exits, phases
from rankpulse.agent.frameworks import feed
from rankpulse.agent.frameworks.hooks import Hook

_GROUPS = {
    "tp": "tensor parallel",
    "pp": "pipeline parallel",
    "dp": "data parallel",
    "ep": "expert parallel",
    "dcp": "decode context parallel",
    "pcp": "prefill context parallel",
}


def _joining() -> None:
    actors.add_role("vLLM")


def _group_created(self: Any, group_name: str | None) -> None:
    for group in (self.device_group, self.cpu_group) if group_name else ():
        feed.name_group(group, _GROUPS.get(group_name or "", str(group_name)))


def _forward_pass() -> None:
    if boot.rank:
        boot.rank.note_progress()


def _failed(error: BaseException) -> None:
    """The worker catches this and lives on, but its engine never recovers."""
    if isinstance(error, Exception):
        exits.end(error)


_STATE, _WORKER = "vllm.distributed.parallel_state", "vllm.v1.worker.gpu_worker"
HOOKS = (
    Hook(_STATE, "init_distributed_environment", before=_joining),
    Hook(_STATE, "GroupCoordinator.__init__", after=_group_created, uses=("device_group", "tp")),
    Hook(_WORKER, "Worker.execute_model", _forward_pass, failed=_failed, phase="forward pass"),
    Hook(_WORKER, "Worker.sample_tokens", failed=_failed, phase="sampling"),
    Hook(_WORKER, "Worker.compile_or_warm_up_model", phase="compilation"),
    Hook("vllm.v1.engine.core", "EngineCoreProc._process_input_queue", phase=phases.IDLE),
    Hook(
        "vllm.distributed.device_communicators.shm_broadcast",
        "MessageQueue.dequeue",
        phase=phases.IDLE,
    ),
)
