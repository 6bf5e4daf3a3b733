"""A diffusion model that draws the digit that it is asked for. Ho et al. (2020).

At time t, from 0 to 1, an image is `cos(a) * clean + sin(a) * noise`, with `a = t * pi / 2`. The
network predicts that mixture's derivative by `a`, the velocity of Salimans and Ho (2022).
"""

import math

from common import CHECKPOINTS, DIGIT, save_rows, start

import minidl
from minidl import nn, optim
from minidl.data import DataLoader
from minidl.nn import functional as F

WIDTH = 32


class Block(nn.Module):
    """A residual block, which is told the time and the class."""

    def __init__(self, channels):
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(8, channels), nn.SiLU(), nn.Conv2D(channels, channels, 3, 1, 1)
            )
            for _ in range(2)
        )
        self.shift = nn.Linear(64, channels)

    def forward(self, x, context):
        return x + self.second(self.first(x) + self.shift(context)[:, :, None, None])


class Denoiser(nn.Module):
    def __init__(self, classes):
        self.time, self.label = nn.Linear(32, 64), nn.Embedding(classes, 64)
        self.frequencies = minidl.linspace(0, 5, 16).exp()
        self.stem = nn.Conv2D(1, WIDTH, 4, stride=2, padding=1)
        self.down = nn.Conv2D(WIDTH, 2 * WIDTH, 3, stride=2, padding=1)
        self.blocks = [Block(WIDTH), Block(2 * WIDTH), Block(2 * WIDTH), Block(WIDTH)]
        self.norm = nn.GroupNorm(8, 2 * WIDTH)
        self.attention = nn.MultiheadAttention(2 * WIDTH, 2, batch_first=True)
        self.up = nn.ConvTranspose2D(2 * WIDTH, WIDTH, 2, stride=2)
        self.head = nn.Sequential(nn.SiLU(), nn.Conv2D(WIDTH, 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x, time, label):
        phases = time[:, None] * self.frequencies
        waves = minidl.concatenate([phases.sin(), phases.cos()], axis=1)
        context = F.silu(self.time(waves) + self.label(label))
        skip = self.blocks[0](self.stem(x), context)  # (N, 32, 14, 14)
        x = self.blocks[1](self.down(skip), context)  # (N, 64, 7, 7)
        pixels = self.norm(x).flatten(2).swapaxes(1, 2)  # (N, 49, 64): each looks at all the others
        seen, _ = self.attention(pixels, pixels, pixels, need_weights=False)
        x = self.blocks[2](x + seen.swapaxes(1, 2).reshape(x.shape), context)
        return self.head(self.blocks[3](self.up(x) + skip, context))


def rotate(a, b, time):
    """`(a, b)` turned by the angle of `time`: from (clean, noise) to (mixture, velocity)."""
    angle = time.reshape(-1, 1, 1, 1) * (math.pi / 2)
    return angle.cos() * a + angle.sin() * b, angle.cos() * b - angle.sin() * a


def denoising_loss(model, batch):
    x, labels = batch
    time = minidl.rand(len(x))
    mixture, velocity = rotate(2 * x - 1, minidl.randn_like(x), time)
    return F.mse_loss(model(mixture, time, labels), velocity)


def sample(model, labels, steps=40):
    """Walk from pure noise to an image. Each step mixes the best guess with fresh noise."""
    clean = minidl.zeros(len(labels), *DIGIT)
    for step in range(steps, 0, -1):
        time = minidl.full(len(labels), step / steps)
        x, _ = rotate(clean, minidl.randn_like(clean), time)
        clean = rotate(x, model(x, time, labels), -time)[0].clip(-1, 1)
    return (clean + 1) / 2


if __name__ == "__main__":
    args, train, test = start(
        __doc__, 20, picture="diffusion.png", shape=DIGIT, options=CHECKPOINTS
    )
    model, batches = (
        minidl.compile(Denoiser(train.num_classes)),
        DataLoader(train, 64, shuffle=True),
    )
    optimizer = optim.AdamW(model.parameters())
    history = minidl.fit(
        model,
        batches,
        optimizer,
        epochs=args.epochs,
        step=denoising_loss,
        schedule=optim.OneCycleLR(optimizer, 0.003, args.epochs * len(batches), pct_start=0.1),
        callbacks=[optim.EMA(model, decay=0.98)],  # the model ends with the averaged weights
        out=args.run or None,
        resume=bool(args.run),
    )
    print(f"squared error {history[-1]['loss']:.4f}")

    labels = minidl.arange(10, dtype="int64") % train.num_classes
    with minidl.no_grad():
        save_rows({f"sample {i}": sample(model, labels) for i in range(1, 5)}, args.out)
