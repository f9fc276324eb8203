"""Archives that lie in a data folder."""

import re

from hpcfl.data.readers.conventions import PROSE, split_of, take_split
from hpcfl.data.readers.tree import Tree, is_archive, open_archive
from hpcfl.data.reading import Reading


def with_archives(tree: Tree, reading: Reading, listed: bool = False) -> Tree:
    """With the content of each archive that has not been unpacked beside itself.

    Each becomes a folder if their paths clash, or if their names tell what their paths do not,
    which they need not where the files are `listed`.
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
    opened = dict(placed)
    hidden = [(k, file) for k, file in placed if opened[k] is not file and not PROSE.search(k)]
    clash = any(opened[k].read() != file.read() for k, file in hidden)
    if clash or (len(contents) > 1 and not listed and _names_matter(contents, reading)):
        reading.corrections.append("the archives were unpacked into one folder")
        opened = {
            f"{k}/{inner}": file for k, own in contents.items() for inner, file in own.items()
        }
    return dict(sorted((opened | {k: v for k, v in tree.items() if not is_archive(k)}).items()))


def _names_matter(contents: dict[str, Tree], reading: Reading) -> bool:
    """As with `test.zip` that holds `data.csv`, or an archive of class folders for each client."""
    for stem, content in contents.items():
        held_out = take_split(stem.rpartition("/")[2])[1] in ("validation", "test")
        if held_out and not any(map(split_of, content)):
            return True
    folders = [
        {tuple(step for step in path.split("/")[:-1] if take_split(step)[0]) for path in content}
        for content in contents.values()
    ]
    classes = [{steps for steps in own if steps} for own in folders]
    shallow = all(len(steps) == 1 for own in classes for steps in own)
    asked = reading.by_client or reading.chooses_domains
    return asked and shallow and len(set().union(*classes)) < sum(map(len, classes))
