"""engine.kernels is settled once, saved, and refused where it cannot be had."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import programs
import pytest
import small
import torch
from cluster.scenes import need
from formats.samples import FINISHED, SEEDS, SWEEP

import hpcfl
from hpcfl.cluster.doctor import Doctor
from hpcfl.cluster.launch import mpiexec
from hpcfl.experiment import perform
from hpcfl.native import library
from hpcfl.report import Report

RELEASED = Path(__file__).parents[1] / "formats/format_1"
IMAGES = small.blobs(shape=(2, 8, 8), test=6) | {"images": True}


@pytest.fixture(autouse=True)
def kernels_are_built():
    need("kernels", not library.obstacle(), f"no native kernels: {library.obstacle()}")


@pytest.fixture
def remove_kernels(monkeypatch):
    return lambda: monkeypatch.setattr(library, "instruction_set", lambda: None)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Works in a copy of what version 0.1.0 wrote."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    monkeypatch.setenv("HPCFL_HOME", str(Path("home").absolute()))


def run(out, *overrides, **options):
    return small.run(out, *overrides, source=IMAGES, model="lenet", **options)


def kernels(run):
    return run.config["engine"]["kernels"]


def test_auto_takes_the_native_kernels_and_names_their_instruction_set(tmp_path, capsys):
    assert kernels(run(tmp_path, "rounds=0")) == "native"
    assert re.search(r"^kernels: native \((avx2|avx512|neon)\)$", capsys.readouterr().out, re.M)


def unloadable(precision):
    raise OSError("no libgomp")


@pytest.mark.parametrize(
    ("patch", "overrides", "words"),
    [
        (("instruction_set", lambda: None), [], "not built.*gcc or clang"),
        (("_supported", lambda: []), [], "need AVX2.*use a processor"),
        (("load", unloadable), [], r"cannot be loaded \(no libgomp\); install"),
        (None, ["engine.precision=bfloat16"], "no bfloat16; set engine.precision=float32"),
    ],
)
def test_without_them_auto_says_why_and_native_is_refused(
    patch, overrides, words, tmp_path, capsys, monkeypatch
):
    if patch:
        monkeypatch.setattr(library, *patch)
    with pytest.raises(hpcfl.InputError, match=f"{words}.*Or set engine.kernels=torch"):
        small.run(tmp_path / "run", *overrides, "engine.kernels=native")
    assert not (tmp_path / "run").exists()
    assert kernels(small.run(tmp_path / "run", *overrides)) == "torch"
    assert re.search(f"kernels: torch.*{words}", capsys.readouterr().out)


def test_a_sweep_refuses_native_on_a_gpu_but_not_for_its_own_node(
    tmp_path, remove_kernels, monkeypatch
):
    options = {"source": "digits", "engine": {"kernels": "native"}, "out": tmp_path / "out"}
    with pytest.raises(hpcfl.InputError, match="the device is a GPU"):
        hpcfl.sweep("engine.device=cuda", **options)
    remove_kernels()  # As on a login node.
    monkeypatch.setattr("hpcfl.sweeps.start.Starter._run_here", lambda *_: None)
    assert [row["state"] for row in hpcfl.sweep(**options).status()] == ["unstarted"]


def test_a_native_run_opens_but_does_not_go_on_without_them(tmp_path, remove_kernels):
    first = run(tmp_path / "run", "rounds=1")
    before = small.files(first.path)
    remove_kernels()
    assert small.same_bits(first.model().state_dict(), first.weights())
    assert run(first.path, "rounds=1").status == "finished"
    with pytest.raises(hpcfl.InputError, match=r"began on them.*another folder.*kernels=torch"):
        run(first.path)
    with pytest.raises(hpcfl.InputError, match="kernels: 'native' there, 'torch' here"):
        run(first.path, "engine.kernels=torch")
    assert small.files(first.path) == before
    again = hpcfl.run(first.path / "config.toml", "engine.kernels=torch", out=tmp_path / "again")
    assert kernels(again) == "torch"


def test_a_native_run_is_fine_tuned_with_them_or_without(tmp_path, remove_kernels):
    parent = small.run(tmp_path / "parent")
    options = {"target": small.blobs(seed=1), "finetune": {"epochs": 1}}
    assert kernels(hpcfl.finetune(parent, out=tmp_path / "with", **options)) == "native"
    remove_kernels()
    assert kernels(hpcfl.finetune(parent, out=tmp_path / "without", **options)) == "torch"
    for name in ("with", "without"):  # Each is finished already.
        assert hpcfl.finetune(parent, out=tmp_path / name, **options).status == "finished"
    with pytest.raises(hpcfl.InputError, match="not built"):
        hpcfl.finetune(parent, "engine.kernels=native", out=tmp_path / "refused", **options)


def test_a_native_run_is_fine_tuned_on_a_gpu(tmp_path, monkeypatch):
    parent, occupy = small.run(tmp_path / "parent"), perform.occupy

    def on_the_cpu(engine, world):
        return occupy(engine.model_copy(update={"device": "cpu"}), world)

    monkeypatch.setattr(perform, "occupy", on_the_cpu)
    options = {"target": small.blobs(seed=1), "finetune": {"epochs": 1}, "out": tmp_path / "run"}
    engine = hpcfl.finetune(parent, "engine.device=cuda", **options).config["engine"]
    assert (engine["device"], engine["kernels"]) == ("cuda", "torch")


@pytest.mark.parametrize(("threads", "said"), [(1, False), (2, True)])
def test_the_log_says_when_they_cannot_use_the_threads(
    threads, said, tmp_path, capsys, monkeypatch
):
    for precision in (32, 64):
        monkeypatch.setattr(library.load(precision), "has_threads", lambda: 0)
    small.run(tmp_path, "rounds=0", f"engine.threads={threads}")
    assert ("use one thread, not" in capsys.readouterr().out) == said


@pytest.mark.slow
def test_a_run_from_before_the_option_keeps_torchs_bits(tmp_path):
    whole, native = run(tmp_path / "whole", "engine.kernels=torch"), run(tmp_path / "native")
    assert not small.same_bits(whole.weights(), native.weights())
    config = run(tmp_path / "old", "rounds=1", "engine.kernels=torch").path / "config.toml"
    config.write_text(config.read_text().replace('kernels = "torch"\n', ""))
    assert "kernels =" not in config.read_text()

    again = hpcfl.run(config, "rounds=2", out=tmp_path / "again")
    faster = hpcfl.run(config, "rounds=2", "engine.kernels=auto", out=tmp_path / "faster")
    assert small.same_bits(again.weights(), whole.weights())
    assert small.same_bits(faster.weights(), native.weights())
    assert small.same_bits(run(config.parent).weights(), whole.weights())


def test_only_a_saved_config_is_taken_for_one_of_the_release(released, capsys):
    assert kernels(hpcfl.run("stopped/config.toml", "rounds=0", out="saved")) == "torch"
    assert "a config that hpcfl 0.1.0 saved" in capsys.readouterr().out
    assert kernels(hpcfl.run(hpcfl.load("stopped").config, "rounds=0", out="mapping")) == "torch"
    by_hand = SWEEP | {"engine": hpcfl.load("stopped").config["engine"]}
    assert kernels(hpcfl.run(by_hand, "rounds=0", out="by-hand")) == "native"


def test_a_run_of_the_release_is_fine_tuned_and_extended_on_torchs(released):
    assert kernels(hpcfl.finetune("finished", "finetune.epochs=1", out="again")) == "torch"
    with pytest.raises(hpcfl.InputError, match="kernels: 'torch' there, 'native' here"):
        hpcfl.run(FINISHED, "rounds=4", "engine.kernels=native", out="finished")
    assert kernels(hpcfl.run(FINISHED, "rounds=4", out="finished")) == "torch"


def test_a_sweep_over_a_config_of_the_release_keeps_its_folders(released, capsys):
    def folders(*overrides):
        hpcfl.sweep("stopped/config.toml", *overrides, out="new", dry_run=True)
        return re.findall(r"^runs/(\S+)", capsys.readouterr().out, re.M)

    assert folders() == ["scaffold-seed0-7185c682af37"]  # As version 0.1.0 names it.
    assert len(set(folders("engine.kernels=auto,native,torch"))) == 3


@pytest.mark.slow
def test_a_report_keeps_seeds_from_before_and_after_the_option_together(released):
    rows = hpcfl.sweep(SWEEP, seeds=len(SEEDS) + 1, out="sweep").status()
    engines = [hpcfl.load(Path("sweep", row["folder"])).config["engine"] for row in rows]
    assert [engine.get("kernels") for engine in engines] == [None, None, "native"]
    for folder in ("sweep", "sweep/runs"):
        (row,) = Report(folder).tables["source_accuracy"].records
        assert row["seeds"] == 3


@pytest.mark.slow
def test_one_rank_without_them_decides_for_all(tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("only there can a variable take a processor's instructions away")
    older = '[ "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" = 1 ] && export ATEN_CPU_CAPABILITY=default'
    launcher = [mpiexec(), "-n", "2", "sh", "-c", f'{older}; exec "$@"', "sh", sys.executable]
    script = """
