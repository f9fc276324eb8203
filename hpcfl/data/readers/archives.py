"""Archives that lie in a data folder."""

import re

from hpcfl.data.readers.conventions import split_of, suffix_of, take_split
from hpcfl.data.readers.tree import Tree, is_archive, open_archive
from hpcfl.data.reading import Reading

_PROSE = ("", ".txt", ".md")


def with_archives(tree: Tree, reading: Reading, listed: bool = False) -> Tree:
    """With the content of each archive that has not been unpacked beside itself.

    Each becomes a folder if their paths clash, or if only their names tell the splits apart, which
    they need not where the files are `listed`.
    """
    contents, folders = dict[str, Tree](), {name.rpartition("/")[0] + "/" for name in tree}
    for name in filter(is_archive, tree):
        stem = re.sub(r"(\.tar)?\.\w+$", "", name)
        if not any(folder.startswith(f"{stem}/") for folder in folders):
            contents[stem] = open_archive(tree[name])
    placed = [
        (stem[: stem.rfind("/") + 1] + inner, file)
        for stem, content in contents.items()
        for inner, file in content.items()
    ]
    splits = {take_split(stem.rpartition("/")[2])[1] for stem in contents} - {None}
    only_by_name = len(splits) > 1 and not listed and not any(split_of(k) for k, _ in placed)
    opened = dict(placed)
    hidden = [
        (k, file) for k, file in placed if opened[k] is not file and suffix_of(k) not in _PROSE
    ]
    if only_by_name or any(opened[k].read() != file.read() for k, file in hidden):
        reading.corrections.append("the archives were unpacked into one folder")
        opened = {
            f"{k}/{inner}": file for k, own in contents.items() for inner, file in own.items()
        }
    return dict(sorted((opened | {k: v for k, v in tree.items() if not is_archive(k)}).items()))
