"""Clients from the names of files and folders, and from lists of rows.

A sample's first feature is 100 times its client's number, plus its row, plus 50 in a test file.
"""

import io
import json
import shutil
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from data.stores import build, labels, npz, picture, refusal, whole, write

import hpcfl
from hpcfl.config.assembly import assemble
from hpcfl.data.store import Store

GIVEN = {"scheme": "given"}
CLIENTS = {1: 10, 2: 20, 10: 15}
"""Each one's number and training samples."""


def save(path, suffix, client, test=False):
    first = 100 * client + 50 * test + np.arange(4 if test else CLIENTS[client])
    x, y = np.c_[first, -first].astype(float), first % 2
    table, file = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "label": y}), f"{path}{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if suffix in (".csv", ".xlsx", ".parquet"):
        {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}[suffix](file)
    elif suffix == ".npz":
        np.savez(file, x=x, y=y)
    elif suffix == ".mat":
        scipy.io.savemat(file, {"x": x, "y": y})
    elif suffix == ".h5":
        with h5py.File(file, "w") as content:
            content.update(x=x, y=y)
    else:
        for name, array in {"X": x, "y": y}.items():
            (np.save if suffix == ".npy" else np.savetxt)(
                path.with_name(f"{name}_{path.name}{suffix}"), array
            )


def lay_out(folder, train, own=None, common=None, suffix=".csv"):
    for client in CLIENTS:
        save(folder / train.format(client), suffix, client)
        if own:
            save(folder / own.format(client), suffix, client, test=True)
    if common:
        save(folder / common, suffix, 0, test=True)
    return folder


