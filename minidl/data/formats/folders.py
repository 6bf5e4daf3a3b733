"""The layouts in which the names of folders give the images' classes and parts."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from minidl.data.files import Inventory
from minidl.data.image_sets import read_pictures
from minidl.data.layout import Options, Part, Reading, some, split_of, words_of

NO_CLASSES = "images without classes"
# A folder with such a name is seldom a class.
CONTAINERS = {"data", "dataset", "datasets", "images", "img", "imgs", "examples", "samples", "docs"}

Routes = dict[Path, tuple[str, ...]]  # the folders down to each image
Classes = dict[Path, str | None]


def find_classes(inventory: Inventory, options: Options) -> Reading | None:
    """`cat/1.jpg`, at any depth below `cat`. Without folders there are no labels."""
    routes = _routes(inventory)
    if not routes:
        return None
    nested = _nested_folder(routes)
    doubt = f"the folders in {nested} may be the classes" if nested else ""
    return _reading(inventory, options, {"train": _classes(routes)}, doubt)


def find_inner_classes(inventory: Inventory, options: Options) -> Reading | None:
    """`Dataset/cat/1.jpg`, beside other folders of images, which are left out."""
    routes = _routes(inventory)
    name = _nested_folder(routes, is_asked_for=bool(options.layout))
    return (
        _reading(inventory, options, {"train": _classes(_inside(routes, name))}) if name else None
    )


def find_parts(inventory: Inventory, options: Options) -> Reading | None:
    """`train/cat/1.jpg` and `test/cat/2.jpg`."""
    routes = _routes(inventory)
    tops = sorted({route[0] for route in routes.values() if route})
    # Only a folder that holds folders is a part: "train" beside "car" is a class.
    has_classes = any(len(route) > 1 and split_of(route[0]) for route in routes.values())
    if not (has_classes or (tops and all(map(split_of, tops)))):
        return None
    folders: dict[str, str] = {}
    doubt = ""
    for name in tops:
        if (split := split_of(name)) and folders.setdefault(split, name) != name:
            doubt = f"both {folders[split]} and {name} look like a {split} part"
    splits = {split: _classes(_inside(routes, name)) for split, name in folders.items()}
    if "train" not in splits:  # it may have another name, as `images` beside `val`
        known = {name for classes in splits.values() for name in classes.values()}
        others = [_classes(_inside(routes, name)) for name in tops if not split_of(name)]
        if len(fitting := [each for each in others if known <= set(each.values())]) == 1:
            splits["train"] = fitting[0]
    return _reading(inventory, options, splits, doubt)


def find_parts_in_classes(inventory: Inventory, options: Options) -> Reading | None:
    """`cat/train/1.jpg` and `cat/test/2.jpg`."""
    splits: dict[str, Classes] = defaultdict(dict)
    for path, route in _routes(inventory).items():
        if len(route) > 1 and (split := split_of(route[1])):
            splits[split][path] = route[0]
    has_parts = len(splits) > 1 or len(set(splits.get("train", {}).values())) > 1
    return _reading(inventory, options, splits) if has_parts else None


def loose_images(inventory: Inventory) -> list[Path]:
    """Those that lie beside the class or part folders, as a preview does."""
    routes = _routes(inventory)
    inner = [
        _unwrapped(_inside(routes, top))
        for top in {r[0] for r in routes.values() if r}
        if split_of(top)
    ]
    return [path for each in (routes, *inner) for path, route in each.items() if not route]


def _routes(inventory: Inventory) -> Routes:
    return _unwrapped({path: inventory.route(path)[:-1] for path in inventory["image"]})


def _unwrapped(routes: Routes) -> Routes:
    """The routes without the folders that only wrap others, as unpacking an archive leaves."""
    while True:
        nested = [route for route in routes.values() if route]
        if len({route[0] for route in nested}) != 1 or max(map(len, nested)) < 2:
            return routes
        routes = {path: route[1:] for path, route in routes.items()}


def _inside(routes: Routes, folder: str) -> Routes:
    return {path: route[1:] for path, route in routes.items() if route[:1] == (folder,)}


def _classes(routes: Routes) -> Classes:
    classes: Classes = {path: route[0] for path, route in _unwrapped(routes).items() if route}
    return classes or dict.fromkeys(routes)


def _nested_folder(routes: Routes, is_asked_for: bool = False) -> str | None:
    """A folder that looks like the data set itself, and not like one of its classes."""
    tops = {top: _inside(routes, top) for top in {route[0] for route in routes.values() if route}}
    nested = [top for top, inner in tops.items() if len(set(_classes(inner).values())) > 1]
    if not nested:
        return None
    largest = max(sorted(nested), key=lambda top: len(tops[top]))
    has_container = any(set(words_of(top)) & CONTAINERS for top in tops)
    is_most = len(nested) == 1 and len(tops[largest]) >= 0.8 * len(routes)
    return largest if has_container or is_most or is_asked_for else None


def _reading(
    inventory: Inventory, options: Options, splits: Mapping[str, Classes], doubt: str = ""
) -> Reading:
    def read() -> dict[str, Part]:
        files = {split: list(classes) for split, classes in splits.items()}
        labels = {split: list(classes.values()) for split, classes in splits.items()}
        arrays = {split: None if None in x else np.array(x) for split, x in labels.items()}
        return labelled_parts(inventory, options, files, arrays)

    names = sorted({name for classes in splits.values() for name in classes.values() if name})
    summary = f"the classes {some(names)}" if len(names) > 1 else NO_CLASSES
    return Reading(summary, [path for classes in splits.values() for path in classes], read, doubt)


def labelled_parts(
    inventory: Inventory,
    options: Options,
    files: Mapping[str, list[Path]],
    labels: Mapping[str, object],
) -> dict[str, Part]:
    """Each split's image `files`, read and named, with its `labels`."""
    images, root = read_pictures(inventory.root, files, options), inventory.root
    names = {split: ["/".join(inventory.route(x)) for x in each] for split, each in files.items()}
    return {
        split: Part(root, images[split], labels.get(split), None, names[split]) for split in files
    }
