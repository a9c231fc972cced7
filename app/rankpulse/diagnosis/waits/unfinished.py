"""Finds the operations that a rank is waiting in, from which the wait graph is built.

A rank can have unfinished operations in several groups, and it waits in the oldest. Two sorts are
left out: one that training has gone on beside, such as an asynchronous checkpoint's, and one that a
frozen or silent rank last reported but that has ended since. When the recorder does not show the
operations, they are inferred from SeqNums: a rank that has issued more collectives than the slowest
member of a group is taken to wait in the first one that this member has not issued. Inference
cannot tell which group's operation is the oldest, so it may give several.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from rankpulse.diagnosis import members
from rankpulse.diagnosis.snapshot import Rank, World
from rankpulse.report.limits import STILL_AFTER
from rankpulse.report.schema import GroupState, Operation

# An operation is in the background if its rank went on for at least this many seconds beside it.
_BACKGROUND_AFTER = 4.0
_ABORT_SECONDS = 120.0  # At most, from a timeout to the abort.
# The rank's state in the group, the operation, and whether that was inferred from SeqNums.
_Unfinished = tuple[GroupState, Operation, bool]


class UnfinishedOperations:
    """Finds each rank's unfinished operations in one snapshot, and caches facts about groups."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._surely_heard = world.heard_at - world.settings.silence
        self._lowest: dict[str, int] = {}  # By group: the lowest SeqNum that a member has issued.
        self._furthest: dict[str, int] = {}  # By group: the highest that a member has finished.

    def of(self, rank: Rank, pending: list[GroupState]) -> list[_Unfinished]:
        """Return the operations that a rank waits in.

        `pending` holds its state in each group in which it reports an unfinished operation.
        """
        own = rank.state
        is_plain = pending and rank.seen_at > self._surely_heard and not own.frozen
        found = is_plain and (
            self._plainly_oldest(pending, own.still) or self._plainly_ahead(rank, pending)
        )
        found = found or list(self._oldest_unfinished(rank))
        if pending:
            for state in own.groups:
                if state.replayed:
                    return found + self._unfinished_replays(rank)
        return found

    def _plainly_oldest(self, pending: list[GroupState], still: float) -> list[_Unfinished]:
        """Return the oldest operation if all are known and recent, and otherwise nothing.

        This is a short cut for the usual rank.
        """
        found, earliest = [], math.inf
        for state in pending:
            entry = state.pending
            if entry is None or entry.op is None or entry.unconfirmed:
                return []
            if state.still >= still + _BACKGROUND_AFTER or state.key not in self._world.groups:
                return []
            if (issued := entry.issued or 0) < earliest:
                found, earliest = [(state, entry, False)], issued
        return found

    def _plainly_ahead(self, rank: Rank, pending: list[GroupState]) -> list[_Unfinished]:
        """Return the inferred operations if all are unread and recent, and otherwise nothing.

        This is a short cut for the usual rank before it has read its recorder.
        """
        recent, groups = rank.state.still + _BACKGROUND_AFTER, self._world.groups
        for state in pending:
            if (
                (state.pending and state.pending.op)
                or state.still >= recent
                or state.key not in groups
            ):
                return []
        return [
            (state, self._awaited_in(state.key), True)
            for state in pending
            if self._is_ahead(rank, state)
        ]

    def _awaited_in(self, key: str) -> Operation:
        """Return the first collective that the slowest member of a group has not issued."""
        return Operation(None, self._lowest[key] + 1)

    def _oldest_unfinished(self, rank: Rank) -> Iterator[_Unfinished]:
        """Yield the oldest operation if the recorder shows it, or else those that are inferred."""
        states = [state for state in rank.state.groups if state.key in self._world.groups]
        pending = [(s, s.pending) for s in states if s.pending and not self._is_over(rank, s)]
        step_time = rank.state.step_time or 0
        # Training has gone on beside these, as it does beside an asynchronous checkpoint.
        beside = rank.state.still + max(_BACKGROUND_AFTER, 3 * step_time)
        foreground = [
            (state, entry)
            for state, entry in pending
            if state.still < beside or self._has_timed_out(state)
        ]
        if foreground or rank.state.still < max(_BACKGROUND_AFTER, 2 * step_time):
            pending = foreground
        known = [(state, entry) for state, entry in pending if entry.op and not entry.unconfirmed]
        unread = [state for state, entry in pending if entry.op is None]
        if known and not unread:
            # A send or receive with no time of issue is one that the rank is blocked in.
            yield *min(known, key=lambda item: item[1].issued or 0), False
            return
        blocked = rank.state.still >= STILL_AFTER and not rank.state.frozen
        blocked = blocked and rank.seems_blocked_by_peers
        candidates = unread + [state for state, _ in known]
        candidates += [state for state in states if blocked and not (candidates or state.pending)]
        ahead = [state for state in candidates if self._is_ahead(rank, state)]
        for state in ahead:
            yield state, self._awaited_in(state.key), True
        if not ahead and unread:
            yield unread[0], Operation(), True
        elif not ahead and blocked:
            yield from ((state, entry, True) for state, entry in pending)
            if not pending and rank.state.in_collective:
                blind = [state for state in states if state.blind and state.seq]
                for state in sorted(blind, key=lambda state: state.still)[:1]:
                    if not state.replayed and state.still < beside:
                        yield state, Operation(seq=state.seq), True

    def _has_timed_out(self, state: GroupState) -> bool:
        """Whether an operation on nccl2 has just timed out, and so is not in the background.

        nccl2 then releases the GPU, and the CPU runs on a little before the process aborts.
        """
        group = self._world.groups[state.key]
        if group.timeout is None or group.backend not in ("nccl2", "nccl-lazy"):
            return False
        return -STILL_AFTER <= state.still - group.timeout < _ABORT_SECONDS

    def _unfinished_replays(self, rank: Rank) -> list[_Unfinished]:
        """Return the inferred waits in groups that replay CUDA graphs.

        An unfinished operation may only be queued behind a graph, which no recorder shows.
        """
        return [
            (state, self._awaited_in(state.key), True)
            for state in waits_unseen(self._world, rank)
            if state.replayed and not state.pending and self._is_ahead(rank, state)
        ]

    def _is_over(self, rank: Rank, state: GroupState) -> bool:
        """Whether a wait that a frozen or silent rank last reported has ended since."""
        frozen, seq = rank.state.frozen, state.pending.seq if state.pending else None
        if not (frozen or self._world.is_silent(rank)):
            return False
        if frozen and frozen.stack_taken and not rank.seems_blocked_by_peers:
            return True
        if seq is None or (state.pending and state.pending.p2p):
            return not (frozen and frozen.stack_taken and frozen.why == "gil")
        if state.key not in self._furthest:
            self._furthest[state.key] = max(map(_finished_through, self._states_in(state.key)))
        return self._furthest[state.key] >= seq

    def _states_in(self, key: str) -> list[GroupState]:
        """Return the state in this group of each member that reports. The list is never empty."""
        ranks, numbers = self._world.ranks, members.reported(self._world, self._world.groups[key])
        return [ranks[n].state_in(key) or GroupState(key) for n in numbers] or [GroupState(key)]

    def _is_ahead(self, rank: Rank, state: GroupState) -> bool:
        """Whether it has issued a collective that it cannot have finished."""
        # With no recorder entry, a group's very first collective is one that is still connecting.
        if not (
            state.pending or state.blind or (state.seq == 1 and state.exact and not state.recent)
        ):
            return False
        if state.key not in self._lowest:
            self._lowest[state.key] = min(each.seq for each in self._states_in(state.key))
        return state.seq > self._lowest[state.key]


def waits_unseen(world: World, rank: Rank) -> list[GroupState]:
    """Return the groups in which a blocked rank's GPU may be waiting, unseen by any recorder."""
    state = rank.state
    blind = [each for each in state.groups if each.blind and each.key in world.groups]
    if not (blind and rank.still >= STILL_AFTER and rank.seems_blocked_by_peers):
        return []
    # The CPU does not run ahead by many steps, so older operations have finished.
    lately = state.still + max(_BACKGROUND_AFTER, 3 * (state.step_time or 0))
    return [each for each in blind if each.still < lately and world.groups[each.key].on_device]


def _finished_through(state: GroupState) -> int:
    """Return the highest SeqNum that the member is known to have finished."""
    if state.pending is None:
        return state.seq
    return 0 if state.pending.p2p else (state.pending.seq or 1) - 1
