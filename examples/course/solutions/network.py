"""Solution 14: a whole network, in NumPy alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Array = np.ndarray


@dataclass(eq=False)
class Value:
    """An array, the values that it was made from, and the way from its gradient to theirs."""

    data: Array
    inputs: Sequence["Value"] = ()
    vjp: Callable[[Array], Sequence[Array]] = lambda grad: []


def relu(x: Value) -> Value:
    """The pattern for every op: compute the result, and say how its gradient goes back."""
    return Value(np.maximum(x.data, 0), [x], lambda grad: [grad * (x.data > 0)])


def backpropagate(loss: Value, grad: Array) -> dict[Value, Array]:
    """The gradient of each value, given `grad`, that of `loss`. From chapter 7."""
    order: list[Value] = []  # each value after its inputs
    seen: set[Value] = set()

    def visit(value: Value) -> None:
        if value not in seen:
            seen.add(value)
            for source in value.inputs:
                visit(source)
            order.append(value)

    visit(loss)
    grads = {loss: grad}
    for value in reversed(order):
        for source, contribution in zip(value.inputs, value.vjp(grads[value]), strict=True):
            grads[source] = grads.get(source, 0) + contribution
    return grads


def im2col(x: Array, size: int, stride: int) -> Array:
    """`(N, C, H, W)` to `(N, C, size * size, oH, oW)`, without padding. From chapter 3."""
    oH, oW = ((side - size) // stride + 1 for side in x.shape[2:])
    seen = [x[:, :, i::stride, j::stride][:, :, :oH, :oW] for i, j in np.ndindex(size, size)]
    return np.stack(seen, axis=2)


def col2im(cols: Array, shape: tuple[int, ...], size: int, stride: int) -> Array:
    """`(N, C, size * size, oH, oW)` to an array of `shape`, `(N, C, H, W)`. From chapter 5."""
    x, (oH, oW) = np.zeros(shape, cols.dtype), cols.shape[3:]
    for i, j in np.ndindex(size, size):
        x[:, :, i::stride, j::stride][:, :, :oH, :oW] += cols[:, :, i * size + j]
    return x


def conv(x: Value, weight: Value, bias: Value) -> Value:
    """`(N, C, H, W)` with `(F, C, k, k)` and `(F,)`, at stride 1. From chapters 3 and 5."""
    size = weight.data.shape[-1]
    windows = im2col(x.data, size, 1)
    N, _, _, oH, oW = windows.shape
    cols = windows.reshape(N, -1, oH * oW)  # (N, C*k*k, L)
    filters = weight.data.reshape(len(weight.data), -1)  # (F, C*k*k)

    def vjp(grad: Array) -> list[Array]:
        grad = grad.reshape(N, -1, oH * oW)  # (N, F, L)
        grad_x = col2im((filters.T @ grad).reshape(windows.shape), x.data.shape, size, 1)
        grad_weight = (grad @ cols.transpose(0, 2, 1)).sum(axis=0).reshape(weight.data.shape)
        return [grad_x, grad_weight, grad.sum(axis=(0, 2))]

    y = filters @ cols + bias.data[:, None]
    return Value(y.reshape(N, -1, oH, oW), [x, weight, bias], vjp)


def max_pool(x: Value) -> Value:
    """The maximum of each 2x2 window, at stride 2. From chapter 6."""
    cols = im2col(x.data, 2, 2)
    is_argmax = cols.argmax(axis=2, keepdims=True) == np.arange(4)[:, None, None]

    def vjp(grad: Array) -> list[Array]:
        return [col2im(is_argmax * grad[:, :, None], x.data.shape, 2, 2)]

    return Value(cols.max(axis=2), [x], vjp)


def dense(x: Value, weight: Value, bias: Value) -> Value:
    """Flatten each sample, then `x @ weight.T + bias`. `weight` is `(F, K)`. From chapter 8."""
    rows = x.data.reshape(len(x.data), -1)

    def vjp(grad: Array) -> list[Array]:
        return [(grad @ weight.data).reshape(x.data.shape), grad.T @ rows, grad.sum(axis=0)]

    return Value(rows @ weight.data.T + bias.data, [x, weight, bias], vjp)


def cross_entropy(logits: Value, labels: Array) -> Value:
    """The mean loss of `(N, classes)` logits, for `(N,)` class numbers. From chapter 8."""
    shifted = logits.data - logits.data.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    one_hot = np.eye(log_p.shape[1], dtype=log_p.dtype)[labels]
    loss = -(one_hot * log_p).sum() / len(labels)
    return Value(loss, [logits], lambda grad: [grad * (np.exp(log_p) - one_hot) / len(labels)])


def forward(images: Array, weights: list[Value]) -> Value:
    """The logits: `conv`, `max_pool` and `relu` for each weight and bias, `dense` for the last."""
    x = Value(images)
    for index in range(0, len(weights) - 2, 2):
        x = relu(max_pool(conv(x, weights[index], weights[index + 1])))
    return dense(x, weights[-2], weights[-1])


class Network:
    """`weights` is `[w0, b0, w1, b1, ...]`: any number of convolutions, then a dense layer."""

    def __init__(self, weights: list[Array], lr: float) -> None:
        self.weights, self.lr = weights, lr
        self.m = [np.zeros_like(weight) for weight in weights]
        self.v = [np.zeros_like(weight) for weight in weights]
        self.t = 0

    def logits(self, images: Array) -> Array:
        """`(N, C, H, W)` to `(N, classes)`."""
        return forward(images, [Value(weight) for weight in self.weights]).data

    def gradients(self, images: Array, labels: Array) -> list[Array]:
        """The gradient of the batch's loss for each of the weights."""
        leaves = [Value(weight) for weight in self.weights]
        loss = cross_entropy(forward(images, leaves), labels)
        grads = backpropagate(loss, np.ones_like(loss.data))
        return [grads[leaf] for leaf in leaves]

    def step(self, images: Array, labels: Array) -> None:
        """One step of Adam, with betas of 0.9 and 0.999 and an eps of 1e-8. From chapter 11."""
        self.t += 1
        grads = self.gradients(images, labels)
        for weight, grad, m, v in zip(self.weights, grads, self.m, self.v, strict=True):
            m[...] = 0.9 * m + 0.1 * grad
            v[...] = 0.999 * v + 0.001 * grad**2
            m_hat, v_hat = m / (1 - 0.9**self.t), v / (1 - 0.999**self.t)
            weight -= self.lr * m_hat / (np.sqrt(v_hat) + 1e-8)
