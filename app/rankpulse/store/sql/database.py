"""Opens and migrates the database, and hides what differs between SQLite and Postgres."""

from __future__ import annotations

import logging
import shlex
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import (
    ArgumentError,
    DBAPIError,
    InterfaceError,
    InternalError,
    OperationalError,
)
from sqlalchemy.exc import TimeoutError as PoolTimeout

from rankpulse import bundled
from rankpulse.store.sql import locks, postgres, sqlite_driver

log = logging.getLogger("rankpulse")

# What a full disk, a lock, a restart or a broken connection raises.
UNAVAILABLE = (OperationalError, InterfaceError, InternalError, PoolTimeout)
_LOG_OUTAGE_EVERY = 10.0  # Seconds.
_outage_logged_at = -_LOG_OUTAGE_EVERY


class DatabaseProblem(Exception):
    """The database cannot be used. The message is meant for the user."""


class _FairLock:
    """A lock that threads get in the order in which they asked for it.

    `threading.Lock` promises no order. Under load the ingest writer would release it and take it
    back at once, again and again, and a diagnosis could never be saved.

    Each thread queues a private lock, and the head of the queue holds the shared one. A thread that
    is not first acquires its private lock twice, and so blocks until the thread ahead of it leaves
    and releases that lock.
    """

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._queue: deque[threading.Lock] = deque()

    def __enter__(self) -> None:
        turn = threading.Lock()
        with self._guard:
            if self._queue:
                turn.acquire()
            self._queue.append(turn)
        turn.acquire()

    def __exit__(self, *exception: object) -> None:
        with self._guard:
            self._queue.popleft()
            if self._queue:
                self._queue[0].release()


class Database:
    """A SQLite file or a Postgres database, with many readers and one writing connection."""

    def __init__(self, location: str) -> None:
        """`location` is a SQLite file's path, or a `sqlite://` or `postgresql://` URL."""
        self.url = _url(location)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._write_lock = _FairLock()
        try:
            self._readers = self._engine(
                pool_size=10, max_overflow=-1, isolation_level="AUTOCOMMIT"
            )
            # Writes always use the same connection, so that SQLite's page cache stays valid.
            self._writer = self._engine(pool_size=1, max_overflow=0)
        except ImportError:
            raise DatabaseProblem("Postgres needs the extra: install rankpulse[postgres]") from None
        except (sqlite_driver.TooOld, ArgumentError, ValueError) as error:
            raise DatabaseProblem(f"cannot open {self}: {error}") from None

    def _engine(self, **options: Any) -> Engine:
        """Return an engine with this kind of database's connection settings."""
        if not self.is_sqlite:
            return postgres.engine(self.url, **options)
        arguments = {"timeout": 10, "cached_statements": 256}
        engine = create_engine(
            self.url, module=sqlite_driver.load(), connect_args=arguments, **options
        )
        megabytes = 2 if "isolation_level" in options else 64
        event.listen(engine, "connect", lambda opened, _: _configure_sqlite(opened, megabytes))
        return engine

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Yield a connection outside any transaction, so each query sees the latest commit."""
        with self._readers.connect() as connection:
            yield connection

    @contextmanager
    def writing(self, scope: locks.Scope | None = None) -> Iterator[Connection]:
        """Yield a transaction that excludes all other writers, or with a `scope` those of its jobs.

        Within this process, writers always take turns.
        """
        with self._write_lock, self._writer.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                locks.take(connection, scope)
            yield connection

    def migrate(self) -> None:
        """Upgrade the schema to this version's.

        Replicas that start together take turns, and only the first finds anything to do.
        """
        try:
            with self._write_lock, self._writer.begin() as connection:
                if self.is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                else:
                    locks.take_for_migration(connection)
                command.upgrade(migration_config(connection), "head")
        except CommandError as error:
            raise DatabaseProblem(
                f"{self} is from a newer rankpulse ({error}). Upgrade, or restore a backup"
            ) from None
        except DBAPIError as error:
            raise DatabaseProblem(f"cannot open {self}: {str(error.orig).strip()}") from None

    def ping(self) -> None:
        """Raise one of `UNAVAILABLE` if the database does not answer."""
        with self.reading() as connection:
            connection.execute(text("SELECT 1"))

    def close(self) -> None:
        self._readers.dispose()
        self._writer.dispose()

    def command(self, words: str) -> str:
        """Return a `rankpulse` command that opens this database. It never holds a password."""
        has_password = self.url.password or "password" in self.url.query
        location = '"$RANKPULSE_DB"' if has_password else shlex.quote(str(self))
        return f"rankpulse {words} --db {location}"

    def __str__(self) -> str:
        """Return the file's path, or the URL without its password."""
        if self.is_sqlite:
            return str(self.url.database)
        return self.url.difference_update_query(["password"]).render_as_string(hide_password=True)


def log_outage(error: Exception) -> None:
    """Log that the database is unavailable, unless that was logged in the last few seconds.

    Every request and thread meets the same outage, and the log may be on the disk that is full.
    """
    global _outage_logged_at
    if time.monotonic() - _outage_logged_at >= _LOG_OUTAGE_EVERY:
        _outage_logged_at = time.monotonic()
        log.error("the database is unavailable: %s", getattr(error, "orig", error))


def migration_config(connection: Connection) -> Config:
    """Return the Alembic configuration that runs the migrations on a connection."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(bundled.folder("migrations")).replace("%", "%%"))
    return config


def upsert(connection: Connection, table: Table) -> Any:
    """Return an INSERT of the connection's dialect, which has the `on_conflict_*` methods."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def document(value: object) -> str:
    """Return a value as JSON text, for a column that holds a document."""
    return msgspec.json.encode(value).decode()


def _url(location: str) -> URL:
    """Return the SQLAlchemy URL for a location that the user gave."""
    if "://" not in location:
        return _sqlite_url(location)
    try:
        url = postgres.parse(location) if location.startswith("postgres") else make_url(location)
    except (ArgumentError, ValueError):
        raise DatabaseProblem("the database URL is malformed") from None
    if url.get_backend_name() == "sqlite":
        return _sqlite_url(url.database or "")
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise DatabaseProblem(f"{url.get_backend_name()} is not supported: use SQLite or Postgres")
    return url.set(drivername="postgresql+psycopg")


def _sqlite_url(file: str) -> URL:
    """Return the URL of a SQLite file, after creating its folder."""
    if file in ("", ":memory:"):
        raise DatabaseProblem("SQLite needs the path of a file")
    path = Path(file).expanduser().absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DatabaseProblem(f"cannot create {path.parent}: {error.strerror}") from None
    return URL.create("sqlite", database=str(path))


def _configure_sqlite(connection: Any, cache_megabytes: int) -> None:
    connection.isolation_level = None  # `writing` begins its own transactions.
    for pragma in (
        "journal_mode=WAL",
        "synchronous=NORMAL",
        "foreign_keys=ON",
        "temp_store=MEMORY",
        f"cache_size={-1024 * cache_megabytes}",
        "wal_autocheckpoint=16000",
        f"journal_size_limit={128 << 20}",
    ):
        connection.execute(f"PRAGMA {pragma}")
