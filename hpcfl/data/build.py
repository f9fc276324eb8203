"""From a data set as it was read to the shards of a store: choose, hold out, partition, write."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcfl.data import sampling
from hpcfl.data.conversion import for_torch, plan_samples, rotate
from hpcfl.data.dataset import TAGS, UNSPLIT, Dataset, some
from hpcfl.data.labels import tidy
from hpcfl.data.options import domain_name, listed
from hpcfl.data.partitions import PartitionOptions, assign, client_test_mask, refuse_empty_clients
from hpcfl.data.reading import Reading
from hpcfl.data.store import Fetch, write_split
from hpcfl.errors import InputError
from hpcfl.keys import generator

_TEST_SHARE = 0.2


@dataclass(frozen=True)
class Part:
    """The rows of one of the data set's splits that go into one of the store's."""

    split: str
    rows: np.ndarray
    owners: np.ndarray | None = None

    def __getitem__(self, mask: np.ndarray) -> "Part":
        return Part(self.split, self.rows[mask], None if self.owners is None else self.owners[mask])


class Builder:
    """Only the partition follows from the run's seed: all runs see the same held-out samples."""

    def __init__(self, dataset: Dataset, reading: Reading) -> None:
        dataset.check()
        categorical = reading.categorical
        self._dataset, self._reading, self._categorical = dataset, reading, categorical
        self._options, self._place, self._notes = reading.options, reading.place, reading.notes
        self._images, self._convert = plan_samples(dataset, reading)
        self._columns = {
            name: tidy(dataset, name, self._notes) for name in (*TAGS, *["y"] * categorical)
        }
        """Small arrays, by name and then by the data set's split."""
        self._parts = {s: Part(s, np.arange(len(a["x"]))) for s, a in dataset.splits.items()}
        self._angles: dict[str, np.ndarray] = {}
        self._stored = self._stored_arrays()

    def build(self, folder: Path, partition: PartitionOptions | None) -> dict[str, Any]:
        """Write the shards. Returns what the manifest says of them."""
        self._deal_rotations()
        domains = self._choose_domains()
        whole = self._settle_splits()
        classes = self._number_classes() if self._categorical else None
        self._distort(classes)
        if partition:
            self._partition(partition, whole)
        train = self._parts["train"]
        clients = 1 if train.owners is None else int(train.owners.max()) + 1
        shards = {}
        for name, part in sorted(self._parts.items()):
            rows, sizes = part.rows, np.array([len(part.rows)])
            if part.owners is not None:
                rows = rows[np.argsort(part.owners, kind="stable")]
                sizes = np.bincount(part.owners, minlength=clients)
            shards[name] = write_split(folder, name, self._fetchers(part.split), rows, sizes)
        fetchers = self._fetchers(train.split).items()
        return {
            "splits": shards,
            "images": self._images,
            "classes": classes,
            "domains": domains,
            "shapes": {name: fetch(train.rows[:1]).shape[1:] for name, fetch in fetchers},
            "notes": self._notes,
        }

    def _column(self, name: str, part: Part) -> np.ndarray | None:
        column = self._columns.get(name, {}).get(part.split)
        return None if column is None else column[part.rows]

    def _stored_arrays(self) -> set[str]:
        """The names of the arrays that reach the task."""
        dataset, names, text = self._dataset, set[str](), set[str]()
        shapes = {arrays["y"].shape[1:] or (1,) for arrays in dataset.splits.values()}
        if len(shapes) > 1 and not self._categorical:
            raise InputError(f"{dataset.origin}: y differs in shape between splits; save it alike")
        for split, arrays in dataset.splits.items():
            for name in sorted(arrays.keys() - {"client"}):
                place, is_text = dataset.where(split, name), arrays[name].dtype.kind in "US"
                if name == "offsets" or "/" in name:
                    raise InputError(f"{place} has a name that a store cannot hold; rename it")
                if name == "y" and is_text and not self._categorical:
                    raise InputError(f"{place} holds text, and the task needs numbers; convert it")
                (text if is_text and name != "y" else names).add(name)
        if left := sorted(text - {"domain"}):
            self._notes.append(f"arrays of text do not reach the task: {some(left)}")
        return names - text

    def _deal_rotations(self) -> None:
        angles, place = np.array(listed(self._options.rotations)), f"{self._place}.rotations"
        if not len(angles):
            return
        if not self._images or self._columns["domain"]:
            raise InputError(f"{place}: needs images that have no domains yet; remove it")
        names = np.array([domain_name(float(angle)) for angle in angles])
        for split, part in self._parts.items():
            dealt = generator(0, f"rotations/{split}").permutation(part.rows) % len(angles)
            self._angles[split], self._columns["domain"][split] = angles[dealt], names[dealt]

    def _choose_domains(self) -> list[str]:
        columns = self._columns["domain"]
        found = {str(name) for column in columns.values() for name in np.unique(column).tolist()}
        chosen = self._reading.choose(self._dataset.domains or sorted(found))
        if self._reading.chooses_domains:
            for split, part in self._parts.items():
                if split not in columns:
                    raise InputError(f"{self._dataset.where(split, 'domain')} is missing; add it")
                self._parts[split] = part[np.isin(columns[split].astype(str), chosen)]
            self._parts = {split: part for split, part in self._parts.items() if len(part.rows)}
        return chosen

    def _settle_splits(self) -> Part:
        """Make sure of `train` and `test`. Returns the training samples before any were cut."""
        parts, options, origin = self._parts, self._options, self._dataset.origin
        if unsplit := UNSPLIT in parts:
            parts["train"] = parts.pop(UNSPLIT)
        if "train" not in parts:
            raise InputError(
                f"{origin} has no training samples, only {some(list(parts))}; add some"
            )
        whole = parts["train"]
        if "validation" in parts and "test" not in parts and not options.test:
            parts["test"] = parts.pop("validation")
            self._notes.append("there is no test split, so the validation split serves as one")
        for name, share in (("test", options.test), ("validation", options.validation)):
            if share and name in parts:
                raise InputError(
                    f"{self._place}.{name}: {origin} has its own {name} split; remove it"
                )
        if unsplit or options.test:
            self._hold_out("test", options.test or _TEST_SHARE)
            if not options.test:
                self._notes.append(f"there is no test split, so {_TEST_SHARE:.0%} is held out")
        elif "test" not in parts:
            raise InputError(
                f"{origin} has no test split (x_test and y_test, or a test file or folder); "
                f"add one, or hold one out with {self._place}.test = {_TEST_SHARE}"
            )
        if options.validation:
            self._hold_out("validation", options.validation)
        return whole

    def _hold_out(self, name: str, share: float) -> None:
        train = self._parts["train"]
        y, count = self._column("y", train), round(share * len(train.rows))
        strata = np.zeros_like(train.rows) if y is None else np.unique(y, return_inverse=True)[1]
        if y is not None:
            self._require_classes(y, strata.max() + 1)
        kept = [column for tag in TAGS if (column := self._column(tag, train)) is not None]
        held = sampling.hold_out(strata, kept, count, generator(0, name))
        if not count or held.sum() < count:
            spare = f"only {held.sum()} can go without emptying a class or client"
            raise InputError(
                f"{self._place}.{name}: {share} of {len(held)} samples is {count}"
                + (f", and {spare}; lower it" if count else "; raise it")
            )
        self._parts[name], self._parts["train"] = train[held], train[~held]

    def _require_classes(self, y: np.ndarray, distinct: int) -> None:
        if y.dtype.kind == "f" and distinct > max(10, len(y) // 2):
            raise InputError(
                f"{self._dataset.origin}: {distinct} different labels for {len(y)} samples look "
                'like values, not classes; set task.name = "regression"'
            )

    def _number_classes(self) -> list[Any]:
        """Replace each label by its place among the sorted training labels, and return those."""
        labels, train = self._columns["y"], self._parts["train"]
        classes = np.unique(labels[train.split][train.rows])
        self._require_classes(labels[train.split][train.rows], len(classes))
        for name, part in self._parts.items():
            seen = np.isin(labels[part.split][part.rows], classes)
            if seen.all():
                continue
            if not (self._options.drop_unseen and seen.any()):
                row = part.rows[seen.argmin()]
                raise InputError(
                    f"{self._dataset.where(part.split, 'y')}, row {row} (from 0), has the label "
                    f"{labels[part.split][row]}, which no training sample has; add the class to "
                    f"the training data, or set {self._place}.drop_unseen = true"
                )
            self._notes.append(f"{(~seen).sum():,} {name} samples of unseen classes are dropped")
            self._parts[name] = part[seen]
        self._columns["y"] = {split: classes.searchsorted(y) for split, y in labels.items()}
        return classes.tolist()

    def _distort(self, classes: list[Any] | None) -> None:
        """Only the training samples: the test and validation splits stay balanced and clean."""
        options = self._options
        if options.long_tail == 1 and not options.label_noise:
            return
        if classes is None or len(classes) < 2:
            option = "label_noise" if options.label_noise else "long_tail"
            raise InputError(f"{self._place}.{option}: needs two classes or more; remove it")
        train = self._parts["train"]
        y = self._columns["y"][train.split]
        if options.long_tail > 1:
            kept = sampling.long_tail(y[train.rows], options.long_tail, generator(0, "long_tail"))
            train = self._parts["train"] = train[kept]
        rng = generator(0, "label_noise")
        y[train.rows] = sampling.add_noise(y[train.rows], len(classes), options.label_noise, rng)

    def _partition(self, options: PartitionOptions, whole: Part) -> None:
        train, test = self._parts["train"], self._parts["test"]
        tag = {"given": "client", "domains": "domain"}.get(options.scheme, "y")
        by, before = self._column(tag, train), self._column(tag, whole)
        if tag == "client" and by is not None and before is not None and not options.skip_empty:
            empty = self._dataset.empty_clients or np.setdiff1d(before, by).tolist()
            every = self._columns[tag][train.split]
            refuse_empty_clients(every, empty, self._dataset.where(train.split, tag))
        if tag != "client" and self._column("client", train) is not None:
            self._notes.append(
                f'the data names its clients, and the scheme "{options.scheme}" deals the samples '
                'anew; to keep those clients, set partition.scheme = "given"'
            )
        owners = assign(options, len(train.rows), by, self._notes)
        train = self._parts["train"] = replace(train, owners=owners)
        if options.test_share:
            held = client_test_mask(owners, options)
            self._parts["client_test"], self._parts["train"] = train[held], train[~held]
            if self._options.label_noise:
                self._notes.append(
                    "under label_noise, the clients' own test samples have wrong labels too"
                )
        elif tag == "client" or (tag == "domain" and options.clients_per_domain == 1):
            testers = self._column(tag, test)
            if by is not None and testers is not None:
                self._share_out_test(np.unique(by), testers, tag, options.skip_empty)

    def _share_out_test(self, names: np.ndarray, testers: np.ndarray, tag: str, skip: bool) -> None:
        test, known = self._parts["test"], np.isin(testers, names)
        if not known.any():
            self._notes.append(f"the test split has other {tag}s, so clients are not tested singly")
        elif known.all() or skip or tag == "domain":
            self._parts["client_test"] = replace(test, owners=names.searchsorted(testers))[known]
        else:
            raise InputError(
                f"{self._dataset.where(test.split, tag)} names clients that have no training "
                f"samples: {some(np.unique(testers[~known]).tolist())}; "
                "give them some, or set partition.skip_empty = true"
            )

    def _fetchers(self, split: str) -> dict[str, Fetch]:
        arrays = dict(self._dataset.splits[split])
        if self._categorical:
            arrays["y"] = self._columns["y"][split]

        def fetcher(name: str) -> Fetch:
            return lambda rows: for_torch(arrays[name][rows])

        def samples(rows: np.ndarray) -> np.ndarray:
            x = self._convert(arrays["x"][rows])
            return rotate(x, self._angles[split][rows]) if self._angles else x

        return {name: fetcher(name) for name in sorted(self._stored & arrays.keys())} | {
            "x": samples
        }
