import json
import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from data.stores import build, labels, noise, npz, refusal, whole, write

Y = np.arange(12) % 3
IMAGES = noise(12, 3, 5, 6)


@pytest.mark.parametrize(
    ("spell", "classes"),
    [
        (lambda y: y + 1, [1, 2, 3]),
        (lambda y: y * 40 + 5, [5, 45, 85]),
        (lambda y: y - 1, [-1, 0, 1]),
        (lambda y: np.array(["ant", "bee ", "élan"])[y], ["ant", "bee", "élan"]),
        (lambda y: np.array([b"a", b"b", b"c"])[y], ["a", "b", "c"]),
        (lambda y: np.array(["a", "b", "c"], object)[y], ["a", "b", "c"]),
        (lambda y: np.array(["2", "9.0", "10"])[y], [2, 9, 10]),
        (lambda y: np.array(["a\u00a0b", "c  d", "e\u0301"])[y], ["a b", "c d", "é"]),
        (lambda y: y.astype(np.float32), [0, 1, 2]),
        (lambda y: np.eye(3)[y], [0, 1, 2]),
        (lambda y: y[:, None].astype(">u2"), [0, 1, 2]),
    ],
)
def test_labels_read_alike_however_they_are_spelt(spell, classes, tmp_path):
    store = build(npz(tmp_path, y_train=spell(Y), y_test=spell(Y[:3])))
    assert repr(store.classes) == repr(classes)
    assert whole(store, name="y").tolist() == Y.tolist()


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.transpose(0, 2, 3, 1),
        lambda x: np.asfortranarray(x),
        lambda x: x.astype(">i8"),
        lambda x: x.astype(np.float32),
        lambda x: np.concatenate([x, np.full_like(x[:, :1], 255)], 1).transpose(0, 2, 3, 1),
    ],
)
def test_arrays_of_images_are_stored_alike(form, tmp_path):
    path = npz(tmp_path, save=np.savez_compressed, x_train=form(IMAGES), x_test=form(IMAGES[:3]))
    store = build(path)
    assert store.images and whole(store).dtype == np.uint8
    assert np.array_equal(whole(store), IMAGES)


def test_unclear_images_are_refused_until_an_option_settles_them(tmp_path):
    x = noise(12, 3, 5, 3)
    path = npz(tmp_path, x_train=x, x_test=x[:3])
    assert "channels first or last" in refusal(path)
    assert np.array_equal(whole(build(path, layout="hwc")), x.transpose(0, 3, 1, 2))
    assert "one scale" in refusal(npz(tmp_path, x_train=IMAGES, x_test=IMAGES[:3] / 255))
    path = npz(tmp_path, x_train=IMAGES * 0.99, x_test=IMAGES[:3] * 0.99)
    assert np.allclose(whole(build(path)), IMAGES * 0.99 / 255)
    flat = IMAGES[:, 0].reshape(12, 30)
    path = npz(tmp_path, x_train=flat, x_test=flat[:3])
    assert "source.shape" in refusal(path, images=True)
    assert np.array_equal(whole(build(path, shape=[5, 6])), IMAGES[:, :1])


