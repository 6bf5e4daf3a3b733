"""The pictures of chapters 7 to 12."""

import numpy as np

import minidl
from canvas import Canvas
from minidl import nn, optim
from minidl.nn import functional as F


def order() -> Canvas:
    x = minidl.tensor(1.0, requires_grad=True)
    a = 2 * x
    b = 3 * a
    grads = minidl.grad(a + b, [x, a, b])
    c = Canvas(250, "a is used by b and by the loss, so it must wait for both")
    boxes = ["x", "a = 2 * x", "b = 3 * a", "loss = a + b"]
    for index, (words, grad) in enumerate(zip(boxes, [*grads, 1], strict=True)):
        left, top = 30 + 215 * index, 150 if index == 2 else 50
        c.box(left, top, 155, 70, "orange" if index == 1 else "blue")
        c.text(left + 77, top + 22, words, style="bold")
        c.text(left + 77, top + 48, f"gradient {grad:g}")
    for line in [
        (669, 85, 406, 85),
        (710, 126, 621, 185),
        (454, 185, 365, 126),
        (239, 85, 191, 85),
    ]:
        c.arrow(*line, "orange")
    for x0, y0, words in [
        (537, 68, "1 arrives early"),
        (690, 168, "1"),
        (335, 172, "3 arrives late"),
    ]:
        c.text(x0, y0, words, "orange")
    c.text(215, 68, f"{grads[0]:g}", "orange")
    return c


def softmax() -> Canvas:
    logits, one_hot = minidl.tensor([[2.0, 1.0, -1.0]], requires_grad=True), [[0.0, 1.0, 0.0]]
    (grad,) = minidl.grad(F.cross_entropy(logits, [1]), [logits])
    c = Canvas(170, "The gradient of the logits is the softmax minus the one-hot label")
    grids = {"logits": logits, "softmax": F.softmax(logits, 1), "one-hot label": one_hot}
    for index, (title, values) in enumerate({**grids, "gradient": grad}.items()):
        numbers = minidl.tensor(values).numpy().round(2)
        c.grid(
            30 + 212 * index,
            60,
            numbers,
            title,
            lambda _, k: "green" if k == 1 else "ink",
            (54, 40),
        )
    c.arrow(200, 80, 234, 80)
    c.text(429, 80, "\N{MINUS SIGN}", style="bold")
    c.text(641, 80, "=", style="bold")
    c.text(
        430, 138, "A step against the gradient raises the true class and lowers the others", "grey"
    )
    return c


def depth() -> Canvas:
    c = Canvas(340, "Only Kaiming's scale keeps the size of the signal through ten ReLU layers")
    for power in (8, 4, 0, -4, -8):
        c.line([(90, 160 - 15 * power), (640, 160 - 15 * power)], "grey", 0.4)
        c.text(80, 160 - 15 * power, f"{10.0**power:g}", "grey", "small right")
    scales = {"1": (1, "orange"), "Kaiming's, 0.14": (0.02**0.5, "green"), "0.03": (0.03, "blue")}
    for name, (std, colour) in scales.items():
        rng = np.random.default_rng(0)
        x, points = minidl.tensor(rng.normal(size=(64, 100))), []
        for layer in range(11):
            points.append((90 + 55 * layer, 160 - 15 * np.log10((x * x).mean().sqrt().item())))
            x = F.relu(x @ rng.normal(0, std, (100, 100)))
        c.line(points, colour)
        c.text(652, round(points[-1][1]), f"weights' std {name}", colour, "left")
    c.text(365, 314, "The signal's root mean square, from the input to layer 10", "grey")
    return c


def normalise() -> Canvas:
    x = minidl.tensor([[1.0, 100.0], [2.0, 300.0], [6.0, 200.0]])
    c = Canvas(230, "BatchNorm centres each channel over the batch, and divides by its deviation")
    steps = {"x: a sample in each row": x, "minus the column's mean": x - x.mean(0)}
    steps["over the column's deviation"] = nn.BatchNorm1D(2)(x)
    for index, (title, values) in enumerate(steps.items()):
        numbers = values.numpy().round(2) + 0.0
        c.grid(80 + 280 * index, 64, numbers, title, lambda _, k: ["blue", "green"][k], (70, 42))
        if index:
            c.arrow(280 * index - 40, 127, 280 * index + 60, 127)
    return c


def valley() -> Canvas:
    c = Canvas(300, "Thirty steps of three optimisers in a narrow valley")
    makers = {
        "gradient descent": (lambda w: optim.SGD(w, 0.035), "blue"),
        "with momentum": (lambda w: optim.SGD(w, 0.035, momentum=0.6), "orange"),
        "Adam": (lambda w: optim.Adam(w, 0.2), "green"),
    }
    for radius in (1, 2, 3, 4):
        turn = np.linspace(0, 2 * np.pi, 61)
        c.line(
            zip(600 + 60 * radius * np.cos(turn), 130 + 8.5 * radius * np.sin(turn), strict=True),
            "grey",
            0.4,
        )
    for index, (name, (make, colour)) in enumerate(makers.items()):
        w = nn.Parameter(minidl.tensor([-4.0, 0.6], dtype="float64"))
        optimizer, points = make([w]), []
        for _ in range(31):
            points.append((600 + 135 * w[0].item(), 130 - 135 * w[1].item()))
            optimizer.zero_grad()
            ((w[0] ** 2 + 50 * w[1] ** 2) / 2).backward()
            optimizer.step()
        c.line(points, colour)
        c.text(200 + 230 * index, 272, name, colour, "bold")
    c.text(600, 82, "the minimum is at the rings' centre", "grey", "small")
    return c


def passes() -> Canvas:
    c = Canvas(230, "In inference, four passes over memory become one")
    rows = {"op by op": ["convolution", "bias", "BatchNorm", "ReLU"]}
    rows["planned"] = ["convolution with scaled weights, a shifted bias and ReLU"]
    for row, (title, steps) in enumerate(rows.items()):
        top, width = 36 + 106 * row, 720 // len(steps)
        c.text(30, top + 26, title, style="bold left")
        for index, step in enumerate(steps):
            c.box(140 + width * index, top, width - 40, 52, ["blue", "green"][row])
            c.text(120 + width * index + width / 2, top + 26, step)
            if index:
                c.arrow(104 + width * index, top + 26, 136 + width * index, top + 26)
    c.text(
        480, 114, "Each arrow writes the whole result to memory, and reads it back", "grey", "small"
    )
    return c
