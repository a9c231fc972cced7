"""One HTTP connection to the server, with the standard library alone."""

from __future__ import annotations

import gzip
import http.client
import json
import os
import socket
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rankpulse.common import descriptors

if TYPE_CHECKING:
    import ssl

TIMEOUT = 5.0
_MAX_REPLY_BYTES = 1 << 20


class Refused(Exception):
    """The request failed: it could not be made, was rejected, or got no rankpulse reply.

    `status` is the HTTP status, or 0 if there was none. `retry_after` is the pause in seconds that
    the server asked for, or 0.
    """

    def __init__(self, reason: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.status, self.retry_after = status, retry_after


class Connection:
    """A keep-alive connection to the server, which sends `RANKPULSE_TOKEN` with each request.

    It ignores proxy variables, since those are meant for the internet and not for the cluster.
    """

    def __init__(self, server: str) -> None:
        self._server = server if "://" in server else f"http://{server}"
        self._http: http.client.HTTPConnection | None = None
        self._descriptor: descriptors.Descriptor | None = None

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        timeout: float = TIMEOUT,
        most_bytes: int = _MAX_REPLY_BYTES,
    ) -> dict[str, Any]:
        """Send a request, and return the JSON object in the reply.

        If a reused connection turns out to be closed, try once more on a new one. Raise `Refused`
        for a bad address, token or reply. Network errors are raised as they are.
        """
        if self._is_taken:
            self.close()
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
            if self._is_taken:
                self._http.sock.detach()
            self._http.close()
            self._http = None

    @property
    def _is_taken(self) -> bool:
        """Whether the job has closed our socket, so that its number is no longer ours."""
        is_open = self._http is not None and self._http.sock is not None
        return (
            os.name == "posix" and is_open and not (self._descriptor and self._descriptor.is_ours)
        )

    def _connect(self, address: tuple[str, int], timeout: float, _: object) -> socket.socket:
        """As `socket.create_connection`, but out of the job's way before the slow part begins."""
        failure = OSError(f"{address[0]} has no address")
        for family, kind, protocol, _, target in socket.getaddrinfo(
            *address, type=socket.SOCK_STREAM
        ):
            descriptor = None
            try:
                with descriptors.at_work:
                    kept, descriptor = descriptors.keep_socket(
                        socket.socket(family, kind, protocol)
                    )
                kept.settimeout(timeout)
                kept.connect(target)
            except OSError as error:
                failure = error
                if descriptor:
                    kept.detach()
                    descriptor.close()
            else:
                self._descriptor = descriptor
                return kept
        raise failure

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
        self._http._create_connection = self._connect  # type: ignore[attr-defined]
        headers = {"Content-Type": "application/json"}
        if body and (zipped := compressed(body)):
            body, headers["Content-Encoding"] = zipped, "gzip"
        if token := os.environ.get("RANKPULSE_TOKEN", "").strip():
            if not (token.isascii() and token.isprintable()):
                raise Refused("RANKPULSE_TOKEN holds characters that no token has")
            headers["Authorization"] = f"Bearer {token}"
        self._http.request(method, url.path.rstrip("/") + path, body, headers)
        return self._http.getresponse()


def compressed(body: bytes) -> bytes | None:
    """Return a body in gzip, or None if it is too small to be worth that."""
    return gzip.compress(body, 1) if len(body) > 8192 else None


def _trust() -> ssl.SSLContext:
    """Return a TLS context that trusts the system's authorities and `RANKPULSE_CA`.

    It is our own, because training scripts often turn the default context's checks off.
    """
    import ssl

    context = ssl.create_default_context()
    if authority := os.environ.get("RANKPULSE_CA"):
        try:
            context.load_verify_locations(os.path.expanduser(authority))
        except OSError as error:
            raise Refused(f"cannot use RANKPULSE_CA={authority}: {error.strerror}") from None
    return context


def _reply(response: http.client.HTTPResponse, most_bytes: int) -> dict[str, Any]:
    """Return the reply's JSON object if it is a 200 or holds receipts, or else raise `Refused`."""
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
