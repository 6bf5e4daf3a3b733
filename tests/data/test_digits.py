import numpy as np
import pytest

from minidl.data.dataset import Dataset
from minidl.data.digits import looks_like_digits, read_digit

Image = pytest.importorskip("PIL.Image")
ImageDraw = pytest.importorskip("PIL.ImageDraw")


@pytest.fixture
def read(tmp_path):
    def read(array, **options):
        Image.fromarray(array.astype("uint8")).save(tmp_path / "digit.png", compress_level=0)
        return read_digit(tmp_path / "digit.png", **options)

    return read


def drawing(digit):
    """Light on black, enlarged and off centre."""
    return np.pad(np.kron(digit, np.ones((5, 5))), [(10, 150), (200, 60)])


def photograph(digit):
    """Grey ink on noisy paper, with fading light, a shadow and a speck."""
    ink = drawing(digit) / 255
    ink[250:252, 40:42] = 1
    y, x = np.indices(ink.shape)
    light = (230 - x / 5) * np.where(y + x / 3 > 280, 0.7, 1)
    return (light * (1 - 0.6 * ink) + np.random.default_rng(0).normal(0, 5, ink.shape)).clip(0, 255)


def tight_crop(digit):
    rows, columns = np.nonzero(digit > 100)
    return digit[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def transparent(level):
    return lambda digit: np.dstack([np.full((300, 400, 3), level), drawing(digit)])


@pytest.mark.parametrize(
    "form", [np.copy, drawing, photograph, tight_crop, transparent(0), transparent(255)]
)
def test_gives_back_the_mnist_digit(read, digits, form):
    for digit in digits.images[:3]:
        result = read(form(digit))
        assert (result.shape, result.dtype) == ((28, 28), "uint8")
        centre = [np.average(axis, weights=result) for axis in np.indices((28, 28))]
        np.testing.assert_allclose(centre, 14, atol=0.51)
        # Centring is by whole pixels, so a centre of mass half way between two can go to either.
        shifted = [np.roll(result, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)]
        assert max(np.corrcoef(one.ravel(), digit.ravel())[0, 1] for one in shifted) > 0.9


@pytest.mark.parametrize("form", [np.copy, drawing, photograph])
def test_a_digit_and_its_negative_are_the_same(read, digits, form):
    picture = form(digits.images[0]).astype("uint8")
    assert np.array_equal(read(picture), read(255 - picture))


def test_a_thin_pen_stroke_is_widened(read):
    paper = Image.new("L", (900, 700), 255)
    ImageDraw.Draw(paper).line([(600, 100), (600, 500)], fill=0, width=2)
    result = read(np.array(paper))
    assert result.any(axis=1).sum() == 20
    assert 2 <= (result[14] > 127).sum() <= 3
    assert read(np.array(paper), size=(56, 42)).any(axis=1).sum() == 40


@pytest.mark.parametrize(
    "blank",
    [
        np.full((1, 1), 255),
        np.zeros((50, 50, 4)),
        np.random.default_rng(0).normal(150, 6, (100, 100)) + np.arange(100) / 2,
    ],
)
def test_a_blank_image_is_an_error(read, blank):
    with pytest.raises(ValueError, match=r"digit\.png.*blank"):
        read(blank)


def test_looks_like_digits(digits):
    images, labels = digits.images, digits.labels
    assert looks_like_digits(digits)
    assert looks_like_digits(Dataset(images, labels))
    filling_the_frame = images[:, 4:24, 4:24]  # as Fashion-MNIST's clothes do
    for other in (255 - images, filling_the_frame, np.roll(images, 3, axis=2), images / 255):
        assert not looks_like_digits(Dataset(other, labels))
    assert not looks_like_digits(Dataset(images, labels % 2))
    assert not looks_like_digits(Dataset(images, labels, "abcdefghij"))


@pytest.mark.parametrize("noise", [0, 3])
def test_a_stroke_that_touches_the_border_stays(read, rng, noise):
    paper = Image.new("L", (80, 90), 200)
    ImageDraw.Draw(paper).line([(0, 10), (60, 8), (30, 80)], fill=40, width=7)
    result = read(np.array(paper) + rng.normal(0, noise, (90, 80))) > 127
    top = result.any(axis=1).argmax()
    assert result.any(axis=1).sum() >= 19 and result[top : top + 3].any(axis=0).sum() >= 14


def test_widening_leaves_a_small_loop_open(read):
    paper = Image.new("L", (1000, 1000), 255)
    ImageDraw.Draw(paper).ellipse([400, 100, 560, 260], outline=0, width=4)
    ImageDraw.Draw(paper).line([(560, 180), (560, 900)], fill=0, width=4)
    result = read(np.array(paper))
    row = result[(result > 127).any(axis=1).argmax() + 2] > 127
    assert np.count_nonzero(np.diff(row)) == 4  # in and out of both sides of the loop
