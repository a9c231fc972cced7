"""Assembles the server: its routes, its access control and its background threads."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException as RoutingError

from rankpulse import __version__, bundled
from rankpulse.access.gate import Gate
from rankpulse.access.policy import Access
from rankpulse.access.token_cache import TokenCache
from rankpulse.alerts.config import Reloader
from rankpulse.alerts.destination import Destination
from rankpulse.alerts.dispatcher import Dispatcher
from rankpulse.api import (
    alerts,
    charts,
    check_ins,
    common,
    comparison,
    exports,
    goodput,
    health,
    hosts,
    ignored,
    incidents,
    job_view,
    jobs,
    openapi,
    profiles,
    rank_view,
    ranks,
    reports,
    uploads,
)
from rankpulse.diagnosis.settings import Settings
from rankpulse.goodput.fleet import Ledger
from rankpulse.ingest.listening import Listening
from rankpulse.ingest.writer import Writer
from rankpulse.monitor.monitor import Monitor
from rankpulse.store import kept
from rankpulse.store.hosts import HostCounts
from rankpulse.store.sql.database import UNAVAILABLE, Database
from rankpulse.threads import DiagnosisLag
from rankpulse.web import addresses, cluster, errors, job, pages, signin, upload
from rankpulse.web import goodput as goodput_pages
from rankpulse.web import incidents as incident_pages
from rankpulse.web import profiles as profile_pages

# The modules that have a `router`.
ROUTES = (
    reports,
    check_ins,
    jobs,
    ranks,
    job_view,
    rank_view,
    charts,
    profiles,
    comparison,
    exports,
    incidents,
    hosts,
    alerts,
    goodput,
    uploads,
    health,
    cluster,
    job,
    incident_pages,
    pages,
    goodput_pages,
    profile_pages,
    signin,
    upload,
)
_OPEN_TO_ALL = Access()


def create_app(
    database: Database,
    settings: Settings,
    *,
    access: Access = _OPEN_TO_ALL,
    destinations: Sequence[Destination] = (),
    reloader: Reloader | None = None,
    site: str = "",
    **monitoring: Any,
) -> FastAPI:
    """Return the ASGI application. Its threads run for as long as its lifespan.

    `site` is the address that links in alerts begin with. `monitoring` goes to `Monitor`.
    """
    listening, lag = Listening(since=time.time()), DiagnosisLag()
    dispatcher = Dispatcher(database, destinations, site, reloader)
    monitor = Monitor(database, settings, listening, lag, dispatcher.destinations, **monitoring)
    writer = Writer(database, listening)
    workers: list[Writer | Monitor | Dispatcher] = [writer, monitor, dispatcher]

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        for worker in workers:
            worker.start()
        yield
        for worker in reversed(workers):
            worker.stop()

    # FastAPI's own docs pages load scripts from the internet.
    app = FastAPI(
        title="rankpulse", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.database, app.state.settings = database, settings
    app.state.writer, app.state.monitor, app.state.listening = writer, monitor, listening
    app.state.access, app.state.token_cache = access, TokenCache(database)
    app.state.dispatcher, app.state.host_counts = dispatcher, kept.by_period(HostCounts)
    # By whether the jobs are simulated.
    app.state.ledgers = {each: kept.by_period(partial(Ledger, each)) for each in (False, True)}
    app.router.redirect_slashes = False  # Its redirects would leave a proxy's path prefix.
    # The middleware that is added last sees a request first.
    app.add_middleware(addresses.WithoutEmptyFields)
    app.add_middleware(ignored.NamingIgnored)
    app.add_middleware(GZipMiddleware, minimum_size=2048, compresslevel=4)
    app.add_middleware(reports.FastPath, _error_reply)
    app.add_middleware(Gate, access, app.state.token_cache, _error_reply)
    for module in ROUTES:
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=bundled.folder("static")), name="static")
    for kind in (RoutingError, RequestValidationError, *UNAVAILABLE):
        app.add_exception_handler(kind, _error_reply)
    openapi.complete(app)
    return app


def _error_reply(request: Request, error: Exception) -> Response:
    """Return the reply to an error: a page for a browser, and JSON for anything else."""
    headers = None
    if isinstance(error, RoutingError):
        if error.status_code == 404 and (redirect := addresses.without_last_slash(request)):
            return redirect
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        status, message = (
            422,
            f"{problem['msg'].removeprefix('Value error, ')} - at `{problem['loc'][-1]}`",
        )
    else:
        request.app.state.listening.note_database_error(error)
        status, message = 503, "the database is unavailable"
    if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        if status == 401:
            return signin.ask_to_sign_in(request)
        if isinstance(error, RequestValidationError):
            status, message = errors.in_plain_words(error)
        return errors.page(request, status, message)
    return common.json_reply(common.Error(message), status, headers)
