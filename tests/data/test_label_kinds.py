"""Sets of labels, masks, and no labels at all."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
import torch.nn.functional as F
from data.stores import noise, picture, stores_of, whole, write
from PIL import Image

import hpcfl
from hpcfl.clock import Clock
from hpcfl.data.inputs import Inputs
from hpcfl.data.options import DataOptions, InputOptions
from hpcfl.data.prepare import prepare
from hpcfl.data.reading import Labels
from hpcfl.data.store import Store
from hpcfl.data.summary import describe, draw
from hpcfl.engine.feed import Feed
from hpcfl.engine.hardware import Hardware
from hpcfl.errors import InputError

SETS = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def read(dataset, task, tables=(), **options):
    return stores_of({"dataset": dataset, **options}, task=task, **dict(tables))["source"]


def saved(folder, x, y):
    np.savez(folder / "t.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return folder / "t.npz"


def rows(folder, header, cells, first=None):
    first = first or range(len(cells))
    lines = [f"{a},{cell},train" for a, cell in zip(first, cells, strict=True)]
    content = "\n".join([f"a,{header},split", *lines, f"9,{cells[0]},test"])
    return write(folder, {"t.csv": content}) / "t.csv"


def test_sets_come_from_an_array_or_from_columns(tmp_path):
    store = read(saved(tmp_path, np.eye(3), np.array(SETS, float)), "multi-label")
    assert whole(store, name="y").tolist() == SETS and store.classes == [0, 1, 2]
    path = rows(tmp_path, "r,q,p", ["1,0,True", "0,0,False", "0,1.0e+00,no"])
    store = read(path, "multi-label", label=["p", "q", "r"])
    assert whole(store, name="y").tolist() == SETS and store.classes == ["p", "q", "r"]
    assert store.shapes["x"] == (1,) and "3 samples: p (1), q (1), r (1)" in describe(
        "source", store
    )


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["r s|p", "", "q"], {}),
        (['"p, r s"', " ", "q"], {}),
        (["\"['p', 'r s']\"", "[]", "['q']"], {}),
        (["\"('p', 'r s')\"", "()", "\"('q',)\""], {}),
        (["['p' 'r s']", "[]", "[np.str_('q')]"], {}),
        (['"c(""p"", ""r s"")"', "character(0)", "q"], {}),
        (['"{p,""r\\u0020s""}"', "{}", "{q}"], {}),
        (["[p; r s]", "[]", "[q]"], {}),
        (['"p\nr s"', "", "q"], {}),
        (["p\tr s", "", "q"], {"label_separator": "\t"}),
        (["p+r s", "", "q"], {"label_separator": "+"}),
    ],
)
def test_sets_come_from_a_column_of_names(cells, options, tmp_path):
    store = read(rows(tmp_path, "label", cells), "multi-label", **options)
    assert whole(store, name="y").tolist() == SETS and store.classes == ["p", "q", "r s"]


@pytest.mark.parametrize(
    "written",
    [str, lambda row: str(np.array(row, float)), lambda row: str([bool(k) for k in row])[1:-1]],
)
def test_a_list_of_0_and_1_has_a_place_for_each_class(written, tmp_path):
    store = read(rows(tmp_path, "label", [f'"{written(row)}"' for row in SETS]), "multi-label")
    assert whole(store, name="y").tolist() == SETS and store.classes == [0, 1, 2]


def test_the_classes_0_and_1_may_still_be_named(tmp_path):
    store = read(rows(tmp_path, "label", ["0|1", "1", ""]), "multi-label")
    assert whole(store, name="y").tolist() == [[1, 1], [0, 1], [0, 0]]
    assert read(rows(tmp_path, "label", ["0|1", "1|2"]), "multi-label").classes == [0, 1, 2]


@pytest.mark.parametrize("task", ["multi-label", "segmentation"])
def test_a_client_that_is_left_out_adds_no_class(task, tmp_path):
    y = np.array(["1|3", "2|3"] if task == "multi-label" else [[[1, 3]], [[2, 3]]]).repeat(5, 0)
    np.savez(tmp_path / "t.npz", x=noise(10, 1, 2), y=y, client=np.array(["a", "b"]).repeat(5))
    partition = {"scheme": "given", "leave_out": "a"}
    stores = stores_of({"dataset": tmp_path / "t.npz"}, task=task, partition=partition)
    assert (stores["source"].classes, stores["target"].classes) == ([2, 3], [1, 3])
    first = whole(stores["source"], name="y")[0].tolist()
    assert first == ([1, 1] if task == "multi-label" else [[0, 1]])


def test_sets_come_from_parquets_lists_and_go_with_text(tmp_path):
    frame = {"text": list("abca"), "labels": [[2, 10], [], [3], [3]]}
    pd.DataFrame(frame | {"split": ["train"] * 3 + ["test"]}).to_parquet(tmp_path / "t.parquet")
    store = read(tmp_path / "t.parquet", "multi-label", text="text")
    assert whole(store, name="y").tolist() == SETS and store.classes == [2, 3, 10]


@pytest.mark.parametrize(
    ("header", "cells", "label"),
    [("label", ["p|r", "", "q"], None), ("r,p,q", ["1,1,0", "0,0,0", "0,0,1"], ["p", "q", "r"])],
)
def test_a_table_gives_images_their_sets(header, cells, label, tmp_path):
    write(tmp_path, {f"im/{k}.png": picture(noise(2, 2, seed=k)) for k in (0, 1, 2, 9)})
    content = rows(tmp_path, header, cells, ["0.png", "1.png", "2.png"]).read_text()
    write(tmp_path, {"t.csv": content.replace("\n9,", "\n9.png,")})
    store = read(tmp_path, "multi-label", label=label)
    assert whole(store, name="y").tolist() == SETS and store.classes == ["p", "q", "r"]


def test_sets_come_from_a_file_of_their_own(tmp_path):
    write(tmp_path, {f"X_{s}.csv": "a\n1\n2\n3\n" for s in ("train", "test")})
    write(tmp_path, {f"y_{s}.csv": "q,p,r\n0,1,1\n0,0,0\n1,0,0\n" for s in ("train", "test")})
    store = read(tmp_path, "multi-label", label=["p", "q", "r"])
    assert whole(store, name="y").tolist() == SETS and store.classes == ["p", "q", "r"]
    write(tmp_path, {f"y_{s}.csv": "label\np|q\np|r\nq|r\n" for s in ("train", "test")})
    assert whole(read(tmp_path, "multi-label"), name="y")[1].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("header", "cells", "label", "words"),
    [
        ("p,q", ["1,0", "2,0"], ["p", "q"], "line 3, column p: needs 0 or 1, got '2'"),
        ("p,q", ["1,0", "1,"], ["p", "q"], "line 3, column q: the label is missing"),
        ("p,q", ["1,0"], ["p", "P"], "names a column twice"),
        ("label", ["a|b;c"], None, "source.label_separator: the labels have both"),
        ("label", ["1|0|1", "0|1"], None, "lists of 0 and 1, from 2 to 3 long"),
        ("label", ["[1 -1 0]", "[1 1 0]"], None, "each of 3 classes, and one is -1"),
        ("label", ['"[1, nan]"', '"[0, 1]"'], None, "each of 2 classes, and one is nan"),
        ("label", ['"[0.9, 0.1]"'], None, "each of 2 classes, and one is 0.1"),
        ("label", ["[0 1 0 ... 0 0 1]"], None, "is not whole"),
        ("label", ["['p']", "['p' 'q"], None, "is not whole"),
        ("label", ["{'p': 0}"], None, "no flat list"),
        ("p,q", ["0,0"], ["p", "q"], "no training sample has any class"),
        ("label", ["cat|dog", "Cat"], None, "differ only in case"),
    ],
)
def test_doubtful_sets_are_refused(header, cells, label, words, tmp_path):
    with pytest.raises(InputError, match=words):
        read(rows(tmp_path, header, cells), "multi-label", label=label)


@pytest.mark.parametrize(
    ("task", "x", "y", "words"),
    [
        ("multi-label", np.eye(2), [0, 1], r"needs \[samples, classes\]"),
        ("multi-label", np.eye(2), [[0, 1], [0, 2]], "row 1 .* has 2"),
        ("segmentation", noise(2, 3, 4), np.zeros((2, 4, 3)), r"so \(3, 4\)"),
        ("segmentation", noise(2, 3, 4), np.full((2, 3, 4), 0.5), "has fractions"),
        ("segmentation", np.eye(2), np.eye(2), "masks belong to images"),
    ],
)
def test_arrays_of_the_wrong_kind_are_refused(task, x, y, words, tmp_path):
    with pytest.raises(InputError, match=words):
        read(saved(tmp_path, x, y), task)


def test_a_list_of_labels_needs_its_task(tmp_path):
    with pytest.raises(InputError, match=r'a list is for task\.name = "multi-label"'):
        read(rows(tmp_path, "p,q", ["1,0"]), "classification", label=["p", "q"])


def test_a_task_without_labels_does_not_get_them_as_a_feature(tmp_path):
    data = DataOptions(dataset=str(rows(tmp_path, "label", ["5", "6"])))
    store = Store(prepare(data, None, False, "source", labels=Labels("none")))
    assert store.shapes == {"x": (1,)} and whole(store).tolist() == [[0], [1]]


MASK = np.array([[0, 7, 7], [255, 9, 0]], np.uint8)


@pytest.mark.parametrize("shape", [(1, 2, 3), (1, 1, 2, 3), (1, 2, 3, 1)])
def test_masks_are_numbered_without_the_ignored_label(shape, tmp_path, capsys):
    path = saved(tmp_path, noise(1, 2, 3), MASK.reshape(shape))
    store = read(path, {"name": "segmentation", "ignore": 255})
    assert whole(store, name="y").tolist() == [[[0, 1, 1], [-100, 2, 0]]]
    assert store.classes == [0, 7, 9] and "0 (2), 7 (2), 9 (1)" in describe("source", store)
    assert read(path, "segmentation").classes == [0, 7, 9, 255]
    assert "task.ignore = 255 leaves it out" in capsys.readouterr().err


@pytest.mark.slow
def test_images_with_masks_are_drawn(tmp_path):
    store = read(saved(tmp_path, noise(1, 2, 3), MASK[None]), "segmentation")
    assert draw({"source": store}, tmp_path / "look.png")


def with_palette(mask, colours):
    image = Image.fromarray(mask)
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/images/{k}.png", "{split}/masks/{k}.png"),
        ("JPEGImages/{split}/{k}.bmp", "annotations/{split}/{k}.png"),
        ("{split}/{k}.png", "{split}_masks/{k}_mask.png"),
        ("{split}/{k}.png", "{split}/{k}_mask.png"),
    ],
)
def test_mask_files_are_matched_by_name(image, mask, tmp_path):
    for k, split in [(1, "train"), (10, "train"), (1, "test")]:
        own = np.roll(MASK, k + len(split))
        files = {image: picture(own), mask: picture(with_palette(own, noise(768).tolist()))}
        write(tmp_path, {name.format(k=k, split=split): v for name, v in files.items()})
    store = read(tmp_path, "segmentation")
    for split, count in (("train", 2), ("test", 1)):
        values = np.array(store.classes)[whole(store, split, "y")]
        assert len(values) == count and (values == whole(store, split)[:, 0]).all()


def test_an_empty_grey_mask_goes_with_masks_that_have_a_palette(tmp_path):
    coloured = with_palette(MASK, [0, 0, 0, 255, 0, 0, *[0] * 762])
    for k in range(5):
        mask = picture(coloured if k else 0 * MASK)
        write(tmp_path, {f"images/{k}.png": picture(MASK), f"masks/{k}.png": mask})
    assert read(tmp_path, "segmentation").classes == sorted({0, *MASK.flat})


def test_an_empty_grey_mask_is_black_wherever_the_palette_has_that(tmp_path):
    spot = np.pad(np.ones((2, 2), np.uint8), 1)

    def save(folder, colour):
        for k in range(6):
            mask = with_palette(1 - spot, [*colour, 0, 0, 0]) if k % 2 else 0 * spot
            files = {f"images/{k}.png": picture(k % 2 * spot), f"masks/{k}.png": picture(mask)}
            write(tmp_path / folder, files)
        return tmp_path / folder

    store = read(save("white", [255, 255, 255]), "segmentation")
    assert store.classes == [0, 255] and (whole(store, name="y") == whole(store)[:, 0]).all()
    with pytest.raises(InputError, match="save them all in one way"):
        read(save("red", [255, 0, 0]), "segmentation")


def test_mask_files_keep_their_meaning_and_their_clients(tmp_path):
    red, blue, halves = [255, 0, 0], [0, 0, 255], np.repeat([[0, 0, 1, 1]], 4, 0).astype(np.uint8)
    for site, colours in {"north": red + blue, "south": blue + red, "test": red + blue}.items():
        mask = picture(with_palette(halves, colours))
        write(tmp_path / site, {"images/1.png": picture(noise(4, 4)), "drawn/1.png": mask})
    tables = {"partition": {"scheme": "given"}, "input": {"size": 2}}
    with pytest.raises(InputError, match=r"give it as source\.label"):
        read(tmp_path, "segmentation", tables)
    store = read(tmp_path, "segmentation", tables, label="drawn")
    assert store.classes == [0xFF, 0xFF0000] and store.client_names == ["north", "south"]
    assert whole(store, name="y").tolist() == [[[1, 0]] * 2, [[0, 1]] * 2]


def test_the_blur_of_a_jpeg_mask_makes_no_classes(tmp_path):
    mask = np.tri(9, dtype=np.uint8)
    files = {"images/1.png": picture(mask), "masks/1.jpg": picture(mask * 255, "JPEG")}
    write(tmp_path / "train", files), write(tmp_path / "test", files)
    assert (whole(read(tmp_path, "segmentation"), name="y") == mask).all()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"masks/2.png": MASK}, "has no image of its name"),
        ({"masks/1.png": MASK.T}, "has 2x3 pixels, and its image 3x2"),
        ({"masks/1.png": MASK, "labels/1.png": MASK}, "has the masks"),
    ],
)
def test_mask_files_that_do_not_fit_are_refused(files, words, tmp_path):
    write(tmp_path, {k: picture(v) for k, v in (files | {"images/1.png": MASK}).items()})
    with pytest.raises(InputError, match=words):
        read(tmp_path, "segmentation")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (picture(MASK, "JPEG"), "1.png holds class numbers, and other masks are JPEG"),
        (picture(with_palette(MASK, noise(768).tolist())), "some masks have a palette"),
        (picture(MASK, "TIFF", save_all=True, append_images=[Image.new("L", (3, 2))]), "pages"),
    ],
    ids=["JPEG", "palette", "pages"],
)
def test_masks_whose_values_mean_different_things_are_refused(other, words, tmp_path):
    write(tmp_path, {f"images/{k}.png": picture(MASK) for k in (1, 2)})
    write(tmp_path, {"masks/1.png": picture(MASK % 3), "masks/2.png": other})
    with pytest.raises(InputError, match=words):
        read(tmp_path, "segmentation")


@pytest.mark.parametrize(("second", "warned"), [([0, 255], True), ([1, 255], False)])
def test_masks_of_1_beside_masks_of_255_are_pointed_out(second, warned, tmp_path, capsys):
    read(saved(tmp_path, noise(2, 1, 2), np.array([[[0, 1]], [second]])), "segmentation")
    assert ("others 0 and 255" in capsys.readouterr().err) == warned


@pytest.mark.parametrize("tagged", [True, False])
def test_a_mask_fits_its_image_once_both_are_upright(tagged, tmp_path, capsys):
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    turned = picture(MASK[::-1, ::-1], exif=exif)
    files = {"images/1.png": turned, "masks/1.png": turned if tagged else picture(MASK)}
    write(tmp_path / "train", files), write(tmp_path / "test", files)
    store = read(tmp_path, "segmentation")
    assert (np.array(store.classes)[whole(store, name="y")] == MASK).all()
    assert (whole(store) == MASK).all()
    assert ("taken to be upright already" in capsys.readouterr().err) != tagged


def test_a_list_of_splits_beside_masks_is_pointed_out(tmp_path, capsys):
    files = {f"{kind}/{k}.png": picture(MASK) for kind in ("images", "masks") for k in range(5)}
    read(write(tmp_path, files | {"val.txt": "1\n"}), "segmentation")
    assert "come from the folders: val.txt" in capsys.readouterr().err


@pytest.mark.parametrize("channels", [(), (3,)])
def test_matlabs_masks_may_have_their_samples_last(channels, tmp_path):
    y = noise(4, 4, 5) % 3
    x = np.stack([y] * 3, 2) if channels else y
    scipy.io.savemat(tmp_path / "t.mat", {"x_train": x, "y_train": y, "x_test": x, "y_test": y})
    store = read(tmp_path / "t.mat", "segmentation")
    assert whole(store, name="y").tolist() == whole(store)[:, 0].tolist()
    assert whole(store, name="y").tolist() == np.moveaxis(y, 2, 0).tolist()


def coloured_as_their_masks(count, height, width):
    """No pixel is 0, so what the image was padded with can be told."""
    return 1 + noise(count, height, width) % 5


def fed(store, draws, dense=False, **options):
    inputs = Inputs.for_source(InputOptions(**options), store, dense)
    feed = Feed(
        store.splits["train"], inputs, Hardware(torch.device("cpu"), torch.float64), Clock()
    )
    return feed.samples(np.arange(len(store.splits["train"])), draws)


@pytest.mark.parametrize("task", ["segmentation", "regression"])
def test_masks_are_shifted_flipped_and_turned_with_their_images(task, tmp_path):
    x, draws = coloured_as_their_masks(20, 4, 6), np.random.default_rng(0).random((20, 3))
    store = read(saved(tmp_path, x, x), task, rotations=[0, 90, 180])
    samples = fed(store, draws, crop=2, flip=True)
    pixels = (samples["x"][:, 0] * 255).round().long()
    expected = pixels if task == "regression" else (pixels - 1).where(pixels > 0, -100)
    assert torch.equal(samples["y"], expected) and samples["y"].dtype == torch.int64
    assert (pixels == 0).any() and not torch.equal(pixels, fed(store, None)["x"][:, 0] * 255)


@pytest.mark.parametrize("size", [3, 8])
def test_masks_are_resized_to_the_nearest_pixel(size, tmp_path):
    x = coloured_as_their_masks(2, 5, 7)
    store = read(saved(tmp_path, x, x), "segmentation")
    expected = F.interpolate(torch.tensor(x[:, None] - 1), size, mode="nearest-exact")[:, 0].long()
    assert torch.equal(fed(store, None, size=size)["y"], expected)
    # Flipped, and then moved down by one.
    moved = fed(store, np.array([[0, 0, 0.5]] * 2), size=size, crop=1, flip=True)["y"]
    assert torch.equal(moved[:, 1:], expected.flip(2)[:, :-1]) and (moved[:, 0] == -100).all()


def test_values_that_keep_their_size_move_by_as_much_of_the_image(tmp_path):
    x = coloured_as_their_masks(1, 8, 8)
    store = read(saved(tmp_path, x, np.stack([x, x], 3)), "regression")
    moved = fed(store, np.array([[0.9, 0.5, 0.9]]), size=4, crop=1)["y"][0, ..., 1]
    assert moved.tolist() == np.pad(x[0, :, 2:], [(0, 0), (0, 2)]).tolist()


@dataclass(frozen=True)
class OwnMasks(hpcfl.Task):
    better: ClassVar = {"dice": "higher"}

    def outputs(self, shapes, classes):
        return 2

    def loss(self, output, samples):
        return F.cross_entropy(output, samples["y"], reduction="none").mean((1, 2))

    def metrics(self, output, samples):
        found, true = output.argmax(1), samples["y"]
        return {"dice": 2 * (found * true).sum((1, 2)) / (found + true).sum((1, 2))}


def each_pixel(shape, classes):
    return torch.nn.Conv2d(1, classes, 1)


@pytest.mark.slow
@pytest.mark.parametrize("side", [6, 12])
def test_a_users_own_segmentation_learns_under_crop_flip_and_size(side, tmp_path):
    # Scattered pixels: a mask that stayed behind would say nothing of its image.
    y = (noise(24, 6, 6) < 64).astype(np.uint8).repeat(side // 6, 1).repeat(side // 6, 2)
    run = hpcfl.run(
        *("input.crop=3", "input.flip=true", "input.size=6", "partition.clients=1", "rounds=1"),
        source={"x_train": y * 255, "y_train": y, "x_test": y * 255, "y_test": y},
        client={"lr": 3.0, "steps": 40},
        task=OwnMasks(),
        model=each_pixel,
        out=tmp_path,
    )
    assert run.metrics[-1]["test_dice"] > 0.95
