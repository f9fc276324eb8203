"""Apply a partition to a data set: find what its scheme goes by, and the clients' own tests."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from hpcfl.data.dataset import SITE, Dataset, some
from hpcfl.data.labels import Tag
from hpcfl.data.partitions import PartitionOptions
from hpcfl.data.reading import Reading
from hpcfl.data.schemes import assign, client_test_mask
from hpcfl.data.splits import Part
from hpcfl.data.spool import blocks
from hpcfl.data.words import Words, as_category, key, naturally
from hpcfl.errors import InputError
from hpcfl.options import suggest

_GOES_BY = {"given": ("client", SITE, "domain"), "domains": ("domain", SITE, "client")}


@dataclass(frozen=True)
class Deal:
    names: list[str] = field(default_factory=list)
    """Of the clients, where the data gives them any."""
    tag: Tag | None = None
    """The array that says whose any sample is, if there is one."""
    codes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Each client's value in that array, in order."""

    def owners(self, part: Part) -> np.ndarray:
        """-1 for a sample of no client."""
        if (codes := part.codes(self.tag)) is None:
            return np.full(len(part.rows), -1)
        return np.where(np.isin(codes, self.codes), self.codes.searchsorted(codes), -1)


def deal(
    parts: dict[str, Part],
    whole: Part,
    tags: Mapping[str, Tag],
    dataset: Dataset,
    reading: Reading,
    options: PartitionOptions,
) -> Deal:
    """Gives `train` its owners, and may add `client_test`. `whole` is `train` before any cut."""
    train, dealt = parts["train"], Deal()
    known = [name for name, tag in tags.items() if train.split in tag.codes]
    name = next((name for name in _GOES_BY.get(options.scheme, ["y"]) if name in known), "")
    by = train.codes(tags.get(name))
    if options.scheme == "column":
        by, words = _column(dataset, train, options)
        dealt = Deal(words)
    elif name != "y" and by is not None:
        _require_owners(name, tags[name], train, whole, dataset, options)
        each = options.in_effect().get("clients_per_domain", 1)
        names = tags[name].values[codes := np.unique(by)].astype(str).repeat(each).tolist()
        dealt = Deal(names, tags[name] if each == 1 else None, codes)
        if name != _GOES_BY[options.scheme][0]:
            source = "files or folders" if name == SITE else f"{name}s"
            reading.note(f"the clients are named by the data's {source}: {some(names, 5)}")
    if name != "client" and (
        "client" in known or (SITE in known and options.scheme not in _GOES_BY)
    ):
        reading.note(
            f'the data names its clients, and the scheme "{options.scheme}" deals the samples '
            'anew; to keep those clients, set partition.scheme = "given"'
        )
    owners = assign(options, len(train.rows), by, reading.notes, categories=bool(dealt.names))
    train = parts["train"] = replace(train, owners=owners)
    if options.test_share:
        held = client_test_mask(owners, options)
        parts["client_test"], parts["train"] = train[held], train[~held]
        if reading.options.label_noise:
            reading.note("under label_noise, the clients' own test samples have wrong labels too")
    elif dealt.tag and (testers := parts["test"].codes(dealt.tag)) is not None:
        test = replace(parts["test"], owners=(owners := dealt.owners(parts["test"])))
        if (owners < 0).all():
            kind = "domains" if name == "domain" else "clients"
            other = "belongs to no client" if name == SITE else f"has other {kind}"
            reading.note(f"the test split {other}, so clients are not tested singly")
        elif (owners < 0).any() and name == "client" and not options.skip_empty:
            strangers = dealt.tag.values[np.unique(testers[owners < 0])].tolist()
            raise InputError(
                f"{dataset.where(test.split, name)} names clients that have no training "
                f"samples: {some(strangers)}; give them some, or set partition.skip_empty = true"
            )
        else:
            parts["client_test"] = test[owners >= 0]
            if name == SITE and (owners < 0).any():
                reading.note("the test split is the common one together with the clients' own")
    return dealt


def _require_owners(
    name: str, tag: Tag, train: Part, whole: Part, dataset: Dataset, options: PartitionOptions
) -> None:
    """Client numbers such as 0, 1, 3 suggest that 2 is missing, unless it is a test client.

    Numbers far apart, such as 1001 and 2417, are just names.
    """
    codes = tag.codes[train.split]
    if (stray := np.count_nonzero(codes[train.rows] < 0)) > 0:
        raise InputError(
            f"{dataset.origin}: {stray:,} training samples are in a file that is named for no "
            "client; name it for one, or move it away"
        )
    if name == "domain" or options.skip_empty:
        return
    lost = np.setdiff1d(codes[whole.rows], codes[train.rows])
    empty, every = dataset.empty_clients or tag.values[lost].tolist(), tag.values[np.unique(codes)]
    if every.dtype.kind == "i" and every[0] in (0, 1) and every[-1] < 10 * len(every):
        empty = empty or np.setdiff1d(np.arange(every[0], every[-1]), tag.values).tolist()
    if empty:
        place = dataset.origin if name == SITE else dataset.where(train.split, name)
        raise InputError(
            f"{place} gives no samples to client{'s' * (len(empty) > 1)} {some(empty)}; "
            "give every client a sample, or set partition.skip_empty = true to go without them"
        )


def _column(
    dataset: Dataset, train: Part, options: PartitionOptions
) -> tuple[np.ndarray, list[str]]:
    """Each training sample's value, and if those stand for categories, their names in order."""
    x, columns = dataset.splits[train.split]["x"], dataset.columns
    if len(x.shape) != 2:
        raise InputError(
            f"partition.column: samples of shape {x.shape[1:]} have no columns; for images, name "
            'the column of their table as source.client, with partition.scheme = "given"'
        )
    names = [key(column.name) for column in columns] or [str(k + 1) for k in range(x.shape[1])]
    if (name := key(options.column)) not in names:
        raise InputError(
            f"partition.column: the features have no column {options.column}; "
            f'{suggest(name, names[:50])}. For a column of owners, set partition.scheme = "given"'
        )
    slot = names.index(name)
    values = np.concatenate([block[:, slot].copy() for _, block in blocks(x)])[train.rows]
    if not (columns and columns[slot].categorical):
        return values, []
    words = np.array([*map(as_category, columns[slot].words), "(missing)"])
    found = Words.of(Words(words, np.nan_to_num(values, nan=len(words) - 1).astype(np.int64)))
    order = sorted(range(len(found.distinct)), key=lambda k: naturally(found.distinct[k]))
    return np.argsort(order)[found.codes], found.distinct[order].tolist()
