"""DataLoader, on a Dataset and on any object with `__len__` and `__getitem__`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minidl
from minidl.data import BalancedSampler, DataLoader, Dataset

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


def numbered(*sizes):
    """Each sample is its own number, and the classes have these sizes."""
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    return Dataset(np.arange(len(labels), dtype="float32")[:, None], labels)


def numbers_in(loader):
    return [x[:, 0].tolist() for x, _ in loader]


class EveryOther:
    def __iter__(self):
        yield from range(0, 10, 2)


@pytest.mark.parametrize("sampler", [[0, 2, 4, 6, 8], np.arange(0, 10, 2), EveryOther()])
def test_a_sampler_gives_the_order_of_each_epoch(sampler):
    loader = DataLoader(numbered(10), 2, sampler=sampler)
    assert numbers_in(loader) == numbers_in(loader) == [[0, 2], [4, 6], [8]]
    assert (len(loader), len(DataLoader(numbered(10), 2, drop_last=True, sampler=sampler))) == (
        3,
        2,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0], "shuffle": True}, "leave out shuffle"),
        ({"sampler": iter([0])}, "again in each epoch"),
        ({"sampler": 3}, "got int"),
        ({"sampler": [0, -1]}, "from 0 to 9, got -1"),
        ({"sampler": [10]}, "from 0 to 9, got 10"),
        ({"sampler": [0.5]}, "got 0.5"),
        ({"sampler": [True] * 10}, "got True"),
        ({"sampler": [[0, 1]]}, r"got \[0 1\]"),
    ],
)
def test_a_faulty_sampler(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(DataLoader(numbered(10), 2, **options))


@pytest.mark.parametrize("form", [lambda data: data, lambda data: [data[i] for i in range(100)]])
def test_a_balanced_epoch(form):
    data = numbered(90, 0, 7, 3)
    sampler = BalancedSampler(form(data))
    first, second = list(sampler), list(sampler)
    assert first != second and len(sampler) == 100
    assert sorted(np.bincount(data.labels[first])) == [0, 33, 33, 34]
    assert len(set(data.labels[first[:20]])) == 3
    seen = np.bincount(first, minlength=100)
    assert [np.ptp(seen[data.labels == label]) <= 1 for label in (0, 2, 3)] == [True] * 3


def test_a_samplers_order_follows_from_the_seed_of_the_plan_alone():
    loader = DataLoader(data := numbered(9, 3), 12, sampler=BalancedSampler(data))
    first = loader.plan(5)[0].tolist()
    minidl.manual_seed(1)
    state = minidl.get_rng_state()
    assert loader.plan(5)[0].tolist() == first != loader.plan(6)[0].tolist()
    assert minidl.get_rng_state() == state
    assert numbers_in(loader) != numbers_in(loader)


@pytest.mark.parametrize(
    ("sizes", "fraction", "expected"),
    [
        ((190, 10), 0.1, [19, 1]),
        ((196, 3, 1), 0.1, [20, 1, 0]),
        ((14, 17, 19), 0.1, [1, 2, 2]),
        ((2, 2, 2), 0.1, [1, 1, 1]),
        ((2, 10), 0.99, [1, 9]),
    ],
)
def test_a_stratified_split(sizes, fraction, expected):
    data, choices = numbered(*sizes), set()
    for seed in range(20):
        rest, held_out = data.split(fraction, seed, stratify=True)
        assert np.bincount(held_out.labels, minlength=len(sizes)).tolist() == expected
        assert sorted([*rest.images[:, 0], *held_out.images[:, 0]]) == list(range(len(data)))
        choices.add(held_out.images.tobytes())
    assert (
        len(choices) > 3 and data.split(fraction, 19, stratify=True)[1].images.tobytes() in choices
    )


def test_the_plain_split_is_the_one_that_saved_runs_had():
    assert numbered(10, 10).split(0.2, seed=3)[1].images[:, 0].tolist() == [8, 12, 16, 18]


@pytest.mark.parametrize("labels", [None, [0.5, 1.5], np.zeros((2, 3, 3), int)])
def test_only_classes_are_balanced_or_stratified(labels):
    data = Dataset(np.zeros((2, 3, 3), "uint8"), labels)
    with pytest.raises(ValueError, match="one whole number as their class"):
        BalancedSampler(data)
    with pytest.raises(ValueError, match="one whole number as their class"):
        data.split(0.5, stratify=True)
