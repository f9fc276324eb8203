"""Read the arrays, lists and dicts in a pickle without letting it call anything."""

import pickle
from typing import IO, Any

import numpy as np

from hpcfl.errors import InputError


class _Type:
    """Stands in for numpy.dtype."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        self.dtype = np.dtype(code.decode() if isinstance(code, bytes) else str(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] in (">", b">"):
            self.dtype = self.dtype.newbyteorder(">")


class _Array:
    """Stands in for numpy.ndarray, whose own constructor can be made to read any memory."""

    value: np.ndarray

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, fortran, content = state[-4:]
        if isinstance(content, list):
            flat = np.fromiter(map(_unwrap, content), object, len(content))
        else:
            flat = np.frombuffer(content, kind.dtype)
        self.value = flat.reshape(shape, order="F" if fortran else "C")


def _from_buffer(content: bytes, kind: _Type, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((shape, kind, order == "F", content))
    return array


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Type,
    ("numpy", "ndarray"): _Array,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): lambda kind, content: np.frombuffer(content, kind.dtype)[0].item(),
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
}


def load(stream: IO[bytes], name: object) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, attribute: str) -> Any:
            if stand_in := _STAND_INS.get((module.partition(".")[0], attribute)):
                # Wrapped, so that the pickle cannot set attributes of the stand-in itself.
                return lambda *arguments: stand_in(*arguments)
            raise InputError(
                f"{name} is a pickle that would run code ({module}.{attribute}); "
                "hpcfl never does that, so save plain arrays of numbers or text"
            )

    try:
        loaded = Unpickler(stream, encoding="bytes").load()
        if isinstance(loaded, dict):
            return {
                k.decode() if isinstance(k, bytes) else k: _unwrap(v) for k, v in loaded.items()
            }
        return _unwrap(loaded)
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(
            f"{name} is truncated or damaged ({type(error).__name__}: {error}); "
            "fetch or save it again"
        ) from None


def _unwrap(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unwrap(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and value and isinstance(value[0], _Array | dict):
        return list(map(_unwrap, value))
    return value.value if isinstance(value, _Array) else value
