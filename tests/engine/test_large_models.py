"""A large model is checked, kept and saved in pieces, with the results that a small one gets."""

import zlib

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import small
import torch
from engine import test_stacking as modules
from torch import nn
from torch.utils.checkpoint import checkpoint

import hpcfl
from hpcfl.models import snapshot
from hpcfl.runs.tensor_files import write_arrays, write_tensors
from hpcfl.stacking import large_weights
from hpcfl.stacking.kernels import products
from hpcfl.stacking.large_weights import LargeWeights, LargeWeightsPass

pytestmark = pytest.mark.slow


@pytest.fixture
def all_large(monkeypatch):
    """Every parameter counts as large, and most Linear layers come in several blocks."""
    monkeypatch.setattr(large_weights, "_LARGE", 1)
    monkeypatch.setattr(large_weights, "_BLOCK", 100)


@pytest.mark.parametrize("name", modules.STACKABLE)
def test_what_stacks_when_small_stacks_when_large(name, all_large, tmp_path, capsys):
    modules.weights(tmp_path, modules.STACKABLE[name], "rounds=0")
    assert "in stacks of up to 3" in capsys.readouterr().out


@pytest.mark.parametrize("reason", modules.UNTRACEABLE)
def test_a_large_module_gets_the_same_runner_for_the_same_reason(
    reason, all_large, tmp_path, capsys
):
    modules.trains_like_the_plain_loop(tmp_path, modules.UNTRACEABLE[reason], scale=50)
    assert modules.ALONE.get(reason, "stacked by vmap") in capsys.readouterr().out


def wide(shape, classes):
    layers = nn.Linear(6, 1100), nn.Tanh(), nn.Linear(1100, 1100), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(1100, classes))


@pytest.mark.parametrize("client", [0, 1])
@pytest.mark.parametrize(("error", "stacks"), [(1, False), (1.1e-7, False), (0.9e-7, True)])
def test_one_wrong_value_in_a_large_gradient_counts_as_in_a_small_one(
    error, stacks, client, tmp_path, monkeypatch, capsys
):
    """The tolerance is 1e-7 of one plus the gradient's norm."""
    right, squares = products._Matrices.weight_gradient, []

    def wrong(self, dy, x, like_w):
        gradient = right(self, dy, x, like_w)
        if gradient.shape[2] == 1100 and gradient.shape[1] > 3:  # The last block comes first.
            squares.append(gradient[client].square().sum())
            if gradient.shape[1] > 550:
                gradient[client, 5, 7] += error * (1 + sum(squares) ** 0.5)
                squares.clear()
        return gradient

    monkeypatch.setattr(products._Matrices, "weight_gradient", wrong)
    small.run(tmp_path, "rounds=0", "engine.runner=traced", model=wide)
    assert ("the gradient of 2.weight" not in capsys.readouterr().out) == stacks


@pytest.mark.parametrize("runner", ["traced", "vmap", "loop"])
def test_activation_checkpointing_trains_like_the_plain_loop(runner, all_large, tmp_path, capsys):
    def middle(x, layers):
        x = x if runner == "traced" else x.sin()
        x = -x if runner == "loop" and x.max() > 2 else x
        return checkpoint(layers.block, x.flatten(1), use_reentrant=False)

    def make():
        return modules.Net(middle, block=nn.Sequential(nn.Linear(64, 8), nn.Tanh()))

    modules.trains_like_the_plain_loop(tmp_path, make)
    log = capsys.readouterr().out
    assert ("by vmap" in log, "one at a time" in log) == (runner == "vmap", runner == "loop")


def test_a_large_embedding_is_named_as_the_obstacle(tmp_path, capsys):
    def build(shape, classes):
        table = nn.Embedding(5000, 16).requires_grad_(False)
        return nn.Sequential(table, nn.Flatten(), nn.Linear(6 * 16, classes))

    data = small.blobs()
    data |= {name: (data[name] > 0).astype(int) for name in ("x_train", "x_test")}
    small.run(tmp_path, "input.tokens=true", "engine.runner=traced", source=data, model=build)
    assert "(Embedding) is not on the list" in capsys.readouterr().out


