"""Every reader on small files that are written here, byte by byte where no library of the format's own does it."""

import gzip
import io
import json
import lzma
import os
import pickle
import sqlite3
import struct
import sys
import tarfile
import zipfile
from contextlib import closing

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_named_data import idx
from test_store import flip, png, whole

import covey
from covey import data
from covey.core import Key
from covey.data.formats.example import parse
from covey.data.formats.tfrecord import masked_crc
from covey.data.layers import root

IMAGES = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
LABELS = [1, 0, 2, 2, 1]
OWNERS = {"007": slice(0, 2), "it's": slice(2, 5)}


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def nested(field, content):
    return varint(field << 3 | 2) + varint(len(content)) + content


def example(**features):
    def feature(values):
        if values and isinstance(values[0], bytes):
            return nested(1, b"".join(nested(1, value) for value in values))
        if values and isinstance(values[0], float):
            return nested(2, nested(1, struct.pack(f"<{len(values)}f", *values)))
        return nested(3, nested(1, b"".join(map(varint, values)))) if values else b""

    return nested(
        1,
        b"".join(nested(1, nested(1, name.encode()) + nested(2, feature(values))) for name, values in features.items()),
    )


def framed(records):
    def checked(content):
        return content + struct.pack("<I", masked_crc(content))

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def examples(rows):
    return [
        example(image=image.ravel().tolist(), label=[label])
        for image, label in zip(IMAGES[rows], LABELS[rows], strict=True)
    ]


def sqlite(folder, indexed=True):
    with closing(sqlite3.connect(folder / "a #1.sqlite")) as database, database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        database.execute("CREATE TABLE client_metadata (client_id, split_name, num_examples)")
        for split in ("other", "all_train"):
            for client, rows in OWNERS.items():
                records = examples(rows)[:: -1 if split == "other" else 1]
                database.executemany(
                    "INSERT INTO examples VALUES (?, ?, ?)", [(split, client, record) for record in records]
                )
                database.execute("INSERT INTO client_metadata VALUES (?, ?, ?)", (client, split, len(records)))
        database.execute("CREATE INDEX by_client ON examples (split_name, client_id)" if indexed else "SELECT 1")
    return folder / "a #1.sqlite"


def compressed(path, compress, suffix):
    path.with_name(path.name + suffix).write_bytes(compress(path.read_bytes()))
    path.unlink()
    return path.with_name(path.name + suffix)


def hdf5(folder):
    with h5py.File(folder / "fed_train.h5", "w") as file:
        for client, rows in OWNERS.items():
            file[f"examples/{client}/image"], file[f"examples/{client}/label"] = IMAGES[rows], LABELS[rows]
            file[f"examples/{client}/note"] = ["é"] * len(LABELS[rows])
    return folder


def tfrecords(folder):
    (folder / "train").mkdir()
    (folder / "train/.DS_Store").write_text("junk")
    for client, rows in OWNERS.items():
        (folder / f"train/{client}.tfrecords").write_bytes(framed(examples(rows)))
    return folder


def image_folders(folder):
    for client, rows in OWNERS.items():
        for row in range(5)[rows]:
            (folder / client / "abc"[LABELS[row]]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(IMAGES[row]).save(folder / client / "abc"[LABELS[row]] / f"{row}.PNG")
    return folder


def cifar(folder, coarse=False):
    records = [
        b"\x09" * coarse + bytes([label]) + image.transpose(2, 0, 1).tobytes()
        for image, label in zip(IMAGES, LABELS, strict=True)
    ]
    files = (
        {"train.bin": records}
        if coarse
        else {"data_batch_1.bin": records[:2], "data_batch_2.bin": records[2:], "test_batch.bin": records[:1]}
    )
    for name, file_records in files.items():
        (folder / name).write_bytes(b"".join(file_records))
    return folder


def idx_files(folder):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(np.array(LABELS, np.uint8)))
    return folder


def archived(folder, kind):
    archive = folder.with_name(f"all.{kind}")
    with tarfile.open(archive, "w:bz2") if kind == "tar.bz2" else zipfile.ZipFile(archive, "w") as file:
        for path in filter(lambda entry: entry.is_file(), folder.rglob("*")):
            (file.add if kind == "tar.bz2" else file.write)(path, f"top/{path.relative_to(folder)}")
    return archive


