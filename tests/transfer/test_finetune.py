import copy

import numpy as np
import pytest
import safetensors.torch
import small
import torch
from programs import hpcfl as command
from torch import nn

import hpcfl
from hpcfl.keys import generator, key

TARGET = small.blobs(sizes=(50,), classes=4, seed=1, test=300)
QUICK = ("finetune.epochs=3", "finetune.batch_size=16", "engine.precision=float64")


def plain_finetuning(model, mode):
    """The same thing with torch's own optimiser. Returns the model and its test accuracy."""
    model = copy.deepcopy(model)
    torch.manual_seed(key(0, "finetune"))
    model.head = nn.Linear(8, 4).double()
    groups = [{"params": model.head.parameters(), "lr": 0.005}]
    groups += [{"params": model.features.parameters(), "lr": 0.0005}] * (mode == "full")
    optimizer = torch.optim.Adam(groups, weight_decay=1e-4)
    x, y = torch.tensor(TARGET["x_train"]).double(), torch.tensor(TARGET["y_train"])
    for epoch in range(3):
        for rows in torch.tensor(generator(0, "finetune", epoch).permutation(50)).split(16):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    predicted = model(torch.tensor(TARGET["x_test"]).double()).argmax(1).numpy()
    return model, np.mean(predicted == TARGET["y_test"])


@pytest.mark.parametrize("mode", ["head", "full"])
def test_finetuning_and_its_floor_equal_a_plain_loop(mode, tmp_path):
    run = small.run(tmp_path / "run", *QUICK, f"finetune.mode={mode}", target=TARGET)
    model, accuracy = plain_finetuning(run.model(), mode)
    saved = safetensors.torch.load_file(run.path / "finetuned-0.safetensors")
    assert small.distance(run.weights() | saved, model.state_dict()) < 1e-10
    assert run.result["target_accuracy"] == pytest.approx(accuracy)
    untrained = small.run(tmp_path / "untrained", *QUICK, "rounds=0").model()
    assert run.result["untrained_accuracy"] == pytest.approx(plain_finetuning(untrained, mode)[1])


def test_pretraining_never_sees_the_target_and_a_probe_only_reports(tmp_path):
    model = {"name": "mlp", "hidden": [8], "dropout": 0.3}
    without = small.run(tmp_path / "without", *QUICK, "rounds=4", model=model)
    probed = small.run(
        tmp_path / "probed",
        *QUICK,
        "rounds=4",
        "evaluate.probe_every=2",
        target=TARGET,
        model=model,
    )
    assert small.same_bits(without.weights(), probed.weights())
    assert ["probe_accuracy" in row for row in probed.metrics] == [False, True, False, True]
    assert probed.metrics[-1]["probe_loss"] == probed.result["target_loss"]


def test_a_probe_that_diverges_does_not_end_pretraining(tmp_path):
    wild = ("finetune.optimizer=sgd", "finetune.lr=1e30", "evaluate.probe_every=1", "rounds=3")
    with pytest.raises(hpcfl.DivergedError, match="fine-tuning on target"):
        small.run(tmp_path / "probed", *wild, target=TARGET)
    probed, without = hpcfl.load(tmp_path / "probed"), small.run(tmp_path / "without", "rounds=3")
    assert small.same_bits(probed.weights(), without.weights())
    assert not any("probe_accuracy" in row for row in probed.metrics)


def test_finetuning_a_finished_run_equals_naming_the_targets_at_once(tmp_path):
    other = small.blobs(sizes=(40,), classes=2, seed=2)
    targets = {"target": TARGET | {"validation": 0.2}, "targets": {"other": other}}
    together = small.run(tmp_path / "together", *QUICK, **targets).result
    parent = small.run(tmp_path / "parent", *QUICK)
    before = small.files(parent.path)
    later = hpcfl.finetune(parent, out=tmp_path / "later", **targets).result
    for name in (
        "source_loss",
        "target_loss",
        "target_validation_loss",
        "untrained_loss",
        "targets",
    ):
        assert later[name] == together[name]
    assert later["targets"]["other"]["target_loss"] != later["target_loss"]
    assert small.files(parent.path) == before


def test_finetuning_cannot_change_pretraining_or_overwrite_it(tmp_path):
    parent = small.run(tmp_path / "parent")
    with pytest.raises(hpcfl.InputError, match=r"client\.lr: 0\.05 there, 0\.1 here"):
        hpcfl.finetune(parent, "client.lr=0.1", out=tmp_path / "other", target=TARGET)
    with pytest.raises(hpcfl.InputError, match="another config"):
        hpcfl.finetune(parent, out=parent.path, target=TARGET)
    with pytest.raises(hpcfl.InputError, match=r"target\.dataset: is required"):
        hpcfl.finetune(parent, out=tmp_path / "other")


def test_few_shots_use_that_many_samples_of_each_class(tmp_path):
    counts = []

    class Counting(hpcfl.Task):
        categorical = True

        def loss(self, output, samples):
            if output.requires_grad and output.shape[1] == 4:
                counts.append(samples["y"].bincount().tolist())
            return nn.functional.cross_entropy(output, samples["y"], reduction="none")

    small.run(tmp_path / "run", *QUICK, "finetune.shots=2", target=TARGET, task=Counting())
    assert counts == [[2, 2, 2, 2]] * 6
    with pytest.raises(hpcfl.InputError, match=r"finetune\.shots: class \d .* lower shots"):
        small.run(tmp_path / "many", "finetune.shots=30", target=TARGET)


@pytest.mark.parametrize("shapes", [[(1, 8, 8), (3, 12, 10)], [(3, 12, 12), (1, 6, 6)]])
def test_the_target_may_have_other_sizes_channels_and_classes(shapes, tmp_path):
    source, target = (small.blobs((30, 30), s, c) for s, c in zip(shapes, (3, 2), strict=True))
    for arrays in (source, target):
        for name in ("x_train", "x_test"):
            arrays[name] = (arrays[name] * 40 + 128).clip(0, 255).astype(np.uint8)
    run = small.run(tmp_path, "finetune.floor=false", source=source, target=target, model="lenet")
    assert run.result["target_accuracy"] > 0.7


def test_a_target_that_cannot_fit_is_refused_before_pretraining(tmp_path):
    with pytest.raises(hpcfl.InputError, match=r"target: its rows of shape \(5,\).*\(6,\)"):
        small.run(tmp_path / "run", target=small.blobs(shape=(5,)))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_finetuning_gives_the_same_bits_on_three_ranks(tmp_path):
    one = small.run(tmp_path / "one", *QUICK, "engine.precision=float32", target=TARGET)
    done = command("finetune", one.path, "--out", tmp_path / "three", ranks=3)
    assert done.returncode == 0, done.stderr
    heads = [(tmp_path / run / "finetuned-0.safetensors").read_bytes() for run in ("one", "three")]
    assert heads[0] == heads[1]
    assert hpcfl.load(tmp_path / "three").result["target_loss"] == one.result["target_loss"]
