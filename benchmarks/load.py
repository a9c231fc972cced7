"""What the benchmarks share: a light HTTP client, one core for each side, and a process's costs."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import resource
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path

from tests.support.processes import Processes

SERVER_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
ON_SERVER_CORE = ["taskset", "-c", str(SERVER_CORE)]


@contextlib.contextmanager
def workspace() -> Iterator[Processes]:
    """Pin this process to the load's core, and yield a temporary place to start processes."""
    os.sched_setaffinity(0, {LOAD_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(folder)
        before = slowness()
        try:
            yield processes
        finally:
            processes.end_all()
        print(f"  the machine: before, {before}; after, {slowness()}", flush=True)
        if complaints := re.findall(r".* ERROR .*", processes.logs()):
            print(*complaints[:5], sep="\n")


class HttpConnection:
    """One kept-alive HTTP connection, cheap enough that the load is not the bottleneck."""

    def __init__(self, port: int) -> None:
        self._port = port
        self.retry_after = 0  # As the latest 429 gave it.
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def ask(
        self,
        path: str,
        body: bytes | None = None,
        kind: str = "application/json",
        zipped: bytes | None = None,
    ):
        """GET a path, or POST a body to it. Return the status (0 for no answer) and the body."""
        is_reused = self._streams is not None
        self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        reader, writer = self._streams
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n"
        if zipped:
            head, body = f"{head}Content-Encoding: gzip\r\n", zipped
        head += f"Content-Type: {kind}\r\nContent-Length: {len(body or b'')}\r\n\r\n"
        writer.write(head.encode() + (body or b""))
        try:
            answer = await reader.readuntil(b"\r\n\r\n")
        except (OSError, EOFError):
            self._streams = None
            # Servers close idle connections.
            return await self.ask(path, body, kind, zipped) if is_reused else (0, b"")
        if answer[9:12] == b"429":
            self.retry_after = int(re.search(rb"(?i)retry-after: (\d+)", answer)[1])
        length = re.search(rb"(?i)content-length: (\d+)", answer)
        return int(answer[9:12]), await reader.readexactly(int(length[1]))

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()


def cpu_seconds(pid: int) -> float:
    """Return the CPU time that a process's living threads have used."""
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def megabytes(pid: int, field: str = "VmRSS") -> float:
    """Return a memory field of a process's /proc status, in MiB."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def slowness() -> str:
    """Describe this machine's speed just now, which on a shared host can halve for minutes."""
    seconds = min(timeit.repeat("sum(range(1000))", number=1000, repeat=5))
    return f"`sum(range(1000))` takes {seconds * 1000:.0f} µs"
