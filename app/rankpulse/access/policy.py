"""Says what a request needs in order to be allowed.

A route that is not listed here needs the scope `read` to look, and `admin` to change anything.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from rankpulse.common.loopback import is_loopback
from rankpulse.store.tokens import Scope

SAFE_METHODS = ("GET", "HEAD")
_OPEN = ("/healthz", "/signin", "/signout")  # The paths that need no token.
# The paths to which a report token may post.
_REPORTING = ("/api/v1/reports", "/api/v1/stops", "/api/v1/check-ins", "/api/v1/uploads")
# The paths that an operate token may change. Each route also checks the job's owner.
_OPERATING = re.compile(
    r"/api/v1/(jobs/[^/]+/(mute|stacks|ranks/[^/]+/profile)|incidents/[^/]+/mute|alerts/[^/]+/resend)"
)


def scope_needed(method: str, path: str) -> Scope | None:
    """Return the scope that a request needs, or None if it needs no token."""
    if path in _OPEN or (method in SAFE_METHODS and path.startswith("/static/")):
        return None
    if method in SAFE_METHODS:
        return "read"
    if _OPERATING.fullmatch(path):
        return "operate"
    return "report" if method == "POST" and path in _REPORTING else "admin"


@dataclass(frozen=True)
class Access:
    """A server's access settings. The default lets everyone in."""

    tokens: bool = False  # Whether requests need a token.
    # Whether any Host header will do. On loopback, a foreign one means DNS rebinding.
    any_host: bool = True
    hosts: tuple[str, ...] = ()  # The names that are accepted otherwise, besides loopback's.
    public_address: str | None = None  # The host and port that browsers use, behind a proxy.

    def accepts_host(self, header: str) -> bool:
        """Whether the server answers to the name in a Host header."""
        if self.any_host:
            return True
        return _is_among(header, self.hosts)

    def is_cross_site(self, headers: Headers, by_cookie: bool) -> bool:
        """Whether a request may have been made by another site's page.

        Browsers say where a request comes from. Scripts do not, but they also have no session
        cookie, so a request that does not say is suspect only if it signs in `by_cookie`.
        """
        if site := headers.get("sec-fetch-site"):
            return site not in ("same-origin", "none")
        if (origin := headers.get("origin")) is None:
            return by_cookie
        own = headers.get("host"), headers.get("x-forwarded-host")
        return origin.partition("://")[2] not in (*own, self.public_address)


@lru_cache(maxsize=64)
def _is_among(header: str, hosts: tuple[str, ...]) -> bool:
    """Whether a Host header is well formed, and names loopback or one of `hosts`."""
    try:
        name = urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return False
    return is_loopback(name) or name in hosts
