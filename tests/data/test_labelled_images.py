"""Each image is of one shade, from which its label follows: see `kind`."""

import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from data.stores import build, labels, picture, refusal, whole, write

pytestmark = pytest.mark.slow

KINDS = ["ash", "elm", "oak"]


def kind(shade):
    return KINDS[shade % 3]


def images(pattern, shades=range(15), first=0):
    """`{k}` counts from `first`, whatever the shades are."""
    return {
        pattern.format(k=first + k, kind=kind(shade)): picture(np.full((4, 4), shade, np.uint8))
        for k, shade in enumerate(shades)
    }


def table(header, pattern, shades=range(15), first=0):
    rows = [
        pattern.format(k=first + k, kind=kind(shade), shade=shade, odd=shade % 2)
        for k, shade in enumerate(shades)
    ]
    return "\n".join([header] * bool(header) + rows[::-1]) + "\n"


def shades(store, *splits):
    """In order of shade, once it is known that each has its own label."""
    found = []
    for split in splits or ("train", "test"):
        own = whole(store, split)[:, 0, 0, 0].tolist()
        assert labels(store, split) == [kind(shade) for shade in own]
        found += own
    return sorted(found)


def by_client(store, split="train"):
    pieces = np.split(whole(store, split)[:, 0, 0, 0], np.cumsum(store.splits[split].sizes)[:-1])
    return [sorted(piece.tolist()) for piece in pieces]


ALL, OTHERS = list(range(15)), list(range(30, 36))
FLAT = images("images/p{k}.png") | {"labels.csv": table("id,label", "p{k},{kind}")}


@pytest.mark.parametrize(
    ("file", "name", "text"),
    [
        ("train/p{k}.png", "train.csv", table("id,label", "p{k},{kind}")),
        ("train/p{k}.PNG", "train_labels.csv", table("Class;File", "{kind};p{k}.png")),
        ("a/b/p {k}.png", "labels.txt", table("", "b/p {k}.png {kind}")),
        ("p{k}.png", "train.txt", table("file label", "p{k}.png {kind}")),
        ("img/{k:04}.png", "labels.csv", table(",id,label", "{shade},{k},{kind}")),
        ("img/{k}.png", "labels.tsv", table("", "{k}\t{kind}")),
        ("img/{k}/a.png", "meta/x.csv", table("path,y", "C:\\me\\img\\{k}\\a.png,{kind}")),
        ("img/p.{k}.png", "x.csv", "Trees\n" + table("scan,target", "p.{k},{kind}")),
    ],
)
def test_a_table_labels_images_however_it_names_them(file, name, text, tmp_path):
    store = build(write(tmp_path, images(file) | {name: text, "README.txt": "p1.png is an elm"}))
    assert (shades(store), len(store.splits["test"])) == (ALL, 3)


def test_a_competitions_test_images_and_example_answer_are_left_out(tmp_path, capsys):
    files = images("train/{k}.png") | images("test/{k}.png", OTHERS)
    files["train.csv"] = table("id,label", "{k},{kind}")
    files["sample_submission.csv"] = table("id,label", "{k},ash", OTHERS)
    for test in (table("id", "{k}", OTHERS), table("id,label", "{k},-1", OTHERS)):
        assert shades(build(write(tmp_path, files | {"test.csv": test}))) == ALL
        assert "6 image(s) have no label" in "".join(capsys.readouterr())
    write(tmp_path, {"test.csv": files["sample_submission.csv"]})
    assert "looks like a placeholder" in refusal(tmp_path)
    write(tmp_path, {"test.csv": table("id,label", "{k},{kind}", OTHERS)})
    assert shades(build(tmp_path), "test") == OTHERS
    (tmp_path / "train/2.png").unlink()
    assert "no image '2' in the folder that the row is for, only test/2.png" in refusal(tmp_path)


def test_images_may_be_zipped_beside_their_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        for name, content in images("train/p{k}.png").items():
            archive.writestr(name, content)
    assert shades(build(write(tmp_path, {"train.csv": FLAT["labels.csv"]}))) == ALL


