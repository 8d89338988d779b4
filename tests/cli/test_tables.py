"""`run --batch` on CSV and Parquet."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

CLEAN = 'id,price,city\n007,1.5,Paris\n010,-2,"Rome, IT"\n'
SCORES = [["id", "score"], ["007", "8"], ["010", "4"]]


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    def score(price, city):
        return {"score": price * 2 + tf.cast(tf.strings.length(city), tf.float32)}

    return saved_with(tmp_path_factory, score, price=tf.float32, city=tf.string)


def saved_with(factory, function, **types):
    specs = [
        tf.TensorSpec([None], kind, name) if isinstance(kind, tf.DType) else kind
        for name, kind in types.items()
    ]
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    tf.saved_model.save(tf.Module(), str(path := factory.mktemp("model")), traced)
    return path


def cells(name):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        "id;price;city\n007;1.5;Paris\n010;-2;Rome, IT\n",
        "id\tprice\tcity\n007\t1.5\tParis\n010\t-2\tRome, IT\n",
        '"id","price","city"\n"007","1.5","Paris"\n"010","-2","Rome, IT"\n',
        CLEAN.replace("\n", "\n\n") + ",,\n",
        CLEAN.replace("id,price,city", " ID, Price ,CITY"),
        "Prices, as of May\n\n" + CLEAN,
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(cli, priced, text):
    Path("rows.csv").write_bytes(text.encode())
    cli("run", priced, "--batch", "rows.csv", "--keep-columns", "id", "-o", "out.csv")
    assert cells("out.csv") == SCORES


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"price;city\n1;a\n1,5;b\n", ["row 3", "decimal comma"]),
        (b"price,city\n1,5,b\n", ["row 2", "decimal comma"]),
        (b"price,city\n1,a\n\n,b\n", ["row 4", "empty cell", "'price'"]),
        (b"price,city\nfree,a\n", ["row 2", "'free'"]),
        (CLEAN.encode("utf-16"), ["UTF-16"]),
        ("price,city\n1,Zürich\n".encode("latin-1"), ["row 2", "UTF-8"]),
        (b"cost,city\n1,a\n", ["'price'"]),
        (b"price,Price ,city,PRICE\n1,2,a,3\n".replace(b"price,", b"pRice,"), ["both stand for"]),
    ],
)
def test_what_cannot_be_read_is_named(cli, priced, content, said):
    Path("rows.csv").write_bytes(content)
    error = cli("run", priced, "--batch", "rows.csv", "-o", "out.csv", status=1).err
    assert [word for word in ["rows.csv", *said] if word not in error] == []
    assert not Path("out.csv").exists()


def test_parquet_keeps_columns_as_they_are(cli, priced):
    count = 10_000
    kept = {"id": [f"{i:06}" for i in range(count)], "day": pa.array(range(count), pa.date32())}
    table = pa.table(kept | {"price": np.arange(count) / 2, "city": ["ab"] * count})
    pq.write_table(table, "rows.parquet", row_group_size=777)
    cli("run", priced, "--batch", "rows.parquet", "--keep-columns", "id,day", "-o", "out.parquet")
    out = pq.read_table("out.parquet")
    assert out.select(["id", "day"]) == table.select(["id", "day"])
    assert out["score"].to_pylist() == [i + 2 for i in range(count)]


def test_the_models_text_is_no_formula_and_kept_text_is_unchanged(cli, saved):
    Path("rows.csv").write_text("text,note\n=1+1,=2\n@a,-3\nplain,x\n")
    options = "--signature", "words", "--keep-columns", "note"
    cli("run", saved, "--batch", "rows.csv", *options, "-o", "out.csv")
    header, *rows = cells("out.csv")
    assert [(row[0], row[header.index("loud")]) for row in rows] == [
        ("=2", "'=1+1"),
        ("-3", "'@A"),
        ("x", "PLAIN"),
    ]


def test_examples_are_built_from_columns(cli, tmp_path_factory):
    def parse(records):
        features = {
            "age": tf.io.FixedLenFeature([], tf.int64, -1),
            "weight": tf.io.FixedLenFeature([], tf.float32),
            "tags": tf.io.RaggedFeature(tf.string),
        }
        found = tf.io.parse_example(records, features)
        return found | {"tags": tf.strings.reduce_join(found["tags"], 1, separator="+")}

    model = saved_with(tmp_path_factory, parse, records=tf.string)
    columns = {"age": [2**40, None, -5], "weight": [0.5, 1, 2], "tags": [["a", "b"], [], None]}
    pq.write_table(pa.table(columns), "rows.parquet")
    Path("rows.csv").write_text(f'age,weight,tags\n{2**40},.5,"[""a"",""b""]"\n,1,[]\n-5,2,\n')
    for name in "rows.parquet", "rows.csv":
        cli("run", model, "--batch", name, "-o", "out.parquet")
        expected = {"age": [2**40, -1, -5], "weight": [0.5, 1, 2], "tags": ["a+b", "", ""]}
        assert pq.read_table("out.parquet").to_pydict() == expected


def test_rows_of_mixed_lengths_come_out_in_order(cli, tmp_path_factory):
    spec = tf.TensorSpec([None, None], tf.int64, "ids")
    model = saved_with(tmp_path_factory, lambda ids: {"sums": tf.cumsum(ids, 1)}, ids=spec)
    rows = [[*range(i, i + i * 7 % 5 + 1)] for i in range(300)]
    pq.write_table(pa.table({"ids": rows}), "rows.parquet")
    cli("run", model, "--batch", "rows.parquet", "-o", "out.parquet")
    assert pq.read_table("out.parquet")["sums"].to_pylist() == [np.cumsum(x).tolist() for x in rows]


def test_sparse_and_ragged_tensors_go_in_and_out(cli, composite):
    pq.write_table(pa.table({"x": [[1.0, 2], [], [3]]}), "rows.parquet")
    cli("run", composite, "--signature", "ragged", "--batch", "rows.parquet", "-o", "out.parquet")
    assert pq.read_table("out.parquet")["x"].to_pylist() == [[2, 4], [], [6]]
    cli("run", composite, "--signature", "sparse", "--batch", "rows.parquet", "-o", "out.jsonl")
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert first == {"x": {"indices": [[0], [1]], "values": [2, 4], "dense_shape": [3]}}


def test_a_damaged_parquet_file_is_named(cli, priced):
    pq.write_table(pa.table({"price": [1.0], "city": ["a"]}), "rows.parquet")
    Path("rows.parquet").write_bytes(Path("rows.parquet").read_bytes()[:-20])
    error = cli("run", priced, "--batch", "rows.parquet", "-o", "out.csv", status=1).err
    assert "rows.parquet is a damaged Parquet file" in error


def test_chunks_that_run_side_by_side_keep_their_order_and_their_errors(cli, priced):
    lines = ["id,price,city", *(f"{i},{i},{'x' * (i % 5 + 1)}" for i in range(2000))]
    Path("rows.csv").write_text("\n".join(lines))
    options = "--batch", "rows.csv", "--batch-size=2", "--threads=3", "--keep-columns=id", "-o"
    cli("run", priced, *options, "scores.csv")
    assert cells("scores.csv")[1:] == [[str(i), str(2 * i + i % 5 + 1)] for i in range(2000)]
    lines[1000], lines[1100] = "0,bad,x", "0,worse,x"
    Path("rows.csv").write_text("\n".join(lines))
    assert "row 1001" in cli("run", priced, *options, "scores.csv", status=1).err
