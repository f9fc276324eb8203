"""A user's own criterion."""

from dataclasses import dataclass

import numpy as np
import pytest
import small
import torch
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