def test_the_parts_of_a_download_never_become_classes(tmp_path):
    files = {}
    for folder in ("HAM_images_part_", "ham_images_part_"):
        files |= images(folder + "1/I_{k}.png", range(8))
        files |= images(folder + "2/I_{k}.png", range(8, 15), first=8)
    assert "look like parts of a download" in refusal(write(tmp_path, files))
    metadata = table("lesion_id,image_id,dx,clinic", "L_{odd},I_{k},{kind},c{odd}")
    pixels = table("pixel0,pixel1,label", "{odd},{odd},{odd}")
    write(tmp_path, {"HAM_metadata.csv": metadata, "hmnist_8_8_L.csv": pixels})
    assert "image_id, dx, clinic; name it as source.label" in refusal(tmp_path)
    assert "no column dxx" in refusal(tmp_path, label="dxx")
    store = build(tmp_path, {"scheme": "given"}, label="dx", client="clinic")
    assert shades(store) == ALL
    assert [{shade % 2 for shade in own} for own in by_client(store)] == [{0}, {1}]


def test_one_hot_labels_are_joined_with_owners_from_another_table(tmp_path):
    marks = [",".join("1.0" if name == kind(k) else "0.0" for name in KINDS) for k in ALL]
    truth = "image,ash,elm,oak\n" + "".join(f"p{k},{marks[k]}\n" for k in ALL)
    files = {"Training_GroundTruth.csv": truth, "meta.csv": table("image,client", "p{k},{odd}")}
    store = build(write(tmp_path, images("Training_Input/p{k}.png") | files), {"scheme": "given"})
    assert shades(store) == ALL
    assert [{shade % 2 for shade in own} for own in by_client(store)] == [{0}, {1}]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_each_splits_folder_may_have_its_own_table(suffix, tmp_path):
    for split, own in (("train", ALL), ("test", OTHERS)):
        rows = [{"file_name": f"{k}.png", "label": kind(shade)} for k, shade in enumerate(own)]
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), packed := io.BytesIO())
        content = {
            "csv": table("file_name,label", "{k}.png,{kind}", own),
            "jsonl": "\n".join(map(json.dumps, rows)),
            "parquet": packed.getvalue(),
        }[suffix]
        write(tmp_path / split, images("{k}.png", own) | {f"metadata.{suffix}": content})
    store = build(tmp_path)
    assert (shades(store, "train"), shades(store, "test")) == (ALL, OTHERS)


def test_each_clients_folder_may_have_its_own_table(tmp_path):
    for folder, own in (("bern", range(6)), ("oslo", range(6, 15)), ("test", OTHERS)):
        text = table("id,label", "{k},{kind}", own)
        write(tmp_path / folder, images("images/{k}.png", own) | {"labels.csv": text})
    store = build(tmp_path, {"scheme": "given"})
    assert (by_client(store), shades(store, "test")) == ([ALL[:6], ALL[6:]], OTHERS)


def test_splits_come_from_a_column_or_from_lists_of_names(tmp_path):
    rows = "".join(f"p{k},{kind(k)},{'Test' if k < 4 else 'train'},d{k % 2}\n" for k in ALL)
    write(tmp_path / "a", FLAT | {"labels.csv": f"id,label,split,domain\n{rows}"})
    assert shades(build(tmp_path / "a"), "test") == [0, 1, 2, 3]
    assert shades(build(tmp_path / "a", domain="d1"), "test") == [1, 3]
    lists = {"test.txt": "p0\np1\n", "train.txt": table("", "p{k}", ALL[2:], first=2)}
    assert shades(build(write(tmp_path / "b", FLAT | lists)), "test") == [0, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels.csv": FLAT["labels.csv"] + "p3,oak\n"}, "line 17: images/p3.png has the label"),
        ({"train.csv": "id,label\np3,ash\n", "test.csv": "id,label\np3,ash\n"}, "has the split"),
        (images("masks/p{k}.png", [99]), "p0 fits both images/p0.png and masks/p0.png"),
        ({"test.csv": "id,label\nq1,ash\n"}, "test.csv, line 2: there is no image 'q1'"),
        ({"test.csv": 'id,label\np1,"elm\n'}, "a quote is never closed"),
        ({"labels.csv": table("id,label", "q{k},{kind}")}, "no column of labels.csv names"),
    ],
)
def test_a_table_that_does_not_fit_its_images_is_refused(files, message, tmp_path):
    assert message in refusal(write(tmp_path, FLAT | files))


