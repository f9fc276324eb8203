import gzip
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from data.stores import build, labels, noise, npz, picture, refusal, tar, whole, write
from PIL import Image

from hpcfl.data.readers import tree

X = noise(4, 5, 6, 3)
NAMES = ["train/car/0.png", "train/car/1.PNG", "train/train/0.png", "test/car/0.png"]
FILES = {name: picture(x) for name, x in zip(NAMES, X, strict=True)}
CLUTTER = {".DS_Store": b"x", "train/car/._0.png": b"x", "__MACOSX/a/b/c.png": b"x", "a.txt": b"x"}


def flat(value):
    return picture(np.full((4, 4, 3), value, np.uint8))


def test_folders_and_archives_read_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    wrapped = {f"mes données/{name}": content for name, content in (FILES | CLUTTER).items()}
    write(tmp_path, wrapped)
    shutil.make_archive(tmp_path / "packed/a", "zip", tmp_path, "mes données")
    archives = [tar(tmp_path / name, wrapped) for name in ("a.tar", "a.tgz")]
    for path in ("~/mes données", tmp_path / "packed/a.zip", tmp_path / "packed", *archives):
        store = build(path)
        assert np.array_equal(whole(store), X[:3].transpose(0, 3, 1, 2)), path
        assert (labels(store), labels(store, "test")) == (["car", "car", "train"], ["car"])


def test_every_kind_of_image_reads_as_it_looks(tmp_path):
    grey = Image.fromarray(X[0, ..., 0])
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it a quarter clockwise.
    kinds = [
        picture(grey),
        picture(grey.convert("P")),
        picture(grey.convert("LA")),
        picture(grey.convert("RGBA")),
        picture(np.asarray(grey).astype(np.uint16) * 257),
        picture(grey, "BMP"),
        picture(grey.transpose(Image.Transpose.ROTATE_90), exif=exif),
    ]
    files = {f"train/a/{k}.png": content for k, content in enumerate(kinds)}
    store = build(write(tmp_path, files | {"val/a/0.png": picture(Image.new("RGBA", (6, 5)))}))
    assert np.array_equal(whole(store), np.broadcast_to(grey, (7, 3, 5, 6)))
    assert (whole(store, "test") == 255).all()
    files = {"train/a/0.png": kinds[0], "test/a/0.png": kinds[1]}
    assert build(write(tmp_path / "grey", files)).shapes["x"] == (1, 5, 6)


def test_mixed_and_large_images_are_resized_as_they_are_stored(tmp_path):
    assert build(write(tmp_path, FILES), size=32).shapes["x"] == (3, 5, 6)
    assert build(tmp_path, size=4).shapes["x"] == (3, 4, 4)
    write(tmp_path, {"train/car/2.png": flat(77)})
    assert np.array_equal(whole(build(tmp_path))[2], np.full((3, 5, 6), 77))
    assert build(tmp_path, size=8).shapes["x"] == (3, 8, 8)
    write(tmp_path, {f"train/car/big{k}.png": picture(Image.new("L", (300, 9))) for k in range(5)})
    assert "input.size" in refusal(tmp_path)


def test_a_bad_image_or_layout_is_named(tmp_path):
    cut = write(tmp_path / "cut", FILES | {"train/car/1.PNG": FILES[NAMES[1]][:90]})
    assert "train/car/1.PNG is not a whole image" in refusal(cut)
    deep = write(tmp_path / "deep", FILES | {"train/car/old/1.png": flat(0)})
    assert "old/1.png is 3 folder(s) deep" in refusal(deep)
    assert "no classes" in refusal(write(tmp_path / "bare", {"0.png": flat(0)}))
    unlabelled = write(tmp_path / "splits", {"train/0.png": flat(0), "test/0.png": flat(0)})
    assert "cannot be read as split, domain and class" in refusal(unlabelled)


def test_a_folder_for_each_domain(tmp_path):
    shades = {"art painting": 10, "photo": 20, "sketch": 30}
    files = {
        f"PACS/{d}/images/{c}/{k}.png": flat(v)
        for d, v in shades.items()
        for c in "ab"
        for k in range(5)
    }
    store = build(write(tmp_path, files), {"scheme": "domains", "leave_out": "Photo"})
    sizes = store.splits["train"].sizes
    assert whole(store)[:, 0, 0, 0].tolist() == [10] * sizes[0] + [30] * sizes[1]
    assert len(store.splits["train"]) == 16 and 20 not in whole(store, "test")
    assert set(whole(build(tmp_path, domain="photo")).flat) == {20}
    assert "did you mean sketch" in refusal(tmp_path, {"leave_out": "skech"})


