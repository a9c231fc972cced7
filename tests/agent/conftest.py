import sys
import textwrap

import pytest

from tests.support.processes import free_port
from tests.support.proxy import recording


@pytest.fixture
def start_rank(processes):
    """Start a script as a launcher would start a rank. With no torch, it takes milliseconds."""
    port = free_port()

    def start(url, code, rank=0, size=1, env=(), flags=(), **options):
        script = processes.folder / f"rank{rank}.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port}
        variables |= {"MASTER_ADDR": "127.0.0.1", "RANKPULSE_SERVER": url, "RANKPULSE_LAUNCH": port}
        env = {name: str(value) for name, value in (variables | dict(env)).items()}
        return processes.start([sys.executable, *flags, script], env, **options)

    return start


@pytest.fixture
def recorded(server):
    """The address of a proxy for the server, and the batches of whole reports that it has got."""
    with recording(server, is_old=True) as proxy:
        yield proxy.url, proxy.bodies


PRELUDE = """
import ctypes, faulthandler, os, resource, signal, sys, time, rankpulse
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""
