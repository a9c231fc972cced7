"""Commits the reports of many requests in one transaction, and answers each after the commit.

A server has one writer at a time, and a commit costs far more than a report. So requests wait
in a queue, and one thread decodes and stores all that have gathered while it made the last commit.
A receipt therefore means that its report is stored.

When a request's lane is too long or too slow, or a commit is stuck, it gets 429 before it is
decoded. The time of that is stored with its world, so that the monitor asks the world to report
less often, and does not take it for silent.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from rankpulse.ingest import cadence, lanes, reports
from rankpulse.ingest.arrivals import Arrival
from rankpulse.ingest.listening import Listening
from rankpulse.ingest.placement import NeedsAllLocked
from rankpulse.ingest.senders import NEWCOMERS, Sender, Senders
from rankpulse.report.schema import Reply
from rankpulse.store.sql.database import UNAVAILABLE, Database
from rankpulse.store.sql.locks import Scope
from rankpulse.store.world import worlds
from rankpulse.threads import in_background

_BYTES_PER_COMMIT = 1 << 20  # A batch ends once it has this many.
# Worlds that have been slowed are in no hurry for an answer. While they report, commits are this
# many seconds apart, unless this many bytes wait, so that each serves many requests.
_GATHERING_SECONDS, _WORTHWHILE_BYTES = 0.04, 1 << 17
_PROCESS, _IS_SUSPECT = attrgetter("process"), attrgetter("is_suspect")

Decode = Callable[[], list[Arrival]]


class _Request(NamedTuple):
    """A request that waits for its commit, with the future that takes its answer."""

    decode: Decode
    follows_an_announcement: bool
    done: asyncio.Future[Reply]


class RateLimited(Exception):
    """A request was not admitted, and must be answered with 429."""

    def __init__(self, retry_after: int, early_by: float) -> None:
        self.retry_after = retry_after
        self.early_by = early_by  # Seconds, up to a limit, by which it ignored its last 429.


class Writer:
    """The queue of report requests, and the thread that commits them.

    `may_hurry` and `submit` run on the event loop. `_changed` guards the lanes and the
    rate-limited worlds, which the writer's thread uses too.
    """

    def __init__(self, database: Database, listening: Listening) -> None:
        self._database, self._listening = database, listening
        self.stored = self.rate_limited = 0  # For Prometheus: reports, and requests given a 429.
        self._lanes: lanes.Lanes[_Request] = lanes.Lanes()
        self._senders = Senders()
        self._limited_worlds: dict[int, float] = {}  # Times of 429s that are not stored yet.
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

    @property
    def queued_bytes(self) -> int:
        return self._lanes.size

    def may_hurry(self, process: str) -> bool:
        """Return whether the host of a process that has stopped may report every second."""
        sender = self._senders.of(process)
        if may := self._pacer.may_hurry(min(sender.worlds)):
            sender.is_hurried = sender.has_announced = True
        return may

    def submit(
        self, process: str, decode: Decode, size: int, has_a_death: bool = False
    ) -> asyncio.Future[Reply]:
        """Queue a request of `size` bytes and return its answer's future, or raise `RateLimited`.

        `process` is that of its first report. `decode` runs on the writer's thread, so that pages
        never wait behind a burst of reports.
        """
        sender, now = self._senders.of(process), time.monotonic()
        key = lanes.Key(sender.worlds[0], sender.is_hurried or has_a_death)
        with self._changed:
            is_stuck = now - (self._committing_since or now) > lanes.MAX_WAIT_SECONDS
            if not is_stuck and self._lanes.has_room(key, size, now):
                done: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
                request = _Request(decode, sender.has_announced, done)
                self._lanes.add(key, size, now, request)
                self._changed.notify()
                return done
            self.rate_limited += 1
            # The ranks that are turned away must not be taken for silent. If they may be of any
            # world, that is an outage of the whole server.
            if is_stuck or (key.world == NEWCOMERS and not self._senders.are_known):
                self._listening.note_outage()
            self._limited_worlds |= dict.fromkeys(sender.worlds, time.time())
            retry_after = self._lanes.retry_after(key, now)
        early_by = min(max(0, sender.retry_at - now), lanes.RETRY_AFTER)
        sender.retry_at = now + early_by + retry_after
        self._senders.learn([process], sender)
        raise RateLimited(retry_after, early_by)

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
            is_slowed = all(isinstance(each, Reply) and each.interval > 1 for each in outcomes)
            if is_slowed and self.queued_bytes < _WORTHWHILE_BYTES:
                time.sleep(max(0, began + _GATHERING_SECONDS - time.monotonic()))

    def _next_batch(self) -> list[_Request]:
        """Wait for requests, and take some. An empty batch means stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._lanes or self._stopping)
            return self._lanes.take(_BYTES_PER_COMMIT)

    def _store(self, batch: list[_Request]) -> list[Reply | Exception]:
        """Decode and commit a batch, and return each request's answer or error."""
        decoded = [_decoded(request) for request in batch]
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
        answers: list[Reply | Exception] = []
        end = 0
        for request in batch:
            first, end = end, end + len(request)
            its = reports.Stored(stored.receipts[first:end], stored.controls[first:end])
            answers.append(self._reply(request, its))
        self.stored += end
        return answers

    def _reply(self, request: list[Arrival], stored: reports.Stored) -> Reply:
        """Return the answer to a stored request, and remember its sender."""
        intervals = {each.world_id: each.interval for each in stored.controls if each}
        # Take the shortest, or a small world that shares a host with a large one seems silent.
        interval = min(intervals.values(), default=1.0)
        is_slow_in_a_stop = cadence.stop_interval(interval, is_hurried=False) > 1
        asks_to_hurry = is_slow_in_a_stop and any(map(_IS_SUSPECT, request))
        is_hurried = asks_to_hurry and self._pacer.may_hurry(min(intervals))
        if intervals:
            self._senders.learn(map(_PROCESS, request), Sender(tuple(intervals), is_hurried))
        in_a_stop = cadence.stop_interval(interval, is_hurried)
        return Reply(interval, stored.receipts, None, cadence.details_interval(interval), in_a_stop)

    def _write(self, arrivals: list[Arrival], limited: dict[int, float]) -> reports.Stored:
        """Store reports and the times of 429s, if possible with only their own jobs locked."""
        # SQLite locks them all in any case, and a newcomer's 429 may concern any job.
        if not (self._database.is_sqlite or NEWCOMERS in limited):
            scope = Scope(worlds=limited, processes=[each.process for each in arrivals])
            with suppress(NeedsAllLocked), self._database.writing(scope) as connection:
                worlds.mark_rate_limited(connection, limited)
                return reports.store(connection, arrivals, all_locked=False)
        with self._database.writing() as connection:
            stored = reports.store(connection, arrivals)
            worlds.mark_rate_limited(connection, limited)
            if NEWCOMERS in limited:
                worlds.mark_incomplete_rate_limited(connection, limited[NEWCOMERS])
            return stored


def _decoded(request: _Request) -> list[Arrival] | Exception:
    """Return a request's reports, or why it has none."""
    try:
        arrivals = request.decode()
    except Exception as error:
        return error.with_traceback(None)  # Its frames hold the body.
    for arrival in arrivals if request.follows_an_announcement else ():
        arrival.is_amiss |= arrival.is_suspect  # Only an unusual stop is announced.
    return arrivals


def _answer(answered: list[tuple[_Request, Reply | Exception]]) -> None:
    """Complete the requests' futures. This must run on their event loop."""
    for request, outcome in answered:
        if request.done.cancelled():  # Its caller has hung up.
            continue
        if isinstance(outcome, Exception):
            request.done.set_exception(outcome)
        else:
            request.done.set_result(outcome)
