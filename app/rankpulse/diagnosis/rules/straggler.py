"""The rank that others keep waiting for. It is the one that itself waits least."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean, median

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.snapshot import Rank, World
from rankpulse.diagnosis.verdict import Evidence, Verdict
from rankpulse.diagnosis.waits import Waits

# A rank that is 30% slower makes the others wait for 23% of each step.
_EVERY_WINDOW, _ON_AVERAGE = 0.08, 0.15
# Among thousands of ranks some pass any fixed bar by chance, so it rises with their spread.
_DEVIATIONS = 6


def find(world: World, waits: Waits, now: float) -> Verdict | None:
    # Pipeline stages differ by design, so each is compared only with its replicas.
    replicas: dict[object, list[Rank]] = defaultdict(list)
    for rank in world.alive:
        if waiting := rank.state.waiting:
            replicas[rank.state.pipeline_stage, waiting.timed, len(waiting.shares)].append(rank)
    slow = [found for ranks in replicas.values() for found in _outliers(ranks)]
    if not slow:
        return None
    gap, lead = max(slow, key=lambda found: found[0])
    assert lead.state.waiting is not None
    ranks = [rank for _, rank in slow]
    cost = f", about {gap * lead.state.step_time:.2g} s a step" if lead.state.step_time else ""
    own = fmean(lead.state.waiting.shares)
    signal = (
        "NCCL's start events, which show a slow GPU as well as a slow host"
        if lead.state.waiting.timed
        else "unfinished collectives, sampled on the CPU. A slow GPU enqueues on time and may not "
        "show here; TORCH_NCCL_ENABLE_TIMING=1 reveals it"
    )
    evidence = [
        Evidence(f"Rank {lead.number} waits {own:.0%} of the time, and its peers {own + gap:.0%}."),
        Evidence(f"Signal used: {signal}."),
    ]
    if (gpu := lead.state.gpu) and gpu.throttled:
        evidence.append(Evidence(f"Its GPU is throttled by {' and '.join(gpu.throttled)}."))
    return Verdict(
        kind="straggler",
        severity="warning",
        summary=f"Others spend {gap:.0%} of their time waiting for {wording.who(ranks)}{cost}.",
        culprits=sorted(rank.number for rank in ranks),
        evidence=evidence,
        advice=(
            "Look for work that only this rank does (logging, longer samples), a slow data source, "
            "or other load on its host. If the host is slow in other jobs too, exclude it."
        ),
    )


def _outliers(ranks: list[Rank]) -> list[tuple[float, Rank]]:
    shares = [rank.state.waiting.shares for rank in ranks if rank.state.waiting]
    if len(ranks) < 2:
        return []
    # The upper median, so that of two ranks each is compared with the other.
    usual = [sorted(window)[len(ranks) // 2] for window in zip(*shares, strict=True)]
    gaps = [[peers - own for peers, own in zip(usual, each, strict=True)] for each in shares]
    means = [fmean(each) for each in gaps]
    spread = 1.5 * median(abs(mean) for mean in means) if len(ranks) >= 16 else 0
    bar = max(_ON_AVERAGE, _DEVIATIONS * spread)
    return [
        (mean, rank)
        for rank, mean, each in zip(ranks, means, gaps, strict=True)
        if mean >= bar and min(each) >= _EVERY_WINDOW
    ]
