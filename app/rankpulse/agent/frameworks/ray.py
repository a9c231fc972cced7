"""Ray: the driver reports and passes its settings on, and actors tell of their exceptions."""

from __future__ import annotations

import os
import sys
from typing import Any

from rankpulse.agent import actors, boot, forwarding, launchers
from rankpulse.agent.frameworks.hooks import Hook

# Passed on by a driver, so that a process of its job that calls `ray.init` is no second one.
_HAS_DRIVER = "RANKPULSE_HAS_DRIVER"
_STARTUP = os.path.join("rankpulse", "agent", "startup")


def _connecting(mode: int, job_config: Any) -> None:
    ray = sys.modules["ray"]
    # Ray's own services and commands connect as drivers too.
    own = launchers.is_launcher() or launchers.entry_point().startswith(ray.__path__[0] + os.sep)
    if mode != ray.SCRIPT_MODE or own or job_config is None:
        return
    settings = forwarding.of_this_launch() | {_HAS_DRIVER: "1"}
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    startup = next((path for path in paths if path.endswith(_STARTUP)), None)
    runtime_env = dict(job_config.runtime_env or {})
    given = dict(runtime_env.get("env_vars") or {})
    if startup:  # The workers' Python may not have rankpulse installed.
        own_paths = given.get("PYTHONPATH", "${PYTHONPATH}")
        given["PYTHONPATH"] = os.pathsep.join([startup, own_paths])
    job_config.set_runtime_env(runtime_env | {"env_vars": settings | given})
    if _HAS_DRIVER not in os.environ and boot.CLAIM not in os.environ:
        boot.drive("driver")


def _disconnecting() -> None:
    """From here on Ray kills the job's actors, which is no fault of theirs."""
    if boot.rank and boot.rank.seat.drives:
        boot.rank.enter_stage("left")


def _calling(method_name: str) -> None:
    if (rank := boot.rank) and rank.seat.drives:
        rank.note_progress()
        if not method_name.startswith("__"):
            actors.last_call = method_name[:100]


def _becoming_actor(result: type) -> None:
    # Any process loads an actor's class when it is handed that actor.
    if actors.actor_id is None and (own := sys.modules["ray"].get_runtime_context().get_actor_id()):
        actors.actor_id, actors.class_name = own, result.__name__


def _raising(cause: BaseException) -> None:
    # Ray also builds these when it receives an error, and they then have no traceback.
    if boot.rank and actors.actor_id and getattr(cause, "__traceback__", None):
        boot.rank.note_raised(cause)


HOOKS = (
    Hook(
        "ray._private.worker",
        "connect",
        before=_connecting,
        uses=("SCRIPT_MODE", "set_runtime_env"),
    ),
    Hook("ray._private.worker", "disconnect", before=_disconnecting, uses=("main_loop",)),
    Hook("ray.actor", "ActorHandle._actor_method_call", before=_calling),
    Hook(
        "ray._private.function_manager",
        "FunctionActorManager.load_actor_class",
        after=_becoming_actor,
        uses=("actor_method_executor",),
    ),
    Hook("ray.exceptions", "RayTaskError.__init__", before=_raising, uses=("cause", "_actor_id")),
)
