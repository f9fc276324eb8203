"""Notice a file that repeats another's rows. Joined, one would be tested on the other's."""

import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hpcfl.data.dataset import UNSPLIT, Arrays
from hpcfl.data.readers.conventions import UCI, suffix_of
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Rows, blocks
from hpcfl.data.text.corpus import Corpus
from hpcfl.data.words import Words, as_category, plain
from hpcfl.errors import InputError
from hpcfl.keys import generator

_FEWEST_ROWS, _MOST_VALUES, _SHARE = 8, 256, 0.9
_FACTORS = generator(0, "copies").integers(2**63, size=_MOST_VALUES, dtype=np.uint64) | np.uint64(1)


@dataclass(frozen=True)
class _Content:
    file: str
    trains: bool
    rows: int
    distinct: np.ndarray
    """Hashes of its rows."""
    checksum: int
    """Of all of them, in any order."""


class Copies:
    def __init__(self) -> None:
        self._features: list[_Content] = []
        self._samples: list[_Content] = []

    def add(self, file: str, split: str, arrays: Arrays, texts: Corpus | None) -> None:
        x = texts.checksums(arrays["x"][:]) * _FACTORS[1] if texts else _hashes(arrays["x"])
        y = _hashes(arrays["y"]) >> np.uint64(1) if "y" in arrays else np.uint64(0)
        for contents, hashes in ((self._features, x), (self._samples, x ^ y)):
            if len(distinct := np.unique(hashes)) >= _FEWEST_ROWS:
                trains, checksum = split in (UNSPLIT, "train"), int(hashes.sum())
                contents.append(_Content(file, trains, len(hashes), distinct, checksum))

    def check(self, reading: Reading) -> None:
        """In another format and with the same labels, it is surely a copy. Else it may be meant."""
        for one, other, count in filter(_matters, _pairs(self._samples)):
            kinds = {suffix_of(one.file), suffix_of(other.file)}
            if len(kinds) > 1 and not kinds <= set(UCI):
                raise InputError(
                    f"{one.file} and {other.file} have {count:,} rows in common, so test rows "
                    "would be trained on; move the copy away"
                )
        for one, other, count in filter(_matters, _pairs(self._features)):
            names = ("/".join(content.file.split("/")[-2:]) for content in (one, other))
            reading.note(
                f"warning: {' and '.join(names)} have {count:,} rows in common, so test rows "
                "may be trained on; if one is a copy, move it away"
            )
            break


def _matters(pair: tuple[_Content, _Content, int]) -> bool:
    return pair[0].file != pair[1].file and (pair[0].trains or pair[1].trains)


def _pairs(contents: list[_Content]) -> Iterator[tuple[_Content, _Content, int]]:
    """Files that are equal, and files of varied rows of which one is mostly in the other."""
    seen, varied = dict[int, _Content](), []
    for content in contents:
        if (twin := seen.setdefault(content.checksum, content)) is not content:
            yield twin, content, content.rows
        # Rows that repeat within a file are of few kinds, and so also repeat in others.
        elif len(content.distinct) >= _SHARE * content.rows:
            varied.append(content)
    if len(varied) < 2:
        return
    hashes = [content.distinct for content in varied]
    holders = np.repeat(np.arange(len(varied)), list(map(len, hashes)))
    _, first, kinds = np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)
    again = holders != (earliest := holders[first][kinds])
    shared = Counter(zip(earliest[again].tolist(), holders[again].tolist(), strict=True))
    for (one, other), count in shared.items():
        if count >= _SHARE * min(len(hashes[one]), len(hashes[other])):
            yield varied[one], varied[other], count


def _hashes(array: Rows) -> np.ndarray:
    """One for each row. Numbers count in float32, since formats keep more or fewer digits."""
    if array.dtype.kind in "US":
        words = Words.of(
            array if isinstance(array, Words) else array[:].reshape(len(array), -1)[:, 0]
        )
        codes = [zlib.crc32(as_category(plain(word)).encode()) for word in words.distinct.tolist()]
        return (np.array(codes, np.uint64) * _FACTORS[0])[words.codes]
    hashes = []
    for _, block in blocks(array):
        rows = block.reshape(len(block), -1)
        with np.errstate(over="ignore"):
            values = rows[:, :: -(-rows.shape[1] // _MOST_VALUES)].astype(np.float32)
        bits = np.nan_to_num(values, nan=1e-37).view(np.uint32).astype(np.uint64)
        hashes.append((bits * _FACTORS[: bits.shape[1]]).sum(1))
    return np.concatenate(hashes)
