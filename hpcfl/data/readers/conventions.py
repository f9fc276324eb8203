"""What the usual names of files, folders, arrays and columns mean."""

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
    return next((split for step in path.split("/")[::-1] if (split := take_split(step)[1])), None)


def key(name: str) -> str:
    """A name without regard to case, spaces or hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()
