"""Find the images in a Parquet file, and read its other columns."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from hpcfl.data.dataset import some
from hpcfl.data.readers.images import columns
from hpcfl.data.readers.images.tables import is_simple
from hpcfl.data.readers.pictures import is_image
from hpcfl.data.readers.sheets.parquet import open_parquet
from hpcfl.data.readers.sheets.sheet import as_words
from hpcfl.data.readers.tree import File, guard
from hpcfl.data.reading import Reading
from hpcfl.data.words import Words, key, near_twins, plain
from hpcfl.errors import InputError

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_ROWS_TRIED = 16


@dataclass(frozen=True)
class Schema:
    names: list[str]
    images: list[int]
    simple: list[bool]
    classes: dict[int, list[str]]
    """The names that the numbers in a `ClassLabel` column stand for."""


@dataclass(frozen=True)
class Shard:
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


def image_bytes(column: pa.Array) -> pa.Array:
    """Hugging Face keeps each image as a struct of `bytes` and `path`."""
    if pa.types.is_struct(column.type):
        return column.flatten()[column.type.get_field_index("bytes")]
    return column


def _is_binary(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and field.type in _BINARY for field in kind)
    return kind in _BINARY


def read_schema(file: File) -> Schema:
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
                cells = filter(None, image_bytes(first[0]).to_pylist()) if first else iter(())
                if feature.get("_type") == "Image" or any(map(is_image, cells)):
                    images.append(number)
    simple = [is_simple(field.type) for field in schema]
    return Schema([name.strip() for name in schema.names], images, simple, classes)


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: facts for name, facts in features.items() if isinstance(facts, dict)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def label_name(origin: str, schemas: list[Schema], reading: Reading) -> str:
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


def _image_column(file: File, schema: Schema, reading: Reading) -> int:
    found = [k for k in schema.images if key(schema.names[k]) not in columns.ignored(reading)]
    if not found:
        raise InputError(f"{file} has no column of images to read; save all the files alike")
    if len(found) > 1:
        raise InputError(
            f"{file} has images in the columns {some([schema.names[k] for k in found])}; "
            f"leave all but one out with {reading.place}.ignore"
        )
    return found[0]


def scan(split: str, site: str, file: File, schema: Schema, label: str, reading: Reading) -> Shard:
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
            present.append(image_bytes(block.columns[images]).is_valid().to_numpy(False))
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
        classes = (
            schema.classes.get(column) if not reading.needs_numbers or role != "label" else None
        )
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
    return Shard(file, site, images, has_image, splits, tags, roles.get("label") in schema.classes)


def _as_text(cells: Words, classes: list[str] | None, place: str, reading: Reading) -> np.ndarray:
    words = columns.without_gaps(cells.distinct.tolist(), reading)
    words = ["" if classes and word == "-1" else word for word in words]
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
