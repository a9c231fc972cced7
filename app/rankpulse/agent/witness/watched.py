"""One rank as the witness sees it: its reports, its process, and its death or freeze."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rankpulse.agent import guard
from rankpulse.agent.memory.host import HostMemory
from rankpulse.agent.stacks import phases
from rankpulse.agent.transport.briefs import MEMORY_HIGH
from rankpulse.agent.transport.outbox import encode
from rankpulse.agent.transport.outcomes import Hurry, Receipt, SpokenFor, Undelivered
from rankpulse.agent.transport.schedule import Schedule
from rankpulse.agent.transport.uplink import Uplink
from rankpulse.agent.witness import last_moments
from rankpulse.agent.witness.children import ChildStacks
from rankpulse.agent.witness.death import DeathEvidence
from rankpulse.agent.witness.gpus import GpuSampler
from rankpulse.agent.witness.pyspy import PySpy
from rankpulse.agent.witness.silence import Silence
from rankpulse.agent.witness.stops import StopAnnouncer
from rankpulse.common import pidfd, procfs, secrets

if TYPE_CHECKING:
    from rankpulse.report.payload import Freeze, Identity, Report, State, Thread

# Seconds to hold a report so that others join its POST. A host's ranks report within this long.
_LINGER = 0.2
# A rank reports or shows life at most 1.5 s apart. A second more allows for a shortage of CPU.
_FROZEN_AFTER = 2.5
# How long to watch a rank that has closed its socket. One that is dying ends sooner than this, and
# one that lives on reports to the server directly.
_HUNG_UP_SECONDS = 30.0
# A process that has said its last is stuck on its way out once it is motionless for this long.
_STUCK_IN_EXIT = 5.0
_MEMORY_RISE = 0.02  # Above `MEMORY_HIGH`, a rise by this share of the limit is reported at once.


class WatchedRank:
    """Relays one rank's reports, and reports for the rank when it is dead or frozen.

    `process` is the id in the rank's reports. `exit_signal` is a pidfd, which becomes readable when
    the process ends, or None where there is no support for one.
    """

    def __init__(
        self,
        connection: socket.socket,
        pid: int,
        uplink: Uplink,
        gpus: GpuSampler,
        stops: StopAnnouncer,
    ) -> None:
        connection.setblocking(False)
        self.connection, self.process = connection, ""
        self._pid, self._uplink, self._gpus, self._stops = pid, uplink, gpus, stops
        self._started = status.started if (status := procfs.status(pid)) else None
        # Watch the pid for death, not the socket: forked children can hold a socket open.
        self.exit_signal = pidfd.open_for(pid)
        self._evidence = DeathEvidence(pid)
        self._pyspy = PySpy(pid)
        self._memory, self._memory_sent = HostMemory(pid), 0
        self._unread = b""
        self._files: list[int] = []
        self._report: Report | None = None
        self._identity: Identity = {}
        self._silence = Silence(pid)
        self._children = ChildStacks(lambda stack: self._answer(stack._asdict()))
        self._reported_at = self._hung_up_at = 0.0
        # To the server a freeze is a stop like any other, so it is reported on the same schedule.
        self._schedule = Schedule("")
        self._answers: deque[Receipt | Hurry] = deque()  # From other threads, for the schedule.
        self._lately: State = {}  # What it has told in a sign of life since its last report.
        self._hung_up = self._dying = self._exiting = self._exit_withdrawn = False
        self._is_succeeded = False  # It was a standby, and its process now reports as a rank.
        self._send_lock = threading.Lock()
        self._answer({"witness": os.getpid()})

    @property
    def needs_polling(self) -> bool:
        """Whether the process is probably about to end, and no pidfd will tell when it has."""
        is_recent = time.monotonic() < self._hung_up_at + _HUNG_UP_SECONDS
        return self._hung_up and is_recent and self.exit_signal is None

    def has_ended(self) -> bool:
        return (status := self._status()) is None or status.state in "ZX"

    def receive(self) -> bool:
        """Read what the rank has sent. Return whether it may send more."""
        while not self._hung_up:
            try:
                data, files, _, _ = socket.recv_fds(self.connection, 1 << 18, 8)
            except BlockingIOError:
                break
            except OSError:
                data, files = b"", []
            if not data:
                self._hung_up, self._hung_up_at = True, time.monotonic()
            self._files += files
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                self._handle(line[:1], json.loads(line[1:]))
        return not self._hung_up

    def take(self, outcome: Receipt | Undelivered | Hurry) -> None:
        """Pass an outcome on to the rank, and note the pace that it sets."""
        if not isinstance(outcome, Undelivered):
            self._answers.append(outcome)
        self._answer(outcome._asdict())

    def check(self, elapsed: float) -> bool:
        """Report the rank's death or freeze, if any. Return whether it still needs watching.

        `elapsed` is the number of seconds to add to the time for which the rank has been silent.
        """
        status = self._status()
        if status is None or status.state in "ZX":
            self.receive()
            self._report_death(
                status.wait_status if status else pidfd.reaped_status(self.exit_signal)
            )
            return False
        self._follow_answers()
        if self._is_succeeded:
            return True
        self._silence.seconds += elapsed
        if self._evidence.fault_is_written():
            # Do not wait for the exit: dumping the core of a large process can take minutes.
            if not self._dying:
                self._report_death(None)
            self._dying = True
        elif self._exiting:
            self._silence.look(status.state)
            self._report_stuck_exit()
        elif self._hung_up:
            return time.monotonic() < self._hung_up_at + _HUNG_UP_SECONDS
        elif self._silence.seconds > _FROZEN_AFTER:
            self._silence.look(status.state)
            self._report_freeze()
        else:
            self._schedule.take_turn(time.monotonic())  # The rank takes it itself.
            self._report_memory_rise()
        return True

    def close(self) -> None:
        with self._send_lock:
            self.connection.close()
        self._evidence.close()
        if self.exit_signal is not None:
            os.close(self.exit_signal)

    def _follow_answers(self) -> None:
        while self._answers:
            if isinstance(answer := self._answers.popleft(), Hurry):
                self._schedule.hurry(answer.every, time.monotonic())
            else:
                self._schedule.follow(answer.interval, answer.stop_interval)

    def _status(self) -> procfs.Status | None:
        """Return the process's status, or None once it is reaped, even if its pid is reused."""
        return procfs.status_if_same(self._pid, self._started)

    def _handle(self, kind: bytes, message: Any) -> None:
        """Act on one message. `agent/transport/witness_link.py` lists the kinds."""
        if kind == b"S":
            secrets.learn(message)
            return
        if kind == b"X":
            self._exiting = True
            return
        if kind == b"A":
            self._lately, self._silence = message, Silence(self._pid)
            self._pyspy.forget()
            return
        if kind == b"U":
            self._stops.announce(self.process)
            return
        if kind == b"W":
            self._is_succeeded = True
            return
        if kind == b"F":
            count = len(message["roles"])
            files, self._files = self._files[:count], self._files[count:]
            self.process = message["process"]
            self._evidence.hold(dict(zip(message["roles"], files, strict=False)), message["thread"])
            return
        self._identity = message.get("identity", self._identity)
        if self._report is None:
            self._schedule = Schedule(self._identity.get("host", ""))
        self._report, self._silence, self._lately = message, Silence(self._pid), {}
        if self._dying:
            self._dying = False
            self._evidence.forget_fault()
        self._evidence.note_alive()
        self._pyspy.forget()
        self._answer(None)
        self._relay(message, last=kind == b"L")
        self._children.follow(message["state"])

    def _relay(self, report: Report, last: bool, urgent: bool = False) -> None:
        """Add the GPU's health and the memory in use to a report, and queue it for the server."""
        if payload := self._gpus.payload(self._identity.get("gpu")):
            report["state"]["gpu"] = payload
        self._memory.add_to(report["state"], self._identity)
        self._memory_sent = report["state"].get("memory", {"used": 0})["used"]
        linger = 0.02 if last or urgent else _LINGER
        self._uplink.offer(self.process, encode(report), linger=linger, last=last)

    def _report_memory_rise(self) -> None:
        """Send the latest report again if memory runs out, since the witness may die with it."""
        report, reading = self._report, self._memory.cgroup.read()
        if report and reading and "exit" not in report["state"]:
            used, limit = reading["used"], reading["limit"]
            if used >= MEMORY_HIGH * limit and used - self._memory_sent >= _MEMORY_RISE * limit:
                report["clock"] = round(report["clock"] + 0.001, 3)
                self._relay(report, last=False, urgent=True)

    def _report_for_rank(self, state: State, threads: list[Thread] | None) -> None:
        """Send the rank's latest report again, updated with `state` and any new stacks."""
        assert self._report is not None
        report: Report = {**self._report, "identity": self._pyspy.explain(self._identity)}
        report["clock"] = max(round(time.monotonic(), 3), report["clock"] + 0.001)
        report["state"] = {**report["state"], "waits_for": None, **state}  # That is out of date.
        left = self._evidence.position()
        if stepping := report["state"].get("stepping"):
            later = report["clock"] - self._report["clock"]
            report["state"]["stepping"] = {
                **stepping,
                "first_ago": round(stepping["first_ago"] + later, 3),
                "last_ago": round(stepping["last_ago"] + later, 3),
            }
        if left:
            report["state"] |= left.newer_than(report["state"], report["clock"])
        if threads is not None:
            report["stacks"] = threads
        if threads:
            frames = ((frame["file"], frame["function"]) for frame in threads[0]["frames"])
            named = report["state"].get("phase")
            if named is None or named in phases.RECOGNISED:
                training = report["state"].get("step") is not None
                report["state"] |= {"phase": phases.recognise(frames, training), "phase_for": 0}
        has_died = state.get("exit") is not None
        if left:
            with guard.harmless():  # The death itself matters more.
                last_moments.add(report, left, has_died, stack_taken=bool(threads))
        self._relay(report, last=has_died)

    def _report_stuck_exit(self) -> None:
        """Take back a clean exit that the process does not make, as when a destructor hangs."""
        silence = self._silence
        if not self._report or (self._report["state"].get("exit") or {}).get("code") != 0:
            return
        self._exit_withdrawn |= silence.motionless >= _STUCK_IN_EXIT
        if self._exit_withdrawn and time.monotonic() - self._reported_at >= self._schedule.interval:
            self._reported_at = time.monotonic()
            state: State = {"exit": None, "exiting": True, "stage": "left"}
            state |= {"still": round(silence.seconds, 2), "motionless": silence.motionless}
            self._report_for_rank(state, self._pyspy.latest() or [])

    def _report_freeze(self) -> None:
        """Report or announce that the rank is frozen, if either is due."""
        why, seconds = self._silence.why, round(self._silence.seconds, 2)
        if why is None or self._report is None or "exit" in self._report["state"]:
            return
        threads = self._pyspy.latest()
        if self._schedule.take_turn(time.monotonic(), seconds):
            frozen: Freeze = {
                "why": why,
                "seconds": seconds,
                "worked_ago": self._silence.worked_ago,
                "stack_taken": bool(threads),
            }
            # A few calls keep the GIL while they wait for the GPU, so it may not be the culprit.
            thread_in = self._pyspy.thread_in if why == "gil" else None
            state: State = {**self._lately, "frozen": frozen, "thread_in": thread_in}
            if self._lately:
                state["motionless"] = min(state["still"], self._report["state"]["motionless"])
            if not self._silence.is_reported:
                self._silence.is_reported = True
                self._answer(SpokenFor(seconds)._asdict())
            self._report_for_rank(state, threads)
        if self._schedule.take_announcement():
            self._stops.announce(self.process)

    def _report_death(self, wait_status: int | None) -> None:
        if self._report is None or self._dying or self._is_succeeded:
            return
        how, threads = self._evidence.examine(wait_status, self._identity.get("rank"))
        said = self._report["state"].get("exit")
        # Keep the exit that the rank reported, unless that was code 0 and the process then failed.
        if said is None or (said.get("code") == 0 and (how.get("code") or how.get("signal"))):
            self._report_for_rank(
                {"exit": how | {"stack_taken": bool(threads)}, "frozen": None}, threads or None
            )
        elif self._exit_withdrawn:
            self._report_for_rank({"exit": said}, None)

    def _answer(self, message: dict[str, Any] | None) -> None:
        """Send the rank a line of JSON. For None, send an empty line as a sign of life."""
        with self._send_lock, suppress(OSError):  # A frozen rank reads nothing.
            self.connection.send((encode(message) if message else b"") + b"\n", socket.MSG_NOSIGNAL)
