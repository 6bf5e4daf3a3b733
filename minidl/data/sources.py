"""`load`: from a name or a path to a training set and a test set."""

import os
from collections.abc import Sequence
from pathlib import Path

from minidl.data.catalog import CATALOG, DIGITS, FILES
from minidl.data.dataset import Dataset
from minidl.data.formats.idx import read_idx
from minidl.data.parts import Shape, to_datasets
from minidl.data.streams import size_limit

SAMPLE_FOLDER = Path(__file__).parent / "sample"


def load(
    source: str | os.PathLike[str] = "sample",
    *,
    shape: Shape | None = None,
    max_bytes: int | None = None,
) -> tuple[Dataset, Dataset | None]:
    """Read a data set as `(train, test)`. `test` is None when the source has no test part.

    `source` is "sample" (built in), "mnist", "fashion" or "kmnist" (downloaded once), or a path:
    IDX files, an .npz, a CSV of pixels, a folder per class of images, or a .zip of those.
    Images are uint8 `(N, H, W)` or `(N, H, W, C)`; labels are int64 `(N,)`, or None.

    `shape` is `(C, H, W)`: image files are resized to it, and rows of pixels are folded into it.
    A file that would unpack to more than `max_bytes` (default: MINIDL_MAX_BYTES, or 2 GiB) is
    refused.
    """
    limit = size_limit(max_bytes)
    if shape is not None and (len(shape) != 3 or min(shape) < 1):
        raise ValueError(f"load: shape must be (channels, height, width), got {shape}")
    if source == "sample":
        return _read_known([SAMPLE_FOLDER / file for file in FILES], DIGITS, limit)
    if isinstance(source, str) and source in CATALOG:
        from minidl.data.downloads import fetch

        return _read_known(fetch(source), CATALOG[source].class_names, limit)

    path = Path(source).expanduser()
    if source == "" or not path.exists():
        raise FileNotFoundError(
            f"no data at {os.fspath(source)!r}: it is not a file or folder, "
            f"nor one of the names sample, {', '.join(CATALOG)}"
        )
    from minidl.data.discovery import read_parts  # the readers stay out of `import minidl`

    parts = read_parts(path, shape, limit)
    train, *held_out = (parts[split] for split in ("train", "test", "validation") if split in parts)
    held_out.sort(key=lambda part: part.labels is None)  # one that can be scored comes first
    return to_datasets(train, held_out[0] if held_out else None, shape)


def _read_known(files: list[Path], names: Sequence[str], limit: int) -> tuple[Dataset, Dataset]:
    train_images, train_labels, test_images, test_labels = (read_idx(f, limit) for f in files)
    return Dataset(train_images, train_labels, names), Dataset(test_images, test_labels, names)
