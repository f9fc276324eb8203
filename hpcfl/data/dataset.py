"""A data set as it was read, before it is partitioned."""

from dataclasses import dataclass

import numpy as np

from hpcfl.errors import InputError

Arrays = dict[str, np.ndarray]


@dataclass
class Dataset:
    """Named arrays for each split. `client`, where present, holds each sample's owner."""

    origin: str
    splits: dict[str, Arrays]
    images: bool = False

    def check(self) -> None:
        for split, arrays in self.splits.items():
            for name, array in arrays.items():
                place = f"{self.origin}: {name}_{split}"
                if array.ndim == 0 or not len(array):
                    raise InputError(f"{place} is empty; it needs one row for each sample")
                if len(array) != len(arrays["x"]):
                    raise InputError(
                        f"{place} has {len(array)} rows but x_{split} has {len(arrays['x'])}; "
                        "every array needs one row for each sample"
                    )
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    row = np.argwhere(~np.isfinite(array))[0][0]
                    raise InputError(f"{place}, row {row}, is NaN or infinite; drop or fill it")

    def arrange_images(self) -> None:
        """Bring `x` to [samples, channels, height, width]."""
        for arrays in self.splits.values():
            x = arrays["x"]
            if x.ndim not in (3, 4):
                raise InputError(
                    f"{self.origin}: images need 3 or 4 axes, got shape {x.shape}; "
                    "reshape them, or set images = false"
                )
            if x.ndim == 3:
                arrays["x"] = x[:, None]
            elif x.shape[1] not in (1, 3) and x.shape[3] in (1, 3):
                arrays["x"] = x.transpose(0, 3, 1, 2)

    def number_classes(self) -> list[int | float | str]:
        """Replace each label by its place among the sorted training labels, and return those."""
        classes = np.unique(self.splits["train"]["y"])
        for split, arrays in self.splits.items():
            labels = arrays["y"].reshape(len(arrays["y"]), -1)
            if labels.shape[1] != 1:
                raise InputError(f"{self.origin}: y_{split} must hold one label for each sample")
            unseen = np.setdiff1d(labels, classes)
            if len(unseen):
                raise InputError(
                    f"{self.origin}: y_{split} has the label {unseen[0]}, which no training "
                    "sample has; drop those samples or add the class to the training data"
                )
            arrays["y"] = np.searchsorted(classes, labels[:, 0]).astype(np.int64)
        return classes.tolist()
