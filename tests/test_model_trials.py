"""A model's faults come before round 1, and the trials that find them change nothing."""

import random

import numpy as np
import pytest
import small
import torch
import torch.nn.functional as F
from torch import nn
from written import module, text_network

import hpcfl
from hpcfl.data.inputs import Inputs
from hpcfl.data.options import InputOptions
from hpcfl.keys import generator
from hpcfl.models.network import Network
from hpcfl.models.restoring import undisturbed
from hpcfl.parts.tasks import TASKS


def around(forward):
    return lambda shape, classes: module(forward, body=nn.Linear(6, 4), head=nn.Linear(4, classes))


def refused(out, message, *overrides, **options):
    with pytest.raises(hpcfl.InputError, match=message):
        small.run(out / "run", *overrides, **options)
    assert not (out / "run").exists()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.head(m.body(x).sigmoid().mul_(2)), "modified by an inplace operation"),
        (lambda m, x: m.head(m.body(x)).detach(), r"(?<=training): its output has no gradient"),
        (lambda m, x: m.head(x if m.training else m.body(x)), r"test_model_trials\.py, line"),
    ],
)
def test_a_fault_in_training_comes_at_once_and_names_the_model(forward, message, tmp_path):
    refused(tmp_path, f"model.name: the model fails in training.*{message}", model=around(forward))


def test_a_fault_in_choosing_the_runner_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("hpcfl.experiment.stacks.make_runner", lambda *_: {}["ours"])
    with pytest.raises(hpcfl.HpcflError, match="KeyError") as caught:
        small.run(tmp_path)
    assert caught.value.exit_code == 1 and "model.name" not in str(caught.value)


def test_a_model_that_needs_its_real_batch_size_still_runs(tmp_path):
    def forward(self, x):
        return self.head(self.body(x.view(4, 6) if self.training else x))

    assert small.run(tmp_path, source=small.blobs((8, 4)), model=around(forward)).metrics


def squeezing(self, x):
    assert len(x)  # So the module runs as it is.
    return self.head(self.body(x).squeeze())


def test_a_batch_of_one_is_a_fault_only_if_the_run_has_one(tmp_path):
    options = {"model": around(squeezing), "source": small.blobs((8, 9))}
    refused(tmp_path, r"one sample, which client 1 has.*squeeze\(\)", **options)
    for number, spared in enumerate(("client.batch_size=5", "client.steps=2", "rounds=0")):
        assert not small.run(tmp_path / str(number), spared, **options).result["warnings"]
    options["source"] = small.blobs((8, 8), test=257)
    refused(tmp_path, "one sample, which scoring the test split needs", **options)


def test_a_batch_of_one_is_no_fault_if_its_client_is_never_drawn(tmp_path):
    drawn = generator(0, "cohort", 1).choice(2, 1, replace=False)[0]
    once = ("rounds=1", "server.participation=0.5")
    sizes = np.array([8, 8]) + (np.arange(2) == drawn)
    refused(tmp_path, "one sample", *once, model=around(squeezing), source=small.blobs(sizes))
    assert small.run(
        tmp_path, *once, model=around(squeezing), source=small.blobs(sizes[::-1])
    ).metrics


@pytest.mark.parametrize("mode", ["head", "full"])
def test_a_batch_of_one_on_the_target_is_refused_before_pretraining(mode, tmp_path):
    options = {"model": around(squeezing), "source": small.blobs((8, 8))}
    options["target"] = small.blobs((257,))
    refused(tmp_path, "one sample, which fine-tuning on target", f"finetune.mode={mode}", **options)


def test_a_model_that_cannot_take_another_head_is_refused_before_pretraining(tmp_path):
    model = around(lambda m, x: m.head(m.body(x)) + torch.zeros(3))
    options = {"model": model, "target": small.blobs(classes=4)}
    message = "fails with a head for target, which needs 4 outputs"
    refused(tmp_path, message, "finetune.mode=full", **options)


def test_a_model_without_a_last_layer_to_replace_is_refused(tmp_path):
    def build(shape, classes):
        return module(lambda m, x: m.body(x) @ torch.ones(4, 3), body=nn.Linear(6, 4))

    refused(tmp_path, "body is not that; end the model with", model=build, target=small.blobs())


