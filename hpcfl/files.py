"""Files that are whole or absent."""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs


def home() -> Path:
    """Where stores and downloads live."""
    folder = os.environ.get("HPCFL_HOME") or platformdirs.user_cache_dir("hpcfl")
    return Path(folder).expanduser().absolute()


def draft_of(path: Path) -> Path:
    """A hidden name beside `path`, which no other writer has."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def write_whole(path: Path, content: bytes | str | Iterator[bytes]) -> None:
    """Write under a temporary name, flush to the disk, then rename."""
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            content = content.encode() if isinstance(content, str) else content
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser takes: a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, strict_json(value, indent=2) + "\n")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tail(path: Path) -> tuple[list[str], float] | None:
    """A text file's last lines and when it was changed, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            facts = os.fstat(file.fileno())
            file.seek(max(0, facts.st_size - (1 << 14)))
            return file.read().decode(errors="replace").splitlines(), facts.st_mtime
    except OSError:
        return None


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
