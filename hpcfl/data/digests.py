"""Hashes of files' content, remembered for as long as the file system reports no change."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Mapping
from typing import Any

from hpcfl.errors import InputError
from hpcfl.files import home, write_whole

_TICK = 0.02
"""Seconds within which two writes may get the same time stamp."""
_COARSE_TICK = 2.0
"""The same, on file systems that keep whole seconds."""


def value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Snapshot:
    """Some files, by name, as the file system describes them now."""

    def __init__(self, paths: Mapping[str, str | os.PathLike[str]]) -> None:
        self._paths = sorted(paths.items())
        self._state, self._newest = self._look()

    def digest(self) -> str:
        """Follows from the names and the content alone."""
        memo = home() / "digests" / self._state
        with contextlib.suppress(OSError, ValueError):
            if len(known := bytes.fromhex(memo.read_text())) == 32:
                return known.hex()
        age = time.time() - self._newest / 1e9
        if 0 <= age < _TICK:
            time.sleep(_TICK - age)
        total = hashlib.sha256()
        for name, path in self._paths:
            content = hashlib.sha256()
            try:
                with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                    while block := file.read(1 << 18):
                        content.update(block)
            except OSError as error:
                raise _unreadable(path, error) from None
            total.update(os.fsencode(name) + b"\0" + content.digest())
        if self._paths and (self._newest % 10**9 or age > _COARSE_TICK):
            with contextlib.suppress(OSError):  # A read-only home only costs time.
                memo.parent.mkdir(parents=True, exist_ok=True)
                write_whole(memo, total.hexdigest())
        return total.hexdigest()

    def has_changed(self) -> bool:
        return self._look()[0] != self._state

    def _look(self) -> tuple[str, int]:
        # The change time cannot be set back, as `cp -p` and `rsync` do with the modification time.
        state, newest = hashlib.sha256(), 0
        for name, path in self._paths:
            try:
                s = os.stat(path)  # noqa: PTH116
            except OSError as error:
                raise _unreadable(path, error) from None
            state.update(os.fsencode(f"{name}\0{s.st_ino} {s.st_size} {s.st_mtime_ns} "))
            state.update(b"%d\0" % s.st_ctime_ns)
            newest = max(newest, s.st_ctime_ns)
        return state.hexdigest()[:32], newest


def _unreadable(path: object, error: OSError) -> InputError:
    return InputError(f"{path} cannot be read ({error.strerror}); check the path and permissions")
