"""Pack what is left of a sweep into SLURM jobs, and note in the ledger where each run went."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hpcfl.cluster import scheduler
from hpcfl.cluster.launch import environment
from hpcfl.cluster.slurm import Site
from hpcfl.config.request import PackedRequest
from hpcfl.runs.ledger import Ledger
from hpcfl.sweeps.plan import Chain
from hpcfl.sweeps.slurm_job import Job


def submit(
    chains: Sequence[Chain],
    packed: Mapping[Path, PackedRequest],
    site: Site,
    ledger: Ledger,
    say: Callable[[str], None],
) -> None:
    """`packed` has each of the chains' requests, by its folder."""
    pack, limit = site.pack(len(chains)), scheduler.array_limit()
    options, path = site.options, environment(1)["PYTHONPATH"]

    def job_for(some: Sequence[Chain]) -> Job:
        requests = [packed[request.out] for chain in some for request in chain.requests]
        return Job(requests, site.ranks, options.cpus_per_task, options.mpi, site.warning, path)

    for waits in (False, True):
        alike = [chain for chain in chains if bool(chain.waits_for) == waits]
        for array in _in_groups(alike, pack * limit):
            jobs = [job_for(some) for some in _in_groups(array, pack)]
            names = site.submit(jobs, sorted({c.waits_for for c in array if c.waits_for}))
            ledger.assign(
                {r.out: n for n, job in zip(names, jobs, strict=True) for r in job.requests}
            )
            say(f"submitted {len(names)} job(s) as {names[0].partition('_')[0]}")


def _in_groups(chains: Sequence[Chain], size: int) -> list[Sequence[Chain]]:
    return [chains[start : start + size] for start in range(0, len(chains), size)]
