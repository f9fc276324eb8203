"""What a method reads from a stack and assigns to it behaves like a value, not like a view."""

import pytest
import small

import hpcfl
from hpcfl.algorithms import FedProx

EXACT = ("engine.precision=float64", "engine.stack_size=3")


def test_weights_that_a_client_keeps_are_those_at_the_time(tmp_path):
    class Remembering(hpcfl.Algorithm):
        def client_state(self, setup):
            return {"first": setup.weights, "last": setup.weights}

        def before_training(self, stack):
            stack.log("remembered", stack.own.last.norm())
            stack.own.first = stack.weights

        def after_training(self, stack):
            stack.log("reached", stack.weights.norm())
            stack.log("moved", (stack.own.first - stack.start).norm())
            stack.own.last = stack.weights

    first, second = small.run(tmp_path, *EXACT, algorithm=Remembering()).metrics
    assert second["remembered"] == pytest.approx(first["reached"], rel=1e-12)
    assert second["moved"] == 0


def test_shared_state_does_not_follow_the_model(tmp_path):
    class Anchored(hpcfl.Algorithm):
        def shared_state(self, setup):
            return {"anchor": setup.weights}

        def after_round(self, server):
            server.log("anchor", server.shared.anchor.norm())

    first, second = small.run(tmp_path, algorithm=Anchored()).metrics
    assert first["anchor"] == second["anchor"]


def test_the_update_follows_the_weights_in_every_step(tmp_path):
    class Proximal(hpcfl.Algorithm):
        def loss(self, stack, batch):
            return stack.criterion(batch) + 2 * stack.update.squared_norm()

    ours = small.run(tmp_path / "a", *EXACT, algorithm=Proximal()).weights()
    theirs = small.run(tmp_path / "b", *EXACT, algorithm=FedProx(mu=4.0)).weights()
    assert small.distance(ours, theirs) < 1e-10


def test_reading_the_update_does_not_hide_later_weights(tmp_path):
    class Undoing(hpcfl.Algorithm):
        def after_training(self, stack):
            stack.log("drift", stack.update.norm())
            stack.weights = stack.start

    undone = small.run(tmp_path / "a", algorithm=Undoing()).weights()
    assert small.same_bits(undone, small.run(tmp_path / "b", "rounds=0").weights())


class Truncating(hpcfl.Algorithm):
    def client_state(self, setup):
        return {"ema": 0}

    def after_training(self, stack):
        stack.own.ema = stack.own.ema + 0.5


class Jumping(hpcfl.Algorithm):
    def loss(self, stack, batch):
        stack.weights = stack.start
        return stack.criterion(batch)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [(Truncating(), r"stack\.own\.ema starts as a whole"), (Jumping(), "Jumping assigns")],
)
def test_an_assignment_that_would_be_lost_is_refused(algorithm, message, tmp_path):
    with pytest.raises(hpcfl.HpcflError, match=message):
        small.run(tmp_path, algorithm=algorithm)


def test_epochs_beside_steps_get_a_warning(tmp_path, capsys):
    small.run(tmp_path, "client.steps=1", "client.epochs=5")
    assert "client.epochs has no effect" in capsys.readouterr().out
