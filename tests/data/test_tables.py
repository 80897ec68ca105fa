import csv

import numpy as np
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
        ("Sales\na;b\n1;2\n", {}, "skip_rows"),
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
        opened(tmp_path, content, **options)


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
