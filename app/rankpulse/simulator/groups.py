"""Works out a simulated rank's state in each of its process groups."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from rankpulse.report.payload import GroupState, Operation
from rankpulse.simulator.layout import Call

_RECENT = 4  # An agent reports this many collectives on either side of the oldest unfinished one.
_EPOCH = 1_800_000_000.0000012  # A time of issue has this many digits.


class Moment(NamedTuple):
    """How far a rank is. Ranks of one pipeline stage are mostly equally far."""

    step: int  # It has done this many whole steps.
    finished: int  # Of the next step's calls, it has finished this many, and issued that many.
    issued: int
    is_still: bool  # For long enough that an unfinished operation counts.
    has_read: bool  # Its recorder's entries.
    is_blind: bool


def states(
    keys: dict[str, str], rank: int, calls: tuple[Call, ...], at: Moment, still: float, age: float
) -> list[GroupState]:
    """Return a rank's state in the groups that `keys` has by description.

    The peers of its `calls` are counted from `rank`. A group that is never used has been still for
    the job's whole `age`.
    """
    used = _used_groups(calls, at)
    found: list[GroupState] = [
        {"key": key, **used[kind], "still": still}
        if kind in used
        else {"key": key, "seq": 0, "still": age}
        for kind, key in keys.items()
    ]
    for state in found if at.has_read else ():
        if (pending := state.get("pending")) and "p2p" in pending:
            to, source = ([rank + n for n in side] for side in (pending["to"], pending["source"]))
            state["pending"] = {**pending, "to": to, "source": source}
    return found


@lru_cache(maxsize=4096)
def _used_groups(calls: tuple[Call, ...], at: Moment) -> dict[str, GroupState]:
    """Return the state, less its key and time, of each group that the calls use."""
    each_step = Counter((call.group, call.peer is not None) for call in calls)
    entries: dict[str, list[Operation]] = {call.group: [] for call in calls}
    first = max(0, at.step - _RECENT) if at.has_read else at.step
    counts = {channel: first * count for channel, count in each_step.items()}
    for number in range(first * len(calls), at.step * len(calls) + at.issued):
        call = calls[number % len(calls)]
        counts[channel := (call.group, call.peer is not None)] += 1
        is_done = number < at.step * len(calls) + at.finished
        entries[call.group].append(_operation(call, counts[channel], number, is_done))
    found: dict[str, GroupState] = {}
    for kind, its in entries.items():
        state = found[kind] = {"seq": counts.get((kind, False), 0)}
        unfinished = next((each for each in its if not each["done"]), None)
        if at.is_blind:
            state["blind"] = True
        elif at.has_read:
            collectives = [each for each in its if "p2p" not in each]
            edge = sum(each["done"] for each in collectives)
            state["recent"] = collectives[max(0, edge - _RECENT) : edge + _RECENT]
        if unfinished and at.is_still and not at.is_blind:
            state["pending"] = unfinished if at.has_read else {}
        if at.step > 1 and (count := each_step[kind, False]):
            state["rhythm"] = {"step": at.step, "runs": [[at.step - 1, count]]}
    return found


def _operation(call: Call, seq: int, number: int, is_done: bool) -> Operation:
    """Return a rank's call with this `number` as an agent would report it."""
    found: Operation = {"issued": _EPOCH + number, "done": is_done, "op": call.op, "seq": seq}
    if call.peer is None:
        found |= {"elements": 1 << 24, "dtype": "BFloat16"}
    else:
        to, source = ([call.peer], []) if call.source is None else ([], [call.peer])
        found |= {"p2p": True, "to": to, "source": source}
    if not is_done:
        file, line = "/workspace/parallel/collectives.py", 20 + 3 * len(call.op)
        found["caller"] = {"file": file, "line": line, "function": call.op.strip("_").lower()}
    return found
