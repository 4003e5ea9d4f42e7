"""What the host and a rank tell each other through the launcher, before they have a channel."""

import os
import re
from typing import TypedDict

# A rank that cannot join prints one line that begins so, and the host watches for it.
COMPLAINT = "parallel-device worker: "
UNREACHABLE = "cannot reach the host"

_OF_LAUNCHERS = re.compile(r"(PMIX?|HYDRA|HYDI|OMPI|OPAL|ORTE|PRTE|SLURMD?|SRUN)_|MPI_LOCAL")


class Invitation(TypedDict):
    """One line of JSON on rank 0's standard input."""

    address: str | tuple[str, int]
    secret: str
    variables: dict[str, str]  # the host's `launcher_variables()`


def launcher_variables() -> dict[str, str]:
    """The part of the environment that configures a launcher, or gives a rank its place."""
    return {name: value for name, value in os.environ.items() if _OF_LAUNCHERS.match(name)}
