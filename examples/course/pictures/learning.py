"""The diagrams of what makes a network learn."""

import numpy as np

import minidl
from canvas import Canvas
from minidl import nn, optim
from minidl.nn import functional as F


def descent() -> Canvas:
    points = np.random.default_rng(0).normal(size=(200, 2))
    labels = np.sign(points[:, 1] - 2 * points[:, 0])
    w = nn.Parameter(minidl.tensor([1.0, 0.5], dtype="float64"))
    optimizer = optim.SGD([w], 0.2)
    c = Canvas(300, "Gradient descent turns a line until it parts two kinds of points")
    for step in range(11):
        loss = ((points @ w - labels) ** 2).mean()
        if step in (0, 2, 3, 10):
            centre = np.array([115 + 210 * (0, 2, 3, 10).index(step), 150])
            for point, label in zip(points[:80], labels, strict=False):
                c.dot(*(centre + 36 * point * [1, -1]), "orange" if label > 0 else "blue")
            normal = w.numpy() / np.linalg.norm(w.numpy()) * [1, -1]  # the picture's y points down
            c.line([centre + side * 98 * normal[::-1] * [1, -1] for side in (1, -1)], "ink")
            c.arrow(*centre, *(centre + 48 * normal).round(), "ink")
            c.text(centre[0], 28, f"step {step}: loss {loss.item():.2f}", style="bold")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    c.text(430, 276, "The arrow is the direction of w. On its side, the model says orange", "grey")
    return c


def activations() -> Canvas:
    c = Canvas(270, "ReLU, the sigmoid and tanh, each with its slope")
    x = minidl.tensor(np.linspace(-3, 3, 240), requires_grad=True)
    functions = {"ReLU": F.relu, "sigmoid": F.sigmoid, "tanh": minidl.tanh}
    for index, (name, function) in enumerate(functions.items()):
        y, centre = function(x), 160 + 275 * index
        (slope,) = minidl.grad(y.sum(), [x])
        for level in (-1, 0, 1):
            c.line(
                [(centre - 105, 160 - 60 * level), (centre + 105, 160 - 60 * level)], "grey", 0.4
            )
            c.text(centre - 112, 160 - 60 * level, str(level), "grey", "small right")
        c.rule(centre, 50, 225)
        for values, colour in [(slope, "orange"), (y, "blue")]:
            points = zip(centre + 35 * x.numpy(), 160 - 60 * values.numpy(), strict=True)
            c.line([point for point in points if point[1] > 48], colour)
        c.text(centre, 28, name, style="bold")
    c.text(250, 248, "the function, for x from -3 to 3", "blue")
    c.text(600, 248, "its slope", "orange")
    return c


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


def skip() -> Canvas:
    c = Canvas(250, "A residual block adds its input to its branch's result")
    boxes = ["x", "A", "ReLU", "B", "+", "ReLU"]
    for index, words in enumerate(boxes):
        left, is_branch = 35 + 140 * index, 1 <= index <= 3
        top = 140 if is_branch else 50
        c.box(left, top, 90, 50, "blue" if is_branch else "green")
        c.text(left + 45, top + 25, words, style="bold")
    for arrow in [(100, 106, 169, 160), (271, 165, 309, 165), (411, 165, 449, 165)]:
        c.arrow(*arrow, "blue")
    c.arrow(551, 160, 620, 106, "blue")
    c.arrow(131, 75, 589, 75, "green")
    c.arrow(691, 75, 729, 75, "green")
    c.text(360, 54, "the skip: x goes forward, and the gradient back, unchanged", "green")
    c.text(360, 216, "the branch: A and B are each a convolution and a BatchNorm", "blue")
    return c


def passes() -> Canvas:
    c = Canvas(230, "In evaluation, four trips through memory become one")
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


def assembly() -> Canvas:
    c = Canvas(290, "The network, with the chapter from which each part comes")
    x, parts = minidl.zeros(1, 1, 28, 28), []
    for channels in (8, 16):
        x = nn.Conv2D(x.shape[1], channels, 5)(x)
        parts.append(("conv", "chapters 3 and 5", str(x.shape[1:])))
        x = F.max_pool(x, 2)
        parts.append(("pool, relu", "chapter 6", str(x.shape[1:])))
    parts += [("dense", "chapter 8", "(10,)"), ("loss", "chapter 8", "()")]
    for index, (name, chapter, shape) in enumerate(parts):
        left = 20 + 140 * index
        c.box(left, 24, 118, 96, "blue")
        c.text(left + 59, 46, name, style="bold")
        c.text(left + 59, 73, shape)
        c.text(left + 59, 100, chapter, "grey", "small")
        if index:
            c.arrow(left - 20, 72, left - 2, 72, "blue")
    c.arrow(779, 126, 779, 194, "orange")
    c.box(440, 200, 398, 64, "orange")
    c.text(639, 221, "backpropagate", style="bold")
    c.text(639, 245, "chapter 7: a gradient for each weight", "grey", "small")
    c.arrow(434, 232, 344, 232, "orange")
    c.box(20, 200, 318, 64, "green")
    c.text(179, 221, "Adam", style="bold")
    c.text(179, 245, "chapter 11: new weights for the next batch", "grey", "small")
    c.arrow(79, 194, 79, 126, "green")
    return c
