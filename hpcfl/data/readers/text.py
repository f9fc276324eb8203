"""Text files, in the encodings that editors and spreadsheets save."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from hpcfl.data.readers.tree import File


@contextmanager
def open_text(file: File) -> Iterator[IO[str]]:
    """Any line ending reads as a newline. Text that is not Unicode is taken as Windows-1252."""
    with file.open() as stream:
        encoding = _encoding(stream)
        stream.seek(0)
        yield io.TextIOWrapper(stream, encoding)  # type: ignore[type-var,unused-ignore]


def _encoding(stream: IO[bytes]) -> str:
    head = stream.read(4)
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if head[:2].count(0) == 1:
        return "utf-16-le" if head[0] else "utf-16-be"
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        decoder.decode(head)
        while block := stream.read(1 << 22):
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"
