"""Checks one world: diagnoses it, updates its job and incidents, and draws its view."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from rankpulse.alerts.destination import Destination
from rankpulse.diagnosis.deaths.order import exit_of
from rankpulse.diagnosis.engine import diagnose
from rankpulse.diagnosis.result import Diagnosis
from rankpulse.diagnosis.rules import crash
from rankpulse.diagnosis.settings import Settings
from rankpulse.diagnosis.snapshot import RETURN_SECONDS, Rank, World
from rankpulse.diagnosis.verdict import Verdict
from rankpulse.monitor import alerting, job_progress, pacing, resuming
from rankpulse.monitor.incidents import draw_evidence, follow_siblings, reconcile
from rankpulse.store import checkpoints, incidents, replicas
from rankpulse.store.metrics import resources
from rankpulse.store.sql.database import Database
from rankpulse.store.sql.locks import Scope
from rankpulse.store.world import clock_steps, sibling_worlds, views, worlds
from rankpulse.store.world.snapshot_cache import SnapshotCache
from rankpulse.threads import DiagnosisLag
from rankpulse.views import rank_waits, view
from rankpulse.views import resources as gauges

log = logging.getLogger("rankpulse")

# An ended world stays watched for this many seconds beyond `Settings.silence`, because its last
# verdict can still change.
_SETTLE_SECONDS = 2.0
# Every rank has told what it loaded by this many seconds after the first step.
_LOADS_KNOWN_AFTER = 60.0
# Reports that are from the future again within this many seconds come through another replica,
# whose clock is ahead. Rewinding after each would leave the world without a diagnosis.
_SKEW_SECONDS = 600.0
_SAME_TIME = 1e-4  # Seconds. A time that has been through SQLite's text keeps only 15 digits.


@dataclass(frozen=True)
class MonitorContext:
    """What all of a server's watches share."""

    database: Database
    name: str  # Of this replica.
    settings: Settings
    destinations: Sequence[Destination]
    lag: DiagnosisLag


