"""The outcomes of sending a report. The witness passes them on to the rank as JSON."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rankpulse.report.payload import Thread


class Receipt(NamedTuple):
    """The server has answered the report that `process` made at `clock`."""

    process: str
    clock: float
    wants: list[str]  # As in `schema.Receipt`.
    error: str | None  # Why the report was not stored, if it was not.
    interval: float  # Seconds until the next report.
    stop_interval: float = 0  # The same at the start of an unusual stop, or 0 for no sooner.


class Answer(NamedTuple):
    """The server's reply to a batch of reports."""

    receipts: list[Receipt]
    details_interval: float | None  # None from a server that takes no briefs.


class Undelivered(NamedTuple):
    """The server could not be reached, or refused the request. The uplink will try again."""

    process: str
    failure: str
    status: int = 0  # The HTTP status, if the server answered.


class ChildStack(NamedTuple):
    """The witness has read the stack of the child process that a report said the rank waits for."""

    pid: int
    stack: Thread


class Hurry(NamedTuple):
    """A stop on this host has been announced, and the server wants its reports this often."""

    every: float


class SpokenFor(NamedTuple):
    """The witness has reported the rank as frozen, so it must report as soon as it runs again."""

    frozen_for: float


class WitnessLost:
    """The witness has gone, perhaps with the latest report, so the rank must send another."""


Outcome = Receipt | Undelivered | ChildStack | Hurry | SpokenFor | WitnessLost
