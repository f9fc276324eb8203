"""A run that goes on with less memory, or elsewhere, and what it then says of its bits."""

import json
import os
import shlex
import signal
from dataclasses import dataclass

import numpy as np
import pytest
import small
import torch

import hpcfl
import hpcfl.report
from hpcfl.engine.hardware import Hardware
from hpcfl.experiment import finetuning, target_steps
from hpcfl.runs.ledger import Ledger

LOWERED = (
    "this run will not repeat to the bit: it began with engine.stack_size = 4, "
    "and was resumed with engine.stack_size = 2"
)


@dataclass(frozen=True)
class Greedy(hpcfl.Algorithm):
    """From round 3, only two clients fit. It stops after the round $STOP."""

    def before_training(self, stack):
        if stack.round >= 3 and len(stack.clients) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if str(stack.round) == os.environ.get("STOP"):
            signal.raise_signal(signal.SIGUSR1)


def run(out, *overrides):
    return small.run(out, "rounds=5", *overrides, algorithm=Greedy)


def test_the_advised_stack_size_goes_on_and_the_run_says_so_for_good(tmp_path, monkeypatch):
    out = tmp_path / "run"
    with pytest.raises(hpcfl.HpcflError, match=r"With engine\.stack_size=2 in place of 4"):
        run(out, "checkpoint.every=1")
    done = hpcfl.load(out).metrics
    for refused in ("engine.stack_size=5", "client.batch_size=2"):
        with pytest.raises(hpcfl.InputError, match="another config"):
            run(out, refused)
    monkeypatch.setenv("STOP", "3")
    with pytest.raises(hpcfl.StoppedError, match="after round 3"):
        run(out, "engine.stack_size=2")
    finished = run(out)
    assert len(done) == 2 and finished.metrics[:2] == done
    assert finished.config["engine"]["stack_size"] == 2 and finished.result["warnings"] == [LOWERED]
    with pytest.raises(hpcfl.InputError, match="another config"):
        run(out, "engine.stack_size=1")
    assert run(out, "rounds=6").result["warnings"] == [LOWERED]
    assert LOWERED in str(hpcfl.report.Report(out).tables["warnings"].records)


@pytest.mark.parametrize("more", [(), ("client.batch_size=2",)])
def test_without_a_checkpoint_it_starts_again_and_repeats(more, tmp_path):
    with pytest.raises(hpcfl.HpcflError, match="out of memory"):
        run(tmp_path / "run")
    again, fresh = (run(tmp_path / name, "engine.stack_size=2", *more) for name in ("run", "fresh"))
    assert again.result["warnings"] == [] and small.same_bits(again.weights(), fresh.weights())


def test_a_sweeps_run_keeps_the_batch_sizes_that_it_is_listed_under(tmp_path):
    Ledger(tmp_path).save()
    out = tmp_path / "runs/one"
    with pytest.raises(hpcfl.HpcflError, match="out of memory"):
        run(out)
    (tmp_path / "link").symlink_to(out)
    for lower in ("client.batch_size=2", "finetune.batch_size=2"):
        for path in (out, out / "../one", tmp_path / "link"):
            with pytest.raises(hpcfl.InputError, match="another config"):
                run(path, "engine.stack_size=2", lower)
    assert run(out, "engine.stack_size=2").status == "finished"


def test_fine_tuning_takes_the_advised_batch_size(tmp_path, monkeypatch):
    def mean_loss(task, output, samples, real=target_steps.mean_loss):
        if len(output) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(task, output, samples)

    monkeypatch.setattr(target_steps, "mean_loss", mean_loss)
    np.savez(tmp_path / "target.npz", **small.blobs(seed=1))
    settings = (f"target={tmp_path}/target.npz", "finetune.epochs=1")
    with pytest.raises(hpcfl.HpcflError, match=r"lower finetune\.batch_size"):
        small.run(tmp_path / "run", *settings)
    assert small.run(tmp_path / "run", *settings, "finetune.batch_size=8").status == "finished"


def test_probes_at_an_earlier_batch_size_are_named(tmp_path, monkeypatch):
    def train_all(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    np.savez(tmp_path / "target.npz", **small.blobs(seed=1))
    settings = [f"target={tmp_path}/target.npz", "finetune.epochs=1", "finetune.mode=full"]
    settings += ["evaluate.probe_every=1"]
    with monkeypatch.context() as patch, pytest.raises(hpcfl.HpcflError, match="out of memory"):
        patch.setattr(finetuning.Target, "_train_all", train_all)
        small.run(tmp_path / "run", *settings, "finetune.batch_size=16")
    (warning,) = small.run(tmp_path / "run", *settings, "finetune.batch_size=8").result["warnings"]
    assert "began with probes at finetune.batch_size = 16" in warning


@pytest.mark.slow
def test_the_advice_in_a_sweep_works(tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import hpcfl, torch\n"
        "class Greedy(hpcfl.Algorithm):\n"
        "    def before_training(self, stack):\n"
        "        if stack.round == 3 and len(stack.clients) > 2:\n"
        "            raise torch.OutOfMemoryError('CUDA out of memory')\n"
    )
    np.savez(data := tmp_path / "data.npz", **small.blobs())
    settings = [f"algorithm={tmp_path}/greedy.py:Greedy", f"source={data}", f"target={data}"]
    settings += ["partition.scheme=given", "model=linear", "rounds=3", "checkpoint.every=1"]
    settings += ["engine.stack_size=4", "engine.threads=1", "finetune.epochs=1,2"]
    first, _ = hpcfl.sweep(*settings, out=tmp_path / "a sweep").status()
    assert first["state"] == "failed"
    _, _, config, lower, _, out = shlex.split(first["cause"].splitlines()[-1])
    done = hpcfl.load(out).metrics
    assert len(done) == 2 and hpcfl.run(config, lower, out=out).metrics[:2] == done
    sweep = hpcfl.sweep(*settings, out=tmp_path / "a sweep")
    results = [hpcfl.load(sweep.path / row["folder"]).result for row in sweep.status()]
    assert [(r["status"], r["warnings"]) for r in results] == [("finished", [LOWERED])] * 2


@pytest.mark.parametrize("older", [False, True])
def test_other_hardware_is_named_even_after_a_return(older, tmp_path, monkeypatch):
    def on(hardware, rounds):
        monkeypatch.setattr(Hardware, "describe", lambda _: hardware)
        return small.run(tmp_path, rounds=rounds).result["warnings"]

    assert on("A100", 1) == on("A100", 2) == []
    if older:
        record = json.loads((tmp_path / "run.json").read_text())
        del record["began_with"]
        (tmp_path / "run.json").write_text(json.dumps(record))
    moved = ["this run will not repeat to the bit: it began on A100, and was resumed on H100"]
    assert on("H100", 3) == on("A100", 4) == moved
