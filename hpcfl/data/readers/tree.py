"""The files of a folder or archive, behind one interface. Nothing is ever unpacked by name."""

import bz2
import functools
import gzip
import io
import lzma
import os
import posixpath
import re
import struct
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from hpcfl.data.spool import scratch_file
from hpcfl.errors import InputError
from hpcfl.files import home

ARCHIVES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
EXPANSION_FLOOR, EXPANSION_RATIO = 1 << 30, 200
"""A compressed file may expand to the floor plus this many times its size."""
MOST_FILES = 5_000_000
_PACKINGS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_DAMAGE = (
    *(OSError, EOFError, ValueError, NotImplementedError, OverflowError, struct.error),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError),
)


@contextmanager
def guard(name: object, *also: type[Exception]) -> Iterator[None]:
    """Put what a library raises on a bad file in words."""
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *also)
    try:
        yield
    except (InputError, MemoryError):
        raise
    except damage as error:
        if isinstance(error, OSError) and (error.errno or 22) != 22:
            raise  # A full disk or the like, not the file's fault.
        raise InputError(
            f"{name} is truncated or damaged ({error}); fetch or save it again"
        ) from None


def require_room(name: object, packed: int, expanded: int) -> None:
    if expanded > (limit := EXPANSION_FLOOR + EXPANSION_RATIO * packed):
        raise InputError(
            f"{name} expands past {limit / 2**30:.1f} GiB, the limit for its size; "
            "if you trust it, unpack it or save it without compression"
        )


@dataclass(frozen=True, slots=True)
class File:
    name: str
    """For messages."""
    opener: Callable[[], IO[bytes]] | None = None
    """For a member of an archive."""

    def __str__(self) -> str:
        return self.name

    def raw(self) -> IO[bytes]:
        return self.opener() if self.opener else open(self.name, "rb")  # noqa: PTH123

    def read(self) -> bytes:
        with guard(self), self.raw() as stream:
            return stream.read()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, seekable, and decompressed if it is gzip, bzip2 or xz by its first bytes."""
        with guard(self), self.raw() as stream:
            unpack = _PACKINGS.get(stream.read(3))
            if unpack is None:
                stream.seek(0)
                yield stream
                return
            packed = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            with unpack(stream) as source, scratch_file() as copy:
                while block := source.read(1 << 22):
                    require_room(self, packed, copy.tell() + len(block))
                    copy.write(block)
                copy.seek(0)
                yield copy


Tree = dict[str, File]
"""By path from the top, with `/` between the steps, in sorted order."""


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def _is_clutter(step: str) -> bool:
    return step.startswith((".", "~$")) or step in ("__MACOSX", "Thumbs.db", "desktop.ini")


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def walk(folder: Path) -> dict[str, str]:
    """The paths of a folder's files, by their names within it. Links are followed."""
    found, own = {}, os.path.realpath(home())

    def visit(path: str, prefix: str, above: tuple[str, ...]) -> None:
        if (real := os.path.realpath(path)) in above or (prefix and real == own):
            return
        with os.scandir(path) as entries:
            for entry in entries:
                if _is_clutter(entry.name):
                    continue
                if entry.is_dir():
                    visit(entry.path, f"{prefix}{plain_name(entry.name)}/", (*above, real))
                elif entry.is_file() or not Path(entry.path).exists():
                    found[prefix + plain_name(entry.name)] = entry.path
        if len(found) > MOST_FILES:
            raise InputError(f"{folder} has over {MOST_FILES:,} files; name the data's own folder")

    try:
        visit(str(folder), "", ())
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read ({error.strerror}); check its permissions"
        ) from None
    return dict(sorted(found.items()))


def open_archive(file: File) -> Tree:
    with guard(file):
        stream = file.raw()
        packed = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        magic = stream.read(3)
        stream.seek(0)
        if magic == b"PK\x03" or file.name.lower().endswith(".zip"):
            members = _zip_members(file, stream, packed)
        else:
            with stream:
                members = _tar_members(file, _PACKINGS.get(magic, lambda s: s)(stream), packed)
    kept = (name for name in sorted(members) if not any(map(_is_clutter, name.split("/"))))
    return {name: File(f"{file}: {name}", members[name]) for name in kept}


def _inside(name: str, file: File) -> str:
    path = posixpath.normpath(name.replace("\\", "/"))
    if path.split("/")[0] in ("", "..") or re.match(r"[A-Za-z]:/", path):
        raise InputError(
            f"{file} holds {name!r}, which points outside its folder; "
            "pack it again with relative paths"
        )
    return plain_name(path)


def _zip_members(file: File, stream: IO[bytes], packed: int) -> dict[str, Any]:
    archive, members = zipfile.ZipFile(stream), {}
    require_room(file, packed, sum(info.file_size for info in archive.infolist()))
    for info in archive.infolist():
        name = info.filename
        if info.flag_bits & 1:
            raise InputError(f"{file} needs a password; unpack it and name the folder")
        if not info.flag_bits & 0x800:  # macOS and Linux write UTF-8 without saying so.
            decoded = name.encode("cp437", "replace").decode(errors="replace")
            name = name if "\ufffd" in decoded else decoded
        path = _inside(name, file)
        if not name.endswith(("/", "\\")):
            members[path] = functools.partial(archive.open, info)
    return members


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end, and so loses the rest."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def _tar_members(file: File, stream: IO[bytes], packed: int) -> dict[str, Any]:
    """A compressed tar can only be read in order, so the content goes to one scratch file."""
    copy, members, links = scratch_file(), {}, {}
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            name = _inside(member.name, file)
            require_room(file, packed, max(member.offset_data, copy.tell()) + member.size)
            if member.issym() or member.islnk():
                start = posixpath.dirname(name) if member.issym() else ""
                links[name] = _inside(posixpath.join(start, member.linkname), file)
            elif member.isfile() and (content := archive.extractfile(member)):
                members[name] = functools.partial(_window, copy, copy.tell(), member.size)
                while block := content.read(min(member.size, 1 << 22)):
                    copy.write(block)
    while stream.read(1 << 22):  # The checksum of a compressed stream is at its very end.
        require_room(file, packed, stream.tell())
    copy.flush()
    for name, target in links.items():
        if target not in members:
            raise InputError(f"{file}: {name} is a link to no file; unpack it and name the folder")
        members[name] = members[target]
    return members


def _window(file: IO[bytes], start: int, size: int) -> IO[bytes]:
    return io.BufferedReader(_Window(file, start, size))


class _Window(io.RawIOBase):
    """A stretch of another file."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer)[: max(0, self._size - self._position)]
        count = os.preadv(self._file.fileno(), [part], self._start + self._position) if part else 0
        self._position += count
        return count
