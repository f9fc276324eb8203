"""Give images the labels that tables have for them."""

import posixpath
from dataclasses import replace

import numpy as np

from hpcfl.data.dataset import some
from hpcfl.data.readers.images import columns, placing
from hpcfl.data.readers.images.names import sites_named_by
from hpcfl.data.readers.images.rows import Facts, Row, Rows
from hpcfl.data.readers.images.samples import (
    Sample,
    note_unlabelled,
    unsplit_if_all_train,
    wants_owners,
)
from hpcfl.data.readers.images.search import is_named_for_labels
from hpcfl.data.readers.images.tables import ImageTable
from hpcfl.data.readers.tables.sets import as_marks
from hpcfl.data.words import Words, key
from hpcfl.errors import InputError

_ONE_HOT = {"0": 0, "0.0": 0, "1": 1, "1.0": 1}
_WITHHELD = ("", "-1", "-1.0")
_FEWEST_PLACEHOLDERS = 4


def by_tables(rows: Rows, foldered: list[Sample]) -> list[Sample]:
    """In the order of the rows. `foldered` is how the folders alone would be read."""
    reading = rows.reading
    labels, labelled = _labels(rows)
    splits = placing.settle(rows, labels, placing.splits_by_tables(rows, labels, labelled))
    sites = sites_named_by([table.path for table in labelled])
    samples = [
        Sample(
            image,
            splits[image],
            columns.as_number(text, row.place, reading) if reading.needs_numbers else text,
            site=sites[row.table.path],
        )
        for image, (text, row) in labels.items()
        if image in splits
    ]
    _refuse_placeholders(samples, labels)
    for role in ("client", "domain"):
        samples = placing.with_owners(rows, samples, role)
    rows.note_dropped()
    if copies := sorted(rows.copies):
        reading.note(f"{len(copies):,} copies of images are read once: {some(copies, 2)}")
    known = labels.keys() | rows.copies
    note_unlabelled([name for name in rows.index.pictures if name not in known], reading)
    # The folders above the classes still say where an image belongs.
    places = {sample.path: sample for sample in foldered}
    if all(sample.path in places and not sample.domain for sample in samples):
        samples = [
            replace(s, domain=places[s.path].domain, site=s.site or places[s.path].site)
            for s in samples
        ]
    if wants_owners(reading) and not any(s.site or s.client or s.domain for s in samples):
        samples = placing.with_folders_as_sites(samples)
    return unsplit_if_all_train(samples)


def _labels(rows: Rows) -> tuple[Facts, list[ImageTable]]:
    labels, labelled, repeats = Facts("label"), [], 0
    for table, source, given in _label_cells(rows):
        cells = columns.without_gaps(given, rows.reading)
        own = _without_unlabelled_splits(rows, table, cells)
        if rows.reading.labels.kind == "sets":
            cells = [cell if written else "[]" for cell, written in zip(cells, given, strict=True)]
        for row in own:
            if row.image is None:
                rows.drop(_absence(rows, row), "put it there")
            elif not cells[row.number]:
                rows.drop(f"{row.place}: {row.name} has no label", "fill it in")
            else:
                repeats += row.image in labels and labels[row.image][1].table is table
                labels.add(row, cells[row.number])
        if own:
            labelled.append(table)
            rows.reading.note(
                f"the labels are {source} of {posixpath.basename(table.path)}, whose column "
                f"{table.sheet.names[table.images] or table.images + 1} names the images"
            )
    if repeats:
        rows.reading.note(f"{repeats:,} row(s) repeat an image and its label, and count once")
    return labels, labelled


def _label_cells(rows: Rows) -> list[tuple[ImageTable, str, list[str]]]:
    """Each table that has labels, where it has them, and those of its rows."""
    if isinstance(classes := rows.reading.options.label, list):
        return _class_columns(rows, classes)
    named = [(table, rows.column("label", table)) for table in rows.tables]
    found = [(t, f"the column {t.sheet.names[k]}", t.cells(k)) for t, k in named if k is not None]
    if rows.reading.options.label is None:
        rest = (table for table, column in named if column is None)
        # Beside a column that is named for labels, others must hold the same kind of thing.
        found += [(t, *guess) for t in rest if (guess := _unnamed_labels(rows, t, bool(found)))]
    if not found:
        raise columns.no_label_column(rows.names, rows.files, rows.reading)
    return found


