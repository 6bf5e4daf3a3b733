"""Preprocessing as a layer, so that it is saved and exported with the weights."""

from collections.abc import Sequence

import numpy as np

from minidl import nn
from minidl.data import Dataset
from minidl.functions import ones, zeros
from minidl.shapes import Shape
from minidl.tensor import Tensor


class Standardize(nn.Layer):
    """`(x - mean) / std` for each channel of `(N, channels, H, W)`. Both are buffers."""

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self.mean, self.std = zeros(channels, 1, 1), ones(channels, 1, 1)

    def adapt(self, dataset: Dataset) -> None:
        """Take the mean and the deviation from a few thousand evenly spaced images."""
        wanted = max(2**21 // int(np.prod(dataset.input_shape)), 16)
        images = dataset.images[:: max(len(dataset) // wanted, 1)]
        if images.dtype == np.uint8:
            pixels = images.reshape(-1, self.channels) / 255
        else:
            pixels = np.moveaxis(images, 1, -1).reshape(-1, self.channels).astype(np.float64)
        std = pixels.std(axis=0)
        std[std < 1e-6] = 1  # a constant channel
        self.load_state_dict(
            {"mean": pixels.mean(axis=0)[:, None, None], "std": std[:, None, None]}
        )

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
