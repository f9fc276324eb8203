"""Give images the labels, owners and splits that tables have for them."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hpcfl.data.dataset import some
from hpcfl.data.readers.conventions import SPLITS, take_split, without_suffix
from hpcfl.data.readers.images import columns
from hpcfl.data.readers.images.index import ImageIndex
from hpcfl.data.readers.images.names import is_client, is_part, is_shared, steps_of
from hpcfl.data.readers.images.samples import Sample, note_unlabelled, unsplit_if_all_train
from hpcfl.data.readers.images.tables import ImageTable
from hpcfl.data.readers.tree import Tree
from hpcfl.data.reading import Reading
from hpcfl.data.words import key
from hpcfl.errors import InputError

_OTHER_SPLIT_COLUMNS = ("set", "subset", "data_set", "dataset", "partition", "usage", "phase")
_ONE_HOT = {"0": 0, "0.0": 0, "1": 1, "1.0": 1}
_FEWEST_PLACEHOLDERS = 4


@dataclass(frozen=True, slots=True)
class _Row:
    table: ImageTable
    number: int
    name: str
    image: str | None
    split: str | None
    """By the table's column."""

    @property
    def place(self) -> str:
        return self.table.where(self.number)


class _Facts(dict[str, tuple[str, _Row]]):
    """One value for each image, and the row that gave it."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def add(self, row: _Row, value: str) -> None:
        assert row.image
        earlier, source = self.setdefault(row.image, (value, row))
        if earlier != value:
            raise InputError(
                f"{row.place}: {row.image} has the {self._kind} {value}, and in {source.place} "
                f"the {self._kind} {earlier}; an image can have only one, so remove a row"
            )

    def values_of(self) -> dict[str, str]:
        return {image: value for image, (value, _) in self.items()}


class Labelling:
    """Tables are joined by image, so that one may hold the labels and another the owners."""

    def __init__(
        self, tree: Tree, tables: list[ImageTable], index: ImageIndex, reading: Reading
    ) -> None:
        self._tree, self._tables, self._index, self._reading = tree, tables, index, reading
        self._gaps = columns.gaps(reading)
        reading.use("missing")
        self._dropped: list[str] = []
        self._copies: set[str] = set()
        self._rows: dict[str, list[_Row]] = {}
        self._files = some([str(table.sheet.file) for table in tables], 3)
        self._names = [name for table in tables for name in table.sheet.names]
        columns.require_named_columns(self._names, self._files, reading)

    def samples(self) -> list[Sample]:
        """In the order of the rows."""
        labels, labelled = self._labels()
        splits, reading = self._splits(labels, labelled), self._reading
        several = len(labelled) > 1
        samples = [
            Sample(
                image,
                splits[image],
                text if reading.categorical else columns.as_number(text, row.place, reading),
                site=self._site(image, row.table.path if several else ""),
            )
            for image, (text, row) in labels.items()
            if image in splits
        ]
        self._refuse_placeholders(samples, labels)
        samples = self.with_tags(samples, ("client", "domain"))
        if self._copies:
            copies = sorted(self._copies)
            reading.note(f"{len(copies):,} copies of images are read once: {some(copies, 2)}")
        known = labels.keys() | self._copies
        note_unlabelled([name for name in self._index.pictures if name not in known], reading)
        return unsplit_if_all_train(samples)

    def with_tags(self, samples: list[Sample], roles: tuple[str, ...]) -> list[Sample]:
        for role in roles:
            samples = list(self._tagged(samples, role))
        if not samples:
            raise InputError(f"{self._files}: no row has both an image and a label; add some")
        if self._dropped:
            columns.note_dropped(len(self._dropped), self._dropped[0], self._reading)
        return samples

    def _drop(self, fault: str, remedy: str) -> None:
        columns.drop_or_refuse(fault, remedy, self._reading)
        self._dropped.append(fault)

    def _column(self, role: str, table: ImageTable) -> int | None:
        column = columns.find_column(role, table.sheet.names, table.sheet.file, self._reading)
        if column is not None and column not in table.columns:
            raise InputError(
                f"{table.sheet.file}: the column {table.sheet.names[column]} has several values "
                f"in a row; give each image one {role}"
            )
        return column

    def _split_column(self, table: ImageTable) -> int | None:
        if (column := self._column("split", table)) is not None:
            return column
        for column in table.columns:
            name = key(table.sheet.names[column])
            usual = name in _OTHER_SPLIT_COLUMNS and name not in columns.ignored(self._reading)
            if usual and all(cell.lower() in SPLITS for cell in table.cells(column)):
                return column
        return None

    def _rows_of(self, table: ImageTable) -> list[_Row]:
        if table.path not in self._rows:
            names = table.cells(table.images)
            splits: list[str | None] = [None] * len(names)
            if (column := self._split_column(table)) is not None:
                self._reading.note(f"the column {table.sheet.names[column]} gives the splits")
                cells = enumerate(table.cells(column))
                splits = [columns.as_split(c, table.where(k), self._reading) for k, c in cells]
            self._rows[table.path] = [
                _Row(table, k, name, self._image(table, k, name, split or table.split), split)
                for k, (name, split) in enumerate(zip(names, splits, strict=True))
            ]
        return self._rows[table.path]

    def _image(self, table: ImageTable, row: int, name: str, split: str | None) -> str | None:
        """Some downloads hold each image twice."""
        if not (found := self._index.find(name, table.path, split) if name else []):
            return None
        first, *others = found
        for other in others:
            apart = self._index.split_of(other) != self._index.split_of(first)
            if apart or self._tree[other].read() != self._tree[first].read():
                remedy = (
                    "name the table for its split, as in train_labels.csv"
                    if apart
                    else "remove one of them"
                )
                raise InputError(
                    f"{table.where(row)}: {name} fits both {first} and {other}; "
                    f"write the whole path in the table, or {remedy}"
                )
        self._copies.update(others)
        return first

    def _label_cells(self) -> list[tuple[ImageTable, str, list[str]]]:
        """Each table that has labels, where it has them, and those of its rows."""
        named = [(table, self._column("label", table)) for table in self._tables]
        found = [
            (t, f"the column {t.sheet.names[k]}", t.cells(k)) for t, k in named if k is not None
        ]
        if self._reading.options.label is None:
            rest = (table for table, column in named if column is None)
            # Beside a column that is named for labels, others must hold the same kind of thing.
            found += [(t, *guess) for t in rest if (guess := self._unnamed_labels(t, bool(found)))]
        if not found:
            raise columns.no_label_column(self._names, self._files, self._reading)
        return found

    def _unnamed_labels(
        self, table: ImageTable, named_elsewhere: bool
    ) -> tuple[str, list[str]] | None:
        names, left_out = table.sheet.names, columns.ignored(self._reading)
        taken = {table.images, self._split_column(table)}
        taken |= {self._column(role, table) for role in ("client", "domain")}
        rest = [
            k
            for k in table.columns
            if k not in taken and names[k] and key(names[k]) not in left_out
        ]
        if not table.sheet.has_header and len(rest) == 1:
            return f"column {names[rest[0]]}", table.cells(rest[0])
        if named_elsewhere or len(rest) < 2 or not self._reading.categorical:
            return None
        marks = np.array([[_ONE_HOT.get(cell, 2) for cell in table.cells(k)] for k in rest])
        if (marks.sum(0) != 1).any():
            return None
        classes = [names[k] for k in rest]
        return f"the one-hot columns {some(classes, 3)}", [classes[k] for k in marks.argmax(0)]

    def _labels(self) -> tuple[_Facts, list[ImageTable]]:
        labels, labelled, repeats = _Facts("label"), [], 0
        for table, source, cells in self._label_cells():
            rows = self._without_unlabelled_splits(self._rows_of(table), cells)
            for row in rows:
                if row.image is None:
                    self._drop(self._absence(row), "put it there")
                elif cells[row.number].lower() in self._gaps:
                    self._drop(f"{row.place}: {row.name} has no label", "fill it in")
                else:
                    repeats += row.image in labels and labels[row.image][1].table is table
                    labels.add(row, cells[row.number])
            if rows:
                labelled.append(table)
                self._reading.note(
                    f"the labels are {source} of {posixpath.basename(table.path)}, whose column "
                    f"{table.sheet.names[table.images] or table.images + 1} names the images"
                )
        if repeats:
            self._reading.note(f"{repeats:,} row(s) repeat an image and its label, and count once")
        return labels, labelled

    def _absence(self, row: _Row) -> str:
        fault = f"{row.place}: there is no image {row.name!r}"
        if elsewhere := self._index.anywhere(row.name):
            return f"{fault} in the folder that the row is for, only {elsewhere[0]}"
        return fault

    def _without_unlabelled_splits(self, rows: list[_Row], cells: list[str]) -> list[_Row]:
        """A test split whose labels are withheld has blanks or -1 throughout."""
        splits = [
            row.split or row.table.split or (row.image and self._index.split_of(row.image))
            for row in rows
        ]
        withheld = self._gaps | {"-1", "-1.0"}
        filled = {s for s, cell in zip(splits, cells, strict=True) if cell.lower() not in withheld}
        kept = filled | {"train", None}
        return [row for row, split in zip(rows, splits, strict=True) if split in kept]

    def _splits(self, labels: _Facts, labelled: list[ImageTable]) -> dict[str, str]:
        """By a column, the tables' names or the folders: first by one that divides the images."""
        by_column, by_table, by_list = (_Facts("split") for _ in range(3))
        paths = {table.path for table in labelled}
        for table in self._tables:
            if table.path in paths or self._split_column(table) is not None:
                for row in (row for row in self._rows_of(table) if row.image in labels):
                    if row.split:
                        by_column.add(row, row.split)
                    elif table.split:
                        by_table.add(row, table.split)
        by_folder = {image: s for image in labels if (s := self._index.split_of(image))}
        if not by_column and not by_table:
            for table in (table for table in self._tables if table.split):
                for row in (row for row in self._rows_of(table) if row.image in labels):
                    by_list.add(row, table.split or "")
        sources = [by_table.values_of(), by_list.values_of(), by_folder]
        sources.sort(key=lambda source: len(set(source.values())) < 2)
        splits: dict[str, str] = {}
        for source in reversed([by_column.values_of(), *sources]):
            splits |= source
        found, left = set(splits.values()), [image for image in labels if image not in splits]
        if "train" in found and len(found) > 1:
            for image in left:
                self._drop(f"{labels[image][1].place}: {image} is in no split", "give it one")
            return splits
        if left and found - {"train"}:
            self._reading.note(f"the {len(left):,} images of no named split are for training")
        return splits | dict.fromkeys(left, "train")

    def _refuse_placeholders(self, samples: list[Sample], labels: _Facts) -> None:
        """An example of an answer, under a name that does not give it away."""
        given: dict[str, list[str | float]] = {}
        for sample in (sample for sample in samples if not sample.site):
            given.setdefault(labels[sample.path][1].table.path, []).append(sample.label)
        constant = {path: values for path, values in given.items() if len(set(values)) == 1}
        for path, values in constant.items() if len(constant) < len(given) else ():
            if len(values) >= _FEWEST_PLACEHOLDERS:
                raise InputError(
                    f"{self._tree[path]} gives all its images the label {values[0]}, which looks "
                    "like a placeholder; remove the file, or if the labels are true, join the "
                    "tables into one with a column called split"
                )

    def _site(self, image: str, table: str) -> str:
        """A folder with a table of its own, or else a folder or table called `client_1` or so."""
        top, folder = self._index.top, posixpath.dirname(table)
        for step in steps_of(folder)[top:] if image.startswith(f"{folder}/") else ():
            if not (is_shared(step) or is_part(step)):
                return take_split(step)[0]
        steps = [*steps_of(posixpath.dirname(image))[top:], without_suffix(table.split("/")[-1])]
        return next(filter(is_client, (take_split(step)[0] for step in steps)), "")

    def _tagged(self, samples: list[Sample], role: str) -> Iterator[Sample]:
        """A test split may do without owners."""
        facts, images = _Facts(role), {sample.path for sample in samples}
        for table in self._tables:
            if (column := self._column(role, table)) is not None:
                self._reading.note(f"the column {table.sheet.names[column]} names the {role}s")
                for row, cell in zip(self._rows_of(table), table.cells(column), strict=True):
                    if row.image in images and cell.lower() not in self._gaps:
                        facts.add(row, cell)
        tagged = {sample.split for sample in samples if sample.path in facts}
        for sample in samples:
            if sample.path in facts:
                value = facts[sample.path][0]
                yield (
                    replace(sample, client=value)
                    if role == "client"
                    else replace(sample, domain=value)
                )
            elif sample.split in tagged or (facts and role == "domain"):
                self._drop(f"{self._files}: {sample.path} has no {role}", "give it one")
            else:
                yield sample


def note_disagreement(
    tables: list[ImageTable], samples: list[Sample], index: ImageIndex, reading: Reading
) -> None:
    """Where the folders are taken for classes, and a table sorts their images in another way."""
    classes = {sample.path: sample.label for sample in samples}
    for table in tables:
        found = [index.find(name, table.path, table.split) for name in table.cells(table.images)]
        folders = [classes.get(paths[0]) if len(paths) == 1 else None for paths in found]
        keys = {k: key(table.sheet.names[k]) for k in table.columns if k != table.images}
        usual = [k for k, name in keys.items() if name in columns.wanted("label", reading)]
        if keys and not any(_agree(folders, table.cells(k)) for k in usual or keys):
            reading.note(
                f"the folders are taken for the classes, though {table.path} names the images and "
                f"sorts them otherwise; if one of its columns "
                f"{some([table.sheet.names[k] for k in keys])} holds the labels, name it as "
                f"{reading.place}.label"
            )


def _agree(folders: list[str | float | None], cells: list[str]) -> bool:
    pairs = {pair for pair in zip(folders, cells, strict=True) if pair[0] is not None}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
