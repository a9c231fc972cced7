"""A throwaway Postgres."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import free_port


def find_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = debian[-1] if debian else shutil.which("initdb")
    return Path(found).resolve().parent if found else None


class Cluster:
    def __init__(self, programs, folder):
        self._programs, self._folder, self._port = programs, folder, free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root.
        self.url = f"postgresql://test@127.0.0.1:{self._port}"
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--username=test", "--auth=trust", "--encoding=UTF8", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -F"
        self._run("pg_ctl", "start", "--wait", "-l", f"{self._folder}/log", "-o", options)

    def stop(self):
        """As a crash would."""
        with contextlib.suppress(subprocess.CalledProcessError):
            self._run("pg_ctl", "stop", "--mode=immediate")

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, capture_output=True)


@contextlib.contextmanager
def cluster(programs):
    with tempfile.TemporaryDirectory(prefix="rankpulse-postgres-") as folder:
        made = Cluster(programs, folder)
        made.start()
        try:
            yield made
        finally:
            made.stop()
