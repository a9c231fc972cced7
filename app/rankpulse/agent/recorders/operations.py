"""Turns recorder entries into a report's operations, named as the NCCL watchdog names them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from rankpulse.agent.recorders.base import Entry

Operation = dict[str, Any]

_NAMES = {
    "all_reduce": "ALLREDUCE",
    "all_reduce_barrier": "ALLREDUCE",
    "all_gather": "ALLGATHER",
    "_all_gather_base": "_ALLGATHER_BASE",
    "all_to_all": "ALLTOALL_BASE",
    "all_to_all_single": "ALLTOALL_BASE",
    "gather_single": "GATHER",
    "ALLGATHER_coalesced": "ALLGATHER",
    "REDUCE_SCATTER_coalesced": "REDUCE_SCATTER",
}
_UNEVEN_PARTS = {"_broadcast_oop": "ALLGATHER", "_reduce_oop": "REDUCE_SCATTER"}
_BATCH_ENDS = {"coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced"}
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
MAX_PEERS = 64


def operations(entries: Sequence[Entry], members: Sequence[int]) -> list[Operation]:
    """One group's operations, oldest first. `members` maps its ranks to global ranks."""
    batches: list[list[Entry]] = []
    for entry in entries:
        batch = [entry]
        if _name(entry) in _BATCH_ENDS:
            # A batch's members never retire. Only the entry that closes it tells its state.
            while batches and _belongs(batches[-1][-1], entry):
                batch[:0] = batches.pop()
        batches.append(batch)
    return [_operation(batch, members) for batch in batches]


def _name(entry: Entry) -> str:
    return str(entry["profiling_name"]).rpartition(":")[2]


def _belongs(part: Entry, end: Entry) -> bool:
    counters = ("collective_seq_id", "p2p_seq_id")
    return not part["retired"] and all(part[name] == end[name] for name in counters)


def _operation(batch: list[Entry], members: Sequence[int]) -> Operation:
    first, last = batch[0], batch[-1]
    operation: Operation = {"issued": last["time_created_ns"] / 1e9, "done": _is_done(last)}
    if last["state"] == "started":
        operation["started"] = True
    if first["is_p2p"]:
        return operation | _transfer(batch, members)
    name = _name(last)
    if _name(first) in _UNEVEN_PARTS:
        operation["op"] = _UNEVEN_PARTS[_name(first)]
    elif name == "all_to_all" and len(last["input_sizes"]) > 1:
        operation["op"] = "ALLTOALL"
    else:
        operation["op"] = _NAMES.get(name, "COALESCED" if "coalesced" in name else name.upper())
    operation["seq"] = last["collective_seq_id"]
    if len(batch) == 1 and last["input_sizes"] and last["input_dtypes"]:
        # The larger side is the whole of a gather or scatter, equal even when its parts are not.
        sides = (last["input_sizes"], last["output_sizes"])
        operation["elements"] = max(sum(map(math.prod, side)) for side in sides)
        operation["dtype"] = last["input_dtypes"][0]
    return operation


def _is_done(entry: Entry) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _transfer(batch: list[Entry], members: Sequence[int]) -> Operation:
    peers: dict[str, set[int]] = {"send": set(), "recv": set()}
    for entry in batch:
        if (match := _TRANSFER.search(_name(entry))) and int(match[2]) < len(members):
            peers[match[1]].add(members[int(match[2])])
    name = _name(batch[0])[:4].upper()
    return {
        "op": name if len(batch) == 1 and name in ("SEND", "RECV") else "COALESCED",
        "seq": batch[-1]["p2p_seq_id"],
        "p2p": True,
        "to": sorted(peers["send"])[:MAX_PEERS],
        "source": sorted(peers["recv"])[:MAX_PEERS],
    }
