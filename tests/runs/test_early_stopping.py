import numpy as np
import pytest
import small

import hpcfl

DATA = small.blobs(sizes=(30, 30, 30), seed=3)
OPTIONS = ("source.validation=0.3", "client.lr=0.2")


def test_it_stops_on_validation_and_hands_over_the_best_weights(tmp_path):
    whole = small.run(tmp_path / "whole", *OPTIONS, "rounds=20", source=DATA)
    scores = [row["validation_accuracy"] for row in whole.metrics]
    last = next(n for n in range(1, 21) if n - 1 - np.argmax(scores[:n]) >= 3)
    best = int(np.argmax(scores[:last])) + 1

    run = small.run(tmp_path / "run", *OPTIONS, "rounds=20", "evaluate.patience=3", source=DATA)
    assert (len(run.metrics), run.result["best_round"]) == (last, best)
    assert run.result["source_loss"] == whole.metrics[best - 1]["test_loss"]
    at_best = small.run(tmp_path / "best", *OPTIONS, f"rounds={best}", source=DATA)
    assert small.same_bits(run.weights(), at_best.weights())


def test_test_labels_change_no_choice(tmp_path):
    options = (*OPTIONS, "rounds=20", "evaluate.patience=3")
    honest = small.run(tmp_path / "a", *options, source=DATA)
    garbled = small.run(
        tmp_path / "b", *options, source=DATA | {"y_test": (DATA["y_test"] + 1) % 3}
    )
    assert honest.result["source_accuracy"] != garbled.result["source_accuracy"]
    assert small.same_bits(honest.weights(), garbled.weights())


def test_it_is_refused_without_validation_data(tmp_path):
    with pytest.raises(hpcfl.InputError, match=r"evaluate\.patience.*source\.validation"):
        small.run(tmp_path, "evaluate.patience=3")
