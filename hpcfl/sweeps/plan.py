"""Check a sweep's runs, name their folders, and decide which of them share a pretraining."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpcfl.config.assembly import Assembly, assemble
from hpcfl.config.defaults import without_defaults
from hpcfl.config.older import OLDER_ENGINE, predates_kernels
from hpcfl.config.overrides import data_tables, leaves
from hpcfl.config.request import Request, add_object, make_request
from hpcfl.config.schema import without
from hpcfl.data.trace import trace_digest
from hpcfl.errors import HpcflError
from hpcfl.experiment.compatibility import require_one_name, require_same_data
from hpcfl.experiment.rehearsal import rehearse
from hpcfl.experiment.revisions import commits_of, fetch_model, with_model
from hpcfl.models.hub_modules import HubModel
from hpcfl.models.pretrained import commit_of, fetch
from hpcfl.options import Role
from hpcfl.runs import code
from hpcfl.runs.handover import handover
from hpcfl.runs.ledger import PRETRAININGS, RUNS, Entry, Ledger
from hpcfl.runs.model import init_digest, require_same_base
from hpcfl.runs.result import OVER
from hpcfl.runs.run import Run, has_begun
from hpcfl.sweeps.grid import Point
from hpcfl.sweeps.lineage import Lineage
from hpcfl.sweeps.names import digest, name_of
from hpcfl.sweeps.status import ACTIVE


@dataclass(frozen=True)
class SweepRun:
    """A point of the grid, checked and named."""

    point: Point
    request: Request
    assembly: Assembly
    entry: Entry


@dataclass(frozen=True)
class Chain:
    """Requests that go to one job: a run, with those that share it or grow from it."""

    requests: list[Request]
    waits_for: str | None = None
    """A job that is at work on the pretraining."""
    cluster: str | None = None
    """That job's."""


def check(points: Sequence[Point], out: Path) -> list[SweepRun]:
    """Validate every config. Nothing is written to the sweep's folder."""
    runs, objects = {}, dict[str, Any]()
    for point in points:
        with _about(point):
            request = make_request(point.settings, out)
            for name, value in request.objects.items():
                add_object(objects, name, value)
            assembly = assemble(request.settings, request.objects)
        config = dict(leaves(assembly.config.settings()))
        # Without defaults, so that an option added to hpcfl later renames no folder.
        chosen = without(Role.IGNORED, without_defaults(assembly.config))
        if predates_kernels(request.settings):  # Those values are no choice of the user's.
            for name in OLDER_ENGINE.keys() - request.settings["engine"].keys():
                del chosen["engine"][name]
        probes = assembly.config.evaluate.probe_every
        entry = Entry(
            folder=f"{RUNS}/{name_of(config, chosen)}",
            arm=point.arm,
            options=dict.fromkeys([*point.own, *point.swept, "seed"]),
            pretraining=name_of(
                config, chosen if probes else without(Role.AFTER_PRETRAINING, chosen)
            ),
            given=[key for key, _ in leaves(without(Role.IGNORED, request.settings))],
            config=config,
        )
        # The code is compared once for the whole sweep, and the copy is what runs.
        digests = code.digests(request.settings, request.digests)
        request = replace(request, out=out / entry.folder, force=True, digests=digests)
        request = replace(request, data_may_move=True)
        runs[entry.folder, point.arm] = SweepRun(point, request, assembly, entry)
    return list(runs.values())