def owners(store, split="train"):
    """The client that each stored client's samples come from."""
    first = np.split(whole(store, split)[:, 0], store.splits[split].offsets[1:-1])
    return [sorted(set((values // 100).astype(int).tolist())) for values in first]


LAYOUTS = [
    ("site_{}", None, None),
    ("site_{}", None, "test"),
    ("clients/site_{}", None, "server/test"),
    ("site_{}/train", None, "server/test"),
    ("site_{}/train", "site_{}/test", None),
    ("site_{}_train", "site_{}_test", None),
    ("train/site_{}", "test/site_{}", None),
    ("site_{}/train", "site_{}/test", "test"),
]
_OTHERS = (".xlsx", ".parquet", ".npz", ".mat", ".h5", ".npy", ".txt")
SUFFIXES = [".csv", *(pytest.param(suffix, marks=pytest.mark.slow) for suffix in _OTHERS)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("train", "own", "common"), LAYOUTS)
def test_each_file_or_folder_is_a_client(train, own, common, suffix, tmp_path):
    store = build(lay_out(tmp_path, train, own, common, suffix), GIVEN)
    assert owners(store) == [[1], [2], [10]]
    assert store.client_names == ["site_1", "site_2", "site_10"]
    trained, tested = whole(store)[:, 0], whole(store, "test")[:, 0]
    assert labels(store) == (trained % 2).tolist() and (trained % 100 < 50).all()
    if own or common:
        assert store.splits["train"].sizes.tolist() == [10, 20, 15]
        assert len(tested) == 12 * bool(own) + 4 * bool(common) and (tested % 100 >= 50).all()
    else:
        assert len({*trained, *tested}) == 45 == len(trained) + len(tested)
    assert ("client_test" in store.splits) == bool(own or not common)
    if "client_test" in store.splits:
        assert owners(store, "client_test") == [[1], [2], [10]]


def transfer(folder, **partition):
    settings = {"source": {"dataset": str(folder)}, "partition": GIVEN | partition}
    return [Store(path) for path in assemble(settings, {}).prepare_stores().values()]


@pytest.mark.parametrize(("train", "own", "common"), LAYOUTS)
def test_any_client_can_be_the_target(train, own, common, tmp_path):
    source, target = transfer(lay_out(tmp_path, train, own, common), leave_out="site_2")
    assert owners(source) == [[1], [10]]
    assert (0 in owners(source, "test")[0]) == bool(common) and 2 not in owners(source, "test")[0]
    assert owners(target) == owners(target, "test") == [[2]]
    assert [len(target.splits[k]) for k in ("train", "test")] == [20 if own else 16, 4]


def test_a_client_of_a_column_can_be_the_target_but_not_both(tmp_path):
    x = 100.0 * (np.arange(30) % 3)[:, None]
    arrays = {"x_train": x, "y_train": np.arange(30) % 2, "client_train": np.arange(30) % 3}
    path = npz(tmp_path, **arrays, x_test=np.full((2, 1), 900.0), y_test=[0, 1])
    source, target = transfer(path, leave_out=1)
    assert (owners(source), owners(source, "test")) == ([[0], [2]], [[9]])
    assert owners(target) == owners(target, "test") == [[1]]
    data = {"dataset": str(path)}
    with pytest.raises(hpcfl.InputError, match="pretraining must not see the target"):
        assemble({"source": data, "target": data | {"domain": 1}}, {}).prepare_stores()


def test_hospitals_may_send_different_formats_and_notes_are_passed_over(tmp_path, capsys):
    for client, suffix in zip(CLIENTS, (".csv", ".xlsx", ".parquet"), strict=True):
        save(tmp_path / f"site_{client}", suffix, client)
    save(tmp_path / "site_1", ".xlsx", 1)
    write(tmp_path, {"codes.txt": "code,meaning\n1,ill\n", "README.txt": "Hi", "info.json": "{}"})
    store = build(tmp_path, GIVEN)
    assert (owners(store), len(store.splits["train"])) == ([[1], [2], [10]], 36)
    assert "codes.txt, info.json, site_1.xlsx" in capsys.readouterr().err
    assert owners(build(tmp_path, {"clients": 1})) == [[1]]
    assert "not read, though they have the data's columns: site_10" in capsys.readouterr().err


def test_a_client_that_loses_every_row_is_not_passed_over_in_silence(tmp_path):
    write(lay_out(tmp_path, "site_{}"), {"site_3.csv": "a,b,label\n300,?,1\n"})
    assert "no samples to client site_3" in refusal(tmp_path, GIVEN, missing="drop")
    assert owners(build(tmp_path, GIVEN | {"skip_empty": True}, missing="drop")) == [[1], [2], [10]]


def test_a_clients_folder_may_hold_several_files(tmp_path):
    lay_out(lay_out(tmp_path, "site_{}/2023"), "site_{}/2024")
    assert owners(build(tmp_path, GIVEN)) == [[1], [2], [10]]


def test_shards_are_not_clients(tmp_path):
    lay_out(
        tmp_path, "data/train-{:05}-of-00011", common="data/test-00000-of-00001", suffix=".parquet"
    )
    assert len(build(tmp_path).splits["train"]) == 45
    assert "needs each sample's owner" in refusal(tmp_path, GIVEN)


def test_archives_whose_paths_clash_are_kept_apart(tmp_path):
    for name, shade in {"train": 10, "test": 200}.items():
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            for kind in "ab":
                archive.writestr(f"{kind}/1.png", picture(np.full((2, 2), shade, np.uint8)))
    store = build(tmp_path)
    assert [set(whole(store, split).flat) for split in ("train", "test")] == [{10}, {200}]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_what_pfllib_writes_is_read_without_running_its_pickles(tmp_path):
    folder = write(tmp_path / "MNIST", {"config.json": '{"num_clients": 12}', "rawdata/a.csv": "?"})
    for split, count in (("train", 6), ("test", 2)):
        (folder / split).mkdir()
        for client in range(12):
            x = np.full((count, 1, 4, 4), client / 12 - 0.5, np.float32)
            np.savez_compressed(
                folder / f"{split}/{client}.npz", data={"x": x, "y": np.arange(count) % 2}
            )
    for path in (folder, shutil.make_archive(tmp_path / "a", "zip", tmp_path, "MNIST")):
        store = build(path, GIVEN)
        for split, count in (("train", 6), ("client_test", 2)):
            assert whole(store, split)[::count, 0, 0, 0] == pytest.approx(np.arange(12) / 12 - 0.5)
    np.savez(folder / "train/3.npz", data={"x": Touch(str(tmp_path / "touched")), "y": [0]})
    assert "would run code" in refusal(folder, GIVEN)
    assert not (tmp_path / "touched").exists()


def test_uci_har(tmp_path):
    files = {"features.txt": "1 tBodyAcc-mean()-X\n", "activity_labels.txt": "1 WALKING\n"}
    for split, subjects in {"train": [1, 1, 3, 5, 5, 5], "test": [2, 4]}.items():
        rows = [f"  {s:.7e} {-k:.7e}\r\n" for k, s in enumerate(subjects, start=1)]
        files[f"{split}/X_{split}.txt"] = "".join(rows)
        files[f"{split}/y_{split}.txt"] = "".join(f"{1 + k % 2}\n" for k in range(len(subjects)))
        files[f"{split}/subject_{split}.txt"] = "".join(f"{s}\n" for s in subjects)
        for axis in "xyz":
            files[f"{split}/Inertial Signals/body_acc_{axis}_{split}.txt"] = "".join(rows)
    store = build(write(tmp_path / "UCI HAR Dataset", files).parent, GIVEN)
    assert whole(store).tolist() == [[1, -1], [1, -2], [3, -3], [5, -4], [5, -5], [5, -6]]
    assert (labels(store), store.splits["train"].sizes.tolist()) == ([1, 2] * 3, [2, 1, 3])
    write(tmp_path / "UCI HAR Dataset", {"test/y_test.txt": "1\n2\n1\n"})
    assert "y_test.txt has 3 rows" in refusal(tmp_path, GIVEN)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("names", [None, ["a", "b"]])
def test_features_and_labels_that_pandas_saved_apart(names, index, tmp_path):
    x = pd.DataFrame(np.arange(20).reshape(10, 2) + 0.5, columns=names)
    y = pd.Series(np.arange(10) % 2, name=names and "outcome")
    for split in ("train", "test"):
        x.to_csv(tmp_path / f"X_{split}.csv", index=index)
        y.to_csv(tmp_path / f"y_{split}.csv", index=index)
    store = build(tmp_path)
    assert (whole(store).tolist(), labels(store)) == (x.to_numpy().tolist(), y.tolist())
    if index:
        y[::-1].to_csv(tmp_path / "y_train.csv")
        assert "put their rows in the same order" in refusal(tmp_path)


def as_npy(value):
    np.save(content := io.BytesIO(), value)
    return content.getvalue()


ROWS = {0: [5, 1, 9], 1: [0, 2], 2: [11]}


@pytest.mark.parametrize(
    "given",
    [
        list(ROWS.values()),
        {"a.json": json.dumps(list(ROWS.values()))},
        {"a.json": json.dumps(ROWS).encode("utf-16")},
        {"a.json": json.dumps({"train": ROWS})},
        {"a.npy": as_npy({k: np.array(v) for k, v in ROWS.items()})},
        {"a.npy": as_npy(np.array(list(ROWS.values()), object))},
    ],
)
def test_clients_as_lists_of_rows(given, tmp_path, capsys):
    rows = given if isinstance(given, list) else str(write(tmp_path, given) / next(iter(given)))
    store = build(npz(tmp_path), GIVEN, client_rows=rows)
    assert (whole(store)[:, 0] / 2).tolist() == [1, 5, 9, 0, 2, 11]
    assert store.splits["train"].sizes.tolist() == [3, 2, 1]
    assert "6 samples are in no list" in capsys.readouterr().err


def test_lists_can_give_the_splits_and_count_rows_that_are_dropped(tmp_path):
    table = "a,label\n" + "".join(f"{'?' if k == 1 else k},{k % 2}\n" for k in range(8))
    lists = {"b": {"train": [4, 5], "test": [6]}, "a": {"train": [0, 1, 2, 3], "test": [7]}}
    write(tmp_path, {"t.csv": table, "rows.json": json.dumps(lists)})
    options = {"client_rows": str(tmp_path / "rows.json"), "missing": "drop"}
    store = build(tmp_path / "t.csv", GIVEN, **options)
    assert [whole(store, k)[:, 0].tolist() for k in ("train", "client_test")] == [
        [0, 2, 3, 4, 5],
        [7, 6],
    ]
    write(tmp_path, {"rows.json": json.dumps(lists).replace("7", "0")})
    assert "row 0 is listed for a (train) and a (test)" in refusal(tmp_path / "t.csv", **options)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([[0, 1], [1, 2]], "row 1 is listed for 0 and 1"),
        ([[1], [12]], "rows 0 to 11"),
        ([[0, 1, 2], []], "no samples to client 1"),
    ],
)
def test_faulty_lists_are_refused(rows, words, tmp_path):
    assert words in refusal(npz(tmp_path), GIVEN, client_rows=rows)


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, value in files.items():
            archive.writestr(name, value)
    return content.getvalue()


TABLE = "a,label\n" + "".join(f"{k},{k % 2}\n" for k in range(10))
FIGURES = {f"{k % 2}/plot{k}.png": picture(np.zeros((2, 2), np.uint8)) for k in range(16)}


@pytest.mark.parametrize(
    "beside",
    [
        {"data_raw.txt": TABLE},
        {"copy.data": TABLE},
        {"labels.txt": "ill\nwell\n"},
        {"features.txt": "a\n", "labels.txt": "ill\nwell\n"},
        {"figures.zip": zipped(FIGURES)},
    ],
)
def test_copies_notes_and_figures_beside_a_table_are_not_read(beside, tmp_path, capsys):
    store = build(write(tmp_path, {"data.csv": TABLE, **beside}), {"clients": 2})
    assert sorted([*whole(store).flat, *whole(store, "test").flat]) == list(range(10))
    assert next(iter(beside)) in capsys.readouterr().err


def test_a_competitions_test_table_has_no_labels_and_is_passed_over(tmp_path, capsys):
    train = TABLE.replace("\n", ",7\n").replace("label,7", "label,b")
    write(tmp_path, {"train.csv": train, "test.csv": "a,b\n50,7\n", "submission.csv": "a,label\n"})
    for path in (tmp_path, tmp_path / "train.csv"):
        assert [len(split) for split in build(path).splits.values()] == [2, 8]
        assert "test.csv has no labels" in capsys.readouterr().err


def test_hospitals_called_x_and_y_are_hospitals(tmp_path):
    store = build(write(tmp_path, {f"hospital_{k}.csv": TABLE for k in "XYZ"}), GIVEN)
    assert store.client_names == ["hospital_X", "hospital_Y", "hospital_Z"]


@pytest.mark.parametrize("test", [{"test.csv": TABLE}, {"test.zip": zipped({"data.csv": TABLE})}])
def test_clients_and_their_test_set_may_be_zipped(test, tmp_path):
    store = build(
        write(tmp_path, {f"{k}.zip": zipped({f"{k}.csv": TABLE}) for k in "ab"} | test), GIVEN
    )
    assert (store.splits["train"].sizes.tolist(), len(store.splits["test"])) == ([10, 10], 10)


def test_a_column_that_only_one_client_has_can_be_ignored(tmp_path):
    noted = TABLE.replace("\n", ",x\n").replace("label,x", "label,note")
    write(tmp_path, {"a.csv": TABLE, "b.csv": noted})
    assert "differ in the columns note" in refusal(tmp_path, GIVEN)
    assert build(tmp_path, GIVEN, ignore="note").shapes["x"] == (1,)
    assert "has a column nose" in refusal(tmp_path, GIVEN, ignore=["note", "nose"])


def test_files_may_not_disagree_about_a_point(tmp_path):
    write(
        tmp_path, {"a.csv": "a;label\n" + "1.202,5;0\n" * 5, "b.csv": "a;label\n" + "1.201;1\n" * 5}
    )
    assert "b.csv could mark decimals or thousands" in refusal(tmp_path, GIVEN)
    assert set(whole(build(tmp_path, GIVEN, decimal=",")).flat) == {1202.5, 1201}


@pytest.mark.parametrize("gap", [0, 7, 19])
@pytest.mark.parametrize("name", [None, "label"])
def test_a_missing_label_in_its_own_file_shifts_no_other(name, gap, tmp_path):
    y = pd.Series(np.arange(20) % 3, name=name).astype("Int64").mask(np.arange(20) == gap)
    pd.DataFrame({"a": np.arange(20), "target": y}).to_csv(tmp_path / "X.csv", index=False)
    y.to_csv(tmp_path / "y.csv", index=False)
    if (name, gap) == (None, 19):
        assert "0 could be its header or a value" in refusal(tmp_path, missing="drop")
        return
    store = build(tmp_path, missing="drop")
    assert store.shapes["x"] == (1,) and labels(store) == (whole(store)[:, 0] % 3).tolist()
    assert len(store.splits["train"]) + len(store.splits["test"]) == 19


def test_a_client_that_only_tests_can_be_the_target(tmp_path):
    tags = {"client_train": np.arange(12) % 2, "client_test": [2] * 10}
    path = npz(tmp_path, **tags, x_test=np.full((10, 2), 200.0), y_test=np.arange(10) % 2)
    source, target = transfer(path, leave_out=2)
    assert owners(source, "test") == [[0]] and owners(target) == owners(target, "test") == [[2]]


def test_a_test_file_may_spell_its_client_in_another_case(tmp_path):
    assert owners(
        build(lay_out(tmp_path, "train/Site_{}", "test/site_{}"), GIVEN), "client_test"
    ) == [[1], [2], [10]]


def test_pfllibs_texts_are_tokens_with_their_lengths(tmp_path):
    for name in ("train/0", "train/1", "test/0"):
        x = np.array([([4, 5, 0], 2), ([6, 7, 8], 3)], object)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez_compressed(tmp_path / f"{name}.npz", data={"x": x, "y": np.arange(2)})
    store = build(tmp_path, GIVEN)
    assert whole(store, "test").tolist() == [[4, 5, 0], [6, 7, 8]]
    assert whole(store, "test", "length").tolist() == [2, 3]


def test_copies_that_names_do_not_give_away_are_found_by_their_rows(tmp_path, capsys):
    lay_out(tmp_path / "a", "site_{}")
    save(tmp_path / "a/raw/SITE_1", ".xlsx", 1)
    assert owners(build(tmp_path / "a", GIVEN)) == [[1], [2], [10]]
    assert "rows in common" not in capsys.readouterr().err
    save(tmp_path / "a/everything", ".xlsx", 2)
    assert "have 20 rows in common" in refusal(tmp_path / "a", GIVEN)
    save(lay_out(tmp_path / "b", "site_{}") / "old", ".csv", 2)
    build(tmp_path / "b")
    assert "b/old.csv and b/site_2.csv have 20 rows in common" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".txt", ".npy"])
