"""Write a run folder. One rank does, and one job at a time."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from hpcfl.errors import InputError
from hpcfl.files import strict_json, write_json, write_whole
from hpcfl.runs import code
from hpcfl.runs.run import FORMAT, Run

_OURS = ("config.toml", "metrics.jsonl", "result.json", "model.safetensors", "checkpoints")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.run = path, Run(path)
        self._lock: filelock.BaseFileLock | None = None

    def saved_config(self) -> dict[str, Any]:
        """The config of the run that is here, or nothing. Refuses a folder with others' files."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file; name a folder")
        clashes = [name for name in _OURS if (self.path / name).exists()]
        if clashes and not (self.run.record and self.run.config):
            raise InputError(
                f"{self.path} is not a run folder, and its {clashes[0]} would be overwritten; "
                "choose another folder"
            )
        return self.run.config

    def claim(self, expected: Mapping[str, Any]) -> None:
        """Take the folder, if its config is still `expected`. The claim dies with the process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock", timeout=5)
            lock.acquire()
            self._lock = lock
        except filelock.Timeout:
            pass
        except OSError as error:
            raise InputError(
                f"cannot write to {self.path} ({error}); choose another folder"
            ) from None
        if self._lock is None or self.run.config != expected:
            raise InputError(
                f"another job is using {self.path}; wait for it, or choose another folder"
            )

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def begin(self, settings: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        code.keep_copies(self.run, record["code"])
        for name in ("result.json", "error.log"):
            (self.path / name).unlink(missing_ok=True)
        write_json(self.path / "run.json", {"format": FORMAT, **record})
        write_whole(self.path / "config.toml", tomli_w.dumps(settings))

    def rewind(self, round: int) -> None:
        """Drop the rows after a round: they are about to be run again."""
        rows = [json.dumps(row) + "\n" for row in self.run.metrics if row["round"] <= round]
        write_whole(self.path / "metrics.jsonl", "".join(rows))

    def log(self, row: Mapping[str, Any], durably: bool) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(strict_json(row) + "\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())

    def write_weights(self, name: str, weights: Mapping[str, Any]) -> None:
        import safetensors.torch

        write_whole(self.path / f"{name}.safetensors", safetensors.torch.save(dict(weights)))

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_json(self.path / "result.json", dict(result))
