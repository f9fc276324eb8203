"""Text becomes tokens, by characters or by a pretrained tokeniser."""

import io
import json
import re
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from data.stores import labels, stores_of, whole, write

import hpcfl
from hpcfl.data import spool
from hpcfl.data.inputs import Inputs
from hpcfl.data.options import InputOptions
from hpcfl.data.readers.sheets import delimited
from hpcfl.data.summary import describe
from hpcfl.data.text import corpus, texts, tokeniser
from hpcfl.errors import InputError

TABLE = 'text,label,split\nab,p,train\n"b, a\nc",q,train\nNA,p,train\naz,q,test\n'
GIVEN = {"scheme": "given"}


def table(folder, content=TABLE, name="t.csv", **options):
    return {"dataset": write(folder, {name: content}) / name, "text": "text"} | options


def source_of(data, **tables):
    return stores_of(data, **tables)["source"]


def tokens(store, split="train"):
    rows, lengths = whole(store, split).tolist(), whole(store, split, "length").tolist()
    assert all(set(row[n:]) <= {store.padding} for row, n in zip(rows, lengths, strict=True))
    return [row[:n] for row, n in zip(rows, lengths, strict=True)]


def spelt(store, split="train"):
    letters = "_?" + store.features.tokeniser.alphabet
    return ["".join(letters[token] for token in row) for row in tokens(store, split)]


def test_the_alphabet_is_that_of_the_training_rows(tmp_path, capsys):
    store = source_of(table(tmp_path))
    # After the padding and the unknown one: line break, space, comma, A, N, a, b, c.
    assert whole(store).tolist() == [[7, 8, 0, 0, 0, 0], [8, 4, 3, 7, 2, 9], [6, 5, 0, 0, 0, 0]]
    assert whole(store, name="length").tolist() == [2, 6, 2] and labels(store) == ["p", "q", "p"]
    assert (store.vocabulary, store.padding, tokens(store, "test")) == (10, 0, [[7, 1]])
    assert "1 of 12 characters are in no training text" in capsys.readouterr().err
    shown = describe("source", store)
    assert "8 characters" in shown and "min 2, median 2, max 6; 10 tokens" in shown


def test_a_clients_own_test_rows_add_nothing_to_the_alphabet(tmp_path):
    content = "text,label,split\n" + "".join(f"{c},{k % 2},train\n" for k, c in enumerate("abcdef"))
    partition = {"clients": 1, "test_share": 0.5}
    store = source_of(table(tmp_path, content + "a,0,test\n"), partition=partition)
    assert spelt(store, "client_test") == ["?"] * 3 and store.vocabulary == 5


@pytest.mark.parametrize("name", ["t.tsv", "t.parquet", "t.xlsx", "t.csv.gz"])
def test_any_table_gives_the_same_tokens(name, tmp_path):
    frame = pd.read_csv(io.StringIO(TABLE), keep_default_na=False).assign(id=range(4))
    if name.endswith(("parquet", "xlsx")):
        (frame.to_excel if name == "t.xlsx" else frame.to_parquet)(tmp_path / name, index=False)
    else:
        frame.to_csv(tmp_path / name, sep="\t" if name == "t.tsv" else ",")
    assert spelt(source_of({"dataset": tmp_path / name, "text": "Text"})) == ["ab", "b, a\nc", "NA"]


def test_small_blocks_give_the_same_texts(tmp_path, monkeypatch):
    for module, name in ((corpus, "TOKENS_AT_ONCE"), (texts, "TOKENS_AT_ONCE"), (corpus, "_TEXTS")):
        monkeypatch.setattr(module, name, 2)
    monkeypatch.setattr(spool, "_MAPPED_BYTES", 0)
    assert spelt(source_of(table(tmp_path))) == ["ab", "b, a\nc", "NA"]


