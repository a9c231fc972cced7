"""What the training thread is doing: its phase, and whether it works or is motionless.

A rank is still while no step or counter changes. It is motionless while its stack does not change
either, and none of its threads or child processes works. That tells a slow checkpoint from a stuck
one.
"""

from __future__ import annotations

import os
import sys
import threading
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING

from rankpulse.agent import guard
from rankpulse.agent.identity import actors
from rankpulse.agent.progress import spinning
from rankpulse.agent.progress.named_phases import NamedPhases
from rankpulse.agent.progress.work import WorkMeter
from rankpulse.agent.stacks import phases, python_stack
from rankpulse.agent.stacks.native_stack import NativeStacks
from rankpulse.agent.waits import file_locks, follow
from rankpulse.agent.waits.frames import InnerCalls
from rankpulse.common import procfs
from rankpulse.report.limits import LONGEST_INTERVAL, STILL_AFTER
from rankpulse.report.vocabulary import IDLE

if TYPE_CHECKING:
    from rankpulse.report.payload import State, ThreadIn

_SHELL_LOOPS = {("kernelapp.py", "start"), ("ipapp.py", "start")}  # Of Jupyter and IPython.
_POLL_GAP = 2 * LONGEST_INTERVAL  # A wait that goes unseen for less than this is the same wait.
_LOCKS_SPACING = 3.0  # Seconds between two readings of the locks that a still rank holds.
_THREAD_STATES = {"R": "busy", "S": "blocked", "D": "disk"}


