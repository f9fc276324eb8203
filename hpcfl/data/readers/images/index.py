"""Find image files by the names that tables give them."""

import posixpath
from collections.abc import Iterator

from hpcfl.data.readers.images.names import folder_splits, steps_of, top_of
from hpcfl.data.words import plain, whole_number


class ImageIndex:
    """A name may lack the suffix or the outer folders, and a number its leading zeros."""

    def __init__(self, pictures: list[str]) -> None:
        self.pictures = pictures
        self._splits = folder_splits(pictures)
        self.top = top_of(self._splits)
        """The number of outer folders that hold all the images."""
        self._split_folders = set(self._splits.values())
        self._holders = {
            "/".join(s[: k + 1]) for s in map(steps_of, self._splits) for k in range(len(s))
        }
        self._exact: dict[str, list[str]] = {}
        self._loose: dict[str, list[str]] = {}
        for path in pictures:
            for name in (whole := plain(path), posixpath.splitext(whole)[0]):
                for ending in _endings(name):
                    self._exact.setdefault(ending, []).append(path)
            for name in (base := posixpath.basename(whole), posixpath.splitext(base)[0]):
                self._loose.setdefault(_loosely(name), []).append(path)

    def split_of(self, path: str) -> str | None:
        return self._splits[posixpath.dirname(path)]

    def anywhere(self, cell: str, folder: str = "") -> list[str]:
        """The images that a cell fits, in a table that lies in `folder`."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        if "/" not in name:
            return self._exact.get(name) or self._loose.get(_loosely(name), [])
        beside = posixpath.normpath(posixpath.join(folder, name))
        if found := self._at(beside) or self._at(name) or self._exact.get(name):
            return found
        # The path may begin with folders of the machine that the table was made on.
        inner = (self._at(posixpath.join(base, e)) for e in _endings(name) for base in (folder, ""))
        return next(filter(None, inner), [])

    def find(self, cell: str, table: str, split: str | None) -> list[str]:
        """Those that the table can mean. Splits and clients often number their images alike."""
        folder = posixpath.dirname(table)
        found = self.anywhere(cell, folder)
        bare = "/" not in cell and "\\" not in cell
        for own in (folder, posixpath.splitext(table)[0]):
            if own in self._holders and (bare or len(found) > 1):
                found = [path for path in found if path.startswith(f"{own}/")]
        if split and split in self._split_folders and (bare or len(found) > 1):
            alike = [path for path in found if self.split_of(path) == split]
            found = alike or [path for path in found if self.split_of(path) is None]
        return found

    def _at(self, name: str) -> list[str]:
        return [path for path in self._exact.get(name, ()) if path.count("/") == name.count("/")]


def _endings(path: str) -> Iterator[str]:
    steps = path.split("/")
    return ("/".join(steps[start:]) for start in range(len(steps)))


def _loosely(name: str) -> str:
    if name.isascii() and name.isdigit():
        return name.lstrip("0") or "0"
    number = whole_number(name)
    return name.casefold() if number is None else str(number)
