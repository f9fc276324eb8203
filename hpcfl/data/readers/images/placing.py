"""Give labelled images the splits and owners that tables, or the names of files, have for them."""

import posixpath
from collections.abc import Collection
from dataclasses import replace

from hpcfl.data.dataset import some
from hpcfl.data.readers.images import columns
from hpcfl.data.readers.images.names import is_part, is_shared, sites_named_by
from hpcfl.data.readers.images.rows import Facts, Rows
from hpcfl.data.readers.images.samples import Sample
from hpcfl.data.readers.images.tables import ImageTable
from hpcfl.errors import InputError


def splits_by_tables(
    rows: Rows, images: Collection[str], labelled: list[ImageTable]
) -> list[dict[str, str]]:
    """What a column says of these images, then what the tables' names say."""
    by_column, by_name = Facts("split"), Facts("split")
    paths = {table.path for table in labelled}
    for table in rows.tables:
        if (column := rows.split_column(table)) is not None:
            rows.reading.note(f"the column {table.sheet.names[column]} gives the splits")
        if table.path in paths or column is not None:
            for row in (row for row in rows.of(table) if row.image in images):
                if row.split:
                    by_column.add(row, row.split)
                elif table.split:
                    by_name.add(row, table.split)
    if by_column or by_name:
        return [by_column.values_of(), by_name.values_of()]
    for table in (table for table in rows.tables if table.split):
        for row in (row for row in rows.of(table) if row.image in images):
            by_name.add(row, table.split or "")
    if len(set(by_name.values_of().values())) > 1:
        lists = dict.fromkeys(row.table.path for _, row in by_name.values())
        rows.reading.note(f"the splits are those of {some(list(lists), 3)}")
    return [{}, by_name.values_of()]


def settle(rows: Rows, images: Collection[str], said: list[dict[str, str]]) -> dict[str, str]:
    """A column counts first. Of the tables' names and the folders, one that divides the images."""
    by_column, by_name = said
    by_folder = {image: split for image in images if (split := rows.index.split_of(image))}
    others = sorted([by_name, by_folder], key=lambda source: len(set(source.values())) < 2)
    splits = others[1] | others[0] | by_column
    found, left = set(splits.values()), [image for image in images if image not in splits]
    if "train" in found and len(found) > 1:
        for image in left:
            rows.drop(f"{rows.files}: {image} is in no split", "give it one")
        return splits
    if left and found - {"train"}:
        rows.reading.note(f"the {len(left):,} images of no named split are for training")
    return splits | dict.fromkeys(left, "train")


def with_owners(rows: Rows, samples: list[Sample], role: str) -> list[Sample]:
    """By the tables' column of clients or domains. A test split may do without owners."""
    facts, images = Facts(role), {sample.path for sample in samples}
    for table in rows.tables:
        if (column := rows.column(role, table)) is not None:
            rows.reading.note(f"the column {table.sheet.names[column]} names the {role}s")
            cells = columns.without_gaps(table.cells(column), rows.reading)
            for row, cell in zip(rows.of(table), cells, strict=True):
                if row.image in images and cell:
                    facts.add(row, cell)
    owned, kept = {sample.split for sample in samples if sample.path in facts}, []
    for sample in samples:
        if sample.path in facts:
            name = facts[sample.path][0]
            kept.append(
                replace(sample, client=name) if role == "client" else replace(sample, domain=name)
            )
        elif sample.split in owned or (facts and role == "domain"):
            rows.drop(f"{rows.files}: {sample.path} has no {role}", "give it one")
        else:
            kept.append(sample)
    if not kept:
        raise InputError(f"{rows.files}: no row has both an image and a label; add some")
    return kept


def with_folders_as_sites(samples: list[Sample]) -> list[Sample]:
    """Unless they are the classes, or the parts of a download."""
    # Each image stands under one name, so that only its folders tell it from the others.
    paths = [posixpath.join(posixpath.dirname(sample.path), "images") for sample in samples]
    sites = sites_named_by(set(paths))
    pairs = {(sites[p], sample.label) for p, sample in zip(paths, samples, strict=True) if sites[p]}
    names, labels = {site for site, _ in pairs}, {label for _, label in pairs}
    if len(pairs) == len(names) == len(labels) or any(is_part(n) or is_shared(n) for n in names):
        return samples
    return [replace(sample, site=sites[p]) for p, sample in zip(paths, samples, strict=True)]
