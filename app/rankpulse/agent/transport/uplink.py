"""POSTs reports from a thread of its own, so that a slow server never blocks the caller."""

from __future__ import annotations

import json
import random
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankpulse.agent.transport.outcomes import Answer, Receipt, Undelivered
from rankpulse.common.http import Connection, Refused
from rankpulse.report.limits import LONGEST_INTERVAL, SHORTEST_INTERVAL

if TYPE_CHECKING:
    from rankpulse.agent.transport.briefs import Abridger

MAX_BACKOFF = 8.0  # Seconds.
_MAX_BATCH_BYTES = 2 << 20
_OLDEST_DETAILS = 300.0  # Seconds, whatever the server allows.


def read_reply(reply: Any, sends_briefs: bool) -> Answer:
    """Return what a reply says. Raise `Refused` if it is malformed.

    The reply is checked because something other than rankpulse may answer at the address. Only
    briefs are cheap enough to be sent sooner in a stop.
    """
    try:
        interval = within_limits(reply["interval"])
        takes_briefs = sends_briefs and "details_interval" in reply
        in_a_stop = within_limits(reply["stop_interval"]) if takes_briefs else 0
        receipts = [_receipt(each, interval, in_a_stop) for each in reply["receipts"]]
        details = min(_OLDEST_DETAILS, float(reply["details_interval"])) if takes_briefs else None
        return Answer(receipts, details)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refused("it answered with no receipts") from None


def backoff(failures: int, retry_after: float) -> float:
    """Return the pause after some failures in a row. Jitter keeps hosts from returning together."""
    longest = min(MAX_BACKOFF, 2.0 ** min(failures - 1, 10))
    pause = longest * random.SystemRandom().uniform(0.5, 1)
    return retry_after + pause / 2 if retry_after else pause


def within_limits(interval: Any) -> float:
    """Return the nearest interval that an agent accepts."""
    return min(max(SHORTEST_INTERVAL, float(interval)), LONGEST_INTERVAL)


def _receipt(answer: Any, interval: float, stop_interval: float) -> Receipt:
    process, clock = str(answer["process"]), float(answer["clock"] or 0)
    wants, error = list(map(str, answer.get("wants", ()))), answer.get("error")
    return Receipt(process, clock, wants, error and str(error)[:200], interval, stop_interval)


class Uplink:
    """Holds each process's latest report, and retries it until it is delivered or replaced.

    `on_outcome` is called on the uplink's thread, for each receipt and each failure. With an
    `abridger`, reports go as briefs to a server that takes them.
    """

    def __init__(
        self,
        server: str,
        on_outcome: Callable[[Receipt | Undelivered], None],
        abridger: Abridger | None = None,
    ) -> None:
        self._connection, self._abridger = Connection(server), abridger
        self._on_outcome = on_outcome
        self._posting = threading.Lock()  # Held while the connection is in use.
        self._waiting: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._due = 0.0
        self._failures = 0
        self._closed = False
        threading.Thread(target=self._run, name="rankpulse-uplink", daemon=True).start()

    @property
    def idle(self) -> bool:
        """Whether no report is waiting to be delivered."""
        return not self._waiting

    def offer(self, process: str, report: bytes, *, linger: float = 0, last: bool = False) -> None:
        """Queue a report, in place of any that is still waiting for the same process.

        `linger` is how many seconds to wait for other reports to join the POST. A `last` report
        does not wait for the backoff after a failure.
        """
        with self._changed:
            if last or not (self._waiting or self._failures):
                self._due = time.monotonic() + linger
            self._waiting[process] = report
            self._changed.notify()

    def post(self, path: str, body: bytes) -> dict[str, Any]:
        """POST on this thread, once the connection is free, and return the reply."""
        with self._posting:
            return self._connection.request("POST", path, body)

    def end_backoff(self) -> None:
        """Send the reports that wait after a failure now."""
        with self._changed:
            if self._failures:
                self._due = time.monotonic()
                self._changed.notify()

    def close(self) -> None:
        """Stop the thread after any POST under way. Reports that still wait are not sent."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while batch := self._next_batch():
            for outcome in self._post(batch):
                self._on_outcome(outcome)
        self._connection.close()

    def _post(self, batch: dict[str, bytes]) -> list[Receipt] | list[Undelivered]:
        try:
            reply = self.post("/api/v1/reports", self._body(batch))
            answer = read_reply(reply, sends_briefs=bool(self._abridger))
        except Exception as error:
            refused = error if isinstance(error, Refused) else Refused("")
            self._back_off(refused.retry_after)
            reason = str(error)[:200] or type(error).__name__
            return [Undelivered(process, reason, refused.status) for process in batch]
        again = self._abridger.take(answer) if self._abridger else set()
        with self._changed:
            self._failures = 0
            for process, report in batch.items():
                if self._waiting.get(process) is report and process not in again:
                    del self._waiting[process]
        return [receipt for receipt in answer.receipts if receipt.process not in again]

    def _body(self, batch: dict[str, bytes]) -> bytes:
        if not (self._abridger and self._abridger.is_on):
            return b'{"clock":%.3f,"reports":[%b]}' % (time.monotonic(), b",".join(batch.values()))
        briefs = self._abridger.batch(map(json.loads, batch.values()))
        timed = {"clock": round(time.monotonic(), 3), **briefs}
        return json.dumps(timed, separators=(",", ":"), ensure_ascii=False).encode()

    def _back_off(self, retry_after: float) -> None:
        with self._changed:
            self._failures += 1
            self._due = time.monotonic() + backoff(self._failures, retry_after)

    def _next_batch(self) -> dict[str, bytes]:
        """Wait until reports are due, and return those that fit one POST, or none once closed."""
        with self._changed:
            while not self._closed and (not self._waiting or time.monotonic() < self._due):
                self._changed.wait(self._due - time.monotonic() if self._waiting else None)
            batch: dict[str, bytes] = {}
            size = 0
            for process, report in self._waiting.items():
                size += len(report)
                if self._closed or (batch and size > _MAX_BATCH_BYTES):
                    break
                batch[process] = report
            return batch
