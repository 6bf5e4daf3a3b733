"""A small residual network on Fashion-MNIST."""

from common import start, train_classifier

from minidl import nn
from minidl.data import Augment
from minidl.nn import functional as F


def conv_norm(inputs, outputs, kernel, stride=1):
    conv = nn.Conv2D(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2D(outputs))


class Block(nn.Module):
    """Learns what to add to its input, so that gradients have a short way back."""

    def __init__(self, inputs, outputs, stride):
        self.first = conv_norm(inputs, outputs, 3, stride)
        self.second = conv_norm(outputs, outputs, 3)
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.shortcut(x) + self.second(F.relu(self.first(x))))


def resnet(channels, classes):
    return nn.Sequential(
        conv_norm(channels, 32, 3),
        nn.MaxPool2D(2),
        nn.ReLU(),
        Block(32, 32, stride=1),  # (N, 32, 14, 14)
        Block(32, 64, stride=2),  # (N, 64, 7, 7)
        nn.GlobalAvgPool2D(),
        nn.Linear(64, classes),
    )


if __name__ == "__main__":
    args, train, test = start(__doc__, epochs=3, data="fashion")
    model = resnet(train.input_shape[0], train.num_classes)
    # A mirrored shirt is still a shirt, but a mirrored digit is no digit.
    augment = Augment(flip=True) if "fashion" in args.data else None
    train_classifier(model, train, test, args.epochs, augment)
