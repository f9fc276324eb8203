"""The tokens of all the texts that have been read, end to end in a scratch file."""

import zlib
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from hpcfl.data.spool import Spool
from hpcfl.data.text.tokeniser import Tokeniser, Tokenising

_CHARACTERS, _TEXTS = 1 << 18, 1 << 12
"""The most that are tokenised at once."""
TOKENS_AT_ONCE = 1 << 20


class Corpus:
    """A reader adds texts, and keeps their numbers as `x`. A text takes 12 bytes of memory."""

    def __init__(self, asked: Tokenising, source: Tokeniser | None) -> None:
        self.asked, self.source = asked, source
        self.tokeniser = source
        """None until there is a text."""
        self._tokens: Spool | None = None
        self._offsets, self._checksums = array("q", [0]), array("I")

    def add(self, texts: Sequence[str]) -> np.ndarray:
        """Returns their numbers."""
        first, start, size = len(self._checksums), 0, 0
        self.tokeniser = self.tokeniser or self.asked.load()
        for stop, text in enumerate(texts, 1):
            size += len(text)
            if size > _CHARACTERS or stop - start == _TEXTS or stop == len(texts):
                self.add_tokens(self.tokeniser.split(texts[start:stop]))
                start, size = stop, 0
        return np.arange(first, len(self._checksums))

    def add_tokens(self, texts: Sequence[np.ndarray]) -> np.ndarray:
        if self._tokens is None:
            self._tokens = Spool((), np.int32)
        for tokens in texts:
            self._offsets.append(self._offsets[-1] + len(tokens))
            self._checksums.append(zlib.crc32(tokens.tobytes()))
        self._tokens.append(np.concatenate(texts))
        return np.arange(len(self._checksums) - len(texts), len(self._checksums))

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each text starts, and its length."""
        offsets = np.frombuffer(self._offsets, np.int64)
        return offsets[numbers], offsets[numbers + 1] - offsets[numbers]

    def checksums(self, numbers: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._checksums, np.uint32)[numbers]

    def at(self, places: np.ndarray) -> np.ndarray:
        assert self._tokens is not None
        return self._tokens[places]

    def tokens(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Those of some texts, a block at a time."""
        starts, lengths = self.spans(numbers)
        before = lengths.cumsum() - lengths
        cuts = np.flatnonzero(np.diff(before // TOKENS_AT_ONCE, prepend=-1)).tolist()
        for span in map(slice, cuts, [*cuts[1:], None]):
            shifts = (starts[span] - before[span]).repeat(lengths[span])
            yield self.at(shifts + before[span.start] + np.arange(len(shifts)))
