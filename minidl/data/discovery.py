"""Asks each layout what it makes of a source, and takes the one candidate that explains it."""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from minidl.data.conversion import to_datasets
from minidl.data.dataset import Dataset
from minidl.data.files import NOT_DATA, files_under, kind_of, unpack_tar, unpack_zip
from minidl.data.formats import annotations, cifar, folders, idx, masks, npz, parquet, tables
from minidl.data.formats.table_parsing import read_pixel_table
from minidl.data.layout import Candidate, Listing, Options, Parts, part_of, words_of

Found = tuple[str, dict[str, Dataset], str, list[str]]  # the first fields of a Source
Candidates = dict[str, Candidate]  # by the names of their layouts
Layout = Callable[[Listing, Options], Candidate | None]

# Data sets in a few large files. If several hold the same samples, the first is read.
PACKED: dict[str, Layout] = {
    "idx": idx.find,
    "npz": npz.find_archives,
    "npy": npz.find_arrays,
    "cifar": cifar.find,
    "parquet": parquet.find,
    "pixel-table": tables.find_pixel_tables,
}
# Data sets of image files, from the most particular on
OF_IMAGES: dict[str, Layout] = {
    "masks": masks.find,
    "folders-and-table": tables.find_tables_of_parts,
    "label-table": tables.find_label_tables,
    "part-folders": folders.find_parts,
    "class-part-folders": folders.find_parts_in_classes,
    "class-folders": folders.find_classes,
    "inner-folders": folders.find_inner_classes,
    "name-prefixes": folders.find_name_prefixes,
}
LAYOUTS = PACKED | OF_IMAGES
# In the name of one of a data set's files, the words that say only what that file holds
ROLE_WORDS = {"idx": r"images?|labels?|idx\d?|ubyte|gz", "npy": "|".join(npz.ROLES)}
EXPECTED = "a folder of images, IDX, NumPy, CSV, CIFAR or Parquet files, or an archive of those"
MOST_STRAYS, STRAY_SHARE = 10, 0.02  # so few images, such as a README's, are no part of the data


def read_source(path: Path, options: Options) -> Found:
    """What the file or the folder at `path` holds."""
    if options.layout not in (None, *LAYOUTS):
        raise ValueError(f"load: layout is one of {', '.join(LAYOUTS)}, got {options.layout!r}")
    if path.is_dir():
        return _read(Listing(path, files_under(path)), options)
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
        parts = {"train": read_pixel_table(path, options)}
        return "pixel-table", to_datasets(parts, options), path.name, []
    if kind == "npz":
        return "npz", to_datasets(npz.read_npz(path, options.limit), options), path.name, []
    files = _named_alike(path, kind) if kind in ROLE_WORDS else [path]
    return _read(Listing(path.parent, files), options)


def _named_alike(path: Path, kind: str) -> list[Path]:
    """A file of images or labels, with those beside it that belong to the same data set."""

    def stem(file: Path) -> list[str]:
        """`emnist-digits-test-images-idx3-ubyte (1).gz` gives `["emnist", "digits", "1"]`."""
        words = [word for word in words_of(file.name) if not part_of(word)]
        return [word for word in words if not re.fullmatch(ROLE_WORDS[kind], word)]

    files = [x for x in sorted(path.parent.iterdir()) if stem(x) == stem(path) and x.is_file()]
    if part_of(path.name) not in (None, "train"):
        files = [other for other in files if part_of(other.name) == part_of(path.name)]
    return [other for other in files if kind_of(other) == kind]


def _read_archive(path: Path, kind: str, options: Options) -> Found:
    options.may_be_lazy = False
    with tempfile.TemporaryDirectory(prefix="minidl-") as temporary:
        (folder := Path(temporary, path.name)).mkdir()
        (unpack_zip if kind == "zip" else unpack_tar)(path, folder, options.limit)
        try:
            return read_source(folder, options)
        except ValueError as error:
            raise ValueError(str(error).replace(str(folder), str(path))) from None


def _read(listing: Listing, options: Options) -> Found:
    names = [options.layout] if options.layout else list(LAYOUTS)
    candidates = {name: x for name in names if (x := LAYOUTS[name](listing, options))}
    if not candidates:
        raise ValueError(_nothing_found(listing, options))
    if options.layout:
        name, parts = options.layout, candidates[options.layout].read()
    else:
        name, parts = _choose(listing, candidates, options)
    remarks = options.notes if options.layout else options.warnings
    remarks += _remarks(listing, name, candidates, options)
    labelled = dict.fromkeys(x.origin for x in parts.values() if x.labels is not None)
    labels_from = candidates[name].labels_from or listing.names(list(labelled))
    skipped = sorted(set(listing.files) - set(candidates[name].files))
    return name, to_datasets(parts, options), labels_from, list(map(listing.name, skipped))


