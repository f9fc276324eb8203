"""Match the rows of tables to image files."""

from dataclasses import dataclass

from hpcfl.data.dataset import some
from hpcfl.data.readers.conventions import SPLITS
from hpcfl.data.readers.images import columns
from hpcfl.data.readers.images.index import ImageIndex
from hpcfl.data.readers.images.tables import ImageTable
from hpcfl.data.readers.tree import Tree
from hpcfl.data.reading import Reading
from hpcfl.data.words import key
from hpcfl.errors import InputError

_OTHER_SPLIT_COLUMNS = ("set", "subset", "data_set", "dataset", "partition", "usage", "phase")


@dataclass(frozen=True, slots=True)
class Row:
    table: ImageTable
    number: int
    name: str
    image: str | None
    split: str | None
    """By the table's column."""

    @property
    def place(self) -> str:
        return self.table.where(self.number)


class Facts(dict[str, tuple[str, Row]]):
    """One value for each image, and the row that gave it."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def add(self, row: Row, value: str) -> None:
        assert row.image
        earlier, source = self.setdefault(row.image, (value, row))
        if earlier != value:
            raise InputError(
                f"{row.place}: {row.image} has the {self._kind} {value}, and in {source.place} "
                f"the {self._kind} {earlier}; an image can have only one, so remove a row"
            )

    def values_of(self) -> dict[str, str]:
        return {image: value for image, (value, _) in self.items()}


class Rows:
    """Tables are joined by image, so that one may hold the labels and another the owners."""

    def __init__(
        self, tree: Tree, tables: list[ImageTable], index: ImageIndex, reading: Reading
    ) -> None:
        self.tree, self.tables, self.index, self.reading = tree, tables, index, reading
        self.files = some([str(table.sheet.file) for table in tables], 3)
        self.names = [name for table in tables for name in table.sheet.names]
        self.copies: set[str] = set()
        self._dropped: list[str] = []
        self._rows: dict[str, list[Row]] = {}

    def of(self, table: ImageTable) -> list[Row]:
        if table.path not in self._rows:
            names = table.cells(table.images)
            splits: list[str | None] = [None] * len(names)
            if (column := self.split_column(table)) is not None:
                cells = enumerate(table.cells(column))
                splits = [columns.as_split(c, table.where(k), self.reading) for k, c in cells]
            self._rows[table.path] = [
                Row(table, k, name, self._image(table, k, name, split or table.split), split)
                for k, (name, split) in enumerate(zip(names, splits, strict=True))
            ]
        return self._rows[table.path]

    def column(self, role: str, table: ImageTable) -> int | None:
        column = columns.find_column(role, table.sheet.names, table.sheet.file, self.reading)
        if column is not None and column not in table.columns:
            raise InputError(
                f"{table.sheet.file}: the column {table.sheet.names[column]} has several values "
                f"in a row; give each image one {role}"
            )
        return column

    def split_column(self, table: ImageTable) -> int | None:
        if (column := self.column("split", table)) is not None:
            return column
        for column in table.columns:
            name = key(table.sheet.names[column])
            usual = name in _OTHER_SPLIT_COLUMNS and name not in columns.ignored(self.reading)
            if usual and all(cell.lower() in SPLITS for cell in table.cells(column)):
                return column
        return None

    def drop(self, fault: str, remedy: str) -> None:
        columns.drop_or_refuse(fault, remedy, self.reading)
        self._dropped.append(fault)

    def note_dropped(self) -> None:
        if self._dropped:
            columns.note_dropped(len(self._dropped), self._dropped[0], self.reading)

    def _image(self, table: ImageTable, row: int, name: str, split: str | None) -> str | None:
        """Some downloads hold each image twice."""
        if not (found := self.index.find(name, table.path, split) if name else []):
            return None
        first, *others = found
        for other in others:
            apart = self.index.split_of(other) != self.index.split_of(first)
            if apart or self.tree[other].read() != self.tree[first].read():
                remedy = (
                    "name the table for its split, as in train_labels.csv"
                    if apart
                    else "remove one of them"
                )
                raise InputError(
                    f"{table.where(row)}: {name} fits both {first} and {other}; "
                    f"write the whole path in the table, or {remedy}"
                )
        self.copies.update(others)
        return first