def test_features_and_extra_arrays_reach_torch_unchanged(tmp_path):
    x = np.random.default_rng(0).normal(size=(12, 2)) * 300
    extras = {"weight_train": np.arange(12, dtype=">f4"), "group_train": Y.astype(np.uint16)}
    store = build(npz(tmp_path, x_train=x.astype(">f8"), note_train=["a"] * 12, **extras))
    tensors = {name: torch.from_numpy(whole(store, name=name)) for name in store.shapes}
    assert sorted(tensors) == ["group", "weight", "x", "y"]
    assert tensors["x"].tolist() == x.tolist()
    assert tensors["weight"][tensors["group"]].tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x_train": np.where(np.arange(24) == 15, np.nan, 0).reshape(12, 2)}, "x_train, row 7"),
        ({"y_train": Y[:11]}, "y_train has 11 rows for 12"),
        ({"y_test": None}, "has no y_test"),
        ({"x_test": None, "y_test": None}, "has no test split"),
        ({"x_test": np.ones((3, 5))}, "shape (5,)"),
        ({"x_test": np.ones((0, 2))}, "x_test is empty"),
        ({"y_test": [0, 1, 7]}, "row 2 (from 0), has the label 7"),
        ({"y_train": np.ones((12, 3))}, "neither one label nor one-hot"),
        ({"y_train": np.linspace(0, 1, 12)}, "regression"),
        ({"y_train": np.array(["a"] * 11 + [None], object)}, "row 11"),
        ({"y_train": ["cat", "Cat"] * 6}, "differ only in case"),
        ({"y_train": ["cat", "cat."] * 6}, "differ only in case or form"),
        ({"y_train": ["0", "1", "2", "NA"] * 3}, "y is NA for some samples"),
        ({"x_train": np.ones((12, 2), complex)}, "real numbers"),
        ({"offsets_train": Y}, "rename it"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(changes, words, tmp_path):
    message = refusal(npz(tmp_path, **changes))
    assert words in message and "data.npz" in message


def test_a_pickle_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "would run code" in refusal(npz(tmp_path, y_train=np.array([Trap()] * 12)))
    write(tmp_path, dict.fromkeys(("train", "test", "data.pkl"), pickle.dumps({b"data": Trap()})))
    assert "would run code" in refusal("cifar100", root=tmp_path)
    assert "is a pickle" in refusal(tmp_path / "data.pkl")
    assert not (tmp_path / "ran").exists()


def test_other_containers_and_names_give_the_same_store(tmp_path):
    arrays = {"X_train": IMAGES, "train_labels": Y, "Xtest": IMAGES[:3], "test_y": Y[:3]}
    np.savez(tmp_path / "mes données.npz", **arrays, class_names=["a"])
    with zipfile.ZipFile(tmp_path / "mes données.npz") as archive:
        archive.extractall(tmp_path / "unpacked")
    with h5py.File(tmp_path / "groups.h5", "w") as file:
        for split, count in (("train", 12), ("test", 3)):
            file.create_dataset(f"{split}/data", data=IMAGES[:count], compression="gzip")
            file[f"{split}/target"] = Y[:count]
    scipy.io.savemat(tmp_path / "first.mat", arrays)
    for name, count in (("a_train.mat", 12), ("a_test.mat", 3)):
        scipy.io.savemat(
            tmp_path / name, {"X": IMAGES[:count].transpose(2, 3, 1, 0), "y": Y[:count, None]}
        )
    with h5py.File(tmp_path / "modern.mat", "w", userblock_size=512) as file:
        file.update({name: np.atleast_2d(array.T) for name, array in arrays.items()})
    with (tmp_path / "modern.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    for name in (
        "mes données.npz",
        "unpacked",
        "groups.h5",
        "first.mat",
        "a_train.mat",
        "modern.mat",
    ):
        store = build(tmp_path / name)
        assert np.array_equal(whole(store), IMAGES), name
        assert (labels(store), labels(store, "test")) == (Y.tolist(), [0, 1, 2]), name


def test_tensorflow_federated_layout(tmp_path):
    x = (IMAGES[:, 0] / 255).astype(np.float32)
    for split, cuts in (("train", (0, 5, 12)), ("test", (0, 1, 3))):
        with h5py.File(tmp_path / f"fed_emnist_{split}.h5", "w") as file:
            for k in range(2):
                file[f"examples/f{k}/pixels"] = x[cuts[k] : cuts[k + 1]]
                file[f"examples/f{k}/label"] = Y[cuts[k] : cuts[k + 1]]
    for path in (tmp_path, tmp_path / "fed_emnist_train.h5"):
        store = build(path, {"scheme": "given"})
        assert store.images and np.array_equal(whole(store)[:, 0], x)
        assert [store.splits[s].sizes.tolist() for s in ("train", "client_test")] == [
            [5, 7],
            [1, 2],
        ]


def leaf(**users):
    data = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    counts = [len(y) for _, y in users.values()]
    return json.dumps({"users": list(users), "num_samples": counts, "user_data": data})


def test_leaf_layout(tmp_path):
    files = {
        "train/all_data_0_train_9.json": leaf(ann=([[1, 2], [3, 4]], [0, 1])),
        "train/all_data_1_train_9.json": leaf(bo=([[0.5, 6]], [1])),
        "test/all_data_0_test_9.json": leaf(ann=([], []), bo=([[7, 8]], [0])),
        "all_data/all_data_0.json": leaf(ann=([[9, 9]], [0])),
    }
    store = build(write(tmp_path, files), {"scheme": "given"})
    assert whole(store).tolist() == [[1, 2], [3, 4], [0.5, 6]]
    assert [store.splits[s].sizes.tolist() for s in ("train", "client_test")] == [[2, 1], [0, 1]]
    write(tmp_path, {"train/more.json": leaf(cy=([], []), di=([[1, 1]], [0]))})
    assert "no samples to client cy" in refusal(tmp_path, {"scheme": "given"})
    write(tmp_path, {"train/more.json": leaf(cy=([[1, 1]], [0, 1]))})
    assert "more.json: user cy has arrays of different lengths" in refusal(tmp_path)


def test_leaf_text_becomes_code_points(tmp_path):
    content = leaf(lear=(["ab", "b "], [" ", "c"]))
    store = build(write(tmp_path, {"train.json": content, "test.json": content}))
    assert (whole(store).tolist(), labels(store)) == ([[97, 98], [98, 32]], ["space", "c"])
    content = leaf(ann=(["1.5", "2.5"], [0, 1]))
    store = build(write(tmp_path, {"train.json": content, "test.json": content}))
    assert whole(store).tolist() == [[1.5], [2.5]]
