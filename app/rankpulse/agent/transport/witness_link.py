"""A rank's connection to its host's witness. The first rank to find none starts it.

They talk over an abstract Unix socket, whose name depends on the user, the pid namespace, the
server and the job. Each message from the rank is a line: `F` and JSON to describe the files sent
with it, `S` and the values to hide in its output, `R` and a report, `L` and the last report, `A`
and a little of its state as a sign of life, `U` at an unusual stop, `W` as a standby
withdraws, or `X` as the interpreter ends. The witness first sends its pid. It then answers each
report with an empty line as a sign of life, and passes on each outcome as JSON.
"""

from __future__ import annotations

import errno
import json
import os
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from functools import partial

from rankpulse.agent.crash_files import fault_output
from rankpulse.agent.transport.outcomes import (
    ChildStack,
    Hurry,
    Outcome,
    Receipt,
    SpokenFor,
    Undelivered,
)
from rankpulse.common import package, secrets
from rankpulse.common.descriptors import keep_socket
from rankpulse.common.digest import digest

_SILENCE_SECONDS = 6.0  # A witness that leaves a report unanswered for this long is stuck.
# Slurm's job, and then the names that Slurm and Open MPI give to one start of its tasks.
_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_PR_SET_PTRACER = 0x59616D61
# The witness gets its own session, because torchrun kills whole Unix process groups. It closes the
# job's files, and forks at once, so that it is no child of the rank. The comment names it in `ps`.
_START = """# rankpulse-witness
import os, sys
os.setsid()
for number in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, int(sys.argv[1])}:
    os.closerange(number, number + 1)
if os.fork():
    os._exit(0)
""" + package.program_calling_main("rankpulse.agent.witness.serve")


def peer_of(connection: socket.socket) -> int:
    """Return the pid at the other end. Raise PermissionError if it is another user's process."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    if user != os.geteuid():
        raise PermissionError("the witness's socket belongs to another user")
    return int(pid)


class WitnessLink:
    """An open connection to the witness. Creating one raises OSError if none can be had."""

    def __init__(self, server: str, launch: str, process: str) -> None:
        self._socket, self._descriptor = keep_socket(_connect(_address(server, launch)))
        self._process = process
        self._files_version = -1
        self._is_withdrawn = False
        self._secrets: tuple[str, ...] = ()
        self._unread = b""
        self._unanswered_since: float | None = None
        self._now = 0.0

    def send(self, report: bytes, last: bool) -> None:
        """Send a report, preceded by the crash files' descriptors if those have changed."""
        self._check_is_ours()
        self._socket.settimeout(1.0)
        shared = fault_output.shared
        if self._files_version != shared.version:
            self._files_version, kept = shared.version, dict(shared.descriptors)
            if self._is_withdrawn:  # They are its successor's.
                kept.clear()
            files = {purpose: each.number for purpose, each in kept.items() if each.is_ours}
            about = {
                "process": self._process,
                "thread": threading.main_thread().ident,
                "roles": list(files),
            }
            line = b"F%b\n" % json.dumps(about).encode()
            socket.send_fds(self._socket, [line], list(files.values()))
        if (known := secrets.known_values()) != self._secrets:
            self._secrets = known
            self._socket.sendall(b"S%b\n" % json.dumps(known).encode(), socket.MSG_NOSIGNAL)
        self._socket.sendall((b"L%b\n" if last else b"R%b\n") % report, socket.MSG_NOSIGNAL)
        if not self._is_withdrawn:
            fault_output.override_if_due(self._files_version)
        if self._unanswered_since is None:
            self._unanswered_since = self._now

    def withdraw(self) -> None:
        """Tell the witness that whatever becomes of the process is no longer this standby's."""
        self._is_withdrawn = True
        self._check_is_ours()
        self._socket.sendall(b"W0\n", socket.MSG_NOSIGNAL)

    def show_life(self, state: bytes) -> None:
        self._check_is_ours()
        self._socket.sendall(b"A%b\n" % state, socket.MSG_NOSIGNAL)

    def announce_stop(self) -> None:
        self._check_is_ours()
        self._socket.sendall(b"U0\n", socket.MSG_NOSIGNAL)

    def announce_exit(self) -> None:
        """Tell the witness that the process should now end, so that it notices if it does not."""
        self._check_is_ours()
        self._socket.sendall(b"X0\n", socket.MSG_NOSIGNAL)

    def outcomes(self, now: float) -> list[Outcome]:
        """Return the outcomes that have arrived. Raise OSError if the witness is gone or stuck."""
        self._now = now
        self._check_is_ours()
        self._socket.setblocking(False)
        try:
            received = self._socket.recv(1 << 16)
        except BlockingIOError:
            since = self._unanswered_since
            if since is not None and now - since > _SILENCE_SECONDS:
                raise TimeoutError("the witness does not answer") from None
            return []
        if not received:
            raise ConnectionResetError("the witness has gone")
        self._unanswered_since = None
        *lines, self._unread = (self._unread + received).split(b"\n")
        outcomes: list[Outcome] = []
        for message in map(json.loads, filter(None, lines)):
            if "witness" in message:
                _allow_tracing(message["witness"])
                # Yama's permission is not inherited, and the rank may wait for a forked worker.
                os.register_at_fork(after_in_child=partial(_allow_tracing, message["witness"]))
            elif "stack" in message:
                outcomes.append(ChildStack(**message))
            elif "frozen_for" in message:
                outcomes.append(SpokenFor(**message))
            elif "every" in message:
                outcomes.append(Hurry(**message))
            else:
                outcomes.append((Undelivered if "failure" in message else Receipt)(**message))
        return outcomes

    def close(self) -> None:
        self._socket.detach()
        self._descriptor.close()

    def _check_is_ours(self) -> None:
        if not self._descriptor.is_ours:
            raise OSError(errno.EBADF, "the job has closed the socket to the witness")


