"""Files of named arrays: .npz, .npy, .mat and HDF5."""

import functools
import math
import re
import tokenize
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import h5py
import numpy as np
from numpy.lib import format as npy

from hpcfl.data.dataset import UNSPLIT, Arrays, Dataset, some
from hpcfl.data.objects import without_objects
from hpcfl.data.options import listed
from hpcfl.data.readers import pickles
from hpcfl.data.readers.conventions import ROLES, take_split
from hpcfl.data.readers.pile import Pile
from hpcfl.data.readers.tree import File, Tree, guard, open_archive, require_room
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Rows, Spool, blocks, row_bytes, spans
from hpcfl.data.text.strings import with_texts
from hpcfl.data.words import key
from hpcfl.errors import InputError
from hpcfl.options import suggest


def assign_roles(names: Collection[str], reading: Reading, origin: object) -> dict[str, str]:
    """{name in the store: name in the file}, for one split's arrays."""
    ignored = {key(name) for name in listed(reading.options.ignore)}
    rest, roles = [name for name in names if key(name) not in ignored], {}
    if ignored and ignored <= set(map(key, names)):
        reading.use("ignore")
    named = {"y": ("label", reading.options.label), "client": ("client", reading.options.client)}
    if reading.corpus:
        named["x"] = ("text", reading.options.text)
    for role in ("y", "client", "domain", "x"):
        option, given = named.get(role, ("", None))
        usual = [key(given)] if given not in (None, "") else [role, *ROLES[role]]
        if role == "x" and given is None and reading.text:
            usual.insert(0, key(reading.text))
        if found := [name for word in usual for name in rest if key(name) == word]:
            roles[role] = found[0]
            rest.remove(found[0])
            if option:
                reading.use(option)
        elif given not in (None, "") and role in ("x", "y"):
            raise InputError(
                f"{reading.place}.{option}: {origin} has no {given}; {suggest(str(given), rest)}"
            )
    return {name: name for name in rest} | roles


def gather(origin: str, loaders: Mapping[str, Callable[[], Rows]], reading: Reading) -> Dataset:
    """Sort arrays into splits by their names. Beside split arrays, the others are not read."""
    found: dict[str, dict[str, str]] = {}
    for full in loaders:
        name, split = take_split(full)
        names = found.setdefault(split or UNSPLIT, {})
        if (twin := names.setdefault(name or "x", full)) != full:
            raise InputError(f"{origin} has both {twin} and {full}; keep one")
    if len(found) > 1:
        found.pop(UNSPLIT, None)
    splits: dict[str, Arrays] = {}
    for split, names in (found or {UNSPLIT: {}}).items():
        roles = assign_roles(names, reading, origin)
        for role in sorted(_needed(reading) - roles.keys()):
            wanted = role if split == UNSPLIT else f"{role}_{split}"
            raise InputError(
                f"{origin} has no {wanted}, only {some(list(loaders)) or 'nothing'}; save it under "
                f"that name{f', or name it as {reading.place}.label' * (role == 'y')}"
            )
        arrays = splits[split] = {role: loaders[names[name]]() for role, name in roles.items()}
        for name in sorted(arrays.keys() - ROLES.keys()) if split == UNSPLIT else ():
            if arrays[name].shape[:1] != arrays["x"].shape[:1]:
                reading.notes.append(f"{name} does not have a row for each sample, and is left out")
                del arrays[name]
    return with_texts(Dataset(origin, splits), reading)


def _needed(reading: Reading) -> set[str]:
    return {"x", "y"} if reading.labelled else {"x"}


def read_npz(file: File, reading: Reading) -> Dataset:
    members = open_archive(file)
    if len(members) == 1 and isinstance(arrays := _table_of_arrays(*members.values()), dict):
        arrays |= _tokens_and_lengths(arrays.get("x"))
        loaders = {str(k): functools.partial(_plain, v, f"{file}: {k}") for k, v in arrays.items()}
        return gather(str(file), loaders, reading)
    return read_npy_files(str(file), members, reading)