@pytest.mark.parametrize("when", ["building", "checking", "training"])
def test_a_failed_allocation_on_the_cpu_is_named_and_never_chooses_the_runner(when, tmp_path):
    class Greedy(nn.Sequential):
        def forward(self, x):
            checking = next(self.parameters()).dtype == torch.float64
            if {"building": True, "checking": checking, "training": self.training}[when]:
                torch.empty(1 << 60, dtype=torch.uint8)
            return super().forward(x)

    def model(shape, classes):
        module = Greedy(nn.Linear(6, classes))
        if when == "training":
            module.register_forward_hook(lambda *_: None)  # So the check never runs it.
        return module

    with pytest.raises(hpcfl.HpcflError, match=r"^out of memory; lower engine\.stack_size"):
        small.run(tmp_path, model=model)


@pytest.mark.parametrize("probe", ["frozen", "head"])
def test_a_failed_allocation_never_decides_a_probe(probe, tmp_path):
    class Greedy(nn.Linear):
        def forward(self, x):
            if isinstance(x, torch.Tensor) and x.abs().max() > 100:  # Only in the probes.
                torch.empty(1 << 60, dtype=torch.uint8)
            return super().forward(x)

    def model(shape, classes):
        return nn.Sequential(nn.Linear(6, 5).requires_grad_(probe == "head"), Greedy(5, classes))

    with pytest.raises(hpcfl.HpcflError, match=r"^out of memory"):
        small.run(tmp_path, model=model, algorithm="fedsr" if probe == "head" else "fedavg")


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_buffer_of_one_value_may_have_any_stride(on_disk, tmp_path, monkeypatch):
    def model(shape, classes):
        module = nn.Linear(6, classes)
        module.register_buffer("corner", torch.arange(6.0).view(2, 3)[1:, 2])
        return module

    if on_disk:
        monkeypatch.setattr(snapshot, "LARGE_MODEL", 0)
    assert small.run(tmp_path, model=model).weights()["corner"].tolist() == [5]


@pytest.mark.parametrize("room", [True, False])
def test_the_floor_is_the_same_from_initial_weights_on_the_disk(room, tmp_path, monkeypatch):
    options = {"target": small.blobs(seed=1), "finetune": {"epochs": 1}}
    options["model"] = lambda _, classes: nn.Sequential(
        nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, classes)
    )
    untrained = small.run(tmp_path / "untrained", "rounds=0", **options).result["target_loss"]
    monkeypatch.setattr(snapshot, "LARGE_MODEL", 0)
    if not room:
        monkeypatch.setattr(snapshot.tempfile, "tempdir", str(tmp_path / "missing"))
    result = small.run(tmp_path / "run", **options).result
    assert result["untrained_loss"] == untrained != result["target_loss"]


def test_files_written_in_pieces_have_the_librarys_bytes(tmp_path):
    tensors = {
        "größe": torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1),
        "count": torch.tensor(7),
        "mask": torch.tensor([True, False, True]),
        "empty": torch.zeros(0, 3),
        "double": torch.ones(3, dtype=torch.float64),
    }
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    expected = safetensors.numpy.save({k: np.require(a, None, "C") for k, a in arrays.items()})
    assert write_arrays(tmp_path / "arrays", arrays) == zlib.crc32(expected)
    assert (tmp_path / "arrays").read_bytes() == expected

    tensors["half"] = torch.ones(5, dtype=torch.bfloat16)
    write_tensors(tmp_path / "tensors", tensors)
    expected = safetensors.torch.save({name: t.contiguous() for name, t in tensors.items()})
    assert (tmp_path / "tensors").read_bytes() == expected


def test_the_check_notices_a_stacked_form_that_overwrites_what_the_backward_pass_needs():
    x = torch.ones(2, requires_grad=True)
    with LargeWeightsPass(LargeWeights(nn.Identity()), range(2)).running():
        y = x.exp().add_(1)
    with pytest.raises(RuntimeError, match="modified in place"):
        y.sum().backward()
