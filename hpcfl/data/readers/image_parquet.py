"""Parquet with image files inside it, as Hugging Face publishes data sets."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from hpcfl.data.dataset import SITE, UNSPLIT, Arrays, Dataset, some
from hpcfl.data.readers.images import columns
from hpcfl.data.readers.images.tables import is_simple
from hpcfl.data.readers.pictures import is_image, read_pictures
from hpcfl.data.readers.sheets.parquet import open_parquet
from hpcfl.data.readers.sheets.sheet import as_words
from hpcfl.data.readers.tree import File, guard
from hpcfl.data.reading import Reading
from hpcfl.data.words import Words, key, near_twins, plain
from hpcfl.errors import InputError

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_ROWS_TRIED = 16


@dataclass(frozen=True)
class _Schema:
    names: list[str]
    images: list[int]
    simple: list[bool]
    classes: dict[int, list[str]]
    """The names that the numbers in a `ClassLabel` column stand for."""


@dataclass(frozen=True)
class _Shard:
    """All of a file but its images."""

    file: File
    site: str
    images: int
    """Their column."""
    present: np.ndarray
    splits: np.ndarray
    tags: dict[str, np.ndarray]
    """Text by role, empty where it is missing."""
    named_classes: bool


@dataclass(frozen=True)
class _Images:
    """Some rows of each shard. Every pass reads them anew, a batch at a time."""

    parts: list[tuple[_Shard, np.ndarray]]
    reading: Reading

    def __iter__(self) -> Iterator[File]:
        for shard, chosen in self.parts:
            with open_parquet(shard.file, self.reading, ()) as sheet:
                for block in sheet.blocks():
                    contents = _contents(block.columns[shard.images])
                    for row in np.flatnonzero(chosen[block.lines - 1]).tolist():
                        opener = partial(io.BytesIO, contents[row].as_py())
                        yield File(f"{shard.file}, row {block.lines[row]}", opener)


def holds_images(file: File) -> bool:
    return bool(_read_schema(file).images)


def read_image_parquet(
    origin: str, files: list[tuple[str, str, File]], reading: Reading
) -> Dataset:
    """`files` has the split, the client that the file is named for or "", and the file."""
    schemas = [_read_schema(file) for _, _, file in files]
    names = [name for schema in schemas for name in schema.names]
    columns.require_named_columns(names, origin, reading)
    reading.use("missing")
    label = _label_name(origin, schemas, reading)
    shards = [_scan(*e, schema, label, reading) for e, schema in zip(files, schemas, strict=True)]
    parts = _labelled_parts(origin, shards, reading)
    if UNSPLIT in parts and len(parts) > 1:
        raise InputError(
            f"{parts[UNSPLIT][0][0].file} is named for no split, and other files are; "
            "put train, validation or test in its name, or remove it"
        )
    if set(parts) == {"train"}:
        parts = {UNSPLIT: parts["train"]}
    splits = {split: _small_arrays(own, reading) for split, own in parts.items()}
    for split, own in parts.items() if any(shard.site for shard in shards) else ():
        sites, sizes = zip(*((shard.site, rows.sum()) for shard, rows in own), strict=True)
        splits[split][SITE] = np.repeat(sites, sizes)
    xs = read_pictures({split: _Images(own, reading) for split, own in parts.items()}, reading)
    return Dataset(origin, {s: {"x": xs[s], **arrays} for s, arrays in splits.items()}, images=True)


def _contents(column: pa.Array) -> pa.Array:
    """Hugging Face keeps each image as a struct of `bytes` and `path`."""
    if pa.types.is_struct(column.type):
        return column.flatten()[column.type.get_field_index("bytes")]
    return column


def _is_binary(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and field.type in _BINARY for field in kind)
    return kind in _BINARY


def _read_schema(file: File) -> _Schema:
    """Sound and other things are kept as bytes too, so some rows are looked at."""
    with guard(file, pa.ArrowException), file.open() as stream:
        content = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 18)
        schema, images, classes = content.schema_arrow, [], {}
        features = _features(schema)
        for number, field in enumerate(schema):
            feature = features.get(field.name, {})
            if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
                classes[number] = [plain(name) for name in feature["names"]]
            if _is_binary(field.type):
                batches = content.iter_batches(_ROWS_TRIED, columns=[field.name], use_threads=False)
                first = next(batches, None)
                cells = filter(None, _contents(first[0]).to_pylist()) if first else iter(())
                if feature.get("_type") == "Image" or any(map(is_image, cells)):
                    images.append(number)
    simple = [is_simple(field.type) for field in schema]
    return _Schema([name.strip() for name in schema.names], images, simple, classes)


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: facts for name, facts in features.items() if isinstance(facts, dict)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _label_name(origin: str, schemas: list[_Schema], reading: Reading) -> str:
    """The key of the column with a usual name, or else of the only one that lists its classes."""
    names = list(dict.fromkeys(name for schema in schemas for name in schema.names))
    if (column := columns.find_column("label", names, origin, reading)) is not None:
        return key(names[column])
    taken = columns.ignored(reading).union(
        *(columns.wanted(r, reading) for r in ("client", "domain", "split"))
    )
    listing = {key(schema.names[k]) for schema in schemas for k in schema.classes} - taken
    if len(listing) != 1 or reading.options.label is not None or not reading.categorical:
        raise columns.no_label_column(names, origin, reading)
    return listing.pop()


def _image_column(file: File, schema: _Schema, reading: Reading) -> int:
    found = [k for k in schema.images if key(schema.names[k]) not in columns.ignored(reading)]
    if not found:
        raise InputError(f"{file} has no column of images to read; save all the files alike")
    if len(found) > 1:
        raise InputError(
            f"{file} has images in the columns {some([schema.names[k] for k in found])}; "
            f"leave all but one out with {reading.place}.ignore"
        )
    return found[0]


def _scan(
    split: str, site: str, file: File, schema: _Schema, label: str, reading: Reading
) -> _Shard:
    images, keys = _image_column(file, schema, reading), [key(name) for name in schema.names]
    found = {
        r: columns.find_column(r, schema.names, file, reading)
        for r in ("client", "domain", "split")
    }
    found = {"label": keys.index(label) if label in keys else None, **found}
    roles = {role: column for role, column in found.items() if column is not None}
    for role, column in roles.items():
        if not schema.simple[column]:
            raise InputError(
                f"{file}: the column {schema.names[column]} does not hold one {role} for each "
                "image; name another, or save it as numbers or text"
            )
        reading.note(f"the column {schema.names[column]} gives each image's {role}")
    present, pieces = [np.zeros(0, bool)], {role: list[Words]() for role in roles}
    with open_parquet(file, reading, ()) as sheet:
        for block in sheet.blocks():
            present.append(_contents(block.columns[images]).is_valid().to_numpy(False))
            for role, column in roles.items():
                pieces[role].append(as_words(block.columns[column]))
    has_image, tags = np.concatenate(present), {}
    if len(has_image) and not has_image.any():
        raise InputError(
            f"{file}: the column {schema.names[images]} has no images in it, at most their paths; "
            "save it with the images embedded, or put a table of the paths beside the images"
        )
    for role, column in roles.items() if len(has_image) else ():
        place = f"{file}, column {schema.names[column]}"
        classes = schema.classes.get(column) if reading.categorical or role != "label" else None
        tags[role] = _as_text(Words.join(pieces[role]), classes, place, reading)
    splits = np.full(len(has_image), split)
    if "split" in tags:
        cells = Words.of(tags.pop("split"))
        named = [
            columns.as_split(cell, f"{file}, column split", reading)
            for cell in cells.distinct.tolist()
        ]
        splits = np.array(named)[cells.codes]
    tags.setdefault("label", np.full(len(has_image), ""))
    return _Shard(file, site, images, has_image, splits, tags, roles.get("label") in schema.classes)


def _as_text(cells: Words, classes: list[str] | None, place: str, reading: Reading) -> np.ndarray:
    gaps = columns.gaps(reading) | ({"-1"} if classes else set())
    words = ["" if word.lower() in gaps else word for word in cells.distinct.tolist()]
    if classes:
        names = {str(number): name for number, name in enumerate(classes)} | {"": ""}
        if odd := [word for word in words if word not in names]:
            raise InputError(
                f"{place}: has the value {odd[0]}, and names only {len(classes)} classes; "
                "fetch or save the file again"
            )
        # ImageNet has two classes called crane.
        if len(set(classes)) < len(classes) or "" in classes or near_twins(classes):
            reading.note("some classes have the same name, so all keep their numbers")
        else:
            words = [names[word] for word in words]
    return np.array(words)[cells.codes]


def _labelled_parts(
    origin: str, shards: list[_Shard], reading: Reading
) -> dict[str, list[tuple[_Shard, np.ndarray]]]:
    """The rows to read, as a mask for each shard of each split."""
    every: dict[str, list[tuple[_Shard, np.ndarray]]] = {}
    for shard in shards:
        for split in np.unique(shard.splits).tolist():
            every.setdefault(split, []).append((shard, shard.splits == split))
    parts, faults, dropped = {}, [], 0
    for split, own in every.items():
        if all(np.isin(shard.tags["label"][rows], ("", "-1")).all() for shard, rows in own):
            count = sum(rows.sum() for _, rows in own)
            reading.note(
                f"the {count:,} images of the {split} split have no labels, and are skipped"
            )
            continue
        # A test split may do without owners.
        roles = {
            r for shard, rows in own for r, cells in shard.tags.items() if (cells[rows] != "").any()
        }
        kept = []
        for shard, rows in own:
            tags = {role: shard.tags.get(role, np.full(len(rows), "")) for role in sorted(roles)}
            for what, has in {
                "image": shard.present,
                **{r: c != "" for r, c in tags.items()},
            }.items():
                if (lacking := rows & ~has).any():
                    faults.append(f"{shard.file}, row {lacking.argmax() + 1}: there is no {what}")
                    columns.drop_or_refuse(faults[-1], "fill it in", reading)
                    dropped += lacking.sum()
                    rows &= has
            if rows.any():
                kept.append((replace(shard, tags=tags), rows))
        if kept:
            parts[split] = kept
    if not parts:
        raise InputError(
            f"{origin}: no row has both an image and a label; fetch the training files"
        )
    if faults:
        columns.note_dropped(dropped, faults[0], reading)
    kinds = {shard.named_classes: shard.file for own in parts.values() for shard, _ in own}
    if len(kinds) > 1 and reading.categorical:
        raise InputError(
            f"{kinds[True]} names its classes, and {kinds[False]} does not; save them alike"
        )
    return parts


def _small_arrays(parts: list[tuple[_Shard, np.ndarray]], reading: Reading) -> Arrays:
    arrays: Arrays = {}
    for role in parts[0][0].tags:
        cells = np.concatenate([shard.tags[role][rows] for shard, rows in parts])
        arrays["y" if role == "label" else role] = cells
    if not reading.categorical:
        arrays["y"] = np.array(
            [
                columns.as_number(
                    shard.tags["label"][row].item(), f"{shard.file}, row {row + 1}", reading
                )
                for shard, rows in parts
                for row in np.flatnonzero(rows)
            ]
        )
    return arrays
