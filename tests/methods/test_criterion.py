"""A user's own criterion."""

from dataclasses import dataclass

import numpy as np
import pytest
import small
import torch
import torch.nn.functional as F
from methods.trials import plain, product

import hpcfl
from hpcfl.report import Report


@dataclass(frozen=True)
class Balanced(hpcfl.Criterion):
    """Logit adjustment with a shared prior, written through the public interface."""

    strength: float = 1.0

    def check(self, setup):
        if not setup.classes:
            raise hpcfl.InputError("Balanced needs classes")

    def adjust(self, outputs, stack):
        prior = stack.class_counts / stack.sizes[:, None]
        return outputs + torch.log(prior**self.strength + 1e-12)[:, None]

    def global_bias(self, prior):
        return self.strength * np.log(prior)


@pytest.mark.parametrize(
    "algorithm", [{"name": "fedavg"}, {"name": "fedgtst", "xi": 0.01}], ids=str
)
def test_it_equals_the_plain_loop(algorithm, tmp_path):
    run = product(tmp_path, algorithm=algorithm, loss={"criterion": Balanced(0.5)})
    loop = plain(algorithm=algorithm, loss={"adjustment": "logit", "tau": 0.5, "share_prior": True})
    assert small.distance(run.weights(), loop.weights()) < 1e-8
    assert run.config["loss"]["criterion"] == {"name": "python:Balanced", "strength": 0.5}


@pytest.mark.slow
def test_it_resumes_from_a_file_and_its_options_are_swept(tmp_path):
    np.savez(tmp_path / "data.npz", **small.blobs())
    settings = [f"source={tmp_path}/data.npz", f"loss.criterion={__file__}:Balanced"]
    settings += ["engine.threads=1", "source.validation=0.3"]
    sweep = hpcfl.sweep(*settings, "rounds=2", "loss.criterion.strength=0.5,1", out=tmp_path / "s")
    assert [row["loss.criterion.strength"] for row in sweep.status()] == [0.5, 1]
    assert "loss.criterion.strength" in str(Report(sweep.path).tables["source_accuracy"].notes)

    hpcfl.run(*settings, "rounds=1", out=tmp_path / "run")
    extended = hpcfl.run(*settings, "rounds=2", out=tmp_path / "run")
    swept = hpcfl.load(sweep.path / sweep.status()[1]["folder"])
    assert small.same_bits(extended.weights(), swept.weights())


class Shrinking(hpcfl.Criterion):
    def adjust(self, outputs, stack):
        return outputs[..., 1:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": {"criterion": Balanced, "adjustment": "logit"}}, "remove one of the two"),
        ({"loss": {"criterion": Balanced}, "task": {"name": "regression"}}, "needs classes"),
        ({"loss": {"criterion": "logit"}}, r"loss.criterion.name: 'logit' is unknown; give file"),
        ({"loss": {"criterion": Shrinking}}, r"Shrinking.adjust must give a tensor like"),
    ],
)
def test_a_wrong_one_is_refused(options, message, tmp_path):
    with pytest.raises(hpcfl.HpcflError, match=message):
        product(tmp_path, **options)


def normed_head(shape, classes):
    """Square, so that a bias would fit on the weight too. The bias is its first parameter."""
    head = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(classes, classes))
    return torch.nn.Sequential(torch.nn.Linear(shape[0], classes), head)


def test_the_prior_goes_to_the_bias_of_a_normed_head(tmp_path):
    without, shared = (
        small.run(
            tmp_path / str(flag),
            model=normed_head,
            loss={"adjustment": "logit", "share_prior": flag},
        ).weights()
        for flag in (False, True)
    )
    prior = np.bincount(small.blobs()["y_train"]) / 32
    added = shared.pop("1.bias") - without.pop("1.bias")
    assert added.tolist() == pytest.approx(np.log(prior), abs=1e-6)
    assert small.same_bits(without, shared)


def test_a_method_that_would_skip_the_heads_norm_is_refused(tmp_path):
    with pytest.raises(hpcfl.InputError, match="FedSR applies the head by itself"):
        small.run(tmp_path, model=normed_head, algorithm="fedsr")


