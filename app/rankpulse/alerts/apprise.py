"""Teams, Discord, Feishu, PagerDuty, e-mail and the other services that Apprise reaches."""

from __future__ import annotations

import logging
import re
from typing import Any

from rankpulse.alerts.destination import Destination, NotDelivered
from rankpulse.alerts.notice import Notice

_TYPES = {"critical": "failure", "ended": "failure", "warning": "warning", "recovered": "success"}


def check(destination: Destination) -> None:
    _client(destination)
    if destination.url.startswith("pagerduty"):
        destination.follow_up = False  # Apprise can only trigger, so a recovery would page too.


def send(destination: Destination, notice: Notice) -> None:
    facts = [f"{name}: {value}" for name, value in notice.facts.items()]
    # The link comes early, because some services cut a long message short.
    lines = [_inert(notice.summary), notice.link, *map(_inert, [*facts, notice.advice])]
    if not _client(destination).notify(
        title=_inert(notice.title),
        body="\n".join(lines).strip(),
        notify_type=_TYPES.get(notice.event, "info"),
        body_format="text",
    ):
        raise NotDelivered("Apprise could not deliver it; `apprise -vv -b test URL` shows why")


def _client(destination: Destination) -> Any:
    try:
        import apprise
    except ImportError:
        raise ValueError("Apprise needs the extra: install rankpulse[apprise]") from None
    logging.getLogger("apprise").disabled = True  # Its warnings quote the URL.
    client = apprise.Apprise()
    if not client.add(destination.url):
        raise ValueError("Apprise does not understand its URL")
    return client


def _inert(text: str) -> str:
    """Breaks up `@everyone`, `<!channel>` and `<at …>`, which these services act on."""
    return re.sub(r"(@|<(?=[!#a]))", "\\1\u200b", text)
