import csv
import gzip
import io
import json
import uuid
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_store import whole

import covey
from covey import data
from covey.data.layers import source_digest

CLEAN = "site,dose,count,town,label\n007,1.5,1200,Köln,0\nNA,-0.25,3,NA,1\n007,,7,Köln,1\n"
EXPECTED = {
    "007": {"dose": [1.5, None], "count": [1200, 7], "town": ["Köln", "Köln"], "label": [0, 1]},
    "NA": {"dose": [-0.25], "count": [3], "town": ["NA"], "label": [1]},
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def contents(source):
    def plain(column):
        return [None if value != value else value for value in column.tolist()]

    return {
        client: {name: plain(column) for name, column in whole(source, client).items()} for client in source.client_ids
    }


def opened(tmp_path, content, name="table.csv", split=None, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return data.open(tmp_path / name, split, **{"client": "site"} | options)


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": f"Doses, 2024\n\n{CLEAN}",
    "padded title": f"Doses;;;;\n;;;;\n{GERMAN}",
    "sep line": f"sep=;\n{GERMAN}",
    "empty rows": CLEAN.replace("\nNA", "\n\n,,,,\n  \nNA") + "\n,,,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "decomposed accents": CLEAN.replace("ö", "o\u0308", 1),
    "total row": f"{CLEAN}Total,1.25,1210,,\n",
    "marks for missing": CLEAN.replace(",,", ",N/A,"),
    "no last newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_file_as_people_save_it(tmp_path, form):
    assert contents(opened(tmp_path, SAVED[form])) == EXPECTED


def records():
    flat = [
        {"site": site, **{name: column[index] for name, column in EXPECTED[site].items()}}
        for site, index in (("007", 0), ("NA", 0), ("007", 1))
    ]
    return [
        row | {"grid": [[index, 1], [2, 3]], "words": [1] * index, "day": "2024-01-02"}
        for index, row in enumerate(flat)
    ]


@pytest.mark.parametrize("name", ["table.jsonl", "table.parquet"])
def test_typed_tables(tmp_path, name):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(records()), content, row_group_size=1)
    lines = "\n\n".join(
        json.dumps({key: value for key, value in row.items() if value is not None}) for row in records()
    )
    source = opened(tmp_path, lines if name.endswith("l") else content.getvalue(), name)
    assert contents(source.select(EXPECTED["NA"])) == EXPECTED
    batch = whole(source, "007")
    assert (batch["grid"][1].tolist(), batch["words"], batch["day"][0]) == (
        [[2, 1], [2, 3]],
        [[], [1, 1]],
        "2024-01-02",
    )
    with pytest.raises(covey.DataError, match=f"{name}, .*(line 5|record 1)"):
        opened(tmp_path, (tmp_path / name).read_bytes()[:-9], name)


@given(
    rows=st.lists(
        st.tuples(st.sampled_from(["a", "01", "é, ;"]), st.floats(allow_nan=False), st.text('x,;"\n', max_size=5)),
        min_size=1,
    ),
    delimiter=st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [("site", "x", "note"), *((site, x, f"n{note}.") for site, x, note in rows)]
    )
    expected = {
        site: {
            "x": [x for owner, x, _ in rows if owner == site],
            "note": [f"n{n}." for owner, _, n in rows if owner == site],
        }
        for site, *_ in rows
    }
    assert contents(opened(tmp_path_factory.mktemp("any"), text.getvalue())) == expected


def test_types_follow_from_all_rows_and_order_within_a_client_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.data.formats.tables.delimited._CHUNK", 2**15)
    rows = [f"c{row * 7 % 13},{row},{row % 9},{row % 9}" for row in range(20_000)]
    source = opened(tmp_path, "\n".join(["site,row,x,code", *rows, "c0,20000,0.5,007"]))
    assert source.columns == {"row": "int64", "x": "float64", "code": "text"}
    assert whole(source, "c0")["row"].tolist() == [*range(0, 20_000, 13), 20_000]


def test_one_file_per_client_with_no_header(tmp_path):
    for split, name, text in (
        ("train", "north", "1,2\n3,?\n"),
        ("train", "south", "5,.5\n"),
        ("test", "north", "7,8\n"),
    ):
        (tmp_path / split).mkdir(exist_ok=True)
        (tmp_path / split / f"{name}.csv").write_text(text)
    assert contents(data.open(tmp_path, names=["a", "b"])) == {
        "north": {"a": [1, 3], "b": [2, None]},
        "south": {"a": [5], "b": [0.5]},
    }
    assert contents(data.open(tmp_path / "test/*.csv", names=["a", "b"])) == {"north": {"a": [7], "b": [8]}}
    with pytest.raises(covey.DataError, match="has no header"):
        data.open(tmp_path)


def test_a_column_may_name_the_split(tmp_path):
    source = opened(tmp_path, "site,part,x\na,test,1\na,train,2\nb,TEST,3\n", split="test", split_column="part")
    assert contents(source) == {"a": {"x": [1]}, "b": {"x": [3]}}


def test_rows_left_out_are_reported_each_time(tmp_path, warned):
    opened(tmp_path, CLEAN + "\n,9,9,Bonn,0\n", require="dose")
    assert data.open(tmp_path / "table.csv", client="site", require="dose").sizes.tolist() == [1, 1]
    place = tmp_path / "table.csv"
    assert [note for note in warned() if note.startswith("Left out")] == [
        f"Left out 1 row with no client id: {place}, row 6",
        f"Left out 1 row with no dose: {place}, row 4",
    ] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("site", "sites"), "table.csv has no column 'site'. Did you mean 'sites'"),
        (CLEAN + "007,1.5", "row 5 has 2 cells, not 5"),
        (CLEAN + '007,1,1,"Bonn,0\n', "row 5: .*quote"),
        (CLEAN.replace("count", "dose"), "2 columns called 'dose'"),
        ("site;x\na;1,234\n", "row 2: 1,234 in the column 'x' may have decimals or thousands"),
        ("site,x\n", "no rows"),
        ("", "no rows"),
        ("site,x\n,1\n", "1 of 1 rows have nothing in the column 'site'"),
    ],
)
def test_a_bad_table_is_named_with_its_row(tmp_path, content, message):
    with pytest.raises(covey.DataError, match=message):
        opened(tmp_path, content)


