"""Commits the reports of many requests in one transaction, and answers each after the commit.

A server has one writer at a time, and a commit costs far more than a report. So requests wait
in a queue, and one thread decodes and stores all that have gathered while it made the last commit.
A receipt therefore means that its report is stored.

Each world has its own queue, called a lane, and a batch takes a request from each lane in turn. A
job that floods the server then holds up only itself. When a lane is too long or too slow, or a
commit is stuck, further requests get 429 before they are decoded. The time of that is stored with
their world, so that the monitor asks it to report less often, and does not take it for silent.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from rankpulse.ingest import cadence, reports
from rankpulse.ingest.listening import Listening
from rankpulse.ingest.placement import NeedsAllLocked
from rankpulse.ingest.rank_lookup import Arrival
from rankpulse.report.schema import Reply
from rankpulse.store.sql.database import UNAVAILABLE, Database
from rankpulse.store.sql.locks import Scope
from rankpulse.store.world import worlds
from rankpulse.threads import DiagnosisLag, in_background

# The bytes of requests that may wait in one lane, and in all lanes together.
MAX_LANE_BYTES, MAX_QUEUED_BYTES = 16 << 20, 48 << 20
# How long a request may wait. It is well within the 5 s after which an agent gives up on it.
MAX_WAIT_SECONDS = 2.0
RETRY_AFTER = 2  # The seconds that a 429 tells its sender to wait.
NEWCOMERS = 0  # The lane of processes whose world is not known yet.
_BYTES_PER_COMMIT = 1 << 20  # A batch ends once it has this many.
# Worlds that have been slowed are in no hurry for an answer. While they report, commits are this
# many seconds apart, unless this many bytes wait, so that each serves many requests.
_GATHERING_SECONDS, _WORTHWHILE_BYTES = 0.04, 1 << 17
_LONGEST_REST = 0.15  # Seconds after a commit, while diagnosis is late.
_MAX_SENDERS = 1 << 18  # The most processes that are remembered. Beyond it, all are forgotten.
# Within this many seconds every running process has reported, and so has a lane.
_LEARNING_SECONDS = 60.0

Decode = Callable[[], list[Arrival]]


class _Request(NamedTuple):
    """A request that waits for its commit, with the future that takes its answer."""

    lane: int
    decode: Decode
    size: int
    queued_at: float
    done: asyncio.Future[Reply]


class _Lane:
    """One world's waiting requests, and their size in bytes."""

    def __init__(self) -> None:
        self.requests: deque[_Request] = deque()
        self.size = 0


class RateLimited(Exception):
    """A request was not admitted, and must be answered with 429."""

    def __init__(self, early_by: float) -> None:
        self.early_by = early_by  # The seconds by which the sender ignored its last Retry-After.


