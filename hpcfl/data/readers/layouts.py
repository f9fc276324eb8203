"""What the names of files and folders say of splits and clients."""

import itertools
import os
import posixpath
from collections.abc import Iterable

from hpcfl.data.dataset import UNSPLIT
from hpcfl.data.readers.conventions import SHARD, split_of, take_split, without_suffix


def below_top(names: list[str]) -> dict[str, str]:
    """Each path from the folder that holds them all."""
    top = len(os.path.commonpath([posixpath.dirname(name) for name in names]))
    return {name: name[top:].lstrip("/") for name in names}


def splits_of(paths: Iterable[str]) -> dict[str, str]:
    """Beside a test file, files that are named for no split are for training."""
    named = {path: split_of(path) for path in paths}
    return {k: v or ("train" if any(named.values()) else UNSPLIT) for k, v in named.items()}


def sites_of(splits: dict[str, str]) -> dict[str, str]:
    """The client that each file is named for: by its folder where those differ, or by itself."""
    steps = {}
    for path in splits:
        *folders, stem = SHARD.sub("", without_suffix(path)).split("/")
        steps[path] = [*filter(None, (take_split(f)[0] for f in folders)), take_split(stem)[0]]
    training = [steps[path][:-1] for path in splits if splits[path] in (UNSPLIT, "train")]
    levels = (len(set(level)) == 1 for level in zip(*training, strict=False))
    top = sum(itertools.takewhile(bool, levels))
    return {path: own[min(top, len(own) - 1)] for path, own in steps.items()}
