"""Asks each layout what it makes of a source, and takes the one reading that explains it."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from minidl.data.files import NOT_DATA, Inventory, files_under, kind_of, unpack
from minidl.data.formats import cifar, folders, idx, masks, npz, parquet, tables
from minidl.data.layout import Options, Part, Reading, some

Layout = Callable[[Inventory, Options], Reading | None]

# Data sets in a few large files. If several hold the same samples, the first is read.
PACKED: dict[str, Layout] = {
    "idx": idx.find,
    "npz": npz.find_archives,
    "npy": npz.find_arrays,
    "cifar": cifar.find,
    "parquet": parquet.find,
    "pixel-table": tables.find,
}
# Data sets of image files, from the most particular on
OF_IMAGES: dict[str, Layout] = {
    "masks": masks.find,
    "label-table": tables.find_label_table,
    "part-folders": folders.find_parts,
    "class-part-folders": folders.find_parts_in_classes,
    "class-folders": folders.find_classes,
    "inner-folders": folders.find_inner_classes,
}
LAYOUTS = PACKED | OF_IMAGES
EXPECTED = "a folder of images, IDX, NumPy, CSV, CIFAR or Parquet files, or an archive of those"
MOST_STRAYS, STRAY_SHARE = 10, 0.02  # so few images, such as a README's, are no part of the data


class Found(NamedTuple):
    """A source's parts, its layout, and the files that were passed over."""

    layout: str
    parts: dict[str, Part]
    skipped: list[str]


def read_source(path: Path, options: Options) -> Found:
    """What the file or the folder at `path` holds."""
    if options.layout not in (None, *LAYOUTS):
        raise ValueError(f"load: layout is one of {', '.join(LAYOUTS)}, got {options.layout!r}")
    if path.is_dir():
        return _read(Inventory(path, files_under(path)), options)
    kind = kind_of(path)
    if kind in ("zip", "tar"):
        return _read_archive(path, kind, options)
    if kind in NOT_DATA:
        raise ValueError(f"{path}: {NOT_DATA[kind]}")
    if kind == "image":
        raise ValueError(f"{path}: is one image. Give a folder that has a folder per class")
    if kind == "unknown":
        raise ValueError(f"{path}: is in no known format. Expected {EXPECTED}")
    if kind == "text":
        return Found("pixel-table", {"train": tables.read_table(path, options)}, [])
    if kind == "npz":
        return Found("npz", npz.read_npz(path, options.limit), [])
    family = {"idx": idx.family_of, "npy": npz.family_of}.get(kind, lambda path: [path])
    return _read(Inventory(path.parent, family(path)), options)


def _read_archive(path: Path, kind: str, options: Options) -> Found:
    options.may_be_lazy = False
    with tempfile.TemporaryDirectory(prefix="minidl-") as folder:
        unpack(path, kind, Path(folder), options.limit)
        try:
            found = read_source(Path(folder), options)
        except ValueError as error:
            raise ValueError(str(error).replace(folder, str(path))) from None
    for split, part in found.parts.items():
        found.parts[split] = part._replace(origin=path / part.origin.relative_to(folder))
    return found


def _read(inventory: Inventory, options: Options) -> Found:
    names = [options.layout] if options.layout else list(LAYOUTS)
    readings = {name: x for name in names if (x := LAYOUTS[name](inventory, options))}
    if not readings:
        raise ValueError(_nothing_found(inventory, options))
    if options.layout:
        name, parts = options.layout, readings[options.layout].read()
    else:
        name, parts = _choose(inventory, readings)
    if left_out := _left_out(inventory, readings[name]):
        options.notes.append(f"images that were left out: {some(left_out)}")
    used = set(readings[name].files)
    if readings[name].summary == folders.NO_CLASSES:
        for table in [x for x in inventory.files if x.suffix.lower() in (".csv", ".tsv")]:
            options.notes.append(f"{table.name} has no rows of an image's name and its label")
    return Found(
        name, parts, ["/".join(inventory.route(x)) for x in inventory.files if x not in used]
    )


def _choose(inventory: Inventory, readings: dict[str, Reading]) -> tuple[str, dict[str, Part]]:
    packed = _read_packed(
        {name: x for name, x in readings.items() if name in PACKED}, len(readings)
    )
    images = len(inventory["image"]) + len(inventory["foreign"])
    first = next((name for name in readings if name in OF_IMAGES), None)
    if packed:
        samples = sum(len(part.images) for part in next(iter(packed.values())).values())
        has_classes = first is not None and readings[first].summary != folders.NO_CLASSES
        if len(packed) == 1 and images <= (STRAY_SHARE if has_classes else 1) * samples:
            return packed.popitem()
    elif first is not None and not readings[first].doubt:
        left_out = set(_left_out(inventory, readings[first]))
        loose = folders.loose_images(inventory) if first.endswith("folders") else []
        beside = {"/".join(inventory.route(path)) for path in loose}
        is_few = len(left_out - beside) <= min(MOST_STRAYS, STRAY_SHARE * images)
        if is_few and len(left_out) <= min(MOST_STRAYS * 2, images / 2):
            return first, readings[first].read()

    lines = []
    for name in [name for name in readings if name in packed or name in OF_IMAGES]:
        unread, reading = _left_out(inventory, readings[name]), readings[name]
        remarks = [reading.summary, reading.doubt, unread and f"leaves out {some(unread, 3)}"]
        lines.append(f'  layout="{name}": {"; ".join(str(x) for x in remarks if x)}')
    if inventory["foreign"]:
        lines.append(f"{inventory['foreign'][0]} {NOT_DATA['foreign']}")
    raise ValueError(
        f"{inventory.root}: no single reading accounts for every image. Give the folder that you "
        "mean, or choose with layout= (--layout):\n" + "\n".join(lines)
    )


def _read_packed(readings: dict[str, Reading], rivals: int) -> dict[str, dict[str, Part]]:
    """Each that holds other samples than those before it. A table may turn out to be a log."""
    found: dict[tuple[int, int], tuple[str, dict[str, Part]]] = {}
    for name, reading in readings.items():
        try:
            parts = reading.read()
        except ValueError:
            if not (found or (reading.doubt and rivals > 1)):
                raise
        else:
            first = parts.get("train") or next(iter(parts.values()))
            if not (found and reading.doubt):
                found.setdefault((len(first.images), first.images[:1].size), (name, parts))
    return dict(found.values())


def _left_out(inventory: Inventory, reading: Reading) -> list[str]:
    used = set(reading.files)
    images = [*inventory["image"], *inventory["foreign"]]
    return ["/".join(inventory.route(path)) for path in images if path not in used]


def _nothing_found(inventory: Inventory, options: Options) -> str:
    if options.layout:
        return f'{inventory.root}: the layout "{options.layout}" does not fit these files'
    for kind in ("lfs", "pickle", "foreign"):
        if inventory[kind]:
            return f"{inventory[kind][0]}: {NOT_DATA[kind]}"
    if pages := [path for path in inventory["html"] if path.suffix not in (".html", ".htm")]:
        return f"{pages[0]}: {NOT_DATA['html']}"
    archives = inventory["zip"] + inventory["tar"]
    hint = f". To read the archive, give {archives[0]}" if archives else ""
    return f"{inventory.root}: found no data. Expected {EXPECTED}{hint}"
