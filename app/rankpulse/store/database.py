"""Opens and migrates the database, and hides what differs between SQLite and Postgres."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Table, create_engine, event, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError

from rankpulse import bundled

_WRITE_LOCK = 0x72616E6B


class DatabaseProblem(Exception):
    """The database cannot be used. The message is meant for the user."""


class Database:
    def __init__(self, location: str) -> None:
        """`location` is a SQLite file's path, or a `sqlite://` or `postgresql://` URL."""
        self.url = _url(location)
        self._is_sqlite = self.url.get_backend_name() == "sqlite"
        self._write_lock = threading.Lock()
        options = {"timeout": 10} if self._is_sqlite else {"connect_timeout": 10}
        try:
            self._engine = create_engine(self.url, connect_args=options, pool_pre_ping=True)
        except ImportError:
            raise DatabaseProblem("Postgres needs the extra: install rankpulse[postgres]") from None
        if self._is_sqlite:
            event.listen(self._engine, "connect", _configure_sqlite)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that excludes all other writers, in this process or another."""
        with self._write_lock, self._engine.begin() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})")
            yield connection

    def migrate(self) -> None:
        try:
            with self.writing() as connection:
                command.upgrade(migration_config(connection), "head")
        except CommandError as error:
            raise DatabaseProblem(f"{self} is from a newer rankpulse ({error})") from None
        except DBAPIError as error:
            raise DatabaseProblem(f"cannot open {self}: {str(error.orig).strip()}") from None

    def ping(self) -> None:
        with self.reading() as connection:
            connection.execute(text("SELECT 1"))

    def close(self) -> None:
        self._engine.dispose()

    def __str__(self) -> str:
        if self._is_sqlite:
            return str(self.url.database)
        return self.url.difference_update_query(["password"]).render_as_string(hide_password=True)


def migration_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(bundled.folder("migrations")).replace("%", "%%"))
    return config


def upsert(connection: Connection, table: Table) -> Any:
    """An INSERT that has the `on_conflict_*` methods."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def document(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _url(location: str) -> URL:
    if "://" not in location:
        return _sqlite_url(location)
    try:
        url = make_url(location)
    except (ArgumentError, ValueError):
        raise DatabaseProblem("the database URL is malformed") from None
    if url.get_backend_name() == "sqlite":
        return _sqlite_url(url.database or "")
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise DatabaseProblem(f"{url.get_backend_name()} is not supported: use SQLite or Postgres")
    return url.set(drivername="postgresql+psycopg")


def _sqlite_url(file: str) -> URL:
    if file in ("", ":memory:"):
        raise DatabaseProblem("SQLite needs the path of a file")
    path = Path(file).expanduser().absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DatabaseProblem(f"cannot create {path.parent}: {error.strerror}") from None
    return URL.create("sqlite", database=str(path))


def _configure_sqlite(connection: Any, record: object) -> None:
    connection.isolation_level = None  # `writing` begins its own transactions.
    for pragma in ("journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
