"""ResNet-18 as the command uses it: behind the preprocessing that ImageNet's weights expect."""

import os

from minidl import nn
from minidl.core.shapes import Shape
from minidl.core.tensor import Tensor
from minidl.models.networks import Standardize
from minidl.models.resnet import resnet18
from minidl.nn import functional as F

IMAGENET_SHAPE = 3, 224, 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SMALLEST_SIDE = 64  # the network halves an image five times


class AsPhotograph(nn.Module):
    """Gives grey images `(N, 1, H, W)` three channels, and enlarges tiny ones."""

    def forward(self, x: Tensor) -> Tensor:
        if (side := min(x.shape[2:])) < SMALLEST_SIDE:
            size = [length * SMALLEST_SIDE // side for length in x.shape[2:]]
            x = F.interpolate(x, size, mode="bilinear")
        return x.broadcast_to(len(x), 3, *x.shape[2:]) if x.shape[1] == 1 else x


def resnet_classifier(
    input_shape: Shape, classes: int, weights: str | os.PathLike[str] | None = None
) -> nn.Sequential:
    """From images `(N, *input_shape)`, from 0 to 1, to scores `(N, classes)`."""
    if input_shape[0] not in (1, 3):
        raise ValueError(f"resnet18 takes grey or RGB images, but these are {input_shape}")
    standardize = Standardize(3, IMAGENET_MEAN, IMAGENET_STD)
    return nn.Sequential(AsPhotograph(), standardize, resnet18(classes, weights))
