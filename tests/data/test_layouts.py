"""Folders of images: each is read rightly, or refused with the readings to choose from."""

import io
import json
import signal
import tarfile
import threading
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.cli import main
from minidl.data import Augment, BalancedSampler, DataLoader, load
from minidl.data.images import read_image
from minidl.data.layout import Options
from minidl.data.sources import read

Image = pytest.importorskip("PIL.Image")
GREY = np.random.default_rng(0).integers(0, 256, (6, 8), dtype="uint8")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(names, array=GREY, **options):
    for name in names.split():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(Path("set", name), **options)


def contents(source="set", **options):
    """For each part, each file's class."""

    def classes(part):
        if part.labels is None:
            return dict.fromkeys(part.files)
        names = part.class_names or range(100)
        return {file: names[label] for file, label in zip(part.files, part.labels, strict=True)}

    return [classes(part) for part in load(source, **options) if part is not None]


def test_a_data_set_beside_its_examples():
    save("Dataset/cat/1.png Dataset/dog/2.png Examples/1.png")
    with pytest.raises(
        ValueError, match=r'(?s)layout="class-folders".*"inner-folders".*Examples/1'
    ):
        load("set")
    assert contents(layout="inner-folders") == [
        {"Dataset/cat/1.png": "cat", "Dataset/dog/2.png": "dog"}
    ]


def test_folders_within_classes_are_no_classes():
    save("cat/2020/1.png cat/2021/2.png dog/3.png")
    assert list(contents()[0].values()) == ["cat", "cat", "dog"]


def test_a_class_called_train_with_folders_of_its_own():
    save("car/red/1.png bus/city/2.png train/steam/3.png train/diesel/4.png")
    with pytest.raises(ValueError, match=r"diesel, steam; leaves out bus/city/2\.png"):
        load("set")
    assert list(contents(layout="class-folders")[0].values()) == ["bus", "car", "train", "train"]


def test_a_training_part_with_another_name():
    save("images/cat/1.png images/dog/2.png val/cat/3.png")
    assert contents() == [
        {"images/cat/1.png": "cat", "images/dog/2.png": "dog"},
        {"val/cat/3.png": "cat"},
    ]


@pytest.mark.parametrize(
    ("others", "held_out"),
    [
        ("val/a/v.png test/a/t.png", {"test": "test/a/t.png", "validation": "val/a/v.png"}),
        ("val/a/v.png test/t.png", {"validation": "val/a/v.png", "test": "test/t.png"}),
        ("val/a/v.png", {"validation": "val/a/v.png"}),
        ("val/unseen/v.png test/a/t.png", {"test": "test/a/t.png"}),
    ],
)
def test_the_parts_that_are_held_out(others, held_out):
    save(f"train/a/1.png train/b/2.png {others}")
    source = read("set", Options(10**6))
    assert [(part, *x.files) for part, x in source.parts.items()][1:] == list(held_out.items())
    assert source.test.files[0] == next(iter(held_out.values()))
    assert ("the validation part is left out" in str(source)) == ("unseen" in others)


def test_parts_inside_classes():
    save("a/train/1.png a/test/2.png b/train/3.png")
    assert contents() == [{"a/train/1.png": "a", "b/train/3.png": "b"}, {"a/test/2.png": "a"}]


@pytest.mark.parametrize(
    "rows", ["1.png,cat,1,2,3,4\n2.png,dog,5,6,7,8\n", "1.png,x,1,2,3,4\n1.png,y,5,6,7,8\n"]
)
def test_boxes_statistics_and_logs_are_passed_over(rows, capsys):
    save("cat/1.png dog/2.png")
    Path("set/train_boxes.csv").write_text("file,class,left,top,right,bottom\n" + rows)
    Path("set/train_log.csv").write_text("epoch,a,b,c,d\n1,0.5,0.5,0.5,0.5\n")
    np.savez("set/stats.npz", mean=[0.5], std=[0.2])
    assert contents() == [{"cat/1.png": "cat", "dog/2.png": "dog"}]
    assert main(["data", "set"]) == 0
    report = capsys.readouterr().out
    assert all(
        x in report for x in ("class-folders", "6x8, grey", "cat (1), dog (1)", "3 of the files")
    )