@pytest.mark.parametrize(("row", "fault"), [("gone,ash", "no image"), ("p15,NA", "has no label")])
def test_rows_without_an_image_or_a_label_are_dropped_on_request(row, fault, tmp_path):
    write(tmp_path, FLAT | images("images/p{k}.png", [99], 15))
    message = refusal(write(tmp_path, {"labels.csv": FLAT["labels.csv"] + row}))
    assert "line 17" in message and fault in message and 'source.missing = "drop"' in message
    for missing in ("drop", "impute"):
        assert shades(build(tmp_path, missing=missing)) == ALL


@pytest.mark.parametrize("name", ["labels.txt", "train.txt"])
def test_values_to_regress_on_arrive_as_numbers(name, tmp_path):
    write(tmp_path, images("p{k}.png") | {name: table("", "p{k}.png {shade}.5")})
    store = build(tmp_path, categorical=False, test=0.2)
    assert np.array_equal(whole(store, name="y").ravel(), whole(store)[:, 0, 0, 0] + 0.5)
    assert "needs a number, got 'old'" in refusal(
        write(tmp_path, {name: "p0.png old"}), categorical=False
    )


def test_class_folders_give_way_to_a_table_only_on_request(tmp_path, capsys):
    write(tmp_path, images("{kind}/p{k}.png"))
    order = whole(build(tmp_path)).tolist()
    for text, doubted in (
        (table("id,species,odd", "p{k},{kind},{odd}"), False),
        ('id,label\np1,"x\n', True),
        (table("id,odd", "p{k},{odd}"), True),
    ):
        capsys.readouterr()
        assert whole(build(write(tmp_path, {"more.csv": text}))).tolist() == order
        assert ("taken for the classes" in "".join(capsys.readouterr())) == doubted
    write(tmp_path, {"less.csv": table("id,age", "q{k},{odd}")})
    assert "no column age in" in refusal(tmp_path, label="age")
    store = build(tmp_path, label="odd")
    assert labels(store) == (whole(store)[:, 0, 0, 0] % 2).tolist()
    store = build(tmp_path, {"scheme": "given"}, client="odd")
    assert shades(store) == ALL
    assert [{shade % 2 for shade in own} for own in by_client(store)] == [{0}, {1}]


def test_a_table_labels_folders_that_cannot_be_read_as_classes(tmp_path):
    files = images("May/p{k}.png", range(8)) | images("June/late/p{k}.png", range(8, 15), 8)
    assert shades(build(write(tmp_path, files | {"labels.csv": FLAT["labels.csv"]}))) == ALL


CLASSED = images("images/{kind}/p{k}.png")
GIVEN = {"scheme": "given"}


def halves(first, second, header, pattern):
    return {first: table(header, pattern, ALL[:6]), second: table(header, pattern, ALL[6:], 6)}


@pytest.mark.parametrize(
    "files",
    [
        halves("test.csv", "train.csv", "path,label", "images/{kind}/p{k}.png,{kind}"),
        halves("meta/test.txt", "meta/train.txt", "", "{kind}/p{k}"),
        {"test.txt": table("", "{kind}/p{k}.png", ALL[:6])},
        {"a.csv": "id,split\n" + "".join(f"p{k},{'test' if k < 6 else 'train'}\n" for k in ALL)},
    ],
)
def test_tables_give_the_splits_that_class_folders_do_not(files, tmp_path):
    store = build(write(tmp_path, CLASSED | files))
    assert (shades(store, "test"), shades(store, "train")) == (ALL[:6], ALL[6:])
    assert len(shades(build(tmp_path, test=0.2), "test")) == 3


def test_lists_of_several_folds_get_a_warning_and_a_share_is_held_out(tmp_path, capsys):
    folds = halves("test1.txt", "train1.txt", "", "p{k}") | halves(
        "train2.txt", "test2.txt", "", "p{k}"
    )
    assert shades(build(write(tmp_path, CLASSED | folds))) == ALL
    assert "the tables' splits are not used" in capsys.readouterr().err


