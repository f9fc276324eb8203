"""Digits on photographs, after Ganin et al., JMLR 2016, and the two sets that need no download."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from hpcfl.data.dataset import Arrays, Dataset
from hpcfl.data.readers.folders import pictures_in
from hpcfl.data.readers.pictures import opened, pixels
from hpcfl.data.readers.tree import Tree
from hpcfl.errors import InputError
from hpcfl.keys import generator


def blend(digits: np.ndarray, photographs: Sequence[np.ndarray], purpose: str) -> np.ndarray:
    """|digit - patch| in each channel. Photographs and the result have their channels first."""
    rng, (height, width) = generator(0, purpose), digits.shape[1:]
    blends = np.empty((len(digits), 3, height, width), np.uint8)
    for row, digit in enumerate(digits):
        photograph = photographs[int(rng.integers(len(photographs)))]
        top, left = rng.integers(np.array(photograph.shape[1:]) - (height, width))
        patch = photograph[:, top : top + height, left : left + width]
        blends[row] = np.abs(patch.astype(np.int16) - digit)
    return blends


def blend_mnist(mnist: Dataset, tree: Tree, origin: str) -> Dataset:
    """Of the whole BSDS500, only the training photographs are used."""
    names, photographs = pictures_in(tree), []
    for name in [name for name in names if "images/train/" in name] or names:
        with opened(tree[name]) as image:
            photographs.append(pixels(image, grey=False))
        if min(photographs[-1].shape[1:]) <= max(mnist.splits["train"]["x"].shape[1:]):
            raise InputError(f"{tree[name]} is no larger than a digit; remove it")
    if not photographs:
        raise InputError(f"{origin} holds no photographs; name BSDS500's archive or folder")
    for split, arrays in mnist.splits.items():
        arrays["x"] = blend(arrays["x"][:], photographs, f"mnist-m/{split}")
    return mnist


def read_digits(name: str) -> Dataset:
    """scikit-learn's 8x8 digits; `digits-m` blends them, at 16x16, with its two photographs."""
    from sklearn.datasets import load_digits, load_sample_images

    digits = load_digits()
    x = np.round(digits.images * 255 / 16).astype(np.uint8)
    if name == "digits-m":
        large = [Image.fromarray(digit).resize((16, 16), Image.Resampling.BILINEAR) for digit in x]
        photographs = [photograph.transpose(2, 0, 1) for photograph in load_sample_images().images]
        x = blend(np.stack([np.asarray(digit) for digit in large]), photographs, name)
    test = np.arange(len(x)) % 5 == 4
    splits: dict[str, Arrays] = {
        split: {"x": x[rows], "y": digits.target[rows]}
        for split, rows in (("train", ~test), ("test", test))
    }
    return Dataset(name, splits, images=True)
