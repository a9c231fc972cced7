"""Starts processes for a test, and ends exactly those afterwards."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

from tests.support.forked import Forked

ROOT = Path(__file__).parents[2]
RANKPULSE = [sys.executable, "-m", "rankpulse"]
# Another environment's Python, to run the live tests on another version of torch.
TORCH_PYTHON = os.environ.get("TEST_TORCH_PYTHON", sys.executable)


def wait_for(condition, what, seconds=120, longest_pause=0.5):
    deadline = time.monotonic() + seconds
    while (began := time.monotonic()) < deadline:
        if result := condition():
            return result
        # Asking a server 20 times a second would take a third of a core from the jobs.
        time.sleep(min(0.05 + 15 * (time.monotonic() - began), longest_pause))
    raise AssertionError(f"waited {seconds} s for {what() if callable(what) else what}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("RANKPULSE")}


class Processes:
    def __init__(self, folder, forks_servers=False):
        self.folder, self._forks_servers = Path(folder), forks_servers
        self._tag = uuid.uuid4().hex
        self._started, self._numbers = [], itertools.count()

    def start(self, command, env=None, **options):
        log = self.folder / f"process-{next(self._numbers)}.log"
        env = {**clean_environment(), "RANKPULSE_DEBUG": "1", "TEST_TAG": self._tag, **(env or {})}
        command = [str(part) for part in command]
        with log.open("w") as output:
            if self._forks_servers and command[:4] == [*RANKPULSE, "serve"] and not options:
                process = Forked(command[3:], env, self.folder, log)
            else:
                options = {"stdout": output, "stderr": output, "cwd": self.folder, **options}
                process = subprocess.Popen(command, env=env, preexec_fn=_default_signals, **options)
        process.log = log
        self._started.append(process)
        return process

    def descendants(self, containing=""):
        """Found by an inherited tag, since ranks and witnesses leave their parent's session."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                ours = self._tag.encode() in (folder / "environ").read_bytes()
                if ours and containing.encode() in (folder / "cmdline").read_bytes():
                    found.append(int(folder.name))
        return found

    def logs(self):
        return "\n".join(process.log.read_text(errors="replace") for process in self._started)

    def any_failed(self):
        return any(process.poll() for process in self._started)

    def end_all(self):
        for process in self._started:
            process.kill()
        for pid in self.descendants():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self._started:
            process.wait()


def _default_signals():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.
