import numpy as np
import pytest
import torch
from data.stores import labels, noise, npz, whole
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import Subset, TensorDataset
from typer.testing import CliRunner

import hpcfl
from hpcfl.cli import app
from hpcfl.config.assembly import assemble
from hpcfl.config.overrides import gather
from hpcfl.config.request import make_request
from hpcfl.data.store import Store

X, Y = noise(12, 3, 8, 8), np.arange(12) % 3


def data(*arguments):
    return CliRunner().invoke(app, ["data", *map(str, arguments)], catch_exceptions=False)


def stores(folder, **tables):
    request = make_request(gather(None, (), tables), folder)
    return {k: Store(v) for k, v in assemble(request.settings, {}).prepare_stores().items()}


def test_prepare_builds_what_a_run_then_uses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    npz(tmp_path, x_train=X, x_test=X[:3])
    options = ["source=data.npz", "source.rotations=[0,90]", "partition.scheme=domains"]
    options += ["partition.leave_out=90", "model=linear", "rounds=1", "engine.threads=1"]
    options += ["source.drop_unseen=true", "input.crop=1", "input.flip=true"]
    save_file({}, "start.safetensors")
    lines = data("prepare", *options, "model.init=start.safetensors").stdout.splitlines()
    assert lines[2] == f"model.init: {tmp_path}/start.safetensors"
    runs = [hpcfl.run(*options, out=name) for name in "ab"]
    assert [line[-24:] for line in lines[:2]] == list(runs[0].record["data"].values())
    assert runs[0].result["target_accuracy"] is not None
    assert len({(run.path / "model.safetensors").read_bytes() for run in runs}) == 1


def test_show_gives_sizes_skew_and_a_picture(tmp_path):
    names = np.array(["$a_", "[b]$", "c\x1b"])
    path = npz(
        tmp_path, x_train=X, x_test=X[:3], y_train=names[Y], y_test=names, client_train=Y > 0
    )
    text = data(
        "show", f"source={path}", "partition.scheme=given", "--out", tmp_path / "a.png"
    ).stdout
    assert "min 4, median 6, max 8" in text
    assert "label skew       0.500" in text  # The mean of 2/3 and 1/3.
    assert "8 samples: [b]$ (4), c\\x1b (4)" in text
    assert Image.open(tmp_path / "a.png").size == (1200, 600)


def test_a_target_that_the_clients_see_is_pointed_out(tmp_path, capsys):
    path = npz(tmp_path, domain_train=list("ab") * 6, domain_test=list("aab"))
    with pytest.raises(hpcfl.InputError, match="the clients train on its domain b"):
        stores(tmp_path, source=path, target={"dataset": path, "domain": "b"})
    stores(tmp_path, source=path, target=path)
    assert "target is the same data as the source" in capsys.readouterr().err


def test_a_config_reads_alike_however_it_was_saved(tmp_path):
    text = 'rounds = 3\n[source]\ndataset = "é f.npz"\n'
    forms = [text.encode("utf-16"), text.replace("\n", "\r\n").encode("utf-8-sig")]
    for content in (*forms, text.replace(" = ", "\u00a0= ").encode()):
        (tmp_path / "a.toml").write_bytes(content)
        assert gather(tmp_path / "a.toml") == {
            "rounds": 3,
            "source": {"dataset": f"{tmp_path}/é f.npz"},
        }
    with pytest.raises(hpcfl.InputError, match=r"source\.dataset: is empty"):
        stores(tmp_path, source="")


def test_torch_datasets_from_python(tmp_path):
    dataset = TensorDataset(torch.from_numpy(X) / 255, torch.from_numpy(Y))
    clients = [Subset(dataset, range(5)), Subset(dataset, range(5, 12))]
    pictures = [
        (Image.fromarray(x.transpose(1, 2, 0)), "abc"[y]) for x, y in zip(X, Y, strict=True)
    ]
    built = stores(
        tmp_path,
        source={"train": clients, "test": dataset},
        partition={"scheme": "given"},
        target=dataset,
        targets={"pictures": {"train": pictures, "test": pictures}},
    )
    assert built["source"].splits["train"].sizes.tolist() == [5, 7]
    assert np.allclose(whole(built["source"]), X / 255) and labels(built["source"]) == Y.tolist()
    assert len(built["target"].splits["test"]) == 2
    assert np.array_equal(whole(built["targets.pictures"]), X)
    with pytest.raises(hpcfl.InputError, match=r"source\.train, sample 1 has the shapes"):
        stores(tmp_path, source={"train": [(np.ones(2), 0), (np.ones(3), 1)]})
