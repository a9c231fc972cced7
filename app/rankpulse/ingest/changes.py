"""Collects what the reports of one commit change, and writes each kind in one statement."""

from __future__ import annotations

import msgspec
from sqlalchemy import Connection

from rankpulse.ingest.arrivals import PLAIN, Arrival
from rankpulse.ingest.rank_lookup import RankRow
from rankpulse.ingest.step_blocks import NewBlocks
from rankpulse.report.schema import Group, Report, Thread
from rankpulse.store import spans
from rankpulse.store.profiles import recent
from rankpulse.store.sql import bulk
from rankpulse.store.sql.database import document
from rankpulse.store.world import shared_parts
from rankpulse.store.world.shared_parts import Entries, Key

# A clock that has been through SQLite's text keeps only 15 digits. Two within this ratio are equal.
_SAME_CLOCK = 1 + 1e-14
_SET_STATES = """
WITH v(id, revision, clock, seen_at, state, positions, operations, edition, steps_from,
    steps_through) AS ({rows})
UPDATE ranks SET revision = v.revision, clock = v.clock, seen_at = v.seen_at, state = v.state,
    positions = v.positions, operations = v.operations, edition = v.edition,
    steps_from = v.steps_from, steps_through = v.steps_through
FROM v WHERE ranks.id = v.id
"""
_STATE_TYPES = "int8 int8 float8 float8 text text text int8 int8 int8"
_SET_DETAILS = """
WITH v(rank_id, details) AS ({rows})
INSERT INTO rank_details (rank_id, details) SELECT * FROM v WHERE true
ON CONFLICT (rank_id) DO UPDATE SET details = excluded.details
"""
_STAMP_DETAILS = """
WITH v(id, revision) AS ({rows})
UPDATE ranks SET details_revision = v.revision FROM v WHERE ranks.id = v.id
"""
_SET_STEPS = """
WITH v(id, steps_from, steps_through) AS ({rows})
UPDATE ranks SET steps_from = v.steps_from, steps_through = v.steps_through
FROM v WHERE ranks.id = v.id
"""
_SET_IDENTITIES = """
WITH v(id, revision, identity) AS ({rows})
UPDATE ranks SET identity_revision = v.revision, identity = v.identity FROM v WHERE ranks.id = v.id
"""
_SET_STACKS = """
WITH v(id, stacks, at) AS ({rows})
UPDATE ranks SET stacks = v.stacks, stacks_at = v.at FROM v WHERE ranks.id = v.id
"""
_DEFINE_GROUPS = """
WITH v(world_id, key, definition, revision) AS ({rows})
INSERT INTO process_groups (world_id, key, definition, revision) SELECT * FROM v WHERE true
ON CONFLICT (world_id, key) DO UPDATE
SET definition = excluded.definition, revision = excluded.revision
WHERE process_groups.definition != excluded.definition
"""
# A break is a gap of over half the usual limit on a rank's silence, as in `history.note_contact`.
_HEARD = """
WITH v(id, revision, at, amiss_at) AS ({rows})
UPDATE worlds SET revision = v.revision, watched = true,
    heard_at = CASE WHEN heard_at > v.at THEN heard_at ELSE v.at END,
    resumed_at = CASE WHEN report_interval > 1 AND v.at - heard_at > 1.25 * (report_interval + 1)
        THEN v.at ELSE resumed_at END,
    amiss_at = CASE WHEN v.amiss_at > 0 THEN v.amiss_at ELSE worlds.amiss_at END
FROM v WHERE worlds.id = v.id
"""


