"""Find a data set's files and read them."""

from hpcfl.data.names import NAMED_SETS
from hpcfl.data.readers.named import find_named
from hpcfl.data.readers.own import Reader, find_own
from hpcfl.data.reading import Reading
from hpcfl.errors import InputError

__all__ = ["Reader", "find_reader"]


def find_reader(reading: Reading) -> Reader:
    """Downloads what is missing, but reads nothing yet."""
    options = reading.options
    if not options.dataset:
        raise InputError(f"{reading.place}.dataset: is empty; give a named set or a path")
    if options.photos and options.dataset != "mnist-m":
        raise InputError(f"{reading.place}.photos: is only for mnist-m; remove it")
    if options.dataset in NAMED_SETS:
        return find_named(reading)
    return find_own(options.dataset, reading)
