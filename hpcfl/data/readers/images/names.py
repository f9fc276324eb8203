"""What the names of image folders mean, where they are not classes."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable

from hpcfl.data.dataset import UNSPLIT
from hpcfl.data.readers import layouts
from hpcfl.data.readers.conventions import take_split

_PLAIN = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "jpg", "jpeg", "png"}
_PLAIN |= {"data", "dataset", "set", "files", "input", "clients", "sites"}
_SHARED = {"server", "global", "common", "shared", "central"}
_PART = re.compile(
    r"(?<![a-z])((part|batch|chunk|shard|folder|archive|download|images?|imgs?)[\W_]*\d+"
    r"([\W_]*of[\W_]*\d+)?|(images?|imgs?)[\W_]*part[\W_]*[a-z])$",
    re.IGNORECASE,
)
_CLIENT = re.compile(r"(client|site|hospital|cent(er|re)|node|party|silo)([\W_]*\d+|[\W_]\w)", re.I)

_NO_CLASS = re.compile(
    r"masks|labels|segmentations?|annotations|(patient|study|case|series|scan|slide)[\W_]*\d+",
    re.IGNORECASE,
)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def is_plain(folder: str) -> bool:
    """Such as `images` and `train_set`, which say nothing of what is in the images."""
    return _words(take_split(folder)[0]) <= _PLAIN


def is_shared(folder: str) -> bool:
    """Such as `server` and `global_test`, which are named for no client."""
    return _words(take_split(folder)[0]) <= _PLAIN | _SHARED


def is_part(folder: str) -> bool:
    return bool(_PART.search(folder))


def is_client(folder: str) -> bool:
    return bool(_CLIENT.fullmatch(folder))


def bare_split(folder: str) -> str | None:
    """The split of `test` and `test_images`, but not of `test_tube`."""
    return take_split(folder)[1] if is_shared(folder) else None


def named_split(name: str) -> str | None:
    """None for `train_and_test`, as for a name that has no split."""
    rest, split = take_split(name)
    return split if take_split(rest)[1] in (None, split) else None


def could_be_classes(folders: Collection[str]) -> bool:
    """Asked where a table might hold the labels in their place."""
    others = (is_plain, is_part, _NO_CLASS.fullmatch, lambda name: is_client(take_split(name)[0]))
    telling = [folder for folder in folders if not any(fits(folder) for fits in others)]
    splits = all(take_split(folder)[1] for folder in folders)
    return len(folders) > 1 and bool(telling) and not splits


def sites_named_by(files: Collection[str]) -> dict[str, str]:
    """The client of each file, as for tables and arrays. It is "" unless several clients train."""
    paths = layouts.below_top(list(files)) if files else {}
    splits = layouts.splits_of(paths.values())
    sites = layouts.sites_of(splits)
    training = {sites[path] for path in splits if splits[path] in (UNSPLIT, "train")}
    clients = training if len(training) > 1 else set()
    return {name: sites[path] if sites[path] in clients else "" for name, path in paths.items()}


def top_of(folders: Iterable[str]) -> int:
    """The number of steps that all these paths begin with."""
    return len(os.path.commonprefix([steps_of(folder) for folder in folders]))  # noqa: RUF071


def steps_of(folder: str) -> list[str]:
    return folder.split("/") if folder else []


def folder_splits(pictures: Iterable[str]) -> dict[str, str | None]:
    """The split of each folder, by the outermost step that names one."""
    folders = {posixpath.dirname(name) for name in pictures}
    top, levels = top_of(folders), dict[int, set[str | None]]()
    for folder in folders:
        for level, step in enumerate(steps_of(folder)):
            levels.setdefault(level, set()).add(named_split(step))

    def split_at(level: int, step: str) -> str | None:
        return named_split(step) if len(levels[level] - {None}) > 1 else bare_split(step)

    return {
        folder: next(
            filter(None, (split_at(*at) for at in [*enumerate(steps_of(folder))][top:])), None
        )
        for folder in folders
    }
