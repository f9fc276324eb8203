import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from data.stores import build, labels, refusal, whole, write

from hpcfl.data.readers.sheets import delimited

CLEAN = (
    "width,height,label,client,split\n1.5,-2000,rosé,a,train\n0.25,4,iris,b,train\n"
    "1.234,6,iris,a,train\n7,8,iris,b,test\n"
)
SEMICOLONS = CLEAN.replace(",", ";")


def saved(method, **options):
    table, content = pd.read_csv(io.StringIO(CLEAN)).set_axis([5, 3, 9, 1]), io.BytesIO()
    getattr(table.astype({"label": "category"}), method)(content, **options)
    return content.getvalue()


FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.encode("cp1252"),
    "semicolons": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": SEMICOLONS.replace(".", ",").replace("-2000", "\u22122.000,0"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Flowers, by label and size\nLabel,2024\n\n" + CLEAN,
    "capitals": CLEAN.replace("label,client", " LABEL ,Client ID"),
    "row numbers": "".join(f"{k or ''},{line}\n" for k, line in enumerate(CLEAN.splitlines())),
    "spaces": CLEAN.replace(",", "   ").replace("\n", "\n "),
    "quotes after spaces": CLEAN.replace(",iris,", ', "iris",'),
    "uneven ends": CLEAN.replace("a,train\n", "a,train,,\n") + "  \n# exported today\n\x1a",
    "joined": CLEAN.replace("7,8", "\ufeff" + CLEAN.splitlines()[0] + "\n7,8"),
    "from R": "".join(
        f"{k or ''} {row}\n" for k, row in enumerate(CLEAN.replace(",", " ").splitlines())
    ),
    "totals": CLEAN + "9.984,-1982,Total,,\n",
    "workbook": saved("to_excel", index=False, startrow=2, startcol=1),
    "parquet": saved("to_parquet"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_alike_however_it_was_saved(form, tmp_path):
    name = {"workbook": "t.xlsx", "parquet": "t.parquet", "spaces": "t.dat"}.get(form, "t.CSV")
    store = build(write(tmp_path, {name: FORMS[form]}) / name, {"scheme": "given"})
    assert whole(store).tolist() == [[1.5, -2000], [1.234, 6], [0.25, 4]]
    assert labels(store) == ["rosé", "iris", "iris"]
    assert store.splits["train"].sizes.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0.25", "NaN", "line 3, column width: the value is missing"),
        ("0.25", "", "line 3, column width: the value is missing"),
        ("0.25", "wide", "line 3, column width: 'wide' is not a finite number"),
        ("0.25", '"0,25"', "line 3, column width: 0,25 does not have the table's decimal mark"),
        ("0.25", "0,25", "line 3: has 6 cells"),
        ("rosé", "", "line 2, column label"),
        (",b,test\n", "", "line 5: has 3 cells"),
        ("label", "species", "source.label"),
        ("height", "Label", "two columns called Label"),
        ("0.25", "Infinity", "line 3, column width: the value is missing or infinite"),
        ("0.25", '"0.25', "from line 3 on: a quote is never closed"),
        ("b,train", "b,later", "line 3, column split: needs train, validation or test"),
        ("height,label", "y,class", "could be y or class"),
    ],
)
def test_a_fault_is_named_with_its_line(old, new, words, tmp_path):
    message = refusal(write(tmp_path, {"t.csv": CLEAN.replace(old, new)}) / "t.csv")
    assert words in message and "t.csv" in message


def test_an_unclear_comma_needs_the_option(tmp_path):
    path = write(tmp_path, {"t.csv": "a;label\n" + "1,234;0\n" * 5}) / "t.csv"
    assert "line 2: the comma in 1,234 could mark decimals or thousands" in refusal(path)
    assert [whole(build(path, decimal=mark))[0, 0] for mark in ",."] == [1.234, 1234]


def test_columns_are_chosen_by_option_and_matched_by_name(tmp_path):
    files = {"train.csv": "name,a,b,price\nq,1,2,0.5\n", "test.csv": "Price,B,A,name\n1.5,4,3,r\n"}
    path = write(tmp_path, files) / "train.csv"
    store = build(path, categorical=False, label="price", ignore="name")
    assert [whole(store, "test", name).tolist() for name in "xy"] == [[[3, 4]], [1.5]]


def test_a_table_without_splits_holds_out_a_fifth_of_each_class(tmp_path):
    rows = "".join(f"{k}\t{int(k < 10)}\n" for k in range(50))
    store = build(write(tmp_path, {"t.tsv": "a\tlabel\n" + rows}) / "t.tsv")
    assert sorted(labels(store, "test")) == [0] * 8 + [1] * 2
    assert sorted([*whole(store).flat, *whole(store, "test").flat]) == list(range(50))


