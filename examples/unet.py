"""A U-Net that tells two overlapping digits apart, pixel by pixel. Ronneberger et al. (2015)."""

from common import CHECKPOINTS, DIGIT, save_rows, start

import minidl
from minidl import nn, optim
from minidl.data import DataLoader
from minidl.nn import functional as F

BOTH = -100  # the label of a pixel that two digits cover. The loss ignores it


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2D(outputs), nn.ReLU(),
        nn.Conv2D(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2D(outputs), nn.ReLU(),
    )  # fmt: skip


class UNet(nn.Module):
    def __init__(self, classes):
        self.down = [block(1, 16), block(16, 32), block(32, 48)]
        self.bottom = block(48, 64)
        self.up = [block(64 + 48, 48), block(48 + 32, 32), block(32 + 16, 16)]
        self.head = nn.Conv2D(16, classes, 1)

    def forward(self, x):
        skips = []
        for layers in self.down:
            skips.append(layers(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for layers in self.up:  # each level gets back the detail that pooling dropped
            x = layers(minidl.concatenate([F.interpolate(x, scale_factor=2), skips.pop()], axis=1))
        return self.head(x)


def overlay(x, labels):
    """Each digit beside its neighbour, and the pixels' classes: 0, or the digit's plus 1."""
    shift = minidl.randint(6, 13).item()
    first = minidl.pad(x, [(0, 0), (0, 0), (0, 4), (0, 12)])  # (N, 1, 32, 40)
    second = minidl.roll(first, (1, 4, shift), axis=(0, 2, 3))
    a = (first[:, 0] > 0.3) * (labels + 1)[:, None, None]
    b = minidl.roll(a, (1, 4, shift), axis=(0, 1, 2))
    return minidl.maximum(first, second), minidl.where((a > 0) & (b > 0), BOTH, a + b)


def segmentation_step(model, batch):
    x, classes = overlay(*batch)
    scores = model(x)
    return F.cross_entropy(scores, classes, ignore_index=BOTH), scores, classes


def ink_accuracy(scores, classes):
    """The background is easy, and would hide the mistakes."""
    return (scores.argmax(axis=1) == classes)[classes > 0].mean()


def coloured(classes):
    hues = minidl.arange(3) * 2.1 + classes[..., None] * 2.4
    colours = minidl.where(classes[..., None] == BOTH, 1, 0.6 + 0.4 * hues.cos())
    return (colours * (classes[..., None] != 0)).transpose(0, 3, 1, 2)


if __name__ == "__main__":
    args, train, test = start(__doc__, 5, picture="unet.png", shape=DIGIT, options=CHECKPOINTS)
    model, batches = (
        minidl.compile(UNet(train.num_classes + 1)),
        DataLoader(train, 32, shuffle=True),
    )
    optimizer = optim.AdamW(model.parameters())
    history = minidl.fit(
        model,
        batches,
        optimizer,
        epochs=args.epochs,
        step=segmentation_step,
        metrics={"ink_accuracy": ink_accuracy},
        schedule=optim.OneCycleLR(optimizer, 0.01, args.epochs * len(batches), pct_start=0.1),
        validation=test,
        out=args.run or None,
        resume=bool(args.run),
    )
    print(f"{history[-1]['validation_ink_accuracy']:.1%} of the held-out ink is right")

    x, truth = overlay(*next(iter(DataLoader(test, 10))))
    with minidl.no_grad():
        found = model.eval()(x).argmax(axis=1)
    save_rows({"input": x, "truth": coloured(truth), "found": coloured(found)}, args.out)
