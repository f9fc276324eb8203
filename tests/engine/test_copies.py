"""`stack.at` gives a copy: nothing done to it reaches the clients, nor the other way round."""

from dataclasses import dataclass

import pytest
import small
from methods import problems
from methods.trials import plain, product

import hpcfl
from hpcfl.algorithms import FedProx

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Counting(hpcfl.Algorithm):
    def loss(self, stack, batch):
        stack.own.steps = stack.own.steps + 1
        return stack.criterion(batch)


@dataclass(frozen=True)
class Rehearsing(hpcfl.Algorithm):
    """It trains a copy and throws that away, so it is FedAvg."""

    origin: str
    inner: str

    def client_state(self, setup):
        return {"steps": 0}

    def before_training(self, stack):
        copy = stack.at(getattr(stack, self.origin))
        copy.train(Counting() if self.inner == "counting" else hpcfl.Algorithm())
        stack.mean("copy", copy.update)
        stack.log("steps", stack.own.steps)

    def after_round(self, server):
        server.log("gap", (server.combined.copy - server.update).norm())


@pytest.mark.parametrize("inner", ["plain", "counting"])
@pytest.mark.parametrize("origin", ["weights", "start"])
@pytest.mark.parametrize("model", [problems.normed, problems.mixing])
def test_training_at_other_weights_trains_a_copy(model, origin, inner, tmp_path):
    run = product(tmp_path, model=model, algorithm=Rehearsing(origin, inner))
    assert small.distance(run.weights(), plain(model=model).weights()) < 1e-8
    assert all(row["gap"] < 1e-8 and row["steps"] == 0 for row in run.metrics)


def test_a_copy_stays_where_it_was_while_the_clients_train(tmp_path):
    class Proximal(hpcfl.Algorithm):
        def before_training(self, stack):
            anchors[stack.round] = stack.at(stack.weights)

        def gradient(self, stack, batch):
            anchor = anchors[stack.round].weights.map(lambda t: t[: len(batch.counts)])
            return super().gradient(stack, batch) + 2.0 * (stack.weights - anchor)

    anchors = {}
    ours = product(tmp_path / "ours", algorithm=Proximal()).weights()
    assert small.distance(ours, product(tmp_path / "theirs", algorithm=FedProx(2.0)).weights()) == 0


def test_parameters_that_are_not_given_keep_their_present_values(tmp_path):
    class Partial(hpcfl.Algorithm):
        def after_training(self, stack):
            part = stack.at(stack.weights.only(["2.bias"]))
            stack.log("gap", (part.full_gradient() - stack.full_gradient()).norm())

    assert [row["gap"] for row in product(tmp_path, algorithm=Partial()).metrics] == [0] * 4


def test_a_parameter_that_does_not_exist_is_refused(tmp_path):
    class Misspelling(hpcfl.Algorithm):
        def after_training(self, stack):
            stack.at(hpcfl.Vector({"2.bais": stack.weights["2.bias"]}))

    with pytest.raises(hpcfl.HpcflError, match=r"Misspelling.*'2.bais'.*stack.weights"):
        product(tmp_path, algorithm=Misspelling())


def test_an_attribute_that_a_method_sets_lasts_while_the_stack_shrinks(tmp_path):
    class Proximal(hpcfl.Algorithm):
        def before_training(self, stack):
            stack.mu = 2.0

        def gradient(self, stack, batch):
            return super().gradient(stack, batch) + stack.mu * (stack.weights - stack.start)

    expected = plain(algorithm={"name": "fedprox", "mu": 2.0}).weights()
    assert small.distance(product(tmp_path, algorithm=Proximal()).weights(), expected) < 1e-8
