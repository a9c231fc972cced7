"""The agent's thread. It samples the rank, reports about once a second, and sends the last report.

A report goes out when the schedule says so, and when the job's thread wakes this one.
"""

from __future__ import annotations

import math
import os
import time

from rankpulse.agent import guard
from rankpulse.agent.identity import actors
from rankpulse.agent.identity.membership import Membership
from rankpulse.agent.profile.pacing import Pacing
from rankpulse.agent.progress.spans import spans
from rankpulse.agent.rank.events import Events
from rankpulse.agent.rank.report_builder import ReportBuilder
from rankpulse.agent.rank.sampler import Sampler
from rankpulse.agent.rank.span_watch import SpanWatch
from rankpulse.agent.transport.channel import Channel
from rankpulse.agent.transport.outbox import encode
from rankpulse.agent.transport.outcomes import (
    ChildStack,
    Hurry,
    Outcome,
    Receipt,
    SpokenFor,
    Undelivered,
    WitnessLost,
)
from rankpulse.agent.transport.schedule import LIFE_SPACING, Schedule
from rankpulse.common import descriptors
from rankpulse.report.limits import STILL_AFTER

# All in seconds. The last report may delay the job's exit by this much.
EXIT_DEADLINE = 2.0
# A wake-up this long after the last tick is a tick too, even if no report is due.
_TICK_SPACING = 0.4
_OVERSLEPT = 1.5  # After a sleep this long, the witness may have reported a freeze.
# A withdrawn standby ends this much later, so that its successor has reported by then.
# Otherwise the server would see a job whose only process has finished.
_HANDOVER = 1.0


