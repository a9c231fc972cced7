"""Which rank of which world and job this process is."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from rankpulse.agent import procfs

_SCOPES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "RANKPULSE_JOB")
_LOOPBACK = ("localhost", "127.", "::1", "[::1]", "0.0.0.0")


class Seat(NamedTuple):
    rendezvous: str  # The same on every rank of a world, with nothing exchanged.
    size: int
    rank: int
    worlds_before: int  # How many worlds this process left before.


def seat_from_launcher() -> Seat | None:
    """The seat that torchrun or a launcher like it gave this process."""
    needed = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if not all(os.environ.get(name) for name in needed) or _is_launcher():
        return None
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except ValueError:
        return None
    return seat_at(None, size, rank, 0) if 0 <= rank < size else None


def seat_at(init_method: str | None, size: int, rank: int, index: int) -> Seat:
    address = (init_method or "env://").split("?")[0]
    if address == "env://":
        address = f"tcp://{os.environ.get('MASTER_ADDR', 'localhost')}:{os.getenv('MASTER_PORT')}"
    if address.removeprefix("tcp://").startswith(_LOOPBACK):
        address += f"@{hostname()}"
    scope = [os.environ.get(name, "") for name in _SCOPES]
    scope.append(procfs.read("/var/run/secrets/kubernetes.io/serviceaccount/namespace") or "")
    return Seat(" ".join([address, *scope, str(size), str(index)]), size, rank, index)


def lone_seat() -> Seat:
    return Seat(_process_name(os.getpid()), 1, 0, 0)


def launch() -> str:
    """Names the command that started this host's ranks. It outlives elastic restarts."""
    if named := os.environ.get("RANKPULSE_LAUNCH"):
        return named
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and (parent := multiprocessing.parent_process()):
        return _process_name(parent.pid)
    return _process_name(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid())


def describe(seat: Seat) -> dict[str, Any]:
    """The parts of a report's identity that never change."""
    claim = os.environ.get("RANKPULSE_RANK_PID", "")
    return {
        "job": {
            "name": (os.environ.get("RANKPULSE_JOB") or _script())[:200],
            "launch": digest(launch()),
            "owner": _owner()[:200],
        },
        "world": {
            "rendezvous": digest(seat.rendezvous),
            "size": seat.size,
            "restarts_job": seat.worlds_before == 0 and "TORCHELASTIC_RUN_ID" in os.environ,
        },
        "rank": seat.rank,
        "host": hostname(),
        "pid": os.getpid(),
        "wrapper_pid": int(claim) if claim.isdigit() and int(claim) != os.getpid() else None,
    }


def hostname() -> str:
    import socket

    return socket.gethostname()


def digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def _owner() -> str:
    # Not the password database, whose lookups can hang on a cluster's directory service.
    home = os.path.basename(os.environ.get("HOME", "").rstrip("/"))
    return os.environ.get("USER") or os.environ.get("LOGNAME") or home


def _is_launcher() -> bool:
    # Kubernetes operators set a rank's variables on the launcher too.
    launchers = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "rankpulse"}
    return os.path.basename(_entry_point()) in launchers | {"accelerate", "deepspeed"}


def _entry_point() -> str:
    """The script or module. sys.argv does not name a module until that has been imported."""
    if sys.argv and sys.argv[0] != "-m":
        return sys.argv[0]
    return sys.orig_argv[-len(sys.argv)] if sys.argv else ""


def _script() -> str:
    name = os.path.basename(_entry_point())
    return name if name and not name.startswith("-") else "python"


def _process_name(pid: int) -> str:
    status = procfs.status(pid)
    return f"{hostname()} {pid} {status.started if status else ''}"
