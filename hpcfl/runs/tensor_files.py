"""Write a safetensors file one array at a time. The library would hold all of it in memory.

Its `save_file` would not, but that makes a file which only its owner can read, and hides the
error number of a full disk.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hpcfl.files import write_whole


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> int:
    """Returns the file's CRC-32."""
    model = safetensors.numpy.save({name: np.zeros(1, a.dtype) for name, a in arrays.items()})
    return _write(path, model, arrays, lambda a: np.ascontiguousarray(a).reshape(-1).view(np.uint8))


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    import safetensors.torch

    from hpcfl.memory import bytes_of

    model = safetensors.torch.save(
        {name: t.new_zeros(1, device="cpu") for name, t in tensors.items()}
    )
    _write(path, model, tensors, lambda tensor: bytes_of(tensor.cpu().contiguous()))


def _write(path: Path, model: bytes, arrays: Mapping[str, Any], raw: Callable[[Any], Any]) -> int:
    """`model` is a file with the same names and types, from which the header is taken."""
    header, end, crc = json.loads(model[8:][: int.from_bytes(model[:8], "little")]), 0, 0
    names = sorted(arrays, key=lambda name: header[name]["data_offsets"])
    for name in names:
        start, end = end, end + arrays[name].nbytes
        header[name] |= {"shape": list(arrays[name].shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)

    def pieces() -> Iterator[Any]:
        nonlocal crc
        yield (start := len(text).to_bytes(8, "little") + text)
        crc = zlib.crc32(start)
        for name in names:
            if arrays[name].nbytes:
                yield (piece := raw(arrays[name]))
                crc = zlib.crc32(piece, crc)

    write_whole(path, pieces())
    return crc
