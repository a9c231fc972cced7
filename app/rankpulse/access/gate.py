"""Stands before every route, so that none can be left open by forgetting it."""

from __future__ import annotations

from collections.abc import Callable

from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rankpulse.access.keys import COOKIE, Keys
from rankpulse.access.policy import SAFE_METHODS, Access, scope_needed


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        keys: Keys,
        refuse: Callable[[Request, Exception], Response],
    ) -> None:
        self._app, self._access, self._keys, self._refuse = app, access, keys, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request = Request(scope)
            try:
                await self._check(request)
            except (HTTPException, SQLAlchemyError) as refusal:
                return await self._refuse(request, refusal)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _check(self, request: Request) -> None:
        access, headers = self._access, request.headers
        if not access.accepts_host(headers.get("host", "localhost")):
            message = "this server does not answer to that host name: see --allowed-hosts"
            raise HTTPException(403, message)
        if request.method not in SAFE_METHODS:
            bearer = headers.get("authorization", "").lower().startswith("bearer ")
            by_cookie = access.tokens and not bearer and COOKIE in request.cookies
            if access.is_cross_site(headers, by_cookie):
                raise HTTPException(403, "a write from another site is refused")
        needed = scope_needed(request.method, request.scope["path"]) if access.tokens else None
        if needed is None:
            return
        if (token := await self._keys.holder(request)) is None:
            given = "authorization" in headers
            message = "the token is unknown or revoked" if given else "this server needs a token"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        request.state.token = token
        if token.scope not in (needed, "admin"):
            raise HTTPException(403, f"this needs the scope {needed}; the token has {token.scope}")