def _class_columns(rows: Rows, classes: list[str | int]) -> list[tuple[ImageTable, str, list[str]]]:
    """As `_label_cells`, from a column of 0 and 1 for each class. A cell lists those with a 1."""
    found = []
    for table in rows.tables:
        slots = {key(table.sheet.names[k]): k for k in table.columns}
        if not all(key(name) in slots for name in classes):
            continue
        marks = []
        for name in classes:
            cells = columns.without_gaps(table.cells(slots[key(name)]), rows.reading)
            marks.append(own := as_marks(Words.of(np.array(cells))))
            if odd := [row for row in np.flatnonzero(own < 0).tolist() if cells[row]]:
                raise InputError(
                    f"{table.where(odd[0])}: {name} needs 0 or 1, got {cells[odd[0]]!r}; mend it, "
                    f"or add it to {rows.reading.place}.missing_values"
                )
        lists = [
            "null" if -1 in row else str(np.flatnonzero(row).tolist()) for row in np.stack(marks, 1)
        ]
        found.append((table, f"the columns {some(classes, 3)}", lists))
    if not found:
        raise InputError(f"{rows.files}: no table has all of {some(classes)}; join them")
    return found


def _unnamed_labels(
    rows: Rows, table: ImageTable, named_elsewhere: bool
) -> tuple[str, list[str]] | None:
    names, left_out = table.sheet.names, columns.ignored(rows.reading)
    taken = {table.images, rows.split_column(table)}
    taken |= {rows.column(role, table) for role in ("client", "domain")}
    rest = [k for k in table.columns if k not in taken and names[k]]
    rest = [k for k in rest if key(names[k]) not in left_out]
    if not table.sheet.has_header and len(rest) == 1:
        return f"column {names[rest[0]]}", table.cells(rest[0])
    if named_elsewhere or len(rest) < 2 or not rows.reading.categorical:
        return None
    marks = np.array([[_ONE_HOT.get(cell, 2) for cell in table.cells(k)] for k in rest])
    if (marks.sum(0) != 1).any():
        return None
    classes = [names[k] for k in rest]
    return f"the one-hot columns {some(classes, 3)}", [classes[k] for k in marks.argmax(0)]


def _absence(rows: Rows, row: Row) -> str:
    fault = f"{row.place}: there is no image {row.name!r}"
    if elsewhere := rows.index.anywhere(row.name):
        return f"{fault} in the folder that the row is for, only {elsewhere[0]}"
    return fault


def _without_unlabelled_splits(rows: Rows, table: ImageTable, cells: list[str]) -> list[Row]:
    """A test split whose labels are withheld has blanks or -1 throughout."""
    own = rows.of(table)
    splits = [r.split or table.split or (r.image and rows.index.split_of(r.image)) for r in own]
    filled = {split for split, cell in zip(splits, cells, strict=True) if cell not in _WITHHELD}
    kept = filled | {"train", None}
    return [row for row, split in zip(own, splits, strict=True) if split in kept]


def _refuse_placeholders(samples: list[Sample], labels: Facts) -> None:
    """An example of an answer, under a name that does not give it away."""
    given: dict[str, list[str | float]] = {}
    for sample in samples:
        given.setdefault(labels[sample.path][1].table.path, []).append(sample.label)
    # A client may well have only one class. Beside labels.csv, example.csv is no client.
    sites = {sample.site for sample in samples if sample.split == "train"} - {""}
    of_clients = len(sites) > 1 and len(set(map(is_named_for_labels, given))) == 1
    trusted = {labels[s.path][1].table.path for s in samples if of_clients and s.site in sites}
    constant = {file: values for file, values in given.items() if len(set(values)) == 1}
    for file, values in constant.items() if len(constant) < len(given) else ():
        if len(values) >= _FEWEST_PLACEHOLDERS and file not in trusted:
            raise InputError(
                f"{file} gives all its images the label {values[0]}, which looks like a "
                "placeholder; remove the file, or if the labels are true, join the tables into "
                "one with a column called split"
            )