@pytest.mark.parametrize("folders", [("", ""), ("raw/", "processed/")])
def test_whole_arrays_beside_their_splits_are_passed_over(folders, suffix, tmp_path):
    save(tmp_path / f"{folders[1]}train", suffix, 1)
    save(tmp_path / f"{folders[1]}test", suffix, 1, test=True)
    (tmp_path / folders[0]).mkdir(exist_ok=True)
    for name, array in {"X": np.ones((14, 2)), "y": np.arange(14) % 2}.items():
        (np.save if suffix == ".npy" else np.savetxt)(
            tmp_path / f"{folders[0]}{name}{suffix}", array
        )
    assert whole(build(tmp_path))[:, 0].tolist() == list(range(100, 110))


@pytest.mark.parametrize("suffixes", [(".csv", ".xlsx"), (".xlsx", ".csv")])
def test_the_splits_may_have_different_formats(suffixes, tmp_path):
    save(tmp_path / "train", suffixes[0], 1)
    save(tmp_path / "test", suffixes[1], 1, test=True)
    assert [len(split) for split in build(tmp_path).splits.values()] == [4, 10]


@pytest.mark.parametrize("separator", [";", " "])
def test_a_file_of_labels_is_not_split_where_the_features_are_not(separator, tmp_path):
    x = f"a{separator}b\n" + "".join(f"{k}{separator}0,5\n" for k in range(10))
    write(tmp_path, {"X.csv": x, "y.csv": "price\n" + "".join(f"{k},5\n" for k in range(10))})
    store = build(tmp_path, categorical=False)
    assert whole(store, name="y").tolist() == (whole(store)[:, 0] + 0.5).tolist()
    write(tmp_path, {"y.csv": "heart failure\nno disease\n" * 5})
    assert build(tmp_path).classes == ["heart failure", "no disease"]


