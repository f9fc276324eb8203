"""Each of a user's files gets the modules beside it, whatever else has that name."""

import importlib
import sys

import numpy as np
import pytest
import small

import hpcfl

BUILD = "def build(shape, classes):\n    {late}\n    return blocks.make(shape[0], classes)\n"
WAYS = {
    "at the top": ("blocks.py", "import blocks", "pass"),
    "in a function": ("blocks.py", "", "import blocks"),
    "by name": ("blocks.py", "import importlib", "blocks = importlib.import_module('blocks')"),
    "a package": ("blocks/__init__.py", "import blocks", "pass"),
    "a bare folder": ("layers/blocks.py", "from layers import blocks", "pass"),
}


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("blocks", "layers", "layers.blocks", "sizes"):
        sys.modules.pop(name, None)


def project(folder, width, way="at the top"):
    """The width is two imports away from the file that the config names."""
    file, early, late = WAYS[way]
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / "sizes.py").write_text(f"WIDTH = {width}\n")
    (folder / file).write_text(
        "from sizes import WIDTH\nfrom torch import nn\n"
        "def make(a, b): return nn.Sequential(nn.Linear(a, WIDTH), nn.Linear(WIDTH, b))\n"
    )
    (folder / "net.py").write_text(f"{early}\n{BUILD.format(late=late)}")
    return f"{folder}/net.py:build"


def width_of(run):
    return len(run.weights()["0.bias"])


@pytest.mark.parametrize("way", WAYS)
def test_runs_in_one_process_each_train_their_own_model(way, tmp_path):
    models = [project(tmp_path / name, width, way) for name, width in (("a", 3), ("b", 5))]
    runs = [small.run(tmp_path / str(n), model=model) for n, model in enumerate(models * 2)]
    assert [width_of(run) for run in runs] == [3, 5, 3, 5]
    assert [run.model()[0].out_features for run in runs] == [3, 5, 3, 5]


def test_the_runs_of_a_sweep_each_train_their_own_model(tmp_path):
    np.savez(tmp_path / "data.npz", **small.blobs())
    models = [project(tmp_path / str(n), n + 3, way) for n, way in enumerate([*WAYS] * 2)]
    options = {"source": tmp_path / "data.npz", "rounds": 1, "engine": {"threads": 1}}
    sweep = hpcfl.sweep(grid={"model": models}, out=tmp_path / "sweep", **options)
    runs = [hpcfl.load(sweep.path / row["folder"]) for row in sweep.status()]
    assert [width_of(run) for run in runs] == list(range(3, 13))
    copied = {file.read_text() for file in sweep.path.glob("code/*/sizes.py")}
    assert copied == {f"WIDTH = {width}\n" for width in range(3, 13)}


LOGGING = """{early}
import hpcfl
class Logging(hpcfl.Algorithm):
    def after_round(self, server):
        {late}
        server.log("width", WIDTH)
"""


def test_two_parts_of_one_run_each_get_their_own(tmp_path):
    model, file = project(tmp_path / "a", 3), tmp_path / "b/method.py"
    project(file.parent, 5)
    file.write_text(LOGGING.format(early="from sizes import WIDTH", late="pass"))
    run = small.run(tmp_path / "early", model=model, algorithm=f"{file}:Logging")
    assert (width_of(run), run.metrics[0]["width"]) == (3, 5)

    file.write_text(LOGGING.format(early="", late="from sizes import WIDTH"))
    with pytest.raises(hpcfl.InputError, match=r"sizes is a module in both .*top of your file"):
        small.run(tmp_path / "late", model=model, algorithm=f"{file}:Logging")


def test_the_callers_own_module_is_neither_used_nor_replaced(tmp_path, monkeypatch):
    own = project(tmp_path / "script", 3)
    monkeypatch.syspath_prepend(tmp_path / "script")
    sizes = importlib.import_module("sizes")
    assert width_of(small.run(tmp_path / "other", model=project(tmp_path / "b", 5))) == 5
    assert importlib.import_module("sizes") is sizes

    sizes.WIDTH = 7  # A file beside the script shares the script's module, as in any program.
    assert width_of(small.run(tmp_path / "own", model=own)) == 7


def test_an_edit_between_two_runs_is_seen(tmp_path):
    for width in (3, 5):
        run = small.run(tmp_path / str(width), model=project(tmp_path / "a", width))
        assert width_of(run) == width


def test_a_file_beside_the_model_does_not_hide_an_installed_package(tmp_path):
    model = project(tmp_path / "a", 3)
    for name in ("wave", "tomli_w"):
        (tmp_path / f"a/{name}.py").write_text("raise RuntimeError\n")
    (tmp_path / "a/sizes.py").write_text("import tomli_w, wave\nWIDTH = 4\n")
    assert width_of(small.run(tmp_path / "run", model=model)) == 4


def test_a_copy_of_a_built_in_method_of_the_first_release_still_loads(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from hpcfl.algorithms.base import Algorithm\n"
        "from hpcfl.algorithms.vector import Vector\n"
        "from hpcfl.algorithms.views import Batch, Stack, State\n"
        "from hpcfl.options import NonNegative\n"
        "class Mine(Algorithm): pass\n"
    )
    mine = small.run(tmp_path / "mine", algorithm=f"{tmp_path}/mine.py:Mine")
    assert small.same_bits(mine.weights(), small.run(tmp_path / "plain").weights())
