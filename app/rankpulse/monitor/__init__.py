"""The loop that diagnoses every live world and keeps its incidents."""

from __future__ import annotations

import logging
import threading
import time

from rankpulse.diagnosis.engine import Diagnosis
from rankpulse.diagnosis.settings import Settings
from rankpulse.diagnosis.teamwork import diagnose
from rankpulse.diagnosis.verdict import Verdict
from rankpulse.monitor.incidents import reconcile
from rankpulse.store import incidents, teams, views, worlds
from rankpulse.store.database import Database
from rankpulse.views import view

log = logging.getLogger("rankpulse")

_TICK = 0.25
_DRAW_SECONDS = 0.9
# After a world's end its last verdict may still be settling.
_SETTLE_SECONDS = 2.0


class Monitor:
    def __init__(self, database: Database, settings: Settings, started_at: float) -> None:
        self._database, self._settings = database, settings
        self.listening_since = self.checked_at = started_at
        self._due: dict[int, float] = {}
        self._drawn: dict[int, tuple[object, float]] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def note_outage(self, now: float) -> None:
        """Reports could not be stored, so the silence up to now says nothing about any rank."""
        self.listening_since = now

    def check(self, row: worlds.WorldRow, now: float) -> None:
        with self._database.reading() as connection:
            world = worlds.snapshot(connection, row)
            team = teams.load(connection, row)
            standing = incidents.open_in_world(connection, row.id).get("failure")
        world.standing = standing.verdict if standing else None
        world.settings, world.listening_since = self._settings, self.listening_since
        found = diagnose(world, team, now)
        rest = (
            found.state != "running"
            and now - row.heard_at > self._settings.silence + _SETTLE_SECONDS
        )
        with self._database.writing() as connection:
            worlds.save(connection, row, found, rest)
            failure = reconcile(connection, row, found, now, rest)
        # After the commit, so that drawing never delays a verdict.
        gist = found.state, failure and (failure.kind, failure.culprits)
        drawn_gist, due = self._drawn.get(row.id, (None, 0))
        if rest or gist != drawn_gist or time.monotonic() >= due:
            began = time.monotonic()
            self._draw(row, found, failure, now)
            self._drawn[row.id] = gist, began + max(_DRAW_SECONDS, 8 * (time.monotonic() - began))

    def _draw(
        self, row: worlds.WorldRow, found: Diagnosis, failure: Verdict | None, now: float
    ) -> None:
        with self._database.reading() as connection:
            before = views.load(connection, row.id)
        drawn = view.build(found, failure, before, now)
        with self._database.writing() as connection:
            views.save(connection, row.id, drawn)

    def _run(self) -> None:
        while not self._stopping.wait(_TICK):
            if time.time() - self.checked_at > self._settings.silence:  # We were suspended.
                self.note_outage(time.time())
            try:
                with self._database.reading() as connection:
                    rows = worlds.watched(connection)
            except Exception as error:
                log.error("cannot read the database: %s", error)
                self.note_outage(time.time())
                self._stopping.wait(2)
                continue
            self._due = {row.id: self._check_if_due(row) for row in rows}
            self._drawn = {key: each for key, each in self._drawn.items() if key in self._due}
            self.checked_at = time.time()

    def _check_if_due(self, row: worlds.WorldRow) -> float:
        """Return when it is next due. A large or broken world must not starve the others."""
        began = time.monotonic()
        if began < self._due.get(row.id, 0):
            return self._due[row.id]
        try:
            self.check(row, time.time())
        except Exception:
            log.exception("cannot diagnose world %s of job %s", row.id, row.job_id)
            return began + 10
        return began + min(4 * (time.monotonic() - began), 3)
