"""The layouts in which the names of folders or files give the images' classes and parts."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from minidl.data import layout
from minidl.data.image_sets import read_parts
from minidl.data.layout import Candidate, Classes, Listing, Options, Parts, part_of

NO_CLASSES = "images without classes"
# A folder with such a name is seldom a class.
CONTAINERS = {"data", "dataset", "datasets", "images", "img", "imgs", "examples", "samples", "docs"}
CAMERA_NAMES = r"(?i)(img|dsc|pxl|screenshot).*|image|photo|picture|frame|scan"  # nor is a file's

Routes = dict[Path, tuple[str, ...]]  # the folders down to each image


def find_classes(listing: Listing, options: Options) -> Candidate | None:
    """`cat/1.jpg`, at any depth below `cat`. Without folders there are no labels."""
    routes = _routes(listing)
    if not routes:
        return None
    nested = _nested_folder(routes)
    doubt = f"the folders in {nested} may be the classes" if nested else ""
    return candidate(listing, options, {"train": _classes(routes)}, doubt)


def find_inner_classes(listing: Listing, options: Options) -> Candidate | None:
    """`Dataset/cat/1.jpg`, beside other folders of images, which are left out."""
    routes = _routes(listing)
    name = _nested_folder(routes, is_asked_for=bool(options.layout))
    if name is None:
        return None
    return candidate(listing, options, {"train": _classes(_top_folders(routes)[name])})


def find_parts(listing: Listing, options: Options) -> Candidate | None:
    """`train/cat/1.jpg` and `test/cat/2.jpg`."""
    routes = _routes(listing)
    tops = _top_folders(routes)
    # Only a folder that holds folders is a part: "train" beside "car" is a class.
    has_classes = any(len(route) > 1 and part_of(route[0]) for route in routes.values())
    if not (has_classes or (tops and all(map(part_of, tops)))):
        return None
    folders: dict[str, str] = {}
    doubt = ""
    for name in tops:
        if (part := part_of(name)) and folders.setdefault(part, name) != name:
            doubt = f"both {folders[part]} and {name} look like a {part} part"
    parts = {part: _classes(tops[name]) for part, name in folders.items()}
    if "train" not in parts:  # it may have another name, as `images` beside `val`
        known = {name for classes in parts.values() for name in classes.values()}
        others = [_classes(tops[name]) for name in tops if not part_of(name)]
        if len(fitting := [each for each in others if known <= set(each.values())]) == 1:
            parts["train"] = fitting[0]
    return candidate(listing, options, parts, doubt)


def find_parts_in_classes(listing: Listing, options: Options) -> Candidate | None:
    """`cat/train/1.jpg` and `cat/test/2.jpg`."""
    parts: dict[str, dict[Path, str]] = defaultdict(dict)
    for path, route in _routes(listing).items():
        if len(route) > 1 and (part := part_of(route[1])):
            parts[part][path] = route[0]
    has_parts = len(parts) > 1 or len(set(parts.get("train", {}).values())) > 1
    return candidate(listing, options, parts) if has_parts else None


def find_name_prefixes(listing: Listing, options: Options) -> Candidate | None:
    """`train/cat.0.jpg` and `train/great_dane_12.jpg`, where the folders give no classes."""
    by_folder = find_parts(listing, options) or find_classes(listing, options)
    if by_folder is None or not (by_folder.summary == NO_CLASSES or options.layout):
        return None
    parts = {part: {x: _prefix(x) for x in each} for part, each in by_folder.classes.items()}
    names = set(parts.get("train", {}).values())
    if None in names or len(names) < 2:
        return None
    parts |= {part: dict.fromkeys(x) for part, x in parts.items() if not {*x.values()} <= names}
    above = listing.root.name, *listing.folders(min(parts["train"]))
    doubt = "" if part_of(*above) == "train" else "they may be mere names"
    return candidate(listing, options, parts, doubt)._replace(labels_from="the files' names")


def _prefix(path: Path) -> str | None:
    match = re.fullmatch(r"(\D*[^\W\d_])[-_. (]*\d+\)?", path.stem)
    return match[1] if match and not re.fullmatch(CAMERA_NAMES, match[1]) else None


def give_classes(listing: Listing, options: Options) -> bool:
    """Whether the folders name classes. `images_1` and `images_2` are only batches of images."""
    found = find_parts(listing, options) or find_classes(listing, options)
    if found is None or found.summary == NO_CLASSES:
        return False
    names = {re.sub(r"\d", "", x or "") for each in found.classes.values() for x in each.values()}
    return len(names) > 1 or "images" not in names.pop().lower()


def loose_images(listing: Listing) -> list[Path]:
    """Those that lie beside the class or part folders, as a preview does."""
    routes = _routes(listing)
    inner = [_unwrapped(x) for name, x in _top_folders(routes).items() if part_of(name)]
    return [path for each in (routes, *inner) for path, route in each.items() if not route]


def _routes(listing: Listing) -> Routes:
    return _unwrapped({path: listing.folders(path) for path in listing["image"]})


def _unwrapped(routes: Routes) -> Routes:
    """The routes without the folders that only wrap others, as unpacking an archive leaves."""
    while True:
        nested = [route for route in routes.values() if route]
        if len({route[0] for route in nested}) != 1 or max(map(len, nested)) < 2:
            return routes
        routes = {path: route[1:] for path, route in routes.items()}


def _top_folders(routes: Routes) -> dict[str, Routes]:
    """Each folder at the top, by its name, with the routes inside it."""
    tops: dict[str, Routes] = defaultdict(dict)
    for path, route in routes.items():
        if route:
            tops[route[0]][path] = route[1:]
    return dict(sorted(tops.items()))


def _classes(routes: Routes) -> Classes:
    classes: Classes = {path: route[0] for path, route in _unwrapped(routes).items() if route}
    return classes or dict.fromkeys(routes)


def _nested_folder(routes: Routes, is_asked_for: bool = False) -> str | None:
    """A folder that looks like the data set itself, and not like one of its classes."""
    tops = _top_folders(routes)
    nested = [top for top, inner in tops.items() if len(set(_classes(inner).values())) > 1]
    if not nested:
        return None
    largest = max(nested, key=lambda top: len(tops[top]))
    has_container = any(set(layout.words_of(top)) & CONTAINERS for top in tops)
    is_most = len(nested) == 1 and len(tops[largest]) >= 0.8 * len(routes)
    return largest if has_container or is_most or is_asked_for else None


def candidate(
    listing: Listing, options: Options, parts: Mapping[str, Classes], doubt: str = ""
) -> Candidate:
    """The images of `parts` with their classes. A part's only folder, such as `images`, is none."""
    found = {part: set(classes.values()) for part, classes in parts.items()}
    real = {name for each in found.values() if len(each) > 1 for name in each}
    for part, (name, *_) in found.items():
        if name and name not in real and (name.lower() in CONTAINERS or part_of(name)):
            parts = {**parts, part: dict.fromkeys(parts[part])}

    def read() -> Parts:
        files = {part: list(classes) for part, classes in parts.items()}
        labels = {part: list(classes.values()) for part, classes in parts.items()}
        arrays = {part: None if None in x else np.array(x) for part, x in labels.items()}
        return read_parts(listing, options, files, arrays)

    names = sorted({name for classes in parts.values() for name in classes.values() if name})
    summary = f"the classes {layout.first_few(names)}" if len(names) > 1 else NO_CLASSES
    files = [path for classes in parts.values() for path in classes]
    return Candidate(summary, files, read, doubt, "the folders' names", parts)
