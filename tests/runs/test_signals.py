"""A signal during set-up stops the run, whatever code it lands in."""

import signal

import pytest
import small
from torch import fx

import hpcfl
from hpcfl.data.readers import pickles
from hpcfl.models import MODELS
from hpcfl.signals import StopSignals


def warn(*_):
    signal.raise_signal(signal.SIGUSR1)


def test_a_signal_during_tracing_does_not_unstack_the_model(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fx.Tracer, "trace", warn)
        with pytest.raises(hpcfl.StoppedError):
            small.run(tmp_path / "run")
    assert small.run(tmp_path / "run").config["engine"]["stack_size"] == 4


def test_a_signal_while_the_model_is_built_is_no_fault_of_the_model(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "mlp", lambda shape, classes, hidden: warn())
    with pytest.raises(hpcfl.StoppedError):
        small.run(tmp_path / "run")


def test_a_signal_while_a_file_is_read_is_no_damage():
    class Stream:
        read = readline = warn

    with pytest.raises(hpcfl.StoppedError), StopSignals() as signals, signals.urgent():
        pickles.load(Stream(), "data_batch_1")
