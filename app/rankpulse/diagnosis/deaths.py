"""Orders a world's deaths, and decides which of them began it."""

from __future__ import annotations

from functools import cached_property

from rankpulse.diagnosis.causes import Cause, cause_of
from rankpulse.diagnosis.snapshot import Rank, World

# Deaths this close are one event: reports from different hosts are not ordered more finely.
TOGETHER = 1.5
FALLOUT: tuple[Cause, ...] = ("peer", "timeout", "size_mismatch")


class Deaths:
    def __init__(self, world: World) -> None:
        self._world = world
        ended = sorted(world.ranks.values(), key=lambda rank: rank.seen_at)
        self.causes = {r.number: cause_of(r.state.exit) for r in ended if r.state.exit}
        self.unclean = [r for r in ended if self.causes.get(r.number, "clean") != "clean"]

    def of(self, *causes: Cause) -> list[Rank]:
        return [rank for rank in self.unclean if self.causes[rank.number] in causes]

    @cached_property
    def first_causes(self) -> list[Rank]:
        """The ranks that failed by themselves, before anything else had gone wrong."""
        if not self.unclean:
            return []
        began = self.unclean[0].seen_at
        # A launcher kills whoever outlives its SIGTERM, and a failing rank can be slow to exit.
        signalled = min((rank.seen_at for rank in self.of("cancel")), default=float("inf"))
        killed = [
            r for r in self.of("killed") if r.seen_at < min(began + TOGETHER, signalled + 0.05)
        ]
        failed = self.of("crash", "device", "device_oom", "host_oom")
        if self.causes[self.unclean[0].number] != "peer":
            failed = [rank for rank in failed if rank.seen_at < began + TOGETHER]
        if len(killed) == len(self._world.ranks) > 1:
            return []  # Nothing kills every rank at once but a person or a scheduler.
        own = sorted(killed + failed, key=lambda rank: rank.seen_at)
        same = [rank for rank in own if _signature(rank) == _signature(own[0])]
        return [rank for rank in same if rank.seen_at < own[0].seen_at + TOGETHER]

    @cached_property
    def terminated_alone(self) -> list[Rank]:
        """Ranks that got SIGTERM first, when others on their host got none."""
        signalled = self.of("cancel")
        hosts = {rank.identity.host for rank in signalled}
        spared = [r for r in self._world.alive + self.of("peer") if r.identity.host in hosts]
        alone = len(signalled) == 1 and signalled[0].state.exit
        if alone and alone.signal == "SIGTERM" and spared and self.unclean[0] is signalled[0]:
            return signalled
        return []

    @property
    def cancelled(self) -> bool:
        if not self.unclean or self.first_causes or self.terminated_alone:
            return False
        if not (signalled := self.of("cancel")):
            return not self.of(*FALLOUT)
        # A launcher's SIGTERM that follows a failure, or an early exit, cancels nothing.
        earlier = [rank for rank in self.of(*FALLOUT) if rank.seen_at < signalled[0].seen_at]
        return not earlier or (
            not self.of("timeout", "size_mismatch")
            and not self.left_early
            and any(r.identity.host not in {e.identity.host for e in earlier} for r in signalled)
            and signalled[0].seen_at - earlier[0].seen_at < 0.1
        )

    @cached_property
    def left_early(self) -> list[Rank]:
        """Ranks that ended cleanly or destroyed their group before a peer lost its connection."""
        broken = self.of("peer")
        return [
            rank
            for rank in self._world.ranks.values()
            if broken
            and self.causes.get(rank.number) not in FALLOUT
            and (self.causes.get(rank.number) == "clean" or rank.state.stage == "left")
            and rank.seen_at - rank.state.left_for < broken[0].seen_at + 0.5
        ]


def _signature(rank: Rank) -> object:
    end = rank.state.exit
    return end and (end.signal, end.code, end.host_oom, (end.error or "").partition(":")[0])
