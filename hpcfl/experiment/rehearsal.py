"""Try a run's set-up, so that a sweep can refuse it before any job starts."""

from collections.abc import Mapping
from pathlib import Path

from hpcfl.clock import Clock
from hpcfl.config.assembly import Assembly
from hpcfl.config.imports import importing_from
from hpcfl.engine.hardware import occupy
from hpcfl.errors import explain
from hpcfl.experiment.kernels import refuse_conflict
from hpcfl.experiment.progress import Display
from hpcfl.experiment.revisions import fetch_init, fetch_model, with_model
from hpcfl.experiment.setup import set_up
from hpcfl.mpi.world import World


def rehearse(assembly: Assembly, stores: Mapping[str, Path], commits: Mapping[str, str]) -> None:
    """Raise what a run would raise before its first round. This uses one core and no GPU."""
    world, config = World(), assembly.config
    refuse_conflict(config.engine)
    # The nodes that do the run may have the native kernels although this one has not.
    engine = config.engine.model_copy(update={"device": "cpu", "threads": 1, "kernels": "torch"})
    init = fetch_init(assembly, commits)
    assembly = with_model(assembly, fetch_model(assembly, commits))
    with occupy(engine, world) as hardware, importing_from(assembly.scope):
        try:
            set_up(assembly, stores, init, None, hardware, world, Clock(), Display(False), "")
        except Exception as cause:
            raise explain(cause) from cause
