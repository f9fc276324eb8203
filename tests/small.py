"""Small data sets, and runs on them that take a fraction of a second."""

import numpy as np
import torch

import hpcfl


def blobs(sizes=(9, 7, 4, 12), shape=(6,), classes=3, seed=0, test=30):
    """Arrays as in an .npz data set: one noisy pattern for each class."""
    rng = np.random.default_rng(seed)
    count = sum(sizes)
    y = rng.permutation(count + test) % classes
    x = rng.normal(size=(classes, *shape))[y] + rng.normal(size=(len(y), *shape))
    x = x.astype(np.float32)
    train = {"x_train": x[:count], "y_train": y[:count]}
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return {**train, "client_train": owners, "x_test": x[count:], "y_test": y[count:]}


def run(out, *overrides, **options):
    base = {
        "rounds": 2,
        "partition": {"scheme": "given"},
        "model": {"name": "mlp", "hidden": [8]},
        "client": {"batch_size": 4},
        "engine": {"threads": 1, "device": "cpu"},
    }
    return hpcfl.run(base, *overrides, out=out, **{"source": blobs(), **options})


def distance(first, second):
    """The largest difference between two sets of weights."""
    assert first.keys() == second.keys()
    return max(float((first[k].double() - second[k].double()).abs().max()) for k in first)


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
