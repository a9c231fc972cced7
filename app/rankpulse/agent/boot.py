"""Attaches to an interpreter. It stays idle, with no thread, until the process proves a rank."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING

from rankpulse.agent import guard

if TYPE_CHECKING:
    from rankpulse.agent.identity import Seat
    from rankpulse.agent.rank import Rank

# Set by a rank, so that its children know they are not.
CLAIM = "RANKPULSE_RANK_PID"

attached = False
attached_at = 0.0
rank: Rank | None = None
named_phases: list[list[str]] = []
_forked = False


def attach() -> None:
    global attached, attached_at
    if attached:
        return
    attached, attached_at = True, time.monotonic()
    with guard.harmless():
        from rankpulse.agent import exits, fault_output, identity, torch_hooks

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_forget_parent)
        fault_output.follow_user_calls()
        exits.follow_child_processes()
        if CLAIM not in os.environ and (seat := identity.seat_from_launcher()):
            take_seat(seat, "starting")
        torch_hooks.install()


def take_seat(seat: Seat, stage: str) -> Rank:
    """Start reporting as `seat`, leaving any other seat that this process held."""
    global rank
    from rankpulse.agent import exits
    from rankpulse.agent.rank import Rank

    os.environ.setdefault(CLAIM, str(os.getpid()))
    if rank is not None and rank.seat != seat:
        rank.end({"code": 0})
        rank = None
    if rank is None:
        rank = Rank(seat, stage, attached_at, named_phases)
        exits.follow_interpreter()
    rank.enter_stage(stage)
    return rank


def lone_rank() -> Rank | None:
    """A process that trains with no process group is a job of one rank, unless it is a helper."""
    from rankpulse.agent import identity

    multiprocessing = sys.modules.get("multiprocessing")
    if _forked or CLAIM in os.environ or (multiprocessing and multiprocessing.parent_process()):
        return None
    return take_seat(identity.lone_seat(), "running")


def _forget_parent() -> None:
    global rank, attached_at, _forked
    inherited, rank, attached_at, _forked = rank, None, time.monotonic(), True
    if inherited is not None:
        with guard.harmless():
            inherited.disown()
