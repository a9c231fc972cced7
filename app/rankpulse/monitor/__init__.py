"""The loop that diagnoses every live world and keeps its incidents."""

from __future__ import annotations

import logging
import threading
import time

from rankpulse.diagnosis.engine import diagnose
from rankpulse.diagnosis.settings import Settings
from rankpulse.monitor.incidents import reconcile
from rankpulse.store import incidents, worlds
from rankpulse.store.database import Database

log = logging.getLogger("rankpulse")

_TICK = 0.25
# After a world's end its last verdict may still be settling.
_SETTLE_SECONDS = 2.0


class Monitor:
    def __init__(self, database: Database, settings: Settings, started_at: float) -> None:
        self._database, self._settings = database, settings
        self.listening_since = self.checked_at = started_at
        self._due: dict[int, float] = {}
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
            standing = incidents.open_in_world(connection, row.id).get("failure")
        world.standing = standing.verdict if standing else None
        world.settings, world.listening_since = self._settings, self.listening_since
        found = diagnose(world, now)
        rest = (
            found.state != "running"
            and now - row.heard_at > self._settings.silence + _SETTLE_SECONDS
        )
        with self._database.writing() as connection:
            reconcile(connection, row, found, now, rest)
            worlds.save(connection, row, world, found, rest)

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
