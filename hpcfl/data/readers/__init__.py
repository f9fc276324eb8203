"""Find a data set's files and read them."""

import gzip
import io
import math
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from hpcfl.data.dataset import Arrays, Dataset
from hpcfl.data.names import NAMED_SETS
from hpcfl.data.options import Reading
from hpcfl.errors import InputError
from hpcfl.keys import generator
from hpcfl.options import suggest

_DAMAGE = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


@dataclass(frozen=True)
class Reader:
    """The files that a data set comes from, and how to read them."""

    name: str
    paths: list[Path]
    read: Callable[[], Dataset]
    resizes: bool = False

    @property
    def files(self) -> dict[str, Path]:
        return {str(number): path for number, path in enumerate(self.paths)}


def find_reader(reading: Reading) -> Reader:
    dataset, root, place = reading.options.dataset, reading.options.root, reading.place
    if dataset in ("digits", "digits-m"):
        return Reader(dataset, [], lambda: _read_digits(dataset))
    if dataset in NAMED_SETS:
        if root is None or not Path(root).exists():
            raise InputError(f"{place}.root: must be the folder with {dataset}, got {root!r}")
        return _find_mnist(Path(root)) if dataset == "mnist" else _find_mnist_m(Path(root))
    path = Path(dataset)
    if not path.is_file():
        raise InputError(
            f"{place}.dataset: {dataset} is no file or named set; {suggest(dataset, NAMED_SETS)}"
        )
    return Reader("npz", [path], lambda: _read_npz(path))


def _damaged(path: Path, error: object) -> InputError:
    return InputError(f"{path} is truncated or damaged ({error}); fetch or save it again")


def _read_npz(path: Path) -> Dataset:
    splits: dict[str, Arrays] = {}
    try:
        with np.load(path, allow_pickle=False) as archive:
            for key in archive.files:
                name, _, split = key.rpartition("_")
                if name and split in ("train", "validation", "test"):
                    splits.setdefault(split, {})[name] = archive[key]
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    for split in {"train", "test", *splits}:
        for name in "xy":
            if name not in splits.get(split, {}):
                raise InputError(f"{path} has no {name}_{split}; save it under that name")
    return Dataset(str(path), splits)


def _find_mnist(root: Path) -> Reader:
    files = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        for name, stem in (("x", "images-idx3-ubyte"), ("y", "labels-idx1-ubyte")):
            found = sorted(root.glob(f"{prefix}-{stem}*"))
            if not found:
                raise InputError(f"{root} has no {prefix}-{stem}.gz; put that file there")
            files[split, name] = found[0]

    def read() -> Dataset:
        splits: dict[str, Arrays] = {
            s: {n: _read_idx(files[s, n]) for n in "xy"} for s in ("train", "test")
        }
        return Dataset(str(root), splits, images=True)

    return Reader("mnist", list(files.values()), read)


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = path.read_bytes()
        if content[:2] == b"\x1f\x8b":
            content = gzip.decompress(content)
        if content[:3] != b"\0\0\x08":
            raise ValueError("not an idx file of bytes")
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return np.frombuffer(content, np.uint8, math.prod(shape), 4 + 4 * len(shape)).reshape(shape)
    except (*_DAMAGE, struct.error) as error:
        raise _damaged(path, error) from None


def _find_mnist_m(root: Path) -> Reader:
    path = root if root.is_file() else root / "mnist_m.tar.gz"
    if not path.is_file():
        raise InputError(f"{root} has no mnist_m.tar.gz; put that file there")

    def read() -> Dataset:
        try:
            with tarfile.open(path) as archive:
                content = {m.name: f.read() for m in archive if (f := archive.extractfile(m))}
            splits: dict[str, Arrays] = {}
            for split in ("train", "test"):
                listing = content[f"mnist_m/mnist_m_{split}_labels.txt"].decode().split()
                pictures = (content[f"mnist_m/mnist_m_{split}/{name}"] for name in listing[::2])
                x = np.stack([np.array(Image.open(io.BytesIO(p)).convert("RGB")) for p in pictures])
                splits[split] = {"x": x, "y": np.array(listing[1::2], np.int64)}
        except (*_DAMAGE, KeyError) as error:
            raise _damaged(path, error) from None
        return Dataset(str(path), splits)

    return Reader("mnist-m", [path], read)


def _read_digits(name: str) -> Dataset:
    """scikit-learn's 8x8 digits; `digits-m` blends them, at 16x16, with its two photographs."""
    from sklearn.datasets import load_digits, load_sample_images

    digits = load_digits()
    x = np.round(digits.images * 255 / 16).astype(np.uint8)
    if name == "digits-m":
        photographs, rng, blends = load_sample_images().images, generator(0, name), []
        for digit in x:
            photograph = photographs[rng.integers(len(photographs))]
            top, left = rng.integers(np.array(photograph.shape[:2]) - 16)
            large = np.array(Image.fromarray(digit).resize((16, 16), Image.Resampling.BILINEAR))
            patch = photograph[top : top + 16, left : left + 16].astype(np.int16)
            blends.append(np.abs(patch - large[..., None]).astype(np.uint8))
        x = np.stack(blends)
    test = np.arange(len(x)) % 5 == 4
    splits: dict[str, Arrays] = {
        split: {"x": x[rows], "y": digits.target[rows]}
        for split, rows in (("train", ~test), ("test", test))
    }
    return Dataset(name, splits)
