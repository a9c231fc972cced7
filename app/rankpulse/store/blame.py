"""Stores which hosts each incident blames, and which hosts an operator has cleared."""

from __future__ import annotations

import time
from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection, delete, insert, select, update

from rankpulse.diagnosis.node_faults import Suspect
from rankpulse.store.sql.schema import blames, cleared_hosts, incidents

_IDS_AT_ONCE = 200  # In one query. A large job's picture is large.


class ClearedHost(msgspec.Struct):
    """A repaired host, whose incidents from before `cleared_at` no longer count."""

    name: str
    cluster: str  # Empty for the hosts of that name in every cluster.
    cleared_at: float
    note: str


class _Culprit(msgspec.Struct):
    host: str


class _Picture(msgspec.Struct):
    culprits: list[_Culprit]


def canonical(name: str) -> str:
    """Return the one name under which a host is counted: without its domain, or its address."""
    is_address = ":" in name or name.replace(".", "").isdigit()
    return name if is_address else name.partition(".")[0] or name


def record(
    connection: Connection, incident_id: int, kind: str, suspects: Iterable[Suspect]
) -> None:
    """Replace the hosts and devices that an incident blames with those of `suspects`."""
    connection.execute(delete(blames).where(blames.c.incident_id == incident_id))
    its = update(incidents).where(incidents.c.id == incident_id)
    connection.execute(its.values(changed_at=time.time()))
    rows = {
        (canonical(identity.host), identity.device): {
            "incident_id": incident_id,
            "kind": kind,
            "host": canonical(identity.host),
            "device": identity.device,
            "host_kind": identity.host_kind,
            "cluster": identity.cluster,
            "reason": reason,
        }
        # Where ranks share a device, one that has a reason is kept.
        for identity, reason in sorted(suspects, key=lambda each: bool(each.reason))
    }
    if rows:
        connection.execute(insert(blames), list(rows.values()))


def was_blamed(connection: Connection, name: str) -> bool:
    """Whether any incident blames a host. Old rows may have its name with a domain."""
    host = canonical(name)
    chosen = (blames.c.host == host) | blames.c.host.startswith(f"{host}.", autoescape=True)
    return connection.execute(select(blames.c.host).where(chosen).limit(1)).first() is not None


def as_reported(
    connection: Connection, blamed: list[tuple[int, str]]
) -> dict[tuple[int, str], str]:
    """Return, for each incident's id and host, the name that the host's agent gave.

    A Slurm node's can include a domain.
    """
    ids = sorted({incident_id for incident_id, _ in blamed})
    names: dict[tuple[int, str], str] = {}
    for start in range(0, len(ids), _IDS_AT_ONCE):
        chosen = incidents.c.id.in_(ids[start : start + _IDS_AT_ONCE])
        pictures = connection.execute(select(*incidents.c["id", "picture"]).where(chosen))
        for incident_id, stored in pictures.all():
            for each in msgspec.json.decode(stored, type=_Picture).culprits:
                names.setdefault((incident_id, canonical(each.host)), each.host)
    return {(number, host): names.get((number, host), host) for number, host in blamed}


def clear(connection: Connection, name: str, cluster: str, note: str, now: float) -> ClearedHost:
    """Record that a host has been repaired."""
    undo_clearing(connection, name, cluster)
    connection.execute(
        insert(cleared_hosts).values(host=_key(name, cluster), cleared_at=now, note=note)
    )
    return ClearedHost(canonical(name), cluster, now, note)


def undo_clearing(connection: Connection, name: str, cluster: str) -> bool:
    """Let a host's earlier incidents count again. Return whether it had been cleared."""
    chosen = cleared_hosts.c.host == _key(name, cluster)
    return connection.execute(delete(cleared_hosts).where(chosen)).rowcount > 0


def cleared(connection: Connection, since: float) -> list[ClearedHost]:
    """Return the hosts that were cleared since a time, the latest first."""
    found = connection.execute(
        select(cleared_hosts)
        .where(cleared_hosts.c.cleared_at >= since)
        .order_by(cleared_hosts.c.cleared_at.desc())
    )
    keyed = ((msgspec.json.decode(row.host, type=tuple[str, str]), row) for row in found)
    return [ClearedHost(*key, row.cleared_at, row.note) for key, row in keyed]


def _key(name: str, cluster: str) -> str:
    """Return a host's key in `cleared_hosts`. Two clusters can have nodes of one name."""
    return msgspec.json.encode([canonical(name), cluster]).decode()
