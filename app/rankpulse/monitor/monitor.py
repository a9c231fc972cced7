"""The threads that diagnose this replica's worlds, send its heartbeat, and do its housekeeping."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from rankpulse.alerts.destination import Destination
from rankpulse.diagnosis.rules import crash
from rankpulse.diagnosis.settings import Settings
from rankpulse.ingest.listening import Listening
from rankpulse.monitor import pacing
from rankpulse.monitor.housekeeping import Housekeeper
from rankpulse.monitor.watch import MonitorContext, Watch
from rankpulse.store import replicas
from rankpulse.store.cleanup.retention import Retention
from rankpulse.store.sql.database import UNAVAILABLE, Database
from rankpulse.store.sql.locks import NO_JOB, Scope
from rankpulse.store.world import worlds
from rankpulse.threads import DiagnosisLag, Loop

log = logging.getLogger("rankpulse")

# Seconds between two rounds of diagnosis, and between two heartbeats.
_ROUND_PAUSE, _HEARTBEAT_PAUSE = 0.25, 1.0
# Worlds of this many ranks or more share a second thread, so that they delay no small one.
_LARGE = 2048
_BACKLOG_SECONDS = 5  # With a check this late, rounds follow each other without a pause.
_MOST_LAG = 30  # Seconds. With a check this late, the server is not doing its job.
_STUCK_SECONDS = 60  # With no round for this long, the monitor is not working.
_ROUTINE_SECONDS = 0.25  # How long a round may go on checking worlds in which nothing seems amiss.
_AMISS_SECONDS = 3.0  # How long a report of a rank that stands still makes its world urgent.
# From the news of a stop or a death to a check, for other hosts' news to come. A check that came
# sooner could not name a death.
_NEWS_PAUSE = crash.SETTLE + 0.02
_RETRY_SECONDS = 10  # Before a world whose diagnosis raised an error is tried again.
_DEFAULT_RETENTION = Retention()


class Monitor:
    """Runs four loops: diagnosis of small worlds and of large ones, heartbeats, and housekeeping.

    A round of diagnosis lists the watched worlds, and checks each that this replica owns and that
    is due: first all in which something seems amiss, and then as many others as it has time for.
    So thousands of healthy jobs do not delay the verdict on one that stops. A `Watch` holds what is
    remembered about a world between its checks.
    """

    def __init__(
        self,
        database: Database,
        settings: Settings,
        listening: Listening,
        lag: DiagnosisLag,
        destinations: Sequence[Destination] = (),
        *,
        name: str = "",
        report_rate: float = pacing.DEFAULT_REPORT_RATE,
        retention: Retention = _DEFAULT_RETENTION,
    ) -> None:
        """`name` names the replica. One that restarts under it takes its jobs back at once."""
        name = name or os.urandom(8).hex()
        self._context = MonitorContext(database, name, settings, destinations, lag)
        self._listening, self._report_rate = listening, report_rate
        self._heartbeat_at = time.time()
        # By whether a round is large: when the last ended, and the longest that a world was due.
        self._round_ended_at = dict.fromkeys((False, True), time.monotonic())
        self._overdue = {False: 0.0, True: 0.0}
        turns: dict[str, Callable[[], float]] = {
            "heartbeat": self._heartbeat,
            "monitor": partial(self._round, watches={}, large=False),
            "monitor of large worlds": partial(self._round, watches={}, large=True),
            "housekeeper": Housekeeper(database, name, retention, lag, destinations).turn,
        }
        self._loops = [
            Loop(title, turn, UNAVAILABLE, listening.note_database_error)
            for title, turn in turns.items()
        ]

    @property
    def lag_seconds(self) -> float:
        """How long a world has had to wait for a check that was due, or since a round ended."""
        return max(self._seconds_since_round, *self._overdue.values())

    @property
    def is_late(self) -> bool:
        return self.lag_seconds > _MOST_LAG

    @property
    def is_stuck(self) -> bool:
        """Whether some worlds have gone without diagnosis for far too long, or a loop has died."""
        has_died = any(loop.has_died for loop in self._loops)
        return has_died or self._seconds_since_round > _STUCK_SECONDS

    @property
    def _seconds_since_round(self) -> float:
        return time.monotonic() - min(self._round_ended_at.values())

    def start(self) -> None:
        for loop in self._loops:
            loop.start()

    def stop(self) -> None:
        """End the loops, and leave this replica's jobs to the others."""
        for loop in self._loops:
            loop.ask_to_stop()
        for loop in self._loops:
            loop.stop()
        with suppress(*UNAVAILABLE), self._context.database.writing(NO_JOB) as connection:
            replicas.leave(connection, self._context.name)

    def _heartbeat(self) -> float:
        """Tell the other replicas that this one is alive, and return the pause until the next."""
        if self.is_stuck:  # It stays silent, so that the others take its jobs.
            return _HEARTBEAT_PAUSE
        self._notice_missed_heartbeats()
        with self._context.database.writing(NO_JOB) as connection:
            self._notice_missed_heartbeats()  # The wait for the write lock may have been long.
            replicas.heartbeat(connection, self._context.name, self._listening.since)
        self._heartbeat_at = time.time()
        return _HEARTBEAT_PAUSE

    def _notice_missed_heartbeats(self) -> None:
        """Note an outage if heartbeats are overdue.

        The process was suspended or the database was locked, so no report was stored either. A
        clock that has been set forward looks the same, and one that was set back must not leave the
        last outage in the future.
        """
        gap = time.time() - self._heartbeat_at
        if gap > 3 * _HEARTBEAT_PAUSE or self._listening.since > time.time():
            self._listening.note_outage()

    def _round(self, watches: dict[int, Watch], large: bool) -> float:
        """Check the large or the small worlds that are due, and return the pause until the next.

        `watches` belongs to the calling thread, and is kept from round to round.
        """
        context = self._context
        # Each thread reads these for itself. A reading shared with the other thread would be as old
        # as that thread's round is long, and could miss another replica's outage.
        with context.database.reading() as connection:
            live, watched = replicas.live(connection), worlds.watched(connection)
        sizes = [each.size for each in watched if each.state == "running"]
        shares = pacing.shares(sizes, self._report_rate)
        ours = {
            each.id: each
            for each in watched
            if (each.size >= _LARGE) == large and live.owns(context.name, each.job_id)
        }
        for gone in watches.keys() - ours.keys():
            del watches[gone]
        watches |= {new: Watch(context) for new in ours.keys() - watches.keys()}
        for number in self._slow_down(ours.values(), shares):
            watches[number].note_pacing(time.time())
        for number, watch in watches.items():
            if ours[number].amiss_at != watch.amiss_at:  # A rank has stopped or ended.
                pause = min(max(0, ours[number].amiss_at + _NEWS_PAUSE - time.time()), _NEWS_PAUSE)
                watch.due = min(watch.due, max(watch.due_if_amiss, time.monotonic() + pause))
        due = sorted((w.due, number) for number, w in watches.items() if w.due <= time.monotonic())
        now, began, routine = time.time(), time.monotonic(), []
        for _, number in due:
            if _is_urgent(ours[number], watches[number], context.settings, now):
                self._check(ours[number], watches[number], live, shares)
            else:
                routine.append(number)
        deadline = time.monotonic() + _ROUTINE_SECONDS
        for number in routine:
            if time.monotonic() >= deadline:
                break
            self._check(ours[number], watches[number], live, shares)
        self._overdue[large] = time.monotonic() - due[0][0] if due else 0.0
        # News may have come during a long round. Each large world has pauses of its own.
        was_long = large and time.monotonic() - began > _ROUND_PAUSE
        if large:
            _read_ahead(ours, watches)
        else:
            context.lag.has_backlog = self._overdue[False] > _BACKLOG_SECONDS
        self._round_ended_at[large] = time.monotonic()
        return 0 if was_long or self._overdue[large] > _BACKLOG_SECONDS else _ROUND_PAUSE

    def _slow_down(self, ours: Iterable[worlds.Watched], shares: pacing.Shares) -> list[int]:
        """Hold worlds to their share at once, and return the ids of those that were slowed.

        Their checks would do it too, but the load that they cause can keep those far off.
        """
        running = [each for each in ours if each.state == "running"]
        sizes = {each.size for each in running}
        shortest = {size: pacing.shortest_interval(size, shares.of(size)) for size in sizes}
        if too_fast := {w.id: shortest[w.size] for w in running if w.interval < shortest[w.size]}:
            with self._context.database.writing(Scope(worlds=too_fast)) as connection:
                worlds.slow_down(connection, too_fast)
        return list(too_fast)

    def _check(
        self,
        world: worlds.Watched,
        watch: Watch,
        live: replicas.LiveReplicas,
        shares: pacing.Shares,
    ) -> None:
        """Check one world and set when it is next due, so that a costly one starves no other."""
        began, cost_before = time.monotonic(), watch.cost
        had_news, watch.amiss_at = world.amiss_at != watch.amiss_at, world.amiss_at
        with self._context.database.reading() as connection:
            if (row := worlds.get(connection, world.id)) is None:
                return
        self._notice_missed_heartbeats()
        try:
            listening_since = max(self._listening.since, live.listening_since)
            watch.check(row, listening_since, shares.of(row.size), time.time())
        except UNAVAILABLE:
            raise
        except Exception:
            log.exception("cannot diagnose world %s of job %s", row.id, row.job_id)
            watch.due = watch.due_if_amiss = began + _RETRY_SECONDS
        else:
            least, interval = pacing.budget_pause(watch.cost, cost_before), row.report_interval
            least = max(least, time.monotonic() - began)  # It is not late while it is checked.
            watch.due = began + max(least, watch.check_pause(interval))
            # The first news after a calm may be of a death, so it waits only for the budget.
            if_amiss = watch.check_pause(interval, is_amiss=True) if had_news else 0
            watch.due_if_amiss = began + max(least, if_amiss)


def _read_ahead(ours: dict[int, worlds.Watched], watches: dict[int, Watch]) -> None:
    """Read the calm world that was read longest ago, so that a verdict on it has less to read."""
    now = time.monotonic()
    if any(watch.due <= now + _NEWS_PAUSE for watch in watches.values()):
        return
    calm = [(w.read_at, n) for n, w in watches.items() if not (w.is_in_trouble or w.is_unexplained)]
    if due := [(at, n) for at, n in calm if at + pacing.reading_pause(ours[n].size) <= now]:
        _, number = min(due)
        with suppress(Exception):  # Its next check meets the same error, and logs it.
            watches[number].read_ahead(number)


def _is_urgent(world: worlds.Watched, watch: Watch, settings: Settings, now: float) -> bool:
    """Whether a world stands still, is in trouble, is quiet or is back: its verdict may change."""
    if watch.has_a_new_death:
        return True
    if world.state != "running":
        return world.heard_at > watch.checked_at
    stands_still = world.amiss_at > min(watch.checked_at, now - world.interval - _AMISS_SECONDS)
    is_quiet = now - world.heard_at > settings.job_silence + world.interval
    return stands_still or watch.is_in_trouble or is_quiet
