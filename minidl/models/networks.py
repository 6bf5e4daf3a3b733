"""The small classifiers, and Standardize, with which each of them begins.

They fit themselves to the images' size and channels, and to the number of classes.
"""

from collections.abc import Sequence

import numpy as np

from minidl import nn
from minidl.core import Shape, Tensor
from minidl.core.functions import ones
from minidl.data import Dataset

LARGEST_MAP = 8  # feature maps are halved until they are this small, before they are flattened


class Standardize(nn.Layer):
    """`(x - mean) / std` for each channel of `(N, channels, H, W)`. Both are buffers.

    Give `mean` and `std`, one number or one for each channel, or take them from data with `adapt`.
    """

    def __init__(
        self, channels: int, mean: float | Sequence[float] = 0, std: float | Sequence[float] = 1
    ) -> None:
        if not ({np.size(mean), np.size(std)} <= {1, channels} and np.min(std) > 0):
            raise ValueError(
                f"Standardize: mean and a positive std are 1 or {channels} numbers, "
                f"got {mean} and {std}"
            )
        self.channels = channels
        self.mean = ones(channels, 1, 1) * np.reshape(mean, (-1, 1, 1))
        self.std = ones(channels, 1, 1) * np.reshape(std, (-1, 1, 1))

    def adapt(self, dataset: Dataset) -> None:
        """Take the mean and the deviation from a few thousand evenly spaced images."""
        wanted = max(2**21 // int(np.prod(dataset.input_shape)), 16)
        images = dataset.images[:: max(len(dataset) // wanted, 1)]
        if images.dtype == np.uint8:
            pixels = images.reshape(-1, self.channels) / 255
        else:
            pixels = np.moveaxis(images, 1, -1).reshape(-1, self.channels).astype(np.float64)
        mean, std = pixels.mean(axis=0), pixels.std(axis=0)
        std[std < 1e-6] = 1  # a constant channel
        self.load_state_dict({"mean": mean[:, None, None], "std": std[:, None, None]})

    def forward(self, x: Tensor) -> Tensor:
        self.output_shape(x.shape)
        return (x - self.mean) / self.std

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        if len(input_shape) != 4 or input_shape[1] != self.channels:
            raise ValueError(
                f"this model takes images of shape (N, {self.channels}, H, W), "
                f"got {tuple(input_shape)}"
            )
        return tuple(input_shape)


class _Stack:
    """A Sequential under construction, which knows the shape that it has reached."""

    def __init__(self, input_shape: Shape) -> None:
        self.model = nn.Sequential()
        self.shape = (1, *input_shape)
        self.add(Standardize(input_shape[0]))

    def add(self, *layers: nn.Layer) -> None:
        for layer in layers:
            self.model.append(layer)
            self.shape = layer.output_shape(self.shape)

    def conv(self, filters: int, kernel: int, same: bool = False, bias: bool = True) -> None:
        """A convolution. It pads a map that would otherwise lose too much of itself."""
        padding = "same" if same or min(self.shape[2:]) < 2 * kernel else 0
        self.add(nn.Conv2D(self.shape[1], filters, kernel, padding=padding, bias=bias))

    def pool(self) -> None:
        self.add(nn.MaxPool2D([min(2, size) for size in self.shape[2:]]))

    def normalize(self) -> None:
        self.add(nn.BatchNorm2D(self.shape[1]), nn.ReLU())

    def head(self, hidden: Sequence[int], classes: int, normalize: bool = False) -> nn.Sequential:
        """The whole model: as many further stages as large images need, and the dense layers."""
        while max(self.shape[2:]) > LARGEST_MAP:
            self.conv(self.shape[1], 3, same=True, bias=False)
            self.pool()
            self.normalize()
        self.add(nn.Flatten())
        for features in hidden:
            self.add(nn.Linear(self.shape[1], features))
            self.add(*[nn.BatchNorm1D(features)] if normalize else [], nn.ReLU())
        return self.model.append(nn.Linear(self.shape[1], classes))


def small(input_shape: Shape, classes: int) -> nn.Sequential:
    """Two 5x5 convolutions. Pooling comes first, so BatchNorm and ReLU have a quarter to do."""
    stack = _Stack(input_shape)
    for filters in (16, 32):
        stack.conv(filters, 5)
        stack.pool()
        stack.normalize()
    return stack.head([128], classes)


def lenet(input_shape: Shape, classes: int) -> nn.Sequential:
    """The layout of LeNet-5 (LeCun et al., 1998), with ReLU and max pooling."""
    stack = _Stack(input_shape)
    for filters in (6, 16):
        stack.conv(filters, 5, same=filters == 6)
        stack.add(nn.ReLU())
        stack.pool()
    return stack.head([120, 84], classes)


def deep(input_shape: Shape, classes: int) -> nn.Sequential:
    """Two pairs of 3x3 convolutions, with BatchNorm throughout."""
    stack = _Stack(input_shape)
    for filters in (32, 64):
        stack.conv(filters, 3, bias=False)
        stack.normalize()
        stack.conv(filters, 3, bias=False)
        stack.pool()
        stack.normalize()
    return stack.head([128], classes, normalize=True)
