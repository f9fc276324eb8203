import math

import numpy as np
import pytest
import scipy.stats
from report.folders import FEDGTST, by_method, write_run, write_seeds

from hpcfl.errors import InputError
from hpcfl.report import Report


def xi(value):
    return FEDGTST | {"algorithm.xi": value}


def test_means_deviations_and_paired_intervals_equal_a_hand_calculation(tmp_path):
    write_seeds(tmp_path, "a", target_accuracy=[0.50, 0.60, 0.70])
    write_seeds(tmp_path, "b", FEDGTST, target_accuracy=[0.52, 0.64, 0.76])
    report = Report(tmp_path)
    plain, ours = by_method(report).values()
    assert (plain["mean"], plain["std"], plain["seeds"]) == pytest.approx((0.6, 0.1, 3))
    assert (ours["mean"], ours["std"]) == pytest.approx((0.64, 0.12))
    half = 4.302653 * 0.02 / math.sqrt(3)  # Student's t for 2 degrees of freedom, from a table.
    found = ours["difference_low"], ours["difference"], ours["difference_high"]
    assert found == pytest.approx((0.04 - half, 0.04, 0.04 + half), abs=1e-7)
    line = "| fedgtst | **64.0 ± 12.0** (3) | +4.0 \\[\N{MINUS SIGN}1.0, +9.0\\] (3) |"
    assert line in report.tables["target_accuracy"].markdown()


def test_pairs_are_matched_by_seed_and_agree_with_scipy(tmp_path):
    plain, ours = np.random.default_rng(0).random((2, 12))
    for seed in range(9):
        write_run(tmp_path / f"a{seed}", seed, target_accuracy=plain[seed])
    for seed in range(2, 12):
        write_run(tmp_path / f"b{20 - seed}", seed, FEDGTST, target_accuracy=ours[seed])
    found = by_method(Report(tmp_path))["fedgtst"]
    expected = scipy.stats.ttest_rel(ours[2:9], plain[2:9]).confidence_interval()
    assert (found["difference_low"], found["difference_high"]) == pytest.approx(tuple(expected))
    assert (found["seeds"], found["pairs"]) == (10, 7)
    assert found["std"] == pytest.approx(ours[2:].std(ddof=1))
    reverse = by_method(Report(tmp_path, baseline="fedgtst"))["fedavg"]
    assert reverse["difference_high"] == pytest.approx(-expected.low)


def test_one_seed_shows_no_spread(tmp_path):
    write_seeds(tmp_path, "a", target_accuracy=[0.5])
    write_seeds(tmp_path, "b", FEDGTST, target_accuracy=[0.625])
    report = Report(tmp_path)
    found = by_method(report)["fedgtst"]
    assert (found["std"], found["difference_low"], found["difference"]) == (None, None, 0.125)
    assert "| fedgtst | **62.5** (1) | +12.5 (1) |" in report.tables["target_accuracy"].markdown()


@pytest.fixture
def disagreeing(tmp_path):
    """Target validation prefers 0.01, source validation 0.1, test data 1, and one seed 0.1."""
    for value, validation, source, test in [
        (0.01, [0.70, 0.72], [0.5, 0.5], [0.60, 0.62]),
        (0.1, [0.75, 0.60], [0.9, 0.9], [0.70, 0.72]),
        (1.0, [0.50, 0.50], [0.6, 0.6], [0.90, 0.92]),
    ]:
        write_seeds(
            tmp_path,
            f"xi{value}",
            xi(value),
            target_validation_accuracy=validation,
            source_validation_accuracy=source,
            target_accuracy=test,
            source_accuracy=test,
        )
    return tmp_path


def test_validation_chooses_where_test_disagrees(disagreeing):
    report = Report(disagreeing)
    for table in ("target_accuracy", "source_accuracy"):
        (found,) = report.tables[table].records
        assert (found["algorithm.xi"], found["seeds"]) == (0.01, 2)
        assert found["mean"] == pytest.approx(0.61)
        assert found["chosen_on"] == "target validation accuracy"
    tried = report.tables["settings"].records
    assert [row["chosen"] for row in tried] == [True, False, False]
    assert [row["validation_mean"] for row in tried] == pytest.approx([0.71, 0.675, 0.5])


def test_tuning_can_be_switched_off(disagreeing):
    report = Report(disagreeing, tune=[])
    assert list(by_method(report)) == ["fedgtst, xi=0.01", "fedgtst, xi=0.1", "fedgtst, xi=1"]
    across = Report(disagreeing, columns="algorithm.xi").tables["target_accuracy"]
    assert "| Method | xi=0.01 | xi=0.1 | xi=1 |" in across.markdown()


