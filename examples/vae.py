"""A variational autoencoder, with a map of its latent space. Kingma and Welling (2014)."""

from common import DIGIT, start

import minidl
from minidl import nn, optim
from minidl.data import DataLoader
from minidl.nn import functional as F

LATENT = 2  # few enough to draw


class VAE(nn.Module):
    def __init__(self):
        self.encoder = nn.Sequential(
            nn.Conv2D(1, 32, 4, stride=2, padding=1), nn.SiLU(),  # (N, 32, 14, 14)
            nn.Conv2D(32, 64, 4, stride=2, padding=1), nn.SiLU(),  # (N, 64, 7, 7)
            nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.SiLU(), nn.Linear(128, 2 * LATENT),
        )  # fmt: skip
        self.decoder = nn.Sequential(
            nn.Linear(LATENT, 128), nn.SiLU(), nn.Linear(128, 64 * 7 * 7), nn.SiLU(),
            nn.Unflatten(1, (64, 7, 7)),
            nn.ConvTranspose2D(64, 32, 4, stride=2, padding=1), nn.SiLU(),
            nn.ConvTranspose2D(32, 1, 4, stride=2, padding=1),
        )  # fmt: skip

    def forward(self, x):
        """The pixels' scores, and the mean and the log variance of each image's code."""
        mean, log_variance = minidl.split(self.encoder(x), 2, axis=1)
        code = mean + (log_variance / 2).exp() * minidl.randn_like(mean)  # so that gradients pass
        return self.decoder(code), mean, log_variance


def negative_elbo(x, scores, mean, log_variance):
    """For an average image: the cost of rebuilding it, plus its code's distance from N(0, 1)."""
    rebuilding = F.binary_cross_entropy_with_logits(scores, x, reduction="sum")
    divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
    return (rebuilding + divergence) / len(x)


def draw(model, codes, labels, path, count=15):
    from matplotlib.figure import Figure

    steps = minidl.linspace(-2.5, 2.5, count).tolist()
    tiles = F.sigmoid(model.decoder(minidl.tensor([[a, b] for b in steps[::-1] for a in steps])))
    sheet = tiles.reshape(count, count, 28, 28).swapaxes(1, 2).reshape(count * 28, -1)
    figure = Figure((9, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    dots = left.scatter(*codes.numpy().T, c=labels.numpy(), s=3, cmap="tab10", vmin=-0.5, vmax=9.5)
    figure.colorbar(dots, ticks=range(10))
    right.imshow(sheet.numpy(), cmap="gray", extent=(-2.7, 2.7, -2.7, 2.7))
    left.set_title("the codes of held-out images")
    right.set_title("the image at each code")
    figure.savefig(path)
    print(f"saved {path}")


if __name__ == "__main__":
    args, train, test = start(__doc__, epochs=10, picture="vae.png", shape=DIGIT)
    model, batches = VAE(), DataLoader(train, 64, shuffle=True)
    model.encoder, model.decoder = minidl.compile(model.encoder), minidl.compile(model.decoder)
    optimizer = optim.Adam(model.parameters())
    schedule = optim.OneCycleLR(optimizer, 0.002, args.epochs * len(batches), pct_start=0.1)
    held_out, labels = next(iter(DataLoader(test, 2000)))

    for epoch in range(1, args.epochs + 1):
        for x, _ in batches:
            loss = negative_elbo(x, *model(x))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        with minidl.no_grad():
            results = model(held_out)
        print(f"epoch {epoch}: negative ELBO {negative_elbo(held_out, *results).item():.1f}")

    draw(model, results[1], labels, args.out)
