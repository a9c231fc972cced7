import pytest
from fastapi.testclient import TestClient

from rankpulse.diagnosis.settings import Settings
from rankpulse.server import create_app
from rankpulse.store.database import Database


@pytest.fixture
def database(database_url):
    opened = Database(database_url)
    opened.migrate()
    yield opened
    opened.close()


@pytest.fixture
def client(database):
    with TestClient(create_app(database, Settings())) as started:
        yield started
