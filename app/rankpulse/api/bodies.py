"""Reads a request's body within a limit, and says what is wrong with its JSON."""

from __future__ import annotations

import zlib

import msgspec
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(body, limit)
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return bytes(body)
    if encoding != "gzip":
        raise HTTPException(415, "Content-Encoding must be gzip, or absent")
    try:
        unzipped = zlib.decompressobj(wbits=31).decompress(body, limit + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid gzip: {error}") from None
    _check_size(unzipped, limit)
    return unzipped


def _check_size(body: bytes | bytearray, limit: int) -> None:
    if len(body) > limit:
        raise HTTPException(413, f"the body may have at most {limit} bytes, unzipped")


def explain(error: Exception, path: str) -> str:
    message = "JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)
    problem, found, place = message.rpartition(" - at `$")
    return f"{problem[:300]} - at `{path}{place}" if found else f"{message[:300]} - at `{path}`"
