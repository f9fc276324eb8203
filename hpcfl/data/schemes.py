"""Give each training sample to a client."""

import numpy as np

from hpcfl.data.partitions import DRAWN, PartitionOptions
from hpcfl.data.sampling import ranks
from hpcfl.errors import InputError
from hpcfl.keys import generator

_MOST_PAIRS = 50_000_000


def assign(
    options: PartitionOptions,
    samples: int,
    by: np.ndarray | None,
    notes: list[str],
    categories: bool = False,
) -> np.ndarray:
    """Each sample's client, numbered from 0. No client is empty.

    `by` holds what the scheme goes by: the samples' owners, domains or numbered classes, or the
    values of a column, which may be `categories`.
    """
    rng, clients = generator(options.number, "partition"), options.clients
    least = options.in_effect().get("min_size", 1)
    if options.scheme in DRAWN and clients * least > samples:
        each = f" of at least {least} samples (partition.min_size)" if least > 1 else ""
        raise InputError(
            f"partition.clients: {clients} clients{each} cannot share {samples} samples; lower it"
        )
    if options.scheme == "iid":
        return rng.permutation(samples) % clients
    if options.scheme in ("quantity", "lognormal"):
        if options.scheme == "quantity":
            logs = _log_gammas(options.alpha, clients, rng)
        else:
            logs = options.sigma * rng.standard_normal(clients)
        sizes = least + _counts(samples - clients * least, logs, rng)
        return rng.permutation(np.repeat(np.arange(clients), sizes))
    if by is None:
        lack = {
            "given": "each sample's owner; add client_train or a client column to the data",
            "domains": "domains; use a folder for each, a domain column or source.rotations",
        }.get(options.scheme, "classes, and the task has none; choose iid, quantity or given")
        raise InputError(f"partition.scheme: {options.scheme} needs {lack}")
    if options.scheme == "given":
        return np.unique(by, return_inverse=True)[1]
    if options.scheme == "column":
        return _by_values(by, clients, categories, notes)
    if options.scheme == "dirichlet-equal":
        return _by_equal_dirichlet(by, clients, options.alpha, rng)
    if options.scheme == "domains":
        return _by_domains(by, options.clients_per_domain, rng)
    if options.scheme == "classes":
        return _by_classes(by, clients, options.classes_per_client, rng)
    if options.scheme == "shards":
        return _by_shards(by, clients, options.shards_per_client, rng)
    return _top_up(_by_dirichlet(by, clients, options.alpha, rng), by, clients, least, rng, notes)


def client_test_mask(owners: np.ndarray, options: PartitionOptions) -> np.ndarray:
    """The samples that clients keep for testing. Each still trains on at least one."""
    sizes = np.bincount(owners)
    counts = np.minimum(np.round(options.test_share * sizes), sizes - 1)
    if not counts.any():
        raise InputError(
            f"partition.test_share: {options.test_share} of at most {sizes.max()} samples leaves "
            "no client a test sample; raise it, or use fewer clients"
        )
    return ranks(owners, generator(options.number, "client_test")) < counts[owners]