@pytest.mark.parametrize("seed", range(6))
def test_cells_and_line_numbers_survive_the_cuts_between_chunks(seed, tmp_path, monkeypatch):
    rng, content = np.random.default_rng(seed), io.StringIO()
    monkeypatch.setattr(delimited, "CHUNK", int(rng.integers(1, 90)))
    words = ["a,b", 'say "c"', "d\ne", "f\n\n,g"]
    rows = [[rng.normal(), rng.choice(words), words[k % 4], "train"] for k in range(40)]
    csv.writer(content).writerows([["x", "note", "label", "split"], *rows, [0, "", "a,b", "test"]])
    path = write(tmp_path, {"t.csv": (text := content.getvalue())}) / "t.csv"
    store = build(path, ignore="note")
    assert whole(store)[:, 0].tolist() == [row[0] for row in rows]
    assert labels(store) == [" ".join(row[2].split()) for row in rows]
    write(tmp_path, {"t.csv": text + "?,,a,test\n"})
    assert f"line {text.count(chr(10)) + 1}, column x" in refusal(path, ignore="note")


def test_an_accent_far_into_a_windows_file_is_read(tmp_path):
    rows = "a,label,split\n" + f"{'1' * 15},plain,train\n" * 9000 + "2,café €,train\n3,plain,test\n"
    for encoding in ("cp1252", "utf-8"):
        path = write(tmp_path, {"t.csv": rows.encode(encoding)}) / "t.csv"
        assert build(path).classes == ["café €", "plain"]


@pytest.mark.parametrize("separator", [",", ";", "\t", "  "])
def test_a_table_without_a_header_keeps_its_first_row(separator, tmp_path):
    rows = [[3, k, "red" if k % 2 else "blue", k % 3] for k in range(20)]
    text = "".join(separator.join(map(str, row)) + "\n" for row in rows)
    path = write(tmp_path, {"t.data": text}) / "t.data"
    for label in (None, 4, 3):
        assert "source.header = false" in refusal(path, label=label)
    store = build(path, header=False, label=4)
    found = np.r_[whole(store), whole(store, "test")].tolist()
    assert sorted(found) == [[3, k, 1 - k % 2, k % 2] for k in range(20)]
    assert store.classes == [0, 1, 2]


def test_a_row_that_says_y_is_not_taken_for_the_header(tmp_path):
    rows = "".join(f"{'ab'[k % 2]},{'yn'[k // 2 % 2]},{'cd'[k % 3 > 0]}\n" for k in range(12))
    assert "source.header = false" in refusal(write(tmp_path, {"t.data": rows}) / "t.data")


def test_the_test_file_of_a_uci_set_is_found(tmp_path):
    files = {
        "adult.data": "39, a, <=50K\n50, b, >50K\n",
        "adult.test": "|1x3 Cross\n" + "25, b, >50K.\n" * 2,
    }
    store = build(write(tmp_path, files) / "adult.data", header=False, label=3)
    assert (whole(store, "test").tolist(), labels(store, "test")) == (
        [[25, 0, 1]] * 2,
        [">50K"] * 2,
    )


def test_repeated_names_are_numbered(tmp_path):
    text = "bp,BP,bp,label,split\n1,2,3,0,train\n4,5,6,1,test\n7,8,9,1,train\n"
    path = write(tmp_path, {"t.csv": text}) / "t.csv"
    assert [column.name for column in build(path).features.columns] == ["bp", "BP.1", "bp.2"]
    assert whole(build(path, ignore="bp.1")).tolist() == [[1, 3], [7, 9]]


def test_a_workbook_with_two_tables_needs_the_sheet(tmp_path):
    table = pd.DataFrame({"a": np.arange(10) + 0.125, "label": np.arange(10) % 2})
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"about": ["A study"]}).to_excel(book, sheet_name="Notes")
        table.to_excel(book, sheet_name="2023")
    assert whole(build(path, decimal="."))[0, 0] % 1 == 0.125
    assert "does not have the table's decimal mark" in refusal(path, decimal=",")
    with pd.ExcelWriter(path, mode="a") as book:
        (table + [100, 0]).to_excel(book, sheet_name="2024")  # noqa: RUF005
    assert "Notes, 2023, 2024; choose one with source.sheet" in refusal(path)
    assert whole(build(path, sheet=2024)).min() > 100


def test_labels_that_are_codes_stay_apart(tmp_path, capsys):
    rows = "".join(f"{k},{['250.1', '250.10', '401.9'][k % 3]}\n" for k in range(30))
    store = build(write(tmp_path, {"t.csv": "a,label\n" + rows}) / "t.csv")
    assert store.classes == ["250.1", "250.10", "401.9"]
    assert (whole(store)[:, 0] % 3).tolist() == whole(store, name="y").tolist()
    assert "250.1 and 250.10 are read as codes" in capsys.readouterr().err
    files = {"train.csv": "a,label\n1,0.5\n2,1.5\n", "test.csv": "a,label\n3,0.50\n"}
    assert labels(build(write(tmp_path, files) / "train.csv"), "test") == [0.5]


