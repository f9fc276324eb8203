import json
import shutil
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hpcfl
from hpcfl.errors import InputError
from hpcfl.runs.run import Run
from hpcfl.runs.tensorboard import Board


def train(path, after, losses, enabled=True):
    """Go on after a round, as a run does: later rows are dropped first."""
    rows = Run(path).metrics[:after]
    new = [{"round": n, "train_loss": v, "unknown": None} for n, v in enumerate(losses, after + 1)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    board = Board(enabled)
    board.start(Run(path))
    for row in new:
        board.log(row)
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows + new))


def shown(path, tag="train_loss"):
    """Every event on the disk: the reader's own removal of repeated steps is off."""
    events = EventAccumulator(str(path / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def test_a_resumed_run_shows_each_round_once(tmp_path):
    train(tmp_path, 0, [4.0, 3.0, 9.0, 9.0])
    train(tmp_path, 2, [2.0, 1.0, 0.5])
    assert shown(tmp_path) == [(1, 4.0), (2, 3.0), (3, 2.0), (4, 1.0), (5, 0.5)]


def test_switching_it_on_later_shows_the_earlier_rounds(tmp_path):
    train(tmp_path, 0, [4.0, 3.0], enabled=False)
    assert not (tmp_path / "tensorboard").exists()
    train(tmp_path, 2, [2.0])
    assert shown(tmp_path) == [(1, 4.0), (2, 3.0), (3, 2.0)]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    Board(False)
    with pytest.raises(InputError, match="pip install tensorboard"):
        Board(True)


def test_a_real_run_that_is_extended_from_an_older_checkpoint_shows_each_round_once(tmp_path):
    small = ("demo", "model.name=linear", "target=", "engine.threads=1", "checkpoint.every=1")
    hpcfl.run(*small, rounds=1, out=tmp_path)
    hpcfl.run(*small, rounds=3, tensorboard={"enabled": True}, out=tmp_path)
    shutil.rmtree(max((tmp_path / "checkpoints").glob("round-*")))
    run = hpcfl.run(*small, rounds=4, tensorboard={"enabled": True}, out=tmp_path)
    rounds, losses = zip(*shown(tmp_path), strict=True)
    assert rounds == (1, 2, 3, 4)
    assert losses == pytest.approx([row["train_loss"] for row in run.metrics])
