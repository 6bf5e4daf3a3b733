"""`load`: from a name or a path to a training set and a test set."""

import os
from pathlib import Path

from minidl.data.dataset import Dataset
from minidl.data.idx import read_idx
from minidl.data.streams import size_limit


def load(source: str | os.PathLike[str] = "sample") -> tuple[Dataset, Dataset | None]:
    """Read a data set as `(train, test)`."""
    folder = Path(__file__).parent / "sample" if source == "sample" else Path(source)
    train, test = (
        Dataset(
            read_idx(folder / f"{part}-images-idx3-ubyte.gz", size_limit()),
            read_idx(folder / f"{part}-labels-idx1-ubyte.gz", size_limit()),
            tuple("0123456789") if source == "sample" else None,
        )
        for part in ("train", "t10k")
    )
    return train, test
