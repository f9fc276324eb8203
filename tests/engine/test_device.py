"""The GPU path without a GPU. Meta tensors have a device and a shape, but no values."""

import numpy as np
import pytest
import small
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import hpcfl
from hpcfl.algorithms import ALGORITHMS
from hpcfl.clock import Clock
from hpcfl.config.assembly import assemble
from hpcfl.config.overrides import gather
from hpcfl.data.store import Store
from hpcfl.engine import graphs, hardware
from hpcfl.engine.exchange import allreduce
from hpcfl.engine.stack import Stack
from hpcfl.experiment import setup
from hpcfl.experiment.progress import Display
from hpcfl.mpi.world import World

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
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            assert all(t.is_meta or t.ndim == 0 for t in tensors), f"{function} mixes devices"
        return function(*args, **kwargs)


def federation_on_meta(tmp_path, *overrides):
    np.savez(tmp_path / "data.npz", **small.blobs(sizes=(9, 7, 5), shape=(1, 8, 8)))
    base = {
        "source": {"dataset": str(tmp_path / "data.npz"), "images": True},
        "partition": {"scheme": "given"},
        "input": {"size": 12, "channels": 3, "mean": [0.1, 0.2, 0.3], "crop": 1, "flip": True},
        "model": {"name": "lenet", "norm": "batch", "dropout": 0.1},
        "client": {"batch_size": 4},
        "engine": {"stack_size": 3},
    }
    assembly = assemble(gather(base, overrides), {})
    low = torch.bfloat16 if assembly.config.engine.precision == "bfloat16" else None
    meta, quiet = hardware.Hardware(torch.device("meta"), torch.float32, low), Display(False)
    source = Store(assembly.prepare_stores()["source"])
    facts = setup.describe_source(assembly, source)["model"]
    network = setup.build_network(assembly, facts, None, meta, quiet)
    return setup.federate(assembly, network, source, meta, World(), Clock(), quiet)[1]


@pytest.mark.parametrize(
    "options",
    [
        *(f"algorithm.name={name}" for name in ALGORITHMS),
        "client.optimizer=adam client.clip_norm=1 loss.adjustment=logit server.optimizer=yogi",
        "client.momentum=0.9 loss.adjustment=fedrs engine.precision=bfloat16 model.norm=group",
        'client.transforms=["clip","topk","quantise","flip"] server.aggregator=median',
    ],
)
def test_every_tensor_is_on_the_device_and_steps_read_nothing_back(options, tmp_path, monkeypatch):
    watch, reads, start = Watch(), [], setup.Federation
    monkeypatch.setattr(setup, "Federation", lambda *parts: watch.over(start, *parts))
    federation = federation_on_meta(tmp_path, *options.split())
    if "fedavg" not in options:
        federation.shop.feed.hold_on_device()

    def counting(method):
        def counted(*args, **kwargs):
            before = watch.reads
            result = method(*args, **kwargs)
            reads.append(watch.reads - before)
            return result

        return counted

    for name in ("train", "full_gradient"):
        monkeypatch.setattr(Stack, name, counting(getattr(Stack, name)))
    # Meta tensors cannot carry the ranks' flags, and one rank agrees with itself anyway.
    monkeypatch.setattr(allreduce, "_agree", lambda flags, totals, *_: (flags, totals))
    watch.over(federation.run_round, 2)
    assert reads and not any(reads)
    assert watch.reads, "the watch sees the reads between stacks"
    assert all(tensor.is_meta for tensor in federation.model().values())


def test_replayed_steps_give_the_same_bits(tmp_path, monkeypatch):
    """A stand-in for CUDA graphs: like them, it sees only the buffers that it captured."""
    replays = []

    def capture(work):
        kept = []

        def replay():
            gradient, loss = work()
            fresh = [dict(gradient), loss]
            kept[:] = tree_map(torch.Tensor.copy_, kept, fresh) if kept else fresh
            replays.append(1)
            return hpcfl.Vector(kept[0]), kept[1]

        return replay

    options = {"source": small.blobs(sizes=(61, 58, 30, 3)), "algorithm": "fedgtst"}
    eager = small.run(tmp_path / "eager", "client.optimizer=adam", **options)
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(hardware.Hardware, "graphs", property(lambda _: True, lambda *_: None))
    replayed = small.run(tmp_path / "replayed", "client.optimizer=adam", **options)
    assert len(replays) > 4
    assert small.same_bits(eager.weights(), replayed.weights())
    assert eager.metrics[-1]["train_loss"] == replayed.metrics[-1]["train_loss"]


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

    monkeypatch.setattr(Stack, "train", exhaust)
    with pytest.raises(hpcfl.HpcflError, match=r"engine\.stack_size"):
        small.run(tmp_path)


@pytest.mark.parametrize(
    ("values", "ranks", "equal", "expected"),
    [(1000, 2, True, 20), (1000, 2, False, 5), (1000, 1, False, 40), (10**8, 2, True, 1)],
)
def test_auto_gives_each_rank_one_stack_or_several_to_balance(values, ranks, equal, expected):
    cpu = hardware.Hardware(torch.device("cpu"), torch.float32)
    assert hardware.choose_stack_size(values, 40, ranks, equal, cpu) == expected