def test_chunks_of_a_file_may_all_end_within_a_text(tmp_path, monkeypatch):
    verse = 'a\n"b"\n' + "c\n" * 5 + "d"
    content = pd.DataFrame({"text": [verse] * 40, "label": [0, 1] * 20}).to_csv(index=False)
    monkeypatch.setattr(delimited, "CHUNK", len(verse) + 7)
    monkeypatch.setattr(delimited, "LONGEST_ROW", 70)
    assert spelt(source_of(table(tmp_path, content))) == [verse] * 32


def test_a_long_text_is_cut_and_counted(tmp_path, capsys):
    store = source_of(table(tmp_path), input={"max_length": 3})
    assert spelt(store) == ["ab", "b, ", "NA"]
    assert "1 of 4 texts have over 3 tokens, and are cut" in capsys.readouterr().err
    assert source_of(table(tmp_path), input={"max_length": 9}).shapes["x"] == (9,)
    assert source_of(table(tmp_path, TABLE + "a" * 600 + ",p,train\n")).shapes["x"] == (512,)


def test_pieces_predict_every_token_once_and_stay_with_their_client(tmp_path, capsys):
    rows = ["abcdefgh,bo,train", "abcd,ann,train", "a,cy,train", ",bo,train", "edcba,ann,train"]
    data = table(tmp_path, "\n".join(["text,client,split", *rows, "abcdefg,bo,test"]))
    store = source_of(data, task="next-token", input={"max_length": 4}, partition=GIVEN)
    assert spelt(store) == ["abcd", "edcb", "ba", "abcd", "defg", "gh"]
    assert store.splits["train"].sizes.tolist() == [3, 3] and "y" not in store.shapes
    assert store.splits["client_test"].sizes.tolist() == [0, 2] and store.class_count == 10
    said = capsys.readouterr().err
    assert "2 text(s) are empty or have one token" in said and "none is left of cy" in said
    assert "3 of 4 texts have over 4 tokens, and are split" in said


def test_a_table_may_have_nothing_but_text(tmp_path):
    data = table(tmp_path, 'A title\ntext\na, b\n"a, b"\n a, b \n', test=0.3)
    assert spelt(source_of(data, task="next-token")) == ["a, b"] * 2
    lines = table(tmp_path, "a, b\n" * 5, "t.txt", header=False, separator="tab", text=1)
    assert spelt(source_of(lines, task="next-token")) == ["a, b"] * 4


def test_an_empty_text_is_a_missing_value(tmp_path):
    content = TABLE + " ,q,train\n"
    with pytest.raises(InputError, match=r"line 7, column text: the text is empty.*source.missing"):
        source_of(table(tmp_path, content))
    assert len(spelt(source_of(table(tmp_path, content, missing="drop")))) == 3
    assert spelt(source_of(table(tmp_path, content, missing="impute")))[3:] == ["_"]
    marked = table(tmp_path, content, missing="drop", missing_values="na")
    assert spelt(source_of(marked)) == ["ab", "b, a\nc"]


def test_files_of_clients_share_one_alphabet_and_copies_are_noticed(tmp_path, capsys):
    rows = "".join(f"{'ab' * k}c,{k % 2}\n" for k in range(9))
    files = {"north.csv": rows, "south.csv": "xy,0\n", "test.csv": rows}
    write(tmp_path, {name: f"text,label\n{own}" for name, own in files.items()})
    store = source_of({"dataset": tmp_path, "text": "text"}, partition=GIVEN)
    assert store.client_names == ["north", "south"] and spelt(store)[-1] == "xy"
    assert "have 9 rows in common" in capsys.readouterr().err


def test_a_target_is_spelt_and_cut_as_the_source(tmp_path):
    target = table(tmp_path, "split,text,label\ntrain,cxabcabc,u\ntrain,c,v\ntest,a,u\n", "u.csv")
    stores = stores_of(table(tmp_path), target={"dataset": target["dataset"]})
    assert tokens(stores["target"]) == [[9, 1, 7, 8, 9, 7], [9]]
    other = stores_of(table(tmp_path, TABLE + "B,p,train\n"), target=target)
    assert tokens(other["target"])[1] == [10]


