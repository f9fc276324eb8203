import ctypes.util
import shutil

import numpy as np
import pytest
from cluster.scenes import STATEFUL, Gate, need, outcome

import hpcfl

CONFIG = """
rounds = 6
source.dataset = "points.npz"
partition = { scheme = "iid", clients = 6 }
model = { name = "mlp", hidden = [4] }
client.batch_size = 8
finetune = { epochs = 1, floor = false }
engine = { threads = 1, stack_size = 2 }
"""


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a config whose run takes a few hundredths of a second."""
    folder, rng, arrays = tmp_path_factory.mktemp("tiny"), np.random.default_rng(0), {}
    for split, size in (("train", 90), ("test", 30)):
        y = np.arange(size) % 3
        x = rng.normal(size=(size, 5)) + np.eye(5)[y]
        arrays |= {f"x_{split}": x.astype("float32"), f"y_{split}": y}
    np.savez(folder / "points.npz", **arrays)
    (folder / "tiny.toml").write_text(CONFIG)
    return str(folder / "tiny.toml")


@pytest.fixture(scope="session")
def target(tiny):
    return f"target.dataset={tiny.replace('tiny.toml', 'points.npz')}"


@pytest.fixture(scope="session")
def unbroken(tiny, tmp_path_factory):
    """The outcome of the STATEFUL run, on one rank and left alone."""
    return outcome(hpcfl.run(tiny, *STATEFUL, out=tmp_path_factory.mktemp("unbroken")).path)


@pytest.fixture
def gate(tmp_path, monkeypatch):
    gate = Gate(tmp_path / "gate")
    monkeypatch.setenv("GATE", str(gate.folder))
    yield gate
    gate.open()


@pytest.fixture(scope="session")
def open_mpi():
    """The variables that choose Debian's Open MPI."""
    launcher, library = shutil.which("mpiexec.openmpi"), ctypes.util.find_library("mpi")
    need("openmpi", launcher and library, "Debian's openmpi-bin is not installed")
    return {
        "HPCFL_MPIEXEC": launcher,
        "MPI4PY_LIBMPI": library,
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    }


@pytest.fixture(params=["mpich", "openmpi"])
def mpi(request, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "self,sm")
    monkeypatch.setenv("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    if request.param == "openmpi":
        for name, value in request.getfixturevalue("open_mpi").items():
            monkeypatch.setenv(name, value)
    return request.param