def _shuffled_classes(y: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The rows of each class that has any."""
    shuffle, sizes = rng.permutation(len(y)), np.bincount(y)
    return np.split(shuffle[np.argsort(y[shuffle], kind="stable")], sizes[sizes > 0].cumsum()[:-1])


def _log_gammas(alpha: float, shape: int | tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """The logarithms of Gamma(alpha) draws. Shares in proportion to the draws are Dirichlet."""
    # Gamma(a) is Gamma(a + 1) * U ** (1 / a). In logs, a tiny alpha cannot underflow to all zeros.
    logs = np.log(rng.standard_gamma(alpha + 1, shape))
    return logs - rng.standard_exponential(shape) / max(alpha, 1e-300)


def _counts(total: int, logs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whole numbers that sum to `total`, each within one of a share in proportion to exp(logs)."""
    bounds = np.exp(logs - logs.max()).cumsum()
    cuts = np.floor(bounds / bounds[-1] * total + rng.random()).astype(np.int64)
    return np.diff(cuts.clip(max=total), prepend=0)


def _by_dirichlet(
    y: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """Each class is split over the clients by its own draw."""
    owners = np.empty(len(y), np.int64)
    for rows in _shuffled_classes(y, rng):
        counts = _counts(len(rows), _log_gammas(alpha, clients, rng), rng)
        owners[rows] = np.repeat(np.arange(clients), counts)
    return owners


def _by_equal_dirichlet(
    y: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """Each client draws its own mix of classes, and fills an equal share by it.

    A class that is asked for more than it has is shared out at random. The clients then draw what
    they lack from the classes that are left, so each turn but the last uses up a class.
    """
    classes = _shuffled_classes(y, rng)
    if clients * len(classes) > _MOST_PAIRS:
        raise InputError(
            f"partition.clients: dirichlet-equal takes at most {_MOST_PAIRS:,} clients times "
            f"classes; lower it to {_MOST_PAIRS // len(classes):,}, or choose dirichlet"
        )
    logs, owners = _log_gammas(alpha, (clients, len(classes)), rng), np.empty(len(y), np.int64)
    lack = np.bincount(np.arange(len(y)) % clients)
    while len(needy := np.flatnonzero(lack)):
        left = [k for k, rows in enumerate(classes) if len(rows)]
        mixes = logs[needy][:, left]
        mixes = np.exp(mixes - mixes.max(1, keepdims=True))
        asked = rng.multinomial(lack[needy], mixes / mixes.sum(1, keepdims=True))
        for k, counts in zip(left, asked.T, strict=True):
            takers = rng.permutation(np.repeat(needy, counts))[: len(classes[k])]
            owners[classes[k][: len(takers)]], classes[k] = takers, classes[k][len(takers) :]
            np.subtract.at(lack, takers, 1)
    return owners


def _by_values(values: np.ndarray, clients: int, categories: bool, notes: list[str]) -> np.ndarray:
    """A client for each value, or for each of some ranges that hold about as many samples."""
    distinct, places, sizes = np.unique(values, return_inverse=True, return_counts=True)
    if not categories and len(distinct) > clients:
        middles = sizes.cumsum() - sizes / 2  # Equal values stay together. Missing ones come last.
        places = np.unique(middles * clients // len(values), return_inverse=True)[1][places]
    if (made := places.max() + 1) != clients:
        notes.append(f"the column's values give {made:,} clients, whatever partition.clients is")
    return places


def _top_up(
    owners: np.ndarray,
    y: np.ndarray,
    clients: int,
    least: int,
    rng: np.random.Generator,
    notes: list[str],
) -> np.ndarray:
    """Fill small clients from the others' surplus: drawing again might never end."""
    lack = (least - np.bincount(owners, minlength=clients)).clip(min=0)
    if needy := np.count_nonzero(lack):
        moved = rng.permutation(np.flatnonzero(ranks(owners, rng) >= least))[: lack.sum()]
        takers = rng.permutation(clients)
        # In order of class, so that a client is filled from few classes and stays skewed.
        owners[moved[np.argsort(y[moved], kind="stable")]] = np.repeat(takers, lack[takers])
        notes.append(f"{len(moved):,} samples were moved to bring {needy:,} clients up to {least}")
    return owners


def _by_classes(y: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """Each client in turn takes the classes with the fewest holders."""
    classes = _shuffled_classes(y, rng)
    if not each <= len(classes) <= clients * each:
        raise InputError(
            f"partition.classes_per_client: {clients} clients of {each} classes cannot hold the "
            f"data's {len(classes)} classes; choose from "
            f"{-(-len(classes) // clients)} to {len(classes)}"
        )
    holders: list[list[int]] = [[] for _ in classes]
    held = np.zeros(len(classes))
    for client in range(clients):
        for index in (held + rng.random(len(classes))).argsort()[:each].tolist():
            holders[index].append(client)
            if len(holders[index]) > len(classes[index]):
                raise InputError(
                    f"partition.clients: the classes are too small to give {clients} clients "
                    f"{each} each; lower clients or classes_per_client"
                )
            held[index] += 1 if len(holders[index]) < len(classes[index]) else clients
    owners = np.empty(len(y), np.int64)
    for rows, group in zip(classes, holders, strict=True):
        owners[rows] = np.resize(group, len(rows))
    return owners


def _by_shards(y: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """McMahan et al., AISTATS 2017: sort by class, cut into equal pieces, deal those at random."""
    pieces = clients * each
    if pieces > len(y):
        raise InputError(
            f"partition.shards_per_client: {len(y)} samples cannot be cut into {pieces} pieces; "
            "lower it or partition.clients"
        )
    owners, order = np.empty(len(y), np.int64), np.concatenate(_shuffled_classes(y, rng))
    owners[order] = (rng.permutation(pieces) // each)[np.arange(len(y)) * pieces // len(y)]
    return owners


def _by_domains(domains: np.ndarray, each: int, rng: np.random.Generator) -> np.ndarray:
    names, numbers, sizes = np.unique(domains, return_inverse=True, return_counts=True)
    if sizes.min() < each:
        raise InputError(
            f"partition.clients_per_domain: {each} clients cannot share the {sizes.min()} samples "
            f"of the domain {names[sizes.argmin()]}; lower it"
        )
    return numbers * each + ranks(numbers, rng) % each