def test_two_data_sets_are_both_named(digits):
    save("cat/1.png dog/2.png")
    np.savez("set/digits.npz", x=digits.images, y=digits.labels)
    with pytest.raises(ValueError, match=r'(?s)layout="npz".*layout="class-folders"'):
        load("set")
    assert len(load("set", layout="npz")[0]) == 20


TABLES = {
    "ids": "id,label\n1,cat\n2,кот\n",
    "no header": "1.png,cat\n2.png,кот\n",
    "paths": "\r\n".join(
        [
            "Photos of 2024",
            "",
            "label;width;file",
            "cat;8;train\\1.png",
            ";;",
            "кот;8;data/train/2.png",
        ]
    ),
    "own name": 'image\tanimal\n"1.PNG"\tcat\n2.png\t кот \n',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", TABLES)
def test_a_table_of_labels(form, encoding):
    save("train/1.png train/2.png test/1.png")
    Path("set/trainLabels.csv").write_bytes(TABLES[form].encode(encoding))
    Path("set/sampleSubmission.csv").write_text("id,label\n1,cat\n")
    assert contents() == [{"train/1.png": "cat", "train/2.png": "кот"}, {"test/1.png": None}]


@pytest.mark.parametrize(
    ("table", "labels", "names"),
    [
        ("file,label\n0.png,1\n1.png,1\n", [1, 1], None),
        ("file,age\n0.png,-2.5\n1.png,3.25\n", [[-2.5], [3.25]], None),
        ("file,sky,sea\n0.png,1,1\n1.png,0,0\n", [[1, 1], [0, 0]], ("sky", "sea")),
        ("file,sky,sea\n0.png,0,1\n1.png,1,0\n", [1, 0], ("sky", "sea")),
    ],
)
def test_kinds_of_target(table, labels, names):
    save("0.png 1.png")
    Path("set/labels.csv").write_text(table)
    train, _ = load("set")
    assert (train.labels.tolist(), train.class_names) == (labels, names)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\na.png,x\nb.png,y\nc.png,y\n", "line 4: 'c.png' is not among the images"),
        ("file,label\na.png,x\nb.png,\n", "line 3 has no label"),
        ("file,label\na.png,x\nb.png,y\na.png,y\n", "line 4 gives a.png a second label"),
        ("file,colour,size\na.png,x,big\nb.png,y,big\n", "label_column="),
        ("file,label\na.png,x\n", "leaves out b.png"),
    ],
)
def test_a_faulty_table(table, message):
    save("a.png b.png")
    Path("set/labels.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        load("set")


MASK = (GREY // 86).astype("uint8")


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/1.jpg", "masks/1.png"),
        ("1.png", "1_mask.png"),
        ("train_images/a/1.png", "train_masks/a/1.png"),
    ],
)
@pytest.mark.parametrize(
    ("stored", "labels"),
    [
        (MASK, MASK),
        ((MASK > 0) * np.uint8(255), MASK > 0),
        (np.uint8([0, 1, 255])[MASK], np.uint8([0, 1, 255])[MASK]),
        (np.uint8([[0, 0, 0], [0, 0, 200], [200, 0, 0]])[MASK], MASK),
    ],
)
def test_masks(images, masks, stored, labels):
    save(images), save(masks, stored)
    assert load("set")[0].labels.tolist() == [labels.tolist()]
    enlarged = load("set", shape=(1, 12, 16))[0].labels[0]
    assert (enlarged == labels.repeat(2, 0).repeat(2, 1)).all()


def test_an_image_without_its_mask_is_named():
    save("images/1.png images/2.png"), save("masks/1.png", MASK)
    with pytest.raises(ValueError, match=r"leaves out images/2\.png"):
        load("set")


