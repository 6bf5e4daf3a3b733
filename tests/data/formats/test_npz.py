import pickle
import zipfile

import numpy as np
import pytest

from minidl.data.sources import load

FORMS = {
    "keras": lambda x, y: {"x_train": x, "y_train": y.astype("uint8")},
    "flat floats": lambda x, y: {"X": x.reshape(20, 784) / 255, "y": y.astype("float32")},
    "channels first": lambda x, y: {"images": x[:, None], "labels": np.eye(10)[y]},
    "medmnist": lambda x, y: {"train_images": x[..., None], "train_labels": y[:, None]},
    "unnamed": lambda x, y: {"arr_0": np.asfortranarray(x, "int64"), "arr_1": y.astype(str)},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(tmp_path, digits, assert_same, form):
    np.savez_compressed(tmp_path / "a.npz", **FORMS[form](digits.images, digits.labels))
    train, test = load((tmp_path / "a.npz").rename(tmp_path / "download"))
    assert_same(train, digits)
    assert test is None


def test_the_test_part_wins_over_the_validation_part(tmp_path, digits):
    x, y = digits.images, digits.labels
    np.savez(
        tmp_path / "a.npz",
        x_val=x[:3],
        y_val=y[:3],
        x_test=x[:5],
        y_test=y[:5],
        x_train=x,
        y_train=y,
    )
    assert [len(part) for part in load(tmp_path)] == [20, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.array([{}, {}])}, "pickled"),
        ({"y": [0, -1]}, "label of image 2 is -1"),
        ({"y": [0.5, 1]}, "label of image 1 is 0.5"),
        ({"x": np.full((2, 4, 4), np.nan)}, "pixels must lie"),
        ({"x": np.full((2, 4, 4), 256)}, "pixels must lie"),
        ({"x_test": np.zeros((2, 5, 5))}, "test images are"),
        ({"images": np.zeros((2, 4, 4))}, "cannot tell"),
    ],
)
def test_bad_arrays(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **{"x": np.zeros((2, 4, 4), "uint8"), "y": [0, 1]} | change)
    with pytest.raises(ValueError, match=f"a.npz.*{message}"):
        load(tmp_path / "a.npz")


def test_claims_beyond_the_limit(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 28, 28)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match="size limit"):
        load(tmp_path / "a.npz")
    np.savez_compressed(tmp_path / "b.npz", x=np.zeros((100, 28, 28), "uint8"))
    with pytest.raises(ValueError, match="size limit"):
        load(tmp_path / "b.npz", max_bytes=10_000)


def test_cut_archives_and_pickles(tmp_path, digits):
    path = tmp_path / "a.npz"
    np.savez(path, x=digits.images)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="cut short"):
        load(path)
    path.write_bytes(pickle.dumps([1]))
    with pytest.raises(ValueError, match="is a pickle"):
        load(path)
