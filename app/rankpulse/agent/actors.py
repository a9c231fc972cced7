"""This process's part in a job of several worlds. The frameworks' hooks fill it in."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence

from rankpulse.agent import phases

_ACTOR_ID = re.compile(r"actor_id(?:=|: )([0-9a-f]{32})")
# Where an actor's main thread and its event loop wait for the next call.
_BETWEEN_CALLS = {("worker.py", "main_loop"), ("selectors.py", "select"), ("threading.py", "run")}
_IN_A_CALL = "actor_method_executor"

actor_id: str | None = None
class_name = ""
roles: list[str] = []  # Models can share their processes.
last_call = ""  # The actor method that this process called last.


def role() -> str:
    return (os.environ.get("RANKPULSE_ROLE") or " + ".join(roles) or class_name)[:100]


def add_role(name: str) -> None:
    if name not in roles:
        roles.append(name)


def phase(stack: Sequence[tuple[str, int, str]]) -> str | None:
    """What Ray shows of a stack: an actor with nothing to do, or a driver that awaits a call."""
    if not stack:
        return None
    file, _, function = stack[-1]
    waits = actor_id and (os.path.basename(file), function) in _BETWEEN_CALLS
    if waits and not _runs_a_call(function for _, _, function in stack):
        return phases.IDLE
    return last_call if last_call and "/ray/" in file and function != "main_loop" else None


def working_thread() -> int | None:
    """The thread that runs a call. An actor with `max_concurrency` has a pool of them."""
    from rankpulse.agent import stacks

    for thread, frame in sys._current_frames().items():
        if _runs_a_call(function for _, _, function in stacks.places(frame)):
            return thread
    return None


def origin(error: BaseException) -> tuple[str | None, BaseException]:
    """The actor that Ray passed an error on from, if it did, and the error as it was raised."""
    exceptions = sys.modules.get("ray.exceptions")
    if exceptions is None or not isinstance(error, exceptions.RayError):
        return None, error
    named = _ACTOR_ID.findall(str(error))  # Outermost first, when actors call actors.
    while isinstance(error, exceptions.RayTaskError):
        error = error.cause
    return named[-1] if named else None, error


def _runs_a_call(functions: Iterable[str]) -> bool:
    return _IN_A_CALL in functions
