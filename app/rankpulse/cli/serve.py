"""Start the server."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import logging
import re
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rankpulse.cli import alerts
from rankpulse.cli.options import (
    Failure,
    add_database,
    amount,
    flag,
    needs_dependencies,
    port,
    seconds,
    switch,
)
from rankpulse.common.loopback import is_loopback
from rankpulse.diagnosis.settings import Settings
from rankpulse.monitor.pacing import DEFAULT_REPORT_RATE
from rankpulse.report.limits import LONGEST_INTERVAL

if TYPE_CHECKING:
    from rankpulse.access.policy import Access
    from rankpulse.store.sql.database import Database
    from rankpulse.store.tokens import Scope

_SCOPES: tuple[Scope, ...] = ("admin", "report", "read")
_FIRST_START = """
This server needs tokens. These are shown only now.
"""
# The tokens that a first start makes: their names, and the text that shows them.
_FIRST_TOKENS: dict[Scope, tuple[str, str]] = {
    "admin": ("first admin", "To sign in at {site}:\n    {secret}"),
    "report": (
        "first jobs",
        "For training jobs, which can read nothing with it:\n"
        "    export RANKPULSE_SERVER={site} RANKPULSE_TOKEN={secret}",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `rankpulse serve`."""
    add_address(parser)
    add_database(parser)
    group = parser.add_argument_group("load and storage")
    for name, default, unit, meaning in (
        (
            "report-rate",
            DEFAULT_REPORT_RATE,
            "N",
            "the reports a second to ask of all ranks together",
        ),
        ("keep-detail", 24, "HOURS", "keep each rank's own steps this long; 0 is for ever"),
        ("keep-jobs", 90, "DAYS", "keep an ended job this long; 0 is for ever"),
    ):
        flag(group, name, default, meaning, type=amount, metavar=unit)
    alerts.add_destinations(parser)
    thresholds = parser.add_argument_group("diagnosis, in seconds")
    for field in dataclasses.fields(Settings):
        name = field.name.replace("_", "-")
        flag(thresholds, name, field.default, field.metadata["help"], type=seconds, metavar="S")


