"""Turn a data set into a store, once."""

import hashlib
import io
import json
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpcfl.data.dataset import Dataset
from hpcfl.data.partitions import PartitionOptions, assign
from hpcfl.data.readers import find_reader
from hpcfl.data.store import FORMAT, write_split
from hpcfl.errors import InputError
from hpcfl.files import file_digest, home, write_json, write_whole
from hpcfl.keys import generator
from hpcfl.options import Auto, BelowOne, Options


class DataOptions(Options):
    dataset: str
    """A named set, or the path of a file."""
    root: str | None = None
    """The folder with a named set's files or archive."""
    images: bool | Auto = "auto"
    """Whether `x` holds images, which are scaled to 0-1 and fitted to the model's input."""
    validation: BelowOne = 0.0
    """The share of the training samples that is held out for validation."""


def prepare(
    data: DataOptions, partition: PartitionOptions | None, categorical: bool, place: str
) -> Path:
    """The folder of the store for these options, built if it is not there yet.

    A target has no partition. `categorical` says whether `y` holds classes or values.
    """
    reader = find_reader(data.dataset, data.root, place)
    recipe = {
        "format": FORMAT,
        "reader": reader.name,
        "files": [file_digest(path) for path in reader.files],
        "data": data.model_dump(exclude={"dataset", "root"}),
        "partition": partition.model_dump() if partition else None,
        "categorical": categorical,
    }
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    path = home() / "stores" / digest[:24]
    if not path.exists():
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
        draft.mkdir(parents=True)
        try:
            manifest = _build(draft, reader.read(), data, partition, categorical)
            write_json(draft / "manifest.json", {**recipe, **manifest})
            draft.rename(path)
        except OSError:
            if not path.exists():  # Otherwise another job has built the same store meanwhile.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return path


def save_arrays(arrays: Mapping[str, Any]) -> Path:
    """Keep arrays passed from Python as a file named by its content, which a config can name."""
    content = io.BytesIO()
    named: dict[str, Any] = {name: np.asarray(arrays[name]) for name in sorted(arrays)}
    np.savez(content, **named)
    path = home() / "arrays" / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:24]}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content.getvalue())
    return path


def _build(
    folder: Path,
    dataset: Dataset,
    data: DataOptions,
    partition: PartitionOptions | None,
    categorical: bool,
) -> dict[str, Any]:
    dataset.check()
    images = dataset.images if data.images == "auto" else data.images
    if images:
        dataset.arrange_images()
    classes = dataset.number_classes() if categorical else None
    shards = {}

    def write(split: str, origin: str, rows: np.ndarray, owners: np.ndarray | None = None) -> None:
        arrays = {k: v for k, v in dataset.splits[origin].items() if k != "client"}
        if owners is None:
            shards[split] = write_split(folder, split, arrays, rows, np.array([len(rows)]))
        else:
            order, sizes = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=clients)
            shards[split] = write_split(folder, split, arrays, rows[order], sizes)

    train, test = dataset.splits["train"], dataset.splits["test"]
    for split in dataset.splits.keys() - {"train"}:
        write(split, split, np.arange(len(dataset.splits[split]["x"])))
    rows = np.arange(len(train["x"]))
    if data.validation:
        held = generator(0, "validation").permutation(rows) < round(data.validation * len(rows))
        if held.all() or not held.any():
            raise InputError(f"validation = {data.validation} leaves a split empty; change it")
        write("validation", "train", rows[held])
        rows = rows[~held]
    if partition is None:
        write("train", "train", rows)
    else:
        seed = 0 if partition.seed == "auto" else partition.seed
        owners = assign({k: v[rows] for k, v in train.items()}, partition, seed)
        clients = owners.max() + 1
        held = np.zeros(len(rows), bool)
        if partition.test_share:
            rng = generator(seed, "client_test")
            for client in range(clients):
                own = rng.permutation(np.flatnonzero(owners == client))
                held[own[: min(round(partition.test_share * len(own)), len(own) - 1)]] = True
            write("client_test", "train", rows[held], owners[held])
        elif partition.scheme == "given" and "client" in test:
            testers = np.searchsorted(np.unique(train["client"][rows]), test["client"])
            write("client_test", "test", np.arange(len(testers)), testers)
        write("train", "train", rows[~held], owners[~held])
    shapes = {name: array.shape[1:] for name, array in train.items() if name != "client"}
    return {"splits": shards, "images": images, "classes": classes, "shapes": shapes}
