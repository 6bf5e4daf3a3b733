"""ResNet-18. He et al. (2016), "Deep residual learning for image recognition"."""

import os

from minidl import nn
from minidl.core import Tensor
from minidl.models.pretrained import read_weights
from minidl.nn import functional as F
from minidl.nn.functional.checks import positive


def resnet18(num_classes: int = 1000, weights: str | os.PathLike[str] | None = None) -> "ResNet":
    """ResNet-18, from colour images `(N, 3, H, W)` to scores `(N, num_classes)`.

    `weights` is a safetensors file with timm's and torchvision's keys, a run's folder, or a name on
    Hugging Face, such as "timm/resnet18.a1_in1k". For another number of classes, the last layer,
    `fc`, starts anew. ImageNet's weights expect `(pixels - mean) / std`, with pixels from 0 to 1,
    the mean (0.485, 0.456, 0.406) and the std (0.229, 0.224, 0.225). Call `eval()` to predict.
    """
    model = ResNet(positive("resnet18", "num_classes", num_classes))
    if weights is not None:
        read_weights(weights).load_into(model, model.fc)
    return model


class ResNet(nn.Module):
    """A stem, four stages of two blocks each, and a dense layer, `fc`, on the channels' means."""

    def __init__(self, num_classes: int) -> None:
        self.conv1, self.bn1 = _conv(3, 64, 7, stride=2), nn.BatchNorm2D(64)
        self.layer1 = nn.Sequential(Block(64, 64, stride=1), Block(64, 64, stride=1))
        self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128, stride=1))
        self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256, stride=1))
        self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512, stride=1))
        self.fc = nn.Linear(512, num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        """The last stage's result, `(N, 512, H / 32, W / 32)`."""
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        features: Tensor = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return features

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.forward_features(x).mean((2, 3)))  # type: ignore[no-any-return]


class Block(nn.Module):
    """Two convolutions, whose result is added to their input."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2D(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3, 1), nn.BatchNorm2D(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            shortcut = _conv(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2D(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


def _conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2D:
    layer = nn.Conv2D(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
