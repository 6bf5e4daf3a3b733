"""Initial weights, results, `state_dict` keys and weight files, compared with PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import nn

pytestmark = pytest.mark.peers


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def both(torch, text):
    """The module that `text` builds, in minidl and in PyTorch."""
    theirs = text.replace("1D", "1d").replace("2D", "2d").replace("3D", "3d")
    return eval(text, dict(vars(nn))), eval(theirs, dict(vars(torch.nn)))


@pytest.mark.parametrize(
    "text",
    [
        "Linear(30, 400)",
        "Conv1D(6, 400, 5, bias=False)",
        "Conv2D(8, 400, (3, 2), groups=2)",
        "Conv3D(2, 400, 2)",
        "ConvTranspose2D(6, 400, 3, groups=2)",
        "BatchNorm2D(3)",
        "LayerNorm((2, 3))",
    ],
)
def test_initial_weights(torch, text):
    ours, theirs = (module.state_dict() for module in both(torch, text))
    assert list(ours) == list(theirs)
    for name in ours:
        a, b = ours[name].numpy(), theirs[name].numpy()
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        quantiles = [np.quantile(x, [0, 0.25, 0.5, 0.75, 1]) for x in (a, b)]
        assert_allclose(*quantiles, atol=0.2 * abs(b).max())
        assert_allclose(abs(a).max(), abs(b).max(), rtol=0.02)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("BatchNorm1D(3)", (5, 3)),
        ("BatchNorm1D(3, momentum=None)", (2, 3, 4)),
        ("BatchNorm2D(3, eps=0.1, momentum=0.3)", (2, 3, 4, 5)),
        ("BatchNorm2D(3, affine=False)", (1, 3, 4, 5)),
        ("BatchNorm2D(3, track_running_stats=False)", (2, 3, 4, 5)),
        ("LayerNorm(4)", (2, 3, 4)),
        ("LayerNorm((3, 4), eps=0.1, bias=False)", (2, 3, 4)),
        ("LayerNorm(4, elementwise_affine=False)", (2, 4)),
        ("Sequential(Linear(4, 5), GELU(), SiLU(), Softmax(1), Flatten())", (2, 3, 4)),
        ("Sequential(LeakyReLU(), GELU('tanh'), Tanh(), Sigmoid(), LogSoftmax(0))", (3, 4)),
    ],
)
def test_results_gradients_and_buffers(torch, rng, text, shape):
    ours, theirs = both(torch, text)
    ours.astype("float64"), theirs.double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    for step, training in enumerate([True, True, False, True, True, False]):
        if step == 4:  # a common way to freeze the statistics
            ours.track_running_stats = theirs.track_running_stats = False
        x = rng.normal(1, 2, shape)
        a, b = minidl.tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
        y, expected = ours.train(training)(a), theirs.train(training)(b)
        (y.sin().sum().backward(), expected.sin().sum().backward())
        assert_allclose(y, expected.detach(), atol=1e-10)
        for p, q in zip([a, *ours.parameters()], [b, *theirs.parameters()], strict=True):
            assert_allclose(p.grad, q.grad, atol=1e-9)
        for name, value in theirs.state_dict().items():
            assert_allclose(ours.state_dict()[name], value, atol=1e-10)


NETWORK = """Sequential(
    Sequential(Conv2D(2, 4, (3, 2), groups=2), BatchNorm2D(4), ReLU()), MaxPool2D(2),
    ConvTranspose2D(4, 3, 2), Flatten(), Linear(36, 5), LayerNorm(5))"""


def assert_same_predictions(torch, ours, theirs):
    x = torch.randn(3, 2, 6, 7)
    assert_allclose(ours.eval()(x.numpy()), theirs.eval()(x).detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_weights_come_from_torch(torch, tmp_path, dtype):
    from safetensors.torch import save_file

    ours, theirs = both(torch, NETWORK)
    theirs(torch.randn(4, 2, 6, 7))
    save_file(theirs.to(getattr(torch, dtype)).state_dict(), tmp_path / "w", {"format": "pt"})
    ours.load_state_dict(minidl.load(tmp_path / "w"))
    for name, value in theirs.float().state_dict().items():
        assert_array_equal(ours.state_dict()[name].numpy(), value.numpy(), strict=True)
    assert_same_predictions(torch, ours, theirs)


def test_weights_go_to_torch(torch, tmp_path):
    from safetensors.torch import load_file

    ours, theirs = both(torch, NETWORK)
    ours(minidl.randn(4, 2, 6, 7))
    minidl.save(ours.state_dict(), tmp_path / "w")
    theirs.load_state_dict(load_file(tmp_path / "w"))
    assert theirs[0][1].num_batches_tracked == 1
    assert_same_predictions(torch, ours, theirs)
