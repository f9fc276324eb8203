"""The names in one cell, as people type them or as Python, numpy, R, SQL and JSON write lists."""

import json
import re

from hpcfl.data.words import as_category, plain

_QUOTED = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'
_LIST = re.compile(
    r"\[(.*)\]|\{(.*)\}|c\((.*)\)|(?:set|list)?\(()\)|(?:character|integer)\(0()\)"
    rf"|\(((?:{_QUOTED}|[\d ]+),.*)\)",
    re.DOTALL,
)
_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")
_NUMBERS = re.compile(r"([-\d.\s]|True|False|nan)+")
_ELLIPSIS = re.compile(r"(\d\.?|True|False|['\"]),?\s+\.\.\.(,|\s|$)")
"""numpy and pandas shorten a long list in this way."""


def is_list(cell: str, quoted: bool = False) -> bool:
    """`quoted`: of names in quotes, whose own commas or bars separate nothing."""
    inner = _within_brackets(cell)
    return inner is not None and (not quoted or bool(re.search(_QUOTED, inner)))


def names_in(cell: str, separator: str) -> list[str]:
    """Raises ValueError for a list that is nested or cut short."""
    inner = _within_brackets(cell)
    if re.match(r"""\[['"]""", cell) if inner is None else _ELLIPSIS.search(inner):
        raise ValueError(f"the list of labels {cell[:40]!r} is not whole; save it again in full")
    if inner is not None:
        if re.match(rf"[\[{{(]|({_QUOTED})\s*:" + r"|\d+: " * (cell[0] == "{"), inner):
            raise ValueError(f"the labels {cell[:40]!r} are no flat list; list only their names")
        if _NUMBERS.fullmatch(inner):
            inner, separator = plain(inner), " "
        elif is_list(cell, quoted=True):
            separator = ","
        cell = inner
    end = rf"(?={re.escape(separator)}|$)"
    # numpy puts only a space between two names in quotes.
    one = rf"""\s*(?:({_QUOTED})(?:\s*{end}|(?=\s+['"]))|(.*?){end})(?:{re.escape(separator)})?"""
    found = re.findall(one, cell, re.DOTALL)
    names = (plain(_unquoted(quoted) if quoted else bare) for quoted, bare in found)
    return [as_category(name) for name in names if name]


def _within_brackets(cell: str) -> str | None:
    listed = _LIST.fullmatch(_SCALAR.sub(r"\1", cell))
    return listed[listed.lastindex or 0].strip() if listed else None


def _unquoted(name: str) -> str:
    try:
        return str(json.loads(name))
    except ValueError:
        return re.sub(r"""\\(['"\\])""", r"\1", name[1:-1])