def test_a_head_with_its_own_forward_is_refused_only_if_that_differs(tmp_path):
    def build(shape, classes, factor):
        class Head(torch.nn.Linear):
            def forward(self, x):
                return factor * super().forward(x)

        return torch.nn.Sequential(torch.nn.Linear(shape[0], 5), Head(5, classes))

    options = {"model": build, "algorithm": "fedsr"}
    assert small.run(tmp_path / "same", "model.factor=1", **options).status == "finished"
    with pytest.raises(hpcfl.InputError, match="FedSR applies the head by itself"):
        small.run(tmp_path / "other", "model.factor=2", **options)


def with_head(forward=None, hook=None):
    def build(shape, classes):
        body, head = torch.nn.Linear(shape[0], 5), torch.nn.Linear(5, classes)
        head.temperature = torch.nn.Parameter(torch.ones(()))
        if forward:
            head.forward = lambda x: forward(head, x)
        if hook:
            head.register_forward_hook(hook)
        return torch.nn.Sequential(body, head)

    return build


linear = torch.nn.Linear.forward
UNPLAIN_HEADS = {
    "temperature": with_head(lambda h, x: linear(h, x) * h.temperature),
    "dropout": with_head(lambda h, x: linear(h, F.dropout(x, 0.5, h.training))),
    "rare dropout": with_head(lambda h, x: linear(h, F.dropout(x, 1e-6, h.training))),
    "wide clamp": with_head(lambda h, x: linear(h, x).clamp(-30, 30)),
    "detached features": with_head(lambda h, x: linear(h, x.detach())),
    "hook in training": with_head(hook=lambda h, _, y: y * (1 + h.training)),
}


@pytest.mark.parametrize("name", UNPLAIN_HEADS)
def test_a_head_that_is_plain_only_at_first_or_in_eval_mode_is_refused(name, tmp_path):
    with pytest.raises(hpcfl.InputError, match="FedSR applies the head by itself"):
        small.run(tmp_path, model=UNPLAIN_HEADS[name], algorithm="fedsr")


def test_a_head_whose_own_code_changes_nothing_trains_like_a_plain_one(tmp_path):
    def spelt_out(head, x):
        return F.dropout(x.flatten(1), 0.0, head.training) @ head.weight.T + head.bias

    ours, theirs = (  # FedSR's draws depend on the stacks, and only one of these can be stacked.
        small.run(tmp_path / str(n), "engine.runner=loop", model=model, algorithm="fedsr").weights()
        for n, model in enumerate([with_head(spelt_out), with_head(hook=lambda *_: None)])
    )
    assert small.same_bits(ours, theirs)


def test_a_head_may_reshape_its_input(tmp_path):
    class Flattening(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1))

    def model(shape, classes):
        return torch.nn.Sequential(torch.nn.Unflatten(1, (2, 3)), Flattening(6, classes))

    def flat(shape, classes):
        return torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(6, classes))

    ours, theirs = (small.run(tmp_path / m.__name__, model=m).weights() for m in (model, flat))
    assert small.distance(ours, theirs) < 1e-5


class Annealed(hpcfl.Criterion):
    def adjust(self, outputs, stack):
        stack.own.calls = stack.own.calls + 1
        stack.log("calls", stack.own.calls)
        return outputs / (1 + stack.own.calls[:, None, None] / 10)


class Keeping(hpcfl.Algorithm):
    def client_state(self, setup):
        return {"calls": 0.0}


def test_measuring_does_not_change_what_a_criterion_keeps_or_logs(tmp_path):
    options = {"algorithm": Keeping, "loss": {"criterion": Annealed}}
    runs = [
        small.run(tmp_path / flag, f"evaluate.gradient_statistics={flag}", **options)
        for flag in ("false", "true")
    ]
    assert small.same_bits(runs[0].weights(), runs[1].weights())
    assert runs[0].metrics[-1]["calls"] == runs[1].metrics[-1]["calls"]
