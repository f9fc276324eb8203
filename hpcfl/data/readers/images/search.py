"""Pick out the files that may be tables of images, without parsing any."""

import contextlib
import posixpath
import re

from hpcfl.data.readers.conventions import (
    PARQUET,
    PROSE,
    TABLES,
    WORKBOOKS,
    split_of,
    suffix_of,
    without_suffix,
)
from hpcfl.data.readers.images.index import ImageIndex
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, Tree
from hpcfl.errors import InputError

_DUMMY = re.compile(r"submission|^sample[\W_]*(sub|solution|output|answer|prediction)", re.I)
_LABELS = re.compile(r"label|annotation|metadata|truth", re.IGNORECASE)


def possible_tables(tree: Tree, pictures: list[str]) -> list[str]:
    """Not the files that go with one image each, nor a competition's example of an answer."""
    names = [name for name in tree if suffix_of(name) in (*TABLES, ".jsonl")]
    stems = {_stem(name) for name in pictures} if names else set()
    return [
        name
        for name in names
        if not (PROSE.search(stem := _stem(name)) or _DUMMY.search(stem))
        and (stem not in stems or is_named_for_labels(stem))
    ]


def _stem(path: str) -> str:
    return without_suffix(posixpath.basename(path))


def is_named_for_labels(path: str) -> bool:
    return bool(_LABELS.search(_stem(path)) or split_of(_stem(path)))


def may_name_images(file: File, index: ImageIndex) -> bool:
    """By the first lines, if it is text."""
    if suffix_of(file.name) in (*PARQUET, *WORKBOOKS):
        return True
    lines = []
    with contextlib.suppress(InputError, UnicodeError), open_text(file) as text:
        lines = text.read(1 << 15).splitlines()[:200]
    pieces = ({*re.split(r'[,;|\t"]', line)[:50], *line.split()[:50]} for line in lines)
    naming = sum(any(index.anywhere(piece.strip()) for piece in line) for line in pieces)
    return naming > len(lines) // 10