class Writer:
    """The queue of report requests, and the thread that commits them.

    `admit`, `may_hurry` and `submit` run on the event loop. `_changed` guards the lanes and the
    rate-limited worlds, which the writer's thread uses too.
    """

    def __init__(self, database: Database, listening: Listening, lag: DiagnosisLag) -> None:
        self._database, self._listening, self._lag = database, listening, lag
        # For Prometheus: reports stored, requests answered with 429, and bytes waiting.
        self.stored = self.rate_limited = self.queued_bytes = 0
        self._lanes: dict[int, _Lane] = {}
        # For each process, the worlds in the last request that carried a report of its own.
        self._worlds_of: dict[str, tuple[int, ...]] = {}
        # Until then, a process that is not in `_worlds_of` may still be of a running world.
        self._learning_until = time.monotonic() + _LEARNING_SECONDS
        self._limited_worlds: dict[int, float] = {}  # Times of 429s that are not stored yet.
        self._retry_at: dict[str, float] = {}  # When each rate-limited sender may send again.
        self._committing_since: float | None = None
        self._pacer = cadence.StopPacer()
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = in_background("writer", self._run)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Commit what is queued, and end the thread."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    @property
    def has_died(self) -> bool:
        """Whether its thread has ended without being asked to, so that no report is stored."""
        return bool(self._thread.ident) and not (self._thread.is_alive() or self._stopping)

    def admit(self, sender: str, size: int) -> int:
        """Return the lane for a request of `size` bytes, or raise `RateLimited`.

        `sender` is the process of its first report. A request for an empty lane is admitted up to
        twice the limit for all lanes, so that other jobs' floods do not shut it out.
        """
        its_worlds, now = self._worlds_of.get(sender, (NEWCOMERS,)), time.monotonic()
        key = its_worlds[0]
        with self._changed:
            lane = self._lanes.get(key)
            stuck = now - (self._committing_since or now) > MAX_WAIT_SECONDS
            full = lane and (
                lane.size + size > MAX_LANE_BYTES
                or self.queued_bytes + size > MAX_QUEUED_BYTES
                or now - lane.requests[0].queued_at > MAX_WAIT_SECONDS
            )
            if not (stuck or full or self.queued_bytes > 2 * MAX_QUEUED_BYTES):
                return key
            self.rate_limited += 1
            # The ranks that are turned away must not be taken for silent. If they may be of any
            # world, that is an outage of the whole server.
            if stuck or (key == NEWCOMERS and now < self._learning_until):
                self._listening.note_outage()
            self._limited_worlds |= dict.fromkeys(its_worlds, time.time())
        if len(self._retry_at) > _MAX_SENDERS:
            self._retry_at = {}
        early_by = min(max(0, self._retry_at.get(sender, 0) - now), RETRY_AFTER)
        self._retry_at[sender] = now + early_by + RETRY_AFTER
        raise RateLimited(early_by)

    def may_hurry(self, sender: str) -> bool:
        """Return whether the host of a process that has stopped may report every second."""
        return self._pacer.may_hurry(min(self._worlds_of.get(sender, (NEWCOMERS,))))

    def submit(self, key: int, decode: Decode, size: int) -> asyncio.Future[Reply]:
        """Queue a request in the lane `key`, and return the future of its answer.

        `decode` runs on the writer's thread, so that pages never wait behind a burst of reports.
        """
        done: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        with self._changed:
            lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane())
            lane.requests.append(_Request(key, decode, size, time.monotonic(), done))
            lane.size += size
            self.queued_bytes += size
            self._changed.notify()
        return done

    def _run(self) -> None:
        while batch := self._next_batch():
            began = time.monotonic()
            outcomes = self._store(batch)
            by_loop: dict[asyncio.AbstractEventLoop, list[tuple[_Request, Reply | Exception]]] = {}
            for request, outcome in zip(batch, outcomes, strict=True):
                by_loop.setdefault(request.done.get_loop(), []).append((request, outcome))
            for loop, answered in by_loop.items():
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(_answer, answered)
            # Each world's diagnosis waits for a commit. Give back the time that a flood took.
            flood_seconds = (time.monotonic() - began) * _largest_share(batch)
            if rest := self._lag.give_way(flood_seconds, _LONGEST_REST):
                time.sleep(rest)
            is_slowed = all(isinstance(each, Reply) and each.interval > 1 for each in outcomes)
            if is_slowed and self.queued_bytes < _WORTHWHILE_BYTES:
                time.sleep(max(0, began + _GATHERING_SECONDS - time.monotonic()))

    def _next_batch(self) -> list[_Request]:
        """Wait for requests, and take some from each lane in turn. An empty batch means stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._lanes or self._stopping)
            batch, size = [], 0
            while self._lanes and size < _BYTES_PER_COMMIT:
                lane = self._lanes.pop(key := next(iter(self._lanes)))
                batch.append(lane.requests.popleft())
                size += batch[-1].size
                lane.size -= batch[-1].size
                if lane.requests:
                    self._lanes[key] = lane
            self.queued_bytes -= size
            return batch

    def _store(self, batch: list[_Request]) -> list[Reply | Exception]:
        """Decode and commit a batch, and return each request's answer or error."""
        decoded: list[list[Arrival] | Exception] = []
        for request in batch:
            try:
                decoded.append(request.decode())
            except Exception as error:
                decoded.append(error.with_traceback(None))  # Its frames hold the body.
        readable = [each for each in decoded if isinstance(each, list)]
        self._committing_since = time.monotonic()
        answers = iter(self._commit(readable) if readable else ())
        self._committing_since = None
        return [next(answers) if isinstance(each, list) else each for each in decoded]

    def _commit(self, batch: list[list[Arrival]]) -> list[Reply | Exception]:
        """Store the requests' reports in one transaction, and return each one's answer or error."""
        with self._changed:
            limited = dict(self._limited_worlds)
        try:
            stored = self._write([arrival for each in batch for arrival in each], limited)
        except Exception as error:
            if len(batch) == 1 or isinstance(error, UNAVAILABLE):
                return [error] * len(batch)
            # One request's fault must not fail those that it was batched with.
            return [outcome for request in batch for outcome in self._commit([request])]
        with self._changed:
            self._limited_worlds = dict(self._limited_worlds.items() - limited.items())
        if len(self._worlds_of) > _MAX_SENDERS:
            self._worlds_of, self._learning_until = {}, time.monotonic() + _LEARNING_SECONDS
        answers: list[Reply | Exception] = []
        end = 0
        for request in batch:
            first, end = end, end + len(request)
            receipts = stored.receipts[first:end]
            intervals = {
                each.world_id: each.interval for each in stored.controls[first:end] if each
            }
            if its_worlds := tuple(intervals):
                self._worlds_of |= dict.fromkeys([each.process for each in receipts], its_worlds)
            # Take the shortest, or a small world that shares a host with a large one seems silent.
            interval = min(intervals.values(), default=1.0)
            states = (each.report.state for each in request)
            in_a_stop = self._pacer.stop_interval(min(its_worlds, default=0), interval, states)
            details = cadence.details_interval(interval)
            answers.append(Reply(interval, receipts, None, details, in_a_stop))
        self.stored += end
        return answers

    def _write(self, arrivals: list[Arrival], limited: dict[int, float]) -> reports.Stored:
        """Store reports and the times of 429s, if possible with only their own jobs locked."""
        # SQLite locks them all in any case, and a newcomer's 429 may concern any job.
        if not (self._database.is_sqlite or NEWCOMERS in limited):
            scope = Scope(worlds=limited, processes=[each.report.process for each in arrivals])
            with suppress(NeedsAllLocked), self._database.writing(scope) as connection:
                worlds.mark_rate_limited(connection, limited)
                return reports.store(connection, arrivals, all_locked=False)
        with self._database.writing() as connection:
            stored = reports.store(connection, arrivals)
            worlds.mark_rate_limited(connection, limited)
            if NEWCOMERS in limited:
                worlds.mark_incomplete_rate_limited(connection, limited[NEWCOMERS])
            return stored


def _largest_share(batch: list[_Request]) -> float:
    """Return the fraction of a batch's bytes that came from its busiest lane."""
    sizes: Counter[int] = Counter()
    for request in batch:
        sizes[request.lane] += request.size
    return max(sizes.values()) / max(1, sizes.total())


def _answer(answered: list[tuple[_Request, Reply | Exception]]) -> None:
    """Complete the requests' futures. This must run on their event loop."""
    for request, outcome in answered:
        if request.done.cancelled():  # Its caller has hung up.
            continue
        if isinstance(outcome, Exception):
            request.done.set_exception(outcome)
        else:
            request.done.set_result(outcome)
