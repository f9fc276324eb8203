"""A pretraining that has ended can be fine-tuned, whatever diverges after it."""

import json

import pytest
import small

import hpcfl

TARGET = small.blobs(seed=1)


class Runaway(hpcfl.Algorithm):
    def loss(self, stack, batch):
        return stack.criterion(batch) * (1.0 if stack.round <= 3 else float("inf"))


def test_after_the_fine_tuning_has_diverged(tmp_path):
    whole = small.run(tmp_path / "whole", target=TARGET)
    with pytest.raises(hpcfl.DivergedError):
        small.run(tmp_path / "a", "finetune.lr=1e37", target=TARGET)
    again = hpcfl.finetune(tmp_path / "a", "finetune.lr=", out=tmp_path / "b")
    for key in ("source_loss", "target_loss", "rounds"):
        assert again.result[key] == whole.result[key]


def test_after_an_extension_has_diverged(tmp_path):
    folder, options = tmp_path / "a", {"target": TARGET, "algorithm": Runaway}
    first = small.run(folder, **options)
    result, config, metrics = first.result, first.config, first.metrics
    with pytest.raises(hpcfl.DivergedError):
        small.run(folder, "rounds=5", **options)
    assert json.loads((folder / "previous-result.json").read_text()) == result
    again = hpcfl.finetune(folder, algorithm=Runaway, out=tmp_path / "b")
    assert (again.config, again.metrics) == (config, metrics)
    for key in ("source_loss", "target_loss", "rounds"):
        assert again.result[key] == result[key]


def test_the_previous_result_goes_with_its_weights(tmp_path):
    small.run(tmp_path)
    small.run(tmp_path, "rounds=3")
    assert not (tmp_path / "previous-result.json").exists()


def test_a_pretraining_that_never_ended_is_refused(tmp_path):
    with pytest.raises(hpcfl.DivergedError):
        small.run(tmp_path / "a", "rounds=5", target=TARGET, algorithm=Runaway)
    with pytest.raises(hpcfl.InputError, match="is diverged"):
        hpcfl.finetune(tmp_path / "a", algorithm=Runaway, out=tmp_path / "b")


@pytest.mark.slow
def test_a_sweep_reuses_it(tmp_path):
    words = ("source=digits", "target=digits-m", "model=mlp", "rounds=1", "engine.threads=1")
    for lr in ("1e37", "0.01"):
        sweep = hpcfl.sweep(*words, "finetune.epochs=1", f"finetune.lr={lr}", out=tmp_path)
    assert [row["state"] for row in sweep.status()] == ["diverged", "finished"]
    assert len(list(tmp_path.glob("*/*/checkpoints"))) == 1
