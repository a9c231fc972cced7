"""The slow work behind ingest: rollups, tiers, findings, accounts, and removing what is old."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from operator import itemgetter

from rankpulse.alerts.delivery import GIVE_UP_SECONDS
from rankpulse.alerts.destination import Destination
from rankpulse.goodput import bookkeeper
from rankpulse.monitor import findings
from rankpulse.store import accounts, alerts, replicas
from rankpulse.store.cleanup import retention
from rankpulse.store.cleanup.retention import Retention
from rankpulse.store.metrics import rollup, tiers
from rankpulse.store.sql.database import UNAVAILABLE, Database
from rankpulse.store.sql.locks import Scope
from rankpulse.store.world import shared_parts, worlds
from rankpulse.threads import DiagnosisLag

log = logging.getLogger("rankpulse")

# A world's metrics are rolled up once it has this many blocks waiting, or after this many seconds.
# Waiting for a worthwhile batch costs readers nothing, because a chart's request rolls up the rest.
_WORTHWHILE_BLOCKS, _LONGEST_WAIT = 512, 10.0
# Once a rollup has waited this long, housekeeping stops giving way to routine checks. Only steps
# that are rolled up can be pruned.
_LONGEST_DELAY = 300.0
_ROLLUP_SECONDS = 0.5  # How long one turn may go on rolling up.
# Seconds between two runs of retention, and between two sweeps for stale alerts and stacks.
_PRUNE_EVERY, _SWEEP_EVERY = 5.0, 600.0
_PRUNE_SECONDS = 0.2  # How long one turn may go on pruning.
# Seconds between two rounds of bookkeeping, and how long one may go on.
_ACCOUNT_EVERY, _ACCOUNT_SECONDS = 2.0, 0.1
# The same for findings. A world is followed for a while after its last report, for its last steps.
_FOLLOW_EVERY, _FOLLOW_SECONDS, _FOLLOWED_AFTER = 4.0, 0.1, 60.0
_FOLLOWED_A_SECOND = 25
_TIER_EVERY = 10.0  # Seconds between two searches for worlds whose tiers are behind.
_IDLE_PAUSE = 0.5  # Seconds after a turn that left nothing due.
_LONGEST_PAUSE = 10  # Seconds after a turn, while diagnosis is late.


class Housekeeper:
    """Shares its work with other replicas by world or job. Only the first replica prunes."""

    def __init__(
        self,
        database: Database,
        name: str,
        kept: Retention,
        lag: DiagnosisLag,
        destinations: Sequence[Destination] = (),
    ) -> None:
        self._destinations = destinations
        self._database, self._name, self._retention, self._lag = database, name, kept, lag
        self._waiting_since: dict[int, float] = {}
        self._prune_at, self._swept_at = 0.0, time.time()
        self._account_at = self._follow_at = self._turned_at = 0.0
        self._followed_at = time.time()  # When the last round of findings began.
        self._to_follow: list[int] = []  # The worlds that this round has yet to come to.
        self._to_tier: list[int] = []
        self._tier_at = 0.0
        self._unaccountable: set[int] = set()  # The jobs whose account has failed.

    def turn(self) -> float:
        """Do some of the work that is due, and return the seconds to pause."""
        began, now = time.monotonic(), time.time()
        if now < self._turned_at:  # The clock has been set back.
            self._prune_at = self._account_at = self._follow_at = 0.0
            self._waiting_since, self._swept_at, self._followed_at = {}, now, now
        self._turned_at = now
        with self._database.reading() as connection:
            live, backlog = replicas.live(connection), rollup.backlog(connection)
        backlog = {world: rows for world, rows in backlog.items() if live.owns(self._name, world)}
        self._waiting_since = {world: self._waiting_since.get(world, now) for world in backlog}
        behind = self._roll_up_due(backlog, now)
        behind |= self._follow(live, now)
        self._extend_tiers(live)
        if now >= self._account_at:
            self._keep_accounts(live, now)
        if live.owns(self._name, 0):
            self._sweep(now)
            behind |= self._prune(now)
        took = time.monotonic() - began
        pause = took / 4 if behind else _IDLE_PAUSE
        waited = now - min(self._waiting_since.values(), default=now)
        if self._lag.has_backlog and waited < _LONGEST_DELAY:
            pause = max(pause, min(4 * took, _LONGEST_PAUSE))
        return pause

    def _roll_up_due(self, backlog: dict[int, int], now: float) -> bool:
        """Roll up the worlds that have waited longest, for a while. Return whether more wait."""
        deadline, behind = time.monotonic() + _ROLLUP_SECONDS, False
        for world, since in sorted(self._waiting_since.items(), key=itemgetter(1)):
            if time.monotonic() > deadline:
                return True
            if backlog[world] >= _WORTHWHILE_BLOCKS or now - since >= _LONGEST_WAIT:
                behind |= self._roll_up(world)
                self._waiting_since[world] = now
        return behind

    def _roll_up(self, world_id: int) -> bool:
        """Roll up one batch of a world's metrics, and return whether more may wait."""
        try:
            return rollup.roll_up(self._database, world_id)
        except UNAVAILABLE:
            raise
        except Exception:
            log.exception("cannot sum up the metrics of world %s", world_id)
        return False

    def _extend_tiers(self, live: replicas.LiveReplicas) -> None:
        """Sum up a batch of one long world's steps, if it is time to."""
        began = time.monotonic()
        if began < self._tier_at:
            return
        if not self._to_tier:
            with self._database.reading() as connection:
                self._to_tier = [n for n in tiers.due(connection) if live.owns(self._name, n)]
        if self._to_tier:
            world_id = self._to_tier.pop()
            try:
                with self._database.writing(Scope(worlds=[world_id])) as connection:
                    if tiers.extend(connection, world_id):
                        self._to_tier.insert(0, world_id)
            except UNAVAILABLE:
                raise
            except Exception:
                log.exception("cannot sum up the tiers of world %s", world_id)
        # A batch holds the write lock, so a backlog may have it only a fifth of the time.
        ended = time.monotonic()
        self._tier_at = ended + (4 * (ended - began) if self._to_tier else _TIER_EVERY)

    def _follow(self, live: replicas.LiveReplicas, now: float) -> bool:
        """Update the findings of active worlds, for a short while. Return whether more are due."""
        if not self._to_follow and now >= self._follow_at:
            with self._database.reading() as connection:
                active = worlds.heard_since(connection, self._followed_at - _FOLLOWED_AFTER)
            self._to_follow = [each for each in active if live.owns(self._name, each)]
            self._followed_at = now
            # With very many worlds, rounds are further apart.
            self._follow_at = now + max(_FOLLOW_EVERY, len(self._to_follow) / _FOLLOWED_A_SECOND)
        deadline = time.monotonic() + _FOLLOW_SECONDS
        while self._to_follow and time.monotonic() < deadline:
            world_id = self._to_follow.pop()
            try:
                findings.update(self._database, world_id, now)
            except UNAVAILABLE:
                raise
            except Exception:
                log.exception("cannot sum up the curves and profiles of world %s", world_id)
        return bool(self._to_follow)

    def _keep_accounts(self, live: replicas.LiveReplicas, now: float) -> None:
        """Draw up the accounts that are due, for a short while."""
        deadline = time.monotonic() + _ACCOUNT_SECONDS
        with self._database.reading() as connection:
            due = accounts.due(connection, now)
        for job_id in due:
            if job_id in self._unaccountable or not live.owns(self._name, job_id):
                continue
            try:
                bookkeeper.draw_up(self._database, job_id, now)
            except UNAVAILABLE:
                raise
            except Exception:
                log.exception("cannot account for the time of job %s", job_id)
                self._unaccountable.add(job_id)
            if time.monotonic() > deadline:
                break
        self._account_at = time.time() + _ACCOUNT_EVERY

    def _sweep(self, now: float) -> None:
        """If a sweep is due, fail the alerts that nobody delivers, and delete unused parts."""
        if now >= self._swept_at + _SWEEP_EVERY:
            with self._database.writing() as connection:
                known = [each.name for each in self._destinations]
                alerts.expire(connection, known, now - GIVE_UP_SECONDS, now)
                active = worlds.heard_since(connection, self._swept_at)
            for world_id in active:
                with self._database.writing(Scope(worlds=[world_id])) as connection:
                    shared_parts.stacks.forget_unused(connection, world_id)
                    shared_parts.operations.forget_unused(connection, world_id)
            self._swept_at = now

    def _prune(self, now: float) -> bool:
        """If retention is due, apply it for a short while. Return whether more is due."""
        deadline = time.monotonic() + _PRUNE_SECONDS
        while now >= self._prune_at and time.monotonic() < deadline:
            if not retention.prune(self._database, self._retention, now):
                self._prune_at = now + _PRUNE_EVERY
        return now >= self._prune_at
