"""Fires when a rank has failed by itself, was killed, or was the only one to get SIGTERM.

It names the ranks that died first, as `deaths.order` decides, and lists the other deaths as
fallout. The kind is "oom" if they ran out of memory, and otherwise "crash".
"""

from __future__ import annotations

from rankpulse.diagnosis import finiteness, gpu_health, wording
from rankpulse.diagnosis.deaths import description
from rankpulse.diagnosis.deaths.causes import fault_of
from rankpulse.diagnosis.deaths.order import TOGETHER, Deaths, exit_of
from rankpulse.diagnosis.snapshot import World
from rankpulse.diagnosis.verdict import Evidence, Verdict
from rankpulse.diagnosis.waits.graph import Waits

# Seconds to wait for the reports of an earlier death on another host, or of a job-wide kill.
SETTLE = 0.4


def find(world: World, waits: Waits, deaths: Deaths, now: float) -> Verdict | None:
    """Return a verdict on the first death, once reports of an earlier one have had time to come."""
    first, settle = deaths.first_causes, SETTLE
    if not first:
        first, settle = deaths.terminated_alone, TOGETHER
    if not first or now - first[0].seen_at < settle:
        return None
    lead, cause = first[0], deaths.causes[first[0].number]
    end = exit_of(lead)
    evidence = [Evidence(description.circumstances(world, lead), quote=end.error or "")]
    if end.output:
        evidence.append(Evidence("Its last output, which other ranks may share:", quote=end.output))
    evidence += wording.stacks(first)
    evidence += [Evidence(f"Its GPU reported {failure}.") for failure in gpu_health.failures(lead)]
    present = finiteness.first_nonfinite(world)
    if earlier := present or finiteness.first_nonfinite(world, even_if_over=True):
        evidence.append(Evidence(f"Before the crash: {finiteness.describe(world, earlier)}"))
    culprits = sorted(rank.number for rank in first)
    evidence += description.fallout_evidence(deaths, culprits)
    return Verdict(
        kind=description.kind_of(cause),
        severity="critical",
        summary=wording.sentence(f"{wording.who(first)} {description.story(lead, cause)}"),
        culprits=culprits,
        waiting=[number for number in waits.waiting if number not in culprits],
        evidence=evidence,
        advice=description.advice(lead, cause),
        fault=fault_of(end),
        since=lead.seen_at,
    )
