"""Turn a data set into a store, once."""

import contextlib
import fcntl
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpcfl.data.build import Builder
from hpcfl.data.digests import Snapshot, value_digest
from hpcfl.data.notices import tell
from hpcfl.data.options import DataOptions
from hpcfl.data.partitions import PartitionOptions
from hpcfl.data.readers import find_reader
from hpcfl.data.reading import Reading
from hpcfl.data.store import FORMAT, read_manifest, write_manifest
from hpcfl.errors import InputError
from hpcfl.files import draft_of, home

_ABANDONED_SECONDS = 2 * 24 * 3600


def prepare(
    data: DataOptions,
    partition: PartitionOptions | None,
    categorical: bool,
    place: str,
    size: int | None = None,
) -> Path:
    """The folder of the store for these options, built if it is not there yet, and verified.

    A target has no partition. `categorical` says whether `y` holds classes or values. Image files
    of mixed sizes, or larger than `size`, are stored at that size.
    """
    reading = Reading(data, place, categorical, size, partition.leave_out if partition else None)
    reader = find_reader(reading)
    inputs = Snapshot(reader.files)
    recipe = {
        "format": FORMAT,
        "content": value_digest([reader.name, inputs.digest()]),
        "data": data.model_dump(exclude={"dataset", "root", "photos"}, exclude_defaults=True),
        "size": size if reader.resizes else None,
        "partition": partition.in_effect() if partition else None,
        "categorical": categorical,
    }
    path = home() / "stores" / value_digest(recipe)[:24]
    if not path.exists():
        with _turn(path, place):
            if not path.exists():
                with _draft(path) as draft:
                    facts = Builder(reader.read(), reading).build(draft, partition)
                    if inputs.has_changed():
                        raise InputError(
                            f"{data.dataset} changed while it was being read; "
                            "run the command again once it is complete"
                        )
                    write_manifest(draft, recipe | facts)
    for note in read_manifest(path)["notes"]:
        tell(f"{place}: {note}")
    return path


def check_classes(stores: Mapping[str, Path]) -> None:
    for place, path in stores.items():
        if len(classes := read_manifest(path)["classes"] or []) == 1:
            raise InputError(
                f"{place}: every training sample has the label {classes[0]!r}, so any model "
                f"would score 100%; check the folders' depth, or name the labels in {place}.label"
            )


def check_targets(stores: Mapping[str, Path]) -> None:
    """Refuse a target domain that clients train on; warn of a target that is just the source."""
    manifests = {place: read_manifest(path) for place, path in stores.items()}
    source = manifests.pop("source")
    for place, target in manifests.items():
        if target["content"] != source["content"]:
            continue
        shared = sorted(set(target["domains"]) & set(source["domains"]))
        if shared and (target["domains"] != source["domains"]):
            raise InputError(
                f"{place}: the clients train on its domain {shared[0]}, and pretraining must not "
                f"see the target; set partition.leave_out, source.domain or {place}.domain"
            )
        if target["domains"] == source["domains"]:
            tell(f"warning: {place} is the same data as the source, so it measures no transfer")


@contextlib.contextmanager
def _turn(path: Path, place: str) -> Iterator[None]:
    """Let one job build while the others wait. Without file locks all build, and the first wins."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_name(f".{path.name}.lock").open("a")
    except OSError as error:
        raise InputError(
            f"stores cannot be written to {path.parent} ({error.strerror}); "
            "set HPCFL_HOME to a folder of your own"
        ) from None
    with lock:
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                tell(f"{place}: waiting for another job, which is building the same store")
                fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            Path(lock.name).unlink(missing_ok=True)


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """A hidden folder that takes the store's name when the block ends well."""
    for old in path.parent.glob(".*.tmp"):
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(old)
    draft = draft_of(path)
    draft.mkdir()
    try:
        yield draft
        draft.rename(path)
    except OSError:
        if not path.exists():  # Otherwise another job has built the same store meanwhile.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
