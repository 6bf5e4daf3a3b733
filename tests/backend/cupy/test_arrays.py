"""Tensors on the GPU: indexing, moving and saving."""

import copy
import enum
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import nn
from minidl.nn import functional as F

if "cupy" not in minidl.available_backends():
    pytest.skip("needs a GPU, or .ci/cupy", allow_module_level=True)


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


def test_only_indices_made_on_the_gpu_cost_a_wait(host):
    x = minidl.randn(2, 3, 5, 5, requires_grad=True)
    F.adaptive_max_pool(x, 3)
    host.reset_counts()
    F.adaptive_max_pool(x, 3).sum().backward()
    assert host.transfers["to_device"] == 0
    x[[0, 1], np.array([2, 0])].sum().backward()
    assert host.transfers["to_host"] == host.transfers["wait"] == 0
    x[x[:, 0, 0, 0].argmax()]
    assert host.transfers["to_host"] == 1


def test_a_table_is_freed_with_its_host_array(gpu):
    table = np.arange(3)
    assert gpu.asarray(table) is not gpu.asarray(table)  # it might be written to
    table.flags.writeable = False
    on_gpu = weakref.ref(gpu.asarray(table))
    assert on_gpu() is gpu.asarray(table)
    del table
    gc.collect()
    assert on_gpu() is None


def test_labels_are_checked_on_the_host_if_they_came_from_it(host):
    logits, labels = minidl.randn(2, 3), minidl.tensor([0, 2])
    host.reset_counts()
    F.cross_entropy(logits, labels)
    assert host.transfers["to_host"] == 0
    F.cross_entropy(logits, labels * 1)
    assert host.transfers["to_host"] == 1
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


class Real(float):
    pass


@pytest.mark.parametrize(
    "two", [enum.IntEnum("Count", "ONE TWO").TWO, Real(2)], ids=["int", "float"]
)
@pytest.mark.parametrize(
    "text",
    [
        *("x.sum() / x.size", "x / two", "two * x", "x > two", "x**two", "x.clip(two)"),
        *("minidl.full((3,), two)", "minidl.arange(two)", "minidl.where(x > 1, x, two)"),
        *("minidl.pad(x, 1, constant_values=two)", "F.im2col(x, 2, padding=1, pad_value=two)"),
        *("F.leaky_relu(-x, two)", "F.elu(-x, two)", "F.softplus(x, two)"),
        "F.layer_norm(x, 3, eps=two)",
    ],
)
def test_a_subclass_of_int_or_float_is_a_number(text, two, gpu):
    def result():
        x = minidl.tensor([[[1.0, 2.0, 4.0]]])
        return eval(text, {"minidl": minidl, "F": F, "x": x, "two": two}).numpy()

    on_gpu = result()
    with minidl.use_backend("plain"):
        assert_allclose(on_gpu, result(), rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    "update",
    [
        "p.data -= 0.1 * p.grad",
        "p.data += p.grad[0]",
        "p.data *= 1 - p / 10",
        "p.data /= p.grad.sum()",
        "p.data[1:] -= p.grad[1:]",
        "p.data[...] = p.grad",
        "p.data = p.data - p.grad",
    ],
)
def test_an_update_by_hand_gives_the_cpus_result(update, gpu):
    def updated(device):
        p = minidl.tensor([1.0, 2.0, 3.0], requires_grad=True, device=device)
        (p * p).sum().backward()
        exec(update, {"p": p})
        assert (p.device, p.dtype, p.requires_grad) == (device, "float32", True)
        return p.tolist()

    assert updated("cuda") == pytest.approx(updated("cpu"))


@pytest.mark.usefixtures("both_orders")
@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ([0, 0, 1], (3, 4)),
        ([2, -1, 0, 2], (1, 4, 1)),
        (([0, 1, 0], [3, 3, -1]), (3,)),
        ((slice(None, None, -1), [[1, 1], [0, 1]]), (2, 2)),
        ([1, 1], ()),
    ],
)
def test_the_last_write_to_a_repeated_index_stays(key, shape, gpu, rng):
    x, wanted, values = minidl.zeros(3, 4), np.zeros((3, 4), "f4"), rng.random(shape, "f4")
    x[key] = wanted[key] = values
    assert_array_equal(x.numpy(), wanted)


@pytest.mark.usefixtures("both_orders")
def test_one_of_several_nans_is_the_maximum_and_takes_the_whole_gradient(gpu):
    x = minidl.tensor([[[np.inf, np.nan, np.nan, np.nan, 0]]], requires_grad=True)
    assert {x.argmax().item(), x.argmin().item()} <= {1, 2, 3}
    y = F.global_max_pool(x)
    y.sum().backward()
    grad = x.grad.numpy().ravel()
    assert np.isnan(y.item()) and sorted(grad[1:4]) == [0, 0, 1] and not grad[[0, 4]].any()