def _address(server: str, launch: str) -> str:
    """Return the name of the socket that this host's ranks of one job share.

    Under `srun rankpulse run` or `mpirun rankpulse run` each rank is a launch of its own, so the
    step takes the launch's place.
    """
    step = [os.environ.get(name, "") for name in _STEP_VARIABLES]
    job = step if any(step[1:]) else launch
    namespace, token = os.stat("/proc/self/ns/pid").st_ino, os.environ.get("RANKPULSE_TOKEN")
    return f"\0rankpulse-4-{digest(repr((os.geteuid(), namespace, server, token, job)))}"


def _connect(address: str) -> socket.socket:
    """Return a connection to the witness at `address`, starting one if none listens there."""
    for _ in range(20):
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(1.0)
            connection.connect(address)
            peer_of(connection)
            return connection
        except OSError as error:
            connection.close()
            if not isinstance(error, ConnectionRefusedError):
                raise
        if not _start_witness(address):
            time.sleep(0.02)
    raise ConnectionRefusedError("the witness did not start")


def _start_witness(address: str) -> bool:
    """Start the witness. Return False if another rank is already doing so.

    Only one rank can bind the address. It hands the listening socket to the witness.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            raise
        listener.listen(512)
        passed = 4 if listener.fileno() == 3 else 3  # Only a copy outlives `exec`.
        # It inherits no output: a pipe that it held open would keep the job's reader waiting.
        unused = (0, 1) if os.environ.get("RANKPULSE_DEBUG") else (0, 1, 2)
        files = [
            (os.POSIX_SPAWN_DUP2, listener.fileno(), passed),
            *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in unused),
        ]
        # `subprocess` waits for a pipe to close, which a child that the job forks now would hold.
        command = [sys.executable, "-I", "-S", "-c", _START, str(passed)]
        pid = os.posix_spawn(sys.executable, command, os.environ.copy(), file_actions=files)
    status = 0
    with suppress(ChildProcessError):  # The job ignores SIGCHLD, or has reaped it.
        status = os.waitpid(pid, 0)[1]
    if status:
        raise ChildProcessError("the witness did not start")
    return True


def _allow_tracing(witness: int) -> None:
    """Let the witness's py-spy read this process where Yama would forbid it."""
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(witness), 0, 0, 0)
