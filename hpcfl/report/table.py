"""A table, and its forms: CSV, Markdown, LaTeX and the terminal."""

import csv
import io
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from hpcfl.report.text import for_csv, for_latex, for_markdown, printable

_ROWS_IN_A_FLOAT = 40


@dataclass(frozen=True)
class Entry:
    """What stands in one place of a table."""

    text: str
    aside: str = ""
    """Follows in brackets: the number of seeds."""
    best: bool = False

    @property
    def tail(self) -> str:
        return f" ({self.aside})" if self.aside else ""


@dataclass(frozen=True)
class Table:
    """`records` holds its numbers unrounded, with accuracies as fractions."""

    title: str
    records: list[dict[str, Any]] = field(repr=False)
    notes: list[str]
    _header: list[str] = field(repr=False)
    _blocks: list[list[list[Entry]]] = field(repr=False)
    """Groups of rows, with a rule between them."""

    def csv(self) -> str:
        """The records."""
        names = list(dict.fromkeys(name for record in self.records for name in record))
        text = io.StringIO()
        lines: list[list[Any]] = [
            names,
            *([record.get(name) for name in names] for record in self.records),
        ]
        csv.writer(text, lineterminator="\n").writerows(
            [for_csv(value) if isinstance(value, str) else value for value in line]
            for line in lines
        )
        return text.getvalue()

    def markdown(self) -> str:
        def entry(e: Entry) -> str:
            return ("**{}**" if e.best else "{}").format(for_markdown(e.text)) + for_markdown(
                e.tail
            )

        rows = [list(map(for_markdown, self._header)), ["---"] * len(self._header)]
        rows += [list(map(entry, row)) for block in self._blocks for row in block]
        body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        parts = [f"**{for_markdown(self.title)}**", body, *map(for_markdown, self.notes)]
        return "\n\n".join(parts) + "\n"

    def latex(self) -> str:
        """A `table` that needs booktabs, or past 40 rows a `longtable`."""

        def entry(e: Entry) -> str:
            text = f"\\textbf{{{for_latex(e.text)}}}" if e.best else for_latex(e.text)
            return text + (f" {{\\scriptsize ({for_latex(e.aside)})}}" if e.aside else "")

        head = ["\\toprule", " & ".join(map(for_latex, self._header)) + " \\\\", "\\midrule"]
        blocks = [[" & ".join(map(entry, row)) + " \\\\" for row in rows] for rows in self._blocks]
        body = ["\n\\midrule\n".join(map("\n".join, blocks)), "\\bottomrule"]
        caption = f"\\caption{{{for_latex(' '.join([f'{self.title}.', *self.notes]))}}}"
        columns = f"{{{'l' * len(self._header)}}}"
        if sum(map(len, blocks)) > _ROWS_IN_A_FLOAT:
            lines = ["% Needs \\usepackage{booktabs,longtable}", f"\\begin{{longtable}}{columns}"]
            lines += [caption + " \\\\", *head, "\\endfirsthead", *head, "\\endhead"]
            lines += [*body, "\\end{longtable}"]
        else:
            lines = ["% Needs \\usepackage{booktabs}", "\\begin{table}", "\\centering", caption]
            lines += ["\\smallskip", f"\\begin{{tabular}}{columns}", *head, *body]
            lines += ["\\end{tabular}", "\\end{table}"]
        return "\n".join(lines) + "\n"

    def __str__(self) -> str:
        console = Console(file=(text := io.StringIO()), width=100, color_system=None)
        show(self, console)
        return text.getvalue()

    def _repr_markdown_(self) -> str:
        return self.markdown()


def show(table: Table, console: Console, most_rows: int | None = None) -> None:
    """Columns that do not fit the width go below, so that no number is cut or folded."""
    left, blocks = most_rows or sum(map(len, table._blocks)), []
    for block in table._blocks:
        if rows := block[:left]:
            blocks.append([list(map(_styled, row)) for row in rows])
            left -= len(rows)
    header = [Text(printable(text)) for text in table._header]
    lines = [header, *(row for block in blocks for row in block)]
    widths = [min(max(t.cell_len for t in column), 48) + 3 for column in zip(*lines, strict=True)]
    parts = [[0]]
    for index in range(1, len(header)):
        if len(parts[-1]) > 1 and sum(widths[i] for i in (*parts[-1], index)) - 3 > console.width:
            parts.append([0])
        parts[-1].append(index)

    console.print(Text(printable(table.title), "bold"))
    for part in parts:
        grid = RichTable(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
        for index in part:
            grid.add_column(header[index], overflow="fold")
        for rows_of_block in blocks:
            for row in rows_of_block:
                grid.add_row(*(row[index] for index in part))
            grid.add_section()
        console.print(grid)
        console.print()
    if hidden := sum(map(len, table._blocks)) - sum(map(len, blocks)):
        console.print(Text(f"The page has {hidden} more row(s).\n"))


def _styled(entry: Entry) -> Text:
    return Text.assemble(
        (printable(entry.text), "bold" if entry.best else ""), (printable(entry.tail), "dim")
    )