def test_labels_in_another_order_are_refused_whatever_their_ids_are_called(tmp_path):
    x = "patient_id,a\n" + "".join(f"{k},1\n" for k in range(10))
    y = "id,label\n" + "".join(f"{9 - k},{k % 2}\n" for k in range(10))
    assert "in another order" in refusal(write(tmp_path, {"X.csv": x, "y.csv": y}))


def test_copies_are_told_by_whole_samples(tmp_path, capsys):
    repeated = TABLE + "0,0\n" * 10
    write(tmp_path / "a", {"heart.csv": repeated, "heart.tsv": repeated.replace(",", "\t")})
    assert "20 rows in common" in refusal(tmp_path / "a")
    opposite = "a\tlabel\n" + "".join(f"{k}\t{1 - k % 2}\n" for k in range(10))
    build(write(tmp_path / "b", {"north.csv": TABLE, "south.tsv": opposite}), GIVEN)
    assert "10 rows in common" in capsys.readouterr().err


def test_each_clients_file_may_have_the_same_name_in_another_format(tmp_path):
    for client, suffix in zip(CLIENTS, (".csv", ".csv", ".xlsx"), strict=True):
        save(tmp_path / f"site_{client}/patients", suffix, client)
    save(tmp_path / "site_1/raw/patients", ".xlsx", 2)
    save(tmp_path / "raw/site_2/patients_raw", ".xlsx", 1)
    assert owners(build(tmp_path, GIVEN)) == [[1], [2], [10]]


