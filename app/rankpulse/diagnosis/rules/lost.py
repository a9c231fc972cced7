"""Fires when some ranks or the whole job have gone silent, and nothing else shows why.

The verdict names no culprit. It is a warning, since the ranks may be training and only unable to
report. But a whole job that falls silent while other jobs still report is critical.
"""

from __future__ import annotations

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.snapshot import RETURN_SECONDS, World
from rankpulse.diagnosis.verdict import Evidence, Severity, Verdict
from rankpulse.diagnosis.waits.graph import Waits


def find(world: World, waits: Waits, now: float) -> Verdict | None:
    """Return a verdict if the job, or some of its ranks, have been silent for too long."""
    severity: Severity = "warning"
    if world.alive and world.quiet_for(now) >= world.settings.job_silence:
        silent, subject = world.alive, "the job"
        evidence = "A break in the server's own network looks the same, so no rank is named."
        # A job that was at its end, or that never trained, is no loss worth a page.
        was_running = any(r.state.stage != "left" and not r.identity.world.standby for r in silent)
        if was_running and now - world.others_heard_at < world.settings.job_silence / 2:
            severity, evidence = (
                "critical",
                "Other jobs still report, so the server can be reached.",
            )
    else:
        silent = [rank for rank in world.alive if world.is_silent(rank)]
        silent = [rank for rank in silent if world.heard_at - rank.seen_at >= RETURN_SECONDS]
        silent = [rank for rank in silent if not world.may_have_finished(rank)]
        subject = wording.who(silent) if silent else ""
        evidence = "No rank waits for them, so they may be training and only unable to report."
    if not silent:
        return None
    since = max(rank.seen_at for rank in silent)
    return Verdict(
        kind="lost",
        severity=severity,
        summary=f"Nothing has been heard from {subject} for {wording.duration(now - since)}.",
        evidence=[Evidence(evidence)],
        advice="Ask the scheduler whether it still runs, and check its route to this server.",
        since=since,
        working=True,  # For all that is known, so it is never a reason to end the job.
    )