def test_an_ambiguous_number_follows_the_option(tmp_path):
    assert [whole(opened(tmp_path, "site;x\na;1,234\n", decimal=mark), "a")["x"].item() for mark in ",."] == [
        1.234,
        1234,
    ]


PATIENTS = "site,age,pain,ward,score,kind\na,1,2,x,0,well\na,3,5,y,2.5,ill\nb,?,2,?,1,ill\n"


def encoded(tmp_path, text=PATIENTS, **settings):
    train = opened(tmp_path, PATIENTS, "train.csv")
    return next(data.Supervised(**settings).fit(train)(opened(tmp_path, text, "other.csv")).pooled(9, shuffle=False))


def test_features_by_hand(tmp_path):
    settings = {"features": ["age", "pain", "ward"], "categories": ["pain", "ward"], "label": "kind", "missing": "mean"}
    inputs, targets = encoded(tmp_path, **settings)
    assert (inputs.tolist(), targets.tolist()) == ([[1, 1, 0, 1, 0], [3, 0, 1, 0, 1], [2, 1, 0, 0, 0]], [1, 0, 0])
    inputs, _ = encoded(tmp_path, "site,age,pain,ward,kind\nc,7,9,y,ill\n", **settings, standardize=True)
    assert inputs.tolist() == [[5, 0, 0, 0, 1]]
    inputs, targets = encoded(
        tmp_path, features=["age", "pain"], categories={"pain": [5, 9]}, missing="zero", label="score", label_above=1
    )
    assert (inputs.tolist(), targets.tolist()) == ([[1, 0, 0], [3, 1, 0], [0, 0, 0]], [0, 1, 0])
    assert encoded(tmp_path, features="pain", label="score", regression=True)[1].tolist() == [[0], [2.5], [1]]


