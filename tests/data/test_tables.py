import csv
import gzip
import json

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from outsize import Loader, data
from outsize.data import DataError


def opened(folder, content, **options):
    (folder / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return data.open(folder / "a.csv", **options)


@given(
    rows=st.lists(
        st.tuples(
            st.none() | st.integers(-(10**17), 10**17),
            st.floats(allow_nan=False, width=32),
            st.text("a,;\t\"'\né ", max_size=6).map("x{}".format),
        ),
        min_size=1,
    ),
    delimiter=st.sampled_from(",\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_python_writes_comes_back(tmp_path_factory, rows, delimiter, encoding):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([("n", "x", "text"), *rows])
    assert [tuple(record.values()) for record in data.open(path)] == rows


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,x,n\n007,1234.5,1\n010,-2,\n", {}),
        ("id;x;n;\r\n007;1.234,5;1;\r\n\r\n;;;\r\n010;-2;NA;", {}),
        ('sep=,\nid, x, n\n"007", "1,234.5", +1\n010, -2 , ?\n', {}),
        ("Sales\n\nid,x,n\n007,1234.5,1\n010,-2,\n", {"skip_rows": 2}),
        ("Sales\n\nid;x;n\n007;1234,5;1\n010;-2;\n", {}),
        (",Sales,\nid,x,n\n007,1234.5,1\n010,-2,\n", {}),
        ("Sales in May,,\n,,\nid,x,n\n007,1234.5,1\n010,-2,\n", {}),
        ("Sales, by shop\nAs of 1 May\nid\tx\tn\n007\t1234.5\t1\n010\t-2\t\n", {}),
    ],
)
def test_a_table_however_it_was_saved(tmp_path, content, options):
    rows = list(opened(tmp_path, content, **options))
    assert repr(rows) == repr([{"id": "007", "x": 1234.5, "n": 1}, {"id": "010", "x": -2.0, "n": None}])


def test_a_column_that_changes_late_has_one_type(tmp_path):
    table = opened(tmp_path, "a,b\n" + "1,1\n" * 150_000 + "1.5,x\n")
    assert repr([table[0], table[-1]]) == repr([{"a": 1.0, "b": "1"}, {"a": 1.5, "b": "x"}])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a;b\n1,234;1\n", {}, "line 2, has '1,234'.*decimal="),
        ("1,2\n3,4\n", {}, "header=False"),
        ("a,a\n1,2\n", {}, "two columns named 'a'"),
        ("a,b\n1,2\n3\n", {}, "line 3, has 1 cell,"),
        ("Sales\n1;2\n3;4\n", {}, "skip_rows"),
        ("a\tb\tc\n1.250\t0,5\t0.5\n", {}, "line 2, has '1.250'.*decimal="),
        ("Sales,,\nregion,2020,2021\nnorth,1,2\n", {}, "title or a header"),
        ("text,\nfoo,bar\nbaz,qux\n", {}, "title or a header"),
        ('weight,tags\n1.250,"3,7"\n', {}, "decimal="),
        ("fine,good\nawful,bad\nnice,good\n", {}, "'good'.*header=False"),
        ("a,b\n1,1\n2,3\n", {"target": "b", "classes": ["1", "2"]}, "not among `classes`: '3'"),
        ('a,b\n1,"2\n3,4\n', {}, "quotes"),
        (b"a,b\ncaf\xe9,1\n", {}, "`encoding`"),
        ("a,b\n1,1\n2,2\n3,oops\n", {"target": "b"}, "line 4 has 'oops'"),
        ("a,b,c\nred,1,1\n", {"target": "c"}, "column 'a'.*not numbers"),
        ("a,b\n1,1\n", {"target": "B"}, "no field 'B'. It has 'a', 'b'"),
        ("a,b\n", {}, "no samples"),
    ],
)
def test_an_unclear_table_is_refused_with_the_fix(tmp_path, content, options, message):
    with pytest.raises(DataError, match=message):
        list(opened(tmp_path, content, **options))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_one_column_stays_one(tmp_path, name):
    texts = ["Drama", "two\nlines", "Action|Comedy", "Horror|War", "Drama|Crime"]
    pandas.DataFrame({"genres": texts}).to_csv(tmp_path / name, index=False, sep="\t" if "tsv" in name else ",")
    assert [row["genres"] for row in data.open(tmp_path / name)] == texts


def test_a_list_in_quotes_is_no_decimal_comma(tmp_path):
    assert opened(tmp_path, 'weight,tags\n1.250,"3,7"\n', input="weight")[0]["input"].tolist() == [1.25]


def test_a_field_of_json_lines_has_one_type(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"x": [2, 2], "y": 4, "z": true}\n{"x": [1.5, 2], "y": 2.5, "z": false}')
    assert {each.dtype for batch in Loader(data.open(path, input="x", target="y")) for each in batch.values()} == {
        torch.float32
    }
    assert [row["target"] for row in data.open(path, input="x", target="z", classes=["true", "false"])] == [0, 1]


@pytest.mark.parametrize("delimiter", "\t;|")
def test_a_column_in_doubt_has_the_decimal_mark_of_the_others(tmp_path, delimiter):
    for text in ("area price\n72,5 1.250\n", "area price\n72.5 1,250\n"):
        assert list(opened(tmp_path, text.replace(" ", delimiter))) == [{"area": 72.5, "price": 1250}]


