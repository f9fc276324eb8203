"""Sums keep their relative precision at any scale, and their bits in any order."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from methods import problems
from methods.trials import plain, product

import hpcfl

REGRESSION = {"name": "regression"}


def scaled_lines(factor):
    return {k: v * factor if k.startswith("y") else v for k, v in problems.lines().items()}


def from_zero(shape, outputs):
    layer = torch.nn.Linear(shape[0], outputs).double()
    torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    return layer


def relative_error(ours, theirs):
    return max(((ours[k] - t).abs().max() / t.abs().max()).item() for k, t in theirs.items())


@pytest.mark.parametrize(
    ("precision", "factor"),
    [("float32", 10.0**k) for k in (-15, -9, -4, 0, 7, 15)]
    + [("float64", 10.0**k) for k in (-140, -13, -5, 0, 7, 30, 140)],
)
def test_a_regression_equals_the_plain_loop_at_any_scale(precision, factor, tmp_path):
    options = {"model": from_zero, "task": REGRESSION, "data": scaled_lines(factor)}
    run = product(tmp_path, engine={"precision": precision}, **options)
    error = relative_error(run.weights(), plain(**options).weights())
    assert error < (1e-6 if precision == "float32" else 1e-13)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_tiny_updates_with_a_huge_server_rate_do_not_vanish(precision, tmp_path):
    options = {"model": from_zero, "task": REGRESSION, "rounds": 1}
    options |= {"client": {"lr": 1e-13, "steps": 1}, "server": {"lr": 1e12}}
    run = product(tmp_path, engine={"precision": precision}, **options)
    assert relative_error(run.weights(), plain(**options).weights()) < 1e-6


def test_what_a_method_sends_is_summed_at_any_scale_and_any_number_of_times(tmp_path):
    scales = [1e-200, 1e-20, 1e-7, 1.0, 2.0**21, 4e6, 1e19, 1e200]

    class Sending(hpcfl.Algorithm):
        def before_training(self, stack):
            for number, scale in enumerate(scales):
                stack.mean(f"mean{number}", stack.sizes * scale)
                for _ in range(50):
                    stack.total(f"total{number}", torch.ones_like(stack.sizes) * scale / 7)

        def after_round(self, server):
            for name, value in vars(server.combined).items():
                server.log(name, value)

    row, sizes = product(tmp_path, algorithm=Sending, rounds=1).metrics[0], np.array(problems.SIZES)
    for number, scale in enumerate(scales):
        assert row[f"mean{number}"] / scale == pytest.approx(sizes @ sizes / sizes.sum(), rel=1e-14)
        assert row[f"total{number}"] / scale == pytest.approx(50, rel=1e-14)


def test_each_tensor_has_a_scale_of_its_own(tmp_path):
    class Uneven(hpcfl.Algorithm):
        def after_training(self, stack):
            ones = stack.update.map(torch.ones_like)
            stack.update = hpcfl.Vector(
                {"weight": ones["weight"] * 1e5, "bias": ones["bias"] * 1e-20}
            )

    options = {"model": from_zero, "task": REGRESSION, "algorithm": Uneven, "rounds": 1}
    weights = product(tmp_path, engine={"precision": "float32"}, **options).weights()
    assert weights["weight"].flatten().tolist() == pytest.approx([1e5] * 10, rel=1e-6)
    assert (weights["bias"] * 1e20).tolist() == pytest.approx([1, 1], rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(20))
def test_terms_of_mixed_sizes_give_the_exact_sum_in_any_order(seed, dtype):
    from hpcfl.engine.exchange import fixed_point

    rng, count = np.random.default_rng(seed), 12
    sizes = 10.0 ** (rng.uniform(-25, 25) + rng.uniform(-8, 8, (count, 1)))
    terms = torch.tensor(sizes * rng.normal(size=(count, 5)), dtype=dtype)

    def total(order):
        words = {}
        for term in terms[order]:
            fixed_point.add(words, term, 1.0, term.abs().max().item(), 1 / count)
        return fixed_point.value(words, torch.float64)

    found = total(np.arange(count))
    assert torch.equal(found, total(rng.permutation(count)))
    exact = [float(sum(map(Fraction, column))) for column in terms.T.tolist()]
    error = 2.0**-22 if dtype == torch.float32 else 2.0**-50
    assert found.tolist() == pytest.approx(exact, rel=0, abs=error * terms.abs().max().item())
