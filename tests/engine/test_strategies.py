"""The log names the way that local steps are taken, and what ruled out a quicker one."""

import pytest
import small
from methods import problems


@pytest.mark.parametrize(
    ("option", "line"),
    [
        ("algorithm=fedper", "low-rank updates"),
        ("algorithm=fednova", "fused SGD, because FedNova may read each client's weights"),
        (
            "server.aggregator=median",
            "fused SGD, because the aggregator needs each client's update",
        ),
        ("algorithm=fedprox", "general, because FedProx has its own loss or gradient"),
        ("client.momentum=0.5", "general, because the optimiser is not plain SGD without clipping"),
        (
            f"model={problems.__file__}:dropping_and_mixing",
            "general, because the model is not stacked",
        ),
    ],
)
def test_the_log_names_the_strategy(option, line, tmp_path, capsys):
    small.run(tmp_path, option, source=problems.classes())
    assert f"local steps: {line}\n" in capsys.readouterr().out