@pytest.mark.slow
def test_a_run_keeps_what_a_later_target_needs(tmp_path):
    data = table(tmp_path) | {"dataset": str(tmp_path / "t.csv")}
    options = ("rounds=1", "model=cnn1d", "partition.clients=1", "finetune.epochs=1")
    hpcfl.run(*options, source=data, out=tmp_path / "run")
    (tmp_path / "t.csv").rename(tmp_path / "u.csv")
    later = hpcfl.finetune(tmp_path / "run", f"target={tmp_path}/u.csv", out=tmp_path / "later")
    saved = json.loads((tmp_path / "later/features.json").read_text())["tokeniser"]
    assert later.status == "finished" and saved["alphabet"] == "\n ,ANabc"


@pytest.mark.parametrize(
    ("options", "tables", "words"),
    [
        ({"text": "txet"}, {}, "source.text: .* did you mean text"),
        ({"text": None}, {"task": "next-token"}, "source.text: the task is learned from text"),
        ({"text": None}, {"input": {"max_length": 4}}, "input.max_length: is for text"),
        ({}, {"task": "next-token", "input": {"max_length": 1}}, "2 tokens or more"),
        ({}, {"input": {"tokeniser": "words"}}, 'must be "characters" or "hf:NAME"'),
        ({}, {"input": {"tokeniser": "hf:/no/such"}}, "input.tokeniser: "),
        ({}, {"input": {"standardise": True}}, "input.standardise: would change"),
        ({}, {"partition": {"noise": 1.0}}, "partition.noise: would change"),
        ({}, {"partition": {"scheme": "column", "column": "text"}}, "a text has no columns"),
        ({"shape": [1]}, {}, "source.shape: is not for text"),
    ],
)
def test_what_does_not_go_with_text_is_refused(options, tables, words, tmp_path):
    with pytest.raises(InputError, match=words):
        stores_of(table(tmp_path) | options, **tables)


def test_text_that_is_not_named_as_such_is_pointed_out(tmp_path):
    content = "text,label\n" + "".join(f"it is {'a' * k},{k % 2}\n" for k in range(40))
    with pytest.raises(InputError, match=r"name it as source\.text"):
        stores_of(table(tmp_path, content, text=None))


