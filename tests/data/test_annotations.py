"""Small imitations of public data sets: what lies beside the images is used, or is named."""

import json
from pathlib import Path

import numpy as np
import pytest

from minidl.data import load
from minidl.data.layout import Options
from minidl.data.sources import read

Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.filterwarnings("error")  # so a set that loads without one is clean

RANDOM = np.random.default_rng(0)
MASK = np.arange(256, dtype="uint8").reshape(16, 16) // 86
VOC = "<annotation><object><bndbox><xmin>1</xmin></bndbox></object></annotation>"
YOLO = "0 0.5 0.5 0.25 0.25\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise():
    return RANDOM.integers(0, 256, (16, 16), dtype="uint8")


def write(names, content=None):
    """Text, an array or else noise, in each file. A name with `#` stands for four, from 0 to 3."""
    for name in dict.fromkeys(x.replace("#", str(i)) for x in names.split() for i in range(4)):
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content, "utf-8", newline="")
        else:
            Image.fromarray(noise() if content is None else content).save(path)


def table(header, row):
    return header + "".join(row.replace("#", str(i)).replace("@", "abba"[i]) for i in range(4))


def classes(**options):
    """For each part that `load` returns, its images' classes as one text, or None."""
    parts = [part for part in load("set", **options) if part is not None]
    return [
        None if x.labels is None else "".join(x.class_names[i] for i in x.labels) for x in parts
    ]


def report():
    return str(read("set", Options(10**7)))


def test_pascal_voc_has_masks():
    write("JPEGImages/#.jpg SegmentationObject/#.png"), write("SegmentationClass/#.png", MASK)
    assert load("set")[0].labels.tolist() == [MASK.tolist()] * 4
    assert "labels:     from SegmentationClass/0.png" in report()
    write("Annotations/#.xml", VOC)
    with pytest.warns(UserWarning, match="not used: Annotations/0.xml"):
        assert load("set")[0].labels.shape == (4, 16, 16)


def test_cityscapes_has_masks():
    for name in ("train/bonn/bonn_#_19", "val/ulm/ulm_#_19"):
        write(f"leftImg8bit/{name}_leftImg8bit.png")
        write(f"gtFine/{name}_gtFine_color.png gtFine/{name}_gtFine_instanceIds.png")
        write(f"gtFine/{name}_gtFine_labelIds.png", MASK)
    assert [part.labels.tolist() for part in load("set")] == [[MASK.tolist()] * 4] * 2


@pytest.mark.parametrize("kind", ["masks", "copies", "names"])
def test_folders_whose_files_pair_up(kind):
    for name in ["nile", "po", "rhine", "volga"] if kind == "names" else range(4):
        write(f"a/{name}.png", image := noise())
        write(f"b/{name}.png", {"masks": MASK, "copies": image // 8 * 8 + 3, "names": None}[kind])
    with pytest.warns(UserWarning, match=r"pair up, such as a/\w+\.png, b/"):
        load("set")
    assert classes(layout="class-folders") == ["aaaabbbb"]


@pytest.mark.parametrize("name", ["#.png", "img_00#.jpg"])
def test_classes_that_are_only_numbered_alike(name):
    write(f"a/{name} b/{name}")
    assert classes() == ["aaaabbbb"] and "from the folders' names" in report()


@pytest.mark.parametrize(
    ("images", "annotations", "content"),
    [
        ("train/images/a.jpg", "train/labels/a.txt", YOLO),
        ("images/train/#.jpg images/val/#.jpg", "labels/train/#.txt labels/val/#.txt", YOLO * 2),
        ("train/car_#.jpg train/bus_#.jpg", "train/car_#.txt", "1" + " 0.5" * 36),
        ("JPEGImages/#.jpg", "Annotations/#.xml", VOC),
        ("train2017/#.jpg", "instances.json", '[["0.jpg", "1.jpg"], {"bbox": [1, 2, 3, 4]}]'),
        ("#.jpg", "boxes.csv", table("file,class,xmin\n", "#.jpg,a,1\n#.jpg,b,2\n")),
        ("#.jpg", "metadata.jsonl", table("", '{"file_name": "#.jpg", "objects": {"bbox": []}}\n')),
    ],
)
def test_object_detection_is_refused(images, annotations, content):
    write(images), write(annotations, content)
    with pytest.raises(ValueError, match="object detection"):
        load("set")
    assert load("set", layout="class-folders")[0].images.shape[1:] == (16, 16)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Annotation/a#.xml", VOC),
        ("meta/train.txt", "a/a0.png\nb/b1.png\n"),
        ("grades.csv", table("file,grade\n", "a#.png,@\nb#.png,@\n")),
        ("metadata.jsonl", '{"file_name": "a0.png"}\n{"file_name": "b0.png", "lab'),
    ],
)
def test_annotations_that_class_folders_leave_unused(name, content):
    write("a/a#.png b/b#.png"), write(name, content)
    with pytest.warns(UserWarning, match=f"not used: {name.replace('#', '0')}"):
        assert classes() == ["aaaabbbb"]


