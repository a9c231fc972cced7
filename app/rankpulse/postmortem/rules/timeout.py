"""Something timed out and nothing shows why. Nobody is blamed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from rankpulse.diagnosis import stop_evidence, wording
from rankpulse.diagnosis.verdict import Evidence, Verdict
from rankpulse.diagnosis.waits import Waits
from rankpulse.postmortem import endings, logged
from rankpulse.postmortem.facts import Counters, DumpSignal, Fact, Timeout, earliest, ranks_of, who
from rankpulse.postmortem.scene import Scene

_MAX_CITED = 4
_UNKNOWN = "and the files do not show which rank held it up"
_ADVICE = (
    "Add every host's log and every rank's Flight Recorder dump, if there are any. Next time, "
    "start the job with `rankpulse run`, or set TORCH_FR_BUFFER_SIZE=2000 (before torch 2.8, "
    "TORCH_NCCL_TRACE_BUFFER_SIZE) and TORCH_NCCL_DUMP_ON_TIMEOUT=1."
)


def find(scene: Scene) -> Verdict | None:
    waits = Waits(scene.world)
    verdict = _from_timeouts(scene) or _from_stops(scene, waits) or _from_other_signs(scene)
    if verdict:
        verdict.waiting = sorted({*verdict.waiting, *waits.waiting})
        waiters = (scene.world.ranks[number] for number in verdict.waiting)
        verdict.evidence += [*wording.stacks(waiters), *_leads(scene, waits, verdict.waiting)]
    return verdict


def _verdict(summary: str, evidence: list[Evidence], waiting: list[int]) -> Verdict:
    return Verdict(
        kind="timeout",
        severity="critical",
        summary=wording.sentence(summary),
        waiting=waiting,
        evidence=evidence,
        advice=_ADVICE,
    )


def _from_timeouts(scene: Scene) -> Verdict | None:
    if not scene.timeouts:
        return None
    first = earliest([each for each in scene.timeouts if each.op] or scene.timeouts)
    alike: dict[object, list[Timeout]] = defaultdict(list)
    for timeout in [first, *(each for each in scene.timeouts if each is not first)]:
        alike[timeout.op, timeout.seq].append(timeout)
    evidence = [
        same[0].cited(wording.sentence(f"{who(same)} waited in {logged.operation_of(same[0])}"))
        for same in list(alike.values())[:_MAX_CITED]
    ]
    after = f" after {wording.duration(first.seconds)}" if first.seconds else ""
    summary = f"{logged.operation_of(first)} timed out{after}, {_UNKNOWN}"
    verdict = _verdict(summary, evidence, ranks_of(scene.timeouts))
    verdict.group, verdict.seq, verdict.op = first.line.group, first.seq, first.op
    return verdict


def _from_stops(scene: Scene, waits: Waits) -> Verdict | None:
    if not waits.stops:
        return None
    stop = stop_evidence.leading(
        [s for each in waits.chain_ends.values() for s in each] or waits.stops
    )
    summary = (
        f"{wording.operation(stop.operation)} of {stop.group.label} did not finish, {_UNKNOWN}"
    )
    source = scene.positions.ranks[min(stop.waiters)].source
    verdict = _verdict(summary, [source, *stop_evidence.chain(waits, stop)], [])
    verdict.group, verdict.seq = stop.group.name, stop.operation.seq
    verdict.op = None if stop.operation.op == logged.UNKNOWN_OP else stop.operation.op
    return verdict


def _from_other_signs(scene: Scene) -> Verdict | None:
    if stuck := scene.facts.troubles("heartbeat"):
        summary = f"the NCCL watchdog of {who(stuck)} got stuck, and the files do not show why"
        return _verdict(summary, [], ranks_of(stuck))
    counters = scene.facts.of(Counters)
    signs: list[Fact] = [d for d in scene.endings.fallout if endings.cause(d) == "timeout"]
    signs += [each for each in counters if each.failed_at]
    waiting = ranks_of(signs)
    if not (signs := signs or [*counters]):
        return None
    evidence = [signs[0].cited(f"From {who(signs[:1])}.")]
    verdict = _verdict(f"an operation timed out, {_UNKNOWN}", evidence, waiting)
    verdict.seq = next((each.failed_at for each in counters if each.failed_at), None)
    return verdict


def _leads(scene: Scene, waits: Waits, waiting: list[int]) -> Iterator[Evidence]:
    if stuck := scene.facts.troubles("heartbeat"):
        yield stuck[0].cited(
            f"The watchdog of {who(stuck)} stopped. A stuck GPU does that, but so does waiting "
            "for another rank inside a CUDA call."
        )
    signals = scene.facts.of(DumpSignal)
    if signals and not any(each.line.in_default_group for each in scene.timeouts):
        yield signals[0].cited(
            "A dump signal has the default group's counters, whichever group timed out, so they "
            "do not show who is behind."
        )
    for warning in scene.facts.troubles("warning")[:1]:
        yield warning.cited("NCCL also warned.")
    unseen = set(waits.chain_ends) or set(range(scene.world.size)) - set(waiting)
    if waiting and unseen:
        yield Evidence(
            f"Nothing shows {wording.ranks(unseen)} waiting. Look there first, but it is no "
            "proof: files may be missing, and a victim can be stopped before it says anything."
        )