def pretrained(folder, words="a b c", marks=True, positions=6):
    """Like MiniLM's, its file asks for a cut and a padding of its own."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    names = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *words.split()]
    made = Tokenizer(models.WordLevel({name: k for k, name in enumerate(names)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.enable_truncation(3)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "[SEP]"}
    if marks:
        both = [("[CLS]", 1), ("[SEP]", 2)]
        made.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=both)
        made.enable_padding(length=20, pad_id=3)
        config["pad_token"] = "[PAD]"
    files = {"tokenizer.json": made.to_str(), "tokenizer_config.json": json.dumps(config)}
    model = {"model_type": "bert", "max_position_embeddings": positions}
    return f"hf:{write(folder, files | {'config.json': json.dumps(model)})}"


WORDS = "text,label,split\nc a,p,train\na b c a b c,q,train\nb z,p,test\n"


@pytest.mark.slow
def test_a_models_own_tokeniser_is_used_up_to_the_models_limit(tmp_path):
    data, model = table(tmp_path, WORDS), pretrained(tmp_path / "model")
    stores = stores_of(data, model=model, target=data)
    for store in stores.values():
        assert tokens(store) == [[1, 6, 4, 2], [1, 4, 5, 6, 4, 2]]
        assert (store.vocabulary, store.padding, tokens(store, "test")) == (7, 3, [[1, 5, 0, 2]])
    with pytest.raises(InputError, match=r"input\.max_length: the model takes at most 6"):
        stores_of(data, model=model, input={"max_length": 7})
    assert spelt(source_of(data, model=model, input={"tokeniser": "characters"}))[1] == "a b c "
    pretrained(tmp_path / "model", "c b a")
    assert tokens(source_of(data, model=model))[0] == [1, 4, 6, 2]


@pytest.mark.slow
def test_a_named_tokeniser_without_padding_pads_with_its_end_of_text(tmp_path):
    inputs = {"tokeniser": pretrained(tmp_path / "model", marks=False)}
    store = source_of(table(tmp_path, WORDS), input=inputs, task="next-token")
    assert whole(store).tolist() == [[6, 4, 2, 2, 2, 2], [4, 5, 6, 4, 5, 6]] and store.padding == 2


@pytest.mark.slow
def test_a_tokeniser_is_not_made_up_and_its_code_is_not_run(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write(tmp_path / "own", {"tokenizer_config.json": json.dumps(config), "own.py": code})
    write(tmp_path / "bare", {"config.json": '{"model_type": "bert"}'})
    for folder in ("own", "bare"):
        with pytest.raises(InputError, match=r"input\.tokeniser: .* has no tokeniser"):
            stores_of(table(tmp_path), input={"tokeniser": f"hf:{tmp_path / folder}"})
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    name = pretrained(tmp_path / "model")
    for package in ("transformers", "tokenizers"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=r"input\.tokeniser: .*\[transformers\]"):
        stores_of(table(tmp_path), input={"tokeniser": name})
    with pytest.raises(InputError, match=re.escape("[transformers]")):
        tokeniser.Tokeniser(kind="pretrained", definition="{}").split(["a"])


def leaf(folder, x, y):
    content = json.dumps({"user_data": {"ann": {"x": x, "y": y}}})
    return {"dataset": write(folder, {"train/a.json": content, "test/a.json": content})}


def test_leafs_shakespeare_is_text_only_when_asked(tmp_path):
    data = leaf(tmp_path, ["to b", "o be"], ["e", " "])
    assert whole(source_of(data, input={"tokens": True}))[0].tolist() == [116, 111, 32, 98]
    store = source_of(data | {"text": "x"})
    assert spelt(store) == ["to b", "o be"] and labels(store) == ["e", "space"]
    assert spelt(source_of(data, task="next-token")) == ["to be", "o be "]


def test_leafs_tweets_and_comments_are_text(tmp_path):
    tweets = [["1", "Mon", "NO_QUERY", "ann", text, "training"] for text in ("so sad", "yay")]
    data = leaf(tmp_path / "sent140", tweets, [0, 1])
    with pytest.raises(InputError, match=r'source\.text = "x"'):
        stores_of(data)
    assert spelt(source_of(data | {"text": "x"})) == ["so sad", "yay"]
    comment = [["<BOS>", "me", "too"], ["!", "<EOS>", "<PAD>"]]
    data = leaf(tmp_path / "reddit", [comment], [{"target_tokens": []}])
    assert spelt(source_of(data, task="next-token")) == ["me too !"]


def arrays(folder, x, name="t.npz", **more):
    both = {"x": x, "y": np.arange(len(x)) % 2} | more
    np.savez(folder / name, **{f"{k}_{s}": v for k, v in both.items() for s in ("train", "test")})
    return {"dataset": folder / name}


def test_arrays_of_strings_are_text(tmp_path):
    data = arrays(tmp_path, ["é a", "b"])
    assert spelt(source_of(data | {"text": "x"})) == ["é a", "b"]
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file["examples/ann/snippets"] = file["examples/bo/snippets"] = ["é a"] * 2
    data = {"dataset": tmp_path / "t.h5", "text": "snippets", "test": 0.25}
    assert spelt(source_of(data, task="next-token", partition=GIVEN)) == ["é a"] * 3


@pytest.mark.parametrize("lengths", [(2, 9), (3, 3)])
def test_pfllibs_tokens_are_text_when_asked(lengths, tmp_path):
    x = np.array(list(zip([[4, 5, 0], [6, 7, 8]], lengths, strict=True)), object)
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        np.savez(tmp_path / f"{split}/0.npz", data={"x": x, "y": np.arange(2)})
    store = source_of({"dataset": tmp_path, "text": "x"})
    assert (tokens(store), store.vocabulary, store.padding) == ([[4, 5], [6, 7, 8]], 9, 0)


def test_text_and_other_data_do_not_go_together(tmp_path):
    floats, numbered = arrays(tmp_path, np.eye(2)), arrays(tmp_path, [[1], [2]], "u.npz")
    for source, target, words in [
        (table(tmp_path), floats, "target: text is needed"),
        (table(tmp_path), numbered, "holds numbered tokens, and the source text"),
        (numbered | {"text": "x"}, table(tmp_path), "holds text, and the source numbered"),
        (floats, table(tmp_path), "target.text: the source is not text"),
    ]:
        with pytest.raises(InputError, match=words):
            stores_of(source, target=target)


def test_a_zero_within_a_text_is_a_token(tmp_path):
    data = arrays(tmp_path, [[0, 2, 0], [1, 0, 9]], length=[3, 2]) | {"text": "x"}
    store = source_of(data)
    assert (tokens(store), store.vocabulary, store.padding) == ([[0, 2, 0], [1, 0]], 4, 3)
    with pytest.raises(InputError, match="target: has the token 3, and the source's end at 2"):
        stores_of(data, target=arrays(tmp_path, [[1, 3], [1, 1]], "u.npz"))


def test_plain_tokens_get_a_vocabulary_and_keep_their_store(tmp_path, capsys):
    data, target = arrays(tmp_path, [[1, 6], [2, 0]]), arrays(tmp_path, [[1, 7], [1, 1]], "u.npz")
    store = source_of(data, input={"tokens": True}, target=target)
    assert "target has the token 7" in capsys.readouterr().err
    assert store.path == source_of(data).path
    shape = Inputs.for_source(InputOptions(tokens=True), store).sample_shape
    assert (shape, shape.vocabulary, shape.padding) == ((2,), 7, None)


@pytest.mark.slow
def test_the_shipped_texts_are_read_whole(real_data):
    data = {"dataset": real_data / "banking77", "text": "text", "label": "category"}
    store, rows = source_of(data), pd.read_csv(real_data / "banking77/train.csv")
    assert spelt(store) == list(rows["text"]) and labels(store) == list(rows["category"])
    data = {"dataset": real_data / "shakespeare", "text": "text", "client": "speaker"}
    store = source_of(data, task="next-token", partition=GIVEN)
    speeches = pd.read_csv(real_data / "shakespeare/speeches.csv", keep_default_na=False)["text"]
    predicted = sum((whole(store, split, "length") - 1).sum() for split in ("train", "test"))
    assert predicted == (speeches.str.len() - 1).sum()


QUOTES = ['"Hi," he said', '"Go on', 'and "on"', "#1"]


def test_a_file_without_quoting_keeps_its_quotes_and_its_rows(tmp_path):
    rows = "".join(f"{text}\t{k % 2}\ttrain\n" for k, text in enumerate(QUOTES))
    content = f"text\tlabel\tsplit\n{rows}a\t0\ttest\n"
    assert spelt(source_of(table(tmp_path, content, "t.tsv"))) == QUOTES
    with pytest.raises(InputError, match="line 3: a cell starts with a quote and does not end"):
        source_of(table(tmp_path, 'text,label\n"a" ,0\n"Go on,1\nand "on",0\n'))


def test_a_file_without_quoting_or_header_may_start_with_a_quote(tmp_path):
    write(tmp_path, dict.fromkeys(("train.tsv", "test.tsv"), '"Go on\t0\nb c\t1\n'))
    store = source_of({"dataset": tmp_path, "header": False, "text": 1, "label": 2})
    assert spelt(store) == ['"Go on', "b c"]


@pytest.mark.parametrize("separator", ["auto", "tab"])
@pytest.mark.parametrize(
    "lines",
    [["# Title", '"Yes."', "a\tb", '"Go', 'on."'], ["Hi", "oh, no", "ah, yes"], ["\tab", "\tcd"]],
)
def test_each_line_of_a_plain_file_is_a_text(lines, separator, tmp_path):
    write(tmp_path, dict.fromkeys(("train.txt", "test.txt"), "\n".join(lines)))
    data = {"dataset": tmp_path, "header": False, "separator": separator, "text": 1}
    assert spelt(source_of(data, task="next-token")) == [line.strip() for line in lines]
    write(tmp_path, dict.fromkeys(("train.txt", "test.txt"), '"a\nb"\t0\ncd\t1\n'))
    assert spelt(source_of(data, task="next-token")) == ["a\nb", "cd"]


@pytest.mark.parametrize("header", [True, False])
def test_what_a_text_holds_does_not_change_how_its_table_is_read(header, tmp_path):
    own = ["#win", "see\nname, class, age\nb, c, d\ne, f, g\nh, i, j", 'a, ",b', "a, b" * 40_000]
    content = pd.DataFrame({"text": own, "label": [0, 1] * 2}).to_csv(index=False, header=header)
    write(tmp_path, dict.fromkeys(("train.csv", "test.csv"), content))
    names = {"text": "text"} if header else {"text": 1, "label": 2, "header": False}
    store = source_of({"dataset": tmp_path} | names)
    assert spelt(store) == [text[:512] for text in own] and labels(store) == [0, 1] * 2


@pytest.mark.parametrize("options", [{"text": "text"}, {"text": 1, "header": False}])
def test_texts_apart_from_their_labels_are_not_split_at_spaces(options, tmp_path):
    x, y = "text\n" * (len(options) == 1) + "hi you\nok then\n", "p\nq\n"
    for split in ("train", "test"):
        write(tmp_path, {f"X_{split}.csv": x, f"y_{split}.csv": y})
    assert spelt(source_of({"dataset": tmp_path} | options)) == ["hi you", "ok then"]


def test_leafs_labels_are_no_part_of_sentences(tmp_path):
    data = leaf(tmp_path, ["so sad", "yay"], ["0", "1"])
    assert spelt(source_of(data, task="next-token")) == ["so sad", "yay"]
    data = leaf(tmp_path, ["so sad", "yay"], [["q", "p"], []]) | {"text": "x"}
    assert whole(source_of(data, task="multi-label"), name="y").tolist() == [[1, 1], [0, 0]]
    users = {"ann": {"x": ["a", "b"], "y": [0, 1]}, "bo": {"x": [1, 0], "y": [0, 1]}}
    with pytest.raises(InputError, match="user bo: only some users' x holds text"):
        source_of(table(tmp_path, json.dumps({"user_data": users}), "t.json", text="x"))


def test_the_ends_of_rows_of_tokens_come_from_their_lengths_or_their_mask(tmp_path, capsys):
    def read(x, **more):
        return source_of(arrays(tmp_path, x, **more) | {"text": "x"})

    store = read([[5, 2, 1], [5, 6, 2]], attention_mask=[[1, 1, 0], [1, 1, 1]])
    assert tokens(store) == [[5, 2], [5, 6, 2]] and "attention_mask" not in store.shapes
    assert tokens(read([[5, 0, 0], [5, 6, 0]], length=[2, 3])) == [[5, 0], [5, 6, 0]]
    assert "if the rows are padded" not in capsys.readouterr().err
    read([[5, 2, 1], [5, 6, 2]])
    assert "if the rows are padded" in capsys.readouterr().err
    with pytest.raises(InputError, match="pad the texts at their ends"):
        read([[1, 5], [5, 6]], attention_mask=[[0, 1], [1, 1]])
    with pytest.raises(InputError, match=r"row 1 \(from 0\): the text is empty"):
        read([[5, 2], [0, 0]])
    with pytest.raises(InputError, match="is not UTF-8"):
        read([b"caf\xe9", b"b"])
