"""Losses, dropout and batch normalisation on the inputs that frameworks get wrong."""

import numpy as np
import pytest

import minidl
from minidl.nn import functional as F


def test_cross_entropy_does_not_overflow(backend):
    logits = minidl.tensor([[-1000.0, 1000.0]], requires_grad=True)
    loss = F.cross_entropy(logits, [0])
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (2000, [[-1, 1]])


def test_a_class_that_is_ruled_out_costs_nothing(backend):
    logits = minidl.tensor([[0.0, -np.inf, 0.0]], requires_grad=True)
    loss = F.cross_entropy(logits, [0])
    loss.backward()
    assert loss.item() == F.nll_loss(F.log_softmax(logits), [0]).item() == pytest.approx(np.log(2))
    np.testing.assert_allclose(logits.grad.numpy(), [[-0.5, 0, 0.5]], atol=1e-6)
    assert F.cross_entropy(logits, [1]).item() == np.inf


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
class TestLabels:
    @pytest.mark.parametrize("label", [3, -1])
    def test_out_of_range(self, backend, loss, label):
        with pytest.raises(ValueError, match=f"label {label} .* 0 to 2"):
            loss(minidl.zeros(2, 3), minidl.tensor([0, label]))

    def test_wrong_shape_or_dtype(self, loss):
        with pytest.raises(ValueError, match=r"\(2, 3\).*\(2,\), got \(2, 1\)"):
            loss(minidl.zeros(2, 3), [[0], [1]])
        with pytest.raises(TypeError, match="integers, got float32"):
            loss(minidl.zeros(2, 3), [0.0, 1.0])
        with pytest.raises(ValueError, match=r"\(3,\), got \(2,\)"):
            loss(minidl.zeros(2, 3), [0, 1], [1.0, 2.0])

    @pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64"])
    def test_any_integer_dtype(self, loss, dtype):
        scores = minidl.randn(2, 300)
        assert loss(scores, np.array([1, 100], dtype)).item() == loss(scores, [1, 100]).item()

    def test_an_empty_batch(self, backend, loss):
        scores = minidl.zeros(0, 3, requires_grad=True)
        total = loss(scores, [], reduction="sum")
        total.backward()
        assert (total.item(), scores.grad.shape) == (0, (0, 3))


def test_probabilities_in_a_list_keep_the_precision_of_the_scores():
    logits, target = minidl.randn(1, 2, dtype="float64"), [[0.1, 0.9]]
    exact = F.cross_entropy(logits, np.array(target))
    assert F.cross_entropy(logits, target).item() == exact.item()


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits])
def test_losses_do_not_broadcast(loss):
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2,\)"):
        loss(minidl.zeros(2, 1), minidl.zeros(2))
    with pytest.raises(ValueError, match=r"reduction.*'average'"):
        loss(minidl.zeros(2), minidl.zeros(2), reduction="average")


@pytest.mark.parametrize("target", [-1, 2, np.nan])
def test_binary_targets_are_checked(target):
    with pytest.raises(ValueError, match=f"between 0 and 1, got {target}"):
        F.binary_cross_entropy_with_logits(minidl.zeros(2), [0.5, target])


def test_bytes_do_not_wrap_in_a_distance():
    a, b = minidl.tensor([0], "uint8"), minidl.tensor([200], "uint8")
    assert (F.l1_loss(a, b).item(), F.mse_loss(a, b).item()) == (200, 40000)


def test_dropout(backend):
    x = minidl.ones(100, 100, requires_grad=True)
    y = F.dropout(x, 0.75)
    y.sum().backward()
    assert np.unique(y.numpy()).tolist() == [0, 4]
    assert y.mean().item() == pytest.approx(1, abs=0.07)  # four standard deviations
    assert (x.grad == y).all()
    assert (F.dropout(x, 0.75) != y).any()
    minidl.manual_seed(0)
    assert (F.dropout(x, 0.75) == y).all()
    assert (F.dropout(x, 1) == 0).all()
    assert (F.dropout(x, 0.75, training=False) == 1).all()


def test_batch_norm_refuses_what_it_cannot_learn_from():
    mean, variance = minidl.zeros(3), minidl.ones(3)
    with pytest.raises(ValueError, match=r"more than one value.*\(1, 3\)"):
        F.batch_norm(minidl.ones(1, 3), mean, variance, training=True)
    with pytest.raises(TypeError, match="pass Tensors"):
        F.batch_norm(minidl.ones(2, 3), mean, np.ones(3), training=True)
    assert (mean.tolist(), variance.tolist()) == ([0, 0, 0], [1, 1, 1])


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_batch_norm_of_many_values_far_from_zero(backend, rng, data_format):
    exact = rng.normal(1000, 1, (200_000, 2)).astype("float32").astype("float64")
    x = exact[None] if data_format == "NHWC" else exact.T[None]
    mean, variance = minidl.zeros(2), minidl.ones(2)
    options = {"training": True, "momentum": 1, "data_format": data_format}
    F.batch_norm(minidl.tensor(x, "float32"), mean, variance, **options)
    np.testing.assert_allclose(mean.numpy(), exact.mean(0), rtol=1e-6)
    np.testing.assert_allclose(variance.numpy(), exact.var(0, ddof=1), rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"pos_weight": [2.0, 3.0]}, {"weight": [2.0, 0.0]}])
def test_a_certain_and_right_prediction_costs_nothing(backend, options):
    logits = minidl.tensor([-np.inf, np.inf], requires_grad=True)
    loss = F.binary_cross_entropy_with_logits(logits, [0, 1], **options)
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (0, [0, 0])


def test_an_infinite_loss_stays_unless_its_weight_is_zero():
    options = {"weight": [1.0, 0.0, 0.0], "reduction": "none"}
    losses = F.binary_cross_entropy_with_logits([np.inf, np.inf, np.nan], [0, 0, 0], **options)
    np.testing.assert_array_equal(losses.numpy(), [np.inf, 0, np.nan])
    assert F.nll_loss([[-np.inf, 0.0], [0.0, -2.0]], [0, 1], [0.0, 1.0]).item() == 2
