"""A DCGAN: a generator learns to fool a discriminator. Radford et al. (2016)."""

from common import DIGIT, save_rows, start

import minidl
from minidl import nn, optim
from minidl.data import DataLoader
from minidl.nn import functional as F

LATENT = 64


def make_generator():
    return nn.Sequential(
        nn.Linear(LATENT, 64 * 7 * 7, bias=False), nn.Unflatten(1, (64, 7, 7)),
        nn.BatchNorm2D(64), nn.ReLU(),
        nn.ConvTranspose2D(64, 32, 4, stride=2, padding=1, bias=False),  # (N, 32, 14, 14)
        nn.BatchNorm2D(32), nn.ReLU(),
        nn.ConvTranspose2D(32, 1, 4, stride=2, padding=1), nn.Sigmoid(),  # (N, 1, 28, 28)
    )  # fmt: skip


def make_discriminator():
    return nn.Sequential(
        nn.Conv2D(1, 32, 4, stride=2, padding=1), nn.LeakyReLU(0.2),
        nn.Conv2D(32, 64, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2D(64), nn.LeakyReLU(0.2),
        nn.Conv2D(64, 128, 3, stride=2, padding=1), nn.LeakyReLU(0.2),
        nn.Flatten(), nn.Linear(128 * 4 * 4, 1),
    )  # fmt: skip


def initialise(module):
    if isinstance(module, nn.Conv2D | nn.ConvTranspose2D | nn.Linear):
        nn.init.normal_(module.weight, std=0.02)


def loss_towards(verdict, scores):
    """How far the scores are from 1, for real, or from 0, for fake."""
    return F.binary_cross_entropy_with_logits(scores, minidl.full_like(scores, verdict))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


if __name__ == "__main__":
    args, train, test = start(__doc__, epochs=30, picture="dcgan.png", shape=DIGIT)
    generator = minidl.compile(make_generator().apply(initialise))
    discriminator = minidl.compile(make_discriminator().apply(initialise))
    forger = optim.Adam(generator.parameters(), lr=0.0005, betas=(0.5, 0.999))
    judge = optim.Adam(discriminator.parameters(), lr=0.0005, betas=(0.5, 0.999))
    schedules = [optim.LinearLR(each, 1, 0, total_iters=args.epochs) for each in (forger, judge)]

    for epoch in range(1, args.epochs + 1):
        for real, _ in DataLoader(train, 64, shuffle=True):
            fake = generator(minidl.randn(64, LATENT))
            errors = (
                loss_towards(1, discriminator(real)),
                loss_towards(0, discriminator(fake.detach())),
            )
            judging = descend(judge, sum(errors))
            forging = descend(forger, loss_towards(1, discriminator(fake)))
        for schedule in schedules:
            schedule.step()
        print(f"epoch {epoch}: discriminator's loss {judging:.2f}, generator's {forging:.2f}")

    with minidl.no_grad():
        rows = minidl.split(generator.eval()(minidl.randn(30, LATENT)), 3)
    real, _ = next(iter(DataLoader(test, 10)))
    save_rows({"real": real, **{f"generated {i}": row for i, row in enumerate(rows, 1)}}, args.out)
