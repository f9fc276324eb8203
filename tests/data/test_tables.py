import gzip

import pytest
from data.stores import build, labels, refusal, whole, write

CLEAN = (
    "width,height,label,client,split\n1.5,-2000,rosé,a,train\n0.25,4,iris,b,train\n"
    "1.234,6,iris,a,train\n7,8,iris,b,test\n"
)
SEMICOLONS = CLEAN.replace(",", ";")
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
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_alike_however_it_was_saved(form, tmp_path):
    store = build(write(tmp_path, {"t.CSV": FORMS[form]}) / "t.CSV", {"scheme": "given"})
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
        ("height", "Width", "two columns are called Width"),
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
