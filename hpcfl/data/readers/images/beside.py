"""Tables beside folders that could be the classes."""

from dataclasses import replace

from hpcfl.data.dataset import UNSPLIT, some
from hpcfl.data.readers.conventions import take_split, without_suffix
from hpcfl.data.readers.images import columns, placing
from hpcfl.data.readers.images.names import sites_named_by
from hpcfl.data.readers.images.rows import Rows
from hpcfl.data.readers.images.samples import FOLDER, Sample, wants_owners
from hpcfl.data.readers.images.tables import ImageTable
from hpcfl.data.words import key
from hpcfl.errors import InputError

_Pairs = set[tuple[str | float, str]]


def tables_hold_the_labels(rows: Rows, samples: list[Sample]) -> bool:
    """True if each folder has its own table of labels. Other disagreements are the user's call."""
    place, classes = rows.reading.place, {sample.path: sample.label for sample in samples}
    labelled: dict[str, _Pairs] = {}
    doubts = []
    for table in rows.tables:
        folders = [classes.get(image or "") for image in _images(rows, table)]
        keys = {k: key(table.sheet.names[k]) for k in table.columns if k != table.images}
        keys = {k: name for k, name in keys.items() if name not in columns.ignored(rows.reading)}
        usual = [k for k, name in keys.items() if name in columns.wanted("label", rows.reading)]
        placed = {n for r in ("client", "domain", "split") for n in columns.wanted(r, rows.reading)}
        others = [k for k, name in keys.items() if name not in placed]
        found = [_pairs(folders, table.cells(k), rows) for k in usual or others]
        if usual:
            labelled[table.path] = min(found, key=len)
        if found and not any(map(_agree, found)):
            doubts.append(
                f"the folders are taken for the classes, though {table.path} names the images and "
                f"sorts them otherwise; if one of its columns "
                f"{some([table.sheet.names[k] for k in keys])} holds the labels, name it as "
                f"{place}.label"
            )
    crossing = [path for path, pairs in labelled.items() if _cut_across(pairs)]
    if crossing:
        table = next(table for table in rows.tables if table.path == crossing[0])
        name = next(n for n in table.sheet.names if key(n) in columns.wanted("label", rows.reading))
        raise InputError(
            f"{table.sheet.file}: the classes could be its column {name}, or the folders "
            f"{some(sorted(map(str, set(classes.values()))), 3)}, which sort the images otherwise; "
            f'set {place}.label = "{name}" or {place}.label = "{FOLDER}"'
        )
    one_folder_each = all(len({folder for folder, _ in own}) < 2 for own in labelled.values())
    if one_folder_each and _cut_across(set().union(*labelled.values())):
        rows.reading.note(
            "each folder has its own table of labels, so the folders are not taken for the "
            f'classes; if they are, set {place}.label = "{FOLDER}"'
        )
        return True
    for doubt in doubts:
        rows.reading.note(doubt)
    return False


def placed_by_tables(rows: Rows, samples: list[Sample]) -> list[Sample]:
    """With the splits that the folders do not give, and with owners if any are asked for."""
    reading = rows.reading
    if all(sample.split == UNSPLIT for sample in samples):
        samples = _with_splits(rows, samples)
    if wants_owners(reading) or reading.options.client is not None:
        samples = placing.with_owners(rows, samples, "client")
    has_owners = any(sample.domain or sample.site for sample in samples)
    if wants_owners(reading) and not (has_owners or reading.options.rotations):
        samples = _with_sites(rows, placing.with_owners(rows, samples, "domain"))
    rows.note_dropped()
    return samples


def _with_splits(rows: Rows, samples: list[Sample]) -> list[Sample]:
    """A share to hold out takes the place of the tables' test split, as it does of a test file."""
    reading, images = rows.reading, dict.fromkeys(sample.path for sample in samples)
    option = f"{reading.place}.test"
    if not (holding := [table for table in rows.tables if _holds_out(rows, table, images)]):
        return samples
    # `val_errors.csv` is no split, unless there is a table of the training images too.
    stems = [without_suffix(table.path).rpartition("/")[2] for table in holding]
    named = any(rows.split_column(t) is not None or t.split == "train" for t in rows.tables)
    if not named and all(take_split(stem)[0] for stem in stems):
        reading.note(f"{rows.files} is not taken for a split; if it is one, call it just test")
        return samples
    try:
        trial = Rows(rows.tree, rows.tables, rows.index, reading.aside())
        said = placing.splits_by_tables(trial, images, [])
    except InputError as error:
        reading.note(f"warning: the tables' splits are not used, because of this: {error}")
        return samples
    found = {split for source in said for split in source.values()}
    if reading.options.test and "test" in found:
        reading.note(f"{option} is set, so the splits of {rows.files} are not used")
        return samples
    if not found - {"train"}:
        return samples
    reading.use("missing")
    for note in trial.reading.notes:
        reading.note(note)
    reading.corrections.append("the splits that the tables give were not used")
    splits = placing.settle(rows, images, said)
    return [replace(s, split=splits[s.path]) for s in samples if s.path in splits]


def _holds_out(rows: Rows, table: ImageTable, images: dict[str, None]) -> bool:
    """Whether it may keep any of these images from training."""
    if rows.split_column(table) is not None:
        return True
    found = (rows.index.find(name, table.path, table.split) for name in table.cells(table.images))
    return table.split not in (None, "train") and any(p in images for own in found for p in own)


def _with_sites(rows: Rows, samples: list[Sample]) -> list[Sample]:
    """By the tables' names, if they divide the images, and otherwise than the classes do."""
    named, sites = sites_named_by([table.path for table in rows.tables]), dict[str, str]()
    for table in rows.tables:
        for image in filter(None, _images(rows, table)):
            if sites.setdefault(image, named[table.path]) != named[table.path]:
                return samples
    pairs = {(sample.label, sites[sample.path]) for sample in samples if sites.get(sample.path)}
    if _agree(pairs) or any(sample.client or sample.domain for sample in samples):
        return samples
    return [replace(sample, site=sites.get(sample.path, "")) for sample in samples]


def _images(rows: Rows, table: ImageTable) -> list[str | None]:
    """Of each row, if it fits just one."""
    found = (rows.index.find(name, table.path, table.split) for name in table.cells(table.images))
    return [paths[0] if len(paths) == 1 else None for paths in found]


def _pairs(folders: list[str | float | None], cells: list[str], rows: Rows) -> _Pairs:
    pairs = zip(folders, columns.without_gaps(cells, rows.reading.aside()), strict=True)
    return {(folder, cell) for folder, cell in pairs if folder is not None and cell}


def _agree(pairs: _Pairs) -> bool:
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _cut_across(pairs: _Pairs) -> bool:
    """Some folder has several labels, and some label several folders."""
    return len(pairs) > max(len({a for a, _ in pairs}), len({b for _, b in pairs}))
