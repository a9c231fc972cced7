"""Assembles the server: routes, the writer and the monitor."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.staticfiles import StaticFiles
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException as RoutingError

from rankpulse import __version__, bundled
from rankpulse.api import common, incidents, jobs, reports, uploads, views
from rankpulse.diagnosis.settings import Settings
from rankpulse.monitor import Monitor
from rankpulse.store.database import Database
from rankpulse.store.writer import Writer
from rankpulse.web import pages, upload

log = logging.getLogger("rankpulse")
_MONITOR_STUCK_SECONDS = 60


def create_app(database: Database, settings: Settings) -> FastAPI:
    writer, monitor = Writer(database), Monitor(database, settings, time.time())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        writer.start()
        monitor.start()
        yield
        monitor.stop()
        writer.stop()

    # FastAPI's own docs pages load scripts from the internet.
    app = FastAPI(
        title="rankpulse", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.database, app.state.settings = database, settings
    app.state.writer, app.state.monitor = writer, monitor
    app.add_middleware(GZipMiddleware, minimum_size=2048, compresslevel=4)
    for module in (reports, jobs, views, incidents, uploads, pages, upload):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=bundled.folder("static")), name="static")
    for kind in (RoutingError, RequestValidationError, OperationalError):
        app.add_exception_handler(kind, _error_reply)

    @app.get("/healthz")
    def health() -> dict[str, str]:
        """Whether the database answers and jobs are being diagnosed."""
        database.ping()
        if time.time() - monitor.checked_at > _MONITOR_STUCK_SECONDS:
            raise HTTPException(503, "jobs are not being diagnosed")
        return {"status": "ok"}

    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        schema.setdefault("components", {}).setdefault("schemas", {}).update(common.schemas)
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
    return app


def _error_reply(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, RoutingError):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        status, message = 422, f"{problem['msg']} - at `{problem['loc'][-1]}`"
    else:
        log.error("the database is unavailable: %s", getattr(error, "orig", error))
        request.app.state.monitor.note_outage(time.time())
        status, message = 503, "the database is unavailable"
    if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        return pages.error_page(request, status, message)
    return common.json_reply(common.Error(message), status, headers)