def test_a_list_of_errors_is_no_split(tmp_path, capsys):
    errors = {"val_errors.csv": table("file,loss", "p{k}.png,0.5", ALL[:6])}
    assert len(shades(build(write(tmp_path, CLASSED | errors)), "test")) == 3
    assert "val_errors.csv is not taken for a split" in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "id,client\n" + "".join(f"p{k},{'ab'[k > 5]}\n" for k in ALL)},
        {"a.csv": "id,domain\n" + "".join(f"p{k},{'ab'[k > 5]}\n" for k in ALL)},
        halves("a.csv", "b.csv", "id,label", "p{k},{kind}"),
    ],
)
def test_tables_give_the_owners_that_class_folders_do_not(files, tmp_path, capsys):
    store = build(write(tmp_path, CLASSED | files), GIVEN)
    assert [{shade > 5 for shade in own} for own in by_client(store)] == [{False}, {True}]
    assert shades(build(tmp_path, domain="b")) == ALL[6:]
    assert "passed over" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("image", "name", "header", "row"),
    [
        ("images/p{k}.png", "{site}.csv", "id,label", "p{k},{kind}"),
        ("images/p{k}.png", "{site}_{split}.csv", "id,label", "p{k},{kind}"),
        ("images/p{k}.png", "{site}/{split}.csv", "id,label", "p{k},{kind}"),
        ("{site}/p{k}.png", "{site}.csv", "id,label", "p{k},{kind}"),
        ("{site}/p{k}.png", "{site}/labels.csv", "id,label", "p{k},{kind}"),
        ("{site}/images/p{k}.png", "{site}/{split}.txt", "", "images/p{k}.png {kind}"),
        ("images/p{k}.png", "{site}_{split}.txt", "", "p{k}.png {kind}"),
    ],
)
def test_the_names_of_tables_and_lists_give_the_clients(image, name, header, row, tmp_path):
    for site, own in (("north", ALL[:6]), ("south", ALL[6:])):
        write(tmp_path, images(image.replace("{site}", site), own, own[0]))
        write(tmp_path, {name.format(site=site, split="train"): table(header, row, own, own[0])})
    common = {f"test{name[-4:]}": table(header, row, OTHERS, 30)}
    write(tmp_path, images("images/p{k}.png", OTHERS, 30) | common)
    store = build(tmp_path, GIVEN)
    assert (by_client(store), shades(store, "test")) == ([ALL[:6], ALL[6:]], OTHERS)
    assert shades(build(tmp_path, GIVEN | {"leave_out": "north"}), "train") == ALL[6:]


def test_a_table_of_one_class_is_a_client_only_among_its_like(tmp_path):
    files = FLAT | images("images/p{k}.png", [30, 33, 36, 39], 15)
    write(tmp_path, files | {"south.csv": table("id,label", "p{k},{kind}", [30, 33, 36, 39], 15)})
    assert "looks like a placeholder" in refusal(tmp_path)
    (tmp_path / "labels.csv").rename(tmp_path / "north.csv")
    assert shades(build(tmp_path, GIVEN)) == [*ALL, 30, 33, 36, 39]


def test_labels_that_cut_across_the_folders_need_a_choice(tmp_path):
    files = images("north/p{k}.png", ALL[:6]) | images("south/p{k}.png", ALL[6:], 6)
    write(tmp_path, files | {"labels.csv": FLAT["labels.csv"]})
    assert 'set source.label = "label" or source.label = "folder"' in refusal(tmp_path)
    store = build(tmp_path, GIVEN, label="label")
    assert [{shade > 5 for shade in own} for own in by_client(store)] == [{False}, {True}]
    assert shades(store) == ALL
    store = build(tmp_path, label="folder")
    assert labels(store) == [
        "south" if shade > 5 else "north" for shade in whole(store)[:, 0, 0, 0]
    ]
    write(tmp_path, {"labels.csv": table("id,folder", "p{k},{kind}")})
    assert shades(build(tmp_path, label="folder")) == ALL


def test_folders_that_look_like_parts_are_classes_on_request(tmp_path, capsys):
    write(tmp_path, images("batch_1/p{k}.png") | images("batch_2/q{k}.png"))
    assert 'source.label = "folder"' in refusal(tmp_path)
    assert build(tmp_path, label="folder").classes == ["batch_1", "batch_2"]
    assert "no effect" not in "".join(capsys.readouterr())


def test_a_client_is_left_out_of_images_that_have_domains_too(tmp_path):
    rows = "".join(f"p{k},{kind(k)},{'ab'[k > 5]},d{k % 2}\n" for k in ALL)
    write(tmp_path / "a", FLAT | {"labels.csv": f"id,label,client,domain\n{rows}"})
    assert shades(build(tmp_path / "a", GIVEN | {"leave_out": "a"})) == ALL[6:]
    assert shades(build(tmp_path / "a", GIVEN | {"leave_out": "d0"})) == ALL[1::2]


