"""Start the server."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import socket
from collections.abc import Callable

from rankpulse.cli.options import Failure, flag, needs_dependencies, port, seconds
from rankpulse.diagnosis.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address(parser)
    flag(parser, "db", "rankpulse.db", "a SQLite file, or a Postgres URL", metavar="PATH_OR_URL")
    thresholds = parser.add_argument_group("diagnosis, in seconds")
    for field in dataclasses.fields(Settings):
        name = field.name.replace("_", "-")
        flag(thresholds, name, field.default, field.metadata["help"], type=seconds, metavar="S")


def add_address(parser: argparse.ArgumentParser) -> None:
    flag(parser, "host", "127.0.0.1", "the address to listen on")
    flag(parser, "port", 8600, "the port to listen on; 0 takes a free one", type=port)


def main(options: argparse.Namespace) -> int:
    names = (field.name for field in dataclasses.fields(Settings))
    settings = Settings(**{name: getattr(options, name) for name in names})
    serve(options.host, options.port, options.db, settings, lambda url: None)
    return 0


def serve(
    host: str, port: int, location: str, settings: Settings, when_listening: Callable[[str], None]
) -> None:
    with needs_dependencies():
        import uvicorn

        from rankpulse.server import create_app
        from rankpulse.store.database import Database, DatabaseProblem
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    listener = _listen(host, port)
    try:
        database = Database(location)
        database.migrate()
    except DatabaseProblem as problem:
        raise Failure(str(problem)) from None
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    url = f"http://{shown}:{listener.getsockname()[1]}"
    print(f"rankpulse is at {url} (database: {database})", flush=True)
    when_listening(url)
    config = uvicorn.Config(
        create_app(database, settings),
        log_level="warning",
        timeout_keep_alive=35,
        timeout_graceful_shutdown=5,
    )
    uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise Failure(f"cannot listen on {host}:{port}: {error.strerror or error}") from None
    # Connections inherit this. Without it, each reply waits 40 ms between its head and body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