def test_a_lone_image_gets_its_channels_first(tmp_path):
    pixels = torch.arange(24, dtype=torch.uint8).view(2, 2, 2, 3)
    store = data.write(tmp_path, {"a": {"image": pixels, "label": [0, 4]}})
    plain, scaled = (data.Supervised(standardize=standardize).fit(store)(store) for standardize in (False, True))
    torch.testing.assert_close(whole(plain, "a")[0], pixels.permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(
        torch.std_mean(whole(scaled, "a")[0], (0, 2, 3), correction=0), (torch.ones(3), torch.zeros(3))
    )
    assert plain.largest_label() == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no column 'label'"),
        ({"label": "kind", "features": "age"}, "'age' has missing values"),
        ({"label": "kind", "features": "ward"}, r"'ward' is not all numbers \(it has 'x'\)"),
        ({"label": "score", "features": "pain"}, "not whole numbers"),
        ({"label": "kind", "features": "pain", "categories": {"pain": ["low", "high"]}}, "None of the values listed"),
        ({"label": "age", "features": "pain"}, "have no 'age'"),
        ({"label": "kind", "features": "pain", "text": "site,pain,kind\nc,1,odd\n"}, "'odd' is not among"),
    ],
)
def test_columns_that_cannot_be_used_are_named(tmp_path, settings, message):
    with pytest.raises(covey.DataError, match=message):
        encoded(tmp_path, **settings)


BOTH = {"train": ["a", "b"], "test": ["a"]}


@pytest.mark.parametrize(
    ("files", "source", "expected"),
    [
        ("train/a train/b test/a", "*/*.csv", BOTH),
        ("training/a training/b testing/a", ".", BOTH),
        ("a_train b_train a_test", ".", BOTH),
        ("train_a train_b test_a", "*.csv", BOTH),
        ("a/train b/train a/test", "*/*.csv", BOTH),
        ("a/data b/data", "*/*.csv", {"train": ["a", "b"]}),
        ("site=a/0 site=a/1 site=b/2", "*/*.csv", {"train": ["site=a", "site=b"]}),
        ("train/blood_test train/urine_test", ".", {"train": ["blood_test", "urine_test"]}),
        ("train test", ".", {"train": ["all"], "test": ["all"]}),
        ("train test extra", ".", None),
        ("a b test/a", ".", None),
    ],
)
def test_test_data_never_slips_into_training(tmp_path, files, source, expected):
    for name in files.split():
        (tmp_path / f"rows/{name}").parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"rows/{name}.csv").write_text("x,label\n1,0\n")
    if expected is None:
        with pytest.raises(covey.DataError, match="named as a split is"):
            data.open(tmp_path / "rows" / source)
        return
    splits = {split: data.open(tmp_path / "rows" / source, split) for split in expected}
    assert {split: list(opened_split.client_ids) for split, opened_split in splits.items()} == expected
    assert sum(opened_split.sizes.sum() for opened_split in splits.values()) == len(files.split())


def test_a_sparse_first_row_is_no_title_where_there_is_no_header(tmp_path):
    assert opened(tmp_path, "a,,\na,3,0\na,5,1\n", names=["site", "x", "y"]).size("a") == 3


def test_a_row_index_is_no_feature(tmp_path):
    table = opened(tmp_path, ",site,x,label\n7,a,1,0\n")
    assert whole(data.Supervised().fit(table)(table), "a")[0].tolist() == [[1]]


def test_an_id_that_stands_only_on_a_sites_first_row_is_refused(tmp_path):
    (path := tmp_path / "merged.csv").write_text("site,x\nnorth,1\n,2\n,3\nsouth,4\n,5\n")
    with pytest.raises(covey.DataError, match=r"3 of 5 rows have nothing in the column 'site'.*fill the value down"):
        data.open(path, client="site")
    assert data.open(path, client="site", require=["site"]).sizes.tolist() == [1, 1]


def test_the_spellings_of_many_clients_are_compared_within_the_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.data.formats.tables.grouping._SORT_MEMORY", "64MB")
    (tmp_path / "rows.csv").write_text("user,x\nUser-7,1\n" + "".join(f"user-{n},1\n" for n in range(150_000)))
    assert len(data.open(tmp_path / "rows.csv", client="user").client_ids) == 150_000


