"""Random networks: every op that the planner knows, and some that it does not, wired at random."""

import numpy as np

import minidl
from minidl import nn
from minidl.nn import functional as F


class Gain(nn.Module):
    def __init__(self, shape):
        self.gain = nn.Parameter(minidl.ones(shape))

    def forward(self, x):
        return self.gain * x - self.gain


class RandomNetwork(nn.Module):
    """Most steps take the last value, and some branch off earlier. Several values are returned."""

    def __init__(self, seed, small=False):
        self.layers, self._steps = [], []
        rng = np.random.default_rng(seed)
        rank = rng.choice([1, 2, 2, 2, 2, 3])
        widths = [1, 2, 3] if small else [1, 3, 6, 16, 19, 32, 40, 70]
        batch = rng.choice([2, 3] if small else [1, 2, 3, 7, 18])
        size = rng.integers(3, 6 if small or rank == 3 else 13, rank)
        self.input_shape = int(batch), int(rng.choice(widths[:4])), *size.tolist()
        values = [minidl.zeros(self.input_shape)]
        while len(values) < (6 if small else 11):
            step = self._random_step(rng, values, lambda: int(rng.choice(widths)))
            try:
                with minidl.no_grad(), minidl.use_backend("numpy"):
                    y = step[0](self, *[values[index] for index in step[1]])
            except ValueError:  # no window fits, or BatchNorm has one value
                continue
            if y.size < 60_000:
                self._steps.append(step)
                values.append(y)
        used = {index for _, inputs in self._steps for index in inputs}
        ends = [i for i in range(1, len(values)) if i not in used and rng.random() < 0.8]
        others = {int(rng.integers(1, 2 * len(values)))} & {*range(len(values))}
        self._returned = sorted({len(values) - 1, *ends, *others})
        for parameter in self.parameters():
            parameter.data += rng.normal(0, 0.1, parameter.shape).astype("f4")
            parameter.requires_grad = rng.random() < 0.85
        for layer in self.layers:
            layer.train(bool(rng.random() < 0.75))

    def _random_step(self, rng, values, width):
        last = int(rng.integers(len(values))) if rng.random() < 0.15 else len(values) - 1
        x = values[last]
        rank, channels = x.ndim - 2, x.shape[1]

        def layer(module, times=1):
            self.layers.append(module)
            index = len(self.layers) - 1
            if times == 2:
                return lambda self, x: self.layers[index](F.relu(self.layers[index](x))), [last]
            return lambda self, x: self.layers[index](x), [last]

        def function(f, *others):
            return lambda self, *inputs: f(*inputs), [last, *others]

        alike = [i for i, value in enumerate(values) if value.shape == x.shape]
        kinds = ["relu", "relu", "add", "norm", "tanh", "dropout", "concatenate", "smooth", "group"]
        kinds += ["shared", "gate", "gain", "slice"]
        kinds += ["linear"] * 3 + ["unflatten"] if rank == 0 else ["conv"] * 5 + ["max"] * 3
        kinds += ["average", "up", "up", "transposed", "flatten", "mean", "twice"] if rank else []
        kernel, stride = rng.integers(1, 5, rank).tolist(), int(rng.choice([1, 1, 1, 2, 3]))
        padding, bias = [0, "same", 1][rng.integers(3)], bool(rng.random() < 0.7)
        match rng.choice(kinds):
            case "conv":
                groups = int(rng.choice([1, 1, 1, 1, channels, 2 - channels % 2]))
                filters = width() if groups == 1 else groups * int(rng.integers(1, 3))
                options = kernel, stride, padding, int(rng.choice([1, 1, 1, 2])), groups, bias
                return layer(getattr(nn, f"Conv{rank}D")(channels, filters, *options))
            case "twice":
                return layer(getattr(nn, f"Conv{rank}D")(channels, channels, 3, padding=1), 2)
            case "transposed":
                kind = getattr(nn, f"ConvTranspose{rank}D")
                return layer(kind(channels, width(), kernel, stride, padding, bias=bias))
            case "linear":
                return layer(nn.Linear(channels, width(), bias))
            case "norm" if rank < 3 and x.size > 8 * channels:
                return layer(
                    (nn.BatchNorm2D if rank == 2 else nn.BatchNorm1D)(channels, affine=bias)
                )
            case "group" if x[0].size > 8 * channels:
                return layer(
                    nn.GroupNorm(int(rng.choice([1, channels, 2 - channels % 2])), channels)
                )
            case "smooth":
                return function([F.gelu, F.silu, F.elu, F.softplus, F.leaky_relu][rng.integers(5)])
            case "max" if bias:
                return function(lambda x: F.max_pool(x, 2))
            case "max":
                return function(
                    lambda x: F.max_pool(x, kernel, stride, padding, ceil_mode=stride > 1)
                )
            case "average" if not bias:
                return function(lambda x: F.adaptive_avg_pool(x, stride))
            case "average":
                return function(lambda x: F.avg_pool(x, kernel, stride, padding))
            case "up":
                return function(lambda x: F.interpolate(x, scale_factor=max(stride, 2)))
            case "flatten":
                return function(lambda x: x.flatten(1))
            case "unflatten":
                return function(lambda x: x.reshape(len(x), 2, -1, 1))
            case "mean":
                return function(F.global_avg_pool)
            case "add":
                return function(lambda x, other: x + other, int(rng.choice(alike)))
            case "concatenate":
                return function(lambda *parts: minidl.concatenate(parts, 1), int(rng.choice(alike)))
            case "shared" if self.layers:  # which raises a ValueError unless its shape fits
                index = int(rng.integers(len(self.layers)))
                return lambda self, x: self.layers[index](x), [last]
            case "gate":
                axes = [(1,), tuple(range(2, x.ndim))][int(bias)]
                return function(lambda x: x * F.sigmoid(x.mean(axes, keepdims=True)) - x / 3)
            case "gain":
                return layer(Gain([(channels, *[1] * rank), x.shape[2:], ()][stride - 1]))
            case "slice":
                return function(lambda x: x[:, channels // 3 :])
            case "tanh":
                return function(F.tanh)
            case "dropout":
                return function(lambda x: F.dropout(x, 0.2))
        return function(F.relu)

    def forward(self, x):
        values = [x]
        for step, inputs in self._steps:
            values.append(step(self, *[values[index] for index in inputs]))
        return [values[index] for index in self._returned]