def _remarks(listing: Listing, name: str, found: Candidates, options: Options) -> Iterator[str]:
    """Remarks on the images and the annotations that the chosen layout does not account for."""
    chosen = found[name]
    if left_out := _left_out(listing, chosen):
        yield f"images that were left out: {listing.names(left_out)}"
    if name in PACKED:
        return
    classes = {path: x for each in chosen.classes.values() for path, x in each.items()}
    unused = {*annotations.sidecars(listing), *tables.unexplained(listing, options, classes)}
    if None in classes.values():  # a failed export may be why a part has no labels
        unused |= {path for path in listing["empty"] if path.suffix in annotations.SUFFIXES}
    if chosen.summary == folders.NO_CLASSES:
        for table in [x for x in listing.files if x.suffix.lower() in (".csv", ".tsv")]:
            unused.discard(table)
            yield f"{table.name} has no rows of an image's name and its label"
        if named := found.get("name-prefixes"):
            yield f'the files\' names give {named.summary}, with layout="name-prefixes" (--layout)'
    if unused := unused - set(chosen.files):
        yield f"annotations that were not used: {listing.names(sorted(unused), 3)}"
    if pair := annotations.paired_images(chosen.classes.get("train", {}), options.limit):
        yield (
            f"the files pair up, such as {listing.names(pair)}, so their folders may be no "
            "classes. If they hold images and their masks, call them images/ and masks/"
        )


def _choose(listing: Listing, candidates: Candidates, options: Options) -> tuple[str, Parts]:
    packed = _read_packed(candidates)
    images = len(listing["image"]) + len(listing["foreign"])
    first = next((name for name in candidates if name in OF_IMAGES), None)
    if not packed and first is not None and candidates[first].summary == folders.NO_CLASSES:
        annotations.refuse_boxes(listing, options)
        if "name-prefixes" in candidates and not candidates["name-prefixes"].doubt:
            first = "name-prefixes"
    if packed:
        samples = sum(len(x.images) for x in next(iter(packed.values())).values())
        has_classes = first is not None and candidates[first].summary != folders.NO_CLASSES
        if len(packed) == 1 and images <= (STRAY_SHARE if has_classes else 1) * samples:
            return packed.popitem()
    elif first is not None and not candidates[first].doubt:
        left_out = set(_left_out(listing, candidates[first]))
        loose = folders.loose_images(listing) if candidates[first].classes else []
        is_few = len(left_out - set(loose)) <= min(MOST_STRAYS, STRAY_SHARE * images)
        if is_few and len(left_out) <= min(MOST_STRAYS * 2, images / 2):
            return first, candidates[first].read()

    lines = []
    for name in [name for name in candidates if name in packed or name in OF_IMAGES]:
        remarks = [candidates[name].summary, candidates[name].doubt]
        if unread := _left_out(listing, candidates[name]):
            remarks.append(f"leaves out {listing.names(unread, 3)}")
        lines.append(f'  layout="{name}": {"; ".join(filter(None, remarks))}')
    if listing["foreign"]:
        lines.append(f"{listing['foreign'][0]} {NOT_DATA['foreign']}")
    raise ValueError(
        f"{listing.root}: no single reading accounts for every image. Give the folder that you "
        "mean, or choose with layout= (--layout):\n" + "\n".join(lines)
    )


def _read_packed(candidates: Candidates) -> dict[str, Parts]:
    """Each that holds other samples than those before it. A table may turn out to be a log."""
    found: dict[tuple[int, int], tuple[str, Parts]] = {}
    for name, candidate in [item for item in candidates.items() if item[0] in PACKED]:
        try:
            parts = candidate.read()
        except ValueError:
            if not (found or (candidate.doubt and len(candidates) > 1)):
                raise
        else:
            first = parts.get("train") or next(iter(parts.values()))
            if not (found and candidate.doubt):
                found.setdefault((len(first.images), first.images[:1].size), (name, parts))
    return dict(found.values())


def _left_out(listing: Listing, candidate: Candidate) -> list[Path]:
    return sorted({*listing["image"], *listing["foreign"]} - set(candidate.files))


def _nothing_found(listing: Listing, options: Options) -> str:
    if options.layout:
        return f'{listing.root}: the layout "{options.layout}" does not fit these files'
    for kind in ("lfs", "pickle", "foreign"):
        if listing[kind]:
            return f"{listing[kind][0]}: {NOT_DATA[kind]}"
    if pages := [path for path in listing["html"] if path.suffix not in (".html", ".htm")]:
        return f"{pages[0]}: {NOT_DATA['html']}"
    archives = listing["zip"] + listing["tar"]
    hint = f". To read the archive, give {archives[0]}" if archives else ""
    files = f" in {listing.names(listing.files)}" if listing.files else ""
    return f"{listing.root}: found no data{files}. Expected {EXPECTED}{hint}"
