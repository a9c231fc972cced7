"""An incident as Markdown, in which a job's own text cannot become markup, a link or a mention."""

from __future__ import annotations

import re

from rankpulse.diagnosis import wording
from rankpulse.diagnosis.readings import Frame
from rankpulse.store.incidents import IncidentRecord


def as_markdown(incident: IncidentRecord, now: float) -> str:
    picture = incident.picture
    culprits = ", ".join(f"rank {c.rank} on {c.host} ({c.device})" for c in picture.culprits)
    facts = {
        "Job": incident.job_name + " (simulated)" * incident.simulated,
        "Ranks": f"{incident.world_size:,}, of which {len(incident.waiting):,} waited",
        "Severity": incident.severity,
        "Culprit": culprits or wording.spans(incident.culprits) or "not known",
        "Operation": incident.op,
        "SeqNum": incident.seq,
        "Group": picture.group or incident.group,
        "Step": incident.step,
        "Lasted": wording.duration(incident.lasted(now)),
    }
    rows = [
        f"| {name} | {_text(str(value))} |" for name, value in facts.items() if value is not None
    ]
    parts = [
        f"## {_text(incident.job_name)}: {_text(incident.kind)}",
        _text(incident.summary),
        "\n".join(["| | |", "|---|---|", *rows]),
        f"**What to do.** {_text(incident.advice.replace('`', ''))}",
        "### Evidence",
    ]
    for evidence in incident.evidence:
        parts.append(_text(evidence.text))
        parts += [_block(quoted) for quoted in (evidence.quote, _trace(evidence.stack)) if quoted]
    events = [f"- {wording.moment(each.at)}: {_text(each.text)}" for each in incident.timeline]
    return "\n\n".join([*parts, "### Timeline", "\n".join(events)]) + "\n"


def _trace(stack: list[Frame]) -> str:
    lines = (f'File "{f.file}", line {f.line}, in {f.function}\n  {f.code}'.rstrip() for f in stack)
    return "\n".join(lines)


def _text(words: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|~&#!])", r"\\\1", " ".join(words.split()))
    return escaped.replace("@", "@\u200b").replace("://", ":\u200b//")


def _block(words: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", words))])
    return f"{fence}text\n{words}\n{fence}"
