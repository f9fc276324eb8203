"""Data that reads well, but is not what its user takes it for."""

import numpy as np
import pytest
import small
from data.stores import build, idx, noise, npz, picture, refusal, write

import hpcfl

QUICK = ("rounds=1", "model=linear", "partition.clients=2", "engine.threads=1")


def images(root, *folders):
    names = [f"{s}/{folder}/{n}.png" for s in ("train", "test") for folder in folders for n in "ab"]
    return write(root, {name: picture(noise(16, 16, seed=n)) for n, name in enumerate(names)})


def told(capsys):
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["svhn", "mnist-m", "cifar100"])
def test_a_root_that_is_named_for_another_set_is_refused(name, tmp_path):
    root = images(tmp_path / "CIFAR-10", "a", "b")
    assert build("cifar10", root=root).classes == ["a", "b"]
    assert "is named for cifar10" in refusal(name, root=root)


def test_mnist_and_fashion_mnist_are_told_apart_by_their_folders(tmp_path):
    files = {}
    for prefix in ("train", "t10k"):
        files[f"{prefix}-images-idx3-ubyte"] = idx(noise(2, 4, 4))
        files[f"{prefix}-labels-idx1-ubyte"] = idx(np.arange(2))
    plain, fashion = (write(tmp_path / name, files) for name in ("MNIST/raw", "fashion-mnist"))
    assert "is named for mnist" in refusal("fashion-mnist", root=plain)
    assert "is named for fashion-mnist" in refusal("mnist", root=fashion)


def test_one_root_cannot_stand_for_two_sets(tmp_path, capsys):
    root = images(tmp_path / "data", "a", "b")
    with pytest.raises(hpcfl.InputError, match="same data for svhn as for usps"):
        hpcfl.sweep(*QUICK, "source=usps,svhn", f"source.root={root}", out=tmp_path / "sweep")
    assert "is read as svhn, though it is not named for it" in told(capsys)
    data = (f"source={root}", "target=usps", f"target.root={root}")
    run = hpcfl.run(*QUICK, *data, out=tmp_path / "a")
    with pytest.raises(hpcfl.InputError, match="same data for svhn as for usps"):
        hpcfl.finetune(run, "target=svhn", out=tmp_path / "b")


def test_classes_with_folders_inside(tmp_path, capsys):
    assert "a folder called images" in refusal(images(tmp_path / "a", "cat/images", "dog/images"))
    build(images(tmp_path / "b", "cat/persian", "cat/siamese", "dog/pug"))
    assert "2 domains, 3 classes. No class is in two domains" in told(capsys)
    build(images(tmp_path / "c", "art/cat", "art/dog", "photo/cat"))
    assert told(capsys).endswith("2 domains, 2 classes\n")


def test_a_single_class_is_refused(tmp_path):
    with pytest.raises(hpcfl.InputError, match="every training sample has the label 0"):
        small.run(tmp_path, source=small.blobs(classes=1))


def test_pixels_that_are_not_bytes_get_a_note(tmp_path, capsys):
    x = noise(15, 8, 8).astype(np.int64)
    path = npz(tmp_path, x_train=x[:12], x_test=x[12:])
    build(path)
    assert "source.images = true" in told(capsys)
    build(path, images=False)
    build(npz(tmp_path, "signed.npz", x_train=x[:12] - 128, x_test=x[12:] - 128))
    assert "unscaled" not in told(capsys)


def test_clients_that_the_scheme_ignores_get_a_note(tmp_path, capsys):
    path = npz(tmp_path, client_train=np.arange(12) % 2)
    build(path, {"clients": 3})
    assert 'partition.scheme = "given"' in told(capsys)
    build(path, {"scheme": "given"})
    assert "deals the samples anew" not in told(capsys)


@pytest.mark.slow
def test_a_sweep_over_sizes_does_not_take_its_stores_for_changed_data(tmp_path):
    words = (*QUICK, f"source={images(tmp_path / 'data', 'a', 'b')}", "input.size=8,12")
    for _ in range(2):
        sweep = hpcfl.sweep(*words, out=tmp_path / "sweep")
        assert [row["state"] for row in sweep.status()] == ["finished"] * 2


def test_a_colour_target_of_a_grey_source_gets_a_warning_whose_remedy_works(tmp_path, capsys):
    words = (*QUICK, "source=digits", "finetune.epochs=1")
    run = hpcfl.run(*words, out=tmp_path / "grey")
    hpcfl.finetune(run, "target=digits-m", out=tmp_path / "later")
    assert "its colour is dropped; input.channels = 3 keeps it" in told(capsys)
    hpcfl.run(*words, "target=digits-m", out=tmp_path / "together")
    assert "its colour is dropped" in told(capsys)
    run = hpcfl.run(*words, "target=digits-m", "input.channels=3", out=tmp_path / "colour")
    assert "colour is dropped" not in told(capsys) and run.record["model"]["input_shape"][0] == 3
