"""Whatever is done to a file, it is read or refused with an InputError."""

import gzip
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
import scipy.io
from data.stores import idx, noise, npz, picture, refusal, tar, write

from hpcfl.config.overrides import read
from hpcfl.data.build import Builder
from hpcfl.data.options import DataOptions
from hpcfl.data.readers import find_reader
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError

PICTURES = {f"{s}/{c}/0.png": picture(noise(4, 4, 3)) for s in ("train", "test") for c in "ab"}
LEAF = {
    "users": ["a"],
    "num_samples": [2],
    "user_data": {"a": {"x": [[1, 2], [3, 4]], "y": [0, 1]}},
}
BATCH = pickle.dumps({b"data": np.zeros((1, 3072), np.uint8), b"fine_labels": [3]}, protocol=4)
IDX = {
    "images-idx3-ubyte": idx(noise(2, 3, 3)),
    "labels-idx1-ubyte": gzip.compress(idx(np.arange(2))),
}
SAMPLES = {
    "idx": ("mnist", {f"{s}-{k}": v for s in ("train", "t10k") for k, v in IDX.items()}),
    "cifar": ("cifar100", {"train": BATCH, "test": BATCH}),
    "cifar binary": ("cifar100", dict.fromkeys(("train.bin", "test.bin"), bytes(3074))),
    "usps": ("usps", dict.fromkeys(("usps", "usps.t"), b"1 1:-1 2:0.5\n2 7:1\n")),
    "table": (None, {"t.csv": b'a;b;label\n1,5;2;"x"\n3;4e1;y\n5;6;x\n'}),
    "leaf": (None, {"t.json": json.dumps(LEAF).encode()}),
    "lists": (
        None,
        PICTURES | {f"d_{s}.txt": f"{s}/a/0.png 1\n".encode() for s in ("train", "test")},
    ),
    "images": (None, PICTURES),
}


def damaged(content, rng):
    content = bytearray(content)
    at = int(rng.integers(min(len(content), rng.choice([200, 10**9]))))
    kind = rng.integers(4)
    if kind == 0:
        return bytes(content[:at])
    content[at : at + (kind != 1)] = b"" if kind == 2 else rng.bytes(1)
    return bytes(content)


@pytest.mark.parametrize("kind", [*SAMPLES, "npz", "npy", "zip", "tar", "tgz"])
def test_a_damaged_file_gives_a_clean_error(kind, tmp_path):
    folder, rng = tmp_path / "data", np.random.default_rng(0)
    folder.mkdir()
    name, files = SAMPLES.get(kind, (None, {}))
    if kind == "npz":
        npz(folder)
    elif kind == "npy":
        shutil.unpack_archive(npz(tmp_path, y_test=np.array([0, 1, 2], object)), folder, "zip")
    elif kind == "zip":
        shutil.make_archive(folder / "a", "zip", write(tmp_path / "plain", PICTURES))
    elif not files:
        tar(folder / f"a.{kind}", PICTURES)
    files = files or {path.name: path.read_bytes() for path in folder.iterdir()}
    options = DataOptions(dataset=name or str(folder), root=str(folder))

    def load():
        reading = Reading(options, "source")
        Builder(find_reader(reading).read(), reading)

    write(folder, files)
    load()
    refused = 0
    for _ in range(120):
        victim = list(files)[rng.integers(len(files))]
        write(folder, {victim: damaged(files[victim], rng)})
        try:
            load()
        except InputError as error:
            refused += 1
            assert str(folder) in str(error)
        write(folder, {victim: files[victim]})
    assert refused > 10


def test_a_truncated_file_is_named(tmp_path):
    arrays = {"x": noise(50, 40), "y": np.arange(50) % 2}
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    for path in (
        tmp_path / "a.mat",
        tmp_path / "a.h5",
        npz(tmp_path),
        tar(tmp_path / "a.tgz", PICTURES),
    ):
        content = path.read_bytes()
        for length in (0, 30, len(content) // 2, len(content) - 9):
            path.write_bytes(content[:length])
            assert f"{path} is truncated or damaged" in refusal(path)


def test_a_damaged_config_gives_a_clean_error(tmp_path):
    content, rng = (
        b'rounds = 3\n[source]\ndataset = "a.npz"\n[model]\nname = "mlp"\n',
        np.random.default_rng(0),
    )
    refused = 0
    for _ in range(200):
        try:
            read(write(tmp_path, {"a.toml": damaged(content, rng)}) / "a.toml")
        except InputError as error:
            refused += 1
            assert "a.toml" in str(error)
    assert refused > 50