def test_row_numbers_count_the_images_of_all_domains(tmp_path):
    write(tmp_path, images("a/{kind}/{k:02}.png") | images("b/{kind}/{k:02}.png", range(30, 45)))
    lists = [ALL, list(range(15, 30))]
    for name in ("0", "a"):
        store = build(tmp_path, GIVEN | {"leave_out": name, "skip_empty": True}, client_rows=lists)
        assert shades(store) == list(range(30, 45))


def test_images_to_predict_beside_doubled_split_folders_are_skipped(tmp_path, capsys):
    files = images("seg_train/seg_train/{kind}/{k}.png") | images("seg_pred/seg_pred/{k}.png")
    store = build(write(tmp_path, files | images("seg_test/seg_test/{kind}/{k}.png", OTHERS)))
    assert (shades(store, "train"), shades(store, "test"), store.domains) == (ALL, OTHERS, [])
    assert "15 image(s) have no label" in "".join(capsys.readouterr())


@pytest.mark.parametrize("test", ["test/{k}.png", "test/images/{k}.png", "pred/{k}.png"])
def test_unlabelled_test_images_beside_class_folders_are_skipped(test, tmp_path):
    files = images("train/{kind}/{k}.png") | images(test, range(30, 60))
    assert shades(build(write(tmp_path, files))) == ALL


def test_tiny_imagenet(tmp_path):
    files = images("train/{kind}/images/{kind}_{k}.JPEG") | images("test/images/t_{k}.JPEG")
    files |= images("val/images/val_{k}.JPEG", OTHERS)
    files |= {f"train/{name}/{name}_boxes.txt": f"{name}_0.JPEG\t0\t1\t2\t3\n" for name in KINDS}
    files |= {"wnids.txt": "\n".join(KINDS), "words.txt": "ash\tan ash, a tree\n"}
    files["val/val_annotations.txt"] = table("", "val_{k}.JPEG\t{kind}\t0\t1\t2\t3", OTHERS)
    write(tmp_path / "tiny-imagenet-200", files)
    store = build(tmp_path)
    assert (shades(store, "train"), shades(store, "test")) == (ALL, OTHERS)
    (tmp_path / "tiny-imagenet-200/val/images/val_5.JPEG").unlink()
    assert "line 1: there is no val_5.JPEG" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("own", "common"),
    [
        ("{}", "test"),
        ("clients/{}", "global_test"),
        ("{}/train", "test"),
        ("{}/train", "server/test"),
        ("train/{}", "test"),
    ],
)
def test_a_folder_for_each_client_and_a_common_test_set(own, common, tmp_path):
    for folder, chosen in (
        (own.format("client_1"), ALL[:6]),
        (own.format("client_2"), ALL[6:]),
        (common, OTHERS),
    ):
        write(tmp_path / "set" / folder, images("{kind}/{k}.png", chosen))
    store = build(tmp_path, {"scheme": "given"})
    assert (by_client(store), shades(store, "test")) == ([ALL[:6], ALL[6:]], OTHERS)
    assert shades(build(tmp_path, {"scheme": "given", "leave_out": "client_1"}), "train") == ALL[6:]


def test_clients_may_have_test_images_beside_the_common_ones(tmp_path):
    folders = {"a/train": ALL[:6], "a/test": [20], "b/train": ALL[6:], "b/test": [21, 22]}
    for folder, chosen in (folders | {"test": OTHERS}).items():
        write(tmp_path / folder, images("{kind}/{k}.png", chosen))
    store = build(tmp_path, {"scheme": "given"})
    assert by_client(store, "client_test") == [[20], [21, 22]]
    assert shades(store, "train") == ALL and set(OTHERS) <= set(shades(store, "test"))


def test_plain_folders_are_read_without_pyarrow(tmp_path):
    write(tmp_path, images("{kind}/{k}.png") | {"classes.txt": "\n".join(KINDS)})
    script = (
        "import sys; from hpcfl.data.prepare import prepare; "
        "from hpcfl.data.options import DataOptions; "
        "prepare(DataOptions(dataset=sys.argv[1]), None, True, 'source'); "
        "assert 'pyarrow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
