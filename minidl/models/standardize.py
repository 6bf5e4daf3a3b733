"""Preprocessing as a layer, so that it is saved and exported with the weights."""

from collections.abc import Sequence

import numpy as np

from minidl import nn
from minidl.data import Dataset
from minidl.functions import ones
from minidl.shapes import Shape
from minidl.tensor import Tensor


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
        self.mean, self.std = (
            ones(channels, 1, 1) * np.reshape(x, (-1, 1, 1)) for x in (mean, std)
        )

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