class Watch:
    """What the monitor remembers about one world between checks. All of it can be rebuilt."""

    def __init__(self, context: MonitorContext) -> None:
        self._context = context
        self.checked_at = 0.0
        self.amiss_at = 0.0  # The world's, as it was before its last check.
        self.cost = 0.0  # The CPU seconds of its last check, apart from drawing.
        self.is_in_trouble = False  # It has a failure, or a quiet rank that may turn out lost.
        self.read_at = 0.0  # When its snapshot was last brought up to date, on the monotonic clock.
        self._rewound_at = -math.inf  # On the monotonic clock.
        self._forget()

    def _forget(self) -> None:
        self._snapshots = SnapshotCache()
        # The monotonic time of its next check, and the same if a rank stops or ends meanwhile.
        self.due = self.due_if_amiss = time.monotonic()
        self._has_a_culprit, self._rank_count = False, 0
        self.has_a_new_death = False  # It was too new for a verdict at the last check.
        self.is_unexplained = True  # Whether something looks wrong, and has no culprit yet.
        # When its report interval last changed. A 429 just before the first check must count.
        self._paced_at = time.time() - 10
        self._drawn_outcome: object = None  # The state and failure that the stored view shows.
        self._drawings = pacing.Drawings()
        self._gauges_due = 0.0  # When the next reading of its memory and GPUs is due.
        self._view: view.View | None = None
        self._drawn_groups: int | None = None  # The revision of the groups that it shows.
        # The `Stepping.counted` for which the stored step offset is final, if it is.
        self._offset_is_for: bool | None = None

    def check(self, row: worlds.WorldRow, listening_since: float, share: float, now: float) -> None:
        """Diagnose the world, and store the result, incidents and alerts in one transaction.

        Silence before `listening_since` is not held against any rank. `share` is how many reports a
        second the world may send. The result is dropped if the job has passed to another replica,
        or if `row` has gone out of date.
        """
        context, self.checked_at, spent = self._context, now, time.thread_time()
        settings = pacing.allowing_for(context.settings, row.report_interval)
        with context.database.reading() as connection:
            world = self._read(connection, row)
            siblings = sibling_worlds.load(connection, row)
            open_incidents = incidents.open_in_world(connection, row.id)
            is_quiet = now - row.heard_at > settings.silence
            others_heard_at = worlds.others_heard_at(connection, row.job_id) if is_quiet else 0
        may_be_skew = time.monotonic() < self._rewound_at + _SKEW_SECONDS
        latest = max(world.history.checked_at, 0 if may_be_skew else row.heard_at)
        if seconds := clock_steps.step_back(latest, now):
            self._rewind(row, seconds, now)
            return
        if (ahead := row.heard_at - now) > 1:  # Ranks on a right clock would seem silent.
            settings = replace(settings, silence=settings.silence + ahead)
        earlier = open_incidents.get("failure")
        world = replace(
            world,
            open_failure=earlier.verdict if earlier else None,
            aborted=bool(earlier and earlier.aborted_at),
            settings=settings,
            others_heard_at=others_heard_at,
            refused_at=row.refused_at,
            listening_since=max(listening_since, row.refused_at, row.resumed_at),
        )
        found = diagnose(world, now, siblings)
        settled = (
            found.state != "running" and now - row.heard_at > settings.silence + _SETTLE_SECONDS
        )
        interval = pacing.next_interval(
            row.report_interval, row.size, share, self._paced_at, row.refused_at, now
        )
        furthest = job_progress.furthest_rank(found.world)
        touched, pictures = [], draw_evidence(open_incidents, found, now)
        with context.database.writing(Scope(worlds=[row.id])) as connection:
            if not replicas.live(connection).owns(context.name, row.job_id):
                return
            if not worlds.save_diagnosis(connection, row, found, furthest, interval, settled):
                return
            self._number_steps(connection, row, furthest)
            job_progress.update(connection, row.job_id)
            closed = follow_siblings(connection, row, found, now) if row.role else []
            if open_incidents or found.verdicts:
                touched = reconcile(connection, row, found, pictures, now, settled)
                _keep_last_checkpoint(connection, row, found, touched)
            alerting.queue(connection, context.destinations, [*touched, *closed], now)
        if interval != row.report_interval:
            self.note_pacing(now)
        # While a world's ranks still arrive, it is no news that some are missing.
        is_filling = row.size > len(world.ranks) > self._rank_count > 0
        lacks_ranks, self._rank_count = len(world.alive) != row.size, len(world.ranks)
        is_amiss = bool(found.waits.blocked_ops or found.failure) or (
            lacks_ranks and not is_filling
        )
        self._has_a_culprit = bool(found.failure and found.failure.culprits)
        just_ended = (rank for rank in found.world.ended if now - rank.seen_at < crash.SETTLE)
        self.has_a_new_death = not found.failure and any(not exit_of(r).clean for r in just_ended)
        self.is_unexplained = is_amiss and not self._has_a_culprit
        failure = next((each for each in touched if each.is_failure and not each.resolved_at), None)
        quiet = (r for r in world.ranks.values() if world.heard_at - r.seen_at > settings.silence)
        # Ranks that get 429 are quiet too, and more checks would only add to the overload.
        is_excused = now - row.refused_at < RETURN_SECONDS
        self.is_in_trouble = bool(failure) or (
            not is_excused and any(not rank.state.exit for rank in quiet)
        )
        self.cost = time.thread_time() - spent
        # The view is drawn after the commit, so that drawing never delays a verdict.
        outcome = found.state, failure and (failure.kind, failure.culprits)
        awaits_a_verdict = self.is_unexplained or self._would_delay_news(row.id)
        is_due = self._drawings.is_due(
            self.check_pause(interval), interval, awaits_a_verdict, self.is_in_trouble
        )
        if settled or outcome != self._drawn_outcome or is_due:
            began, spent = time.monotonic(), time.thread_time()
            self._draw(row, found, failure, now)
            self._drawings.note(began, time.thread_time() - spent)
            self._drawn_outcome = outcome

    def _would_delay_news(self, world_id: int) -> bool:
        """Whether a drawing would delay the verdict on a stop or death that came meanwhile."""
        if self._has_a_culprit or not self._drawings.are_costly:
            return False
        with self._context.database.reading() as connection:
            return abs(worlds.amiss_at(connection, world_id) - self.amiss_at) > _SAME_TIME

    def check_pause(self, interval: float, is_amiss: bool = False) -> float:
        """Return the pause until its next check. `is_amiss`: a rank has stopped or ended since.

        A world in trouble is checked as often as one that is not slowed, so that a recovery is
        seen before anything acts on its verdict.
        """
        if self.has_a_new_death:
            return 0
        is_unexplained = self.is_unexplained or (is_amiss and not self._has_a_culprit)
        pace = 1 if is_amiss or self.is_in_trouble else interval
        return pacing.check_pause(self.cost, pace, is_unexplained)

    def read_ahead(self, world_id: int) -> None:
        """Read what has changed, so that the next check has less to."""
        with self._context.database.reading() as connection:
            if row := worlds.get(connection, world_id):
                self._read(connection, row)

    def _read(self, connection: Connection, row: worlds.WorldRow) -> World:
        self.read_at = time.monotonic()
        return self._snapshots.snapshot(connection, row)

    def note_pacing(self, now: float) -> None:
        """Record that the world's interval has changed, so that earlier 429s no longer count."""
        self._paced_at = now

    def _rewind(self, row: worlds.WorldRow, seconds: float, now: float) -> None:
        """Follow a clock that was set back. The next check reads the world anew."""
        log.warning("job %s has times %.0f s ahead of this server's clock", row.job_id, seconds)
        self._rewound_at = time.monotonic()
        with self._context.database.writing(Scope(worlds=[row.id])) as connection:
            current = worlds.get(connection, row.id)
            if current and current.history == row.history:  # Otherwise it is rewound already.
                clock_steps.rewind(connection, row, seconds, now)
        self._forget()

    def _number_steps(
        self, connection: Connection, row: worlds.WorldRow, furthest: Rank | None
    ) -> None:
        """Find where a restarted world has resumed, if its agent counts its steps."""
        stepping = furthest.state.stepping if furthest else None
        may_resume = row.attempt > 1 or row.role  # A driver may replace its actors.
        if stepping and may_resume and stepping.counted != self._offset_is_for:
            # A job that takes the numbering over, as with `rankpulse.step`, needs no offset.
            offset = stepping.counted and resuming.step_offset(connection, row, stepping)
            worlds.set_step_offset(connection, row.id, int(offset))
            is_final = not stepping.counted or stepping.first_ago > _LOADS_KNOWN_AFTER
            self._offset_is_for = stepping.counted if is_final else None

    def _draw(
        self, row: worlds.WorldRow, found: Diagnosis, failure: Verdict | None, now: float
    ) -> None:
        """Build and store the world's view, and a reading of its resources if one is due.

        The view carries its trends on from the view before.
        """
        database = self._context.database
        if self._view is None:
            with database.reading() as connection:
                self._view = views.load(connection, row.id)
        revision = self._snapshots.groups_revision
        self._view = view.build(found, failure, self._view, now, revision != self._drawn_groups)
        self._drawn_groups = revision
        waits = rank_waits.build(found.waits, failure.culprits if failure else [])
        is_due = found.state == "running" and row.heard_at >= self._gauges_due
        reading = gauges.read(found.world) if is_due else None
        with database.writing(Scope(worlds=[row.id])) as connection:
            views.save(connection, row.id, self._view, waits)
            if reading and worlds.get(connection, row.id):  # Its job may have been deleted.
                self._gauges_due = resources.add(connection, row.id, reading, now)


def _keep_last_checkpoint(
    connection: Connection,
    row: worlds.WorldRow,
    found: Diagnosis,
    touched: list[incidents.Incident],
) -> None:
    """Store with an open failure what its job can resume from."""
    for each in touched:
        is_open = each.is_failure and not each.resolved_at
        if is_open and (last := resuming.last_checkpoint(connection, row, found)):
            checkpoints.keep_with_failure(connection, each.id, last)
