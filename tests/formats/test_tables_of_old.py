"""Stores and runs that earlier versions made from tables. Leave the files alone."""

import shutil
from pathlib import Path

import pytest
from formats.tables import COMMON, ENCODED, MISREAD
from small import files, same_bits

import hpcfl
from hpcfl.data.store import Store

pytestmark = pytest.mark.slow


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    def copy(name):
        monkeypatch.chdir(shutil.copytree(Path(__file__).parent / name, tmp_path / "moved"))
        monkeypatch.setenv("HPCFL_HOME", str(Path("home").absolute()))
        for config in Path().glob("*/config.toml"):
            config.write_text(config.read_text().replace("/FOLDER", str(Path.cwd())))

    return copy


def stores(run):
    return hpcfl.load(run).record["data"]


@pytest.mark.parametrize("cached", [True, False])
def test_a_right_reading_keeps_its_store_and_a_corrected_one_gets_another(cached, copy_of):
    copy_of("format_1_misread")
    shards = {k: v for k, v in files(Path("home")).items() if k.suffix == ".h5"}
    if not cached:
        shutil.rmtree("home")
    for name in ("turned", "codes"):
        hpcfl.run(*COMMON, *MISREAD[name], out=f"new-{name}")
    assert stores("new-turned")["source"] == stores("turned")["source"]
    assert stores("new-turned")["target"] != stores("turned")["target"]
    assert stores("new-codes")["source"] != stores("codes")["source"]
    assert [len(hpcfl.load(k).record["classes"]) for k in ("codes", "new-codes")] == [2, 3]
    now = files(Path("home"))
    kept = [name for name in shards if now.get(name) == shards[name]]
    assert len(kept) == (len(shards) if cached else 2)
    straight = hpcfl.run(*COMMON, "source=plain.csv", "target=plain.csv", out="straight")
    assert hpcfl.load("new-turned").result["target_loss"] == straight.result["target_loss"]


def test_a_run_on_a_misread_store_goes_on_and_is_warned(copy_of, capsys):
    copy_of("format_1_misread")
    before = stores("codes")
    assert hpcfl.run(*COMMON, *MISREAD["codes"], "rounds=2", out="codes").status == "finished"
    assert stores("codes") == before
    assert "misread source for this run (the labels 250.1 and 250.10" in capsys.readouterr().err
    assert len(Store(Path("home/stores", before["source"])).classes) == 2
    shutil.rmtree("home")
    with pytest.raises(hpcfl.InputError, match=r"0\.1\.0 misread it"):
        hpcfl.run(*COMMON, *MISREAD["codes"], "rounds=3", out="codes")


def test_an_old_runs_targets_are_matched_by_name_from_now_on(copy_of, capsys):
    copy_of("format_1_misread")
    turned, plain = (
        hpcfl.finetune("turned", f"target={k}.csv", out=f"to-{k}") for k in ("turned", "plain")
    )
    assert turned.result["target_loss"] == plain.result["target_loss"]
    longer = hpcfl.run(*COMMON, *MISREAD["turned"], "rounds=2", out="turned")
    assert longer.record["data"] == turned.record["data"]
    assert "misread target for this run" in capsys.readouterr().err


def test_an_old_run_without_its_source_says_that_columns_are_matched_in_order(copy_of, capsys):
    copy_of("format_1_misread")
    Path("plain.csv").unlink()
    hpcfl.finetune("turned", "target=turned.csv", out="later")
    assert "matched in order" in capsys.readouterr().err


def test_a_run_with_saved_features_is_extended_and_fine_tuned(copy_of):
    copy_of("format_1_tables")
    before, weights = stores("wards"), hpcfl.load("wards").weights()
    Path("wards.csv").rename("target.csv")
    later = hpcfl.finetune("wards", "target=target.csv", out="later")
    target, source = (
        Store(Path("home/stores", later.record["data"][k])) for k in ("target", "source")
    )
    assert target.features == source.features and same_bits(later.weights(), weights)
    Path("target.csv").rename("wards.csv")
    assert hpcfl.run(*COMMON, *ENCODED["wards"], "rounds=2", out="wards").status == "finished"
    assert stores("wards") == before


def test_a_run_goes_on_although_its_target_is_now_refused(copy_of, capsys):
    copy_of("format_1_misread")
    for rounds in (2, 3):
        run = hpcfl.run(*COMMON, *MISREAD["renamed"], f"rounds={rounds}", out="renamed")
        assert run.status == "finished" and "A new one stops" in capsys.readouterr().err
    with pytest.raises(hpcfl.InputError, match="matched by name"):
        hpcfl.run(*COMMON, *MISREAD["renamed"], out="new")
