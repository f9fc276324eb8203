"""What the launcher says in the environment, before any MPI library is loaded."""

import os

# In this order: under mpiexec in a SLURM job, the last one counts nodes.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")


def launched_ranks() -> int | None:
    """How many ranks were started, if the launcher says so."""
    return _first_of(_SIZE_VARIABLES)


def launched_rank() -> int:
    return _first_of((*_RANK_VARIABLES, "SLURM_PROCID")) or 0


def under_launcher() -> bool:
    return _first_of((*_SIZE_VARIABLES, *_RANK_VARIABLES)) is not None


def _first_of(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)
