"""What the usual names of files, folders, arrays and columns mean."""

import posixpath
import re

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev", "crossval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
ROLES = {
    "x": ("x", "images", "image", "pixels", "features", "data", "inputs", "fts", "fea"),
    "y": ("label", "labels", "y", "target", "targets", "class", "gnd"),
    "client": ("client", "client_id", "clients", "user", "user_id"),
    "domain": ("domain",),
}
ARRAYS = (".npz", ".mat", ".h5", ".hdf5", ".hdf")
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UCI = (".data", ".dat", ".train", ".test", ".trn", ".tst")
TABLES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".asc", ".prn", *UCI, *PARQUET, *WORKBOOKS)
PROSE = re.compile(r"readme|licen[cs]e|copying|attribution|citation|changelog|requirements", re.I)
SHARD = re.compile(r"[-_]?\d{5}-of-\d{5}.*")
_PACKED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])", re.IGNORECASE)
_JOINTS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=^[XxYy])(?=train|test|val)")


def take_split(name: str) -> tuple[str, str | None]:
    """`X_train`, `train/X` and `Xtrain` all give ("X", "train")."""
    spaced = _JOINTS.sub("\0", name)
    found = list(_SPLIT_WORD.finditer(spaced))
    if not found:
        return name, None
    word = found[-1]
    rest = spaced[: word.start()].rstrip("_-/. \0") + spaced[word.end() :]
    return rest.replace("\0", "").strip("_-/. "), SPLITS[word[0].lower()]


def split_of(path: str) -> str | None:
    """The split that a file's name gives, or else the nearest of its folders."""
    found = (split for step in path.split("/")[::-1] if (split := take_split(step)[1]))
    return {".trn": "train", ".tst": "test"}.get(suffix_of(path)) or next(found, None)


def suffix_of(path: str) -> str:
    """In lower case, and whether or not the file is compressed."""
    return posixpath.splitext(_PACKED.sub("", path))[1].lower()


def without_suffix(path: str) -> str:
    bare = _PACKED.sub("", path)
    return bare.rpartition(".")[0] if "." in posixpath.basename(bare) else bare