import sys, hpcfl
for kernels in ("native", "auto"):
    try:
        hpcfl.run("source=digits", "rounds=1", f"engine.kernels={kernels}", out=sys.argv[1])
    except hpcfl.InputError as error:
        print(error)
"""
    done = subprocess.run(
        [*launcher, "-c", script, tmp_path],
        env=programs.ENVIRONMENT | dict(os.environ),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "the native kernels cannot be used: on rank 1, they need AVX2" in done.stdout
    assert "kernels: torch. The native ones cannot be used: on rank 1" in done.stdout
    finished = hpcfl.load(tmp_path)
    (warning,) = finished.result["warnings"]
    assert f"{torch.backends.cpu.get_cpu_capability()} on rank 0, DEFAULT on rank 1" in warning
    assert kernels(finished) == "torch" and warning in done.stdout


def test_ranks_with_different_native_kernels_are_warned_of(tmp_path, monkeypatch):
    def gather(own):
        return [replace(own, instructions="avx2"), replace(own, instructions="avx512")]

    settle, two = perform.settle_kernels, SimpleNamespace(gather=gather)
    monkeypatch.setattr(perform, "settle_kernels", lambda *given: settle(*given[:-1], two))
    (warning,) = small.run(tmp_path).result["warnings"]
    assert re.search("avx2 on rank 0, .*avx512 on rank 1", warning)


def test_the_doctor_names_them_or_what_they_lack(capsys, remove_kernels):
    doctor = Doctor()
    doctor._examine_ranks()
    assert f"kernels    native ({library.instruction_set()})" in capsys.readouterr().out
    remove_kernels()
    doctor._examine_ranks()
    assert re.search("kernels    torch.*not built.*gcc", capsys.readouterr().out)
    assert doctor.problems == 0