@given(texts=st.lists(st.text('a" ,', max_size=5).map('"{}x'.format) | st.just("plain"), min_size=1, max_size=70))
def test_tab_separated_text_keeps_its_quotes(tmp_path_factory, texts):
    content = "text\tn\n" + "".join(f"{text}\t{n}\n" for n, text in enumerate([*texts, 'it ends"']))
    assert [row["text"] for row in opened(tmp_path_factory.mktemp("tsv"), content)] == [*texts, 'it ends"']


@pytest.mark.parametrize(
    ("cells", "classes", "targets"),
    [
        ("2 1", ["1", "2"], [1, 0]),
        ("2 1", [2, 1], [0, 1]),
        ("1 0", ["cat", "dog"], [1, 0]),
        ("1.5 0.5", ["0.5", "1.5"], [1, 0]),
        ("True False", ["True", "False"], [0, 1]),
        ("010 007", None, [1, 0]),
    ],
)
def test_classes_that_look_like_numbers(tmp_path, cells, classes, targets):
    table = opened(tmp_path, "x,y\n" + "".join(f"3,{cell}\n" for cell in cells.split()), target="y", classes=classes)
    assert [row["target"] for row in table] == next(iter(Loader(table, 2)))["target"].tolist() == targets
    assert table.classes == list(map(str, classes or ["007", "010"]))


@pytest.mark.parametrize("labels", [("cat", "dog"), ("0", "1"), ("007", "010")])
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_paths_and_labels_with_no_header(tmp_path, labels, name):
    for label in labels:
        Image.new("L", (2, 2)).save(tmp_path / f"{label}.png")
    (tmp_path / name).write_text("".join(f"{label}.png,{label}\n" for label in labels))
    table = data.open(tmp_path / name)
    assert [(row["input"].shape, row["target"]) for row in table] == [((3, 2, 2), 0), ((3, 2, 2), 1)]
    assert table.classes in (list(labels), None if labels[0] == "0" else list(labels))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(
    rows=st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), min_size=1, max_size=5),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    is_ascii=st.booleans(),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_json_lines_as_python_writes_them(tmp_path_factory, rows, encoding, end, is_ascii, pack):
    path = tmp_path_factory.mktemp("jsonl") / ("a.jsonl" + ".gz" * (pack is not bytes))
    path.write_bytes(pack(end.join(json.dumps(row, ensure_ascii=is_ascii) for row in rows).encode(encoding)))
    assert list(data.open(path)) == rows


def test_json_lines_have_classes_and_a_bad_line_is_named(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"x": [1, 2.5], "y": "no"}\n\n{"y": "maybe", "x": [3, 4]}\n')
    table = data.open(path, target="y")
    batch = next(iter(Loader(table, 2)))
    assert (table.classes, batch["input"].tolist(), batch["target"].tolist()) == (
        ["maybe", "no"],
        [[1, 2.5], [3, 4]],
        [1, 0],
    )
    for line, message in [('{"x": 1', "is not JSON"), ("[1]", "has to be an object"), ("[" * 10**5, "too deep")]:
        path.write_text("{}\n\n" + line)
        with pytest.raises(DataError, match=rf"a\.jsonl, line 3,.*{message}"):
            data.open(path)


def test_picked_columns_become_tensors_and_a_gap_is_named(tmp_path):
    table = opened(tmp_path, ",a,b,kind,w\n0,1,2.5,dog,2\n1,3,,cat,1\n2,5,6,cat,1\n", target="kind", weight="w")
    with pytest.raises(DataError, match=r"a\.csv, row 1 has no value in the column 'b'"):
        list(Loader(table, 3))
    batch = next(iter(Loader(table, 3, on_error="skip")))
    assert table.classes == ["cat", "dog"]
    truth = {
        "input": torch.tensor([[1, 2.5], [5, 6]]),
        "target": torch.tensor([1, 0]),
        "weight": torch.tensor([2.0, 1]),
    }
    torch.testing.assert_close(batch, truth)


def test_a_table_of_paths(tmp_path):
    Image.new("L", (4, 4), 255).save(tmp_path / "a.png")
    record = opened(tmp_path, "file,label\na.png,cat\n", target="label", size=2)[0]
    assert (record["input"].tolist(), record["target"]) == (torch.ones(3, 2, 2).tolist(), 0)


def test_parquet_as_pyarrow_reads_it(tmp_path):
    n = np.arange(100)
    table = pa.table(
        {"n": n, "x": n / 2, "gaps": pa.array(n + 2**60, mask=n % 3 == 0), "lists": [[k] * (k % 3) for k in n]}
    )
    for part in range(2):
        pq.write_table(table.slice(50 * part, 50), tmp_path / f"{part}.parquet", row_group_size=7)
    (tmp_path / "_SUCCESS").touch()
    assert list(data.open(tmp_path)) == table.to_pylist()
    for batch in Loader(data.open(tmp_path / "*.parquet", input=["x", "n"], target="n"), 16, shuffle=True):
        assert torch.equal(batch["input"], batch["target"][:, None] * torch.tensor([0.5, 1]))
    assert data.open(tmp_path, input="lists", target="x")[5]["input"].tolist() == [5, 5]


@pytest.mark.parametrize("slip", ["Café", "café ", "cafe\u0301", "café."])
def test_labels_that_may_be_one_class_or_two_are_refused(tmp_path, slip):
    (path := tmp_path / "a.csv").write_text(f"size,kind\n1,café\n2,{slip}\n3,bar\n", "utf-8")
    with pytest.raises(DataError, match="one class or two"):
        data.open(path, target="kind")
    assert [row["target"] for row in data.open(path, target="kind", classes=["bar", "café", slip])] == [1, 2, 0]