class Reporter:
    """Once it is created, only the agent's thread uses it, except for `close_after_fork`."""

    _channel: Channel  # Opened by `run`, since that may start the witness.

    def __init__(
        self, member: Membership, events: Events, sampler: Sampler, builder: ReportBuilder
    ) -> None:
        self._member, self._events, self._sampler, self._builder = member, events, sampler, builder
        self._server = os.environ["RANKPULSE_SERVER"].strip()
        self._schedule = Schedule(builder.identity["host"])
        self._asked = False  # Whether the server wants the Flight Recorder's entries.
        self._was_still = False
        self._life_due = math.inf  # When the witness must hear from it, though no report is due.

    def run(self) -> None:
        """Report until the rank ends."""
        with guard.harmless():
            launch = self._builder.identity["job"]["launch"]
            with descriptors.at_work:
                self._channel = Channel(self._server, self._builder.outbox.process, launch)
            self._loop()
            if self._events.withdrawn:
                time.sleep(_HANDOVER)
                self._channel.withdraw()
            self._send_last_report()
            self._channel.close(self._events.process_ends)

    def close_after_fork(self) -> None:
        if hasattr(self, "_channel"):
            self._channel.close_link()

    def _loop(self) -> None:
        """Tick, and in between look for spans and take the samples of the step."""
        events, sampler, span_watch = self._events, self._sampler, SpanWatch(self._events.steps)
        woke_at = tick_at = ticked_at = time.monotonic()
        pacing = Pacing(woke_at)
        while self._events.ending is None:
            if woken := events.is_urgent:
                events.is_urgent = False
            slept_at, woke_at = woke_at, time.monotonic()
            sampler.advance_clock(woke_at - slept_at)
            if woke_at >= pacing.due:  # First, since the rest may let the job's thread move on.
                with guard.harmless(), descriptors.at_work:
                    self._sample_step(pacing, woke_at)
            look_at = math.inf
            with guard.harmless():
                look_at = span_watch.look(sampler.activity.thread)
            if woken or woke_at >= min(tick_at, ticked_at + _TICK_SPACING):
                with guard.harmless(), descriptors.at_work:
                    self._tick(urgent=woken, overslept=woke_at - slept_at > _OVERSLEPT)
                ticked_at, tick_at = woke_at, self._next_tick(woke_at)
            if woke_at >= self._life_due:
                self._life_due = woke_at + LIFE_SPACING
                with guard.harmless(), descriptors.at_work:
                    state = sampler.activity.sign_of_life(sampler.now, sampler.moved_at)
                    self._channel.show_life(encode(state))
            wake_at = min(pacing.due, tick_at, look_at, self._life_due)
            events.sleep(max(0.001, wake_at - time.monotonic()))

    def _sample_step(self, pacing: Pacing, now: float) -> None:
        steps, late = self._events.steps, now - pacing.due
        samples = self._sampler.step_samples
        spacing = samples.wait_share.spacing if steps.latest else _TICK_SPACING
        seconds = pacing.advance(now, spacing, steps.latest and steps.latest[1], steps.step_time)
        samples.take(self._sampler.now, seconds, late)

    def _next_tick(self, now: float) -> float:
        """Return when the next report is due, or when the rank would turn still, if sooner."""
        still_at = now + self._sampler.moved_at + STILL_AFTER - self._sampler.now
        moments = self._schedule.due, still_at
        return min((moment for moment in moments if moment > now), default=now + _TICK_SPACING)

    def _tick(self, urgent: bool, overslept: bool) -> None:
        """Take the server's answers, sample the rank, and report if there is reason to."""
        is_needed = urgent or overslept or self._was_still or self._events.raised
        if (
            self._sampler.note_stepping()
            and not is_needed
            and time.monotonic() < self._schedule.due
        ):
            return  # Between reports, all that matters is when the rank last moved.
        for outcome in self._channel.outcomes(self._sampler.now):
            self._take(outcome)
            urgent |= isinstance(outcome, WitnessLost | SpokenFor)
        self._sampler.sample(self._asked)
        urgent |= self._events.raised is not None
        self._was_still, still = self._sampler.is_still, self._sampler.now - self._sampler.moved_at
        if self._schedule.take_turn(time.monotonic(), still) or urgent:
            self._send()
        if self._schedule.take_announcement() and not self._sampler.activity.waits_for_peers():
            self._channel.announce_stop()
        # Only after the stack and counters are out, because on legacy NCCL this read can block.
        # All ranks read at about the same time, so in a slowed world they wait for their turn.
        if self._sampler.read_entries(self._asked) and self._schedule.interval <= 1:
            self._send()

    def _send(self, last: bool = False) -> None:
        self._channel.send(self._builder.build(self._channel.witnessed), last=last)
        self._plan_sign_of_life()

    def _plan_sign_of_life(self, within: float = LIFE_SPACING) -> None:
        is_needed = self._channel.witnessed and self._schedule.interval > LIFE_SPACING
        self._life_due = time.monotonic() + within if is_needed else math.inf

    def _take(self, outcome: Outcome) -> None:
        """Act on what became of a report."""
        if isinstance(outcome, Undelivered):
            self._warn(outcome.failure, kind=f"undelivered {outcome.status or ''}".strip())
            self._asked = False
        elif isinstance(outcome, ChildStack):
            self._builder.child_stack = outcome
        elif isinstance(outcome, Hurry):
            self._schedule.hurry(outcome.every, time.monotonic())
        elif isinstance(outcome, Receipt):
            if outcome.error:
                self._warn(outcome.error, kind="rejected")
            self._builder.outbox.take_receipt(outcome)
            self._schedule.follow(outcome.interval, outcome.stop_interval)
            self._plan_sign_of_life(within=0)
            self._events.steps.finiteness.report_interval = outcome.interval
            self._asked = "operations" in outcome.wants
            self._builder.stacks_wanted |= "stacks" in outcome.wants
            self._builder.profile_wanted = "profile" in outcome.wants

    def _warn(self, problem: str, kind: str) -> None:
        """Print one line of each `kind` for the job, not one for each rank, actor or standby."""
        member = self._member
        if member.drives or not (member.rank or member.standby or actors.actor_id):
            address = self._server.rpartition("@")[2]
            guard.warn_once(f"cannot report to {address}: {problem}. Training goes on.", kind)

    def _send_last_report(self) -> None:
        """Report the rank's end and its remaining steps, until all is stored or time is up."""
        deadline = time.monotonic() + EXIT_DEADLINE
        events, outbox = self._events, self._builder.outbox
        failed = bool(events.ending and events.ending.error)
        self._sampler.sample_at_exit(failed)
        if events.process_ends:
            with guard.harmless():
                spans.close_all(failed, (events.ending and events.ending.stack) or [])
        for outcome in self._channel.outcomes(self._sampler.now):
            self._take(outcome)
        self._send(last=True)
        while time.monotonic() < deadline:
            for outcome in self._channel.outcomes(self._sampler.now):
                self._take(outcome)
                is_done = outbox.is_answered and not outbox.has_unsent
                if isinstance(outcome, Undelivered) or is_done:
                    return
                is_lost = isinstance(outcome, WitnessLost) or (
                    isinstance(outcome, Receipt) and "identity" in outcome.wants
                )
                if is_lost or outbox.is_answered:
                    self._send(last=True)
            time.sleep(0.01)
        self._warn("it did not answer in time", kind="undelivered")
