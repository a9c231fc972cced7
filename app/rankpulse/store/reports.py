"""Stores reports. The latest state of a process stands, and each step is stored once."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Double, Text, bindparam, case, func, select, update

from rankpulse.protocol import Receipt, Report
from rankpulse.store import metrics, placement
from rankpulse.store.database import document, upsert
from rankpulse.store.schema import groups, ranks, worlds


class Arrival(NamedTuple):
    report: Report
    taken_at: float  # By the server's clock.
    listening_since: float


class _Seat(NamedTuple):
    rank_id: int
    world_id: int
    rank: int
    wants_operations: bool = False
    wants_stacks: bool = False


_UPDATE_RANK = (
    update(ranks)
    .where(ranks.c.process == bindparam("reporter"), ranks.c.clock < bindparam("new_clock"))
    .values(
        clock=bindparam("new_clock"),
        seen_at=bindparam("taken_at"),
        state=bindparam("new_state"),
        identity=func.coalesce(bindparam("new_identity", type_=Text), ranks.c.identity),
        stacks=func.coalesce(bindparam("new_stacks", type_=Text), ranks.c.stacks),
        stacks_at=func.coalesce(bindparam("new_stacks_at", type_=Double), ranks.c.stacks_at),
    )
)


def store(connection: Connection, arrivals: list[Arrival]) -> list[Receipt]:
    seats = _seats(connection, {arrival.report.process for arrival in arrivals})
    receipts, rows, steps = [], [], []
    definitions: dict[tuple[int, str], str] = {}
    heard: dict[int, float] = {}
    for report, taken_at, listening_since in arrivals:
        receipt = Receipt(report.process, report.clock, wants=[])
        receipts.append(receipt)
        identity, seat = report.identity, seats.get(report.process)
        if seat is None and identity is None:
            receipt.wants.append("identity")
            continue
        bare = identity and msgspec.structs.replace(identity, groups=[])
        if seat is None and bare:
            running_for = max(0, report.clock - (report.started or report.clock))
            times = taken_at - running_for, taken_at, listening_since
            placed = placement.place(connection, report.process, bare, report.state, *times)
            if placed:
                seat = seats[report.process] = _Seat(*placed, bare.rank)
        if seat is None:
            continue
        if seat.wants_operations:
            receipt.wants.append("operations")
        if seat.wants_stacks and report.stacks is None:
            receipt.wants.append("stacks")
        for group in identity.groups if identity else ():
            definitions[seat.world_id, group.key] = document(group)
        rows.append(_row(report, bare, taken_at))
        steps += [
            metrics.Record(seat.world_id, seat.rank_id, seat.rank, step) for step in report.steps
        ]
        heard[seat.world_id] = max(taken_at, heard.get(seat.world_id, 0))
    if rows:
        connection.execute(_UPDATE_RANK, rows)
    _define_groups(connection, definitions)
    metrics.store(connection, steps)
    for world_id, heard_at in heard.items():
        latest = case((worlds.c.heard_at > heard_at, worlds.c.heard_at), else_=heard_at)
        connection.execute(
            update(worlds).where(worlds.c.id == world_id).values(heard_at=latest, watched=True)
        )
    return receipts


def _seats(connection: Connection, processes: set[str]) -> dict[str, _Seat]:
    found = connection.execute(
        select(
            ranks.c.process,
            ranks.c.id,
            ranks.c.world_id,
            ranks.c.rank,
            worlds.c.wants_operations,
            ranks.c.stacks_at < worlds.c.stacks_asked_at,
        )
        .join(worlds)
        .where(ranks.c.process.in_(processes))
    )
    return {process: _Seat(*seat) for process, *seat in found}


def _row(report: Report, identity: object, taken_at: float) -> dict[str, Any]:
    return {
        "reporter": report.process,
        "new_clock": report.clock,
        "taken_at": taken_at,
        "new_state": document(report.state),
        "new_identity": None if identity is None else document(identity),
        "new_stacks": None if report.stacks is None else document(report.stacks),
        "new_stacks_at": None if report.stacks is None else taken_at,
    }


def _define_groups(connection: Connection, definitions: dict[tuple[int, str], str]) -> None:
    if definitions:
        statement = upsert(connection, groups)
        connection.execute(
            statement.on_conflict_do_update(
                index_elements=["world_id", "key"],
                set_={"definition": statement.excluded.definition},
            ),
            [
                {"world_id": world_id, "key": key, "definition": definition}
                for (world_id, key), definition in definitions.items()
            ],
        )
