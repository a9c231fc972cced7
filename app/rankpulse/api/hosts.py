"""The routes for the hosts that incidents blame, and for clearing a repaired one."""

from __future__ import annotations

import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response

from rankpulse.api.common import NO_NUL, Cursor, Db, Limit, errors, json_reply, replies
from rankpulse.store import blame, hosts
from rankpulse.store.kept import Kept

router = APIRouter(prefix="/api/v1", tags=["incidents"])
HostName = Annotated[str, Path(max_length=300, pattern=NO_NUL)]
Cluster = Annotated[
    str, Query(max_length=300, pattern=NO_NUL, description="Slurm's `ClusterName`. Default: all.")
]


class Hosts(msgspec.Struct):
    """A page of the hosts that were culprits, with the repeatedly faulty nodes as lists for Slurm.

    `exclude_by_cluster` has a value for `--exclude` for each cluster. `exclude` is that of the
    chosen `cluster` or the only one, and is empty if there are several to choose from.
    `counted_since` is null, unless `days` has so many blames that only those since then count.
    """

    items: list[hosts.Host]
    exclude: str
    days: int
    min_jobs: int
    next: str | None
    cluster: str
    exclude_by_cluster: dict[str, str]
    cleared: list[blame.ClearedHost]
    counted_since: float | None


def _find_hosts(
    request: Request,
    db: Db,
    days: Annotated[int, Query(ge=1, le=3650)] = 30,
    min_jobs: Annotated[int, Query(ge=1, le=1000)] = 2,
    cluster: Cluster = "",
    cursor: Cursor = None,
    limit: Limit = 200,
) -> Hosts:
    """Return the page of culprit hosts that the query asks for."""
    kept: Kept[hosts.HostCounts] = request.app.state.host_counts(days)
    with kept.borrow() as (counts, changed_since):
        since = time.time() - days * 86400
        culprits = counts.culprits(db, since, changed_since)
    found = [host for host in culprits.hosts if cluster in ("", host.cluster)]
    lists = hosts.exclusions(found, min_jobs)
    end = (cursor or 0) + limit
    return Hosts(
        items=found[end - limit : end],
        exclude=next(iter(lists.values())) if len(lists) == 1 else "",
        days=days,
        min_jobs=min_jobs,
        next=str(end) if len(found) > end else None,
        cluster=cluster,
        exclude_by_cluster=lists,
        cleared=blame.cleared(db, since)[:limit],
        counted_since=culprits.counted_since,
    )


FoundHosts = Annotated[Hosts, Depends(_find_hosts)]


@router.get("/hosts", responses=replies(Hosts))
def list_hosts(found: FoundHosts) -> Response:
    """The culprits of the last `days`, and the nodes at fault in `min_jobs` jobs as a list."""
    return json_reply(found)


@router.put("/hosts/{name:path}/cleared", responses=replies(blame.ClearedHost))
def clear_host(
    request: Request,
    name: HostName,
    cluster: Cluster = "",
    note: Annotated[str, Query(max_length=500, pattern=NO_NUL, description="What was done.")] = "",
) -> Response:
    """Say that a host has been repaired, so that its incidents until now no longer count."""
    with request.app.state.database.writing() as connection:
        if not blame.was_blamed(connection, name):
            raise HTTPException(404, f"no incident blames a host named {name!r}")
        return json_reply(blame.clear(connection, name, cluster, note, time.time()))


@router.delete("/hosts/{name:path}/cleared", status_code=204, responses=errors())
def undo_clearing_host(request: Request, name: HostName, cluster: Cluster = "") -> Response:
    """Let a cleared host's earlier incidents count again."""
    with request.app.state.database.writing() as connection:
        if not blame.undo_clearing(connection, name, cluster):
            raise HTTPException(404, f"{name!r} has not been cleared")
    return Response(status_code=204)