def test_a_row_of_totals_and_owners_that_differ_in_case_are_pointed_out(tmp_path, capsys):
    rows = "".join(f"{k},{'ab'[k % 2]},{['North', 'north'][k % 3 > 0]}\n" for k in range(30))
    path = write(tmp_path, {"t.csv": f"a,label,client\n{rows}435,Total,\n"}) / "t.csv"
    for _ in range(2):  # Also when the store is found again.
        store, said = build(path, {"scheme": "given"}), capsys.readouterr().err
        assert "the row marked Total is left out" in said and "'North' and 'north' differ" in said
    assert (store.classes, len(store.splits["train"].sizes)) == (["a", "b"], 2)
    write(tmp_path, {"t.csv": "a,label\n" + "1,Partial\n2,Total\n" * 5})
    assert sorted(labels(build(path))) == ["Partial"] * 4 + ["Total"] * 4


@pytest.mark.parametrize(
    ("values", "positive", "expected"),
    [
        ("0 1 2 3", [1, 3], [0, 1, 0, 1]),
        ("no Yes maybe no", "yes", [0, 1, 0, 0]),
        ("1.0 2.0 2 1", 2, [0, 1, 1, 0]),
        ("true false false true", True, [1, 0, 0, 1]),
    ],
)
def test_positive_labels_become_class_one(values, positive, expected, tmp_path):
    rows = "".join(
        f"1,{value},{split}\n" for split in ("train", "test") for value in values.split()
    )
    path = write(tmp_path, {"t.csv": "a,label,split\n" + rows}) / "t.csv"
    store = build(path, positive=positive)
    assert (store.classes, labels(store), labels(store, "test")) == ([0, 1], expected, expected)
    assert "has the label 7" in refusal(path, positive=[*np.ravel(positive).tolist(), 7])


@pytest.mark.parametrize(
    ("row", "header", "first"),
    [
        ("20   170\t{}", "a   b\tlabel\n", [20, 170]),
        ("12 500\t40\t{}", "annual income\tage\tlabel\n", [12500, 40]),
        ("0,5 0,25 {}", "", [0.5, 0.25]),
        ("1.234.500;2;{}", "a;b;label\n", [1234500, 2]),
        ("1\t2\t{}\n1\t\t2\t0", "", [1, 2]),
    ],
)
def test_the_separator_and_the_marks_in_numbers_are_told_apart(row, header, first, tmp_path):
    text = header + "".join(row.format(k % 2) + "\n" for k in range(10))
    options = {} if header else {"header": False, "label": 3}
    store = build(write(tmp_path, {"t.txt": text}) / "t.txt", **options)
    assert np.unique(whole(store), axis=0).tolist() == [first] and store.classes == [0, 1]


def test_the_separator_can_be_set(tmp_path):
    path = write(tmp_path, {"t.txt": "a\tb\tlabel\n" + "1\t\t2\t0\n1\t2\t1\n" * 5}) / "t.txt"
    assert "separator" in refusal(path)
    assert whole(build(path, separator="space"))[0].tolist() == [1, 2]


def test_a_nameless_last_column_does_not_shift_the_names(tmp_path):
    rows = "".join(f"{k + 1}\t40\t{k % 2}\tA\n" for k in range(10))
    assert "line 2: has 4 cells" in refusal(
        write(tmp_path, {"t.tsv": "id\tage\tlabel\t\n" + rows}) / "t.tsv"
    )


def test_a_first_row_of_gaps_is_a_row(tmp_path):
    path = write(tmp_path, {"t.data": "0,,\n" + "1,2,3\n0,4,5\n" * 4 + "1,2,3\n"}) / "t.data"
    store = build(path, header=False, label=1, missing="impute")
    assert len(store.splits["train"]) + len(store.splits["test"]) == 10


@pytest.mark.parametrize(
    ("end", "rows"),
    [
        ("Total,45,5\nMean,4.5,0.5\nExported today,,\n", 10),
        ("Mean,4.5,0.5\nTotal (n=10),45,5\n", 10),
        ("Sum,300,1\n", 11),
    ],
)
def test_totals_are_told_from_a_patient_of_that_name(end, rows, tmp_path):
    text = "name,a,label\n" + "".join(f"p{k},{k},{k % 2}\n" for k in range(10)) + end
    store = build(write(tmp_path, {"t.csv": text}) / "t.csv", ignore="name")
    assert (store.classes, sum(map(len, store.splits.values()))) == ([0, 1], rows)


def test_rows_between_stray_quotes_are_pointed_out(tmp_path, capsys):
    rows = [f"{k}\tfine\t{k % 2}\n" for k in range(20)]
    rows[4] = rows[9] = '1\t"he said\t0\n'
    build(write(tmp_path, {"t.tsv": "a\tnote\tlabel\n" + "".join(rows)}) / "t.tsv", ignore="note")
    assert "from line 6 on holds what look like rows" in capsys.readouterr().err


def test_a_row_with_the_label_y_does_not_beat_a_header_with_row_numbers(tmp_path):
    text = ",a,class\n" + "".join(f"{k},{k + 0.5},{'yn'[k % 2]}\n" for k in range(10))
    store = build(write(tmp_path, {"t.csv": text}) / "t.csv")
    assert sorted([*whole(store).flat, *whole(store, "test").flat]) == [k + 0.5 for k in range(10)]
    assert "taken for the header" in (store.path / "manifest.json").read_text()
