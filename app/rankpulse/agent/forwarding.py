"""The variables that a launcher must pass on to ranks that do not inherit its environment."""

from __future__ import annotations

import os
from collections.abc import Mapping

_PER_PROCESS = {"RANKPULSE_RANK_PID", "RANKPULSE_ROLE"}
# Open MPI passes variables that begin with this to every host, with no flag.
_MPI = "OMPI_"


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    ours = (name for name in environment if name.startswith("RANKPULSE_"))
    return {name: environment[name] for name in ours if name not in _PER_PROCESS}


def of_this_launch() -> dict[str, str]:
    """The variables to pass on, with a name for the launch if `rankpulse run` gave it none."""
    from rankpulse.agent import identity, launchers

    launch = identity.launch()
    return variables(os.environ) | {"RANKPULSE_LAUNCH": launch, launchers.INSIDE: launch}


def for_mpirun(environment: Mapping[str, str]) -> dict[str, str]:
    """Copies of the variables, under names that mpirun forwards by itself."""
    return {_MPI + name: value for name, value in variables(environment).items()}


def receive_from_mpirun() -> None:
    if "OMPI_COMM_WORLD_RANK" in os.environ and "RANKPULSE_SERVER" not in os.environ:
        for name in [name for name in os.environ if name.startswith(f"{_MPI}RANKPULSE_")]:
            os.environ.setdefault(name.removeprefix(_MPI), os.environ[name])
