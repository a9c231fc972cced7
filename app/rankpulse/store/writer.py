"""Commits the reports of many requests in one transaction, and answers each after the commit."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import Future

from sqlalchemy.exc import OperationalError

from rankpulse.protocol import Receipt
from rankpulse.store import reports
from rankpulse.store.database import Database
from rankpulse.store.reports import Arrival

MAX_QUEUED_REQUESTS = 2048
_REPORTS_PER_COMMIT = 2000

_Request = tuple[list[Arrival], Future[list[Receipt]]]


class Overloaded(Exception):
    pass


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.stored = self.refused = 0
        self._queue: queue.Queue[_Request | None] = queue.Queue(MAX_QUEUED_REQUESTS)
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)

    @property
    def queued(self) -> int:
        return self._queue.qsize()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def submit(self, arrivals: list[Arrival]) -> Future[list[Receipt]]:
        done: Future[list[Receipt]] = Future()
        done.set_running_or_notify_cancel()  # A caller that hangs up cannot cancel the others.
        try:
            self._queue.put_nowait((arrivals, done))
        except queue.Full:
            self.refused += 1
            raise Overloaded from None
        return done

    def _run(self) -> None:
        while request := self._queue.get():
            batch, size = [request], len(request[0])
            while size < _REPORTS_PER_COMMIT and not self._queue.empty():
                if (request := self._queue.get()) is None:
                    return self._commit(batch)
                batch.append(request)
                size += len(request[0])
            self._commit(batch)
        return None

    def _commit(self, batch: list[_Request]) -> None:
        try:
            with self._database.writing() as connection:
                receipts = iter(reports.store(connection, [a for each, _ in batch for a in each]))
        except Exception as error:
            for request in batch:
                if len(batch) == 1 or isinstance(error, OperationalError):
                    request[1].set_exception(error)
                else:  # One request's fault must not fail those that it was batched with.
                    self._commit([request])
            return
        for arrivals, done in batch:
            self.stored += len(arrivals)
            done.set_result([next(receipts) for _ in arrivals])