def test_clients_may_keep_their_files_in_folders_of_one_name(tmp_path):
    for client, suffix in zip(CLIENTS, (".csv", ".csv", ".xlsx"), strict=True):
        save(tmp_path / f"site_{client}/export/data", suffix, client)
    assert owners(build(tmp_path, GIVEN)) == [[1], [2], [10]]


@pytest.mark.parametrize(
    ("own", "copy"),
    [
        ("processed/{}", "raw/{}"),
        ("interim/{}", "raw/{}"),
        ("{}_processed_data", "{}_raw"),
        ("{}_csv", "{}_excel"),
        ("ProcessedData/{}", "RawData/{}"),
        ("{}/export", "{}"),
    ],
)
def test_a_folder_of_raw_copies_beside_the_processed_ones_is_passed_over(own, copy, tmp_path):
    for client in CLIENTS:
        save(tmp_path / own.format(f"site_{client}") / "data", ".csv", client)
        save(tmp_path / copy.format(f"site_{client}") / "data", ".xlsx", client)
    assert owners(build(tmp_path, GIVEN)) == [[1], [2], [10]]


def save_the_last_as_a_workbook(root, folders):
    for client, folder in zip(CLIENTS, folders, strict=False):
        save(root / folder / "data", ".xlsx" if folder == folders[-1] else ".csv", client)


