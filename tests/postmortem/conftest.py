from tests.browser.conftest import page
from tests.server.conftest import client, database

__all__ = ["client", "database", "page"]
