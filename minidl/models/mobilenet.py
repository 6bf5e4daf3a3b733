"""MobileNetV3-Small. Howard et al. (2019), "Searching for MobileNetV3"."""

import os
from collections.abc import Sequence

from minidl import nn
from minidl.core import Tensor
from minidl.models.pretrained import read_weights
from minidl.nn import functional as F
from minidl.nn.functional.checks import positive

# For each Block: its input, hidden and output channels, kernel size, stride and squeezed channels
STAGES = [
    [(16, 72, 24, 3, 2, 0), (24, 88, 24, 3, 1, 0)],
    [(24, 96, 40, 5, 2, 24), (40, 240, 40, 5, 1, 64), (40, 240, 40, 5, 1, 64)],
    [(40, 120, 48, 5, 1, 32), (48, 144, 48, 5, 1, 40)],
    [(48, 288, 96, 5, 2, 72), (96, 576, 96, 5, 1, 144), (96, 576, 96, 5, 1, 144)],
]


def mobilenetv3_small(
    num_classes: int = 1000, weights: str | os.PathLike[str] | None = None
) -> "MobileNet":
    """MobileNetV3-Small, from colour images `(N, 3, H, W)` to scores `(N, num_classes)`.

    `weights` and the pixels are as for `resnet18`. The keys are timm's, as in
    "timm/mobilenetv3_small_100.lamb_in1k", and the last layer is `classifier`.
    """
    model = MobileNet(positive("mobilenetv3_small", "num_classes", num_classes))
    if weights is not None:
        read_weights(weights).load_into(model, model.classifier)
    return model


class MobileNet(nn.Module):
    """A stem, six stages, and two dense layers on the channels' means."""

    def __init__(self, num_classes: int) -> None:
        self.conv_stem, self.bn1 = _conv(3, 16, 3, stride=2), nn.BatchNorm2D(16)
        stages = [[Block(*sizes) for sizes in stage] for stage in STAGES]
        self.blocks: list[Sequence[nn.Module]] = [[FirstBlock()], *stages, [LastBlock()]]
        self.conv_head, self.classifier = nn.Conv2D(576, 1024, 1), nn.Linear(1024, num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        """The last stage's result, `(N, 576, H / 32, W / 32)`."""
        x = F.hardswish(self.bn1(self.conv_stem(x)))
        for stage in self.blocks:
            for block in stage:
                x = block(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        means = self.forward_features(x).mean((2, 3), keepdims=True)  # (N, 576, 1, 1)
        scores: Tensor = self.classifier(F.hardswish(self.conv_head(means)).flatten(1))
        return scores


class Block(nn.Module):
    """Widens to `hidden` channels, filters each by itself (depthwise), and narrows again."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, kernel: int, stride: int, squeezed: int
    ) -> None:
        self.conv_pw, self.bn1 = _conv(inputs, hidden), nn.BatchNorm2D(hidden)
        self.conv_dw = _conv(hidden, hidden, kernel, stride, groups=hidden)
        self.bn2 = nn.BatchNorm2D(hidden)
        self.se = SqueezeExcite(hidden, squeezed) if squeezed else nn.Identity()
        self.conv_pwl, self.bn3 = _conv(hidden, outputs), nn.BatchNorm2D(outputs)
        self.activation = nn.Hardswish() if squeezed else nn.ReLU()  # the early ones are plainer

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.bn1(self.conv_pw(x)))
        y = self.activation(self.bn2(self.conv_dw(y)))
        narrow: Tensor = self.bn3(self.conv_pwl(self.se(y)))
        return x + narrow if x.shape == narrow.shape else narrow


class FirstBlock(nn.Module):
    """A Block that does not widen."""

    def __init__(self) -> None:
        self.conv_dw, self.bn1 = _conv(16, 16, 3, stride=2, groups=16), nn.BatchNorm2D(16)
        self.se = SqueezeExcite(16, 8)
        self.conv_pw, self.bn2 = _conv(16, 16), nn.BatchNorm2D(16)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv_pw(self.se(F.relu(self.bn1(self.conv_dw(x))))))
        return y


class LastBlock(nn.Module):
    """A Block that only widens."""

    def __init__(self) -> None:
        self.conv, self.bn1 = _conv(96, 576), nn.BatchNorm2D(576)

    def forward(self, x: Tensor) -> Tensor:
        return F.hardswish(self.bn1(self.conv(x)))


class SqueezeExcite(nn.Module):
    """Scales each channel by a factor from 0 to 1, which it computes from all channels' means."""

    def __init__(self, channels: int, squeezed: int) -> None:
        self.conv_reduce = nn.Conv2D(channels, squeezed, 1)
        self.conv_expand = nn.Conv2D(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        summary = F.relu(self.conv_reduce(x.mean((2, 3), keepdims=True)))
        return x * F.hardsigmoid(self.conv_expand(summary))


def _conv(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> nn.Conv2D:
    return nn.Conv2D(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