@pytest.mark.parametrize(
    "folders", [("a/export", "b/export"), ("a_clean", "b_clean", "c_clean"), ("a_final", "b", "c")]
)
def test_a_workbook_in_a_folder_of_its_own_is_another_clients(folders, tmp_path):
    save_the_last_as_a_workbook(tmp_path, folders)
    assert owners(build(tmp_path, GIVEN)) == [[1], [2], [10]][: len(folders)]


def test_workbooks_of_another_split_are_no_copies(tmp_path):
    for client in CLIENTS:
        save(tmp_path / f"train/site_{client}/data", ".csv", client)
        save(tmp_path / f"test/site_{client}/data", ".xlsx", client, True)
    assert owners(build(tmp_path, GIVEN)) == [[1], [2], [10]]


def test_a_workbook_that_may_be_a_copy_or_a_client_is_refused(tmp_path):
    save_the_last_as_a_workbook(tmp_path, ("north/site_1", "north/site_2", "south/site_1"))
    with pytest.raises(hpcfl.InputError, match=r"could be a copy of north/site_1/data\.csv"):
        build(tmp_path, GIVEN)


def test_only_the_lacking_split_is_taken_from_another_format(tmp_path):
    save(tmp_path / "train", ".csv", 1)
    save(tmp_path / "raw/train", ".xlsx", 2)
    save(tmp_path / "test", ".xlsx", 1, test=True)
    assert owners(build(tmp_path)) == [[1]]


