"""A model that has blown up has diverged, also while its weights are finite."""

import json

import pytest
import small
from methods import problems
from methods.trials import product
from report.folders import write_run

import hpcfl
from hpcfl.report import Report


def test_the_run_diverges_and_no_report_averages_it(tmp_path):
    settings = ("source=digits", "rounds=1", "engine.threads=1")
    with pytest.raises(hpcfl.DivergedError, match=r"round 1.*not finite.*server\.lr"):
        hpcfl.run(*settings, "server.lr=1e30", out=tmp_path / "wild")
    run = hpcfl.load(tmp_path / "wild")
    assert (run.status, run.result["source_accuracy"]) == ("diverged", None)
    with pytest.raises(hpcfl.InputError, match="no model"):
        run.weights()
    assert "1 run: 1 diverged" in str(Report(tmp_path))


@pytest.mark.parametrize(
    "options", ["client.lr=10 rounds=3", "model=linear server.lr=1e30 rounds=1"]
)
def test_so_does_one_whose_loss_is_huge_but_finite(options, tmp_path):
    with pytest.raises(hpcfl.DivergedError, match=r"blown up: its loss is .*untrained it was 2\.3"):
        hpcfl.run("source=digits", "engine.threads=1", *options.split(), out=tmp_path)


def test_faulty_clients_that_the_median_keeps_out_are_no_divergence(tmp_path):
    """The weights are large, and rightly so."""

    class OneFaulty(hpcfl.Algorithm):
        def before_training(self, stack):
            stack.weights = stack.weights + 1e14 * stack.among(0.15).to(stack.sizes)

    data = {k: v * 1e8 if k.startswith("y") else v for k, v in problems.lines().items()}
    options = {"task": {"name": "regression"}, "server": {"aggregator": "median"}}
    run = product(tmp_path, model=problems.linear, data=data, algorithm=OneFaulty, **options)
    assert run.metrics[-1]["train_loss"] > 1e26 and run.result["source_loss"] < 1e17


def test_a_diverged_extension_leaves_the_earlier_model(tmp_path):
    class Late(hpcfl.Algorithm):
        def after_round(self, server):
            server.update *= 1e30 if server.round == 2 else 1.0

    before = small.run(tmp_path, "rounds=1", "model.hidden=[8, 8]", algorithm=Late).weights()
    with pytest.raises(hpcfl.DivergedError):
        small.run(tmp_path, "model.hidden=[8, 8]", algorithm=Late)
    assert small.same_bits(hpcfl.load(tmp_path).weights(), before)


def test_personal_models_diverge_too(tmp_path):
    class Exploding(hpcfl.Algorithm):
        def personal(self, setup):
            return setup.names

        def after_training(self, stack):
            stack.weights = stack.weights * 1e25

    with pytest.raises(hpcfl.DivergedError, match="held-out data"):
        small.run(tmp_path, "rounds=1", "partition.test_share=0.3", algorithm=Exploding)


def test_so_does_a_fine_tuning(tmp_path):
    options = {"task": "regression", "target": small.blobs(seed=1)}
    tuning = ("finetune.epochs=1", "finetune.lr=1e25")
    with pytest.raises(hpcfl.DivergedError, match=r"fine-tuning on target.*finetune\.lr"):
        small.run(tmp_path, *tuning, **options)


def test_early_stopping_never_keeps_such_a_model(tmp_path):
    class Wrong(hpcfl.Task):
        """By its main metric, the exploded model is the best."""

        categorical, better = True, {"size": "higher"}

        def loss(self, output, samples):
            return output.square().mean(1)

        def metrics(self, output, samples):
            return {"size": output.abs().amax(1)}

    class Late(hpcfl.Algorithm):
        def after_round(self, server):
            server.update *= 1e15 if server.round == 2 else 1.0

    stopping = ("source.validation=0.3", "evaluate.patience=3")
    assert small.run(tmp_path, *stopping, task=Wrong, algorithm=Late).result["best_round"] == 1


def test_such_a_run_that_the_first_release_called_finished_is_in_no_mean(tmp_path):
    write_run(tmp_path / "sound", 0, source_accuracy=0.9, source_loss=0.3)
    old = write_run(tmp_path / "lost", 1, source_accuracy=0.1, source_loss=None)
    assert json.loads((old / "result.json").read_text())["status"] == "finished"
    assert hpcfl.load(old).status == "diverged"
    (row,) = Report(tmp_path).tables["source_accuracy"].records
    assert (row["mean"], row["left_out"]) == (0.9, "1 diverged")
