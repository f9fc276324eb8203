"""Build stores as a run would, and write the small files that they are built from."""

import io
import struct
import tarfile

import numpy as np
import pytest
from PIL import Image

from hpcfl.config.assembly import assemble
from hpcfl.data.options import DataOptions
from hpcfl.data.partitions import PartitionOptions
from hpcfl.data.prepare import prepare
from hpcfl.data.store import Store
from hpcfl.errors import InputError
from hpcfl.files import home


def build(dataset, partition=None, categorical=True, size=None, **options):
    options = {k: str(v) if k in ("root", "photos") else v for k, v in options.items()}
    data = DataOptions(dataset=str(dataset), **options)
    scheme = None if partition is None else PartitionOptions(**partition)
    return Store(prepare(data, scheme, categorical, "source", size))


def refusal(dataset, *arguments, **options):
    """The message, once it is known that nothing was left behind."""
    before = set(home().glob("stores/*"))
    with pytest.raises(InputError) as caught:
        build(dataset, *arguments, **options)
    assert set(home().glob("stores/*")) == before
    return str(caught.value)


def whole(store, split="train", name="x"):
    return store.splits[split].take(name, np.arange(len(store.splits[split])))


def labels(store, split="train"):
    return [store.classes[k] for k in whole(store, split, "y")]


def npz(folder, name="data.npz", save=np.savez, **changes):
    """Twelve training rows and three test rows of three classes. None removes an array."""
    arrays = {
        "x_train": np.arange(24.0).reshape(12, 2),
        "y_train": np.arange(12) % 3,
        "x_test": np.ones((3, 2)),
        "y_test": np.arange(3),
    }
    save(folder / name, **{k: v for k, v in (arrays | changes).items() if v is not None})
    return folder / name


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def picture(pixels, format="PNG", **options):
    content = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(content, format, **options)
    return content.getvalue()


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tar(path, files):
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def stores_of(source, **tables):
    """By place, as a run with this config would have them. One client, unless it says otherwise."""
    settings = {"source": source, "partition": {"clients": 1}} | tables
    for data in (source, tables.get("target", {})):
        data.update({"dataset": str(data["dataset"])} if data else {})
    return {k: Store(v) for k, v in assemble(settings, {}).prepare_stores().items()}