def _table_of_arrays(member: File) -> Any:
    """PFLlib saves one dict, which numpy pickles."""
    content = load_npy(member)
    return content.item() if isinstance(content, np.ndarray) and not content.ndim else None


def _tokens_and_lengths(x: Any) -> dict[str, Any]:
    """Each sample of PFLlib's text sets is a pair of those."""
    pairs = isinstance(x, np.ndarray) and x.dtype == object and x.shape[1:] == (2,) and len(x)
    if not (pairs and np.ndim(x[0, 0]) == 1 and np.ndim(x[0, 1]) == 0):
        return {}
    return {"x": x[:, 0].tolist(), "length": x[:, 1].tolist()}


def _plain(value: Any, place: str) -> np.ndarray:
    try:
        return without_objects(np.asarray(value), place)
    except ValueError:
        raise InputError(f"{place} has rows of different shapes; make them alike") from None


def load_npz(file: File) -> Any:
    """Whole, by name, or the one array that it holds."""
    arrays = {name.removesuffix(".npy"): load_npy(one) for name, one in open_archive(file).items()}
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    return {re.sub(r"^arr_(?=\d+$)", "", name): array for name, array in arrays.items()}


def load_npy(file: File) -> Any:
    """Whole, and with any lists and dicts that it holds."""
    content = _read_npy(file, objects=True)
    return content[:] if isinstance(content, Spool) else content


def read_npy_files(origin: str, tree: Tree, reading: Reading) -> Dataset:
    loaders = {
        name[:-4]: functools.partial(_read_npy, file)
        for name, file in tree.items()
        if name.lower().endswith(".npy")
    }
    return gather(origin, loaders, reading)


def _read_npy(file: File, objects: bool = False) -> Rows:
    with guard(file, SyntaxError, TypeError, tokenize.TokenError), file.raw() as stream:
        old = npy.read_magic(stream) == (1, 0)
        shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
            stream
        )
        if dtype.hasobject:
            content = np.asarray(pickles.load(stream, file))
            return content if objects else without_objects(content, str(file))
        if not shape or not math.prod(shape) * dtype.itemsize:
            return np.zeros(shape, dtype)
        stored = shape[::-1] if fortran else shape
        spool = Spool(stored[1:], dtype)
        for span in spans(stored[0], row_bytes(spool)):
            size = (span.stop - span.start) * row_bytes(spool)
            pieces, left = [], size
            while left and (piece := stream.read(min(left, 1 << 24))):
                pieces.append(piece)
                left -= len(piece)
            if left:
                raise EOFError(f"it ends before row {span.stop} of {stored[0]}")
            spool.append(np.frombuffer(b"".join(pieces), dtype).reshape(-1, *stored[1:]))
        stream.read(1)  # zipfile compares the checksum on reaching the end.
    return spool[:].T if fortran else spool


def load_mat(file: File) -> dict[str, np.ndarray]:
    """The variables, with MATLAB's order of axes. Version 7.3 is HDF5, with the axes reversed."""
    from scipy import io, sparse

    with guard(file, Exception), file.raw() as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        modern = stream.read(10) == b"MATLAB 7.3"
        packed = stream.seek(0, 2)
        stream.seek(0)
        if modern:
            with h5py.File(stream, "r") as content:
                return {
                    k: v[()].T for k, v in _data_sets(content, file, packed).items() if "#" not in k
                }
        require_room(file, packed, sum(math.prod(s) for _, s, _ in io.whosmat(stream)))
        stream.seek(0)
        variables = {k: v for k, v in io.loadmat(stream).items() if not k.startswith("__")}
    return {k: v.toarray() if sparse.issparse(v) else v for k, v in variables.items()}


