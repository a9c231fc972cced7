"""Follows sends and receives. Gloo's recorder leaves them out, yet its counter includes them."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

from rankpulse.agent.patching import observe


class Transfer(NamedTuple):
    op: str
    group: str
    peer: int | None  # A rank in the group, or None for any.


# By group name: how far Gloo's counter has run ahead of its collective sequence number.
uncounted: Counter[str] = Counter()
# The groups that carry sends and receives, on any backend.
pipelines: set[str] = set()
# By thread: the transfer that it is blocked in.
blocked: dict[int, Transfer] = {}

_issued: weakref.WeakKeyDictionary[Any, Transfer] = weakref.WeakKeyDictionary()
_hooked: set[str] = set()


def follow(native: Any) -> None:
    """Start afresh for a new world. `native` is the module `torch._C._distributed_c10d`."""
    uncounted.clear()
    pipelines.clear()
    if "issue" not in _hooked:
        _hooked.add("issue")
        for method, op in (("send", "SEND"), ("recv", "RECV"), ("recv_anysource", None)):
            observe(native.ProcessGroup, method, after=partial(_issue, native, op))
        observe(native.ProcessGroup, "monitored_barrier", after=_monitored_barrier)


def _issue(native: Any, op: str | None, work: Any, group: Any, *args: Any, **kwargs: Any) -> None:
    name = group.group_name
    pipelines.add(name)
    if len(args) < 2 or not args[0][0].is_cpu or work is None:
        return
    uncounted[name] += 1
    _issued[work] = Transfer(op or "RECV", name, args[1] if op else None)
    if "wait" not in _hooked:  # Only jobs that send over Gloo pay for this hook.
        _hooked.add("wait")
        observe(native.Work, "wait", before=_begin_wait, always=_end_wait)


def _monitored_barrier(result: object, group: Any, *args: Any, **kwargs: Any) -> None:
    # It is a send and a receive between rank 0 and each other rank, and counts as two collectives.
    if group.rank() == 0:
        uncounted[group.group_name] += 2 * (group.size() - 2)


def _begin_wait(work: Any, *args: Any, **kwargs: Any) -> None:
    if transfer := _issued.get(work):
        blocked[threading.get_ident()] = transfer


def _end_wait() -> None:
    blocked.pop(threading.get_ident(), None)
