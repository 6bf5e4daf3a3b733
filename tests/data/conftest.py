import gzip
import struct

import pytest

from minidl.data.sources import load


@pytest.fixture(scope="session")
def digits():
    """The first 20 digits of the sample, which hold all ten classes."""
    return load("sample")[0].subset(slice(20))


@pytest.fixture
def write_idx():
    def write(path, array, packed=False):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        content = header + array.astype("uint8").tobytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if packed else content)
        return path

    return write


@pytest.fixture
def assert_same():
    def check(got, expected):
        assert (got.images.dtype, got.labels.dtype) == ("uint8", "int64")
        assert got.images.shape == expected.images.shape
        assert (got.images == expected.images).all()
        assert got.labels.tolist() == expected.labels.tolist()

    return check