def test_a_trial_leaves_no_trace():
    def forward(self, x):
        self.calls.append(len(x))
        self.register_buffer("late", x.mean())
        self.head.weight.data.mul_(0.5)
        self.head.bias.requires_grad_(False)
        noise = torch.rand((), generator=self.draws) + torch.rand(()) + random.random()
        return self.head(self.norm(x)) + noise + np.random.random()

    def state():
        draws = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        values = {name: t.tolist() for name, t in model.state_dict().items()}
        own = list(model.calls), model.draws.get_state().tolist(), model.head.bias.requires_grad
        return draws, values, own, model.norm.training

    model = module(forward, norm=nn.BatchNorm1d(3), head=nn.Linear(3, 2)).eval()
    model.calls, model.draws = [], torch.Generator()
    before = state()
    with undisturbed(model):
        model.train()(torch.arange(6.0).view(2, 3))
        assert all(a != b for a, b in zip(state(), before, strict=True))
    assert state() == before


def text_model(forward, features=4, outputs=2, **layers):
    return lambda: module(
        forward, embed=nn.Embedding(7, 4), head=nn.Linear(features, outputs), **layers
    )


def pooled(self, x, real):
    return self.head((self.embed(x) * real[:, :, None]).sum(1) / real.sum(1, keepdim=True))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, attention_mask=None: pooled(m, x, attention_mask),
        lambda m, x, padding_mask: pooled(m, x, ~padding_mask),
        lambda m, x, lengths: pooled(m, x, torch.arange(x.shape[1]) < lengths[:, None]),
        lambda m, x: pooled(m, x, x != 0),
    ],
)
def test_a_model_can_leave_the_padding_out(forward):
    network = text_network(text_model(forward))
    assert network.inputs.trims and not network.warnings
    output = network({"x": torch.tensor([[3, 5, 0, 0]]), "length": torch.tensor([2])})
    table, head = network.module.embed.weight, network.module.head
    assert torch.allclose(output[0], head((table[3] + table[5]) / 2))


@pytest.mark.parametrize("scale", [1, 0])
def test_a_model_that_sees_the_padding_gets_a_warning(scale):
    def build():
        model = text_model(lambda m, x: m.head(m.embed(x).mean(1)))()
        model.head.weight.data *= scale
        return model

    (warning,) = text_network(build).warnings
    assert "depends on the padding" in warning and "`attention_mask` or `lengths`" in warning


@pytest.mark.parametrize(
    "build",
    [
        text_model(lambda m, x: m.head(m.embed(x).flatten(1)), features=80),
        text_model(lambda m, x: m.head(m.conv(m.embed(x).mT).amax(2)), conv=nn.Conv1d(4, 4, 3)),
    ],
)
def test_a_model_that_takes_no_short_texts_gets_the_full_width(build):
    network = text_network(build)
    assert not network.inputs.trims and not network.warnings
    assert network.example(2).shape == (2, 20)


def language_model(mix):
    return text_network(text_model(lambda m, x: m.head(mix(m.embed(x))), outputs=7), 7, dense=True)


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h + h.mean(1, keepdim=True),
        lambda h: h + 0.01 * F.pad(h, (0, 0, 0, 1))[:, 1:],
        lambda h: F.scaled_dot_product_attention(h, h, h),
    ],
)
def test_a_next_token_model_that_looks_ahead_is_refused(mix):
    with pytest.raises(hpcfl.InputError, match=r"depends on later tokens.*causal mask"):
        language_model(mix).suit(TASKS["next-token"]())


def test_a_causal_model_is_accepted():
    network = language_model(lambda h: F.scaled_dot_product_attention(h, h, h, is_causal=True))
    network.suit(TASKS["next-token"]())
    assert network.inputs.trims and not network.warnings


def image_network(layer, outputs, dense):
    inputs = Inputs(InputOptions(), (1, 6, 6), True, dense=dense)
    return Network(lambda *_: layer, inputs, outputs, None, 0, torch.float32)


@pytest.mark.parametrize(
    ("task", "network", "message"),
    [
        ("next-token", lambda: language_model(lambda h: h[:, -1]), "output at every position"),
        ("classification", lambda: language_model(lambda h: h), "pool over the positions"),
        ("segmentation", lambda: image_network(nn.Conv2d(1, 3, 3), 3, True), r"is \(3, 6, 6\)"),
        ("multi-label", lambda: image_network(nn.Conv2d(1, 3, 6), 3, False), r"\(3, 1, 1\).*3 cl"),
    ],
)
def test_outputs_of_another_shape_than_the_tasks_are_refused(task, network, message):
    with pytest.raises(hpcfl.InputError, match=message):
        network().suit(TASKS[task]())


def test_one_channel_serves_for_masks_of_two_classes():
    network = image_network(nn.Conv2d(1, 1, 1), 2, dense=True)
    network.suit(TASKS["segmentation"]())
    x = network.example(2)
    assert torch.allclose(network({"x": x}).softmax(1)[:, 1], network.module(x).sigmoid()[:, 0])