def test_faces_with_and_without_a_mask_are_classes():
    save("mask/1.png no_mask/1.png")
    assert list(contents()[0].values()) == ["mask", "no_mask"]


def test_a_class_in_a_foreign_format_does_not_vanish():
    save("cat/1.png dog/2.png")
    Path("set/eel").mkdir()
    Path("set/eel/3.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=r"3\.HEIC is an image in a format"):
        load("set")
    Path("set/eel/3.HEIC").unlink()
    if "AVIF" in Image.registered_extensions().values():
        save("eel/3.avif")
        assert load("set")[0].class_names == ("cat", "dog", "eel")


def test_photographs_of_all_sizes_keep_their_proportions():
    for i, (height, width) in enumerate([(100, 1200), (90, 120), (96, 128), (105, 140), (120, 90)]):
        y, x = np.indices((height, width))
        disc = np.hypot(y - height / 2, x - width / 2) < 30
        save(f"a/{i}.png", disc * np.uint8(255))
    images = load("set")[0].images
    assert images.shape[1:] == (96, 128)
    for disc in images > 127:
        assert abs(int(disc.any(0).sum()) - int(disc.any(1).sum())) <= 2
    padded = read_image("set/a/0.png", (1, 120, 120), resize="pad")
    assert (padded > 127).any(0).sum() == (padded > 127).any(1).sum() == 6


@pytest.mark.parametrize(
    ("stored", "suffix"),
    [
        (lambda x: np.rint(x / 255 * 4095).astype("u2"), "png"),
        (lambda x: x.astype("i4"), "tif"),
        (lambda x: np.where(x == 255, 1.002, x / 255).astype("f4"), "tif"),
        (lambda x: np.where(x == 0, np.nan, x / 255).astype("f4"), "tif"),
    ],
)
def test_deep_images_share_one_scale(stored, suffix):
    bright = np.linspace(0, 255, 48).round().reshape(6, 8)
    save(f"a/1.{suffix}", stored(bright)), save(f"b/2.{suffix}", stored(bright // 32))
    assert load("set")[0].images.tolist() == [bright.tolist(), (bright // 32).tolist()]


def test_a_sloppy_exif_block():
    tiff = b"II*\0\x08\0\0\0\x02\0" + b"\x12\x01\x03\0\x01\0\0\0\x06\0\0\0"
    tiff += b"\x1a\x01\x02\0\x03\0\0\x0072\0\0" + b"\0\0\0\0"  # XResolution as text
    save("a/1.png", np.rot90(GREY), exif=b"Exif\0\0" + tiff)
    assert load("set")[0].images.tolist() == [GREY.tolist()]


def test_an_accent_is_one_class_however_it_is_stored():
    save(f"train/café/1.png test/{unicodedata.normalize('NFD', 'café')}/2.png")
    assert [list(part.values()) for part in contents()] == [["café"], ["café"]]


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_a_zip_with_unmarked_names(separator):
    save("1.png")
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in ("XXpfel", "Birne"):
            archive.writestr(f"{name}{separator}1.png", Path("set/1.png").read_bytes())
    Path("set.zip").write_bytes(Path("set.zip").read_bytes().replace(b"XXpfel", "Äpfel".encode()))
    assert load("set.zip")[0].class_names == ("Birne", "Äpfel")


def test_a_tar_archive_stays_inside_its_folder():
    save("1.png")
    with tarfile.open("set.tgz", "w:gz") as archive:
        for name in ("../../cat/1.png", "/dog/2.png"):
            entry = archive.gettarinfo("set/1.png")
            entry.name = name
            archive.addfile(entry, io.BytesIO(Path("set/1.png").read_bytes()))
    assert contents("set.tgz") == [{"cat/1.png": "cat", "dog/2.png": "dog"}]
    with pytest.raises(ValueError, match="size limit"):
        load("set.tgz", max_bytes=100)


@pytest.fixture
def photographs(digits):
    for i, (image, label) in enumerate(zip(digits.images, digits.labels, strict=True)):
        save(f"{label % 2}/{i}.png", image)


@pytest.mark.usefixtures("photographs")
def test_a_folder_over_the_limit_is_read_lazily_and_resumes_exactly(monkeypatch):
    def weights(epochs, out, **options):
        minidl.manual_seed(0)
        model, data = nn.Sequential(nn.Flatten(), nn.Linear(784, 2)), load("set", **options)[0]
        loader = DataLoader(data.split(0.2)[0], 3, shuffle=True, transform=Augment(shift=1))
        minidl.fit(model, loader, epochs=epochs, out=out, resume=True)
        return model[1].weight.tolist()

    expected, readers, open_image = weights(2, "eager"), set(), Image.open
    weights(1, "lazy", max_bytes=5000)
    monkeypatch.setattr(
        Image,
        "open",
        lambda *a, **k: readers.add(threading.current_thread().name) or open_image(*a, **k),
    )
    assert weights(2, "lazy", max_bytes=5000) == expected and "minidl-read" in readers
    lazy = load("set", max_bytes=5000)[0]
    Path("set/0/1.png").write_bytes(b"gone")
    with pytest.raises(ValueError, match=r"1\.png"):
        list(DataLoader(lazy, 4))


@pytest.mark.usefixtures("photographs")
def test_a_balanced_lazy_run_resumes_exactly_within_an_epoch():
    minidl.set_backend("numpy")
    data, batches = load("set", max_bytes=5000)[0], []

    def weights(out, stop_at=None):
        def watch(x):
            batches.append(x.sum().item())
            if len(batches) == stop_at:
                signal.raise_signal(signal.SIGINT)
            return x

        minidl.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 2))
        loader = DataLoader(data, 4, transform=watch, sampler=BalancedSampler(data))
        minidl.fit(model, loader, epochs=2, out=out, resume=True)
        return model[1].weight.tolist()

    expected = weights("whole")
    assert batches[:5] != batches[5:]
    with pytest.raises(KeyboardInterrupt):
        weights("broken", stop_at=17)
    assert weights("broken") == expected and batches[10:] == batches[:10]


@pytest.mark.usefixtures("photographs")
def test_the_commands_on_a_lazy_folder_name_files(monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("MINIDL_MAX_BYTES", "5000")
    assert (
        main(["train", "--data", "set", "--epochs", "1", "--lr", "1e-9", "--backend", "numpy"]) == 0
    )
    assert "when it is needed" in capsys.readouterr().err
    assert main(["evaluate", "runs/1", "--data", "set", "--json", "--backend", "numpy"]) == 0
    mistakes = json.loads(capsys.readouterr().out)["mistakes"]
    assert mistakes and all(x["image"].startswith(x["class"] + "/") for x in mistakes)
    assert main(["data", "set", "--out", "sheet.png"]) == 0
    assert Image.open("sheet.png").height > 200


@pytest.mark.parametrize("data", ["sample", "set"])
def test_evaluate_and_predict_prepare_images_alike(digits, capsys, data):
    for i, (image, label) in enumerate(zip(digits.images, digits.labels, strict=True)):
        save(
            f"{label}/{i}.png", 255 - np.pad(image.repeat(3, 0).repeat(3, 1), [(0, 0), (0, 4 * i)])
        )
    flags = "--backend", "numpy", "--json"
    assert main(["train", "--data", data, "--model", "lenet", "--epochs", "1", *flags]) == 0
    assert (
        main(["evaluate", "runs/1", "--data", "set", *flags])
        == main(["predict", "runs/1", "set", *flags])
        == 0
    )
    _, scored, found = map(json.loads, capsys.readouterr().out.splitlines())
    hits = [Path(x["image"]).parent.name == x["class"] for x in found["predictions"]]
    assert scored["accuracy"] == np.mean(hits) >= (0.7 if data == "sample" else 0)