def add_address(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say where a server listens and who may use it."""
    flag(parser, "host", "127.0.0.1", "the address to listen on")
    flag(parser, "port", 8600, "the port to listen on; 0 takes a free one", type=port)
    alerts.add_public_url(parser)
    group = parser.add_argument_group("access")
    switch(group, "auth", "require tokens on loopback too, as behind a proxy")
    switch(group, "no-auth", "require no tokens, on any address")
    flag(
        group,
        "allowed-hosts",
        None,
        "answer only to these and its own names",
        metavar="NAME,...",
    )
    for scope in _SCOPES:
        meaning = f"accept this token, with the scope {scope}"
        flag(group, f"{scope}-token", None, meaning, metavar=f"rp_{scope}_...")
    flag(group, "tls-cert", None, "serve HTTPS with this certificate chain", metavar="FILE")
    flag(group, "tls-key", None, "its key, if that is a file of its own", metavar="FILE")


def main(options: argparse.Namespace) -> int:
    """Run the server until it is stopped."""
    names = (field.name for field in dataclasses.fields(Settings))
    settings = Settings(**{name: getattr(options, name) for name in names})
    reloader, destinations = alerts.reloader_of(options), alerts.destinations_of(options)
    from rankpulse.store.cleanup.retention import Retention

    serve(
        options,
        options.db,
        settings,
        lambda url, database: None,
        destinations=destinations,
        reloader=reloader,
        report_rate=max(1, options.report_rate),
        retention=Retention(options.keep_detail * 3600, options.keep_jobs * 86400),
    )
    return 0


def serve(
    options: argparse.Namespace,
    location: str,
    settings: Settings,
    when_listening: Callable[[str, Database], None],
    **more: Any,
) -> None:
    """Open the database at `location`, and serve until stopped.

    `options` holds the flags of `add_address`. `when_listening` gets the server's URL and database
    just before requests are served. `more` goes to `create_app`.
    """
    with needs_dependencies():
        import uvicorn

        from rankpulse.server import create_app
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    listener = _listen(options.host, options.port)
    address, number = listener.getsockname()[:2]
    access = _access(options, on_loopback=is_loopback(address))
    given = _given_tokens(options)
    database = open_database(location)
    scheme = "https" if options.tls_cert else "http"
    host = f"[{options.host}]" if ":" in options.host else options.host
    local = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(address)
    url = f"{scheme}://{local or host}:{number}"
    site = options.public_url or f"{scheme}://{socket.gethostname() if local else host}:{number}"
    name = f"{socket.gethostname()} {address} {number}"
    app = create_app(database, settings, access=access, site=site, name=name, **more)
    app.state.replica, app.state.public_url = name, options.public_url
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=int(LONGEST_INTERVAL) + 5,
        timeout_graceful_shutdown=5,
        ssl_certfile=options.tls_cert,
        ssl_keyfile=options.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise Failure(f"cannot use --tls-cert and --tls-key: {error.strerror}") from None
    welcome = _prepare_tokens(database, site, given) if access.tokens else ""
    print(f"rankpulse is at {url} (database: {database})\n{welcome}", end="", flush=True)
    _warn_about(database)
    when_listening(url, database)
    tune_process()
    uvicorn.Server(config).run([listener])


def open_database(location: str) -> Database:
    """Return the database at `location`, migrated, or raise a `Failure` that says why not."""
    with needs_dependencies():
        from rankpulse.store.sql.database import Database, DatabaseProblem
    try:
        database = Database(location)
        database.migrate()
    except DatabaseProblem as problem:
        raise Failure(str(problem)) from None
    return database


def _warn_about(database: Database) -> None:
    """Log a warning if SQLite is on a network filesystem, or the database's clock differs."""
    from rankpulse.store import replicas
    from rankpulse.store.sql import filesystems

    log = logging.getLogger("rankpulse")
    if database.is_sqlite and (kind := filesystems.network_type(Path(str(database)))):
        log.warning(
            "%s is on a network filesystem (%s), where SQLite is slow and can be corrupted. Put it "
            "on a local disk, as with --db /var/tmp/rankpulse.db, or use Postgres.",
            database,
            kind,
        )
    with database.reading() as connection:
        if (skew := abs(replicas.clock(connection) - time.time())) > 0.5:
            log.warning("this clock is %.1f s off the database's. Replicas' must agree.", skew)


def tune_process() -> None:
    """Set the garbage collector, the GIL and the limit on open files for a busy server."""
    # Reports make many objects and few reference cycles, so garbage is collected seldom.
    gc.freeze()
    gc.set_threshold(300_000, 20, 100)
    sys.setswitchinterval(0.002)  # How long a page waits for the GIL after each query.
    with suppress(ImportError, ValueError, OSError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each host keeps a connection.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _access(options: argparse.Namespace, on_loopback: bool) -> Access:
    """Return the access settings. By default, only a server on loopback needs no tokens."""
    from rankpulse.access.policy import Access

    if options.auth and options.no_auth:
        raise Failure("--auth and --no-auth contradict each other", 2)
    if options.tls_key and not options.tls_cert:
        raise Failure("--tls-key needs --tls-cert", 2)
    listed = (options.allowed_hosts or "").lower().replace(",", " ").split()
    public = urlsplit(options.public_url or "")
    return Access(
        tokens=options.auth or not (on_loopback or options.no_auth),
        any_host=not (listed or (on_loopback and not options.auth)),
        hosts=(*listed, options.host.lower(), *filter(None, [public.hostname])),
        public_address=public.netloc.lower() or None,
    )


def _given_tokens(options: argparse.Namespace) -> dict[Scope, str]:
    """Return the secrets that the flags give, by scope. An error does not quote one."""
    given = {}
    for scope in _SCOPES:
        if secret := (getattr(options, f"{scope}_token") or "").strip():
            # Agents know by the prefix which tokens they must not pass on.
            if not re.fullmatch(rf"rp_{scope}_[\w-]{{32,128}}", secret, re.ASCII):
                raise Failure(
                    f"--{scope}-token must be rp_{scope}_ and then 32 to 128 random letters or "
                    "digits, as from `openssl rand -hex 32`",
                    2,
                )
            given[scope] = secret
    return given


def _prepare_tokens(database: Database, site: str, given: dict[Scope, str]) -> str:
    """Store the given tokens, make those that a first start lacks, and return the text to print."""
    from rankpulse.store import given_tokens, tokens

    shown = ""
    with database.writing() as connection:
        is_first_start = not tokens.every(connection)
        for scope, secret in given.items():
            for warning in given_tokens.accept(connection, scope, secret, time.time()):
                logging.getLogger("rankpulse").warning("%s", warning)
        for scope, (name, text) in _FIRST_TOKENS.items():
            if is_first_start and scope not in given:
                secret = tokens.create(connection, name, scope, time.time())
                shown += f"\n  {text.format(site=site, secret=secret)}\n"
    more = f"\n  To make more:\n    {database.command('token create --scope read')}\n"
    return shown and _FIRST_START + shown + more


def _listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise a `Failure` that says why not."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise Failure(f"cannot listen on {host}:{port}: {error.strerror or error}") from None
    # Connections inherit this. Without it, each reply waits 40 ms between its head and body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