WRITERS = {
    "sqlite": sqlite,
    "sqlite with no index": lambda folder: sqlite(folder, indexed=False),
    "sqlite in xz": lambda folder: compressed(sqlite(folder), lzma.compress, ".lzma"),
    "sqlite in lzma": lambda folder: compressed(
        sqlite(folder), lambda raw: lzma.compress(raw, lzma.FORMAT_ALONE), ".lzma"
    ),
    "hdf5": hdf5,
    "hdf5 in tar": lambda folder: archived(hdf5(folder), "tar.bz2"),
    "tfrecords": tfrecords,
    "image folders": image_folders,
    "image folders in zip": lambda folder: archived(image_folders(folder), "zip"),
    "cifar-10": cifar,
    "cifar-100": lambda folder: cifar(folder, coarse=True),
    "idx": idx_files,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def rows_in(batch):
    rows = [next(row for row in range(5) if np.array_equal(IMAGES[row], image)) for image in batch["image"].numpy()]
    assert (batch["image"].dtype, batch["label"].tolist()) == (torch.uint8, [LABELS[row] for row in rows])
    return rows


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_reads_pools_travels_and_converts(folder, tmp_path, name):
    path = WRITERS[name](folder)
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    source = pickle.loads(pickle.dumps(data.open(path)))
    expected = {"all": [0, 1, 2, 3, 4]} if name.startswith(("cifar", "idx")) else {"007": [0, 1], "it's": [2, 3, 4]}
    store = data.write(tmp_path / "store", source)
    for reader in (source, store):
        reader.prefetch(reader.client_ids)
        assert {client: sorted(rows_in(whole(reader, client))) for client in reader.client_ids} == expected
        assert sorted(row for batch in reader.pooled(2) for row in rows_in(batch)) == [0, 1, 2, 3, 4]
        last = reader.client_ids[-1]
        in_order = rows_in(whole(reader, last))
        assert rows_in(reader.read(last, np.array([2, 0, 2]), Key(0))) == [in_order[row] for row in (2, 0, 2)]
        assert "folders" in name or in_order == expected[last]
        encoded = data.Supervised(features="image").fit(reader)(reader)
        labels = [label for _, targets in encoded.batches(last, 2) for label in targets.tolist()]
        assert labels == [LABELS[row] for row in in_order]
        assert root(encoded).format == reader.format
    assert before == {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    with pytest.raises(covey.SettingsError, match="client does not apply"):
        data.open(path, client="id")


@pytest.mark.parametrize("name", ["sqlite", "hdf5", "tfrecords", "cifar-10"])
def test_what_has_random_access_is_not_copied(folder, tmp_path, name):
    data.open(WRITERS[name](folder))
    assert sum(file.stat().st_size for file in tmp_path.glob("cache/**/*") if file.is_file()) < 200


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named(folder, name):
    path = WRITERS[name](folder)
    file = (
        path
        if path.is_file()
        else max((entry for entry in folder.rglob("*") if entry.is_file()), key=lambda entry: entry.stat().st_size)
    )
    os.truncate(file, file.stat().st_size * 2 // 3 - 1)
    with pytest.raises(covey.DataError) as raised:
        list(data.open(path).pooled(5))
    assert file.name in str(raised.value)


def test_the_published_test_vectors():
    assert masked_crc(b"123456789") == 0xC78AB0E5
    assert bytes.fromhex("0a100a0e0a056c6162656c12051a030a0107") == example(label=[7])
    unpacked = nested(1, nested(1, nested(1, b"n") + nested(2, nested(3, b"\x08\x01\x08\x02"))))
    assert list(parse(unpacked, "")["n"][1]) == [1, 2]


@given(
    features=st.dictionaries(
        st.text(max_size=3),
        st.lists(st.integers(-(2**63), 2**63 - 1))
        | st.lists(st.floats(width=32, allow_nan=False))
        | st.lists(st.binary()),
    )
)
def test_any_example_parses(features):
    parsed = {name: list(values) for name, (_, values) in parse(example(**features), "").items()}
    assert parsed == {name: values for name, values in features.items() if values}


@pytest.mark.parametrize(
    ("offset", "message"), [(-10, "record 3 has a bad checksum"), (3, "record 1 has a bad checksum in its header")]
)
def test_a_bad_checksum_is_named(folder, offset, message):
    flip(tfrecords(folder) / "train/it's.tfrecords", offset)
    with pytest.raises(covey.DataError, match=f"it's.tfrecords, {message}"):
        list(data.open(folder).pooled(5))


def test_a_huge_length_is_refused_before_it_is_read(folder):
    length = struct.pack("<Q", 2**31)
    (folder / "a.tfrecord").write_bytes(length + struct.pack("<I", masked_crc(length)))
    with pytest.raises(covey.DataError, match="limit is 256 MiB"):
        data.open(folder)


def test_features_that_are_missing_shaped_or_ragged(folder):
    records = [
        example(grid=[1, 2, 3, 4], n=[7], words=[1], text=[b"a"]),
        example(text=[], words=[1, 2], grid=[5, 6, 7, 8]),
    ]
    (folder / "a.tfrecord.gz").write_bytes(gzip.compress(framed(records)))
    batch = whole(data.open(folder / "a.tfrecord.gz", shapes={"grid": [2, 2]}), "a")
    assert (batch["grid"][1].tolist(), batch["words"], batch["text"]) == ([[5, 6], [7, 8]], [[1], [1, 2]], ["a", None])
    torch.testing.assert_close(batch["n"], torch.tensor([7, torch.nan]).double(), equal_nan=True)


def test_records_that_are_named_as_a_test_split_are_not_trained_on(folder):
    for name in ("north_train", "north_test"):
        (folder / f"{name}.tfrecord").write_bytes(framed([example(words=[1])]))
    with pytest.raises(covey.DataError, match="suggest different splits"):
        data.open(folder)
    assert list(data.open(folder / "*_train.tfrecord").client_ids) == ["north_train"]


def test_a_record_unlike_the_stated_shape_is_named_with_the_fix(folder):
    (folder / "a.tfrecord").write_bytes(framed([example(words=[1, 2])] * 300 + [example(words=[1])]))
    with pytest.raises(covey.DataError, match=r"a.tfrecord, record 301 .*'words' has 1 values, not 2.*ragged"):
        whole(data.open(folder, shapes={"words": [2]}), "a")
    assert whole(data.open(folder), "a")["words"][300] == [1]


@pytest.mark.parametrize("form", ["raw", "tff", "ml-flair"])
def test_flairs_three_forms_give_the_same_columns(folder, form):
    coarse, fine = [[0, 1], [1]], [[2], [0, 1]]
    (folder / ("small_images" if form == "raw" else "val")).mkdir()
    if form == "raw":
        entries = [
            {
                "user_id": "u@N0",
                "image_id": str(row),
                "partition": "val",
                "labels": ["ab"[n] for n in coarse[row]],
                "fine_grained_labels": ["xyz"[n] for n in fine[row]],
            }
            for row in (0, 1)
        ]
        (folder / "labels_and_metadata.json").write_text(
            json.dumps([entries[0], entries[1] | {"user_id": "other"}, entries[1]])
        )
        for row in (0, 1):
            (folder / f"small_images/{row}.jpg").write_bytes(png(IMAGES[row]))
    else:
        names = (
            ("image", "label", "fine_grained_label")
            if form == "tff"
            else ("image/encoded_jpeg", "labels", "fine_grained_labels")
        )
        records = [
            example(**dict(zip(names, ([png(IMAGES[row])], coarse[row], fine[row]), strict=True))) for row in (0, 1)
        ]
        (folder / "val/u@N0.tfrecords").write_bytes(framed(records))
    batch = whole(data.open(folder, "validation"), "u@N0")
    assert list(batch) == ["image", "labels", "fine_grained_labels"]
    assert batch["image"].equal(torch.from_numpy(IMAGES[:2]))
    assert [[row.nonzero()[:, 0].tolist() for row in batch[name]] for name in list(batch)[1:]] == [coarse, fine]


def leaf(path, users):
    path.parent.mkdir(exist_ok=True)
    content = json.dumps({"user_data": users, "users": list(users)}).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else b"\xef\xbb\xbf" + content)
    return path


def test_leaf(folder):
    leaf(folder / "train/0.json", {"a.b": {"x": [[1] * 784], "y": [3]}, "none": {"x": [], "y": []}})
    leaf(folder / "train/1.json.gz", {"c": {"y": [4, 5], "x": [[0.5] * 784] * 2}})
    leaf(folder / "test/0.json", {"a.b": {"x": ["to be"], "y": ["o"]}})
    train = data.open(folder)
    assert dict(zip(train.client_ids, train.sizes, strict=True)) == {"a.b": 1, "none": 0, "c": 2}
    assert (whole(train, "c")["x"].shape, whole(train, "c")["x"].mean(), whole(train, "c")["y"].tolist()) == (
        (2, 28, 28),
        0.5,
        [4, 5],
    )
    assert whole(data.open(folder, "test"), "a.b") == {"x": ["to be"], "y": ["o"]}


def test_an_import_is_made_once_and_again_when_its_source_changes(folder, tmp_path):
    def stores():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/imports/*/*/store.json")}

    path = leaf(folder / "a.json", {"a": {"x": [[1]], "y": [3]}})
    data.open(path)
    first, stat = stores(), path.stat()
    data.open(path)
    assert stores() == first
    leaf(path, {"a": {"x": [[1]], "y": [4]}})
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert whole(data.open(path), "a")["y"].item() == 4
    assert len(stores()) == 1
    path.write_text('{"user_data": {"a": {"x": [[1]], "y": [3]}, "b": {"x": [[')
    with pytest.raises(covey.DataError, match=r"a\.json, record 2: the JSON is cut short"):
        data.open(path)
    assert len(stores()) == 1


def test_a_play_by_speaker(folder):
    (folder / "play.txt").write_bytes(b"Ann:\r\nOne,\r\ntwo.\r\n\r\nBo:\r\n\r\n\r\nAnn:\r\nThree.\r\n")
    play = data.open(folder / "play.txt")
    assert {name: whole(play, name)["snippets"] for name in play.client_ids} == {
        "Ann": ["One,\ntwo.", "Three."],
        "Bo": [""],
    }


@pytest.mark.parametrize("entry", ["../escaped.csv", "/tmp/escaped.csv", "a/../../escaped.csv", "link"])
def test_an_archive_cannot_write_outside_its_folder(folder, tmp_path, entry):
    member = tarfile.TarInfo(entry.replace("/tmp", str(tmp_path)))
    if entry == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(folder / "bad.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
        archive.addfile(tarfile.TarInfo("link/escaped.csv"), io.BytesIO())
    with pytest.raises(covey.DataError, match=r"outside its folder|link or device"):
        data.open(folder / "bad.tar.gz")
    assert not list(tmp_path.rglob("escaped.csv"))


def test_what_is_not_there_or_not_known(folder):
    (folder / "notes.pdf").write_text("%PDF")
    for source, message in {
        folder / "x.csv": "no file or folder",
        "emnsit": "Did you mean 'emnist'",
        folder: "no format",
    }.items():
        with pytest.raises(covey.DataError, match=message):
            data.open(source)


def test_a_missing_extra_gives_the_command_that_installs_it(folder, monkeypatch):
    hdf5(folder)
    monkeypatch.delitem(sys.modules, "covey.data.formats.tff_hdf5", raising=False)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(covey.SettingsError, match=r"needs the extra.*pip install '\.\[formats\]'"):
        data.open(folder)


def test_a_hugging_face_dataset_by_column_or_by_partitioner(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    import datasets

    columns = {"image": list(map(Image.fromarray, IMAGES)), "label": LABELS, "writer": ["b", "a", "b", "a", "b"]}
    dataset = datasets.Dataset.from_dict(columns)
    by_writer = data.open(datasets.DatasetDict(train=dataset, test=dataset.select([3, 1])), client="writer")
    assert {client: rows_in(whole(by_writer, client)) for client in by_writer.client_ids} == {
        "a": [1, 3],
        "b": [0, 2, 4],
    }
    dealt = data.partition(dataset.select([0, 2, 3, 4]), data.Shards(clients=2, shards_per_client=1))
    assert sorted(sorted(rows_in(whole(dealt, client))) for client in (0, 1)) == [[0, 4], [2, 3]]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("al/cat bo/cat dev/cat", None),
        ("train/al test/al extra/al", "outside the split"),
        ("al/train al/test bo/train", "inside its clients"),
    ],
)
def test_image_folders_that_only_look_like_splits(folder, folders, message):
    for name in folders.split():
        (folder / name).mkdir(parents=True)
        (folder / name / "1.png").write_bytes(png(IMAGES[0]))
    if message is None:
        assert list(data.open(folder).client_ids) == ["al", "bo", "dev"]
        return
    with pytest.raises(covey.DataError, match=message):
        data.open(folder)
