"""The files of predictions: those on a run's test splits, and the CSV of `hpcfl predict`."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpcfl.errors import InputError
from hpcfl.files import strict_json, write_whole
from hpcfl.runs.clients import for_cell, in_one_cell

_BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"
_COLUMNS = ("sample", "label", "prediction", "confidence")


@dataclass(frozen=True)
class Confusion:
    classes: list[Any]
    counts: np.ndarray
    """[pairs, 3]: the places of a label and of a prediction, and how many samples have both."""

    @property
    def samples(self) -> np.ndarray:
        """[classes]"""
        return np.bincount(self.counts[:, 0], self.counts[:, 2], len(self.classes)).astype(int)

    @property
    def accuracies(self) -> np.ndarray:
        """[classes]. NaN for one without a test sample."""
        right = self.counts[self.counts[:, 0] == self.counts[:, 1]]
        with np.errstate(invalid="ignore"):
            return np.bincount(right[:, 0], right[:, 2], len(self.classes)) / self.samples


def files_of(folder: Path, target: int | None) -> tuple[Path, Path]:
    """The predictions and the confusion matrix of the source, or of the target of this number."""
    suffix = "" if target is None else f"-{target}"
    return folder / f"test-predictions{suffix}.csv", folder / f"test-confusion{suffix}.json"


def is_foreign(path: Path) -> bool:
    """Whether something else has the name of one of those files."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        start = file.read(64).removeprefix(_BOM.encode())
    if path.suffix == ".csv":
        return start.splitlines()[:1] != [",".join(_COLUMNS).encode()]
    return not re.match(rb'\s*\{\s*"target":', start)


def write_tested(
    folder: Path,
    target: int | None,
    classes: list[Any],
    pairs: Mapping[tuple[int, int], int],
    outcomes: Sequence[Sequence[float]],
    name: str | None = None,
) -> None:
    """From a `Tally`. `name` is that of a further target."""
    samples_file, confusion_file = files_of(folder, target)
    if outcomes:
        cells, found = list(map(cell, classes)), enumerate(outcomes)
        rows = ((k, cells[int(y)], cells[int(guess)], share(p)) for k, (y, guess, p) in found)
        write_whole(samples_file, as_csv([_COLUMNS, *rows]))
    if pairs:
        counts = [(*pair, count) for pair, count in sorted(pairs.items())]
        accuracies = Confusion(classes, np.array(counts)).accuracies.tolist()
        table = {"target": name, "classes": classes, "accuracy": accuracies, "counts": counts}
        write_whole(confusion_file, strict_json(table) + "\n")


def copy_tested(parent: Path, folder: Path) -> None:
    """Those of the source, for a run that only fine-tunes."""
    for file, copy in zip(files_of(parent, None), files_of(folder, None), strict=True):
        if file.is_file():
            write_whole(copy, file.read_bytes())


def read_confusion(folder: Path, subject: str, name: str | None) -> Confusion | None:
    """`subject` is `source` or `target`. None if the run has saved none."""
    of_targets = sorted(folder.glob("test-confusion-*.json"))
    for file in [files_of(folder, None)[1]] if subject == "source" else of_targets:
        try:
            if (table := json.loads(file.read_bytes()))["target"] == name:
                found = Confusion(list(table["classes"]), np.array(table["counts"], int))
                counts = found.counts
                if (
                    counts[:, 2].min() < 0
                    or not np.isin(counts[:, :2], range(len(found.classes))).all()
                ):
                    raise ValueError("a count is of no class")
                return found
        except FileNotFoundError:
            continue
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{file} cannot be read ({error}); restore it") from None
    return None


def cell(value: Any) -> Any:
    """A label, which no spreadsheet takes for a formula, a date or another number."""
    if not isinstance(value, str):
        return value
    return in_one_cell(value) if value.startswith(("<", ">")) else for_cell(value)


def share(probability: float) -> str:
    return f"{probability:.6g}" if math.isfinite(probability) else ""


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Without a byte order mark, Excel does not take the file for UTF-8."""
    csv.writer(stream := io.StringIO(), lineterminator="\n").writerows(rows)
    return text if (text := stream.getvalue()).isascii() else _BOM + text
