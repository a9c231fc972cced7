"""Fires when a rank is steadily slower than its peers, so that they keep waiting for it.

Each rank reports the share of its time that it spent waiting, over several recent windows. The slow
rank is the one that waits least. This advisory names the ranks whose share is below their peers'
median in every window, and well below it on average.
"""

from __future__ import annotations

from collections import defaultdict
from operator import add
from statistics import fmean, median

from rankpulse.diagnosis import time_gained, wording
from rankpulse.diagnosis.snapshot import Rank, World
from rankpulse.diagnosis.verdict import Evidence, Verdict
from rankpulse.diagnosis.waits.graph import Waits

# How far below its peers' share a straggler's must be. For scale, a rank that is 30% slower makes
# the others wait for 23% of each step.
_EVERY_WINDOW, _ON_AVERAGE = 0.08, 0.15
# Among thousands of ranks some pass any fixed bar by chance, so it rises with their spread.
_DEVIATIONS = 6
_BY_THREAD = (
    "how long each rank's thread waits for its GPU. This shows a slow host. A slow GPU shows only "
    "on legacy NCCL, with TORCH_NCCL_ENABLE_TIMING=1"
)


def find(world: World, waits: Waits, now: float) -> Verdict | None:
    """Return an advisory that names the stragglers, with figures for the slowest."""
    # Pipeline stages differ by design, so each is compared only with its data-parallel peers.
    peers: dict[object, list[Rank]] = defaultdict(list)
    for rank in world.alive:
        if waiting := rank.state.waiting:
            alike = waiting.timed, len(waiting.shares), len(waiting.overlaps or ())
            peers[rank.state.pipeline_stage, alike].append(rank)
    slow = [found for ranks in peers.values() for found in _stragglers(world, ranks)]
    if not slow:
        return None
    gap, lead = max(slow, key=lambda found: found[0])
    assert lead.state.waiting is not None
    ranks = [rank for _, rank in slow]
    cost = f", about {gap * lead.state.step_time:.2g} s a step," if lead.state.step_time else ""
    own = fmean(lead.state.waiting.shares)
    signal = _BY_THREAD if lead.state.waiting.overlaps else "unfinished collectives"
    if lead.state.waiting.timed:
        signal = "NCCL's start events, which show a slow GPU as well as a slow host"
    evidence = [
        Evidence(f"Rank {lead.number} waits {own:.0%} of the time, and its peers {own + gap:.0%}."),
        Evidence(f"Signal used: {signal}."),
    ]
    if (busy := _busy_share(lead)) is not None and not lead.state.waiting.timed:
        evidence.append(Evidence(f"NVML: its GPU is idle {1 - busy:.0%} of the time."))
    if (gpu := lead.state.gpu) and gpu.throttled:
        evidence.append(Evidence(f"Its GPU is throttled by {' and '.join(gpu.throttled)}."))
    gains = world.findings.stragglers.get(lead.number, [])
    which = ", which" if len(ranks) == 1 else f"; rank {lead.number}"
    where = f"{which} spends the extra time on {time_gained.name(gains[0])}" if gains else ""
    return Verdict(
        kind="straggler",
        severity="warning",
        summary=(
            f"Others spend {gap:.0%} of their time{cost} waiting for {wording.who(ranks)}{where}."
        ),
        culprits=sorted(rank.number for rank in ranks),
        evidence=[*evidence, *time_gained.evidence(gains, "on its peers")],
        advice=(gains and time_gained.advice(gains[0]))
        or (
            "Look for work that only this rank does (logging, longer samples), a slow data source, "
            "or other load on its host. If the host is slow in other jobs too, exclude it."
        ),
    )


def _stragglers(world: World, ranks: list[Rank]) -> list[tuple[float, Rank]]:
    """Return those of some data-parallel peers that wait least, each with its gap to the rest."""
    readings = [rank.state.waiting for rank in ranks if rank.state.waiting]
    gaps = _outliers([each.shares for each in readings])
    if gaps and not readings[0].timed and (readings[0].overlaps or _runs_ahead(world, ranks[0])):
        # A slow host matters only if it lets its GPU's queue run empty, so that must show too.
        confirmed = starved = _starved_by_nvml(ranks)
        if readings[0].overlaps:
            both = [[*map(add, each.shares, each.overlaps or ())] for each in readings]
            exposed = set(_outliers(both))
            confirmed = exposed if starved is None else exposed & starved
        gaps = {index: gap for index, gap in gaps.items() if index in (confirmed or ())}
    return [(gap, ranks[index]) for index, gap in gaps.items()]


def _runs_ahead(world: World, rank: Rank) -> bool:
    """Whether it uses a backend on which an unfinished operation is no wait."""
    groups = (world.groups.get(state.key) for state in rank.state.groups if state.seq)
    return any(group and group.backend and group.on_device for group in groups)


def _starved_by_nvml(ranks: list[Rank]) -> set[int] | None:
    """Return the indices of the ranks whose GPUs are less busy than their peers'.

    The peers' GPUs spin while they wait. None means that NVML cannot tell: a reading is missing, or
    the ranks are not known to have a GPU each.
    """
    shares = [share for share in map(_busy_share, ranks) if share is not None]
    if len(shares) < len(ranks) or len({rank.identity.gpu for rank in ranks}) < len(ranks):
        return None
    usual = sorted(shares)[len(shares) // 2]
    return {index for index, share in enumerate(shares) if usual - share >= _EVERY_WINDOW}


def _busy_share(rank: Rank) -> float | None:
    return rank.state.gpu.busy_share if rank.state.gpu else None


def _outliers(shares: list[list[float]]) -> dict[int, float]:
    """Return the indices of the ranks that wait clearly less than usual, with their mean gaps."""
    if len(shares) < 2:
        return {}
    # The upper median, so that of two ranks each is compared with the other.
    usual = [sorted(window)[len(shares) // 2] for window in zip(*shares, strict=True)]
    if (sum(usual) - min(map(sum, shares))) / len(usual) < _ON_AVERAGE - 1e-9:
        return {}  # The usual case, at a fraction of the cost.
    gaps = [[peers - own for peers, own in zip(usual, each, strict=True)] for each in shares]
    means = [fmean(each) for each in gaps]
    spread = 1.5 * median(abs(mean) for mean in means) if len(shares) >= 16 else 0
    bar = max(_ON_AVERAGE, _DEVIATIONS * spread)
    return {
        index: mean
        for index, (mean, each) in enumerate(zip(means, gaps, strict=True))
        if mean >= bar and min(each) >= _EVERY_WINDOW
    }
