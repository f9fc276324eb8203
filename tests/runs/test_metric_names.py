"""A method's metric and one of hpcfl's never take each other's place."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import small
import torch.nn.functional as F

import hpcfl
from hpcfl.report import Report

EVERYTHING = {
    "rounds": 50,
    "target": small.blobs(seed=1),
    "source": small.blobs() | {"validation": 0.2},
    "partition": {"test_share": 0.3},
    "evaluate": {"every": 0, "gradient_statistics": True, "probe_every": 50},
}
OURS = """round seconds clients bytes_up train_loss test_loss test_accuracy validation_loss
client_accuracy_worst gradient_norm probe_accuracy""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Logging(hpcfl.Algorithm):
    metric: str
    by: str = "server"

    def after_training(self, stack):
        if self.by == "clients":
            stack.log(self.metric, stack.sizes * 0 + 7)

    def after_round(self, server):
        if self.by == "server":
            server.log(self.metric, 7)


@pytest.mark.parametrize("by", ["server", "clients"])
@pytest.mark.parametrize("name", OURS)
def test_a_name_that_hpcfl_writes_in_any_round_is_refused_in_the_first(name, by, tmp_path):
    with pytest.raises(hpcfl.HpcflError, match=f"'{name}'.*logged already.*another name"):
        small.run(tmp_path, algorithm=Logging(name, by), **EVERYTHING)
    assert hpcfl.load(tmp_path).metrics == []


@pytest.mark.parametrize("name", ["gradient_norm", "client_drift", "test_statistic"])
def test_a_name_that_this_run_does_not_write_is_free(name, tmp_path):
    assert [row[name] for row in small.run(tmp_path, algorithm=Logging(name)).metrics] == [7, 7]


def test_one_name_for_a_mean_and_a_total_is_refused(tmp_path):
    class Confused(hpcfl.Algorithm):
        def after_training(self, stack):
            stack.mean("sizes", stack.sizes)
            stack.total("sizes", stack.sizes)

    with pytest.raises(hpcfl.HpcflError, match=r"'sizes'.*stack\.mean and stack\.total"):
        small.run(tmp_path, algorithm=Confused())


class Measured(hpcfl.Task):
    categorical: ClassVar = True
    better: ClassVar = {"recall": "higher", "accuracy_gap": "lower", "delay": "lower"}
    metric_units: ClassVar = {"recall": "%", "accuracy_gap": "", "delay": "days"}

    def loss(self, output, samples):
        return F.cross_entropy(output, samples["y"], reduction="none")

    def metrics(self, output, samples):
        return dict.fromkeys(self.better, output[:, 0] * 0 + 0.25)


def test_a_metric_is_shown_in_the_unit_that_its_task_declares(tmp_path, capsys):
    assert small.run(tmp_path, task=Measured).result["source_recall"] == 0.25
    log = capsys.readouterr().out
    assert "test recall 25.0%" in log and "source recall  25.0%" in log
    shown = {"recall": (" (%)", "25.0"), "accuracy_gap": ("", "0.25"), "delay": (" (days)", "0.25")}
    for metric, (unit, value) in shown.items():
        table = Report(tmp_path, metric=metric).tables[f"source_{metric}"]
        assert table.title == f"Source {metric.replace('_', ' ')}{unit}"
        assert f" {value}" in table.markdown()
