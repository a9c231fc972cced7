"""The witness's main loop: relay reports, watch pids, and exit soon after the last rank."""

from __future__ import annotations

import os
import selectors
import signal
import socket
import time
from contextlib import suppress
from functools import partial

from rankpulse.agent import guard
from rankpulse.agent.transport import delivery
from rankpulse.agent.transport.briefs import Abridger
from rankpulse.agent.transport.outcomes import Hurry, Receipt, Undelivered
from rankpulse.agent.transport.uplink import Uplink
from rankpulse.agent.transport.witness_link import peer_of
from rankpulse.agent.witness.gpus import GpuSampler
from rankpulse.agent.witness.stops import StopAnnouncer
from rankpulse.agent.witness.watched import WatchedRank

_TICK = 0.25  # Seconds between checks of each rank.
_IDLE_SECONDS = 1.0  # How long to stay after the last rank has gone.
# Seconds between looks at the uplink while a process waits for it, and at a rank that is ending.
_QUICK_TICK = 0.01
# How long to keep trying to deliver the last reports to a server that is away.
UNDELIVERED_SECONDS = 20.0


class Witness:
    """Accepts ranks on a listening Unix socket, and watches each until it ends."""

    def __init__(self, listener: socket.socket, server: str) -> None:
        self._listener = listener
        self._uplink = Uplink(server, self._pass_back, Abridger())
        self._gpus, self._stops = GpuSampler(), StopAnnouncer(self._uplink, self._hurry)
        self._ranks: list[WatchedRank] = []
        self._events = selectors.DefaultSelector()
        self._events.register(listener, selectors.EVENT_READ, self._accept)
        self._held: list[socket.socket] = []  # Connections that wait for a delivery.
        self._server_is_away = False
        with suppress(OSError):  # Another witness of the same job step has the address.
            if waiters := delivery.listen():
                self._events.register(waiters, selectors.EVENT_READ, partial(self._hold, waiters))

    def run(self) -> None:
        """Serve until no rank is left, and the last reports are delivered or given up on."""
        occupied_at = checked_at = time.monotonic()
        while True:
            is_hurried = self._held or any(rank.needs_polling for rank in self._ranks)
            events = self._events.select(_QUICK_TICK if is_hurried else _TICK)
            self._poll_ending_ranks()
            for key, _ in events:
                with guard.harmless():
                    key.data()
            now = time.monotonic()
            if now - checked_at >= _TICK:
                for rank in list(self._ranks):
                    with guard.harmless():
                        self._check(rank, min(now - checked_at, 1.0))
                checked_at = now
            while self._held and (self._uplink.idle or self._server_is_away):
                self._held.pop().close()
            if self._ranks:
                occupied_at = now
            elif now - occupied_at > (_IDLE_SECONDS if self._uplink.idle else UNDELIVERED_SECONDS):
                return

    def _poll_ending_ranks(self) -> None:
        """Report the deaths that no pidfd announces, ahead of any that they have since caused.

        A killed rank's socket closes before the process ends. If its death were reported after
        the launcher's SIGTERM to its peers, the job would look cancelled.
        """
        for rank in list(self._ranks):
            with guard.harmless():
                if rank.needs_polling and rank.has_ended():
                    self._check(rank)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        try:
            rank = WatchedRank(
                connection, peer_of(connection), self._uplink, self._gpus, self._stops
            )
        except OSError:
            return connection.close()
        self._ranks.append(rank)
        self._events.register(connection, selectors.EVENT_READ, partial(self._receive, rank))
        if rank.exit_signal is not None:
            self._events.register(
                rank.exit_signal, selectors.EVENT_READ, partial(self._check, rank)
            )
        return None

    def _hold(self, waiters: socket.socket) -> None:
        """Keep a caller of `delivery.wait` waiting until the deaths so far have been reported."""
        connection, _ = waiters.accept()
        try:
            peer_of(connection)
        except OSError:
            return connection.close()
        self._held.append(connection)
        for rank in list(self._ranks):
            with guard.harmless():
                self._check(rank)
        return None

    def _receive(self, rank: WatchedRank) -> None:
        if rank in self._ranks and not rank.receive():
            self._events.unregister(rank.connection)
            self._check(rank)

    def _check(self, rank: WatchedRank, elapsed: float = 0) -> None:
        """Check a rank, and drop it if it needs no more watching or the check raises."""
        if rank not in self._ranks:
            return
        watching = False
        try:
            watching = rank.check(elapsed)
        finally:
            if not watching:
                self._ranks.remove(rank)
                for source in (rank.connection, rank.exit_signal):
                    with suppress(KeyError, ValueError):
                        self._events.unregister(source)  # type: ignore[arg-type]
                rank.close()

    def _pass_back(self, outcome: Receipt | Undelivered) -> None:
        """Give an outcome to the rank whose report it is about. Runs on the uplink's thread."""
        self._server_is_away = isinstance(outcome, Undelivered)
        for rank in list(self._ranks):
            if rank.process == outcome.process:
                rank.take(outcome)

    def _hurry(self, hurry: Hurry) -> None:
        """Tell every rank to report sooner, since some may wait for the one that stopped."""
        for rank in list(self._ranks):
            rank.take(hurry)


def main(listener: int) -> None:
    """Run the witness on `listener`, the descriptor of a socket that a rank has bound."""
    # A scheduler signals every process of the job, and we must outlive the ranks to report it.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    Witness(socket.socket(fileno=listener), os.environ["RANKPULSE_SERVER"].strip()).run()