def test_a_folder_may_name_both_domain_and_split(tmp_path):
    files = {f"{d}_{s}/a/0.png": flat(len(d)) for d in ("art", "photo") for s in ("train", "test")}
    files["art_train/b/0.png"] = flat(3)
    store = build(write(tmp_path, files), domain="photo")
    assert [whole(store, split)[:, 0, 0, 0].tolist() for split in ("train", "test")] == [[5], [5]]


def test_domainnet_lists_beside_archives_or_folders(tmp_path):
    for shade, domain in enumerate(("clipart", "real")):
        names = [f"{domain}/{c}/{domain} {k}.jpg" for k, c in enumerate(("axe", "train", "axe"))]
        with zipfile.ZipFile(tmp_path / f"{domain}.zip", "w") as archive:
            for k, name in enumerate(names):
                archive.writestr(name, flat(10 * shade + k))
        lists = {"train": f"{names[0]} 9\r\n\r\n{names[1]} 10\r\n", "test": f"{names[2]} 9"}
        write(tmp_path, {f"{domain}_{k}.txt": v.encode("utf-8-sig") for k, v in lists.items()})
    shutil.unpack_archive(tmp_path / "real.zip", tmp_path)
    store = build(tmp_path, {"scheme": "domains"})
    assert (whole(store)[:, 0, 0, 0].tolist(), labels(store)) == ([0, 1, 10, 11], [9, 10, 9, 10])
    assert whole(store, "client_test")[:, 0, 0, 0].tolist() == [2, 12]
    write(tmp_path, {"real_test.txt": f"{names[2]} 9\nreal/axe/gone.jpg 9\n"})
    assert "real_test.txt, line 2: there is no real/axe/gone.jpg" in refusal(tmp_path)
    write(tmp_path, {"real_test.txt": f"{names[0]} 9\n"})
    assert "is in the test split too" in refusal(tmp_path)
    assert "real_test.txt is an empty list" in refusal(write(tmp_path, {"real_test.txt": ""}))


def test_rotations_are_anticlockwise_domains(tmp_path):
    x = np.repeat(noise(1, 6, 6), 12, 0)
    path = npz(tmp_path, x_train=x, x_test=x[:3])
    store = build(path, {"scheme": "domains", "leave_out": 180}, rotations=[0, 90, 180])
    assert store.domains == ["0", "90"]
    assert np.array_equal(whole(store)[:, 0], [x[0]] * 4 + [np.rot90(x[0])] * 4)


@pytest.mark.parametrize("name", ["../out.png", "/tmp/out.png", "a/../../out.png", "..\\out.png"])
def test_an_archive_may_not_point_outside(name, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, b"x")
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, name
        archive.addfile(link)
    for path in (tmp_path / "a.zip", tmp_path / "link.tar", tar(tmp_path / "a.tgz", {name: b"x"})):
        assert "points outside" in refusal(path)


def test_an_archive_may_not_expand_past_the_limit(tmp_path, monkeypatch):
    member = tarfile.TarInfo("a/huge.png")
    member.size = 1 << 32
    write(tmp_path, {"a.tgz": gzip.compress(member.tobuf() + bytes(4096))})
    assert "expands past 1.0 GiB" in refusal(tmp_path / "a.tgz")
    monkeypatch.setattr(tree, "EXPANSION_FLOOR", 0)
    write(tmp_path, {"a.csv.gz": gzip.compress(bytes(1 << 22))})
    npz(tmp_path, save=np.savez_compressed, x_train=np.zeros(1 << 20))
    for name in ("a.csv.gz", "data.npz"):
        assert "expands past" in refusal(tmp_path / name)


def test_a_tar_cut_between_members_is_noticed(tmp_path):
    path = tar(tmp_path / "a.tar", FILES | {"train/car/9.png": flat(0)})
    path.write_bytes(path.read_bytes()[: 4 * 1024])
    assert "a.tar is truncated" in refusal(path)