@pytest.mark.parametrize(
    ("x", "y", "header", "expected"),
    [
        ("{};1", "{0},{0}07", ",price", [107]),
        ("{};0,5", "{0},{0}07", ",price", [107]),
        ("{};0,5", "{0},{0}07", '"","x"', [107]),
        ("{};0,5", "{0},{0}07", '"id","label"', [107]),
        ("{};0,5", "{0},{0}07", "row no.,label", [107]),
        ("{};0,5", "{0},{0}07", "Unnamed: 0,label", [107]),
        ("{};0,5", "{}07,5", "price, net", [107.5]),
        ("{};0,5", "{0},{0}07", "id, label", [107]),
        ("{};0,5", "{}07,5", "target", [107.5]),
        ("{};0,5", "{}07,5", "target, EUR", [107.5]),
        ("{};0,5", "{}07,5", "PM2,5", [107.5]),
        ("{};0,5", "{}07,5", "PM 2,5", [107.5]),
        ("{};0,5", "{}07,5", "Preis,€", [107.5]),
        ("{};0,5", "{}07,5", "Preis (EUR,netto)", [107.5]),
        ("{} 1", "{}07,7", "", [107, 7]),
        ("{};1", "{}07,5", "", [107.5]),
        ("{},1", "{}07,", "", [107]),
        ("{},1", "{}07 7", "", [107, 7]),
    ],
)
def test_a_file_of_labels_may_have_its_own_separator(x, y, header, expected, tmp_path):
    rows = range(1, 11)
    write(
        tmp_path,
        {
            "X.txt": "\n".join(map(x.format, rows)),
            "y.txt": "\n".join([header, *map(y.format, rows)]).lstrip("\n"),
        },
    )
    store = build(tmp_path, categorical=False)
    first = [whole(store, k, "y")[whole(store, k)[:, 0] == 1] for k in ("train", "test")]
    assert np.concatenate(first).ravel().tolist() == expected


def test_labels_that_could_be_one_number_or_two_are_refused_and_the_remedies_work(tmp_path):
    def labels(folder, header, row):
        x, y = ("\n".join(form.format(k) for k in range(1, 11)) for form in ("{};1", row))
        write(tmp_path / folder, {"X.txt": x, "y.txt": f"{header}\n{y}"})
        store = build(tmp_path / folder, categorical=False)
        return min(whole(store, split, "y").min() for split in ("train", "test"))

    with pytest.raises(hpcfl.InputError, match="107,5 could be one number or two"):
        labels("either", "target, EUR", "{}07,5")
    assert labels("one", "target EUR", "{}07,5") == 107.5
    assert labels("two", "target; EUR", "{}07;5") == 107


def test_owners_may_lie_beside_the_splits_folders(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        np.save(tmp_path / split / "x.npy", np.ones((4, 2)))
        np.save(tmp_path / split / "y.npy", np.arange(4) % 2)
    np.save(tmp_path / "client_train.npy", [0, 1, 1, 1])
    assert build(tmp_path, GIVEN).splits["train"].sizes.tolist() == [1, 3]
