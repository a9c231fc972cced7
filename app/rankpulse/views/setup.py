"""Describes a world's process groups, and where its ranks' versions and settings differ."""

from __future__ import annotations

from collections import defaultdict

import msgspec

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.snapshot import World
from rankpulse.report.schema import Group, Identity

_MAX_ROWS = 24  # Of each of the two tables.
UNSET = "(not set)"  # Shown for a rank that lacks a setting which others have.
# Settings that are meant to differ from host to host or rank to rank.
_EXPECTED_TO_DIFFER = {
    "NCCL_DEBUG_FILE",
    "NCCL_HOSTID",
    "NCCL_TOPO_DUMP_FILE",
    "TORCH_FR_DUMP_TEMP_FILE",
}
_MAX_SPELLED_OUT = 1024  # Members of a group.


class GroupFamily(msgspec.Struct):
    """A group, or sibling groups that differ only in their members."""

    label: str
    count: int
    size: int
    members: str  # Of the first group.
    backend: str
    timeout: float | None


class Difference(msgspec.Struct):
    """A version or setting that is not the same on all ranks."""

    name: str
    usual: str  # The commonest value.
    others: list[tuple[str, str]]  # A value, and the ranks that have it.


def families(world: World) -> list[GroupFamily]:
    """Return the world's process groups, largest first, with sibling groups as one entry."""
    siblings: dict[object, list[Group]] = defaultdict(list)
    few = len(world.groups) <= _MAX_ROWS
    for group in world.groups.values():
        kind = group.role or (group.key if few else group.description)
        siblings[kind, group.backend, group.size, group.timeout].append(group)
    found = []
    for groups in siblings.values():
        first = min(groups, key=lambda group: group.members)
        label = first.label if len(groups) == 1 else first.role or "sub-groups"
        members = _members(first)
        found.append(
            GroupFamily(label, len(groups), first.size, members, first.backend, first.timeout)
        )
    return sorted(found, key=lambda family: (-family.size, family.label))[:_MAX_ROWS]


def _members(group: Group) -> str:
    """Return a group's ranks in a few words. Those of a large one are not gone through."""
    if group.size <= _MAX_SPELLED_OUT:
        return wording.spans(group.ranks, 4)
    runs = [range(*run) for run in group.members[:4]]
    words = (
        f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) + f" in steps of {run.step}" * (run.step > 1)
        for run in runs
    )
    rest = group.size - sum(map(len, runs))
    return ", ".join(words) + (f" and {rest:,} more" if rest else "")


def facts(identity: Identity) -> dict[str, str]:
    """Return a rank's versions and settings, by name."""
    return identity.versions | identity.settings


def differences(world: World) -> list[Difference]:
    """Return each version or setting on which ranks differ, with up to four rarest values."""
    setups: dict[tuple[tuple[str, str], ...], list[int]] = defaultdict(list)
    known: dict[tuple[int, int], list[int]] = {}  # The same by `id`. Most ranks share their dicts.
    for number, rank in world.ranks.items():
        if rank.state.stage != "starting":  # It may not have imported torch yet.
            if (key := (id(rank.identity.versions), id(rank.identity.settings))) not in known:
                known[key] = setups[tuple(facts(rank.identity).items())]
            known[key].append(number)
    found = []
    for name in sorted({name for setup in setups for name, _ in setup} - _EXPECTED_TO_DIFFER):
        holders: dict[str, list[int]] = defaultdict(list)
        for setup, numbers in setups.items():
            holders[dict(setup).get(name, UNSET)] += numbers
        usual, *others = sorted(holders, key=lambda value: -len(holders[value]))
        if others:
            odd = [(value, wording.ranks(holders[value])) for value in others[-4:]]
            found.append(Difference(name, usual, odd))
    return found[:_MAX_ROWS]
