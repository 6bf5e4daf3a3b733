import numpy as np
import pytest

from minidl.data.images import read_image
from minidl.data.sources import load

Image = pytest.importorskip("PIL.Image")

GREY = np.random.default_rng(0).integers(0, 256, (6, 8), dtype="uint8")


def save(path, array=GREY, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(array)
    (picture.convert(mode) if mode else picture).save(path, **options)
    return path


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_modes(tmp_path, mode):
    assert np.array_equal(read_image(save(tmp_path / "a.png", mode=mode), (1, 6, 8)), GREY)


def test_sixteen_bits_are_scaled(tmp_path):
    assert np.array_equal(read_image(save(tmp_path / "a.png", GREY * np.uint16(257))), GREY)


@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - GREY), (255, GREY)])
def test_ink_stays_visible_on_a_transparent_ground(tmp_path, ink, expected):
    path = save(tmp_path / "a.png", np.dstack([np.full_like(GREY, ink), GREY]))
    assert np.array_equal(read_image(path), expected)


@pytest.mark.parametrize(
    ("suffix", "options"), [("png", {}), ("tif", {}), ("tif", {"compression": "tiff_lzw"})]
)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_every_exif_orientation_comes_out_upright(tmp_path, suffix, options, mode):
    stored = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1]]
    stored += [GREY.T, np.rot90(GREY), GREY[::-1, ::-1].T, np.rot90(GREY, -1)]
    for orientation, pixels in enumerate(stored, start=1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = save(tmp_path / str(orientation) / f"a.{suffix}", pixels, mode, exif=exif, **options)
        assert np.array_equal(np.atleast_3d(read_image(path))[..., 0], GREY), orientation
        assert np.array_equal(load(path.parent)[0].images, [GREY]), orientation


def test_resizing(tmp_path):
    assert read_image(save(tmp_path / "a.jpg"), (3, 4, 5)).shape == (4, 5, 3)


def test_a_bicubic_crop_of_the_middle(tmp_path):
    path, options = save(tmp_path / "a.png"), {"resize": "crop", "interpolation": "bicubic"}
    expected = Image.fromarray(GREY).resize((8, 6), Image.BICUBIC, box=(2, 1.5, 6, 4.5))
    assert np.array_equal(read_image(path, (1, 6, 8), crop_fraction=0.5, **options), expected)
    for name, value in [("crop_fraction", 1.5), ("interpolation", "cubic")]:
        with pytest.raises(ValueError, match=name):
            read_image(path, **{name: value})


def test_a_folder_per_class(tmp_path, digits, assert_same):
    for i, (image, label) in enumerate(zip(digits.images, digits.labels, strict=True)):
        save(tmp_path / "set" / str(label) / f"{i:02}.PNG", image, ["L", "RGB", "RGBA"][i % 3])
    for stray in (".DS_Store", "3/Thumbs.db", "3/._07.PNG", "3/notes.txt", "labels.csv"):
        (tmp_path / "set" / stray).write_text("stray")
    save(tmp_path / "set" / "preview.png")
    train, test = load(tmp_path)
    assert_same(train, digits.subset(np.argsort(digits.labels, kind="stable")))
    assert (train.class_names, test) == (tuple("0123456789"), None)


def test_train_and_test_folders_share_class_numbers(tmp_path):
    for name in ("training/c2", "training/c10", "testing/c10"):
        save(tmp_path / "set" / name / "a.png")
    train, test = load(tmp_path)
    assert train.class_names == test.class_names == ("c2", "c10")
    assert test.labels.tolist() == [1]


def test_a_class_may_be_called_train(tmp_path):
    for name in ("car", "train"):
        save(tmp_path / name / "a.png")
    assert load(tmp_path)[0].class_names == ("car", "train")


def test_images_without_class_folders_have_no_labels(tmp_path):
    save(tmp_path / "train" / "cat" / "a.png")
    save(tmp_path / "test" / "a.png")
    assert load(tmp_path)[1].labels is None


def test_mixed_sizes_take_the_commonest_and_colour_wins(tmp_path):
    save(tmp_path / "a" / "0.jpg", np.full((20, 30, 3), (255, 0, 0), "uint8"))
    save(tmp_path / "a" / "1.png")
    save(tmp_path / "b" / "2.png")
    assert load(tmp_path)[0].images.shape == (3, 6, 8, 3)
    assert load(tmp_path, shape=(1, 4, 4))[0].images.shape == (3, 4, 4)
    with pytest.raises(ValueError, match="size limit"):
        load(tmp_path, shape=(3, 10**5, 10**5))


@pytest.mark.parametrize("kept_bytes", [0, 20, 60])
def test_a_damaged_image_is_refused_by_name(tmp_path, kept_bytes):
    save(tmp_path / "a" / "good.png")
    path = save(tmp_path / "a" / "bad.png")
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match=r"bad\.png"):
        load(tmp_path)


def test_one_image_over_the_limit(tmp_path):
    with pytest.raises(ValueError, match=r"a\.png.*size limit"):
        read_image(save(tmp_path / "a.png"), max_bytes=40)
