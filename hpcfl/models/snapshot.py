"""A copy of a module's state that is seldom read again. A large one waits on the disk."""

import contextlib
import tempfile
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from hpcfl.memory import LARGE_MODEL, bytes_of
from hpcfl.models.network import Network


def snapshot(network: Network) -> Mapping[str, Tensor]:
    """For `network.load`. It leaves out the frozen parameters, which nothing changes."""
    parameters = network.module.named_parameters(remove_duplicate=False)
    frozen = {name for name, parameter in parameters if not parameter.requires_grad}
    state = {k: v for k, v in network.module.state_dict().items() if k not in frozen}
    if sum(tensor.nbytes for tensor in state.values()) >= LARGE_MODEL:
        with contextlib.suppress(OSError):  # Without room in the temporary folder, memory will do.
            return _OnDisk(state)
    return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}


class _OnDisk(Mapping[str, Tensor]):
    """In a file without a name, which goes with the process."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)
        self._places: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
        for name, tensor in state.items():
            self._places[name] = self._file.tell(), tensor.shape, tensor.dtype
            self._file.write(bytes_of(tensor.cpu().contiguous()))
        self._file.flush()

    def __getitem__(self, name: str) -> Tensor:
        start, shape, dtype = self._places[name]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(start)
        if self._file.readinto(bytes_of(tensor)) != tensor.nbytes:
            raise OSError(f"the scratch file has lost the weights {name}")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
