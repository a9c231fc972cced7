"""Runs `rankpulse` in a fork of a process that has imported the server, which saves seconds."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["rankpulse.cli", "rankpulse.server", "uvicorn", "psycopg"])


class Forked:
    """Has the parts of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, env, folder, log):
        self._process = _context.Process(target=_run, args=[arguments, env, folder, log])
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("rankpulse", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _run(arguments, env, folder, log):
    from rankpulse.cli import main

    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.exit(main(arguments))
