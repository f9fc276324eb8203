"""Write a run folder. One rank does, and one job at a time."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from hpcfl.errors import HpcflError, InputError
from hpcfl.files import strict_json, write_json, write_whole
from hpcfl.heartbeat import Phase, phase
from hpcfl.runs import (
    checkpoints,
    checksums,
    claims,
    client_models,
    clients,
    code,
    extension,
    predictions,
)
from hpcfl.runs.clients import CLIENTS
from hpcfl.runs.result import Result
from hpcfl.runs.run import (
    FORMAT,
    Run,
    has_begun,
    has_model,
    is_run,
    last_round,
    lost_file,
    result_of,
)
from hpcfl.runs.set_aside import is_half_moved
from hpcfl.runs.tensor_files import write_tensors
from hpcfl.runs.weights import (
    ADAPTER_CONFIG,
    ADAPTERS,
    METHOD,
    TRAINED,
    WHOLE,
    file_in,
    write_trained,
)

if TYPE_CHECKING:
    from hpcfl.engine.tally import Tally

_OURS: tuple[str, ...] = ("config.toml", "metrics.jsonl", "result.json", WHOLE, "checkpoints")
_OURS += (TRAINED, ADAPTERS, ADAPTER_CONFIG, METHOD, CLIENTS, client_models.CLIENT_MODELS)
_OURS += (checksums.CHECKSUMS,)
_OURS += tuple(file.name for n in (None, 0) for file in predictions.files_of(Path(), n))


class RunFolder:
    def __init__(self, path: Path, listener: Callable[[str], None] | None = None) -> None:
        """`listener` is given each line of the metrics once, in order."""
        self.path, self.run, self._listener = path, Run(path), listener
        self._told = 0
        self._claim, self._holds = claims.Claim(path), False
        self.checkpoints, self.config_file = path / "checkpoints", path / "config.toml"

    def has_checkpoint(self) -> bool:
        return checkpoints.newest(self.checkpoints) is not None

    def has_whole_checkpoint(self) -> bool:
        return checkpoints.newest_whole(self.checkpoints) is not None

    def is_blank(self) -> bool:
        """Whether it holds no round and no model."""
        logged = (last_round(self.run) or [0])[0]
        return not (logged or self.has_checkpoint() or has_model(self.run))

    def damaged_files(self) -> tuple[str, ...]:
        """Those files of weights that are missing, or are not as they were written."""
        model = (file_in(self.path) or self.path / WHOLE).name
        sums: Mapping[str, int | None] = checksums.read(self.path) or {model: None}
        return tuple(n for n, crc in sums.items() if not checksums.is_whole(self.path / n, crc))

    def saved_config(self) -> dict[str, Any]:
        """The config of the run that is here, or nothing. Refuses a folder with others' files."""
        self.refuse_others_files()
        if self._clashes() and (error := lost_file(self.run)):
            raise error
        return self.run.config

    def refuse_others_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file; name a folder")
        if (clashes := self._clashes()) and not (is_run(self.path) or is_half_moved(self.path)):
            raise InputError(
                f"{self.path} is not a run folder, and its {clashes[0]} would be overwritten; "
                "choose another folder"
            )
        for name, owner in ((CLIENTS, clients), (client_models.CLIENT_MODELS, client_models)):
            if owner.is_foreign(self.path / name):
                raise _not_ours(self.path / name)

    def refuse_others_predictions(self, targets: int) -> None:
        """Version 0.1.0 wrote none, so a user may have given these names to files of their own."""
        for target in (None, *range(targets)):
            for file in filter(predictions.is_foreign, predictions.files_of(self.path, target)):
                raise _not_ours(file)

    def refuse_others_features(self, features: Mapping[str, Any]) -> None:
        """Before these are written. A kill can leave them here without a run.json that says so."""
        file = self.path / "features.json"
        if not file.exists() or self.run.record.get("features"):
            return
        with contextlib.suppress(OSError, ValueError):
            if json.loads(file.read_bytes()) == json.loads(strict_json(features)):
                return
        raise _not_ours(file)

    def _clashes(self) -> list[str]:
        return [name for name in _OURS if (self.path / name).exists()]

    def claim(self) -> str:
        """Take the folder. Returns the token for `share_claim`."""
        if self._holds:
            return self._claim.token
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._holds = True
            with phase(Phase.EXCUSED):
                rival = self._claim.take()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputError(
                f"cannot write to {self.path} ({error}); choose another folder"
            ) from None
        if rival:
            raise InputError(
                f"another job is using {self.path} ({claims.describe(rival)}); "
                "wait for it, or choose another folder"
            )
        return self._claim.token

    def share_claim(self, token: str) -> None:
        """So that any rank can record a failure."""
        self._claim = claims.Claim(self.path, token) if token != self._claim.token else self._claim

    def release(self) -> None:
        if self._holds:
            self._claim.release()

    def begin(
        self,
        settings: Mapping[str, Any],
        record: Mapping[str, Any],
        copies: Mapping[str, Path],
        features: Mapping[str, Any] | None = None,
    ) -> None:
        """`copies` says where to read a file that the config names, if not at its own path."""
        code.keep_copies(self.run, record["code"], copies)
        checkpoints.discard_drafts(self.checkpoints)
        client_models.discard_draft(self.path)
        if self.run.status == "finished":
            extension.keep_finished(self.run)
        elif not features and self.run.record.get("features") and self.is_blank():
            (self.path / "features.json").unlink(missing_ok=True)
        stale = [self.path / name for name in ("result.json", "error.log")]
        for path in (*stale, *self.path.glob(".[!.]*.????????.tmp")):
            path.unlink(missing_ok=True)
        if features:
            write_json(self.path / "features.json", features)
        write_json(self.path / "run.json", {"format": FORMAT, **record})
        write_whole(self.config_file, tomli_w.dumps(settings))

    def rewind(self, round: int) -> tuple[int, float]:
        """Drop the rows after a round, which run again.

        Returns how many rows up to it are missing, and the seconds of the longest round so far.
        """
        path, rows, longest = self.path / "metrics.jsonl", {}, 0.0
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # A power cut can leave anything after the last row that was flushed.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if row["round"] <= round:
                    rows[row["round"]] = line + b"\n"
                longest = max(longest, row["seconds"])
        write_whole(path, b"".join(rows.values()))
        self._claim.note(round=round, since=time.time())
        return round - len(rows), longest

    def copy_metrics(self, parent: Run, rounds: int) -> None:
        """Rows after `rounds` belong to an extension that diverged."""
        self.write_metrics([row for row in parent.metrics if row["round"] <= rounds])

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_whole(self.path / "metrics.jsonl", "".join(strict_json(row) + "\n" for row in rows))

    def log(self, row: Mapping[str, Any], durably: bool) -> None:
        self._claim.check()
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(strict_json(row) + "\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())

    def tell(self, rows: Iterable[Mapping[str, Any]] | None = None) -> None:
        """Give the listener those of the rows, or of the saved ones, that it has not had."""
        if self._listener is None:
            return
        for row in self.run.metrics if rows is None else rows:
            if row["round"] > self._told:
                self._told = row["round"]
                self._listener(strict_json(row))

    def complete_row(self, round: int, scores: Mapping[str, float]) -> None:
        rows = self.run.metrics
        if rows and rows[-1]["round"] == round and scores.keys() - rows[-1].keys():
            rows[-1] |= scores
            self.write_metrics(rows)

    def keep_damaged(self, names: Iterable[str]) -> None:
        """In case a user has put such a file there on purpose."""
        for file in (self.path / name for name in names if "/" not in name):
            if file.exists():
                file.replace(file.with_name(f"damaged-{file.name}"))

    def is_restored(self, sums: Mapping[str, int]) -> bool:
        """If the files have these checksums once more, they are recorded again."""
        if not (sums and all(checksums.is_whole(self.path / n, crc) for n, crc in sums.items())):
            return False
        checksums.write(self.path, sums)
        return True

    @contextlib.contextmanager
    def noticing_loss(self) -> Iterator[None]:
        """A folder that is deleted in the middle of a write."""
        try:
            yield
        except FileNotFoundError:
            if self._holds:
                self._claim.check()
            raise

    @contextlib.contextmanager
    def replacing_model(self, parent: Run | None) -> Iterator[None]:
        """The clients' models are saved as differences, so none may stand beside another model."""
        self._claim.check()
        extension.drop_finished(self.run)
        checkpoints.prune(self.checkpoints)
        checksums.write(self.path, {})
        if parent:
            client_models.draft_from(parent.path, self.path)
            predictions.copy_tested(parent.path, self.path)
            if (parent.path / METHOD).is_file():
                write_whole(self.path / METHOD, (parent.path / METHOD).read_bytes())
        client_models.withdraw(self.path)
        yield
        client_models.publish(self.path)
        files = [file_in(self.path), self.path / METHOD, *client_models.files_in(self.path)]
        checksums.add(self.path, (file for file in files if file and file.is_file()))

    def write_method(self, tensors: Mapping[str, Any]) -> None:
        write_tensors(self.path / METHOD, tensors)

    def write_weights(self, weights: Mapping[str, Any], target: int | None = None) -> None:
        """The pretrained model, or what was fine-tuned on the target of this number."""
        self._claim.check()
        name = "model" if target is None else f"finetuned-{target}"
        write_tensors(file := self.path / f"{name}.safetensors", weights)
        if target is not None:
            checksums.add(self.path, [file])

    def write_trained(
        self, weights: Mapping[str, Any], adapter_config: Mapping[str, Any] | None
    ) -> None:
        """The pretrained model without its frozen base."""
        self._claim.check()
        write_trained(self.path, weights, adapter_config)

    def write_tested(
        self, tally: "Tally", target: int | None = None, name: str | None = None, each: bool = True
    ) -> None:
        """The test predictions of the source, or of a target. `each`: also sample by sample."""
        self._claim.check()
        outcomes = tally.first.tolist() if each else []
        predictions.write_tested(self.path, target, tally.classes, tally.pairs, outcomes, name)

    def write_clients(self, table: Mapping[str, Any]) -> None:
        """The columns of `clients.table_of`, for the pretrained model."""
        self._claim.check()
        clients.write(self.path / CLIENTS, table)

    def copy_clients(self, parent: Run) -> None:
        """A pretraining of version 0.1.0 has no such table."""
        self._claim.check()
        if (file := parent.path / CLIENTS).is_file() and not clients.is_foreign(file):
            write_whole(self.path / CLIENTS, file.read_bytes())

    def write_result(self, result: Result) -> None:
        self._claim.check()
        write_json(self.path / "result.json", result.to_json())

    def write_failure(self, result: Result, trace: str | None) -> None:
        checkpoints.discard_drafts(self.checkpoints)  # That makes room on a full disk.
        self.write_result(result)
        if trace:
            write_whole(self.path / "error.log", trace)


def _not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} is not hpcfl's, and would be overwritten; rename it, or choose another folder"
    )


def write_stall(path: Path, error: HpcflError, traces: str) -> None:
    """For the sentinel of the rank that owns the folder, since the rank may never write again."""
    run = Run(path)
    if has_begun(run) and not run.result:
        write_whole(path / "error.log", traces)
        write_json(path / "result.json", Result(error.status, str(error)).to_json())


def share_divergence(parent: Run, path: Path, settings: Mapping[str, Any]) -> None:
    """Write the folder of a run whose pretraining diverged, as if it had done so by itself."""
    path.mkdir(parents=True, exist_ok=True)
    write_json(path / "run.json", parent.record)
    write_whole(
        path / "config.toml", tomli_w.dumps({**settings, "engine": parent.config["engine"]})
    )
    write_whole(path / "metrics.jsonl", (parent.path / "metrics.jsonl").read_bytes())
    write_json(
        path / "result.json", replace(result_of(parent), pretrained=str(parent.path)).to_json()
    )
