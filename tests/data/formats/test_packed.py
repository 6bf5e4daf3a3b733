"""NumPy's single arrays, CIFAR, Parquet, and tables as other collections have them."""

import gzip
import hashlib
import io
import json
import pickle
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from minidl.data import Dataset, load
from minidl.data.catalog import CATALOG


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def colour(digits):
    """As `(20, 32, 32, 3)`."""
    images = np.pad(digits.images, [(0, 0), (2, 2), (2, 2)])[..., None] // np.uint8([1, 2, 5])
    return Dataset(images, digits.labels)


@pytest.mark.parametrize(
    "names", [("x_train", "y_train"), ("train", "train_labels"), ("images", "labels")]
)
def test_npy(digits, assert_same, names):
    np.save(names[0], digits.images), np.save(names[1], digits.labels), np.save("mean", [0.1])
    assert_same(load(".")[0], digits)
    assert_same(load(f"{names[0]}.npy")[0], digits)


@pytest.mark.parametrize("targets", [np.linspace(-1, 1, 20)[:, None], np.tri(20, 3, -4)])
def test_float_and_multiple_labels(digits, targets):
    np.savez("a.npz", x=digits.images, y=targets.squeeze())
    np.testing.assert_array_equal(load("a.npz")[0].labels, targets.astype("f4"), strict=True)


