"""Give each training sample to a client."""

from typing import ClassVar, Literal

import numpy as np

from hpcfl.data.dataset import Arrays
from hpcfl.errors import InputError
from hpcfl.keys import generator
from hpcfl.options import Auto, BelowOne, Count, Options, Whole


class PartitionOptions(Options):
    scheme: Literal["iid", "classes", "given"] = "iid"
    """How the training samples are dealt to clients."""
    clients: Count = 10
    """The number of clients. `given` takes it from the data."""
    classes_per_client: Count = 2
    """For `classes`."""
    test_share: BelowOne = 0.0
    """The share of each client's samples that becomes its own test data."""
    seed: Whole | Auto = "auto"
    """`auto` is the run's seed."""

    needs: ClassVar = {"classes_per_client": ("scheme", "classes")}


def assign(train: Arrays, options: PartitionOptions, seed: int) -> np.ndarray:
    """Each sample's client, numbered from 0."""
    samples, rng = len(train["x"]), generator(seed, "partition")
    if options.scheme == "given":
        if "client" not in train:
            raise InputError("partition.scheme: given needs client_train in the data; add it")
        names, owners = np.unique(train["client"], return_inverse=True)
        if names.dtype.kind in "iu" and names[0] >= 0 and names[-1] - names[0] >= len(names):
            empty = np.setdiff1d(np.arange(names[0], names[0] + len(names)), names)[:10]
            raise InputError(
                f"client_train gives no samples to clients {empty.tolist()}; "
                "number the clients without gaps, or name them with text"
            )
        return owners
    if options.clients > samples:
        raise InputError(
            f"partition.clients: {options.clients} clients cannot share {samples} samples; lower it"
        )
    if options.scheme == "iid":
        return rng.permutation(samples) % options.clients
    return _by_classes(train["y"], options.clients, options.classes_per_client, rng)


def _by_classes(y: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    classes = np.unique(y)
    if not each <= len(classes) <= clients * each:
        raise InputError(
            f"partition.classes_per_client: {clients} clients of {each} classes cannot hold the "
            f"data's {len(classes)} classes; choose from "
            f"{-(-len(classes) // clients)} to {len(classes)}"
        )
    holders: list[list[int]] = [[] for _ in classes]
    held = np.zeros(len(classes))
    for client in range(clients):
        for index in np.argsort(held + rng.random(len(classes)))[:each]:
            holders[index].append(client)
            held[index] += 1
    owners = np.empty(len(y), np.int64)
    for label, group in zip(classes, holders, strict=True):
        rows = rng.permutation(np.flatnonzero(y == label))
        if len(rows) < len(group):
            raise InputError(
                f"partition.clients: class {label} has {len(rows)} samples for {len(group)} "
                "clients; lower clients or classes_per_client"
            )
        owners[rows] = np.resize(group, len(rows))
    return owners
