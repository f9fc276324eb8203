"""Parquet with image files inside it, as Hugging Face publishes data sets."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hpcfl.data.dataset import SITE, UNSPLIT, Arrays, Dataset
from hpcfl.data.readers.images import columns
from hpcfl.data.readers.images.shards import Shard, image_bytes, label_name, read_schema, scan
from hpcfl.data.readers.pictures import read_pictures
from hpcfl.data.readers.sheets.parquet import open_parquet
from hpcfl.data.readers.tree import File
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError


@dataclass(frozen=True)
class _Images:
    """Some rows of each shard. Every pass reads them anew, a batch at a time."""

    parts: list[tuple[Shard, np.ndarray]]
    reading: Reading

    def __iter__(self) -> Iterator[File]:
        for shard, chosen in self.parts:
            with open_parquet(shard.file, self.reading, ()) as sheet:
                for block in sheet.blocks():
                    contents = image_bytes(block.columns[shard.images])
                    for row in np.flatnonzero(chosen[block.lines - 1]).tolist():
                        opener = partial(io.BytesIO, contents[row].as_py())
                        yield File(f"{shard.file}, row {block.lines[row]}", opener)


def holds_images(file: File) -> bool:
    return bool(read_schema(file).images)


def read_image_parquet(
    origin: str, files: list[tuple[str, str, File]], reading: Reading
) -> Dataset:
    """`files` has the split, the client that the file is named for or "", and the file."""
    schemas = [read_schema(file) for _, _, file in files]
    names = [name for schema in schemas for name in schema.names]
    columns.require_named_columns(names, origin, reading)
    label = label_name(origin, schemas, reading)
    shards = [scan(*e, schema, label, reading) for e, schema in zip(files, schemas, strict=True)]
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


def _labelled_parts(
    origin: str, shards: list[Shard], reading: Reading
) -> dict[str, list[tuple[Shard, np.ndarray]]]:
    """The rows to read, as a mask for each shard of each split."""
    every: dict[str, list[tuple[Shard, np.ndarray]]] = {}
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


def _small_arrays(parts: list[tuple[Shard, np.ndarray]], reading: Reading) -> Arrays:
    arrays: Arrays = {}
    for role in parts[0][0].tags:
        cells = np.concatenate([shard.tags[role][rows] for shard, rows in parts])
        arrays["y" if role == "label" else role] = cells
    if reading.needs_numbers:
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