def write_cifar(folder, data, names, label_bytes):
    planes = data.images.transpose(0, 3, 1, 2).reshape(20, -1)
    rows = np.column_stack([*[data.labels // 5] * (label_bytes - 1), data.labels, planes])
    Path(folder).mkdir()
    for name, part in zip(
        names, np.split(rows.astype("u1"), [8, 15][3 - len(names) :]), strict=True
    ):
        part.tofile(f"{folder}/{name}.bin")
    meta = "batches.meta.txt" if label_bytes == 1 else "fine_label_names.txt"
    Path(folder, meta).write_text("\n".join("abcdefghij") + "\n\n")
    with tarfile.open("cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(folder)


@pytest.mark.parametrize(
    ("names", "label_bytes"),
    [(["data_batch_1", "data_batch_2", "test_batch"], 1), (["train", "test"], 2)],
)
@pytest.mark.parametrize("source", ["bin", "cifar-10-binary.tar.gz", "cifar10"])
def test_cifar(colour, assert_same, monkeypatch, names, label_bytes, source):
    write_cifar("bin", colour, names, label_bytes)
    content = Path("cifar-10-binary.tar.gz").read_bytes()
    entry = CATALOG["cifar10"]._replace(
        packed_sums=(hashlib.sha256(content).hexdigest(),), mirrors=(Path.cwd().as_uri(),)
    )
    monkeypatch.setitem(CATALOG, "cifar10", entry)
    monkeypatch.setenv("MINIDL_DATA", "cache")
    monkeypatch.delenv("MINIDL_MIRROR", raising=False)
    train, test = load(source)
    assert_same(train, colour.subset(slice(15))), assert_same(test, colour.subset(slice(15, 20)))
    assert train.class_names == tuple("abcdefghij")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data_batch_1", pickle.dumps({}, 2), "binary version"),
        ("data_batch_1.bin", bytes(3000), "cut short"),
        ("a.npz", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        ("a.gz", b"<!DOCTYPE html><title>404</title>", "web page"),
    ],
)
@pytest.mark.parametrize("in_folder", [False, True])
def test_a_file_that_is_something_else(name, content, message, in_folder):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load("." if in_folder else name)


def test_parquet(digits, assert_same):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    image_module = pytest.importorskip("PIL.Image")

    def write(name, data, labels):
        cells = []
        for i, image in enumerate(data.images):
            image_module.fromarray(image).save(file := io.BytesIO(), "PNG")
            cells.append({"bytes": file.getvalue(), "path": f"{i}.png"})
        features = {"label": {"names": list("abcdefghij"), "_type": "ClassLabel"}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        parquet.write_table(arrow.table({"image": cells, "label": labels}, metadata=metadata), name)

    for shard in range(2):
        part = digits.subset(slice(10 * shard, 10 * shard + 10))
        write(f"train-0000{shard}-of-00002.parquet", part, part.labels)
    write("test-00000-of-00001.parquet", part, [-1] * 10)
    train, test = load(".")
    assert_same(train, digits)
    assert (train.class_names[9], train.files[1], len(test), test.labels) == (
        "j",
        "1.png",
        10,
        None,
    )
    write("tags.parquet", digits.subset([0, 1]), [[0, 2], []])
    assert load("tags.parquet")[0].labels[:, :3].tolist() == [[1, 0, 1], [0, 0, 0]]


@pytest.fixture
def write_shards():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pytest.importorskip("PIL.Image").new("L", (4, 4)).save(file := io.BytesIO(), "PNG")

    def write(*names, labels=(0, 1), wrap=lambda cell: cell):
        table = arrow.table({"image": [wrap({"bytes": file.getvalue()})] * 2, "label": labels})
        for name in names:
            parquet.write_table(table, f"{name}.parquet")

    return write


@pytest.mark.parametrize("name", ["eval", "dev"])
def test_shards_for_evaluation_are_held_out(write_shards, name):
    write_shards("train-00000-of-00001", f"{name}-00000-of-00001")
    assert [len(part) for part in load(".")] == [2, 2]


@pytest.mark.parametrize(("name", "labels"), [("extra", [0, 1]), ("unlabeled", [-1, -1])])
def test_shards_of_an_unknown_part_are_named_and_not_merged(write_shards, name, labels):
    write_shards("train-00000-of-00001"), write_shards(f"{name}-00000-of-00001", labels=labels)
    with pytest.warns(UserWarning, match=f"unknown part: {name}-00000"):
        assert len(load(".")[0]) == 2
    Path("train-00000-of-00001.parquet").rename("main-00000-of-00001.parquet")
    with pytest.raises(ValueError, match="more than one data set"):
        load(".")


def test_missing_and_faulty_shards_are_named(write_shards):
    write_shards("train-00000-of-00002")
    with pytest.warns(UserWarning, match="only 1 of 2 shards"):
        load(".")
    write_shards("train-00001-of-00002", labels=[0, -1])
    with pytest.raises(ValueError, match=r"00001-of-00002\.parquet: row 2 has no label"):
        load(".")
    write_shards("lists", wrap=lambda cell: [cell, cell])
    with pytest.raises(ValueError, match="'image' holds a list of images"):
        load("lists.parquet")


@pytest.mark.filterwarnings("error")
def test_a_quiet_signal_is_not_rounded_away_in_silence(digits):
    signal = np.linspace(0, 3 / 255, 320).reshape(20, 4, 4)
    np.savez("quiet.npz", x=signal, y=digits.labels)
    with pytest.warns(UserWarning, match=r"320 different values .* only 4\..*Dataset"):
        load("quiet.npz")
    assert len(np.unique(load("quiet.npz", pixel_range=(0, 3 / 255))[0].images)) == 256
    np.savez("two_tones.npz", x=(digits.images > 127) * 1.0, y=digits.labels)
    assert load("two_tones.npz")[0].images.max() == 255


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((28, 28, 52), "2, 0, 1"), ((8, 8, 3, 52), "3, 0, 1, 2"), ((64, 52), "1, 0")],
)
def test_images_that_are_counted_along_the_last_axis(shape, axes):
    np.savez("a.npz", x=np.zeros(shape, "uint8"), y=np.arange(52) % 2)
    with pytest.raises(ValueError) as error:
        load("a.npz")
    assert str(shape) in str(error.value) and f"images.transpose({axes})" in str(error.value)


def rows_of(digits):
    return digits.images.reshape(20, -1)


def test_both_parts_get_one_scale(digits):
    np.savetxt("train.csv", np.column_stack([digits.labels, rows_of(digits) / 255]), "%.4f", ",")
    np.savetxt("test.csv", np.column_stack([digits.labels, rows_of(digits) > 127]), "%d", ",")
    train, test = load(".")
    assert (train.images == digits.images).all() and (
        test.images == (digits.images > 127) * 255
    ).all()


def test_labels_that_only_look_alike():
    Path("a.csv").write_text(
        "".join(f"{name},1,2,3,4\n" for name in ["x²", "x2", "na", "ni"]), "utf-8"
    )
    assert load("a.csv")[0].class_names == ("na", "ni", "x2", "x²")


@pytest.mark.parametrize("corner", [0, 255, None])
def test_the_label_last_without_a_header(digits, assert_same, rng, corner):
    data = Dataset(digits.images.copy(), digits.labels)
    data.images[:, 0, 0] = rng.integers(256, size=20) if corner is None else corner
    np.savetxt("a.csv", np.column_stack([rows_of(data), data.labels]), "%d", ",")
    with pytest.raises(ValueError, match="label_column"):
        load("a.csv")
    assert_same(load("a.csv", label_column=-1)[0], data)


def test_usps_semeion_and_optdigits(digits, assert_same):
    np.savetxt("zip.train", np.column_stack([digits.labels, rows_of(digits) / 127.5 - 1]), "%.4f")
    assert_same(load("zip.train")[0], digits)
    ink = rows_of(digits) > 127
    np.savetxt(
        "semeion.data",
        np.column_stack([ink, np.eye(10)[digits.labels]]),
        ["%.4f"] * 784 + ["%d"] * 10,
    )
    assert_same(
        load("semeion.data")[0], Dataset((digits.images > 127) * np.uint8(255), digits.labels)
    )
    Path("uci").mkdir()
    for suffix, count in [("tra", 20), ("tes", 5)]:
        np.savetxt(
            f"uci/optdigits.{suffix}", np.column_stack([ink * 16, digits.labels])[:count], "%d", ","
        )
    train, test = load("uci", label_column=-1, pixel_range=(0, 16))
    assert (len(train), train.images.max(), test.labels.tolist()) == (
        20,
        255,
        digits.labels[:5].tolist(),
    )


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_flat_colour_rows_in_either_order(colour, assert_same, order):
    np.savez("a.npz", x=colour.images.transpose(order).reshape(20, -1), y=colour.labels)
    assert_same(load("a.npz", shape=(3, 32, 32))[0], colour)


def test_arrays_that_a_dataset_would_misread(colour, digits):
    with pytest.raises(ValueError, match="transpose"):
        Dataset(colour.images.transpose(0, 3, 1, 2))
    with pytest.raises(ValueError, match="targets are images"):
        Dataset(digits.images, digits.images)


def test_many_short_rows_take_memory_in_proportion():
    Path("a.csv.gz").write_bytes(gzip.compress(b"1,1,1,1,1\n2,1,1,1,1\n" * 200_000))
    load("a.csv.gz", max_bytes=10**7)  # which imports the readers
    tracemalloc.start()
    try:
        train, _ = load("a.csv.gz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(train) == 400_000 and peak < 8 * (train.images.nbytes + train.labels.nbytes)
