"""Migrations, and databases that cannot be used."""

import sqlite3
import sys

import pytest
from alembic import command

from rankpulse.cli import main
from rankpulse.store.sql.database import Database, DatabaseProblem, migration_config
from rankpulse.store.sql.locks import NO_JOB
from tests.support import postgres


def test_the_migrations_give_exactly_the_schema_and_can_run_again(database):
    database.migrate()

    with database.writing() as connection:
        command.check(migration_config(connection))
        assert connection.exec_driver_sql("SELECT count(*) FROM jobs").scalar() == 0


def test_a_database_from_a_newer_release_is_refused(database):
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")

    with pytest.raises(DatabaseProblem, match="from a newer rankpulse"):
        database.migrate()


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("mysql://127.0.0.1/db", "mysql is not supported"),
        ("postgresql://me:secret@127.0.0.1:1/db", "cannot open postgresql+psycopg://me:***@"),
        (
            "postgresql://me:secret@127.0.0.1:1,127.0.0.1:2/db",
            "cannot open postgresql+psycopg://me:***@",
        ),
        ("postgresql://127.0.0.1:1,127.0.0.1:x/db", "malformed"),
        ("postgresql://127.0.0.1:1/db?prepare_threshold=off", "a whole number or none"),
        (":memory:", "the path of a file"),
        ("notes.txt", "not a database"),
    ],
)
def test_serve_says_why_it_cannot_use_a_database(tmp_path, monkeypatch, capsys, location, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANKPULSE_DB", location)
    (tmp_path / "notes.txt").write_text("These are my notes, and they must stay as they are." * 9)

    assert main(["serve", "--port=0"]) == 1
    assert words in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text().startswith("These")


def test_an_old_sqlite_is_replaced_or_else_the_ways_out_are_named(tmp_path, monkeypatch, capsys):
    pytest.importorskip("pysqlite3", reason="this machine cannot run it")
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 34, 1))
    monkeypatch.chdir(tmp_path)

    database = Database("rankpulse.db")
    database.migrate()

    assert main(["backup", "copy.db"]) == 0
    with database.reading() as connection:
        assert type(connection.connection.driver_connection).__module__.startswith("pysqlite3")
    database.close()
    monkeypatch.setitem(sys.modules, "pysqlite3.dbapi2", None)
    for command_line in (["serve", "--port=0"], ["backup", "another.db"]):
        assert main(command_line) == 1
        assert "pysqlite3 is missing. Use a Python from conda or uv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("location", "password", "host", "port"),
    [
        ("postgres://u:a,b@h1:5433,h2/db", "a,b", "h1,h2", "5433,5432"),
        ("postgresql://[::1]:1,[fd00::2]:2/db?sslmode=require", None, "::1,fd00::2", "1,2"),
        ("postgresql://u:a,b/c@h1/db", "a,b/c", None, None),
    ],
)
def test_a_url_may_list_several_hosts(location, password, host, port):
    url = Database(location).url

    assert (url.password, url.database) == (password, "db")
    assert (url.query.get("host"), url.query.get("port")) == (host, port)


def test_of_several_hosts_the_one_that_takes_writes_is_used(postgres_server):
    def port_in_use():
        with database.writing(NO_JOB) as connection:
            return connection.exec_driver_sql("SHOW port").scalar()

    def set_read_only(url, value):
        other = Database(f"{url}/postgres")
        with other.reading() as connection:
            connection.exec_driver_sql("SET default_transaction_read_only = off")
            connection.exec_driver_sql(f"ALTER ROLE test SET default_transaction_read_only={value}")
        other.close()

    with postgres.cluster(postgres.find_programs()) as first:
        set_read_only(first.url, "on")
        hosts = [url.partition("@")[2] for url in (first.url, postgres_server)]
        database = Database(f"postgresql://test@{','.join(hosts)}/postgres")
        assert hosts[1].endswith(f":{port_in_use()}")

        set_read_only(first.url, "off")
        database.close()
        assert hosts[0].endswith(f":{port_in_use()}")

        first.stop()
        assert hosts[1].endswith(f":{port_in_use()}")
        database.close()


@pytest.mark.parametrize(("query", "prepares"), [("", True), ("?prepare_threshold=none", False)])
def test_statements_are_prepared_unless_the_url_says_not_to(postgres_server, query, prepares):
    database = Database(f"{postgres_server}/postgres{query}")

    with database.reading() as connection:
        for _ in range(8):
            count = connection.exec_driver_sql(
                "SELECT count(*) FROM pg_prepared_statements"
            ).scalar()

    database.close()
    assert bool(count) == prepares
