"""Parts that are passed from Python, or named a second time, are the ones that run."""

import argparse
import functools
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import hpcfl
from hpcfl.config.fingerprint import fingerprint
from hpcfl.config.overrides import gather
from hpcfl.config.request import make_request
from hpcfl.config.user_code import find


def build(shape, classes, width=4):
    return torch.nn.Linear(shape[0], classes)


def reader_of(thing):
    return lambda shape, classes: thing.width


def saved(**options):
    return make_request(gather(None, (), options), Path("unused")).settings


class Plain(hpcfl.Algorithm):
    def __init__(self, strength=0.0):
        self.strength = strength


class Doubling(hpcfl.Algorithm):
    def __init__(self, strength=0.0):
        self.strength = 2 * strength


class Renaming(hpcfl.Algorithm):
    def __init__(self, strength=0.0):
        self._strength = strength


@dataclass(frozen=True)
class Clipped(hpcfl.Algorithm):
    limit: float | None = 1.0
    floor: float | None = None


def test_a_part_with_its_own_init_keeps_its_arguments():
    assert saved(algorithm=Plain(1.0))["algorithm"] == {"name": "python:Plain", "strength": 1.0}
    assert saved(algorithm=Clipped(2.0))["algorithm"] == {"name": "python:Clipped", "limit": 2.0}


@pytest.mark.parametrize(
    ("part", "message"),
    [(Doubling(1.0), "@dataclass"), (Renaming(1.0), "@dataclass"), (Clipped(None), "limit cannot")],
)
def test_a_part_that_would_be_rebuilt_differently_is_refused(part, message):
    with pytest.raises(hpcfl.InputError, match=message):
        saved(algorithm=part)


def module_with(width):
    module = types.ModuleType("nets")
    module.__file__, module.width, module.unread = "/project/nets.py", width, object()
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda n: argparse.Namespace(width=n),
        lambda n: types.SimpleNamespace(width=n, hook=object()),
        lambda n: {n, "a"},
        lambda n: Path(str(n)),
        lambda n: torch.nn.Dropout(n / 10),
        module_with,
    ],
)
def test_the_hash_follows_the_values_that_a_function_reads(make):
    first, again, other = (fingerprint(f) for f in [reader_of(make(n)) for n in (4, 4, 5)])
    assert first == again != other


def test_naming_the_same_part_again_keeps_its_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.toml").write_text('[model]\nname = "m.py:build"\nwidth = 64')
    for override in ("model.name=m.py:build", "model=./m.py:build", f"model={tmp_path}/m.py:build"):
        assert gather("c.toml", [override])["model"]["width"] == 64
    assert "width" not in gather("c.toml", ["model=m.py:other"])["model"]
    config = {"model": {"name": "python:build", "width": 64}}
    request = make_request(gather(config, (), {"model": build}), tmp_path)
    assert request.settings == config


def test_a_sweep_tells_its_objects_apart_or_refuses_them(tmp_path, capsys):
    def sweep(*models):
        arms = {f"arm{n}": {"model": model} for n, model in enumerate(models)}
        hpcfl.sweep(source="digits", arms=arms, out=tmp_path, dry_run=True)

    with pytest.raises(hpcfl.InputError, match="both called python:<lambda>"):
        sweep(reader_of(2), reader_of(64))
    sweep(functools.partial(build, width=2), functools.partial(build, width=64))
    assert "2 run(s)" in capsys.readouterr().out


def test_a_file_whose_import_was_interrupted_is_run_again(tmp_path):
    file, mark = tmp_path / "slow.py", tmp_path / "mark"
    file.write_text(
        "import os\n"
        "def value(): return 'half'\n"
        f"if not os.path.exists({str(mark)!r}): raise KeyboardInterrupt\n"
        "def value(): return 'whole'\n"
    )
    with pytest.raises(KeyboardInterrupt):
        find(f"{file}:value", {}, {}, "model", {})
    mark.touch()
    assert find(f"{file}:value", {}, {}, "model", {})() == "whole"