def test_without_validation_nothing_is_chosen_or_marked_best(tmp_path):
    write_seeds(tmp_path, "a", xi(0.1), target_accuracy=[0.5, 0.6])
    write_seeds(tmp_path, "b", xi(0.2), target_accuracy=[0.8, 0.9])
    report = Report(tmp_path)
    assert [row["mean"] for row in by_method(report).values()] == pytest.approx([0.55, 0.85])
    assert "no validation score to choose algorithm.xi" in report.notes[0]
    assert "textbf" not in report.tables["target_accuracy"].latex()
    with pytest.raises(InputError, match="test data never chooses"):
        Report(tmp_path, tune="algorithm.xi")


def test_source_validation_chooses_pretraining_but_not_fine_tuning(tmp_path):
    for rate, validation in [(0.1, 0.9), (0.2, 0.8)]:
        for head in (0.01, 0.02):
            options = {"client.lr": rate, "finetune.lr": head}
            scores = {"source_validation_accuracy": [validation], "target_accuracy": [rate + head]}
            write_seeds(tmp_path, f"{rate}-{head}", options, **scores)
    found = {name: row["mean"] for name, row in by_method(Report(tmp_path)).items()}
    expected = {"fedavg, finetune.lr=0.01": 0.11, "fedavg, finetune.lr=0.02": 0.12}
    assert found == pytest.approx(expected)


def test_a_regression_chooses_the_lowest_validation_loss(tmp_path):
    task = {"metric": "loss", "better": {"loss": "lower"}}
    for rate, validation, test in [(0.1, 2.0, 0.001), (0.2, 1.0, 0.01234)]:
        scores = {"source_validation_loss": validation, "source_loss": test}
        write_run(tmp_path / str(rate), 0, {"client.lr": rate}, **task, **scores)
    table = Report(tmp_path).tables["source_loss"]
    assert table.records[0]["client.lr"] == 0.2
    assert "| 0.01234 (1) |" in table.markdown()


def test_settings_are_compared_on_the_seeds_they_share(tmp_path):
    write_seeds(tmp_path, "a", xi(0.1), target_validation_accuracy=[0.6], target_accuracy=[0.1])
    scores = {"target_validation_accuracy": [0.5, 0.9], "target_accuracy": [0.2, 0.2]}
    write_seeds(tmp_path, "b", xi(0.2), **scores)
    assert by_method(Report(tmp_path))["fedgtst"]["algorithm.xi"] == 0.1


def test_a_setting_that_diverged_does_not_win_by_its_lucky_seed(tmp_path):
    scores = {"target_validation_accuracy": [0.6, 0.6], "target_accuracy": [0.5, 0.5]}
    write_seeds(tmp_path, "a", xi(0.1), **scores)
    write_run(tmp_path / "b0", 0, xi(9.0), target_validation_accuracy=0.9, target_accuracy=0.9)
    write_run(tmp_path / "b1", 1, xi(9.0), status="diverged")
    assert by_method(Report(tmp_path))["fedgtst"]["algorithm.xi"] == 0.1


def test_each_column_is_tuned_by_itself(tmp_path):
    for clients, best in [(10, 0.1), (100, 0.2)]:
        for value in (0.1, 0.2):
            scores = {"target_validation_accuracy": [0.5 + (value == best) / 10]}
            options = xi(value) | {"partition.clients": clients}
            write_seeds(tmp_path, f"{clients}-{value}", options, target_accuracy=[value], **scores)
    records = Report(tmp_path).tables["target_accuracy"].records
    assert [(row["partition.clients"], row["mean"]) for row in records] == [(10, 0.1), (100, 0.2)]


def test_the_floor_counts_each_seed_once(tmp_path):
    for name, options in [("a", {}), ("b", FEDGTST)]:
        write_seeds(tmp_path, name, options, target_accuracy=[1, 1], untrained_accuracy=[0.2, 0.4])
    floor = by_method(Report(tmp_path))["untrained features"]
    assert (floor["mean"], floor["std"], floor["seeds"]) == pytest.approx((0.3, 0.02**0.5, 2))


def test_methods_with_other_models_have_their_own_floors(tmp_path):
    write_seeds(tmp_path, "a", target_accuracy=[1], untrained_accuracy=[0.2])
    other = FEDGTST | {"model.name": "mlp"}
    write_seeds(tmp_path, "b", other, target_accuracy=[1], untrained_accuracy=[0.4])
    found = by_method(Report(tmp_path))
    assert found["untrained features, as for fedavg, model=lenet"]["mean"] == 0.2
    assert found["untrained features, as for fedgtst, model=mlp"]["mean"] == 0.4


def test_further_targets_clients_and_other_metrics_get_tables(tmp_path):
    targets = {"usps": {"target_accuracy": 0.7, "untrained_accuracy": 0.3}}
    write_run(tmp_path / "a", targets=targets, client_accuracy_worst=0.25, source_loss=1.5)
    report = Report(tmp_path)
    assert [row["mean"] for row in report.tables["target_accuracy_usps"].records] == [0.7, 0.3]
    assert report.tables["client_accuracy_worst"].records[0]["mean"] == 0.25
    assert Report(tmp_path, metric="loss").tables["source_loss"].records[0]["mean"] == 1.5