def read_mat(file: File, reading: Reading) -> Dataset:
    def load(name: str, array: np.ndarray) -> np.ndarray:
        if array.dtype == object and all(np.size(cell) == 1 for cell in array.flat):
            array = np.array([np.asarray(cell).item() for cell in array.flat])
        return without_objects(array, f"{file}: {name}")

    loaders = {k: functools.partial(load, k, v) for k, v in load_mat(file).items()}
    # MATLAB has no flat arrays, and its users put the samples on the last axis as often as not.
    dataset = gather(str(file), loaders, reading)
    for arrays in dataset.splits.values():
        x, y = arrays["x"].shape, arrays.get("y", arrays["x"]).shape
        if reading.labels.kind == "masks" and _has_masks_last(x, y):
            reading.note("the samples are taken to be on the last axis, as is usual in MATLAB")
            for name in ("x", "y"):
                arrays[name] = np.moveaxis(arrays[name][:], -1, 0)
            x, y = arrays["x"].shape, arrays["y"].shape
        count = max(y) if 1 in y[:2] and len(y) == 2 else y[0] if y[0] in (x[0], x[-1]) else y[-1]
        for name, array in arrays.items():
            shape = array.shape
            like_svhn = len(shape) == 4 and shape[2] in (1, 3) and not {shape[1], shape[3]} & {1, 3}
            if like_svhn or (shape[0] != count and (shape[-1] == count or shape[:-1] == (1,))):
                arrays[name] = np.moveaxis(array[:], -1, 0)
    return dataset


def _has_masks_last(x: tuple[int, ...], y: tuple[int, ...]) -> bool:
    """Where both have three axes, the two that are equal are the images' sides."""
    if len(x) == 4:
        return x[2] in (1, 3) and y in ((*x[:2], x[3]), (*x[:2], 1, x[3]))
    return len(x) == 3 and x == y and x[0] == x[1] != x[2]


def read_hdf5(file: File, reading: Reading) -> Dataset:
    with guard(file, KeyError, RuntimeError, TypeError), file.raw() as stream:
        packed = stream.seek(0, 2)
        with h5py.File(stream, "r") as content:
            if isinstance(content.get("examples", getlink=True), h5py.HardLink):
                return _read_clients(content["examples"], file, packed, reading)
            found = _data_sets(content, file, packed)
            loaders = {name: functools.partial(_copy, array) for name, array in found.items()}
            return gather(str(file), loaders, reading)


def _data_sets(group: h5py.Group, file: File, packed: int) -> dict[str, Any]:
    """Links to other files are not followed: a store's name would not cover their content."""
    found: dict[str, Any] = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            found[name] = item

    group.visititems(visit)
    for name, item in found.items():
        if item.is_virtual or item.external:
            raise InputError(f"{file}: {name} is kept in other files; copy it into this one")
    require_room(file, packed, sum(item.size * item.dtype.itemsize for item in found.values()))
    return found


def _copy(array: h5py.Dataset) -> Rows:
    if array.dtype.hasobject:
        return without_objects(array[()], array.name)
    spool = Spool(array.shape[1:], array.dtype)
    for _, block in blocks(array):
        spool.append(block)
    return spool


def _read_clients(examples: h5py.Group, file: File, packed: int, reading: Reading) -> Dataset:
    """TensorFlow Federated's layout: `examples/CLIENT/ARRAY`."""
    pile, clients, sizes, textual = Pile(), list(examples), [], False
    for client in clients:
        place, found = f"{file}: client {client}", _data_sets(examples[client], file, packed)
        roles = assign_roles(found, reading, place)
        if found and not _needed(reading) <= roles.keys():
            raise InputError(
                f"{place} has {some(list(found))}; it needs pixels, image or x, and label or y"
            )
        arrays = {role: without_objects(found[name][()], place) for role, name in roles.items()}
        own = with_texts(Dataset(place, {UNSPLIT: {**arrays}}), reading) if found else None
        textual |= bool(own and own.textual)
        sizes.append(pile.add(own.splits[UNSPLIT] if own else {}, place))
        require_room(file, packed, sum(len(a) * row_bytes(a) for a in pile.spools.values()))
    dataset = pile.by_client(str(file), clients, sizes)
    x, dataset.textual = dataset.splits[UNSPLIT]["x"], textual
    if len(x.shape) == 3 and "pixels" in examples[clients[np.argmax(sizes)]]:
        dataset.images = True
    return dataset
