"""Notice a file that repeats another's rows. Joined, one would be tested on the other's."""

from collections import Counter

import numpy as np

from hpcfl.data.readers.conventions import suffix_of
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Rows, blocks
from hpcfl.errors import InputError
from hpcfl.keys import generator

_FEWEST_ROWS, _MOST_VALUES, _SHARE = 8, 256, 0.9


class Copies:
    def __init__(self) -> None:
        self._files: list[str] = []
        self._hashes: list[np.ndarray] = []
        self._factors = generator(0, "copies").integers(2**63, size=_MOST_VALUES, dtype=np.uint64)

    def add(self, file: str, x: Rows) -> None:
        """Rows that repeat within a file are of few kinds, and so also repeat in others."""
        if len(x) >= _FEWEST_ROWS:
            distinct = np.unique(np.concatenate([self._hash(block) for _, block in blocks(x)]))
            if len(distinct) >= _SHARE * len(x):
                self._files.append(file)
                self._hashes.append(distinct)

    def _hash(self, block: np.ndarray) -> np.ndarray:
        """In float32, since formats keep different numbers of digits."""
        rows = block.reshape(len(block), -1)
        with np.errstate(over="ignore"):
            values = rows[:, :: -(-rows.shape[1] // _MOST_VALUES)].astype(np.float32)
        bits = np.nan_to_num(values, nan=1e-37).view(np.uint32).astype(np.uint64)
        return (bits * self._factors[: bits.shape[1]]).sum(1)

    def check(self, reading: Reading) -> None:
        """In another format, it is surely a copy. In the same, it may be meant."""
        if len(self._files) < 2:
            return
        sizes = list(map(len, self._hashes))
        holders = np.repeat(np.arange(len(sizes)), sizes)
        _, first, kinds = np.unique(
            np.concatenate(self._hashes), return_index=True, return_inverse=True
        )
        again = holders != (earliest := holders[first][kinds])
        pairs = Counter(zip(earliest[again].tolist(), holders[again].tolist(), strict=True))
        for (one, other), count in pairs.most_common():
            names = self._files[one], self._files[other]
            if count < _SHARE * min(sizes[one], sizes[other]) or names[0] == names[1]:
                continue
            if suffix_of(names[0]) != suffix_of(names[1]):
                raise InputError(
                    f"{names[0]} and {names[1]} have {count:,} rows in common, so test rows "
                    "would be trained on; move the copy away"
                )
            short = ["/".join(name.split("/")[-2:]) for name in names]
            reading.note(
                f"warning: {short[0]} and {short[1]} have {count:,} rows in common, so test rows "
                "may be trained on; if one is a copy, move it away"
            )
            return
