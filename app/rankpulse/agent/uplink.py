"""POSTs reports from a thread of its own, so that no server can hold up whoever offers them."""

from __future__ import annotations

import gzip
import http.client
import json
import os
import random
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    import ssl

Receipt = dict[str, Any]

TIMEOUT = 5.0
MAX_BACKOFF = 8.0
_MAX_BATCH_BYTES = 2 << 20
_MAX_REPLY_BYTES = 1 << 20


class Refused(Exception):
    """The server did not answer as a rankpulse server that took the request."""

    def __init__(self, reason: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.status, self.retry_after = status, retry_after


class Connection:
    """Talks to the server directly: proxy variables are meant for the internet, not the cluster."""

    def __init__(self, server: str) -> None:
        self._server = server if "://" in server else f"http://{server}"
        self._http: http.client.HTTPConnection | None = None

    def post(self, reports: list[bytes], timeout: float = TIMEOUT) -> dict[str, Any]:
        body = b'{"clock":%.3f,"reports":[%b]}' % (time.monotonic(), b",".join(reports))
        reply = self.request("POST", "/api/v1/reports", body, timeout)
        try:
            receipts = [_checked(receipt) for receipt in reply["receipts"]]
            return {"receipts": receipts, "interval": min(max(0.2, float(reply["interval"])), 30)}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Refused("it answered with no receipts") from None

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        timeout: float = TIMEOUT,
        most_bytes: int = _MAX_REPLY_BYTES,
    ) -> dict[str, Any]:
        reused = self._http is not None
        try:
            return _reply(self._send(method, path, body, timeout), most_bytes)
        except Exception as error:
            self.close()
            if reused and isinstance(error, ConnectionError):  # Servers close idle connections.
                return self.request(method, path, body, timeout, most_bytes)
            raise

    def close(self) -> None:
        if self._http is not None:
            self._http.close()
            self._http = None

    def _send(
        self, method: str, path: str, body: bytes | None, timeout: float
    ) -> http.client.HTTPResponse:
        url = urlsplit(self._server)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise Refused("the address is not an http or https URL")
        if self._http is None and url.scheme == "https":
            self._http = http.client.HTTPSConnection(
                url.hostname, url.port, timeout=timeout, context=_trust()
            )
        self._http = self._http or http.client.HTTPConnection(url.hostname, url.port, timeout)
        headers = {"Content-Type": "application/json"}
        if body and len(body) > 8192:
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        if token := os.environ.get("RANKPULSE_TOKEN", "").strip():
            if not (token.isascii() and token.isprintable()):
                raise Refused("RANKPULSE_TOKEN holds characters that no token has")
            headers["Authorization"] = f"Bearer {token}"
        self._http.request(method, url.path.rstrip("/") + path, body, headers)
        return self._http.getresponse()


def _trust() -> ssl.SSLContext:
    """Our own context, because training scripts often turn the default one's checks off."""
    import ssl

    context = ssl.create_default_context()
    if authority := os.environ.get("RANKPULSE_CA"):
        try:
            context.load_verify_locations(os.path.expanduser(authority))
        except OSError as error:
            raise Refused(f"cannot use RANKPULSE_CA={authority}: {error.strerror}") from None
    return context


def _reply(response: http.client.HTTPResponse, most_bytes: int) -> dict[str, Any]:
    try:
        reply = json.loads(response.read(most_bytes))
    except (ValueError, RecursionError):
        reply = None
    status = response.status
    if isinstance(reply, dict) and (status == 200 or "receipts" in reply):
        return reply
    said = isinstance(reply, dict) and reply.get("error")
    reason = f"{said} (HTTP {status})" if said else f"it answered HTTP {status}, not as rankpulse"
    if status == 401:
        reason += ": check RANKPULSE_TOKEN"
    pause = response.getheader("Retry-After", "")
    raise Refused(reason, status, min(int(pause[:3]), 30) if pause.isdecimal() else 0)


def _checked(receipt: Any) -> Receipt:
    return {
        "process": str(receipt["process"]),
        "clock": float(receipt["clock"] or 0),
        "wants": [str(want) for want in receipt.get("wants", ())],
        "error": receipt.get("error") and str(receipt["error"])[:200],
    }


class Uplink:
    """Holds each process's latest report, and retries it until it is taken or replaced."""

    def __init__(self, server: str, on_receipt: Callable[[Receipt], None]) -> None:
        self._connection = Connection(server)
        self._on_receipt = on_receipt
        self._waiting: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._due = 0.0
        self._failures = 0
        self._closed = False
        threading.Thread(target=self._run, name="rankpulse-uplink", daemon=True).start()

    @property
    def idle(self) -> bool:
        return not self._waiting

    def offer(self, process: str, report: bytes, *, linger: float = 0, last: bool = False) -> None:
        """`linger` lets other reports join the POST. A `last` report does not wait for backoff."""
        with self._changed:
            if last or not (self._waiting or self._failures):
                self._due = time.monotonic() + linger
            self._waiting[process] = report
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while batch := self._next_batch():
            try:
                reply = self._connection.post(list(batch.values()))
            except Exception as error:
                with self._changed:
                    self._failures += 1
                    backoff = min(MAX_BACKOFF, 2 ** min(self._failures - 1, 10))
                    pause = backoff * random.SystemRandom().uniform(0.5, 1)
                    asked = error.retry_after if isinstance(error, Refused) else 0
                    self._due = time.monotonic() + (asked + pause / 2 if asked else pause)
                reason = str(error)[:200] or type(error).__name__
                receipts = [{"process": key, "failure": reason} for key in batch]
            else:
                with self._changed:
                    self._failures = 0
                    for process, report in batch.items():
                        if self._waiting.get(process) is report:
                            del self._waiting[process]
                receipts = [each | {"interval": reply["interval"]} for each in reply["receipts"]]
            for receipt in receipts:
                self._on_receipt(receipt)
        self._connection.close()

    def _next_batch(self) -> dict[str, bytes]:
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
