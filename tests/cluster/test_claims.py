"""One job at a time owns a folder."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster.scenes import STATEFUL, contents, outcome, started

import hpcfl
from hpcfl.runs import claims

pytestmark = pytest.mark.slow


def foreign(folder, age=0, **facts):
    """A claim from another node."""
    path = folder / ".claim-elsewhere"
    path.write_text(json.dumps({"host": "far", "machine": "far", "pid": 7, "job": None} | facts))
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_a_second_job_is_refused_and_the_first_goes_on(tiny, unbroken, gate, tmp_path):
    out = tmp_path / "run"
    gate.hold(3)
    with started("run", tiny, *STATEFUL, "--out", out) as first:
        gate.reached(3, 1)
        before = {path: c[0] for path, c in contents(out).items()}
        with pytest.raises(hpcfl.InputError, match=f"another job is using.*process {first.pid}"):
            hpcfl.run(tiny, *STATEFUL, out=out)
        assert {path: c[0] for path, c in contents(out).items()} == before
        gate.open()
        assert first.wait() == 0
    assert outcome(out) == unbroken and claims.owner(out) is None


def test_of_many_at_once_exactly_one_wins(tmp_path):
    start = threading.Barrier(8)

    def contend(_):
        start.wait()
        claim = claims.Claim(tmp_path)
        return claim if claim.take(patience=2) is None else None

    with ThreadPoolExecutor(8) as pool:
        winners = [claim for claim in pool.map(contend, range(8)) if claim]
    assert len(winners) == 1
    winners[0].release()
    assert not list(tmp_path.iterdir())


def test_an_owner_on_another_node_is_respected_while_it_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "BEAT", 0.05)
    owner = claims.Claim(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(claims, "_machine", lambda: "far")
        assert owner.take() is None
    assert claims.Claim(tmp_path).take(patience=0)["token"] == owner.token
    owner.release()


def test_a_silent_owner_is_waited_out(tmp_path):
    path = foreign(tmp_path, age=claims.SILENCE - 1)
    touched = path.stat().st_mtime
    assert claims.Claim(tmp_path).take(patience=0) is None
    assert not path.exists() and time.time() - touched >= claims.SILENCE


def test_a_requeued_job_does_not_wait_for_its_former_self(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    foreign(tmp_path, job="12", restarts=0)
    assert claims.owner(tmp_path)["host"] == "far"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert claims.owner(tmp_path) is None
    foreign(tmp_path, job="13", restarts=0)
    assert claims.owner(tmp_path)["job"] == "13"


def test_a_process_number_that_was_reused_owns_nothing(tmp_path):
    foreign(tmp_path, machine=claims._machine(), pid=os.getpid(), birth="1")
    assert claims.owner(tmp_path) is None


def test_a_job_that_lost_its_claim_writes_no_more(tiny, tmp_path):
    class Suspended(hpcfl.Sampler):
        def choose(self, population, count):
            if population.round == 3:
                next(tmp_path.glob(".claim-*")).unlink()
            return super().choose(population, count)

    with pytest.raises(hpcfl.HpcflError, match="taken over"):
        hpcfl.run(tiny, server={"sampler": Suspended}, out=tmp_path)
    run = hpcfl.load(tmp_path)
    assert len(run.metrics) == 2 and not run.result