class Activity:
    """Samples the training thread from the agent's thread.

    `thread` is the training thread. `working_thread` is the one whose stack is in `stack`: the
    same, unless that is idle while another thread does a framework's work. `chain` is
    what that thread waited for at the last report.
    """

    def __init__(self, named_phases: NamedPhases) -> None:
        self.follow_this_thread()
        self.stack: list[python_stack.Location] = []
        self._named_phases = named_phases
        self._phase: str | None = None
        self._named: str | None = None  # The job's own name for its phase at the last sample.
        self._phase_since = 0.0
        self._worked_at = 0.0
        self._work = WorkMeter()
        self.chain = follow.Chain()
        # What it last waited for, since when, and when that was last seen.
        self._awaited: tuple[object, float, float] = None, 0.0, 0.0
        self._locks: list[str] = []
        self._locks_read_at = -_LOCKS_SPACING
        self._native_stacks = NativeStacks(os.getpid())
        self._thread_in: ThreadIn | None = None  # Known only while the rank is still.

    def follow_this_thread(self) -> None:
        """Take the calling thread for the training thread."""
        self.thread, self._native_thread = threading.get_ident(), threading.get_native_id()
        self.working_thread = self.thread

    def sample(self, now: float, training: bool) -> None:
        """Read the stack and work out the phase. A phase that the job has named comes first.

        `training` is whether the rank has taken a step.
        """
        frame = sys._current_frames().get(self.thread)
        if frame is None:  # The thread that joined the world has ended.
            main = threading.main_thread()
            self.thread, self._native_thread = main.ident or 0, main.native_id or 0
        stack = python_stack.locations(frame)
        between_calls = actors.actor_id and (not stack or actors.phase(stack) == IDLE)
        if between_calls and (working := actors.working_thread()):
            self.thread, stack = working, python_stack.locations(sys._current_frames().get(working))
            self._native_thread = getattr(_thread(working), "native_id", None) or 0
        self.working_thread, phase = self.thread, _phase_of(stack, training)
        if phase == IDLE and (helper := _at_work()):
            self.working_thread, stack = helper
            phase = _phase_of(stack, training)
        if stack != self.stack:
            self.stack, self._worked_at = stack, now
        self._named = self._named_phases.latest
        if self._named is not None:
            phase = self._named
        if phase != self._phase:
            self._phase, self._phase_since = phase, now

    @property
    def idle(self) -> bool:
        return self._phase == IDLE

    @property
    def is_blocked(self) -> bool:
        """Whether the thread was last seen waiting for other ranks or for its device."""
        return self._thread_in in ("device", "torch") or python_stack.in_collective(self.stack)

    def waits_for_peers(self) -> bool:
        """Return whether the thread may be waiting for other ranks or its device, looking anew."""
        return python_stack.in_collective(self.stack) or self.where_now() not in ("other", None)

    def where_now(self) -> ThreadIn | None:
        """Return where the thread is by its native stack, or None if that is unknown."""
        return self._locate(self.working_thread)

    def is_on_a_cpu(self) -> bool:
        """Return whether the thread runs at this instant. This keeps the GIL, and reads no file."""
        before = procfs.cpu_seconds(self._native_thread, of_thread=True)
        return procfs.cpu_seconds(self._native_thread, of_thread=True) > before

    def sign_of_life(self, now: float, moved_at: float) -> State:
        """Return what a witness needs, should the rank freeze before its next report."""
        state: State = {"still": round(now - moved_at, 2), "phase": self._phase}
        if (named := self._named_phases.latest) != self._named:
            state |= {"phase": named, "phase_for": 0}
        return state | self._expectation()

    def _expectation(self) -> State:
        seconds = self._named_phases.expected_for()
        return {} if seconds is None else {"expected_for": round(seconds, 2)}

    def payload(self, now: float, moved_at: float, in_world: bool) -> State:
        """Return the thread's part of a report's state. `moved_at` is the last progress."""
        payload: State = {"still": round(now - moved_at, 2)}
        if self._phase:
            payload |= {"phase": self._phase, "phase_for": round(now - self._phase_since, 2)}
        payload |= self._expectation()
        if python_stack.in_collective(self.stack):
            payload["in_collective"] = True
        is_still = now - moved_at >= STILL_AFTER
        self._thread_in = self._locate(self.working_thread) if in_world and is_still else None
        if self._thread_in:
            payload["thread_in"] = self._thread_in
        if is_still and (status := procfs.status(os.getpid(), self._native_thread)):
            payload["activity"] = _THREAD_STATES.get(status.state)
        self.chain = follow.Chain()
        if is_still and (thread := _thread(self.working_thread)):
            with guard.harmless():
                payload |= self._look_around(now, moved_at, thread)
        else:
            self._work.reset()
            self._locks_read_at = -_LOCKS_SPACING
        if any(f == "_shutdown" and file.endswith("threading.py") for file, _, f in self.stack[:1]):
            payload["exiting"] = True
        payload["motionless"] = round(now - max(moved_at, self._worked_at), 2)
        return payload

    def _look_around(self, now: float, moved_at: float, thread: threading.Thread) -> State:
        """Note any work of a still rank, and return what `thread` waits for and the locks held."""
        payload: State = {}
        if now - self._locks_read_at >= _LOCKS_SPACING:
            calls = InnerCalls(sys._current_frames().get(self.working_thread))
            self._locks, self._locks_read_at = file_locks.held(calls), now
        if self._locks:
            payload["locks"] = self._locks
        if self._thread_in == "device" or python_stack.in_collective(self.stack):
            self._work.reset()
            return payload  # No work elsewhere would end this wait.
        if self._phase != IDLE:
            self.chain = follow.wait_of(thread, self._work.descendants.pids)
        last = _thread(self.chain.threads[-1]) if self.chain.threads else None
        computes = partial(spinning.computes, awaited=last or thread, locate=self._locate)
        if self._work.is_working(now, thread.native_id or 0, computes):
            self._worked_at = now
        if end := self.chain.end:
            awaited, since, seen_at = self._awaited
            # A loop that polls is now and then seen between two sleeps.
            if awaited != (end["kind"], end.get("what")) or seen_at < max(
                moved_at, now - _POLL_GAP
            ):
                since = now
            self._awaited = (end["kind"], end.get("what")), since, now
            payload["waits_for"] = {**end, "seconds": round(now - since, 2)}
        return payload

    def _locate(self, ident: int) -> ThreadIn | None:
        """Return where a thread is by its native stack, or None if that is unknown."""
        thread, before = _thread(ident), _instruction(ident)
        # After a bare `os.fork`, Python 3.11 still gives the parent's native id.
        native_id = self._native_thread if ident == self.thread else thread and thread.native_id
        if not (before and native_id):
            return None
        found = self._native_stacks.thread_in(native_id, ident)
        if found and _instruction(ident) != before:
            return "other"  # It is running Python, or launching kernels as it goes.
        code, _ = before
        # These call the driver almost directly, so few of torch's addresses are on the stack.
        if code.co_name == "synchronize" and f"{os.sep}torch{os.sep}" in code.co_filename:
            return "device"
        return found


def _thread(ident: int) -> threading.Thread | None:
    return next((each for each in threading.enumerate() if each.ident == ident), None)


def _instruction(thread: int) -> tuple[CodeType, int] | None:
    frame = sys._current_frames().get(thread)
    return None if frame is None else (frame.f_code, frame.f_lasti)


def _phase_of(stack: list[python_stack.Location], training: bool) -> str | None:
    if _awaits_a_person(stack):
        return IDLE
    return phases.recognise((each[::2] for each in stack), training) or actors.phase(stack)


def _awaits_a_person(stack: list[python_stack.Location]) -> bool:
    """Return whether this is a notebook's kernel or a shell between two inputs."""
    functions = {(os.path.basename(file), function) for file, _, function in stack}
    if not functions.isdisjoint(_SHELL_LOOPS):
        return ("interactiveshell.py", "run_code") not in functions
    return not stack and hasattr(sys, "ps1")


def _at_work() -> tuple[int, list[python_stack.Location]] | None:
    """Return the id and stack of a thread that is doing a framework's work, if there is one.

    vLLM waits for the device on such a thread while the training thread is idle.
    """
    for thread, frame in sys._current_frames().items():
        stack = python_stack.locations(frame)
        if phases.is_framework_work(location[::2] for location in stack):
            return thread, stack
    return None
