import shutil
import struct

import numpy as np
import pytest

from minidl.data.sources import load


@pytest.fixture
def write_set(write_idx, digits):
    """Writes the 20 digits as the training part and the first 5 as the test part."""

    def write(folder, pattern="{part}-{role}-idx{rank}-ubyte", packed=False, test="t10k", add=0):
        for part, count in (("train", 20), (test, 5)):
            for role, array in (("images", digits.images), ("labels", digits.labels + add)):
                name = pattern.format(part=part, role=role, rank=array.ndim)
                write_idx(folder / name, array[:count], packed)

    return write


def test_the_sample():
    train, test = load("sample")
    assert (train.images.shape, test.images.shape) == ((5000, 28, 28), (1000, 28, 28))
    assert train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert train.class_names == test.class_names == tuple("0123456789")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "pattern",
    [
        "{part}-{role}-idx{rank}-ubyte.gz",
        "{part}-{role}.idx{rank}-ubyte",
        "{part}-{role}-idx{rank}-ubyte (1).gz",
        "MNIST/raw/{part}-{role}-idx{rank}-ubyte",
        "{part}-{role}-idx{rank}-ubyte/{part}-{role}-idx{rank}-ubyte",
        "{part}/{rank}.bin",
    ],
)
def test_names_and_folders(tmp_path, write_set, digits, assert_same, pattern, packed):
    write_set(tmp_path, pattern, packed)
    (tmp_path / "README.txt").write_text("Digits")
    train, test = load(tmp_path)
    assert_same(train, digits)
    assert_same(test, digits.subset(slice(5)))


def test_copies_are_fine_but_two_data_sets_are_ambiguous(tmp_path, write_set):
    write_set(tmp_path / "a")
    write_set(tmp_path / "b", packed=True)
    assert len(load(tmp_path)[0]) == 20
    write_set(tmp_path / "c", add=1)
    with pytest.raises(ValueError, match="more than one data set"):
        load(tmp_path)


def test_one_file_brings_its_family(tmp_path, write_set, write_idx, digits):
    write_set(tmp_path)
    train, test = load(tmp_path / "train-images-idx3-ubyte")
    assert (len(train), len(test)) == (20, 5)
    train, test = load(tmp_path / "t10k-images-idx3-ubyte")
    assert (len(train), test) == (5, None)
    assert load(write_idx(tmp_path / "alone", digits.images))[0].labels is None


def test_emnist_is_upright_and_its_letters_count_from_zero(tmp_path, write_set, digits):
    write_set(tmp_path, "emnist-letters-{part}-{role}-idx{rank}-ubyte.gz", True, "test", add=1)
    write_set(tmp_path, "emnist-digits-{part}-{role}-idx{rank}-ubyte.gz", True, "test")
    train, test = load(tmp_path / "emnist-letters-train-images-idx3-ubyte.gz")
    assert (train.images == digits.images.transpose(0, 2, 1)).all()
    assert train.labels.tolist() == digits.labels.tolist()
    assert (train.num_classes, test.class_names[0]) == (26, "A")


def test_a_zip_reads_as_its_folder(tmp_path, write_set, digits, assert_same):
    write_set(tmp_path / "set")
    assert_same(load(shutil.make_archive(tmp_path / "a", "zip", tmp_path, "set"))[0], digits)
    (tmp_path / "set" / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(ValueError, match=r"b\.zip.set.t10k-images.*no IDX file with the labels"):
        load(shutil.make_archive(tmp_path / "b", "zip", tmp_path, "set"))


@pytest.mark.parametrize(
    ("packed", "damage", "message"),
    [
        (False, lambda good: good[:-1], "cut short"),
        (False, lambda good: good[:9], "header is damaged"),
        (False, lambda good: good + b"\0", "holds more than"),
        (False, lambda good: good[:4] + struct.pack(">3I", *[2**32 - 1] * 3), "size limit"),
        (True, lambda good: good[:-100], "gzip data is damaged"),
        (True, lambda good: good[:-8] + bytes(8), "gzip data is damaged"),
    ],
)
def test_damage_is_refused_by_name(tmp_path, write_set, packed, damage, message):
    write_set(tmp_path, packed=packed)
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        load(tmp_path)


def test_counts_must_agree(tmp_path, write_set, write_idx):
    write_set(tmp_path)
    write_idx(tmp_path / "train-labels-idx1-ubyte", np.zeros(19))
    with pytest.raises(ValueError, match="20 images but 19 labels"):
        load(tmp_path)


def test_the_limit_is_adjustable(tmp_path, write_set, monkeypatch):
    write_set(tmp_path)
    monkeypatch.setenv("MINIDL_MAX_BYTES", str(20 * 784 - 1))
    with pytest.raises(ValueError, match="MINIDL_MAX_BYTES"):
        load(tmp_path)
    assert len(load(tmp_path, max_bytes=20 * 784)[0]) == 20


def test_no_data(tmp_path):
    with pytest.raises(FileNotFoundError, match="sample, mnist, fashion, kmnist"):
        load(tmp_path / "minst")
    with pytest.raises(ValueError, match="found no data"):
        load(tmp_path)
