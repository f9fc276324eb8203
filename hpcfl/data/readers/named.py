"""Find a named set: packed or unpacked, as published or as torchvision leaves it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from hpcfl.data.dataset import Arrays, Dataset
from hpcfl.data.downloads import RELEASES, download, folder_of
from hpcfl.data.notices import tell
from hpcfl.data.readers import official
from hpcfl.data.readers.blends import blend_mnist, read_digits
from hpcfl.data.readers.own import Reader, find_own
from hpcfl.data.readers.tree import File, Tree, is_archive, open_archive, walk
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError

Layout = dict[str, list[str]]
"""The files of each split."""

_IDX = {
    split: [f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"]
    for split, prefix in (("train", "train"), ("test", "t10k"))
}
_LAYOUTS: dict[str, list[Layout]] = {
    "mnist": [_IDX],
    "fashion-mnist": [_IDX],
    "cifar10": [
        {"train": [f"data_batch_{k}{end}" for k in range(1, 6)], "test": [f"test_batch{end}"]}
        for end in (".bin", "")
    ],
    "cifar100": [{"train": [f"train{end}"], "test": [f"test{end}"]} for end in (".bin", "")],
    "svhn": [{"train": ["train_32x32.mat"], "test": ["test_32x32.mat"]}],
    "usps": [{"train": ["usps"], "test": ["usps.t"]}],
}
_OWN_NAME = {
    "mnist": r"mnist(?![a-z])(?![-_ ]m(?![a-z]))",
    "mnist-m": r"mnist[-_ ]?m(?![a-z])",
    "fashion-mnist": r"fashion",
    "cifar10": r"cifar[-_ ]?10(?!0)",
    "cifar100": r"cifar[-_ ]?100",
    "svhn": r"svhn",
    "usps": r"usps",
    "bsds500": r"bsds|bsr",
}
"""How a folder or file that belongs to the set begins."""


def find_named(reading: Reading) -> Reader:
    name, place = reading.options.dataset, reading.place
    if name in ("digits", "digits-m"):
        return Reader(name, {}, lambda: read_digits(name))
    given = reading.use("root")
    root = Path(given).expanduser() if given else None
    if root and not root.exists():
        raise InputError(
            f"{place}.root: there is no {root}; check the path, or leave it out to download {name}"
        )
    return _find_mnist_m(root, reading) if name == "mnist-m" else _find(name, root, reading)


def _find(name: str, root: Path | None, reading: Reading) -> Reader:
    reader = _find_official(name, root or folder_of(name), reading)
    if reader is None and root is None:
        reader = _find_official(name, download(name, reading.place), reading)
    if reader is None and root and (other := _find_other_form(name, root)):
        _check_name(name, other, reading)
        reader = find_own(str(other), reading)
    if reader is None:
        release = RELEASES[name]
        missing = [file for file in release.files if not (root and (root / file).exists())]
        raise InputError(
            f"{reading.place}.root: {root} does not hold all of {name}; put {', '.join(missing)} "
            f"there, from {release.mirrors[0]}, or leave out root to download the set"
        )
    return reader


def _places(name: str, root: Path, depth: int = 3) -> Iterator[Path]:
    """What is named for the set below `root`, innermost first, and then `root` itself."""
    if root.is_dir() and depth:
        for inner in sorted(root.iterdir()):
            if re.match(rf"{_OWN_NAME[name]}|raw$", inner.name.lower()):
                yield from _places(name, inner, depth - 1)
    yield root


def _sets_named_by(path: Path) -> set[str]:
    text = (path.parent if path.name.lower() == "raw" else path).name.lower()
    named = {name for name, own in _OWN_NAME.items() if re.search(f"(?<![a-z])(?:{own})", text)}
    return named - {"mnist"} if "fashion-mnist" in named else named


def _check_name(name: str, path: Path, reading: Reading) -> None:
    """For files that could hold any set, such as a root left over from another one."""
    named = _sets_named_by(path)
    if named and name not in named:
        raise InputError(
            f"{reading.place}.root: {path} is named for {min(named)}, and the set asked for is "
            f"{name}; give the root of {name}, or remove it with {reading.place}.root="
        )
    if not named:
        tell(f"warning: {reading.place}: {path} is read as {name}, though it is not named for it")


def _check_twins(name: str, folder: Path, reading: Reading) -> None:
    """Fashion-MNIST's files have the names of MNIST's."""
    if name == "fashion-mnist" or "fashion-mnist" in _sets_named_by(folder):
        _check_name(name, folder, reading)


def _match(name: str, files: list[str]) -> dict[str, list[str]] | None:
    """Unpacked files are preferred. Some unpackers write `.idx` for `-idx`."""
    known = {
        re.sub(r"\.(gz|bz2)$", "", file.rpartition("/")[2].lower()).replace(".idx", "-idx"): file
        for file in sorted(files, reverse=True)
    }
    for layout in _LAYOUTS[name]:
        if all(file in known for wanted in layout.values() for file in wanted):
            return {split: [known[file] for file in wanted] for split, wanted in layout.items()}
    return None


def _find_official(name: str, root: Path, reading: Reading) -> Reader | None:
    places = list(_places(name, root))
    for folder in filter(Path.is_dir, places):
        tree = {path.name: File(str(path)) for path in folder.iterdir() if path.is_file()}
        if found := _match(name, list(tree)):
            if _LAYOUTS[name] == [_IDX]:
                _check_twins(name, folder, reading)
            used = {file: folder / file for files in found.values() for file in files}
            return Reader(name, used, partial(_read, name, str(folder), tree, reading))
    for path in places:
        published = re.fullmatch(r"cifar-100?-(python|binary).*", path.name)
        if path.is_file() and is_archive(path.name) and (published or path == root):
            _check_name(name, path, reading)
            read = partial(_read_archive, name, path, reading)
            return Reader(name, {"": path}, read, resizes=not published)
    return None


def _read_archive(name: str, path: Path, reading: Reading) -> Dataset:
    tree = open_archive(File(str(path)))
    if _match(name, list(tree)):
        return _read(name, str(path), tree, reading)
    return find_own(str(path), reading).read()


def _read(name: str, origin: str, tree: Tree, reading: Reading) -> Dataset:
    label = str(reading.use("label") or "")
    if label and (name != "cifar100" or not label.startswith(("coarse", "fine"))):
        raise InputError(f'{reading.place}.label: only cifar100 has a choice, "coarse" or "fine"')

    def read(files: list[File]) -> Arrays:
        if name.startswith("cifar"):
            return official.read_cifar(files, int(name[5:]), label.startswith("coarse"))
        if name.endswith("mnist"):
            return official.read_idx(*files)
        return official.read_svhn(*files) if name == "svhn" else official.read_usps(*files)

    files = {k: [tree[f] for f in v] for k, v in (_match(name, list(tree)) or {}).items()}
    single = {split: str(own[0]) for split, own in files.items() if len(own) == 1}
    return Dataset(origin, {split: read(own) for split, own in files.items()}, True, single)


def _find_other_form(name: str, root: Path) -> Path | None:
    """The set as someone has saved it again: `usps.npz`, or `train` and `test` folders."""
    places = list(_places(name, root))
    for path in places:
        if (path / "train").is_dir() or (path / "mnist_m_train_labels.txt").is_file():
            return path
    forms = (".npz", ".h5", ".hdf5")
    files = (p for p in places if p == root or is_archive(p.name) or p.suffix.lower() in forms)
    return next((path for path in files if path.is_file() and ".pt." not in path.name), None)


def _find_mnist_m(root: Path | None, reading: Reading) -> Reader:
    """Ganin's files where they are at hand. Otherwise it is built from MNIST and BSDS500."""
    place, given = reading.place, reading.use("photos")
    ganin = None if given else _find_other_form("mnist-m", root or folder_of("mnist-m"))
    if ganin and _sets_named_by(ganin) != {"mnist"}:
        if not (ganin / "mnist_m_train_labels.txt").is_file():
            _check_name("mnist-m", ganin, reading)
        return replace(
            find_own(str(ganin), replace(reading, size=None)), resizes=False, revised=lambda: False
        )
    photos = Path(given).expanduser() if given else _find_photos(root or folder_of("bsds500"))
    if photos is None and root:
        raise InputError(
            f"{place}.root: {root} has no mnist_m.tar.gz or mnist_m folder; put one there, or "
            f"have it built from MNIST in {place}.root and BSR_bsds500.tgz in {place}.photos"
        )
    mnist = _find("mnist", root, reading)
    source = photos or download("bsds500", place) / "BSR_bsds500.tgz"
    if not source.exists():
        raise InputError(f"{place}.photos: there is no {source}; check the path")
    paths = walk(source) if source.is_dir() else {"": str(source)}

    def read() -> Dataset:
        tree = {name: File(path) for name, path in paths.items()}
        for name in [name for name in tree if not name or is_archive(name)]:
            tree |= open_archive(tree.pop(name))
        reading.notes.append("this MNIST-M is built from MNIST and BSDS500; it is not Ganin's copy")
        return blend_mnist(mnist.read(), tree, str(source))

    return Reader("mnist-m", {**mnist.files, **{f"photos/{k}": v for k, v in paths.items()}}, read)


def _find_photos(root: Path) -> Path | None:
    return next((path for path in _places("bsds500", root, 1) if path != root), None)
