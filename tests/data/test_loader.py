"""DataLoader, on a Dataset and on any object with `__len__` and `__getitem__`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minidl
from minidl.data import DataLoader, Dataset

NUMBERED = Dataset(np.arange(10.0), np.arange(10))


def order(loader):
    return [y.tolist() for _, y in loader]


@pytest.mark.parametrize("shape", [(5, 2, 3), (5, 2, 3, 4)])
def test_pixels_become_floats_with_channels_first(rng, backend, shape):
    images = rng.integers(256, size=shape, dtype=np.uint8)
    [(x, y)] = DataLoader(Dataset(images, np.arange(5, dtype=np.uint8)), 8)
    expected = np.moveaxis(images.reshape(5, 2, 3, -1), 3, 1) / np.float32(255)
    assert_array_equal(x.numpy(), expected, strict=True)
    assert y.dtype == np.int64 and x.device == y.device == backend.device


def test_floats_pass_through_as_copies():
    images = np.full((2, 3), 200.0)
    [(x, y)] = DataLoader(Dataset(images), 2)
    assert_array_equal(x.numpy(), images, strict=True)
    assert y is None and not np.shares_memory(x, images)


def test_the_last_batch_is_short_or_dropped():
    assert order(DataLoader(NUMBERED, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert order(DataLoader(NUMBERED, 4, drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [len(DataLoader(NUMBERED, 4, drop_last=drop)) for drop in (False, True)] == [3, 2]
    assert order(DataLoader([], 4)) == order(DataLoader(NUMBERED, 11, drop_last=True)) == []


def test_shuffling_is_new_each_epoch_seeded_and_keeps_pairs():
    loader = DataLoader(NUMBERED, 3, shuffle=True)
    first, second = order(loader), order(loader)
    minidl.manual_seed(0)
    assert order(loader) == first != second
    assert sorted(np.concatenate(first)) == list(range(10))
    assert all(x.tolist() == y.tolist() for x, y in loader)


def test_a_plan_depends_on_its_seed_alone_and_can_be_cut():
    loader, state = DataLoader(NUMBERED, 3, shuffle=True), minidl.get_rng_state()
    assert order(loader.fetch(loader.plan(7)[2:])) == [rows.tolist() for rows in loader.plan(7)[2:]]
    order(DataLoader(NUMBERED, 3))
    assert minidl.get_rng_state() == state


def test_the_transform_gets_the_scaled_batch():
    dataset = Dataset(np.full((2, 1, 1), 255, np.uint8))
    [(x, _)] = DataLoader(dataset, 2, transform=lambda x: x * len(x))
    assert x.flatten().tolist() == [2, 2]


class Samples:
    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return 3

    def __getitem__(self, index):
        assert type(index) is int
        return self.sample(index)


@pytest.mark.parametrize(
    ("sample", "labels"),
    [
        (lambda i: (np.float32([i, 0.5]), i), [0, 1, 2]),
        (lambda i: (minidl.tensor([i, 0.5], requires_grad=True), minidl.tensor(i)), [0, 1, 2]),
        (lambda i: ([i, 0.5], np.uint8(i)), [0, 1, 2]),
        (lambda i: [[i, 0.5], i], [0, 1, 2]),
        (
            lambda i: [np.float32([i, 0.5]), np.float32([i, i])],
            np.float32([[0, 0], [1, 1], [2, 2]]),
        ),
        (lambda i: ([i, 0.5], i or 0.5), np.float32([0.5, 1, 2])),
        (lambda i: [i, 0.5], None),
        (lambda i: np.float32([i, 0.5]), None),
    ],
)
def test_any_indexable_object(sample, labels):
    for dataset in (Samples(sample), [sample(i) for i in range(3)]):
        [(x, y)] = DataLoader(dataset, 3)
        assert_array_equal(x.numpy(), np.float32([[0, 0.5], [1, 0.5], [2, 0.5]]), strict=True)
        assert_array_equal(y if y is None else y.numpy(), labels, strict=True)


def test_a_subclass_is_asked_for_its_samples():
    class Doubled(Dataset):
        def __getitem__(self, index):
            return 2 * self.images[index], self.labels[index]

    [(x, _)] = DataLoader(Doubled([1.0, 2.0], [0, 1]), 2)
    assert x.tolist() == [2, 4]


def test_pillow_images():
    image = pytest.importorskip("PIL.Image").new("RGB", (4, 2), "red")
    [(x, _)] = DataLoader([(image, 0), [image, 1]], 2)
    assert x.shape == (2, 3, 2, 4) and x.mean((0, 2, 3)).tolist() == [1, 0, 0]


@pytest.mark.peers
def test_a_torch_dataset():
    torch = pytest.importorskip("torch")
    images = torch.rand(3, 1, 2, 2)
    [(x, y)] = DataLoader(torch.utils.data.TensorDataset(images, torch.arange(3)), 3)
    assert_array_equal(x.numpy(), images.numpy(), strict=True)
    assert y.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("dataset", "batch_size", "error", "words"),
    [
        (NUMBERED, 0, ValueError, "batch_size"),
        (NUMBERED, 2.5, ValueError, "batch_size"),
        ((NUMBERED, None), 2, TypeError, "one Dataset"),
        (iter([]), 2, TypeError, "__len__"),
        ([np.ones(2), np.ones(3)], 2, ValueError, "one shape"),
        ([(np.ones(2), 0, 0), (np.ones(2), 0)], 2, ValueError, "a sample is"),
        ([(np.ones(2), "cat")], 2, TypeError, "numbers, got str"),
        ([{"image": np.ones(2)}, {"label": 1}], 2, ValueError, "same keys"),
    ],
)
def test_errors_name_the_cause(dataset, batch_size, error, words):
    with pytest.raises(error, match=words):
        list(DataLoader(dataset, batch_size))
