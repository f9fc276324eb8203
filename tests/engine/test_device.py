"""The GPU path without a GPU. Meta tensors have a device and a shape, but no values."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import small
import torch
import torch.nn.functional as F
from engine import families
from methods import problems
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hpcfl
from hpcfl.algorithms import ALGORITHMS
from hpcfl.clock import Clock
from hpcfl.config.assembly import assemble
from hpcfl.config.overrides import gather
from hpcfl.data.store import Store
from hpcfl.engine import hardware, local
from hpcfl.engine.exchange import allreduce
from hpcfl.engine.exchange.allreduce import Flags
from hpcfl.engine.plan import plan_round
from hpcfl.engine.round import run_round
from hpcfl.engine.steps import graphed
from hpcfl.experiment import setup
from hpcfl.experiment.progress import Display
from hpcfl.mpi.world import World
from hpcfl.stacking.vmap.runner import VmapRunner

aten = torch.ops.aten


class Watch(TorchDispatchMode):
    """Fails on an operation that mixes devices, and counts the reads back to the host."""

    reads = 0

    def over(self, function, *args):
        with self:
            return function(*args)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            if function is aten._local_scalar_dense.default:
                self.reads += 1
                return True if args[0].dtype == torch.bool else 0
            if function is aten._to_copy.default and str(kwargs.get("device")) == "cpu":
                self.reads += 1
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            assert all(t.is_meta or t.ndim == 0 for t in tensors), f"{function} mixes devices"
        return function(*args, **kwargs)


def engine_on_meta(tmp_path, *overrides):
    np.savez(tmp_path / "data.npz", **small.blobs(sizes=(9, 7, 5), shape=(1, 8, 8)))
    base = {
        "source": {"dataset": str(tmp_path / "data.npz"), "images": True},
        "partition": {"scheme": "given"},
        "input": {"size": 12, "channels": 3, "mean": [0.1, 0.2, 0.3], "crop": 1, "flip": True},
        "model": {"name": "lenet", "norm": "batch", "dropout": 0.1},
        "client": {"batch_size": 4},
        "engine": {"stack_size": 3},
    }
    return on_meta(gather(base, overrides))


def on_meta(options):
    assembly = assemble(options, {})
    low = torch.bfloat16 if assembly.config.engine.precision == "bfloat16" else None
    meta, quiet = hardware.Hardware(torch.device("meta"), torch.float32, low), Display(False)
    source = Store(assembly.prepare_stores()["source"])
    facts = setup._describe_source(assembly, source)["model"]
    network = setup.build_network(assembly, facts, None, meta, quiet)
    return setup.build_engine(assembly, network, source, meta, World(), Clock())


@pytest.mark.parametrize(
    "options",
    [
        *(f"algorithm.name={name}" for name in ALGORITHMS if "lora" not in name),
        *(f"algorithm={name} model={problems.ADAPTED}" for name in ALGORITHMS if "lora" in name),
        "client.optimizer=adam client.clip_norm=1 loss.adjustment=logit server.optimizer=yogi",
        "client.momentum=0.9 loss.adjustment=fedrs engine.precision=bfloat16 model.norm=group",
        'client.transforms=["clip","topk","quantise","flip"] server.aggregator=median',
    ],
)
@pytest.mark.slow
def test_every_tensor_is_on_the_device_and_steps_read_nothing_back(options, tmp_path, monkeypatch):
    watch, reads, start = Watch(), [], setup.initial_state
    monkeypatch.setattr(setup, "initial_state", lambda *parts: watch.over(start, *parts))
    context, state = engine_on_meta(tmp_path, *options.split())
    if "fedavg" not in options:
        context.feed.hold_on_device()

    def counting(method):
        def counted(*args, **kwargs):
            before = watch.reads
            result = method(*args, **kwargs)
            reads.append(watch.reads - before)
            return result

        return counted

    for name in ("train", "full_gradient"):
        monkeypatch.setattr(local, name, counting(getattr(local, name)))
    # Meta tensors cannot carry the ranks' flags, and one rank agrees with itself anyway.
    monkeypatch.setattr(allreduce, "_agree", lambda flags, totals, *_: (flags, totals))
    state.round = 1  # FedGTST has no penalty before round 2.
    watch.over(run_round, context, state, plan_round(context, state), Flags)
    assert reads and not any(reads)
    assert watch.reads, "the watch sees the reads between stacks"
    assert all(tensor.is_meta for tensor in state.model().values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind"),
    [("transformer", "tokens"), ("lstm", "texts"), ("conv1d", "series"), ("upsampling", "images")],
)
def test_vmap_keeps_to_the_device_and_stacks_there_too(model, kind, tmp_path, monkeypatch):
    task, data = families.DATA[kind]
    arrays = data()
    text = {"text": arrays.pop("text")} if "text" in arrays else {}
    np.savez(tmp_path / "data.npz", **arrays)
    options = {
        "source": {"dataset": str(tmp_path / "data.npz"), **text},
        "partition": {"scheme": "given"},
        "model": {"name": f"{families.__file__}:{model}"},
        "task": task,
        "client": {"batch_size": 4},
    }
    context, state = on_meta(gather(options, ["algorithm=fedgtst", "engine.stack_size=4"]))
    monkeypatch.setattr(VmapRunner, "_alone", lambda *_: pytest.fail("vmap failed in training"))
    monkeypatch.setattr(allreduce, "_agree", lambda flags, totals, *_: (flags, totals))
    # With this, torch has other code for some operations, but not on a CPU.
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # Meta has none.
    state.round = 1
    Watch().over(run_round, context, state, plan_round(context, state), Flags)
    assert context.runner.name == "vmap"
    assert all(tensor.is_meta for tensor in state.model().values())


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph. A replay repeats the recorded operations, and no Python."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten, self.replays = [], [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not aten._local_scalar_dense.default, "a graph cannot read a value"
        kwargs = kwargs or {}
        for number, argument in enumerate(function._schema.arguments):
            value = args[number] if number < len(args) else kwargs.get(argument.name)
            writes = argument.alias_info and argument.alias_info.is_write
            # batch_norm writes its running statistics without declaring it.
            if isinstance(value, torch.Tensor) and (writes or argument.name.startswith("running")):
                self.overwritten.append((value, value.clone()))
        result = function(*args, **kwargs)
        self.operations.append((function, args, kwargs, result))
        return result

    @torch.no_grad()
    def undo(self):
        """A real capture runs nothing."""
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for function, args, kwargs, result in self.operations:
            fresh = tree_leaves(function(*args, **kwargs))
            for old, new in zip(tree_leaves(result), fresh, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    """Runs on the CPU take the path of `engine.cuda_graphs`. The list gets each graph."""
    recordings = []

    def capture(work):
        with torch.random.fork_rng(), Recording() as recording:
            result = work()
        recording.undo()
        recordings.append(recording)
        return lambda: recording.replay() or result

    def turn_on():
        monkeypatch.setattr(graphed, "capture", capture)
        monkeypatch.setattr(hardware.Hardware, "graphs", property(lambda _: True, lambda *_: None))
        return recordings

    return turn_on


LONG = {"source": small.blobs(sizes=(61, 58, 30, 3)), "client": {"optimizer": "adam"}}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_replayed_steps_give_the_same_bits(algorithm, graphs, tmp_path):
    def build(shape, classes):
        layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(8, classes))

    options = LONG | {"algorithm": algorithm, "model": build, "client": {"momentum": 0.5}}
    if "lora" in algorithm:
        options["model"] = problems.adapted
    eager = small.run(tmp_path / "eager", "loss.adjustment=logit", **options)
    recordings = graphs()
    replayed = small.run(tmp_path / "replayed", "loss.adjustment=logit", **options)
    assert sum(recording.replays for recording in recordings) > 4
    assert small.same_bits(eager.weights(), replayed.weights())
    assert eager.metrics[-1]["train_loss"] == replayed.metrics[-1]["train_loss"]


class Counting(hpcfl.Task):
    """Its loss depends on Python state, which a graph would freeze."""

    categorical, calls = True, itertools.count()

    def loss(self, output, samples):
        return F.cross_entropy(output, samples["y"], reduction="none") * (next(self.calls) % 3)


def test_a_users_python_is_never_frozen_into_a_graph(graphs, tmp_path, monkeypatch, capsys):
    def weights(name):
        Counting.calls = itertools.count()
        return small.run(tmp_path / name, task=Counting, **LONG).weights()

    eager, recordings = weights("eager"), graphs()
    assert small.same_bits(eager, weights("asked")) and not recordings
    assert "local steps: general, because Counting is not built in" in capsys.readouterr().out
    monkeypatch.setattr(Counting, "__module__", "hpcfl.parts.tasks")
    assert small.distance(eager, weights("frozen")) > 1e-3, "the stand-in must show the fault"


@pytest.mark.parametrize(("gpus", "expected"), [(1, [0] * 4), (2, [0, 1] * 2), (4, [0, 1, 2, 3])])
def test_a_rank_takes_its_local_rank_modulo_the_visible_gpus(gpus, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert [hardware.pick_device("cuda", rank).index for rank in range(4)] == expected


def test_asking_for_a_gpu_where_there_is_none_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(hpcfl.InputError, match=r"engine\.device.*sees no GPU"):
        small.run(tmp_path / "run", "engine.device=cuda")
    assert not (tmp_path / "run").exists()


def test_running_out_of_memory_names_the_stack_size(tmp_path, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(local, "train", exhaust)
    with pytest.raises(hpcfl.HpcflError, match=r"engine\.stack_size"):
        small.run(tmp_path)


@pytest.mark.parametrize(
    ("values", "ranks", "equal", "expected"),
    [(1000, 2, True, 20), (1000, 2, False, 5), (1000, 1, False, 40), (10**8, 2, True, 1)],
)
def test_auto_gives_each_rank_one_stack_or_several_to_balance(values, ranks, equal, expected):
    cpu = hardware.Hardware(torch.device("cpu"), torch.float32)
    assert hardware.choose_stack_size(values, 40, ranks, equal, cpu) == expected
