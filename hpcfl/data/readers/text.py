"""Text files, in the encodings that editors and spreadsheets save."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from hpcfl.data.readers.tree import File


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error("windows-1252", _as_windows_1252)


@contextmanager
def open_text(file: File) -> Iterator[IO[str]]:
    """Any line ending reads as a newline. Bytes that are not Unicode are taken as Windows-1252."""
    with file.open() as stream:
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        yield io.TextIOWrapper(stream, encoding, "windows-1252")  # type: ignore[type-var,unused-ignore]
