import numpy as np
import pytest

import minidl
from minidl.core.rng import manual_seed
from minidl.core.tensor import Tensor
from minidl.data.augment import Augment

IMAGES = np.random.default_rng(0).random((40, 3, 7, 9), dtype="float32")


@pytest.fixture(autouse=True)
def seeded():
    manual_seed(0)


def run(images, **settings):
    return Augment(**settings)(Tensor.wrap(images)).numpy()


def moves(**settings):
    """Where the point 3 rows below and 4 columns right of the centre comes from, as x + iy."""
    ramps = np.indices((21, 31), "float64") - np.array([10, 15])[:, None, None]
    rows, columns = run(np.tile(ramps, (200, 1, 1, 1)), **settings)[:, :, 13, 19].T
    return columns + 1j * rows  # bilinear sampling of a ramp is exact


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_default_changes_nothing(dtype):
    result = run(IMAGES.astype(dtype))
    assert result.dtype == dtype
    assert np.array_equal(result, IMAGES.astype(dtype))


def test_flip_mirrors_about_half():
    result = run(IMAGES, flip=True)
    same = (result == IMAGES).all(axis=(1, 2, 3))
    assert np.array_equal(result[~same], IMAGES[~same][..., ::-1])
    assert 10 < same.sum() < 30


def test_shift_is_in_pixels():
    offsets = moves(shift=2) - (4 + 3j)
    for axis in (offsets.real, offsets.imag):
        assert -2 <= axis.min() < -1.8 and 1.8 < axis.max() <= 2


def test_rotation_is_in_degrees_about_the_centre():
    turns = moves(rotate=30) / (4 + 3j)
    np.testing.assert_allclose(abs(turns), 1)
    angles = np.angle(turns, deg=True)
    assert -30 <= angles.min() < -27 and 27 < angles.max() <= 30


def test_scale_is_a_share_of_the_size():
    zooms = (4 + 3j) / moves(scale=0.2)
    np.testing.assert_allclose(zooms.imag, 0, atol=1e-12)
    assert 0.8 <= zooms.real.min() < 0.82 and 1.18 < zooms.real.max() <= 1.2


def test_fill_comes_in_from_beyond_the_edge():
    assert (run(IMAGES, shift=1e6, fill=0.5) == 0.5).all()


def test_one_seed_gives_one_result_and_the_input_is_kept():
    images = IMAGES.copy()
    first, second = (run(images, shift=2, rotate=10) for _ in range(2))
    manual_seed(0)
    assert np.array_equal(run(images, shift=2, rotate=10), first)
    assert not np.array_equal(first, second)
    assert np.array_equal(images, IMAGES)


def test_an_empty_batch():
    assert run(IMAGES[:0], shift=1).shape == (0, 3, 7, 9)


def test_bad_arguments():
    for settings in ({"shift": -1}, {"scale": 1}, {"rotate": np.nan}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            Augment(**settings)
    with pytest.raises(ValueError, match=r"\(N, C, H, W\)"):
        run(IMAGES[0])
    with pytest.raises(TypeError, match="uint8"):
        run(IMAGES.astype("uint8"))


@pytest.mark.parametrize(
    "options", [{"shift": 3, "flip": True}, {"rotate": 40, "scale": 0.3}, {"crop": 0.7}]
)
def test_a_mask_moves_with_its_image_and_is_not_blended(rng, options):
    masks = rng.choice([0, 3, 7], (6, 3, 3)).repeat(8, 1).repeat(8, 2)
    data = minidl.data.Dataset((masks * 30).astype("uint8"), masks)
    x, y = next(iter(minidl.data.DataLoader(data, 6, transform=Augment(**options))))
    assert y.dtype == "int64" and set(y.flatten().tolist()) == {0, 3, 7} and (y != masks).any()
    assert abs(x[:, 0] * 255 / 30 - y).mean() < 0.25  # only the edges are blurred


def test_a_crop_stays_inside_the_image():
    ramp = minidl.linspace(1, 2, 20).broadcast_to(50, 1, 20, 20)
    spans = [np.ptp(x) for x in Augment(crop=0.75)(ramp).numpy()]
    assert 0.5 <= min(spans) < 0.6 and 0.9 < max(spans) <= 1


def test_jitter_changes_each_image_in_its_own_way():
    x = minidl.tensor([0.2, 0.4, 0.6]).reshape(1, 3, 1, 1).broadcast_to(200, 3, 2, 2)
    y = Augment(jitter=0.25)(x).numpy()[:, :, 0, 0]
    assert 0.3 <= y.mean(1).min() < 0.31 and 0.49 < y.mean(1).max() <= 0.5
    assert np.ptp((y[:, 2] - y[:, 0]) / y.mean(1)) > 0.5


@pytest.mark.parametrize(
    ("flip", "axes"),
    [
        (True, [(), (1,)]),
        ("horizontal", [(), (1,)]),
        ("vertical", [(), (0,)]),
        ("both", [(), (0,), (1,), (0, 1)]),
    ],
)
def test_each_flip_gives_its_mirror_images_and_moves_the_mask(flip, axes):
    plane = np.arange(6).reshape(2, 3)
    masks = minidl.tensor(np.tile(plane, (64, 1, 1)))
    x, moved = Augment(flip=flip).with_mask(masks[:, None].astype("float32"), masks)
    assert x[:, 0].tolist() == moved.tolist()
    assert set(map(str, moved.tolist())) == {str(np.flip(plane, axis).tolist()) for axis in axes}


@pytest.mark.parametrize("flip", ["Vertical", "", 0.5, 2, None, ["vertical"]])
def test_any_other_flip_is_refused_at_once(flip):
    with pytest.raises(ValueError, match='"horizontal", "vertical" or "both"'):
        Augment(flip=flip)