def pin(runs: Sequence[SweepRun], ledger: Ledger) -> list[SweepRun]:
    """The runs, with each name on the hub at the commit that the sweep began with."""
    if not any(run.assembly.parts.model.hub or run.assembly.config.model.init for run in runs):
        return list(runs)
    folders = {folder for entry in ledger.runs for folder in (entry.folder, entry.after) if folder}
    earlier = [Run(ledger.folder / folder) for folder in sorted(folders)]
    earlier = [run for run in earlier if has_begun(run)]
    commits, found, pinned = commits_of(earlier), dict[str, HubModel](), []
    for run in runs:
        assembly, builder = run.assembly, run.assembly.parts.model
        name, init = assembly.config.model.name, assembly.config.model.init
        with _about(run.point):
            if builder.hub and name not in found:
                found[name] = hub = fetch_model(assembly, commits).hub or builder.hub
                origin = hub.origin()
                commits |= {name: origin["revision"]} if origin["revision"] else {}
                for other in earlier:
                    if other.config["model"]["name"] == name:
                        require_same_base(other, origin["hash"])
            if init and init not in commits and (commit := commit_of(init, fetch(init))):
                commits[init] = commit
        if builder.hub:
            assembly = with_model(assembly, replace(builder, build=found[name]))
        pinned.append(
            replace(run, assembly=assembly, request=replace(run.request, commits=commits))
        )
    return pinned


def prepare(runs: Sequence[SweepRun], ledger: Ledger, states: Mapping[str, str]) -> None:
    """Build each store once, and try each kind of run up to its first round."""
    pretrained = defaultdict(set)
    for entry in ledger.runs:
        pretrained[entry.pretraining].add(entry.after or entry.folder)
    built: dict[str, dict[str, Path]] = {}
    names: dict[Path, str] = {}
    others: dict[tuple[str | None, str | None], dict[str, str]] = {}
    rehearsed = set()
    for run in runs:
        settings, begun = run.assembly.config.settings(), Run(run.request.out)
        tables = [settings[name] for name in ("partition", "task", "input")]
        data = digest([data_tables(settings), *tables, settings["model"]["name"]])
        # Runs that differ only in their seeds and in the size of a real number are of one kind.
        config = run.entry.config.items()
        kind = digest(
            {k: bool(v) if isinstance(v, float) else v for k, v in config if k[-4:] != "seed"}
        )
        with _about(run.point):
            if data not in built:
                built[data] = run.assembly.prepare_stores()
                for place, table in data_tables(settings).items():
                    store, name = built[data][place], table["dataset"]
                    require_one_name(place, names.setdefault(store, name), name)
            stores, files = built[data], (settings["model"].get("init"), _trace_of(run.assembly))
            if files not in others:
                others[files] = other_contents(run.assembly)
            contents = {place: path.name for place, path in stores.items()} | others[files]
            _require_contents(begun, contents, stores)
            early = {"source": contents["source"]} | others[files]
            if run.entry.after:  # Only the pretraining has read the trace.
                _require_contents(Run(ledger.folder / run.entry.after), early, stores)
            if states[run.entry.folder] in OVER + ACTIVE:
                continue
            for folder in pretrained[run.entry.pretraining]:
                _require_contents(Run(ledger.folder / folder), early, stores)
            if kind not in rehearsed:
                rehearse(run.assembly, built[data], run.request.commits or {})
                rehearsed.add(kind)


def other_contents(assembly: Assembly) -> dict[str, str]:
    """A hash of each file that a run reads beside its stores. The hub's are pinned instead."""
    found, init = {}, assembly.config.model.init
    if trace := _trace_of(assembly):
        found["system.trace"] = trace_digest(trace)
    if init and Path(init).is_absolute():
        found["model.init"] = init_digest(fetch(init))
    return found


def _trace_of(assembly: Assembly) -> str | None:
    return assembly.config.system.trace if assembly.config.system else None


def _require_contents(run: Run, contents: Mapping[str, str], stores: Mapping[str, Path]) -> None:
    """Of those that it has read. It has no target if its shared pretraining diverged."""
    if seen := run.record.get("data"):
        require_same_data(run, {k: v for k, v in contents.items() if k in seen}, stores)


