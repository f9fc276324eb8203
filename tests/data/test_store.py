import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from data.stores import build, noise, npz, refusal, whole

from hpcfl.data import digests, spool
from hpcfl.data import store as shards
from hpcfl.data.store import Store
from hpcfl.errors import InputError
from hpcfl.files import home

RACER = """
import fcntl, hashlib, sys
from pathlib import Path
from hpcfl.data.options import DataOptions
from hpcfl.data.partitions import PartitionOptions
from hpcfl.data.prepare import prepare
from hpcfl.data.store import Store

def no_locks(*_):
    raise OSError(38, "Function not implemented")

print(flush=True)
for seed in range(2):
    sys.stdin.readline()
    path = prepare(DataOptions(dataset=sys.argv[1]), PartitionOptions(seed=seed), True, "source")
    content = b"".join(file.read_bytes() for file in sorted(path.iterdir()))
    print(path, len(Store(path).splits["train"]), hashlib.sha256(content).hexdigest(), flush=True)
    fcntl.flock = no_locks
"""


@pytest.mark.slow
def test_eight_processes_get_one_whole_store_with_and_without_locks(tmp_path):
    x = noise(3000, 3, 16, 16)
    path = npz(tmp_path, x_train=x, y_train=np.arange(3000) % 3, x_test=x[:3])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, path], **pipes) for _ in range(8)]
    assert [racer.stdout.readline() for racer in racers] == ["\n"] * 8
    for _ in range(2):
        for racer in racers:
            racer.stdin.write("\n")
        (answer,) = {racer.stdout.readline() for racer in racers}
        assert answer.split()[-2] == "3000"
    for racer in racers:
        racer.communicate()
    assert [racer.returncode for racer in racers] == [0] * 8
    assert len(list(home().glob("stores/*"))) == 2


def test_the_name_follows_from_content_and_the_options_in_effect(tmp_path):
    path = npz(tmp_path, client_train=np.arange(12) % 2)
    given, iid = build(path, {"scheme": "given"}).path, build(path, {}).path
    assert build(path, {"scheme": "given", "seed": 4, "clients": 3}).path == given
    assert build(shutil.copy(path, tmp_path / "copy.npz"), {"alpha": 9.0}).path == iid
    assert build(path, {"seed": 1}).path != iid
    before = path.stat()
    npz(tmp_path, client_train=np.arange(12) % 2, x_test=np.zeros((3, 2)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert not whole(build(path, {}), "test").any()


def test_a_built_store_is_found_without_hashing_any_file(tmp_path, monkeypatch):
    path = npz(tmp_path)
    if not path.stat().st_ctime_ns % 10**9:
        pytest.skip("this file system keeps whole seconds, so fresh files are hashed again")
    first = build(path).path
    monkeypatch.setattr(digests, "open", None, raising=False)
    assert build(path).path == first


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "manifest"])
def test_a_damaged_store_is_refused(damage, tmp_path):
    folder = build(npz(tmp_path)).path
    shard, manifest = folder / "train-00000.h5", folder / "manifest.json"
    content = shard.read_bytes()
    if damage == "manifest":
        manifest.write_text(manifest.read_text().replace('"images": false', '"images": true'))
    elif damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) * (damage == "flipped"))
    assert f"the store {folder} is damaged" in refusal(tmp_path / "data.npz")
    with pytest.raises(InputError, match="damaged"):
        Store(folder)
    shutil.rmtree(folder)
    build(tmp_path / "data.npz")
    assert shard.read_bytes() == content


def test_small_blocks_and_many_shards_hold_the_same_rows(tmp_path, monkeypatch):
    x, owners = noise(200, 7), np.random.default_rng(0).integers(9, size=200)
    path = npz(
        tmp_path,
        x_train=x,
        y_train=np.arange(200) % 3,
        x_test=x[:3],
        client_train=owners,
        client_test=[0, 0, 4],
    )
    monkeypatch.setattr(spool, "BLOCK_BYTES", 50)
    monkeypatch.setattr(spool, "_MAPPED_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 20)
    store = build(path, {"scheme": "given"})
    assert len(list(store.path.glob("train-*"))) == 9
    rows = np.array([199, 0, 57, 57, 120])
    for _ in range(2):
        taken = store.splits["train"].take("x", rows)
        assert np.array_equal(taken, x[np.argsort(owners, kind="stable")][rows])
        store.splits["train"].release()
    assert store.splits["client_test"].sizes.tolist() == [2, 0, 0, 0, 1, 0, 0, 0, 0]
