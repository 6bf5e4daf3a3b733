"""Tensors on the GPU: indexing, moving, saving, and what the double must refuse."""

import copy
import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minidl
from minidl import nn
from minidl.nn import functional as F
from tests.backend.cupy.strict_array import traffic


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    ("make_key", "message"),
    [
        (lambda index: index([0, 2]), "index 2 .* axis 0 with size 2"),
        (lambda index: (slice(None), index([-4])), "index -4 .* axis 1 with size 3"),
        (lambda index: (None, ..., index([[4]])), "index 4 .* axis 2 with size 4"),
        (lambda index: (index([0]), 0, index(np.uint8([200]))), "index 200 .* axis 2"),
        (lambda index: (index(np.eye(2, 3, dtype=bool)), index([0, 4])), "index 4 .* axis 2"),
    ],
)
def test_an_index_out_of_range_is_an_error(make_key, message, on_gpu, gpu):
    x, key = minidl.zeros(2, 3, 4), make_key(minidl.tensor if on_gpu else np.array)
    with pytest.raises(IndexError, match=message):
        x[key]
    with pytest.raises(IndexError, match=message):
        x[key] = 1
    assert not x.numpy().any()


def test_indices_at_the_limits_work(gpu):
    host = np.arange(24.0).reshape(2, 3, 4)
    for key in [[-2, 1], (..., [3, -4]), (1, [2], None, [-4]), [], (host[:, :, 0] > 9, [3])]:
        assert_array_equal(minidl.tensor(host)[key].numpy(), host[key])


def test_a_write_may_overlap_its_source(gpu):
    x = minidl.arange(5)
    x[1:] = x[:-1]
    assert x.tolist() == [0, 0, 1, 2, 3]


def test_only_indices_made_on_the_gpu_cost_a_wait(double):
    x = minidl.randn(2, 3, 5, 5, requires_grad=True)
    F.adaptive_max_pool(x, 3)
    traffic.clear()
    F.adaptive_max_pool(x, 3).sum().backward()
    assert traffic["to_device"] == 0
    x[[0, 1], np.array([2, 0])].sum().backward()
    assert traffic["to_host"] == traffic["wait"] == 0
    x[x[:, 0, 0, 0].argmax()]
    assert traffic["to_host"] == 1


def test_a_table_is_freed_with_its_host_array(double):
    host = np.arange(3)
    assert double.asarray(host) is not double.asarray(host)  # it might be written to
    host.flags.writeable = False
    assert double.asarray(host) is double.asarray(host)
    del host
    gc.collect()
    assert not double._tables and not double._ranges


def test_labels_are_checked_on_the_host_if_they_came_from_it(double):
    logits, labels = minidl.randn(2, 3), minidl.tensor([0, 2])
    traffic.clear()
    F.cross_entropy(logits, labels)
    assert traffic["to_host"] == 0
    F.cross_entropy(logits, labels * 1)
    assert traffic["to_host"] == 1
    labels[0] = 3
    for wrong in (minidl.tensor([0, 3]), minidl.tensor([0, 2]) + 1, labels):
        with pytest.raises(ValueError, match="label 3 is out of range"):
            F.cross_entropy(logits, wrong)


def test_mixing_devices_names_both(gpu):
    on_cpu, on_gpu = minidl.ones(2, 2, device="cpu"), minidl.ones(2, 2)
    for mix in (
        lambda: on_cpu + on_gpu,
        lambda: on_gpu @ on_cpu,
        lambda: nn.Linear(2, 2)(on_cpu),
        lambda: F.cross_entropy(on_gpu, minidl.tensor([0, 1], device="cpu")),
        lambda: on_gpu.__setitem__(0, on_cpu[0]),
    ):
        with pytest.raises(RuntimeError, match=r"both (cpu and cuda|cuda and cpu)"):
            mix()


def test_gradients_cross_between_devices(gpu):
    x = minidl.tensor([1.0, 2.0], requires_grad=True, device="cpu")
    (x.to("cuda") ** 2).to("cpu").sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("cpu", [2, 4])


def test_a_write_through_a_view_is_noticed(gpu):
    x = minidl.randn(1, 1, 4, 4, requires_grad=True)
    y = F.relu(F.conv(x, minidl.ones(2, 1, 2, 2)))
    with minidl.no_grad():
        y.detach()[0].T[0] = 7
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_what_one_device_saves_the_other_loads(source, target, gpu, tmp_path):
    saved = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2)).to(source)
    saved(minidl.randn(2, 1, 4, 4, device=source))
    minidl.save(saved.state_dict(), tmp_path / "model.safetensors")
    loaded = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2)).to(target)
    loaded.load_state_dict(minidl.load(tmp_path / "model.safetensors"))
    for name, tensor in copy.deepcopy(loaded).state_dict().items():
        assert tensor.device == target
        assert_array_equal(tensor.numpy(), saved.state_dict()[name].numpy(), strict=True)


def test_a_tensor_talks_to_python_and_numpy(gpu):
    x = np.float32(2) * minidl.tensor([1.0, 2.0]) + np.ones(2)
    assert repr(x) == "tensor([3., 5.], device='cuda')"
    assert (np.shape(x), np.asarray(x).tolist(), float(x[0])) == ((2,), [3, 5], 3)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp, x: np.asarray(x),
        lambda xp, x: x + np.ones(2),
        lambda xp, x: np.ones(2) * x,
        lambda xp, x: xp.maximum(x, [0, 0]),
        lambda xp, x: xp.concatenate([x, np.ones(2)]),
        lambda xp, x: xp.exp(x, where=x > 0),
        lambda xp, x: xp.exp(x, order="K"),
        lambda xp, x: x.sum(where=x > 0),
        lambda xp, x: x.max(initial=0),
        lambda xp, x: x.__setitem__(..., np.ones(2)),
        lambda xp, x: xp.scatter_add,
    ],
)
def test_the_double_refuses_what_cupy_refuses(mistake, double):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        mistake(double.xp, double.xp.ones(2))
