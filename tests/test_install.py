"""hpcfl works as users install it: outside the checkout, from a wheel or from a git URL."""

import ast
import json
import os
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from email import message_from_bytes
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from programs import ENVIRONMENT

from hpcfl.cluster.launch import mpiexec
from hpcfl.mpi.library import probe

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--quiet"]
SHORT = ["rounds=2", "finetune.epochs=1", "engine.threads=1"]
WITNESS = """
import os, sys

def note(event, arguments):
    file = getattr(arguments[0], "co_filename", "") if event == "exec" else ""
    if file.endswith("hpcfl/__init__.py"):
        with open(os.environ["WITNESS"], "a") as log:
            print(file, file=log)

sys.addaudithook(note)
"""
"""Each process writes down which hpcfl it imports."""


def call(*words, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env=ENVIRONMENT | inherited | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, without the files that git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    call("git", "init", cwd=folder)
    call("git", f"--work-tree={ROOT}", "add", "--all", cwd=folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    call("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "All", cwd=folder)
    call("git", "checkout", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, repository, cwd=folder)
    return next(folder.glob("hpcfl-*-py3-none-any.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == set(call("git", "ls-files", "hpcfl", cwd=repository).splitlines())


def test_the_wheel_asks_for_what_it_imports_and_no_more(wheel):
    imported = set()
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith("/METADATA"):
                lines = message_from_bytes(archive.read(name)).get_all("Requires-Dist")
            for node in ast.walk(ast.parse(archive.read(name))) if name.endswith(".py") else ():
                if isinstance(node, ast.Import):
                    imported |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module)
    modules = {name.partition(".")[0] for name in imported} - {"hpcfl", *sys.stdlib_module_names}
    homes = packages_distributions() | {"pydantic_core": ["pydantic"]}  # pydantic pins its core.
    used = {canonicalize_name(homes.get(module, [module])[0]) for module in modules}
    required = {canonicalize_name(r.name) for r in map(Requirement, lines) if not r.marker}
    extras = {canonicalize_name(Requirement(line).name) for line in lines} - required
    assert required <= used
    assert used - required <= {"huggingface-hub", "tensorboard"} <= extras


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_sweeps_and_reports(origin, repository, wheel, tmp_path):
    prefix, log = tmp_path / "venv", tmp_path / "imports"
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    # A folder named in a .pth file lends its packages, but not its own .pth files: an editable
    # hpcfl there stays out of sight.
    (packages / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), "import witness"]))
    (packages / "witness.py").write_text(WITNESS)
    source = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    pip = [prefix / "bin/python", "-m", "pip", "install", "--ignore-installed", "--no-compile"]
    call(*pip, *OFFLINE, source, cwd=tmp_path)
    variables = {"HPCFL_MPIEXEC": mpiexec(), "MPI4PY_LIBMPI": probe().path, "WITNESS": str(log)}

    def hpcfl(*words):
        home = str(tmp_path / "home")
        return call(prefix / "bin/hpcfl", *words, cwd=tmp_path, HPCFL_HOME=home, **variables)

    hpcfl("run", "demo", *SHORT, "--out", "runs/demo", "-n", "2")
    hpcfl("sweep", "demo", *SHORT, "algorithm=fedavg,fedprox", "--out", "runs/compare")
    shown = hpcfl("report", "runs")

    results = [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("result.json"))]
    assert [(r["status"], r["ranks"]) for r in results] == [("finished", n) for n in (1, 1, 2)]
    page = (tmp_path / "runs/report.html").read_text()
    for result in results:
        figure = f"{100 * result['target_accuracy']:.1f}"
        assert figure in shown and figure in page
    # Three commands, the run's two ranks and the sweep's one.
    imports = log.read_text().splitlines()
    assert len(imports) >= 6 and set(imports) == {str(packages / "hpcfl/__init__.py")}
