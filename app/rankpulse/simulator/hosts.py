"""Simulated ranks and hosts, which report through the agent's own outbox and schedule."""

from __future__ import annotations

from collections.abc import Iterable

from rankpulse.agent.progress.finiteness import FinitenessTracker
from rankpulse.agent.transport.outbox import Outbox
from rankpulse.agent.transport.outcomes import Receipt
from rankpulse.agent.transport.schedule import Schedule
from rankpulse.report.limits import STILL_AFTER, sends_profiles
from rankpulse.report.payload import Exit, Report, Step
from rankpulse.simulator import stacks
from rankpulse.simulator.job import SimulatedJob
from rankpulse.simulator.layout import GPUS_PER_HOST

_STEPS_PER_REPORT = 500  # Further step records wait for the next report.


class _Steps:
    """A rank's steps as its outbox reads them. A record is made only when it is sent."""

    dropped = 0

    def __init__(self, job: SimulatedJob, rank: int, skipped: int) -> None:
        self.first: tuple[int, float, bool, bool] | None = None
        self.latest: tuple[int, float] | None = None
        self.finiteness = FinitenessTracker()
        self._health, self._rank, self._confirmed = job.health, rank, skipped

    def reach(self, step: int, began: float) -> None:
        """Note the rank's latest step, in a job that `began` at this monotonic time."""
        if step:
            self.first = self.first or (1, began + self._health.end_of(1), False, False)
            self.latest = step, began + self._health.end_of(step)

    def unsent(self) -> list[Step]:
        due = range(self._confirmed + 1, self.latest[0] + 1 if self.latest else 0)
        return [self._health.step_record(self._rank, step) for step in due[:_STEPS_PER_REPORT]]

    def confirm(self, index: int, stored: bool) -> None:
        self._confirmed = index


class _Rank:
    """One simulated agent."""

    def __init__(self, job: SimulatedJob, number: int, began: float, skipped: int) -> None:
        self._job, self._number, self._began = job, number, began
        self._steps, self._identity = _Steps(job, number, skipped), job.describe(number)
        self.outbox = Outbox(self._steps, max(0, began))
        self._sends_profiles = sends_profiles(number, job.scenario.layout.size)
        self._wants: list[str] = []
        self._profiles = skipped // job.health.profile_steps  # The number of the next to send.
        self._has_sent_profile = self._has_sent_exit = self.has_ended = False

    def report(self, now: float, end: Exit | None) -> Report | None:
        """Return its report at a monotonic time, or None if it is silent or has ended."""
        job, wants = self._job, self._wants
        seen = job.sample(self._number, now - self._began, "operations" in wants)
        if seen is None or self.has_ended:
            return None
        state, threads = seen
        if end:
            state.setdefault("exit", end)
        is_absent = "exit" in state or "frozen" in state
        if "stacks" in wants:
            threads = threads or stacks.COMPUTING
        elif not is_absent and state["still"] < STILL_AFTER:
            threads = []
        step, profile = state["step"] or 0, None
        if self._sends_profiles or "profile" in wants:
            profile = job.health.profile(self._number, self._profiles, step)
        self._steps.reach(step, self._began)
        self._steps.finiteness.payload = state["finite"]
        self._has_sent_profile, self._has_sent_exit = bool(profile), "exit" in state
        return self.outbox.report(state, self._identity, threads or None, profile)

    def take(self, receipt: Receipt) -> None:
        self.outbox.take_receipt(receipt)
        self._wants = receipt.wants
        if "identity" not in receipt.wants:
            self._profiles += self._has_sent_profile
            self.has_ended = self._has_sent_exit


class Host:
    """The ranks of one host, and when they report. Times are on the monotonic clock."""

    def __init__(self, job: SimulatedJob, first_rank: int, began: float, skipped: int) -> None:
        numbers = range(first_rank, min(first_rank + GPUS_PER_HOST, job.scenario.layout.size))
        ranks = (_Rank(job, number, began, skipped) for number in numbers)
        self.ranks = {rank.outbox.process: rank for rank in ranks}
        self.schedule = Schedule(f"{job.run}-{first_rank}")
        self._stops_at, self._looked_at = began + job.stops_after, 0.0
        # A witness reports a death at once.
        has_a_death = job.scenario.fault in ("crash", "oom") and job.scenario.culprit in numbers
        self._death_is_due = has_a_death
        stopped = [
            p for p, number in zip(self.ranks, numbers, strict=True) if number in job.stopped
        ]
        is_in_code = job.scenario.fault in ("stall", "checkpoint")
        self._suspect = stopped[0] if stopped and is_in_code else None

    @property
    def due(self) -> float:
        """When to call `take_turn` next: for a report, or because its ranks die or turn still."""
        event = self._stops_at + (0 if self._death_is_due else STILL_AFTER + 0.01)
        is_ahead = self._death_is_due or event > self._looked_at
        return min(event, self.schedule.due) if is_ahead else self.schedule.due

    def take_turn(self, now: float) -> bool:
        """Return whether its ranks report now."""
        has_died = self._death_is_due and now >= self._stops_at
        self._looked_at, self._death_is_due = now, self._death_is_due and not has_died
        return self.schedule.take_turn(now, max(0, now - self._stops_at)) or has_died

    def take_announcement(self) -> str | None:
        """Return the process whose stop its witness is now to announce, if there is one."""
        return self._suspect if self.schedule.take_announcement() else None

    def reports(self, now: float, end: Exit | None = None) -> list[Report]:
        """Return its ranks' reports. With `end`, they report that exit."""
        return [report for rank in self.ranks.values() if (report := rank.report(now, end))]

    def take(self, receipts: Iterable[Receipt]) -> None:
        """Act on those of the server's receipts that are for its ranks."""
        own = [receipt for receipt in receipts if receipt.process in self.ranks]
        for receipt in own:
            self.ranks[receipt.process].take(receipt)
        if own:
            self.schedule.follow(own[-1].interval, own[-1].stop_interval)


def hosts_of(job: SimulatedJob, began: float, skipped: int = 0) -> list[Host]:
    """Return all of a job's hosts. They send nothing of its first `skipped` steps."""
    firsts = range(0, job.scenario.layout.size, GPUS_PER_HOST)
    return [Host(job, first, began, skipped) for first in firsts]