def saved_as_parquet(tmp_path, name="table.parquet", **columns):
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / name, use_dictionary=False)
    return data.open(tmp_path / name, client="site")


LARGE_CELLS = {
    "documents": lambda n: f"{n}." + "x" * 40_000,
    "vectors": lambda n: np.full(10_000, n, np.float32),
    "records": lambda n: {"text": "x" * 40_000, "number": n},
}


@pytest.mark.parametrize("kind", LARGE_CELLS)
def test_large_rows_are_sorted_within_the_memory_limit(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("covey.data.formats.tables.grouping._SORT_MEMORY", "24MB")
    cells = pa.array([LARGE_CELLS[kind](n) for n in range(600)])
    table = saved_as_parquet(tmp_path, site=[n % 100 for n in range(600)], x=cells)
    assert whole(table, 7)["x"].tolist() == cells[7::100].to_pylist()


WORDS = st.text("abc", min_size=1, max_size=60).map("w".__add__)
CELLS = {
    "text": WORDS,
    "bytes": WORDS.map(lambda word: b"\xff" + word.encode()),
    "words": st.lists(WORDS, max_size=3),
    "record": st.fixed_dictionaries({"text": WORDS, "counts": st.lists(st.none() | st.integers(0, 9), max_size=3)}),
    "stay": st.timedeltas(timedelta(0), timedelta(99)),
    "time": st.datetimes(datetime(2000, 1, 1), datetime(2030, 1, 1)),
}


@given(
    rows=st.lists(
        st.fixed_dictionaries({"site": st.integers(0, 3)} | {name: st.none() | cell for name, cell in CELLS.items()}),
        min_size=1,
        max_size=12,
    ),
    large=st.integers(1, 100),
    piece=st.integers(1, 5000),
)
def test_rows_of_any_size_and_type_keep_their_cells_and_their_order(rows, large, piece, tmp_path_factory):
    rows.append({"site": 0, "text": "w", "bytes": b"\xff", "words": ["w"], "record": {"text": "w", "counts": [1]}})
    rows[-1] |= {"stay": timedelta(1), "time": datetime(2020, 1, 1)}  # so that each column has a type
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("covey.data.formats.tables.packing._LARGE_CELL_BYTES", large)
        patch.setattr("covey.data.formats.tables.packing._PIECE_BYTES", piece)
        table = saved_as_parquet(tmp_path_factory.mktemp("rows"), **pa.Table.from_pylist(rows).to_pydict())
    assert contents(table) == {
        site: {name: [row[name] for row in rows if row["site"] == site] for name in CELLS}
        for site in {row["site"] for row in rows}
    }


def test_a_table_that_is_imported_again_is_the_same_data(tmp_path):
    """A resumed run compares the store's checksums, so they must not depend on what lies under a null."""
    columns = {"site": [0, 1] * 200, "stay": [timedelta(1), None] * 200, "counts": [[n, None] for n in range(400)]}
    assert len({source_digest(saved_as_parquet(tmp_path, f"{copy}.parquet", **columns)) for copy in range(3)}) == 1


def test_uuids_are_text(tmp_path):
    first, second = (uuid.UUID(int=n) for n in (0, 2**127))
    sites, visits = (pa.array(ids, pa.uuid()) for ids in ([first.bytes, second.bytes], [second.bytes, None]))
    table = saved_as_parquet(tmp_path, site=sites, visit=visits)
    assert contents(table) == {str(first): {"visit": [str(second)]}, str(second): {"visit": [None]}}


def test_records_keep_their_decimals_and_may_have_required_fields(tmp_path):
    records = [{"id": 1, "price": Decimal("12345678901234567.89")}, None]
    kind = pa.struct([pa.field("id", pa.int64(), nullable=False), ("price", pa.decimal128(20, 2))])
    table = saved_as_parquet(tmp_path, site=[0, 0], text=["x" * 9000] * 2, sale=pa.array(records, kind))
    assert contents(table)[0]["sale"] == records