def test_a_table_that_repeats_the_folders_needs_no_warning():
    write("a/a#.png b/b#.png"), write("index.csv", table("file,n,kind\n", "a#,#,x\nb#,#,y\n"))
    assert classes() == ["aaaabbbb"]


def test_numbered_folders_of_images_are_no_classes():
    write("images_1/0.png images_1/1.png images_2/2.png images_2/3.png")
    write("metadata.csv", table("image,dx\n", "#,@\n"))
    assert classes() == ["abba"]


@pytest.fixture
def _kaggle():
    write("train/img#.png test/img#.png")
    write("Training_set.csv", table("filename,width,label\n", "img#.png,16,@\n"))
    write("sample_submission.csv", table("", "img#" + ",0.5" * 30 + "\n"))


@pytest.mark.usefixtures("_kaggle")
@pytest.mark.parametrize("unlabelled", [("filename\n", ""), ("filename,width\n", ",16")])
@pytest.mark.parametrize("name", ["Testing_set_with_predictions.csv", "test_final.csv"])
def test_predictions_do_not_become_test_labels(unlabelled, name):
    write("Testing_set.csv", table(unlabelled[0], f"img#.png{unlabelled[1]}\n"))
    assert classes() == ["abba", None] and "from Training_set.csv\n" in report()
    write(name, table("filename,label\n", "img#.png,@\n"))
    with pytest.raises(ValueError, match=rf"Testing_set\.csv lists .*{name} may be predictions"):
        load("set")
    Path("set", name).rename("set/test_labels.csv")
    assert classes() == ["abba", "abba"] and "test_labels.csv" in report()


@pytest.mark.usefixtures("_kaggle")
def test_the_output_of_predict_is_no_table_of_labels():
    write("predictions.csv", table("image,class,confidence\n", "test/img#.png,a,0.9\n"))
    with pytest.warns(UserWarning, match="not used: predictions.csv"):
        assert classes() == ["abba", None]


def test_a_table_of_an_unknown_part_is_not_merged():
    write("a#.png b#.png"), write("train.csv", table("", "a#,@\n"))
    write("holdout.csv", table("", "b#,a\n"))
    with pytest.raises(ValueError, match=r"leaves out b0\.png"):
        load("set")
    Path("set/holdout.csv").rename("set/dev.csv")
    assert classes() == ["abba", "aaaa"]


def test_classes_in_the_files_names():
    write("train/cat.#.jpg train/great_dane_#.jpg test1/#.jpg")
    assert classes() == ["cat" * 4 + "great_dane" * 4, None]
    Path("set/train").rename("pets"), Path("set").rename("rest"), Path("pets").rename("set")
    with pytest.warns(UserWarning, match='cat, great_dane, with layout="name-prefixes"'):
        assert classes() == [None]
    assert classes(layout="name-prefixes") == ["cat" * 4 + "great_dane" * 4]


def test_a_cameras_names_are_no_classes():
    write("train/IMG_#.jpg train/DSC0#.jpg")
    assert classes() == [None]


def test_metadata_jsonl():
    write("train/#.png test/#.png")
    rows = table("", '{"source": "web", "file_name": "#.png", "label": "@"}\r\n')
    write("train/metadata.jsonl test/metadata.jsonl", rows)
    assert classes() == ["abba", "abba"] and "train/metadata.jsonl" in report()
    for old, new, message in [('"b"}', '"b"', "is not one JSON"), ('"b"', "null", "has no label")]:
        write("train/metadata.jsonl", rows.replace(old, new))
        with pytest.raises(ValueError, match=f"metadata.jsonl: line 2 {message}"):
            load("set")


@pytest.mark.parametrize("fields", [{"text": "a cat"}, {"labels": [0, 2]}, None])
def test_metadata_jsonl_without_classes(fields):
    rows = [json.dumps({"file_name": f"{i}.png", **fields}) for i in range(4) if fields]
    write("#.png"), write("metadata.jsonl", "\n".join(rows))
    with pytest.warns(UserWarning, match="not used: metadata.jsonl"):
        assert classes() == [None]


def test_tiny_imagenet():
    write("train/a/images/a_#.JPEG train/b/images/b_#.JPEG")
    write("val/images/val_#.JPEG test/images/test_#.JPEG"), write("wnids.txt", "a\nb\n")
    for name in "ab":
        write(f"train/{name}/{name}_boxes.txt", table("", f"{name}_#.JPEG\t0\t1\t9\t9\n"))
    rows = table("", "val_#.JPEG\t@\t0\t1\t9\t9\n")
    write("val/val_annotations.txt", rows)
    assert classes() == ["aaaabbbb", "abba"]
    assert "from the folders' names and val/val_annotations.txt" in report()
    write("val/val_annotations.txt", rows.replace("3.JPEG\ta", "3.JPEG\tc"))
    with pytest.raises(ValueError, match=r"val_3\.JPEG: the class 'c' is not in the training"):
        load("set")
