"""A place that alerts go to, and which alerts it wants."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Annotated, Literal

import msgspec

from rankpulse.diagnosis.verdict import SEVERITIES, Kind, Verdict
from rankpulse.store.jobs import Job


class Destination(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w.-]{1,60}$")]
    type: Literal["slack", "webhook", "apprise"]
    url: str = ""
    url_env: str = ""
    secret: str = ""
    secret_env: str = ""
    jobs: list[str] = []
    owners: list[str] = []
    labels: dict[str, str] = {}
    kinds: list[Kind] = []
    severity: Literal["warning", "critical"] = "critical"
    follow_up: bool = True  # Whether it also hears how an incident ends.

    def __repr__(self) -> str:
        return f"Destination({self.name})"  # The URL is a secret.

    def wants(self, job: Job, verdict: Verdict) -> bool:
        return (
            SEVERITIES.index(verdict.severity) >= SEVERITIES.index(self.severity)
            and (not self.kinds or verdict.kind in self.kinds)
            and _matches(job.name, self.jobs)
            and _matches(job.owner, self.owners)
            and all(
                key in job.labels and fnmatchcase(job.labels[key], pattern)
                for key, pattern in self.labels.items()
            )
        )


def _matches(text: str, patterns: list[str]) -> bool:
    return not patterns or any(fnmatchcase(text, pattern) for pattern in patterns)


class NotDelivered(Exception):
    """Why a message did not arrive. The text never holds the destination's URL."""

    def __init__(
        self,
        reason: str,
        fate: Literal["retry", "rejected", "gone"] = "retry",
        retry_after: float | None = None,
    ) -> None:
        super().__init__(reason)
        self.fate, self.retry_after = fate, retry_after
