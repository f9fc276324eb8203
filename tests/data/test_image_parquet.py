"""Each image is of one shade, and its label is the shade's remainder by three."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from data.stores import build, labels, picture, refusal, whole

from hpcfl.data.readers.image_parquet import holds_images
from hpcfl.data.readers.tree import File

NAMES = ["oak", "ash", "elm"]


def cells(shades, side=4):
    return [{"bytes": picture(np.full((side, side), k, np.uint8)), "path": None} for k in shades]


def shard(path, shades, classes=None, **changes):
    """None removes a column."""
    columns = {"image": cells(shades), "label": [k % 3 for k in shades]} | changes
    table = pa.table({name: column for name, column in columns.items() if column is not None})
    classes = {"label": NAMES} if classes is None else classes
    features = {name: {"_type": "ClassLabel", "names": own} for name, own in classes.items()}
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=4)
    return path


def shades(store, *splits, names=NAMES):
    found = []
    for split in splits or ("train", "test"):
        own = whole(store, split)[:, 0, 0, 0].tolist()
        assert labels(store, split) == [names[k % 3] for k in own]
        found += own
    return sorted(found)


def test_shards_are_joined_at_one_size_with_their_class_names(tmp_path):
    shard(tmp_path / "data/train-00000-of-00002.parquet", range(3), image=cells(range(3), 8))
    shard(tmp_path / "data/train-00001-of-00002.parquet", range(3, 12))
    shard(tmp_path / "data/test-00000-of-00001.parquet", range(12, 15))
    store = build(tmp_path)
    assert (shades(store, "train"), shades(store, "test")) == ([*range(12)], [12, 13, 14])
    assert store.shapes["x"] == (1, 4, 4)


def test_a_test_split_without_labels_is_skipped(tmp_path, capsys):
    shard(tmp_path / "train.parquet", range(15))
    shard(tmp_path / "test.parquet", range(20, 24), label=[-1] * 4)
    assert shades(build(tmp_path)) == [*range(15)]
    assert "4 images of the test split have no labels" in "".join(capsys.readouterr())


def test_plain_bytes_with_a_column_of_splits(tmp_path):
    image, split = [cell["bytes"] for cell in cells(range(9))], ["test", "train"] * 4 + ["train"]
    store = build(shard(tmp_path / "a.parquet", range(9), {}, image=image, split=split))
    assert shades(store, "test", names=[0, 1, 2]) == [0, 2, 4, 6]


def test_classes_of_one_name_stay_apart(tmp_path):
    path = shard(tmp_path / "a.parquet", range(15), {"label": ["crane", "ash", "crane"]})
    assert shades(build(path), names=[0, 1, 2]) == [*range(15)]


def test_a_column_or_the_files_name_the_clients(tmp_path):
    changes = {
        "label": None,
        "character": [k % 3 for k in range(16)],
        "writer_id": ["f1", "f2"] * 8,
    }
    path = shard(tmp_path / "a.parquet", range(16), {"character": NAMES}, **changes)
    shard(tmp_path / "sites/bern.parquet", range(0, 16, 2))
    shard(tmp_path / "sites/oslo.parquet", range(1, 16, 2))
    given = {"scheme": "given"}
    for store in (build(path, given, client="writer_id"), build(tmp_path / "sites", given)):
        first, second = store.splits["train"].sizes
        assert (whole(store)[:, 0, 0, 0] % 2).tolist() == [0] * first + [1] * second
        assert shades(store) == [*range(16)]


def test_several_columns_of_images_or_labels_need_a_choice(tmp_path):
    changes = {"label": None, "fine": [k % 3 for k in range(15)], "coarse": [0] * 15}
    classes = {"fine": NAMES, "coarse": ["tree"]}
    path = shard(tmp_path / "a.parquet", range(15), classes, mask=cells([0] * 15), **changes)
    assert "fine, coarse; name it as source.label" in refusal(path)
    assert "image, mask; leave all but one out with source.ignore" in refusal(path, label="fine")
    assert shades(build(path, label="fine", ignore="mask")) == [*range(15)]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"label": [k % 3 for k in range(15)] + [-1]}, "row 16: there is no label"),
        ({"image": [*cells(range(15)), None]}, "row 16: there is no image"),
    ],
)
def test_rows_with_gaps_are_dropped_on_request(changes, fault, tmp_path):
    path = shard(tmp_path / "a.parquet", range(16), **changes)
    assert fault in refusal(path)
    for missing in ("drop", "impute"):
        assert shades(build(path, missing=missing)) == [*range(15)]


def test_a_damaged_image_or_label_is_named(tmp_path):
    image = [*cells(range(5)), {"bytes": b"junk", "path": None}]
    assert "row 6 is not a whole" in refusal(shard(tmp_path / "a.parquet", range(6), image=image))
    assert "names only 3 classes" in refusal(shard(tmp_path / "a.parquet", [0, 1], label=[0, 3]))


def test_values_to_regress_on_arrive_as_numbers(tmp_path):
    path = shard(tmp_path / "a.parquet", range(15), age=[k + 0.25 for k in range(15)])
    store = build(path, categorical=False, label="age")
    assert np.array_equal(whole(store, name="y").ravel(), whole(store)[:, 0, 0, 0] + 0.25)


def test_other_bytes_are_not_taken_for_images(tmp_path):
    sound = [{"bytes": b"RIFF0000WAVEfmt ", "path": "a.wav"}]
    assert not holds_images(File(str(shard(tmp_path / "a.parquet", [0], image=sound))))
    assert holds_images(File(str(shard(tmp_path / "a.parquet", [0]))))
