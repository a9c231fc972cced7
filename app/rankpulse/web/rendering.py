"""Renders pages: the Jinja environment, its filters, and the headers that every page gets."""

from __future__ import annotations

import re
import time
from itertools import groupby
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from rankpulse import __version__, bundled
from rankpulse.common.digest import digest
from rankpulse.common.job_output import own_lines
from rankpulse.diagnosis import wording
from rankpulse.diagnosis.kinds import KINDS
from rankpulse.diagnosis.own_code import is_library_file
from rankpulse.diagnosis.verdict import Verdict
from rankpulse.report.limits import stale_after
from rankpulse.report.schema import Frame
from rankpulse.report.vocabulary import DRIVERS
from rankpulse.store.world.outcomes import Failure
from rankpulse.views.conditions import CONDITIONS

# The words for each value of `Verdict.fault`.
_FAULTS = {
    "job": "The job",
    "setup": "Its set-up",
    "host": "The host",
    "storage": "Storage",
    "network": "The network",
}
_HEADERS = {
    # Plotly styles its charts inline.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "base-uri 'none'; form-action 'self'; object-src 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _with_code(text: str) -> Markup:
    """Escape text for HTML, and turn each span in backticks into a `<code>` element."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _frame_runs(stack: list[Frame]) -> list[tuple[bool, list[Frame]]]:
    """Split a stack into runs of frames, innermost first, each marked as library code or not."""
    return [(library, list(run)) for library, run in groupby(reversed(stack), wording.is_library)]


def _operation_colour(op: str) -> str:
    """Return the CSS class of an operation's family."""
    families = ("allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall")
    return next((f"op-{name}" for name in families if name in op.lower()), "op-other")


def _incident_colour(incident: Verdict | Failure) -> str:
    """Return the CSS class of an open incident on its job's page."""
    colour = KINDS[incident.kind].colour
    return incident.severity if colour == "severity" else colour


def _runs(letters: str) -> str:
    """Run-length encode a string of letters, as in "w137c1w118"."""
    return "".join(f"{letter}{len(list(run))}" for letter, run in groupby(letters))


def _query_of(filters: dict[str, object], **changes: object) -> str:
    """Return a link to the same page with some of its `filters` changed. An empty one goes."""
    kept = {name: value for name, value in (filters | changes).items() if value not in ("", None)}
    return f"?{urlencode(kept)}"


def _polyline(points: list[tuple[int, float]]) -> str:
    """Return a curve's points for an SVG box of 100 by 100."""
    steps, values = zip(*points, strict=True)
    low, high = min(values), max(values)
    # A steady curve is drawn flat, and not as its noise magnified.
    height = max(high - low, 0.2 * abs(high)) or 1
    across = (100 * (step - steps[0]) / (steps[-1] - steps[0]) for step in steps)
    down = (50 - 100 * (value - (low + high) / 2) / height for value in values)
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(across, down, strict=True))


_templates = Environment(
    loader=FileSystemLoader(bundled.folder("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(stale_after=stale_after, drivers=DRIVERS, query_of=_query_of)
_templates.filters.update(
    duration=wording.duration,
    spans=wording.spans,
    counted=wording.count,
    own_frame=wording.own_frame,
    frame_runs=_frame_runs,
    with_code=_with_code,
    pace=lambda seconds: "" if seconds is None else wording.pace(seconds),
    size=wording.size,
    function_at=wording.function_at,
    is_library_file=is_library_file,
    digest=lambda text: digest(text)[:12],
    spoils_result=lambda found: found.severity == "critical" and KINDS[found.kind].spoils_result,
    kind={kind: traits.title for kind, traits in KINDS.items()}.get,
    fault=_FAULTS.get,
    incident_colour=_incident_colour,
    condition=CONDITIONS.get,
    moment=wording.moment,
    number="{:,}".format,
    sentence=lambda text: text[:1].upper() + text[1:],
    colour=_operation_colour,
    runs=_runs,
    polyline=_polyline,
    own_lines=own_lines,
)


def root_of(request: Request) -> str:
    """Return the relative address of the site's root, such as "../../".

    Relative addresses work under any path prefix that a reverse proxy adds.
    """
    return "../" * (int(request.scope["path"].count("/")) - 1) or "./"


def render(request: Request, template: str, status: int = 200, **context: Any) -> HTMLResponse:
    """Return a page from a template, with `context` and the variables that every page uses."""
    token = getattr(request.state, "token", None)
    page = _templates.get_template(template).render(
        root=root_of(request),
        now=time.time(),
        version=__version__,
        token=token,
        may_change=token is None or token.has("admin"),
        may_operate=lambda owner: token is None or token.may_operate(owner),
        destinations=[each.name for each in request.app.state.dispatcher.destinations],
        **context,
    )
    return HTMLResponse(page, status, _HEADERS)
