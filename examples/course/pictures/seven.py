"""The diagrams of the digit that the course follows."""

import numpy as np

import minidl
from canvas import Canvas
from minidl import course
from minidl.nn import functional as F


def digit() -> Canvas:
    pixels = course.digit().numpy()[0, 0]
    top, left, rows, columns = 6, 14, 7, 10
    c = Canvas(320, "The digit that this course follows, and the numbers in one part of it")
    c.text(166, 28, "28 by 28 pixels, with the label 7")
    c.image(40, 48, pixels, 9)
    c.box(40 + 9 * left, 48 + 9 * top, 9 * columns, 9 * rows, "orange", filled=False)
    c.arrow(266, 134, 366, 134, "orange")
    part = pixels[top : top + rows, left : left + columns].round(1)
    colours = np.where(part > 0, "orange", "grey")
    c.grid(376, 48, part, "the numbers in the frame, rounded", colours.item, (44, 36))
    return c


def fields() -> Canvas:
    c = Canvas(310, "One number of each layer, and the square of our digit that it depends on")
    model, size = course.cnn(trained=False), 8
    layers = {"first convolution": (1, 4, 10), "pool": (2, 2, 5), "second convolution": (4, 1, 3)}
    for index, (name, (depth, row, column)) in enumerate(layers.items()):
        # Whichever pixel is lit, the number changes only if it lies in the field.
        lit = minidl.eye(784).reshape(784, 1, 28, 28)
        probes = minidl.concatenate([0 * lit[:1], 100 * lit, -100 * lit])
        numbers = model[:depth](probes).numpy()[:, :, row, column]
        matters = (abs(numbers[1:] - numbers[0]) > 1e-4).reshape(2, 28, 28, -1).any(axis=(0, 3))
        (top, left), (bottom, _) = np.argwhere(matters)[[0, -1]]
        side, x = bottom - top + 1, 40 + 278 * index
        c.text(x + 14 * size, 30, f"{name}: {side} by {side}", style="bold")
        c.image(x, 56, course.digit().numpy()[0, 0], size)
        c.box(x + size * left, 56 + size * top, size * side, size * side, "orange", filled=False)
    return c


def scores() -> Canvas:
    c = Canvas(330, "The probabilities of our digit, and the gradient of its logits")
    for label in range(10):
        c.text(281 + 58 * label, 28, str(label), style="bold")
    for index, title in enumerate(["Before training", "After training"]):
        logits, top = course.cnn(trained=bool(index))(course.digit()), 70 + 134 * index
        loss = F.cross_entropy(logits, [7])
        rows = minidl.concatenate([F.softmax(logits, 1), *minidl.grad(loss, [logits])])
        c.text(30, top - 16, f"{title}: loss {loss.item():.3f}", style="bold left")
        numbers = rows.numpy().round(2) + 0.0  # adding zero turns -0 into 0
        c.grid(252, top, numbers, "", lambda _, k: "green" if k == 7 else "ink", (58, 44))
        c.text(240, top + 22, "probability", style="right")
        c.text(240, top + 66, "gradient of the logit", style="right")
    return c