def arrange(runs: Sequence[SweepRun], ledger: Ledger, states: Mapping[str, str]) -> list[Chain]:
    """What is left to do. Notes in the ledger which run each one fine-tunes."""
    chains, lineage = _share_pretrainings(runs, ledger, states), Lineage(ledger)
    entries = {ledger.folder / (entry.after or entry.folder): entry for entry in ledger.runs}
    joined: dict[Path, Chain] = {}  # Where each pretraining goes: after the next shorter one.
    for chain in sorted(chains, key=lambda chain: _rounds(chain, entries)):
        first = chain.requests[0]
        if first.pretrained:
            continue
        shorter = lineage.shorter(entries[first.out])
        chain.requests[0] = replace(first, shorter=shorter)
        joined[first.out] = chain
        if before := max(shorter.keys() & joined.keys(), key=shorter.__getitem__, default=None):
            joined[first.out] = joined[before]
            joined[before].requests.extend(chain.requests)
            chain.requests.clear()
    return [chain for chain in chains if chain.requests]


def _rounds(chain: Chain, entries: Mapping[Path, Entry]) -> int:
    first = chain.requests[0]
    return 0 if first.pretrained else entries[first.out].config["rounds"]


def _share_pretrainings(
    runs: Sequence[SweepRun], ledger: Ledger, states: Mapping[str, str]
) -> list[Chain]:
    waiting: dict[str, dict[str, SweepRun]] = defaultdict(dict)
    for run in runs:
        if states[run.entry.folder] not in OVER + ACTIVE:
            waiting[run.entry.pretraining][run.entry.folder] = run
    kin = defaultdict(list)
    for entry in ledger.runs:
        kin[entry.pretraining].append(entry)

    chains = []
    for name, members in waiting.items():
        parent, first, busy = _parent(name, members, kin[name], states, ledger.folder)
        sharing = {
            folder: replace(member.request, pretrained=ledger.folder / parent)
            for folder, member in members.items()
            if parent and folder != parent and _can_inherit(member)
        }
        for entry in kin[name]:
            if entry.folder in members:
                entry.after = parent if entry.folder in sharing else None
        chains += [Chain([m.request]) for f, m in members.items() if f not in (parent, *sharing)]
        if first or sharing:
            job, cluster = (busy.job, busy.cluster) if busy else (None, None)
            chains.append(Chain([*first, *sharing.values()], job, cluster))
    return chains


def _parent(
    name: str,
    members: Mapping[str, SweepRun],
    kin: Sequence[Entry],
    states: Mapping[str, str],
    out: Path,
) -> tuple[str | None, list[Request], Entry | None]:
    """The folder to fine-tune from, the request that must fill it, and a run whose job does so."""

    def find(test: Callable[[Entry], Any]) -> Entry | None:
        return next(filter(test, kin), None)

    def is_pretrained(entry: Entry) -> bool:
        return handover(Run(out / entry.folder)) is not None

    shared = f"{PRETRAININGS}/{name}"
    if Run(out / shared).status in OVER:
        return shared, [], None
    if entry := find(lambda entry: states[entry.folder] in OVER and is_pretrained(entry)):
        return entry.folder, [], None
    if entry := find(lambda entry: states[entry.folder] in ACTIVE and entry.job):
        return entry.after or entry.folder, [], entry
    for folder, member in members.items():
        if not member.assembly.config.all_targets:
            return folder, [member.request], None
    heirs = [member.request for member in members.values() if _can_inherit(member)]
    if len(heirs) > 1 or (heirs and (out / shared).exists()):
        settings = without(Role.AFTER_PRETRAINING, heirs[0].settings)
        return shared, [replace(heirs[0], settings=settings, out=out / shared)], None
    return None, [], None


def _can_inherit(member: SweepRun) -> bool:
    """A run that has begun a pretraining of its own goes on with that."""
    config = member.assembly.config
    begun = has_begun(Run(member.request.out)) and not member.entry.after
    return bool(config.all_targets) and not config.evaluate.probe_every and not begun


@contextmanager
def _about(point: Point) -> Iterator[None]:
    try:
        yield
    except HpcflError as error:
        if not str(point):
            raise
        raise type(error)(f"{error}\n(in the run {point}; nothing was started)") from error
