"""Turns a rank's events and samples into a report."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from rankpulse.agent import guard
from rankpulse.agent.identity import alerts, device, environment, membership, scheduler, trackers
from rankpulse.agent.identity.membership import Membership
from rankpulse.agent.memory.host import HostMemory
from rankpulse.agent.progress.spans import spans
from rankpulse.agent.rank.events import Events
from rankpulse.agent.rank.sampler import Sampler
from rankpulse.agent.stacks import phases, python_stack
from rankpulse.agent.transport.outbox import Outbox, encode
from rankpulse.report.limits import MAX_GAPS, STILL_AFTER, sends_profiles

if TYPE_CHECKING:
    from rankpulse.report.payload import Identity, Raised, State, Thread


class ReportBuilder:
    """Builds one rank's reports. Once it is created, only the agent's thread uses it."""

    def __init__(
        self,
        member: Membership,
        events: Events,
        sampler: Sampler,
        started_at: float,
        disabled_hooks: dict[str, str],
    ) -> None:
        self.identity = membership.describe(member)
        self.outbox = Outbox(events.steps, started_at, None if member.standby else spans)
        self.stacks_wanted = False  # Someone has asked for the stacks of a rank that is moving.
        self._events, self._sampler, self._disabled_hooks = events, sampler, disabled_hooks
        self.child_stack: tuple[int, Thread] | None = None  # A pid and its stack, from the witness.
        self._thread_stacks = python_stack.ThreadStacks()
        self.identity["thresholds"], problems = environment.thresholds()
        self._variable_problems = [*scheduler.labels()[1], *alerts.choices()[2], *problems]
        self._raised: Raised | None = None
        self._waited_at: float | None = None
        self._memory: HostMemory | None = None
        self._sends_profiles = sends_profiles(member.rank, self.identity["world"]["size"])
        self.profile_wanted = False  # The server asks for the profiles of a rank that sends none.

    def build(self, witnessed: bool) -> bytes:
        """Return the next report as JSON. `witnessed` is whether it goes through a witness."""
        events = self._events
        state: State = {
            "stage": events.stage,
            "step": events.steps.current,
            "step_time": events.steps.step_time,
        }
        sampled, gaps = self._sampler.payload(self.identity["rank"])
        state |= sampled | events.steps.skips.payload
        if events.stage == "joining":
            state["new_groups"] = events.groups_named
        self._add_raised(state)
        self._add_unblocked_for(state)
        with guard.harmless():
            self._add_health(state, witnessed)
        threads = None
        if (ending := events.ending) is not None:
            state["exit"] = ending.payload()
            if state.get("phase") in phases.SPAN_KINDS and state["phase"] != ending.phase:
                state |= {"phase": None, "phase_for": 0}  # It has ended since the last sample.
            state["phase"] = ending.phase or state.get("phase")
            if ending.stack is not None:
                threads = [python_stack.thread("MainThread", ending.stack)]
        elif state["still"] >= STILL_AFTER or self.stacks_wanted:
            threads = self._current_stacks(state)
        else:
            self.child_stack = None
        is_profiled = self._sends_profiles or self.profile_wanted
        profile = self._sampler.step_samples.profiler.latest if is_profiled else None
        identity = self._current_identity(witnessed, gaps)
        return encode(self.outbox.report(state, identity, threads, profile))

    def _add_health(self, state: State, witnessed: bool) -> None:
        """Add the replicas' checks and the memory in use. A witness reads the host's for us."""
        if replicas := self._events.replicas.payload():
            state["replicas"] = replicas
        if on_device := self._events.device_memory.reading:
            state["device_usage"] = on_device
        if not witnessed:
            self._memory = self._memory or HostMemory(os.getpid())
            self._memory.add_to(state, self.identity)

    def _add_raised(self, state: State) -> None:
        """Take an actor's newest error, and say how long ago its last one came."""
        events = self._events
        if events.raised:
            (events.raised_at, ending), events.raised = events.raised, None
            self._raised = {
                "error": ending.error or "",
                "stack": python_stack.thread("MainThread", ending.stack or []),
                "phase": ending.phase,
            }
        if self._raised:
            state["raised_ago"] = round(time.monotonic() - events.raised_at, 2)

    def _add_unblocked_for(self, state: State) -> None:
        """Say how long ago the rank's own last wait ended, since that may be why it is late."""
        if "creating" in state or any("pending" in group for group in state.get("groups", ())):
            self._waited_at = self._sampler.now
        elif self._waited_at is not None:
            state["unblocked_for"] = round(self._sampler.now - self._waited_at, 2)

    def _current_stacks(self, state: State) -> list[Thread]:
        """Return the stacks, led by the training thread's and those that it waits for."""
        activity = self._sampler.activity
        leading = [activity.working_thread, *activity.chain.threads]
        threads, waits_for = self._thread_stacks.read(leading), state.get("waits_for")
        if self.child_stack and waits_for and self.child_stack[0] in waits_for.get("pids", ()):
            threads.insert(len(leading), {**self.child_stack[1], "name": "child process"})
            waits_for["stack"] = len(leading)
            # The witness looks at the first pid first, and the verdict names it.
            waits_for["pids"].sort(key=self.child_stack[0].__ne__)
        else:
            self.child_stack = None
        self.stacks_wanted = False
        return threads

    def _current_identity(self, witnessed: bool, sampled_gaps: list[str]) -> Identity:
        events = self._events
        gaps = [*sampled_gaps, *self._variable_problems, *events.steps.problems.values()]
        gaps += list(self._disabled_hooks.values())
        device_name, gpu = device.own.label or ("cpu", None)
        return {
            **self.identity,
            "world": {**self.identity["world"], "timeout": events.world_timeout},
            "device": device_name,
            "gpu": gpu,
            **events.setup,
            "witnessed": witnessed,
            "groups": self._sampler.groups,
            "gaps": gaps[:MAX_GAPS],
            "raised": self._raised,
            "links": trackers.links.copy(),
        }