class Changes:
    """The rows that change are stamped with `revision`, by which the snapshot cache finds them."""

    def __init__(self, connection: Connection, revision: int) -> None:
        self._connection, self._revision = connection, revision
        self._steps = NewBlocks(connection)
        self._states: dict[int, tuple[RankRow, Arrival]] = {}
        self._details: dict[int, str] = {}
        self._late: dict[int, RankRow] = {}
        self._identities: dict[int, tuple[int, int, str]] = {}
        self._stacks: dict[int, tuple[int, str, float]] = {}
        self._unknown: set[Key] = set()  # The names in briefs that stand for nothing.
        self._groups: dict[tuple[int, str], Group] = {}
        self._heard: dict[int, float] = {}
        self._amiss: set[int] = set()
        self._spans: list[spans.SpanRow] = []
        self._profiles: list[recent.ProfileRow] = []

    def keep_parts(self, arrivals: list[Arrival], rank_rows: dict[str, RankRow]) -> None:
        """Store the stacks and operations that reports name, and note those that nobody has."""
        threads: dict[Key, list[Thread] | None] = {}
        entries: dict[Key, Entries | None] = {}
        for each in arrivals:
            if (each.stacks or each.operations) and (row := rank_rows.get(each.process)):
                if (name := each.stacks) and threads.get(key := (row.world_id, name)) is None:
                    threads[key] = each.carried.stacks.get(name)
                if (name := each.operations) and entries.get(key := (row.world_id, name)) is None:
                    entries[key] = each.carried.operations.get(name)
        self._unknown |= shared_parts.stacks.keep(self._connection, threads)
        self._unknown |= shared_parts.operations.keep(self._connection, entries)

    def add(self, row: RankRow, arrival: Arrival) -> str | None:
        """Collect what one report changes. Return what the server wants, if its state needs more.

        Such a report, or a late one, adds only its steps, spans and profile.
        """
        rank_id, world_id, report = row.rank_id, row.world_id, arrival.report
        if arrival.taken_at > self._heard.get(world_id, -1e18):
            self._heard[world_id] = arrival.taken_at
        if arrival.records or arrival.steps:
            self._steps.add(row, arrival)
        if report:
            self._add_spans_and_profile(row, report, arrival.taken_at)
        if arrival.clock <= row.clock * _SAME_CLOCK:
            self._late[rank_id] = row
            return None
        if wanted := self._lacking(row, arrival):
            self._late[rank_id] = row
            return wanted
        row.clock, row.edition = arrival.clock, arrival.edition
        self._states[rank_id] = row, arrival
        if arrival.details:
            self._details[rank_id] = arrival.details
        if arrival.is_amiss:
            self._amiss.add(world_id)
        if arrival.stacks:
            self._stacks[rank_id] = rank_id, f'"{arrival.stacks}"', arrival.taken_at
        if report and (identity := report.identity):
            bare = document(msgspec.structs.replace(identity, groups=[]))
            self._identities[rank_id] = rank_id, self._revision, bare
            self._groups |= {(world_id, group.key): group for group in identity.groups}
        return None

    def _lacking(self, row: RankRow, arrival: Arrival) -> str | None:
        """Return what to ask for, if a report leaves out something that is not here."""
        if row.clock < 0 and not arrival.identity:
            return "identity"
        if arrival.edition not in (row.edition, PLAIN) and not arrival.details:
            return "whole"
        if self._unknown:
            named = (row.world_id, arrival.stacks), (row.world_id, arrival.operations)
            return None if self._unknown.isdisjoint(named) else "whole"
        return None

    def _add_spans_and_profile(self, row: RankRow, report: Report, taken_at: float) -> None:
        for span in report.spans:
            began_at = taken_at - max(0, report.clock - span.began)
            times = began_at, min(began_at + span.seconds, taken_at)
            path = span.path.replace("\0", "")  # Postgres cannot store NUL.
            key = row.world_id, span.kind, span.step or 0, span.background
            self._spans.append(spans.SpanRow(*key, *times, path, span.complete))
        if profile := report.profile:
            stage = report.state.pipeline_stage.replace("\0", "")
            about = profile.number, taken_at, profile.after_step, stage, document(profile)
            self._profiles.append(recent.ProfileRow(row.world_id, row.rank, *about))

    def write(self) -> None:
        """Write all that was collected."""
        connection, revision = self._connection, self._revision
        states = [
            (
                row.rank_id,
                revision,
                each.clock,
                each.taken_at,
                each.state,
                each.positions,
                f'"{each.operations}"' if each.operations else "null",
                each.edition,
                row.steps_from,
                row.steps_through,
            )
            for row, each in self._states.values()
        ]
        late = [(row.rank_id, row.steps_from, row.steps_through) for row in self._late.values()]
        groups = [(*key, document(group), revision) for key, group in self._groups.items()]
        heard = [
            (n, revision, at, at if n in self._amiss else 0.0) for n, at in self._heard.items()
        ]
        bulk.execute(connection, _SET_STATES, _STATE_TYPES, states)
        bulk.execute(connection, _SET_DETAILS, "int8 text", [*self._details.items()])
        bulk.execute(
            connection, _STAMP_DETAILS, "int8 int8", [(n, revision) for n in self._details]
        )
        bulk.execute(connection, _SET_STEPS, "int8 int8 int8", late)
        bulk.execute(connection, _SET_IDENTITIES, "int8 int8 text", [*self._identities.values()])
        bulk.execute(connection, _SET_STACKS, "int8 text float8", [*self._stacks.values()])
        bulk.execute(connection, _DEFINE_GROUPS, "int8 text text int8", groups)
        bulk.execute(connection, _HEARD, "int8 int8 float8 float8", heard)
        spans.merge(connection, self._spans)
        recent.keep(connection, self._profiles)
        self._steps.write()
