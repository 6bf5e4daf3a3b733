"""LeNet-5 with tanh and average pooling, as a Module with its own forward pass."""

from common import start, train_classifier

from minidl import nn
from minidl.nn import functional as F


class LeNet5(nn.Module):
    def __init__(self, channels, classes):
        self.conv1 = nn.Conv2D(channels, 6, 5, padding=2)
        self.conv2 = nn.Conv2D(6, 16, 5)
        self.dense = [nn.Linear(16 * 5 * 5, 120), nn.Linear(120, 84)]
        self.scores = nn.Linear(84, classes)

    def forward(self, x):
        if x.shape[2:] != (28, 28):
            x = F.adaptive_avg_pool(x, 28)
        x = F.avg_pool(self.conv1(x).tanh(), 2)  # (N, 6, 14, 14)
        x = F.avg_pool(self.conv2(x).tanh(), 2)  # (N, 16, 5, 5)
        x = x.flatten(1)
        for layer in self.dense:
            x = layer(x).tanh()
        return self.scores(x)


if __name__ == "__main__":
    args, train, test = start(__doc__, epochs=5)
    train_classifier(LeNet5(train.input_shape[0], train.num_classes), train, test, args.epochs)
