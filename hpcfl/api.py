"""The functions that users call. The command line is a thin layer over them."""

import os
from pathlib import Path
from typing import Any

from hpcfl.config.layers import Origin, gather
from hpcfl.config.request import Request, make_request
from hpcfl.errors import InputError
from hpcfl.mpi.launcher import launched_ranks
from hpcfl.runs.run import Run, open_run

Folder = str | os.PathLike[str]


def run(
    config: Origin = None,
    /,
    *overrides: str,
    out: Folder,
    ranks: int | None = None,
    force: bool = False,
    **options: Any,
) -> Run:
    """Pretrain, fine-tune if there is a target, and write the run folder `out`.

    `config` is a recipe's name, a TOML file or a mapping. Keyword `options` such as `rounds=5`
    or `client={"lr": 0.1}` go on top of it, and `overrides` such as `"client.lr=0.1"` on top of
    those. `model` may be a function `build(input_shape, classes)`, `algorithm` and the other parts
    objects, and `source` and `target` mappings of arrays named as in an `.npz` data set.

    `ranks` starts that many local MPI ranks; under mpirun or srun, leave it out. `force` resumes
    although your code has changed. Any failure raises an `HpcflError`.
    """
    if isinstance(config, str) and "=" in config and not Path(config).is_file():
        overrides = (config, *overrides)
        config = None
    return _start(make_request(gather(config, overrides, options), Path(out), force), ranks)


def finetune(
    pretrained: Run | Folder,
    /,
    *overrides: str,
    out: Folder,
    ranks: int | None = None,
    force: bool = False,
    **options: Any,
) -> Run:
    """Fine-tune a finished run's model into a new run folder. The arguments are those of `run`."""
    parent = load(pretrained.path if isinstance(pretrained, Run) else pretrained)
    settings = gather(parent.config, overrides, options)
    return _start(make_request(settings, Path(out), force, parent.path), ranks)


def load(path: Folder) -> Run:
    """Open a run folder, finished or not."""
    return open_run(Path(path))


def _start(request: Request, ranks: int | None) -> Run:
    launched = launched_ranks() or 1
    if ranks is not None and ranks < 1:
        raise InputError(f"-n: must be at least 1, got {ranks}")
    if ranks not in (None, launched):
        if launched > 1:
            raise InputError(f"-n {ranks}: a launcher has started {launched} ranks; leave out -n")
        from hpcfl.cluster.launch import launch

        launch(request, ranks)
        return Run(request.out)
    from hpcfl.experiment import perform

    return perform(request)
