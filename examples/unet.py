"""A U-Net that tells two overlapping digits apart, pixel by pixel. Ronneberger et al. (2015)."""

from common import DIGIT, save_rows, start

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


def coloured(classes):
    hues = minidl.arange(3) * 2.1 + classes[..., None] * 2.4
    colours = minidl.where(classes[..., None] == BOTH, 1, 0.6 + 0.4 * hues.cos())
    return (colours * (classes[..., None] != 0)).transpose(0, 3, 1, 2)


if __name__ == "__main__":
    args, train, test = start(__doc__, epochs=10, picture="unet.png", shape=DIGIT)
    model, batches = (
        minidl.compile(UNet(train.num_classes + 1)),
        DataLoader(train, 32, shuffle=True),
    )
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.OneCycleLR(optimizer, 0.01, args.epochs * len(batches), pct_start=0.1)
    held_out, truth = overlay(*next(iter(DataLoader(test, 500))))

    for epoch in range(1, args.epochs + 1):
        model.train()
        for batch in batches:
            x, classes = overlay(*batch)
            loss = F.cross_entropy(model(x), classes, ignore_index=BOTH)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        with minidl.no_grad():
            found = model.eval()(held_out).argmax(axis=1)
        print(f"epoch {epoch}: {(found == truth)[truth > 0].mean().item():.1%} of the ink is right")

    rows = {"input": held_out[:10], "truth": coloured(truth[:10]), "found": coloured(found[:10])}
    save_rows(rows, args.out)
